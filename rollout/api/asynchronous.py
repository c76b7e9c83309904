"""The methods of `AsyncEngine` and `AsyncRolloutClient`. `BlockingApi` documents them."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

from rollout.api.arguments import Params, Prompts, command, generate_command
from rollout.api.assembly import Assembly
from rollout.api.session import Event, Session
from rollout.protocol import commands
from rollout.protocol.commands import InFlight, Progress, Started
from rollout.protocol.results import Sample, SampleDelta, Status, SyncReport

if TYPE_CHECKING:
    from torch import Tensor

    from rollout.weights.sender import Sync, Weights


class AsyncSync:
    """A `Sync` on a thread of its own, where its steps stay in order even if the task that awaits them is cancelled."""

    def __init__(self, sync: "Sync") -> None:
        self._sync, self._thread = sync, ThreadPoolExecutor(1, "rollout-sync")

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

    async def _run(self, step: Any, *arguments: Any) -> None:
        from rollout.weights.sender import on_callers_stream

        try:
            await asyncio.wrap_future(self._thread.submit(on_callers_stream(step), *arguments))
        except asyncio.CancelledError as error:
            self._sync.interrupt()
            self._thread.submit(self._sync.__exit__, type(error), error, None)
            raise


class AsyncApi:
    """Not tied to one event loop. Generation waits through a pause or a sleep, and cancelling it aborts it."""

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
        self, prompts: Prompts, params: Params = None, request_ids: Sequence[str] | None = None
    ) -> list[Sample]:
        assembly = Assembly()
        async for event in self._events(prompts, params, request_ids, "samples"):
            assembly.add(event)
        return assembly.samples

    async def generate_as_completed(
        self, prompts: Prompts, params: Params = None, request_ids: Sequence[str] | None = None
    ) -> AsyncIterator[list[Sample]]:
        assembly = Assembly()
        async with contextlib.aclosing(self._events(prompts, params, request_ids, "samples")) as events:
            async for event in events:
                for group in assembly.add(event):
                    yield group

    async def stream(
        self, prompts: Prompts, params: Params = None, request_ids: Sequence[str] | None = None
    ) -> AsyncIterator[SampleDelta]:
        async with contextlib.aclosing(self._events(prompts, params, request_ids, "tokens")) as events:
            async for event in events:
                for delta in event.deltas if isinstance(event, Progress) else ():
                    yield delta

    async def update_weights(
        self,
        weights: "Weights",
        *,
        version: int | None = None,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
    ) -> SyncReport:
        return await self._update(weights, self.sync(version, in_flight=in_flight, transport=transport))

    async def update_weights_from_tensor(
        self,
        weights: "Weights",
        *,
        version: int | None = None,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
    ) -> SyncReport:
        return await self._update(weights, self.sync(version, in_flight=in_flight, transport=transport, partial=True))

    async def update_weights_from_disk(
        self, folder: str | os.PathLike[str], *, version: int | None = None, in_flight: InFlight = "recompute"
    ) -> SyncReport:
        path = os.path.abspath(folder)
        report: SyncReport = await self._call(commands.LoadFromDisk, folder=path, version=version, in_flight=in_flight)
        return report

    def sync(
        self,
        version: int | None = None,
        *,
        in_flight: InFlight = "recompute",
        transport: str = "auto",
        partial: bool = False,
    ) -> AsyncSync:
        return AsyncSync(self._session.sync(transport, version=version, in_flight=in_flight, partial=partial))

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
        status: Status = await self._call(commands.GetStatus)
        return status

    @staticmethod
    async def _update(weights: "Weights", sync: AsyncSync) -> SyncReport:
        async with sync:
            await sync.put_all(weights)
        assert sync.report
        return sync.report

    async def _call(self, kind: type[commands.Command], **fields: Any) -> Any:
        return await asyncio.wrap_future(self._session.submit(command(kind, **fields)))

    async def _events(
        self, prompts: Prompts, params: Params, request_ids: Sequence[str] | None, stream: str
    ) -> AsyncGenerator[Started | Progress]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        request = generate_command(prompts, params, request_ids, stream=stream)
        running = self._session.generate(
            request, lambda e: loop.is_closed() or loop.call_soon_threadsafe(events.put_nowait, e)
        )
        try:
            while (event := await events.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                yield event
        finally:
            running.cancel()
