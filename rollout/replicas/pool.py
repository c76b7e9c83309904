"""Replicas as one `Channel`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from msgspec.structs import replace

from rollout.protocol import commands, recordings, sync_commands
from rollout.protocol.commands import Command, Generate, Progress, ReplyT, Started
from rollout.protocol.errors import EngineUnavailable, RolloutError, asleep_error, sleep_during_sync_error
from rollout.protocol.outputs import ReplicaStatus, Status
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.versions import restarted_error
from rollout.replicas.recordings import RecordingRouter
from rollout.replicas.replica_set import Opener, Replica, ReplicaSet
from rollout.replicas.router import Router
from rollout.replicas.sync_fanout import SyncFanout
from rollout.utils.aio import may_go_unread

# The fields of `Status` that a pool combines. It takes the others from the replica with the newest weights.
_SUMMED = (
    "max_running",
    "kv_cache_tokens",
    "running",
    "waiting",
    "kv_tokens_used",
    "kv_tokens_unshared",
    "recurrent_states",
    "recurrent_states_used",
    "prompt_tokens",
    "computed_tokens",
    "generated_tokens",
    "preemptions",
    "drafted_tokens",
    "accepted_tokens",
    "self_drafts",
    "self_drafted_tokens",
    "self_accepted_tokens",
)
_TRUE_OF_ANY = ("paused", "asleep", "halted_for_sync", "syncing")


class Pool:
    """Takes the commands of one engine, and answers as one would. It runs on its caller's event loop.

    It owns the replica set, the router, which spreads generations over it, and the fan-out of syncs.
    """

    def __init__(self, replica_set: ReplicaSet, host: str) -> None:
        self.host = host
        self.ended: asyncio.Future[RolloutError] = asyncio.get_running_loop().create_future()  # all were down at once
        self._replica_set = replica_set
        self._router = Router(replica_set)
        self._tracker = self._router.tracker
        self._syncs = SyncFanout(replica_set, self._router)
        self._recordings = RecordingRouter(replica_set)
        self._mode_lock = asyncio.Lock()  # all replicas must get pauses, sleeps and syncs in the same order
        replica_set.on_change = self._on_change

    @property
    def epoch(self) -> int:
        return self._replica_set.newest.epoch if self._replica_set.newest else 0

    @property
    def unfinished_samples(self) -> int:
        return self._tracker.num_unfinished

    @classmethod
    async def start(cls, openers: Mapping[str, Opener], host: str, owned: bool) -> "Pool":
        """Opens a replica for each name in `openers`. See `ReplicaSet` for `owned`."""
        replica_set = ReplicaSet(openers, owned)
        await replica_set.start()
        return cls(replica_set, host)

    async def generate(self, command: Generate) -> AsyncGenerator[Started | Progress]:
        """Has any replica tokenise the call, and then routes its requests."""
        if grammars := command.grammars:
            await self._tracker.before_submission(self._check_grammars(grammars), command.request_ids)
        async with self._tracker.submission_lock:
            await self._check_generation(command)
            prepared = await self._on_any(commands.Prepare(generate=command))
            events = self._router.generate(command, prepared)
            started = await anext(events)
        async with contextlib.aclosing(events):
            yield replace(started, epoch=self.epoch)
            async for event in events:
                yield event

    async def call(self, command: Command[ReplyT]) -> ReplyT:
        reply: ReplyT = await self._hand_to_owner(command)
        return reply

    async def close(self) -> None:
        await self._replica_set.close()

    async def _hand_to_owner(self, command: Command[Any]) -> Any:
        match command:
            case commands.GetStatus():
                return await self._status()
            case commands.GetHealth():
                return await self._health()
            case sync_commands.GetSchema() | commands.Prepare():
                return await self._on_any(command)
            case sync_commands.NewVersion():
                async with self._mode_lock:  # after a sleep that is under way. From here on, the sync refuses sleeps
                    pass
                return await self._syncs.call(command)
            case sync_commands.SyncCommand() | sync_commands.JoinGroup():
                return await self._syncs.call(command)
            case recordings.OpenRecording():
                return await self._recordings.open(command)
            case recordings.RecordingCommand():
                return await self._recordings.call(command)
            case sync_commands.DropPolicy():
                return await self._drop_policy(command)
            case commands.Abort():
                await self._tracker.wait_for_checks(command.request_ids)
                async with self._tracker.submission_lock:
                    await self._router.prepare_abort(command.request_ids)
                return await self._on_all(command)
            case sync_commands.LeaveGroup() | commands.FlushCache():
                return await self._on_all(command)
            case commands.Pause() | commands.Resume() | commands.Sleep() | commands.Wake():
                change = asyncio.create_task(self._change_mode(command))
                may_go_unread(change)
                return await asyncio.shield(change)  # a caller that leaves must not part the replicas
        raise TypeError(f"{type(command).__name__} is not a command for `call`")

    async def _check_grammars(self, grammars: list[tuple[str, str]]) -> None:
        """Has a replica check these grammars, so that preparing their call takes no time for that."""
        params = [SamplingParams(**{name: text}) for name, text in grammars]  # type: ignore[arg-type]
        await self._on_any(commands.Prepare(generate=Generate(prompts=[[0]] * len(params), params=params)))

    async def _check_generation(self, command: Generate) -> None:
        """Refuses what one engine would. It asks the replicas again first, as their last statuses may be old."""
        if self._replica_set.up and self.epoch < command.least_epoch:
            await self._replica_set.refresh()
            if self.epoch < command.least_epoch:
                raise restarted_error()
        for name in command.policies:
            if not self._replica_set.serving_policy(name):
                await self._replica_set.refresh()
            if self._replica_set.serving and not self._replica_set.serving_policy(name):
                raise self._replica_set.policies.why_none_has(name)
        self._tracker.check_new_ids(command.request_ids)  # a replica knows only the requests that it runs itself
        if command.refuse_if_asleep and self._replica_set.is_asleep:
            await self._replica_set.refresh()
            if self._replica_set.is_asleep:
                raise asleep_error()

    def _on_change(self) -> None:
        if not self._replica_set.up and not self.ended.done():
            self.ended.set_result(self._replica_set.why_none_serves())
        self._router.dispatch()

    async def _change_mode(self, command: Command[None]) -> None:
        """Pauses, resumes, wakes or puts to sleep every replica, and those that return later."""
        async with self._mode_lock:
            if isinstance(command, commands.Sleep):
                await self._before_sleep(command)
            was_awake = [replica for replica in self._replica_set.up if replica.status and not replica.status.asleep]
            earlier_modes = dict(self._replica_set.modes)
            self._replica_set.remember_mode(command)  # first, for a replica that is just returning
            try:
                await self._on_all(command)
            except RolloutError:
                self._replica_set.modes = earlier_modes
                if isinstance(command, commands.Sleep):  # another client's sync has reached some replicas first
                    await asyncio.gather(*(each.call(commands.Wake()) for each in was_awake), return_exceptions=True)
                raise
            finally:
                await self._replica_set.refresh()

    async def _drop_policy(self, command: sync_commands.DropPolicy) -> None:
        """Drops a policy from the replicas that have it, and later from those that return with it."""
        replica_set = self._replica_set
        name = command.policy
        await replica_set.refresh()
        holders = [replica for replica in replica_set.up if replica.status and name in replica.status.policies]
        if not holders and name not in replica_set.policies.newest:
            raise replica_set.policies.why_none_has(name)
        epoch = replica_set.policies.epoch_of(name)
        await self._router.hand_over_all()  # so that its queued samples end as they do on one engine
        try:
            if holders:
                await self._on_each(holders, command)
            replica_set.policies.note_drop(name, epoch)
        finally:
            await replica_set.refresh()

    async def _before_sleep(self, command: commands.Sleep) -> None:
        await self._replica_set.refresh()
        if self._syncs.is_syncing:
            raise sleep_during_sync_error()
        if command.discard_weights:  # a replica then takes no new samples, but lets those that it has wait for a sync
            await self._router.hand_over_all()

    async def _on_all(self, command: Command[None]) -> None:
        if not self._replica_set.up:
            raise self._replica_set.why_none_serves()
        await self._on_each(self._replica_set.up, command)

    async def _on_each(self, replicas: list[Replica], command: Command[None]) -> None:
        """Returns or raises when all have answered. Losing a replica on the way is no failure while others live."""
        outcomes = await asyncio.gather(*(replica.call(command) for replica in replicas), return_exceptions=True)
        errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        refusals = [error for error in errors if not isinstance(error, EngineUnavailable)]
        if refusals:
            raise refusals[0]
        if len(errors) == len(replicas):
            raise errors[0]

    async def _on_any(self, command: Command[ReplyT]) -> ReplyT:
        """Asks the least loaded replica, and the next if that one is lost."""
        for replica in sorted(self._replica_set.up, key=lambda replica: replica.load):
            with contextlib.suppress(EngineUnavailable):
                return await replica.call(command)
        raise self._replica_set.why_none_serves()

    async def _status(self) -> Status:
        replica_set = self._replica_set
        await replica_set.refresh()
        candidates = [replica.status for replica in replica_set.serving or replica_set.up if replica.status]
        if not candidates:
            raise replica_set.why_none_serves()
        newest = max(candidates, key=lambda status: status.epoch)

        statuses = [replica.status for replica in replica_set.up]
        sums = {name: sum(getattr(status, name) for status in statuses) for name in _SUMMED}
        sums["waiting"] += self._router.num_waiting
        flags = {name: any(getattr(status, name) for status in statuses) for name in _TRUE_OF_ANY}
        replicas = [self._replica_status(replica) for replica in replica_set.replicas]
        policies = {
            name: each for name, each in replica_set.policies.newest.items() if replica_set.serving_policy(name)
        }
        return replace(newest, replicas=replicas, policies=policies, **sums, **flags)

    async def _health(self) -> list[ReplicaStatus]:
        ranks = {}
        for replica in self._replica_set.up:
            health = await replica.call(commands.GetHealth())
            ranks[replica] = health[0].ranks
        return [
            replace(self._replica_status(replica), ranks=ranks.get(replica, []))
            for replica in self._replica_set.replicas
        ]

    def _replica_status(self, replica: Replica) -> ReplicaStatus:
        if not replica.status:
            return ReplicaStatus(replica.name, "down", None, replica.error)
        is_serving = replica in self._replica_set.serving
        return ReplicaStatus(replica.name, "serving" if is_serving else "stale", replica.status.version, None)
