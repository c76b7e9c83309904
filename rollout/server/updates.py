"""A trainer's separate calls, a bucket each, gathered into syncs."""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from rollout.protocol import commands
from rollout.protocol.commands import Announced, InFlight, Schema
from rollout.protocol.errors import InvalidRequest, InvalidState, RolloutError, SyncError, some_of
from rollout.protocol.results import Status
from rollout.server.gate import Gate
from rollout.server.labels import Labels

_LEASE_SHARE = 0.9  # we drop a silent update before the engine does, so that the next bucket finds an open sync


@dataclass
class _Open:
    sync_id: str
    version: int
    replaces: int
    in_flight: InFlight
    names: set[str] = field(default_factory=set)


@dataclass
class _Update:
    """It can outlive a sync. What was lost with one is owed, and nothing is committed until that has come again."""

    sync: _Open | None = None
    label: str | None = None
    announced: set[str] = field(default_factory=set)
    owed: set[str] = field(default_factory=set)
    cause: str = ""  # of the loss
    lapsed: bool = False  # it was dropped when its trainer had reason to think it served


class Updates:
    """Buckets are held in one sync while the trainer shows that more may come. docs/sglang.md has the rules."""

    def __init__(self, engine: Gate, schema: Schema, labels: Labels, timeout: float) -> None:
        self.labels, self.keep_kv = labels, False
        self._engine, self._schema, self._patience = engine, schema, _LEASE_SHARE * timeout
        self._update, self._bracketed = _Update(), False  # between begin and end
        self._twins: set[str] = set()  # tied names that may still follow a set that was complete without them
        self._lock, self._not_due = asyncio.Lock(), asyncio.Event()  # due: held, with no pause or end to wait for
        self._not_due.set()
        self._lease: asyncio.Task[None] | None = None
        engine.ended.add_done_callback(lambda _: self._not_due.set())

    async def settled(self) -> None:
        """A request that follows an acknowledged bucket must not be served the weights from before it."""
        await self._not_due.wait()
        if self._update.lapsed:
            raise InvalidState(f"An update was dropped: {self._update.cause}. Send a whole one, or call /flush_cache")

    async def begin(self) -> None:
        async with self._lock:
            await (self._start_over() if self._bracketed or self._update.owed else self._finish())
            self._bracketed = True

    async def end(self) -> str:
        async with self._lock:
            if not self._bracketed:
                raise InvalidState("No update has begun. Call /begin_weight_update first")
            self._bracketed = False
            return await self._finish()

    async def boundary(self, only_unpaused: bool = False) -> None:
        """The trainer has done something that it does only after the last bucket."""
        if self._update.announced and not self._bracketed:
            async with self._lock:
                if not (self._bracketed or (only_unpaused and (await self.status()).paused)):
                    await self._finish()

    def name_held(self, label: str) -> bool:
        """Returns whether there was an update to name."""
        if self._update.sync:
            self._update.label = label
        return bool(self._update.sync)

    async def new_trainer(self) -> None:
        """One that died between begin and end must not leave the next waiting for that end."""
        async with self._lock:
            self._bracketed = False
            await self._drop("a group was joined in the middle of it", self._update.announced)

    async def receive(
        self, group: str, tensors: list[Announced], flattened: bool, label: str | None, last: bool, abort: bool
    ) -> str:
        names = {tensor.name for tensor in tensors}
        async with self._lock:
            update, status = self._update, await self.status()
            is_open_ended = status.has_weights and not (self._bracketed or status.paused or status.asleep)
            self._stop_lease()
            if names & update.announced:  # the trainer has started again
                await self._drop("it was begun again", update.announced)
                update.announced = set()
            update.announced |= names
            update.lapsed = False
            if label is not None:
                update.label = label
            try:
                sync = update.sync = update.sync or await self._open(group, status, abort)
                if abort:
                    await self._engine.call(commands.Abort())
                await self._engine.call(
                    commands.SyncReceive(sync_id=sync.sync_id, group=group, tensors=tensors, flattened=flattened)
                )
            except RolloutError as error:
                if is_open_ended and last:
                    await self._start_over()
                else:
                    await self._drop(str(error), self._schema.shapes)
                raise
            sync.names |= names
            is_afterthought = not self._canonical(update.announced - self._twins)  # tied, or not needed to generate
            is_whole = is_afterthought or self._canonical(sync.names) >= self._schema.shapes.keys()
            if (is_open_ended and last) or (is_whole and not self._bracketed):
                return await self._finish()
            if is_open_ended:
                self._not_due.clear()
            self._lease = asyncio.create_task(self._lapse())
            return "Received, unverified. It is served once the update ends"

    async def refuse(self, group: str, error: InvalidRequest) -> InvalidRequest:
        """A bucket whose body cannot be read is lost to its update like any other."""
        async with self._lock:
            status = await self.status()
            if self._update.announced or self._bracketed or status.paused or status.asleep:
                await self._drop(str(error), self._schema.shapes)
            return InvalidRequest(f"{error}{await self._leave(group)}")

    async def from_disk(self, folder: str, label: str | None, abort: bool) -> str:
        async with self._lock:
            await self._drop("a load from disk came in the middle of it", self._update.announced)
            status = await self.status()
            version, in_flight = self.labels.number_for(label, status.version), self._in_flight(status, abort)
            self.labels.give(version, label, status.version)
            await self._engine.call(commands.LoadFromDisk(folder=folder, version=version, in_flight=in_flight))
            self._update = _Update()
            return f"Serving version {self.labels[version]}, unverified"

    async def status(self) -> Status:
        status: Status = await self._engine.call(commands.GetStatus())
        return status

    def _in_flight(self, status: Status, abort: bool) -> InFlight:
        if abort:
            return "abort"
        return ("keep" if self.keep_kv else "recompute") if status.paused or status.asleep else "wait"

    def _canonical(self, names: Iterable[str]) -> set[str]:
        schema = self._schema
        return {schema.canonical(part) for name in names for part in schema.part_names(name)} & schema.shapes.keys()

    async def _open(self, group: str, status: Status, abort: bool) -> _Open:
        version, in_flight = self.labels.number_for(self._update.label, status.version), self._in_flight(status, abort)
        try:
            begin = commands.SyncBegin(version=version, in_flight=in_flight, partial=status.has_weights)
            return _Open((await self._engine.call(begin)).sync_id, version, status.version, in_flight)
        except InvalidState as error:
            raise SyncError(f"{error}{await self._leave(group)}") from None

    async def _leave(self, group: str) -> str:
        """For a bucket whose broadcasts will not be taken, or its trainer would wait in them. Returns what to add."""
        with contextlib.suppress(RolloutError):
            await self._engine.call(commands.LeaveGroup(name=group))
            return ". The engine has left the group, so join it again"
        return ""

    async def _finish(self) -> str:
        update, sync = self._update, self._update.sync
        written = self._canonical(sync.names if sync else ())
        try:
            if missing := sorted(update.owed - written):
                raise SyncError(f"No part of the update is served: {update.cause}. It lacks {some_of(missing, 3)}")
            if not sync or not written:
                return "No tensors came, so nothing has changed"
            in_flight = self._in_flight(await self.status(), sync.in_flight == "abort")  # it may have paused since
            self.labels.give(sync.version, update.label, sync.replaces)
            update.sync = None
            await self._engine.call(commands.SyncCommit(sync_id=sync.sync_id, in_flight=in_flight))
        finally:
            await self._start_over()
        tied = {*self._schema.aliases, *self._schema.aliases.values()}
        self._twins = tied - sync.names if written >= self._schema.shapes.keys() else set()
        return f"Serving version {self.labels[sync.version]}, unverified"

    async def _start_over(self) -> None:
        await self._drop("", ())
        self._update = _Update()

    async def _drop(self, cause: str, lost: Iterable[str]) -> None:
        self._stop_lease()
        update, sync = self._update, self._update.sync
        if lost := self._canonical(lost):
            update.cause, update.owed = update.cause or cause, update.owed | lost
        update.sync = None
        self._not_due.set()
        if sync:
            with contextlib.suppress(RolloutError):
                await self._engine.call(commands.SyncAbort(sync_id=sync.sync_id))

    async def _lapse(self) -> None:
        await asyncio.sleep(self._patience)
        async with self._lock:
            self._lease, self._update.lapsed = None, not self._not_due.is_set()
            await self._drop(f"its trainer was silent for {self._patience:g} s before its end", self._update.announced)

    def _stop_lease(self) -> None:
        if self._lease:
            self._lease.cancel()
