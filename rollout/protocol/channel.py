"""The two calls that every interface is built on."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from rollout.protocol.commands import Command, Generate, Progress, Started


class Channel(Protocol):
    """An engine in this process, one across HTTP, or a pool of either."""

    host: str  # an address of the engine's, to choose the interface that a broadcast uses

    async def call(self, command: Command) -> Any: ...

    def generate(self, command: Generate) -> AsyncGenerator[Started | Progress]: ...

    async def close(self) -> None: ...
