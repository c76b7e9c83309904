"""The native routes: one for each command, in JSON or msgpack."""

import contextlib
from functools import partial
from typing import Any

from aiohttp import web

from rollout.api.assembly import Assembly
from rollout.protocol.commands import CALLS, Command, Generate, GetStatus
from rollout.protocol.errors import EngineUnavailable, Failure, RolloutError
from rollout.protocol.results import SyncReport
from rollout.protocol.wire import JSON, MSGPACK, Failed, Finished, Format
from rollout.server.service import SERVICE, Service, service_of


def _request_format(request: web.Request) -> Format:
    return MSGPACK if request.content_type.endswith("msgpack") else JSON


def _reply_format(request: web.Request) -> Format:
    accepted = request.headers.get("Accept", "")
    return MSGPACK if "msgpack" in accepted else JSON if "json" in accepted else _request_format(request)


def _reply(request: web.Request, value: Any, status: int = 200) -> web.Response:
    format = _reply_format(request)
    return web.Response(body=format.encode(value), status=status, content_type=format.content_type)


async def _receive(request: web.Request, kind: type[Command]) -> tuple[Service, Any]:
    format = _request_format(request)
    command = format.decode(await request.read() or format.encode({}), kind)
    return await service_of(request), command


async def health(request: web.Request) -> web.Response:
    starting = request.app[SERVICE]
    if not starting.done():
        raise EngineUnavailable("The engine is starting")
    if starting.exception() or starting.result().engine.ended.done():
        raise EngineUnavailable("The engine has stopped")
    return _reply(request, {})


async def call(kind: type[Command], request: web.Request) -> web.Response:
    service, command = await _receive(request, kind)
    if isinstance(result := await service.engine.call(command), SyncReport):
        service.updates.labels.forget(result.version)
    return _reply(request, result)


async def generate(request: web.Request) -> web.StreamResponse:
    service, command = await _receive(request, Generate)
    async with contextlib.aclosing(service.generate(command)) as events:
        if not command.stream:
            assembly = Assembly()
            async for event in events:
                assembly.add(event)
            return _reply(request, {"samples": assembly.samples})

        started, format = await anext(events), _reply_format(request)  # a refusal still gets its own status
        response = web.StreamResponse(headers={"Content-Type": format.stream_type})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write(format.frame(format.encode(started)))
            last: Finished | Failed = Finished()
            try:
                async for event in events:
                    await response.write(format.frame(format.encode(event)))
            except RolloutError as error:
                last = Failed(Failure.of(error))
            await response.write_eof(format.frame(format.encode(last)))
        return response


def refusal(request: web.Request, failure: Failure, status: int) -> web.Response:
    return _reply(request, Failed(failure), status)


ROUTES = [
    web.get("/health", health),
    web.get(GetStatus.route, partial(call, GetStatus)),
    *(web.post(kind.route, partial(call, kind)) for kind in CALLS),
]
