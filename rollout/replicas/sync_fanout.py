"""One sync on every replica. It goes on without one that is lost, unless that breaks the broadcast group."""

import asyncio
import contextlib
import enum
import itertools
import logging
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from rollout.protocol import sync_commands
from rollout.protocol.commands import Command
from rollout.protocol.errors import EngineUnavailable, RolloutError, SyncError
from rollout.protocol.outputs import SyncReport
from rollout.protocol.sync_commands import MAX_CAUSE_LENGTH, Connected, InFlight, LastSync, NewVersion, SyncOpened
from rollout.protocol.versions import MAX_EPOCH, with_epoch
from rollout.replicas.replica_set import Replica, ReplicaSet
from rollout.replicas.router import Router
from rollout.utils.aio import let_all_finish, may_go_unread

log = logging.getLogger("rollout")

_RENEWAL_SECONDS = 0.25
_LEAVING_SECONDS = 1.0  # for which a cancelled call waits until the replicas have aborted its sync

C = TypeVar("C", bound=NewVersion[Any])
G = TypeVar("G", sync_commands.SyncConnect, sync_commands.JoinGroup)
R = TypeVar("R")


async def _call_each(commands: Mapping[Replica, Command[R]], all_needed: bool = False) -> dict[Replica, R]:
    """Returns the replies of the replicas that are not lost on the way, in the order of `commands`.

    A loss is raised if `all_needed`, or if it is the last replica's. Any other failure is raised at once.
    """
    replies: dict[Replica, R] = {}
    lost: list[Replica] = []

    async def call(replica: Replica) -> None:
        try:
            replies[replica] = await replica.call(commands[replica])
        except EngineUnavailable:
            lost.append(replica)
            if all_needed or len(lost) == len(commands):
                raise

    await asyncio.gather(*map(call, commands))
    return {replica: replies[replica] for replica in commands if replica in replies}


def _with_first_rank(command: G, tp_sizes: dict[Replica, int], replica: Replica) -> G:
    """Returns the command for one replica, whose ranks follow those of the replicas before it in a broadcast group."""
    rendezvous = command.rendezvous
    if not rendezvous:
        return command
    earlier = itertools.takewhile(lambda each: each is not replica, tp_sizes)
    first_rank = rendezvous.first_rank + sum(tp_sizes[each] for each in earlier)
    return replace(command, rendezvous=replace(rendezvous, first_rank=first_rank))


def _tp_sizes(replicas: list[Replica]) -> dict[Replica, int]:
    return {replica: replica.status.tp_size for replica in replicas if replica.status}


@contextlib.contextmanager
def _keeping_open(replicas: list[Replica], sync_id: str) -> Iterator[None]:
    """Renews a sync's lease, as a trainer would, so that replicas that have answered do not give up on slower ones."""

    async def renew(replica: Replica) -> None:
        with contextlib.suppress(RolloutError):
            while True:
                await asyncio.sleep(_RENEWAL_SECONDS)
                hold = asyncio.create_task(replica.call(sync_commands.SyncHold(sync_id=sync_id)))
                may_go_unread(hold)
                await asyncio.shield(hold)  # a hold that is dropped aborts its sync

    renewals = [asyncio.create_task(renew(replica)) for replica in replicas]
    try:
        yield
    finally:
        for renewal in renewals:
            renewal.cancel()


class State(enum.Enum):
    """How far the pool has led a sync. The replicas themselves know when it has ended, and refuse what is late."""

    RECEIVING = enum.auto()
    PREPARED = enum.auto()  # every member has verified the same values, and can no longer refuse a commit
    COMMITTING = enum.auto()  # from here on neither an abort nor a caller that leaves may reach the members first
    ABORTING = enum.auto()  # from here on no commit may be sent, since it could overtake the abort on some members


_TRANSITIONS = {
    State.RECEIVING: {State.PREPARED, State.ABORTING},
    State.PREPARED: {State.COMMITTING, State.ABORTING},
    State.ABORTING: {State.ABORTING},
    State.COMMITTING: {State.COMMITTING},  # a second commit, which the replicas refuse
}


