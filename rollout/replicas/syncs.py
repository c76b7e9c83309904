"""One sync on every replica. It goes on without one that is lost, unless that breaks the broadcast group."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from rollout.protocol import commands
from rollout.protocol.commands import Command, Connected, NewVersion, SyncOpened
from rollout.protocol.errors import EngineUnavailable, RolloutError, SyncError
from rollout.protocol.futures import let_all_finish, may_go_unread
from rollout.protocol.results import SyncReport
from rollout.replicas.dispatch import Dispatcher
from rollout.replicas.roster import Replica, Roster

log = logging.getLogger("rollout")


async def on_each(
    replicas: list[Replica], command_for: Callable[[Replica], Command], all_needed: bool = False
) -> dict[Replica, Any]:
    """The replies of those that are not lost on the way. Any other failure is raised at once."""
    replies: dict[Replica, Any] = {}
    losses: list[EngineUnavailable] = []

    async def ask(replica: Replica) -> None:
        try:
            replies[replica] = await replica.call(command_for(replica))
        except EngineUnavailable as error:
            losses.append(error)
            if all_needed or len(losses) == len(replicas):
                raise

    await asyncio.gather(*map(ask, replicas))
    return {replica: replies[replica] for replica in replicas if replica in replies}


def _in_its_place(
    command: commands.SyncConnect | commands.JoinGroup, ranks: dict[Replica, int], replica: Replica
) -> Command:
    """A replica's ranks follow those of the replicas before it in a group."""
    if not (rendezvous := command.rendezvous):
        return command
    before = sum(ranks[each] for each in itertools.takewhile(lambda each: each is not replica, ranks))
    return replace(command, rendezvous=replace(rendezvous, first_rank=rendezvous.first_rank + before))


class _Sync:
    def __init__(self, begin: commands.SyncBegin, opened: dict[Replica, SyncOpened]) -> None:
        self.begin, self.ranks = begin, {replica: each.ranks for replica, each in opened.items()}
        self.holds: dict[Replica, asyncio.Task[bool]] = {}
        self._channels = {replica: replica.channel for replica in opened}

    @property
    def members(self) -> list[Replica]:
        """One that has been lost and is back knows nothing of this sync."""
        if members := [replica for replica in self.ranks if replica.channel is self._channels[replica]]:
            return members
        raise EngineUnavailable("Every replica that began this sync has been lost")

    async def on_members(self, command_for: Callable[[Replica], Command], all_needed: bool) -> list[Any]:
        replies = await on_each(self.members, command_for, all_needed)
        self.ranks = {replica: ranks for replica, ranks in self.ranks.items() if replica in replies}
        return list(replies.values())


