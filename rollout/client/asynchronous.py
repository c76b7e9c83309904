"""The methods of `AsyncEngine` and `AsyncRolloutClient`. `BlockingApi` documents them."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rollout.client.arguments import Params, Prompts, Sequences, command, folder_path, generate_command, score_command
from rollout.client.collector import SampleCollector, deltas_of
from rollout.client.session import Event, Session
from rollout.protocol import commands, sync_commands
from rollout.protocol.commands import Command, Progress, ReplyT, Started
from rollout.protocol.outputs import Sample, SampleDelta, Status, SyncReport
from rollout.protocol.scoring import Score, scores_of
from rollout.protocol.sync_commands import InFlight

if TYPE_CHECKING:
    from torch import Tensor

    from rollout.sync.sender.inputs import Weights
    from rollout.sync.sender.transaction import Sync

T = TypeVar("T")


class AsyncSync:
    """A `Sync` on a thread of its own, where its steps stay in order even if the task that awaits them is cancelled."""

    def __init__(self, sync: "Sync") -> None:
        self._sync = sync
        self._thread = ThreadPoolExecutor(1, "rollout-sync")

    @property
    def report(self) -> SyncReport | None:
        return self._sync.report

    async def __aenter__(self) -> Self:
        await self._run(self._sync.__enter__)
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            await self._run(self._sync.__exit__, kind, error, traceback)
        finally:
            self._thread.shutdown(wait=False)

    async def put(self, name: str, tensor: "Tensor") -> None:
        await self._run(self._sync.put, name, tensor)

    async def put_all(self, weights: "Weights") -> None:
        await self._run(self._sync.put_all, weights)

    async def update(self, weights: "Weights") -> SyncReport:
        try:
            await self._run(self._sync.update, weights)
        finally:
            self._thread.shutdown(wait=False)
        assert self.report
        return self.report

    async def _run(self, step: Callable[..., object], *arguments: Any) -> None:
        from rollout.sync.sender.transaction import on_callers_stream

        try:
            await asyncio.wrap_future(self._thread.submit(on_callers_stream(step), *arguments))
        except asyncio.CancelledError as error:
            self._sync.interrupt()
            self._thread.submit(self._sync.__exit__, type(error), error, None)
            raise


class AsyncApi:
    """Awaitable methods on a session, which any event loop may call.

    Generation waits through a pause or a sleep, and cancelling it aborts it.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        session.close_with(self)

    async def __aenter__(self) -> Self:
        try:
            await asyncio.wrap_future(self._session.opened())
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._session.close)

    async def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        request_ids: Sequence[str] | None = None,
        *,
        quota: int | None = None,
    ) -> list[Sample]:
        return await self._samples(generate_command(prompts, params, request_ids, stream="samples"), quota)

    def generate_as_completed(
        self,
        prompts: Prompts,
        params: Params = None,
        request_ids: Sequence[str] | None = None,
        *,
        quota: int | None = None,
    ) -> AsyncIterator[list[Sample]]:
        call = generate_command(prompts, params, request_ids, stream="samples")
        return self._results(call, quota, SampleCollector().add)

    def stream(
        self, prompts: Prompts, params: Params = None, request_ids: Sequence[str] | None = None
    ) -> AsyncIterator[SampleDelta]:
        call = generate_command(prompts, params, request_ids, stream="tokens")
        return self._results(call, None, deltas_of)

    async def score(
        self, sequences: Sequences, params: Params = None, request_ids: Sequence[str] | None = None
    ) -> list[Score]:
        return scores_of(await self._samples(score_command(sequences, params, request_ids)))

    async def update_weights(
        self,
        weights: "Weights",
        *,
        version: int | None = None,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
        group: Any = None,
        policy: str | None = None,
    ) -> SyncReport:
        sync = self.sync(version, in_flight=in_flight, transport=transport, group=group, policy=policy)
        return await sync.update(weights)

    async def update_weights_from_tensor(
        self,
        weights: "Weights",
        *,
        version: int | None = None,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
        group: Any = None,
    ) -> SyncReport:
        sync = self.sync(version, in_flight=in_flight, transport=transport, group=group, partial=True)
        return await sync.update(weights)

    async def update_weights_from_disk(
        self,
        folder: str | os.PathLike[str],
        *,
        version: int | None = None,
        in_flight: InFlight = "recompute",
        policy: str | None = None,
    ) -> SyncReport:
        path = folder_path(folder)
        fields = {"folder": path, "version": version, "in_flight": in_flight, "policy": policy}
        report = await self._call(sync_commands.LoadFromDisk, **fields)
        assert report  # only a load that does not commit has none
        return report

    async def snapshot(self, policy: str, *, in_flight: InFlight = "recompute") -> SyncReport:
        report = await self._call(sync_commands.Snapshot, policy=policy, in_flight=in_flight)
        assert report
        return report

    async def drop_policy(self, policy: str) -> None:
        await self._call(sync_commands.DropPolicy, policy=policy)

    def sync(
        self,
        version: int | None = None,
        *,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
        group: Any = None,
        partial: bool = False,
        policy: str | None = None,
    ) -> AsyncSync:
        begin = {"version": version, "in_flight": in_flight, "partial": partial, "policy": policy}
        return AsyncSync(self._session.sync(transport, group, **begin))

    async def pause(self) -> None:
        await self._call(commands.Pause)

    async def resume(self) -> None:
        await self._call(commands.Resume)

    async def sleep(self, discard_weights: bool = False) -> None:
        await self._call(commands.Sleep, discard_weights=discard_weights)

    async def wake(self, weights_only: bool = False) -> None:
        await self._call(commands.Wake, weights_only=weights_only)

    async def abort(self, request_ids: Sequence[str] | None = None) -> None:
        await self._call(commands.Abort, request_ids=request_ids)

    async def flush_cache(self) -> None:
        await self._call(commands.FlushCache)

    async def status(self) -> Status:
        return await self._call(commands.GetStatus)

    async def _call(self, kind: type[Command[ReplyT]], **fields: Any) -> ReplyT:
        return await asyncio.wrap_future(self._session.submit(command(kind, **fields)))

    async def _samples(self, call: commands.Generate, quota: int | None = None) -> list[Sample]:
        collector = SampleCollector()

        def collect(event: Event) -> None:  # on the session's thread, so that this loop is woken only once
            if isinstance(event, Started | Progress):
                collector.add(event)

        await asyncio.wrap_future(self._session.generate(call, quota, collect))
        return collector.samples

    def _results(
        self, call: commands.Generate, quota: int | None, results_of: Callable[[Started | Progress], list[T]]
    ) -> AsyncIterator[T]:
        """Submits a call at once, and yields the results of each event. Dropping the iterator aborts the samples."""
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(event: Event) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(events.put_nowait, event)

        running = self._session.generate(call, quota, deliver)

        async def read() -> AsyncIterator[T]:
            try:
                while (event := await events.get()) is not None:
                    if isinstance(event, BaseException):
                        raise event
                    for result in results_of(event):
                        yield result
            finally:
                running.cancel()

        reader = read()
        weakref.finalize(reader, running.cancel).atexit = False
        return reader
