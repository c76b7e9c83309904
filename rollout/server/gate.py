"""The engine as a server's routes reach it: with its seeds, a bound on its queue, and an orderly end."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import replace

from rollout.engine.start import Running
from rollout.protocol.commands import Abort, Command, Generate, Prepare, Progress, Started
from rollout.protocol.errors import EngineUnavailable, QueueFull, RolloutError
from rollout.protocol.results import Status, SyncReport
from rollout.server.monitor import Monitor

STOPPING = "The server is stopping"
_GRACE_SECONDS = 5


class Gate:
    def __init__(self, engine: Running, monitor: Monitor, max_queue: int, seed: int | None) -> None:
        self.host, self.ended, self.stopping = engine.host, engine.ended, False
        self._engine, self._monitor, self._max_queue = engine, monitor, max_queue
        self._seeds = None if seed is None else random.Random(seed)
        self._samples = 0  # of the open generations
        self._following = asyncio.create_task(monitor.follow(self))

    @property
    def last_status(self) -> Status:
        assert self._monitor.status
        return self._monitor.status

    async def call(self, command: Command) -> Any:
        if self.stopping:
            raise EngineUnavailable(STOPPING)
        if isinstance(command, Prepare):
            self._seed(command.generate)
        if isinstance(result := await self._engine.call(command), SyncReport):
            self._monitor.sync_committed(result)
        return result

    @contextlib.asynccontextmanager
    async def generation(self, command: Generate) -> AsyncGenerator[AsyncGenerator[Started | Progress]]:
        """A call of any size is let in while there is any room, so small ones cannot starve it."""
        if self.stopping:
            raise EngineUnavailable(STOPPING)
        if self._samples >= self._max_queue:
            raise QueueFull(f"Open requests have {self._samples} samples, and --max-queue is {self._max_queue}")
        self._samples += (count := command.sample_count)
        self._monitor.busy.set()
        self._seed(command)
        try:
            async with contextlib.aclosing(self._engine.generate(command)) as events:
                yield events
        finally:
            self._samples -= count
            if not self._samples:
                self._monitor.busy.clear()

    def _seed(self, command: Generate) -> None:
        def seeded(params: Any) -> Any:
            return replace(params, seed=self._seeds.getrandbits(63)) if self._seeds and params.seed is None else params

        given = command.params
        command.params = list(map(seeded, given)) if isinstance(given, list) else seeded(given)

    async def close(self) -> None:
        """Samples end with the tokens that they have. An open sync ends with the ranks."""
        self.stopping = True
        self._following.cancel()
        with contextlib.suppress(TimeoutError, RolloutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                await self._engine.call(Abort())
                while self._samples:
                    await asyncio.sleep(0.01)
        await self._engine.close()