class PoolSyncs:
    def __init__(self, roster: Roster, dispatcher: Dispatcher) -> None:
        self._roster, self._dispatcher = roster, dispatcher
        self._current: _Sync | None = None  # the replicas themselves see to it that there is only one

    async def call(self, command: Command) -> Any:
        match command:
            case commands.SyncBegin():
                return await self._begin(command)
            case commands.LoadFromDisk():
                numbered = await self._numbered(command)
                return await self._commit(self._roster.up, numbered, numbered)
            case commands.SyncAbort():
                return await self._abort(command.sync_id)
            case commands.JoinGroup():
                ranks = {replica: replica.status.tp_size for replica in self._roster.replicas if replica.status}
                await on_each(self._roster.replicas, partial(_in_its_place, command, ranks), all_needed=True)
                return None
        assert isinstance(command, commands.SyncCommand)
        if not (sync := self._current) or sync.begin.sync_id != command.sync_id:
            if isinstance(command, commands.SyncHold):
                return False
            raise SyncError(f"sync_id {command.sync_id!r:.40} names no open sync")
        if isinstance(command, commands.SyncHold):
            return await self._hold(sync, command)
        if isinstance(command, commands.SyncConnect):
            return await self._connect(sync, command)
        try:
            if isinstance(command, commands.SyncPut):
                await sync.on_members(lambda _: command, all_needed=command.transport == "broadcast")
                return None
            if isinstance(command, commands.SyncReceive):  # none may be aborted while the trainer still broadcasts
                await let_all_finish(replica.call(command) for replica in sync.members)
                return None
            return await self._commit(sync.members, command, sync.begin)
        except RolloutError:
            await self._abort(command.sync_id)
            raise

    async def _numbered(self, command: NewVersion) -> Any:
        await self._roster.refresh()
        if not (newest := self._roster.newest) or not self._roster.up:
            raise self._roster.why_none_serves()
        if command.version is None:
            command = replace(command, version=newest.version + 1, after_epoch=newest.epoch)
        return replace(command, epoch=command.epoch or max(newest.epoch + 1, time.time_ns() // 1000))

    async def _settle(self, in_flight: str) -> None:
        if in_flight in ("wait", "abort"):
            await self._dispatcher.hand_over_all()

    async def _begin(self, command: commands.SyncBegin) -> SyncOpened:
        sync_id = command.sync_id or secrets.token_hex(8)
        command = replace(await self._numbered(command), sync_id=sync_id)
        if not (members := self._roster.serving if command.partial else self._roster.up):
            raise self._roster.why_none_serves()
        if not all(replica.status and replica.status.staging for replica in members):
            await self._settle(command.in_flight)
        try:
            opened = await on_each(members, lambda _: command)
            first, *others = opened.values()
            if any((each.schema, each.bucket_bytes) != (first.schema, first.bucket_bytes) for each in others):
                raise SyncError("The replicas differ in model, dtype or kind of device, so one sync cannot serve them")
        except RolloutError:
            await self._abort(sync_id)
            raise
        self._current = sync = _Sync(command, opened)
        link_id = " ".join(str(each.link_id) for each in opened.values())
        held = first.held if all(each.held == first.held for each in others) else {}
        return replace(first, ranks=sum(sync.ranks.values()), link_id=link_id, held=held)

    async def _connect(self, sync: _Sync, command: commands.SyncConnect) -> Connected:
        command_for = partial(_in_its_place, command, sync.ranks)
        links: list[Connected] = await sync.on_members(command_for, all_needed=bool(command.rendezvous))
        rings, slices = [ring for link in links for ring in link.rings], [s for link in links for s in link.slices]
        return Connected(" ".join(link.link_id for link in links), rings, slices)

    async def _hold(self, sync: _Sync, command: commands.SyncHold) -> bool:
        """Answers with the first, so that a frozen replica does not cost the others their lease."""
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
            for hold in sync.holds.values():
                hold.cancel()
            raise
        raise self._roster.why_none_serves()

    async def _commit(self, members: list[Replica], command: Command, begin: NewVersion) -> SyncReport:
        """One commit makes the version current. A replica that fails at this point is left stale."""
        await self._settle(getattr(command, "in_flight", None) or begin.in_flight)
        outcomes = await asyncio.gather(*(replica.call(command) for replica in members), return_exceptions=True)
        if not (reports := [outcome for outcome in outcomes if isinstance(outcome, SyncReport)]):
            raise min(
                outcomes, key=lambda error: isinstance(error, EngineUnavailable), default=self._roster.why_none_serves()
            )
        await self._roster.note_commit(reports[0].version, begin.epoch or 0)
        for replica, outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                log.warning("%s has missed a sync, and gets no requests until the next: %s", replica.name, outcome)
        slowest = {name: max(getattr(report, name) for report in reports) for name in ("seconds", "stall_seconds")}
        return replace(reports[0], staged=all(report.staged for report in reports), **slowest)

    async def _abort(self, sync_id: str) -> str | None:
        """Raises if that shows a replica to be lost, which may be why the sync has failed."""
        abort = commands.SyncAbort(sync_id=sync_id)
        return next(filter(None, await let_all_finish(replica.call(abort) for replica in self._roster.up)), None)