class _Sync:
    """The pool's last sync, and the replicas that take part in it."""

    def __init__(self, sync_id: str, in_flight: InFlight, tp_sizes: dict[Replica, int]) -> None:
        self.id = sync_id
        self.in_flight = in_flight
        self.tp_sizes = tp_sizes
        self.state = State.RECEIVING
        self.holds: dict[Replica, asyncio.Task[bool]] = {}
        self.commit_task: asyncio.Task[SyncReport] | None = None
        self._channels = {replica: replica.channel for replica in tp_sizes}

    def move_to(self, state: State) -> None:
        assert state in _TRANSITIONS[self.state], f"a sync cannot go from {self.state.name} to {state.name}"
        self.state = state

    @property
    def members(self) -> list[Replica]:
        """The replicas that are still in it. One that has been lost and is back knows nothing of this sync."""
        members = [replica for replica in self.tp_sizes if replica.channel is self._channels[replica]]
        if not members:
            raise EngineUnavailable("Every replica that began this sync has been lost")
        return members

    async def call_members(self, command: Command[R], all_needed: bool = False) -> list[R]:
        return await self.call_each(dict.fromkeys(self.members, command), all_needed)

    async def call_each(self, commands: Mapping[Replica, Command[R]], all_needed: bool) -> list[R]:
        """Sends each member its own command, and goes on without those that are lost."""
        replies = await _call_each(commands, all_needed)
        self.tp_sizes = {replica: tp_size for replica, tp_size in self.tp_sizes.items() if replica in replies}
        return list(replies.values())


