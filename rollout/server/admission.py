"""The engine as a server's routes reach it: with its seeds, a bound on its queue, and an orderly end."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from rollout.client.collector import deltas_of
from rollout.frontend.startup import Running
from rollout.protocol.commands import Abort, Command, Generate, Prepare, Progress, ReplyT, Started
from rollout.protocol.errors import EngineUnavailable, QueueFull, RolloutError
from rollout.protocol.outputs import Status
from rollout.protocol.sampling_params import SamplingParams

STOPPING = "The server is stopping"
_GRACE_SECONDS = 5
_DELTAS_AT_ONCE = 256

Events = AsyncGenerator[Started | Progress]


class AdmissionController:
    """Passes the routes' commands to the engine, unless its queue is full or the server is stopping.

    It owns the count of open generations and the seeds from `--random-seed`, and runs on the server's event loop.
    """

    def __init__(self, engine: Running, max_queue: int, seed: int | None) -> None:
        self.ended = engine.ended
        self.stopping = False
        self.busy = asyncio.Event()  # set while any generation is open
        self.last_status: Status | None = None  # for when the engine can no longer be asked
        self._engine = engine
        self._max_queue = max_queue
        self._seeds = None if seed is None else random.Random(seed)
        self._num_open_generations = 0
        self._num_arriving_samples = 0  # admitted, but not yet taken by the engine

    @property
    def epoch(self) -> int:
        return self._engine.epoch

    async def call(self, command: Command[ReplyT]) -> ReplyT:
        if self.stopping:
            raise EngineUnavailable(STOPPING)
        if isinstance(command, Prepare):
            self._add_seeds(command.generate)
        result = await self._engine.call(command)
        if isinstance(result, Status):
            self.last_status = result
        return result

    @contextlib.asynccontextmanager
    async def generation(self, command: Generate) -> AsyncGenerator[Events]:
        """Admits a generation and gives its events, or raises `QueueFull`.

        A call of any size is let in while there is any room, so small ones cannot starve it. Only unfinished samples
        take room, so a caller that has stopped reading keeps nobody out.
        """
        if self.stopping:
            raise EngineUnavailable(STOPPING)
        num_samples = self._num_arriving_samples + self._engine.unfinished_samples
        if num_samples >= self._max_queue:
            raise QueueFull(f"Open requests have {num_samples} samples, and --max-queue is {self._max_queue}")
        self._num_open_generations += 1
        self.busy.set()
        self._add_seeds(command)
        try:
            async with contextlib.aclosing(self._events(command)) as events:
                yield events
        finally:
            self._num_open_generations -= 1
            if not self._num_open_generations:
                self.busy.clear()

    async def close(self) -> None:
        """Stops the engine. Samples end with the tokens that they have, and an open sync ends with the workers."""
        self.stopping = True
        with contextlib.suppress(TimeoutError, RolloutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                await self._engine.call(Abort())
                while self._num_open_generations:
                    await asyncio.sleep(0.01)
        await self._engine.close()

    async def _events(self, command: Generate) -> Events:
        """Yields the engine's events, with a backlog cut into parts between which other callers get their turn."""
        async with contextlib.aclosing(self._engine.generate(command)) as events:
            num_samples = command.num_samples
            self._num_arriving_samples += num_samples
            try:
                started = await anext(events)
            finally:
                self._num_arriving_samples -= num_samples
            yield replace(started, epoch=self._engine.epoch)
            async for event in events:
                deltas = deltas_of(event)
                for start in range(0, len(deltas), _DELTAS_AT_ONCE):
                    if start:
                        await asyncio.sleep(0)
                    yield Progress(deltas[start : start + _DELTAS_AT_ONCE])

    def _add_seeds(self, command: Generate) -> None:
        """Gives the requests that bring no seed the next ones from `--random-seed`, if that was set."""
        if isinstance(command.params, list):
            command.params = [self._seeded(params) for params in command.params]
        else:
            command.params = self._seeded(command.params)

    def _seeded(self, params: SamplingParams) -> SamplingParams:
        if self._seeds is None or params.seed is not None:
            return params
        return replace(params, seed=self._seeds.getrandbits(63))
