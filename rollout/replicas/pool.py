"""Replicas as one `Channel`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from msgspec.structs import replace

from rollout.protocol import commands
from rollout.protocol.commands import Command, Generate, Progress, Started
from rollout.protocol.errors import EngineUnavailable, RolloutError, asleep_error
from rollout.protocol.results import ReplicaStatus, Status
from rollout.replicas.dispatch import Dispatcher
from rollout.replicas.roster import Opener, Roster
from rollout.replicas.syncs import PoolSyncs, on_each

_SUMMED = (
    *("max_running", "kv_cache_tokens", "running", "waiting", "kv_tokens_used", "kv_tokens_unshared"),
    *("prompt_tokens", "computed_tokens", "generated_tokens", "preemptions", "drafted_tokens", "accepted_tokens"),
)


class Pool:
    def __init__(self, roster: Roster, host: str) -> None:
        self.host, self._roster, self._dispatcher = host, roster, Dispatcher(roster)
        self.ended: asyncio.Future[RolloutError] = asyncio.get_running_loop().create_future()  # all were down at once
        self._syncs = PoolSyncs(roster, self._dispatcher)
        self._in_order = asyncio.Lock()  # an abort must not overtake a request that is being prepared
        roster.on_change = self._on_change

    @classmethod
    async def start(cls, openers: Mapping[str, Opener], host: str, owned: bool) -> "Pool":
        roster = Roster(openers, owned)
        await roster.start()
        return cls(roster, host)

    async def generate(self, command: Generate) -> AsyncGenerator[Started | Progress]:
        async with self._in_order:
            if self._roster.newest and self._roster.newest.epoch < command.least_epoch:
                raise EngineUnavailable("These replicas have been restarted, and have older weights until a sync")
            if command.refuse_if_asleep and self._roster.is_asleep:
                await self._roster.refresh()
                if self._roster.is_asleep:
                    raise asleep_error()
            events = self._dispatcher.run(command, await self._on_any(commands.Prepare(generate=command)))
            started = await anext(events)
        async with contextlib.aclosing(events):
            yield started
            async for event in events:
                yield event

    async def call(self, command: Command) -> Any:
        match command:
            case commands.GetStatus():
                return await self._status()
            case commands.GetHealth():
                ranks = {r.name: (await r.call(command))[0].ranks for r in self._roster.up}
                return [replace(each, ranks=ranks.get(each.name, [])) for each in self._replicas()]
            case commands.GetSchema() | commands.Prepare():
                return await self._on_any(command)
            case commands.NewVersion() | commands.SyncCommand() | commands.JoinGroup():
                return await self._syncs.call(command)
            case commands.Abort():
                async with self._in_order:
                    await self._dispatcher.prepare_abort(command.request_ids)
        if not self._roster.up:
            raise self._roster.why_none_serves()
        modes, before = self._roster.modes, dict(self._roster.modes)  # set first, for a replica that is just returning
        if isinstance(command, commands.Pause | commands.Resume):
            modes["pause"] = command
        elif isinstance(command, commands.Sleep) or command == commands.Wake():
            modes["sleep"] = command
        try:
            await on_each(self._roster.up, lambda _: command)
        except RolloutError:
            self._roster.modes = before
            raise
        if isinstance(command, commands.Sleep):
            await self._roster.refresh()
        return None

    async def close(self) -> None:
        await self._roster.close()

    def _on_change(self) -> None:
        if not self._roster.up and not self.ended.done():
            self.ended.set_result(self._roster.why_none_serves())
        self._dispatcher.dispatch()

    async def _on_any(self, command: Command) -> Any:
        for replica in sorted(self._roster.up, key=lambda replica: replica.load):
            with contextlib.suppress(EngineUnavailable):
                return await replica.call(command)
        raise self._roster.why_none_serves()

    async def _status(self) -> Status:
        roster = self._roster
        await roster.refresh()
        if not (statuses := [replica.status for replica in roster.serving or roster.up if replica.status]):
            raise roster.why_none_serves()
        sums = {name: sum(getattr(r.status, name) for r in roster.up) for name in _SUMMED}
        sums["waiting"] += self._dispatcher.waiting
        return replace(max(statuses, key=lambda status: status.epoch), replicas=self._replicas(), **sums)

    def _replicas(self) -> list[ReplicaStatus]:
        return [
            ReplicaStatus(r.name, "serving" if r in self._roster.serving else "stale", r.status.version, None)
            if r.status
            else ReplicaStatus(r.name, "down", None, r.error)
            for r in self._roster.replicas
        ]
