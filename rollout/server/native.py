"""The native routes: one for each command, in JSON or msgpack."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from rollout.api.assembly import Assembly
from rollout.engine.start import Running
from rollout.protocol.commands import CALLS, Command, Generate, GetStatus
from rollout.protocol.errors import EngineUnavailable, Failure, RolloutError
from rollout.protocol.wire import JSON, MAX_BODY_BYTES, MSGPACK, Failed, Finished, Format
from rollout.server.guard import check_caller

FRONT = web.AppKey("front", asyncio.Task[Running])


def _request_format(request: web.Request) -> Format:
    return MSGPACK if request.content_type.endswith("msgpack") else JSON


def _reply_format(request: web.Request) -> Format:
    accepted = request.headers.get("Accept", "")
    return MSGPACK if "msgpack" in accepted else JSON if "json" in accepted else _request_format(request)


def _reply(request: web.Request, value: Any, status: int = 200) -> web.Response:
    format = _reply_format(request)
    return web.Response(body=format.encode(value), status=status, content_type=format.content_type)


async def _receive(request: web.Request, kind: type[Command]) -> tuple[Running, Any]:
    """Waits for the engine if it is still starting."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    format = _request_format(request)
    command = format.decode(await request.read() or format.encode({}), kind)
    return await asyncio.shield(request.app[FRONT]), command


async def _health(request: web.Request) -> web.Response:
    starting = request.app[FRONT]
    if not starting.done():
        raise EngineUnavailable("The engine is starting")
    if starting.exception() or starting.result().ended.done():
        raise EngineUnavailable("The engine has stopped")
    return _reply(request, {})


async def _call(kind: type[Command], request: web.Request) -> web.Response:
    front, command = await _receive(request, kind)
    return _reply(request, await front.call(command))


async def _generate(request: web.Request) -> web.StreamResponse:
    front, command = await _receive(request, Generate)
    async with contextlib.aclosing(front.generate(command)) as events:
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


def make_app(front: asyncio.Task[Running], api_key: str | None) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        try:
            check_caller(request, api_key)
            return await handler(request)
        except RolloutError as error:
            return _reply(request, Failed(Failure.of(error)), error.http_status)
        except web.HTTPClientError as error:
            return _reply(request, Failed(Failure("InvalidRequest", error.text or error.reason)), error.status)

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app[FRONT] = front
    app.router.add_get("/health", _health)
    app.router.add_get(GetStatus.route, partial(_call, GetStatus))
    app.router.add_post(Generate.route, _generate)
    for kind in CALLS:
        app.router.add_post(kind.route, partial(_call, kind))
    return app
