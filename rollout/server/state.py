"""What the routes of one server share."""

import asyncio
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from aiohttp import web

from rollout.frontend.tokenizer import Tokenizer
from rollout.protocol.codec import MAX_QUEUE
from rollout.protocol.errors import EngineUnavailable
from rollout.protocol.options import EngineOptions
from rollout.protocol.outputs import Status
from rollout.protocol.recordings import MAX_RECORDED_BYTES
from rollout.protocol.sync_commands import Schema
from rollout.server.admission import STOPPING, AdmissionController


class ServerOptions(msgspec.Struct):
    """The flags of `rollout serve` that concern the server and not its engine."""

    served_model_name: str | None = None
    weight_version: str = "default"
    random_seed: int | None = None
    max_queue: int = MAX_QUEUE
    max_recorded_bytes: int = MAX_RECORDED_BYTES
    reported: dict[str, Any] = {}  # for /server_info


class VersionNamer(Protocol):
    """Gives the names that one generation shows for the versions that drew its tokens."""

    def version_name(self, version: int) -> str: ...


class WeightVersions(Protocol):
    """What the other dialects need of SGLang's, whose trainers name their versions and update over several calls."""

    async def wait_until_servable(self) -> None:
        """Waits until a request would not be served weights older than a bucket that has been acknowledged."""

    def native_sync_committed(self, version: int) -> None:
        """Notes that a sync on the native routes has committed this version."""

    def track_generation(self, request_ids: list[str]) -> AbstractContextManager[VersionNamer]:
        """Registers a generation while it runs, so that it keeps its version names and can be aborted by a prefix."""


@dataclass(frozen=True)
class ServerState:
    """The parts of a server whose engine has started. Each part owns its state, and all run on one event loop."""

    engine: AdmissionController
    versions: WeightVersions
    tokenizer: Tokenizer | None
    info: Status  # as it was at the start, so read only the fields that never change
    schema: Schema
    engine_options: EngineOptions
    server_options: ServerOptions

    @property
    def model_name(self) -> str:
        return self.server_options.served_model_name or self.engine_options.model

    @property
    def live_names(self) -> tuple[str, ...]:
        """The values of `model` that stand for the live policy."""
        return (self.model_name, self.engine_options.model, "default")


STATE = web.AppKey("state", asyncio.Task[ServerState])


async def state_of(request: web.Request) -> ServerState:
    """Returns the server's state, after waiting for the engine if it is still starting."""
    starting = request.app[STATE]
    if not starting.done():
        await asyncio.wait([starting])
    if starting.cancelled():
        raise EngineUnavailable(STOPPING)
    return starting.result()