class SyncFanout:
    """Leads a sync through all replicas, which commit it in two phases: all or none of those that are up.

    It owns the pool's last sync, and runs on the pool's event loop.
    """

    def __init__(self, replica_set: ReplicaSet, router: Router) -> None:
        self._replica_set = replica_set
        self._router = router
        self._current: _Sync | None = None  # the replicas themselves see to it that there is only one
        self._active_calls = 0

    @property
    def is_syncing(self) -> bool:
        """Whether a sync is open, or on its way to the replicas. It goes by their last statuses."""
        if self._active_calls:
            return True
        return any(replica.status and replica.status.syncing for replica in self._replica_set.up)

    async def call(self, command: Command[Any]) -> Any:
        if isinstance(command, sync_commands.SyncHold):
            return await self._hold(command)
        self._active_calls += 1
        try:
            return await self._dispatch(command)
        finally:
            self._active_calls -= 1

    async def _dispatch(self, command: Command[Any]) -> Any:
        match command:
            case sync_commands.SyncBegin():
                return await self._begin(command)
            case sync_commands.LoadFromDisk() | sync_commands.Snapshot():
                return await self._begin_filled(command)
            case sync_commands.SyncAbort():
                return await self._abort(command.sync_id, command.cause)
            case sync_commands.JoinGroup():
                return await self._join_group(command)
        assert isinstance(command, sync_commands.SyncCommand)
        sync = self._find(command.sync_id)
        if not sync:
            raise SyncError(f"sync_id {command.sync_id!r:.40} names no open sync")
        if isinstance(command, sync_commands.SyncConnect):  # a failure leaves the sync open, to try another transport
            return await self._connect(sync, command)
        async with self._aborting_on_error(sync.id):
            match command:
                case sync_commands.SyncStage():
                    await sync.call_members(command)
                case sync_commands.SyncPut():
                    await sync.call_members(command, all_needed=command.transport == "broadcast")
                case sync_commands.SyncReceive():  # none may be aborted while the trainer still broadcasts
                    await let_all_finish(replica.call(command) for replica in sync.members)
                case sync_commands.SyncPrepare():
                    return await self._prepare(sync, command)
                case sync_commands.SyncCommit():
                    return await self._commit(sync, command)
        return None

    def _find(self, sync_id: str) -> _Sync | None:
        return self._current if self._current and self._current.id == sync_id else None

    # Begin

    async def _begin(self, command: sync_commands.SyncBegin) -> SyncOpened:
        sync_id = command.sync_id or secrets.token_hex(8)
        async with self._aborting_on_error(sync_id):
            command = replace(await self._with_version_and_epoch(command), sync_id=sync_id)
            members = self._members_for(command)
            await self._before_begin(members, command.in_flight)
            with _keeping_open(members, sync_id):
                opened = await _call_each(dict.fromkeys(members, command))
            first, *others = opened.values()
            if any(other.schema != first.schema or other.bucket_bytes != first.bucket_bytes for other in others):
                raise SyncError("The replicas differ in model, dtype or kind of device, so one sync cannot serve them")
        tp_sizes = {replica: reply.ranks for replica, reply in opened.items()}
        self._current = _Sync(sync_id, command.in_flight, tp_sizes)
        link_id = " ".join(str(reply.link_id) for reply in opened.values())
        base_checksums = first.held if all(other.held == first.held for other in others) else {}
        return replace(first, ranks=sum(tp_sizes.values()), link_id=link_id, held=base_checksums)

    async def _begin_filled(self, command: sync_commands.LoadFromDisk | sync_commands.Snapshot) -> SyncReport | None:
        """Runs a sync that each replica fills by itself."""
        sync_id = command.sync_id or secrets.token_hex(8)
        async with self._aborting_on_error(sync_id):
            load = replace(await self._with_version_and_epoch(command), sync_id=sync_id, commit=False)
            members = self._members_for(load)
            await self._before_begin(members, load.in_flight)
            sync = _Sync(sync_id, load.in_flight, _tp_sizes(members))
            with _keeping_open(sync.members, sync_id):
                await sync.call_members(load)
            self._current = sync
            if not command.commit:
                return None
            return await self._commit(sync, sync_commands.SyncCommit(sync_id=sync_id))

    async def _with_version_and_epoch(self, command: C) -> C:
        """Chooses the version and the epoch, on which all replicas must agree."""
        await self._replica_set.refresh()
        newest = self._replica_set.newest
        if not newest or not self._replica_set.up:
            raise self._replica_set.why_none_serves()
        numbered = with_epoch(command, newest.epoch)
        if command.policy is not None:
            numbered = self._with_policy_version(numbered, command.policy)
        elif command.version is None:
            version = newest.version + 1 if numbered.version is None else numbered.version
            numbered = replace(numbered, version=version, after_epoch=newest.epoch)
        # In case one has been restarted since it was asked.
        oldest = min((replica.status.epoch for replica in self._replica_set.serving if replica.status), default=0)
        return replace(numbered, last_sync=LastSync(epoch=oldest, version=newest.version, base_epoch=oldest))

    def _with_policy_version(self, command: C, name: str) -> C:
        """Counts on from the newest copy of a named policy, which a replica that has returned may lack."""
        policies = self._replica_set.policies
        command = replace(command, epoch=min(max(command.epoch or 0, policies.epoch_of(name) + 1), MAX_EPOCH))
        if command.version is not None or isinstance(command, sync_commands.Snapshot):
            return command
        version = policies.newest[name].version + 1 if name in policies.newest else 1
        return replace(command, version=version, after_epoch=policies.epoch_of(name))

    def _members_for(self, command: NewVersion[Any]) -> list[Replica]:
        """Returns the replicas that have all that this sync leaves as it is."""
        replica_set = self._replica_set
        name = command.policy
        is_sent = isinstance(command, sync_commands.SyncBegin)
        is_partial = isinstance(command, sync_commands.SyncBegin) and command.partial
        if name is None:
            return replica_set.serving if is_partial else replica_set.up
        if isinstance(command, sync_commands.Snapshot) or (is_sent and not is_partial):
            return replica_set.serving
        # A folder may turn out to hold only an adapter.
        brings_adapter = bool(command.adapter) if isinstance(command, sync_commands.SyncBegin) else True
        members = [
            replica
            for replica in replica_set.serving
            if replica.status and replica_set.policies.can_take_part(name, replica.status, brings_adapter)
        ]
        if replica_set.serving and not members:
            raise replica_set.policies.why_none_has(name)
        return members

    async def _before_begin(self, members: list[Replica], in_flight: InFlight) -> None:
        """Hands over the queue now if any replica will write in place, and so deals with its samples at begin."""
        if not members:
            raise self._replica_set.why_none_serves()
        if not all(replica.status and replica.status.staging and replica.status.has_weights for replica in members):
            await self._hand_over_queue(in_flight)

    async def _hand_over_queue(self, in_flight: InFlight) -> None:
        """Gives the replicas the queued samples that a sync must wait for or abort."""
        if in_flight in ("wait", "abort"):
            await self._router.hand_over_all()

    # Receive

    async def _join_group(self, command: sync_commands.JoinGroup) -> None:
        replicas = self._replica_set.replicas
        tp_sizes = _tp_sizes(replicas)
        commands = {replica: _with_first_rank(command, tp_sizes, replica) for replica in replicas}
        await _call_each(commands, all_needed=True)

    async def _connect(self, sync: _Sync, command: sync_commands.SyncConnect) -> Connected:
        commands = {replica: _with_first_rank(command, sync.tp_sizes, replica) for replica in sync.members}
        links = await sync.call_each(commands, all_needed=bool(command.rendezvous))
        return Connected(
            link_id=" ".join(link.link_id for link in links),
            rings=[ring for link in links for ring in link.rings],
            slices=[slices for link in links for slices in link.slices],
        )

    async def _hold(self, command: sync_commands.SyncHold) -> bool:
        """Renews each member's lease, and returns the first answer, so that a frozen one costs the others nothing."""
        sync = self._find(command.sync_id)
        if not sync:
            return False
        for replica in sync.members:
            if replica not in sync.holds or sync.holds[replica].done():
                sync.holds[replica] = asyncio.create_task(replica.call(command))
                may_go_unread(sync.holds[replica])
        try:
            while holds := [hold for hold in sync.holds.values() if not hold.done()]:
                done, _ = await asyncio.wait(holds, return_when=asyncio.FIRST_COMPLETED)
                if answers := [hold.result() for hold in done if not hold.exception()]:
                    return all(answers)
        except asyncio.CancelledError:
            if sync.state is not State.COMMITTING:  # or it would abort the sync where it is not committed yet
                for hold in sync.holds.values():
                    hold.cancel()
            raise
        raise self._replica_set.why_none_serves()

    # Prepare and commit

    async def _prepare(self, sync: _Sync, command: sync_commands.SyncPrepare) -> str:
        await self._hand_over_queue(command.in_flight or sync.in_flight)
        with _keeping_open(sync.members, sync.id):
            digests = await sync.call_members(command)
        if sync.state is State.ABORTING:
            raise SyncError("The sync was aborted")
        if len(set(digests)) > 1:
            raise SyncError("The replicas got different values. Every host must have the same checkpoint")
        sync.move_to(State.PREPARED)
        return digests[0]

    async def _commit(self, sync: _Sync, command: sync_commands.SyncCommit) -> SyncReport:
        if sync.state in (State.RECEIVING, State.ABORTING):  # the latter is refused, with the replicas' cause
            prepare = sync_commands.SyncPrepare(
                sync_id=sync.id, checksums=command.checksums, in_flight=command.in_flight
            )
            await self._prepare(sync, prepare)
            command = replace(command, checksums=None)  # they have been compared
        sync.move_to(State.COMMITTING)
        sync.commit_task = asyncio.create_task(self._commit_prepared(sync, command))
        may_go_unread(sync.commit_task)
        return await asyncio.shield(sync.commit_task)  # a caller that leaves now must not part the replicas

    async def _commit_prepared(self, sync: _Sync, command: sync_commands.SyncCommit) -> SyncReport:
        """Commits on every member. One commit makes the version current, and a replica that misses it is stale."""
        members = sync.members
        outcomes = await asyncio.gather(*(replica.call(command) for replica in members), return_exceptions=True)
        reports = [outcome for outcome in outcomes if isinstance(outcome, SyncReport)]
        if not reports:
            errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
            refusals = [error for error in errors if not isinstance(error, EngineUnavailable)]
            raise (refusals or errors)[0]
        await self._replica_set.note_commit(reports[0])
        for replica, outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                log.warning("%s has missed a sync, and gets no requests until the next: %s", replica.name, outcome)
        return replace(
            reports[0],
            staged=all(report.staged for report in reports),
            seconds=max(report.seconds for report in reports),
            stall_seconds=max(report.stall_seconds for report in reports),
        )

    # Abort

    @contextlib.asynccontextmanager
    async def _aborting_on_error(self, sync_id: str) -> AsyncIterator[None]:
        """Aborts the sync on every replica if it fails on one, or if its caller leaves."""
        try:
            yield
        except RolloutError as error:
            await self._abort(sync_id, str(error)[:MAX_CAUSE_LENGTH])
            raise
        except asyncio.CancelledError:
            aborting = asyncio.create_task(self._abort(sync_id, "its trainer disconnected"))
            may_go_unread(aborting)
            await asyncio.wait([aborting], timeout=_LEAVING_SECONDS)
            raise

    async def _abort(self, sync_id: str, cause: str | None) -> str | None:
        """Aborts a sync on every replica, after any commit that is under way. Returns a replica's earlier cause.

        It raises if a replica turns out to be lost, which may be why the sync has failed.
        """
        sync = self._find(sync_id)
        if sync and sync.commit_task:
            await asyncio.wait([sync.commit_task])
        elif sync:
            sync.move_to(State.ABORTING)
        abort = sync_commands.SyncAbort(sync_id=sync_id, cause=cause)
        causes = await let_all_finish(replica.call(abort) for replica in self._replica_set.up)
        await self._replica_set.refresh()  # a sync that wrote in place may have cost their weights
        return next((earlier for earlier in causes if earlier), None)
