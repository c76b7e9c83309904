"""Which replicas are up, and which of them have the current weights."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping

from msgspec.structs import replace

from rollout.protocol.channel import Channel
from rollout.protocol.commands import Command, GetStatus, Pause, ReplyT, Resume, Sleep, Wake
from rollout.protocol.errors import EngineUnavailable, InvalidRequest, InvalidState, RolloutError
from rollout.protocol.outputs import Status, SyncReport
from rollout.protocol.sync_commands import DropPolicy
from rollout.replicas.policy_directory import PolicyDirectory

log = logging.getLogger("rollout")

Opener = Callable[[], Awaitable[Channel]]

_POLL_SECONDS = 0.5
_LONGEST_RESTART_PAUSE = 60.0


class Replica:
    """One member of a pool: its channel, which is replaced each time it returns, and its last status."""

    def __init__(self, name: str, opener: Opener, on_change: Callable[[], None]) -> None:
        self.name = name
        self.opener = opener
        self.channel: Channel | None = None
        self.status: Status | None = None  # None while it is down
        self.error: str | None = None
        self.load = 0  # samples that it has been given and has not finished
        self._on_change = on_change
        self._polling = asyncio.Lock()

    async def call(self, command: Command[ReplyT]) -> ReplyT:
        """Runs a command, and marks the replica as down if it cannot be reached."""
        channel = self.channel
        try:
            if not channel:
                raise EngineUnavailable(self.error)
            return await channel.call(command)
        except EngineUnavailable as error:
            raise self.lost(channel, error) from error

    def lost(self, channel: Channel | None, error: RolloutError) -> EngineUnavailable:
        """Marks the replica as down, unless `channel` has been replaced since. Returns the error to raise."""
        if channel is self.channel:
            if self.status or not self.error:
                log.warning("%s is down: %s", self.name, error)
            self.status = None
            self.error = str(error)
            self._on_change()
        return EngineUnavailable(f"{self.name} is down: {error}")

    async def poll(self, returning: bool = False) -> None:
        """Updates `status`. A replica that is down stays so, unless it is `returning`."""
        async with self._polling:  # so that an older answer never replaces a newer
            status = await self.call(GetStatus())
            if self.status or returning:
                self.status = status
                self.error = None
                self._on_change()


def _recency(status: Status) -> tuple[int, bool, bool]:
    return status.epoch, bool(status.fingerprint), status.has_weights


def _weights_of(status: Status) -> tuple[int, str]:
    return status.version, status.fingerprint


class ReplicaSet:
    """Owns the replicas, polls them, brings back those that are lost, and decides which of them serve.

    A replica is down, serving, or stale: up, but without the newest weights. An `owned` one is started by its opener.
    Otherwise that only connects to it. The set runs on the pool's event loop.
    """

    def __init__(self, openers: Mapping[str, Opener], owned: bool) -> None:
        self.replicas = [Replica(name, opener, self._review) for name, opener in openers.items()]
        self.serving: list[Replica] = []
        self.newest: Status | None = None  # of the latest commit seen, even if its replica is gone
        self.policies = PolicyDirectory()
        self.modes: dict[str, Command[None]] = {}  # the last pause or resume, and sleep or wake, for those that return
        self.on_change: Callable[[], None] = lambda: None
        self._owned = owned
        self._watchers: list[asyncio.Task[None]] = []
        self._has_started = False
        self._has_agreed = False  # on the weights to serve, once the first attempt to reach each replica had ended

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.status]

    @property
    def is_asleep(self) -> bool:
        return any(replica.status and replica.status.asleep for replica in self.serving)

    def serving_policy(self, name: str | None) -> list[Replica]:
        """Returns the serving replicas that have this policy as it now is. One that has returned may lack it."""
        if name is None:
            return self.serving
        return [
            replica for replica in self.serving if replica.status and self.policies.is_current(name, replica.status)
        ]

    async def start(self) -> None:
        """Opens every replica. One that cannot be reached is left down, unless it is owned."""
        openings = [asyncio.create_task(self._open(replica)) for replica in self.replicas]
        try:
            for opening in asyncio.as_completed(openings):
                try:
                    await opening
                except EngineUnavailable:
                    if self._owned:
                        raise
        except BaseException:
            self._watchers = openings
            await self.close()
            raise
        self._has_started = True
        self._review()
        self._watchers = [asyncio.create_task(self._watch(replica)) for replica in self.replicas]

    def remember_mode(self, command: Command[None]) -> None:
        """Keeps a pause, resume, sleep or wake, to repeat it to replicas that return."""
        match command:
            case Pause() | Resume():
                self.modes["pause"] = command
            case Sleep() | Wake(weights_only=False):  # one that has woken only its weights is still asleep
                self.modes["sleep"] = command

    async def refresh(self) -> None:
        """Polls the replicas that are up."""
        await asyncio.gather(*(replica.poll() for replica in self.up), return_exceptions=True)

    async def note_commit(self, report: SyncReport) -> None:
        """Makes older weights stale from now on, even if every replica that made the commit has died since."""
        await self.refresh()
        if report.policy is not None:
            self.policies.note_commit(report.policy, report.version, report.epoch)
        elif self.newest and self.newest.epoch < report.epoch:
            self.newest = replace(self.newest, version=report.version, epoch=report.epoch, fingerprint="")
            self._review()

    def why_none_serves(self) -> RolloutError:
        if not self.up:
            causes = " ".join(f"{replica.name}: {replica.error}." for replica in self.replicas)
            return EngineUnavailable(f"Every replica is down. {causes}")
        return InvalidState(
            "The replicas that are up have older weights, or started with different ones. Send a complete sync"
        )

    async def close(self) -> None:
        self.on_change = lambda: None
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        await asyncio.gather(*(replica.channel.close() for replica in self.replicas if replica.channel))

    def _review(self) -> None:
        """Works out the newest weights and who serves them, after any replica's status has changed."""
        statuses = {replica: replica.status for replica in self.replicas if replica.status}
        known = list(statuses.values())
        if self.newest:
            # `max` takes the first among equals. Weights that have been served beat those of a replica that returns.
            known.insert(0 if self._has_agreed else len(known), self.newest)
        self.newest = max(known, key=_recency, default=None)
        if self.newest:
            self.serving = self._choose_serving(statuses, self.newest)
            if self._has_started and self.serving:
                self._has_agreed = True
        self.policies.review([statuses[replica] for replica in self.serving])
        if len(statuses) == len(self.replicas):
            self.policies.forget_absent(list(statuses.values()))
        self.on_change()

    def _choose_serving(self, statuses: dict[Replica, Status], newest: Status) -> list[Replica]:
        alike = [replica for replica, status in statuses.items() if _weights_of(status) == _weights_of(newest)]
        has_rival = any(
            status.epoch == newest.epoch and status.has_weights and replica not in alike
            for replica, status in statuses.items()
        )
        if has_rival and not self._has_agreed:  # they started with different weights, and none has a better claim
            return []
        with_weights = [replica for replica in alike if statuses[replica].has_weights]
        return with_weights or alike

    async def _open(self, replica: Replica) -> None:
        """Opens a replica, and puts it into the pool's modes, again if those change meanwhile."""
        replica.channel = await replica.opener()
        applied: dict[str, Command[None]] | None = None
        while applied != self.modes:
            applied = dict(self.modes)
            for command in applied.values():
                await replica.call(command)
            await replica.poll(returning=True)

    async def _drop_left_over(self, replica: Replica) -> None:
        for name in self.policies.left_over(replica.status) if replica.status else ():
            with contextlib.suppress(InvalidRequest, InvalidState):  # it is gone, or the next poll tries again
                await replica.call(DropPolicy(policy=name))

    async def _watch(self, replica: Replica) -> None:
        """Polls a replica while it is up, and tries to open it again while it is down."""
        pause = _POLL_SECONDS
        while True:
            await asyncio.sleep(pause)
            try:
                if replica.status:
                    await replica.poll()
                    await self._drop_left_over(replica)
                    continue
                if replica.channel:
                    await replica.channel.close()
                    replica.channel = None
                if not (self._owned and isinstance(self.modes.get("sleep"), Sleep)):  # the trainer has its memory
                    await self._open(replica)
                    pause = _POLL_SECONDS
                    remark = "" if replica in self.serving else ", and waits for a sync"
                    log.warning("%s is back%s", replica.name, remark)
            except RolloutError as error:
                replica.lost(replica.channel, error)
                if self._owned:
                    pause = min(2 * pause, _LONGEST_RESTART_PAUSE)
