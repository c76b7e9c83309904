"""Leads one sync at a time through all ranks, and aborts it when its trainer fails or disappears."""

import asyncio
import contextlib
import enum
import hashlib
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from typing import Literal

from rollout.frontend.bucket_relay import BucketRelay
from rollout.frontend.worker_client import WorkerClient
from rollout.protocol.errors import InvalidRequest, InvalidState, RolloutError, SyncError, some_of
from rollout.protocol.outputs import SyncReport, Transport
from rollout.protocol.receiver import AbortTransfer, Connect, FinishTransfer, Put, Receive, Received, SetGroup
from rollout.protocol.sync_commands import (
    Connected,
    Rendezvous,
    Snapshot,
    SyncBegin,
    SyncCommit,
    SyncConnect,
    SyncOpened,
    SyncPrepare,
    SyncPut,
    SyncReceive,
    SyncStage,
)
from rollout.protocol.versions import with_epoch
from rollout.protocol.worker import (
    AbortSync,
    BeginSync,
    CommitSync,
    Committed,
    DropPolicy,
    HaltSteps,
    PrepareSync,
    ReleaseSteps,
    StageWeights,
)
from rollout.utils.aio import let_all_finish, may_go_unread
from rollout.weights.lora import accepted_lora_ranks, with_adapter

_TURN_SECONDS = 2.0  # how long a second trainer waits for the first, which may have just died
_REMEMBERED_SYNCS = 16
_MOST_BUCKETS_AHEAD = 16
_ASKED_FOR = "its trainer asked for that"
_DISCONNECTED = "its trainer disconnected"


class State(enum.Enum):
    """Where a sync stands in the frontend."""

    RECEIVING = enum.auto()  # buckets are taken
    VERIFYING = enum.auto()  # no more are, and the receivers are asked for their checksums
    VERIFIED = enum.auto()  # a commit may follow, once the `prepare` that led here has returned
    COMMITTING = enum.auto()  # the engine core has been told to commit
    COMMITTED = enum.auto()
    ABORTING = enum.auto()  # the ranks are being told. A commit that is on its way may still win
    ABORTED = enum.auto()


_TRANSITIONS = {
    State.RECEIVING: {State.VERIFYING, State.ABORTING},
    State.VERIFYING: {State.VERIFIED, State.ABORTING},
    State.VERIFIED: {State.COMMITTING, State.ABORTING},
    State.COMMITTING: {State.COMMITTED, State.ABORTING},
    State.ABORTING: {State.ABORTED, State.COMMITTED},
    State.COMMITTED: set(),
    State.ABORTED: set(),
}


class OpenSync:
    """The frontend's state for one sync."""

    def __init__(self, sync_id: str, begin: SyncBegin, is_first: bool) -> None:
        assert begin.epoch is not None
        self.id = sync_id
        self.begin = begin
        self.epoch = begin.epoch
        self.is_first = is_first  # the load at start, which is no trainer's sync
        self.is_partial = False
        self.started = time.monotonic()
        self.state = State.RECEIVING
        self.over = asyncio.Event()  # the next sync may begin, or the engine has ended

        # The lease
        self.silent_seconds = 0.0  # since its trainer was last heard
        self.active_calls = 0

        # What has come
        self.num_buckets = 0
        self.bucket_sent = asyncio.Event()
        self.transport: Transport | Literal["disk", "none"] = "http"
        self.received: list[Received] = []  # by rank
        self.checksums: dict[str, int] = {}
        self.matches_sender = False  # the sender gave checksums too, and they are equal

        self.commit_task: asyncio.Task[SyncReport] | None = None
        self.abort_task: asyncio.Task[None] | None = None

    def can_move_to(self, state: State) -> bool:
        return state in _TRANSITIONS[self.state]

    def move_to(self, state: State) -> None:
        assert self.can_move_to(state), f"a sync cannot go from {self.state.name} to {state.name}"
        self.state = state


