"""A channel on an event loop of its own, so it stays alive and watched whatever the user's threads are doing."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop
from msgspec.structs import replace

from rollout.client.arguments import command
from rollout.client.collector import Quota
from rollout.protocol.channel import Channel
from rollout.protocol.commands import Abort, Command, Generate, Progress, ReplyT, Started
from rollout.protocol.errors import EngineUnavailable, RolloutError
from rollout.protocol.outputs import SyncReport
from rollout.protocol.sync_commands import LastSync, NewVersion, SyncBegin

if TYPE_CHECKING:
    from rollout.sync.sender.links import Links
    from rollout.sync.sender.transaction import Sync

Event = Started | Progress | BaseException | None  # None ends a generation
T = TypeVar("T")


def _shows_a_sync(event: Started | Progress, has_named_policies: bool) -> bool:
    """Returns whether an event shows that the live weights are not those that the engine started with."""
    if isinstance(event, Started):
        return event.epoch > 0
    if has_named_policies:  # whose versions are their own
        return False
    return any(delta.weight_versions[-1] != 0 for delta in event.deltas if delta.weight_versions)


class Session:
    """Owns a channel, the thread whose event loop runs it, and the memory of this caller's last sync.

    Any thread may call its methods. They hand the work to that loop, and return futures.
    """

    def __init__(self, opening: Coroutine[Any, Any, Channel], timeout: float) -> None:
        self.timeout = timeout
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollout-session", daemon=True)
        self._channel = self._loop.create_task(opening)
        self._calls: set[asyncio.Task[Any]] = set()
        self._links: Links | None = None
        self._closing = threading.Lock()
        self._closed = False
        self._last_sync: LastSync | None = None
        self._has_sampled_synced_weights = False
        self._thread.start()

    def close_with(self, owner: object) -> None:
        """Closes the session when `owner` is collected or Python exits."""
        weakref.finalize(owner, self.close)

    @property
    def host(self) -> str:
        return self._channel.result().host

    def opened(self) -> Future[None]:
        """Returns a future that is done when the channel is open, or has failed to open."""
        return self._run(lambda channel: asyncio.sleep(0))

    def wait_until_open(self) -> None:
        try:
            self.opened().result()
        except BaseException:
            self.close()
            raise

    def submit(self, command: Command[ReplyT]) -> Future[ReplyT]:
        """Runs a command on the channel. Cancelling the future cancels the call."""

        async def call(channel: Channel) -> ReplyT:
            reply = await channel.call(command)
            if isinstance(command, NewVersion) and isinstance(reply, SyncReport):
                self.note_sync(reply, is_adapter_alone=False)
            return reply

        if isinstance(command, NewVersion):
            command = replace(command, last_sync=self._last_sync)
        return self._run(call)

    def repeat(self, command: Command[None], seconds: float) -> Future[None]:
        """Runs a command at intervals, whether or not it succeeds, until the future is cancelled."""

        async def keep_calling(channel: Channel) -> None:
            while True:
                await asyncio.sleep(seconds)
                with contextlib.suppress(RolloutError):
                    await channel.call(command)

        return self._run(keep_calling)

    def note_sync(self, report: SyncReport, is_adapter_alone: bool) -> None:
        """Remembers a commit, so that an engine that is restarted after it refuses to generate."""
        if report.policy is not None:  # it refuses a policy that it lacks anyway
            return
        base_epoch = report.epoch
        if is_adapter_alone:
            base_epoch = self._last_sync.base_epoch if self._last_sync else 0
        self._last_sync = LastSync(report.epoch, report.version, base_epoch)

    def generate(self, command: Generate, quota: int | None, deliver: Callable[[Event], object]) -> Future[None]:
        """Passes each event to `deliver`, on the session's thread. Cancelling the future aborts the samples."""

        async def pump(channel: Channel) -> None:
            async with contextlib.aclosing(channel.generate(command)) as events:
                async for event in events:
                    if not self._has_sampled_synced_weights:
                        self._has_sampled_synced_weights = _shows_a_sync(event, has_named_policies)
                    surplus = quota_counter.surplus_after(event) if quota_counter else None
                    deliver(event)
                    if surplus:
                        await channel.call(Abort(request_ids=surplus))

        def deliver_end(done: Future[None]) -> None:
            if not done.cancelled():
                deliver(done.exception())

        command = replace(command, least_epoch=self.least_epoch())
        has_named_policies = bool(command.policies)
        quota_counter = None if quota is None else Quota(quota)
        future = self._run(pump)
        future.add_done_callback(deliver_end)
        return future

    def sync(self, transport: str, group: Any = None, **begin: Any) -> "Sync":
        # Late, because a process that only generates need not wait for torch and the kernels.
        from rollout.sync.sender.links import Links
        from rollout.sync.sender.transaction import Sync

        self._links = self._links or Links(self)
        return Sync(self, self._links, command(SyncBegin, **begin), transport, group)

    def least_epoch(self) -> int:
        """Returns the epoch below which the engine must have been restarted, and so has lost its synced weights."""
        if self._last_sync:
            return self._last_sync.epoch
        # Any sync will do for a client that only generates: its URL may stand for several servers.
        return 1 if self._has_sampled_synced_weights else 0

    def _run(self, work: Callable[[Channel], Coroutine[Any, Any, T]]) -> Future[T]:
        """Runs `work` on the session's loop, once the channel is open."""

        async def run() -> T:
            task = asyncio.current_task()
            assert task
            self._calls.add(task)
            try:
                return await work(await asyncio.shield(self._channel))
            except asyncio.CancelledError:
                if self._closed:
                    raise EngineUnavailable("The engine or client was closed during this call") from None
                raise
            finally:
                self._calls.discard(task)

        if os.getpid() != self._pid:
            raise EngineUnavailable("An engine or client cannot be used after a fork. Connect a new RolloutClient")
        with self._closing:
            if self._closed:
                raise EngineUnavailable("The engine or client has been closed")
            return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def close(self) -> None:
        """Fails the open calls, closes the channel and ends the thread. In a forked child it does nothing."""
        if os.getpid() != self._pid:
            return
        if threading.current_thread() is self._thread:  # the garbage collector can run anywhere
            threading.Thread(target=self.close).start()
            return
        with self._closing:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._links:
            self._links.close()

    async def _shut_down(self) -> None:
        await asyncio.sleep(0)  # calls that were just submitted must start, to be cancelled
        for task in (self._channel, *self._calls):
            task.cancel()
        channel, *_ = await asyncio.gather(self._channel, *self._calls, return_exceptions=True)
        if not isinstance(channel, BaseException):
            await channel.close()
        leftovers = asyncio.all_tasks() - {asyncio.current_task()}
        if leftovers:
            await asyncio.wait(leftovers, timeout=1)