class SyncCoordinator:
    """Owns the open sync, the link's id and the outcomes of recent syncs. It runs on the frontend's event loop."""

    def __init__(self, workers: WorkerClient) -> None:
        self.epoch = 0  # the engine core's, as of its last reply to a commit
        self._workers = workers
        self._ready = workers.ready[0]
        self._timeout = self._ready.info.timeout
        self._current: OpenSync | None = None
        self._link_id: str | None = None
        self._abort_causes: dict[str, str] = {}  # by sync id, oldest first
        self._committed_ids: deque[str] = deque(maxlen=_REMEMBERED_SYNCS)
        self._relay = BucketRelay(workers.are_local)
        workers.ended.add_done_callback(self._on_engine_ended)

    # Begin

    async def begin(self, command: SyncBegin, is_first: bool = False, is_snapshot: bool = False) -> SyncOpened:
        sync_id = command.sync_id or secrets.token_hex(8)
        try:
            await self._wait_for_turn()
            command = with_epoch(command, self.epoch)
        except InvalidState as error:
            self._refuse(sync_id, str(error))
            raise
        self._check_not_aborted(sync_id)  # its abort may have overtaken it
        self._workers.check()
        sync = OpenSync(sync_id, command, is_first)
        self._current = sync
        self._watch_lease(sync)
        async with self.working_on(sync.id):
            lora_ranks = accepted_lora_ranks(self._ready.schema, command.adapter)
            begin = BeginSync(
                in_flight=command.in_flight,
                partial=command.partial,
                is_first=is_first,
                after_epoch=command.after_epoch,
                lora_ranks=lora_ranks,
                stages_later=command.stages_later,
                policy=command.policy,
                is_snapshot=is_snapshot,
            )
            base_checksums = await self._workers.ask_core(begin)
        sync.is_partial = command.partial or bool(base_checksums)
        return SyncOpened(
            sync_id=sync.id,
            schema=with_adapter(self._ready.schema, lora_ranks),
            device=self._ready.info.device,
            ranks=self._ready.info.tp_size,
            bucket_bytes=self._ready.bucket_bytes,
            timeout=self._timeout,
            link_id=self._link_id,
            held=base_checksums,
        )

    async def snapshot(self, command: Snapshot) -> SyncReport | None:
        """Runs a sync in which no tensor travels, so that it is as atomic over replicas as any other."""
        opened = await self.begin(command.to_begin(partial=True, stages_later=True), is_snapshot=True)
        sync = self._find(opened.sync_id)
        sync.transport = "none"
        sync.move_to(State.VERIFYING)
        sync.move_to(State.VERIFIED)
        return await self.commit(SyncCommit(sync_id=sync.id)) if command.commit else None

    async def drop_policy(self, name: str) -> None:
        """Frees a named policy between two syncs."""
        await self._wait_for_turn()
        await self._workers.ask_core(DropPolicy(name))

    async def _wait_for_turn(self) -> None:
        try:
            async with asyncio.timeout(_TURN_SECONDS):
                while self._current:
                    await self._current.over.wait()
        except TimeoutError:
            raise InvalidState(
                "Another sync is in progress. Try again when it has ended; "
                f"one whose trainer has gone silent is aborted after {self._timeout:g} s"
            ) from None

    async def stage(self, command: SyncStage) -> None:
        async with self.working_on(command.sync_id):
            await self._workers.ask_core(StageWeights(command.names))

    # Receive

    async def connect(self, command: SyncConnect) -> Connected:
        """Replaces the receivers' link. A failure leaves the sync open, to try another transport."""
        self._find(command.sync_id)
        link_id = secrets.token_hex(8)
        self._link_id = link_id
        async with self._apart_from_steps(broadcasts=bool(command.rendezvous)):
            rings = await self._workers.ask_receivers(Connect(command.rendezvous))
        if command.rendezvous:
            return Connected(link_id, [], [])
        slices = [ready.slices for ready in self._workers.ready]
        return Connected(link_id, [ring for ring in rings if ring], slices)

    async def put(self, command: SyncPut) -> None:
        """Hands one bucket to every receiver, in the order of the buckets' numbers."""
        async with self.working_on(command.sync_id) as sync, self._apart_from_steps(command.transport == "broadcast"):
            if (command.transport == "http") != bool(command.data):
                raise InvalidRequest("data must hold the bucket's bytes if transport is 'http', and only then")
            number = sync.num_buckets if command.number is None else command.number
            if not 0 <= number - sync.num_buckets <= _MOST_BUCKETS_AHEAD:
                raise SyncError(f"Bucket number {number} came when number {sync.num_buckets} was due")
            while number > sync.num_buckets:  # it has overtaken another on the way here
                await self._wait_for_next_bucket(sync)
            self._check_receiving(sync)
            put = Put(command.pieces, command.transport, command.slot, command.size, serial=command.serial)
            with self._relay.holding(put, command.data) as data:
                written = self._workers.ask_receivers(put, data=data)
                sync.num_buckets += 1
                sync.transport = command.transport
                sync.bucket_sent.set()
                await written

    async def set_group(self, name: str, rendezvous: Rendezvous | None) -> None:
        """Joins an external group, or leaves it if there is no rendezvous."""
        await self._workers.ask_receivers(SetGroup(name, rendezvous))

    async def receive(self, command: SyncReceive) -> None:
        """Has every receiver take tensors that an external group's trainer broadcasts."""
        async with self.working_on(command.sync_id) as sync, self._apart_from_steps(broadcasts=True):
            sync.transport = "broadcast"
            receive = Receive(command.group, command.tensors, command.flattened)
            # Every rank must take every broadcast before a refusal aborts the sync, or the trainer would wait forever.
            await let_all_finish(self._workers.ask_receiver(ready.rank, receive) for ready in self._workers.ready)

    async def _wait_for_next_bucket(self, sync: OpenSync) -> None:
        sync.bucket_sent.clear()
        try:
            await asyncio.wait_for(sync.bucket_sent.wait(), self._timeout)
        except TimeoutError:
            raise SyncError(f"Bucket number {sync.num_buckets} did not come in {self._timeout:g} s") from None
        self._check_receiving(sync)

    @contextlib.asynccontextmanager
    async def _apart_from_steps(self, broadcasts: bool) -> AsyncIterator[None]:
        """Halts steps during a broadcast to several ranks, since two NCCL communicators at once can deadlock."""
        if not broadcasts or self._ready.info.tp_size == 1:
            yield
            return
        try:
            await self._workers.ask_core(HaltSteps())
            yield
        finally:
            if not self._workers.ended.done():
                self._workers.ask_core(ReleaseSteps())

    # Prepare and commit

    async def prepare(self, command: SyncPrepare) -> str:
        """Does what can be refused of a commit, and returns a digest of the values that have come."""
        async with self.working_on(command.sync_id, may_be_prepared=self._is_snapshot(command.sync_id)) as sync:
            await self._verify(sync, command.checksums)
            if (command.in_flight or sync.begin.in_flight) == "wait":
                await self._workers.ask_core(PrepareSync())
        return hashlib.sha256(repr(sorted(sync.checksums.items())).encode()).hexdigest()

    async def commit(self, command: SyncCommit) -> SyncReport:
        async with self.working_on(command.sync_id, may_be_prepared=True) as sync:
            await self._verify(sync, command.checksums)
            sync.move_to(State.COMMITTING)
            reply = self._workers.ask_core(
                CommitSync(sync.begin.version, sync.epoch, sync.checksums, command.in_flight)
            )
            sync.commit_task = asyncio.create_task(self._finish_commit(sync, reply))
            may_go_unread(sync.commit_task)
            return await asyncio.shield(sync.commit_task)

    async def _verify(self, sync: OpenSync, sent: dict[str, int] | None) -> None:
        """Takes no more buckets, and compares the ranks' checksums with each other and with those that were sent."""
        if sync.state is State.RECEIVING:
            sync.move_to(State.VERIFYING)
            sync.received = await self._workers.ask_receivers(FinishTransfer(sync.is_partial))
            if sync.received[0].used_ring:
                sync.transport = "ipc"
            self._compare_checksums(sync, sent)
            self._find(sync.id)  # it may have been aborted meanwhile
            sync.move_to(State.VERIFIED)
        elif sent is not None:
            self._compare_checksums(sync, sent)

    def _compare_checksums(self, sync: OpenSync, sent: dict[str, int] | None) -> None:
        checksums = _sum_over_shards(sent, sync.received)
        sync.checksums = {self._ready.schema.canonical(name): checksum for name, checksum in checksums.items()}
        sync.matches_sender = sent is not None

    async def _finish_commit(self, sync: OpenSync, reply: Awaitable[Committed]) -> SyncReport:
        """Records a commit when the engine core has made it, whether or not its trainer is still there."""
        committed = await reply
        if sync.begin.policy is None:
            self.epoch = sync.epoch
        report = SyncReport(
            version=committed.version,
            bytes=sync.received[0].bytes if sync.received else 0,
            seconds=time.monotonic() - sync.started,
            transport=sync.transport,
            staged=committed.staged,
            verified=sync.matches_sender,
            stall_seconds=committed.stall_seconds,
            epoch=sync.epoch,
            policy=sync.begin.policy,
            change=committed.change,
        )
        is_aborting = sync.state is State.ABORTING
        sync.move_to(State.COMMITTED)
        self._committed_ids.append(sync.id)
        self._abort_causes.pop(sync.id, None)
        if not sync.is_first:
            self._workers.observer.sync_committed(sync.id, report)
        if not is_aborting:  # or `_finish_abort` releases it, so that its messages cannot hit the next sync
            self._release(sync)
        return report

    # Abort

    async def abort(self, sync_id: str, cause: str | None) -> str | None:
        """Aborts a sync, even one that has not begun yet. Returns the cause if the engine had already aborted it."""
        earlier_cause = self._abort_causes.get(sync_id)
        if sync := self._open_sync(sync_id):
            self._start_abort(sync, cause or _ASKED_FOR)
            await sync.over.wait()
        elif cause:  # its sender has refused it before it began
            self._refuse(sync_id, cause)
        else:
            self._remember_abort(sync_id, _ASKED_FOR)
        self._workers.check()
        return None if earlier_cause in (_ASKED_FOR, cause) else earlier_cause

    def _start_abort(self, sync: OpenSync, cause: str) -> None:
        """Aborts a sync in the background, unless it is already ending."""
        if sync.over.is_set() or not sync.can_move_to(State.ABORTING):
            return
        sync.move_to(State.ABORTING)
        self._remember_abort(sync.id, cause)
        self._link_id = None
        sync.bucket_sent.set()  # wakes the buckets that wait for their turn
        sync.abort_task = asyncio.create_task(self._finish_abort(sync, cause))

    async def _finish_abort(self, sync: OpenSync, cause: str) -> None:
        with contextlib.suppress(RolloutError):
            await self._workers.ask_receivers(AbortTransfer())
            await self._workers.ask_core(AbortSync())
        if sync.commit_task:  # the engine core may have made the commit before it heard of this
            await asyncio.wait([sync.commit_task])
        if sync.state is not State.COMMITTED:
            sync.move_to(State.ABORTED)
            if not sync.is_first:
                self._workers.observer.sync_aborted(sync.id, cause)
        self._release(sync)

    def _refuse(self, sync_id: str, cause: str) -> None:
        """Records a sync that has failed without being open, unless its outcome is known already."""
        if self._open_sync(sync_id) or sync_id in self._abort_causes or sync_id in self._committed_ids:
            return
        self._remember_abort(sync_id, cause)
        self._workers.observer.sync_aborted(sync_id, cause)
        if not self._current and not self._workers.ended.done():  # samples may have been waiting for its weights
            self._workers.ask_core(AbortSync())

    def _remember_abort(self, sync_id: str, cause: str) -> None:
        self._abort_causes.setdefault(sync_id, cause)
        if len(self._abort_causes) > _REMEMBERED_SYNCS:
            oldest = next(iter(self._abort_causes))
            del self._abort_causes[oldest]

    def _release(self, sync: OpenSync) -> None:
        """Lets the next sync begin."""
        if self._current is sync:
            self._current = None
        sync.over.set()

    def _on_engine_ended(self, _: asyncio.Future[RolloutError]) -> None:
        self._relay.close()
        if self._current:
            self._release(self._current)

    # The lease

    async def hold(self, sync_id: str) -> bool:
        """Renews a sync's lease and waits a while for its end. Returns whether it is still open."""
        self._workers.check()
        sync = self._open_sync(sync_id)
        if not sync:
            return False
        sync.silent_seconds = 0
        try:
            await asyncio.wait_for(sync.over.wait(), self._timeout / 4)
        except TimeoutError:
            return True
        except asyncio.CancelledError:
            self._start_abort(sync, _DISCONNECTED)
            raise
        self._workers.check()
        return False

    @contextlib.asynccontextmanager
    async def working_on(self, sync_id: str, may_be_prepared: bool = False) -> AsyncIterator[OpenSync]:
        """Holds a sync's lease. Any failure inside aborts the sync, and is raised once the next one may begin."""
        sync = self._find(sync_id)
        is_prepared = sync.state is State.VERIFIED and not sync.active_calls
        if not (may_be_prepared and is_prepared):
            self._check_receiving(sync)
        sync.active_calls += 1
        try:
            yield sync
        except asyncio.CancelledError:
            self._start_abort(sync, _DISCONNECTED)
            raise
        except Exception as error:
            first_cause = self._abort_causes.get(sync.id)
            self._start_abort(sync, str(error))
            await sync.over.wait()
            self._workers.check()  # a rank's death shows first as another's broken broadcast
            if first_cause and isinstance(error, SyncError):
                raise SyncError(f"The sync was aborted: {first_cause}") from None
            raise
        finally:
            sync.active_calls -= 1
            sync.silent_seconds = 0

    def _watch_lease(self, sync: OpenSync) -> None:
        """Aborts a sync whose trainer is silent. It counts ticks, so time in which it could not listen is left out."""
        if sync.over.is_set():
            return
        if not sync.active_calls and sync.silent_seconds > self._timeout:
            self._start_abort(sync, f"its trainer was silent for {self._timeout:g} s")
            return
        tick = min(1, self._timeout / 16)
        sync.silent_seconds += tick
        asyncio.get_running_loop().call_later(tick, self._watch_lease, sync)

    # Look-ups

    def _is_snapshot(self, sync_id: str) -> bool:
        return self._find(sync_id).transport == "none"

    def _open_sync(self, sync_id: str) -> OpenSync | None:
        return self._current if self._current and self._current.id == sync_id else None

    def _find(self, sync_id: str) -> OpenSync:
        """Returns the open sync and renews its lease, or raises why `sync_id` does not name it."""
        self._workers.check()
        self._check_not_aborted(sync_id)
        sync = self._open_sync(sync_id)
        if not sync:
            raise SyncError(f"sync_id {sync_id!r:.40} names no open sync")
        sync.silent_seconds = 0
        return sync

    def _check_not_aborted(self, sync_id: str) -> None:
        if sync_id in self._abort_causes:
            raise SyncError(f"The sync was aborted: {self._abort_causes[sync_id]}")

    def _check_receiving(self, sync: OpenSync) -> None:
        self._find(sync.id)
        if sync.state is not State.RECEIVING:
            raise SyncError("The sync is already being committed")


def _sum_over_shards(sent: dict[str, int] | None, received: list[Received]) -> dict[str, int]:
    """Returns each tensor's checksum, which is the sum over its distinct shards.

    It raises if copies of one shard differ, or if a sum is not the one that was sent.
    """
    names = dict.fromkeys([*(sent or ()), *(name for rank in received for name in rank.checksums)])
    # Each shard is its first index and its checksum, so equal copies merge and unequal ones share an index.
    shards = {name: {rank.checksums.get(name, (0, -1)) for rank in received} for name in names}
    if differing := [name for name, parts in shards.items() if len({index for index, _ in parts}) < len(parts)]:
        raise SyncError(
            f"Ranks got different values for {some_of(differing)}. "
            "Every host must have the same checkpoint, and every trainer rank the same weights"
        )
    sums = {name: sum(checksum for _, checksum in parts) % 2**64 for name, parts in shards.items()}
    if sent is None:
        return sums
    if wrong := [name for name in names if sums[name] != sent.get(name)]:
        raise SyncError(f"Checksums differ from the sender's, so bytes were changed on the way: {some_of(wrong)}")
    return sums
