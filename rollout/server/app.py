"""Every route behind one guard, which words each refusal in the dialect of its route."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from rollout.protocol.errors import Failure, RolloutError
from rollout.protocol.wire import MAX_BODY_BYTES
from rollout.server import native, openai, sglang, sglang_generate
from rollout.server.guard import check_caller
from rollout.server.service import SERVICE, Service


def _refusal(request: web.Request, failure: Failure, status: int) -> web.Response:
    if request.path.startswith("/v1/"):
        return openai.refusal(failure, status)
    if request.path in sglang.CONTROLS:
        return sglang.refusal(failure, status)
    return native.refusal(request, failure, status)  # SGLang's clients find `error.message` in this too


async def _generate(request: web.Request) -> web.StreamResponse:
    dialect = sglang_generate if sglang_generate.is_meant(await request.read()) else native
    response: web.StreamResponse = await dialect.generate(request)
    return response


def make_app(service: asyncio.Task[Service], api_key: str | None) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        try:
            check_caller(request, api_key)
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
            return await handler(request)
        except RolloutError as error:
            return _refusal(request, Failure.of(error), error.http_status)
        except web.HTTPClientError as error:
            return _refusal(request, Failure("InvalidRequest", error.text or error.reason), error.status)

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app[SERVICE] = service
    shared = [web.post("/generate", _generate), web.post("/flush_cache", sglang.flush_cache)]
    routes = {(route.method, route.path): route for route in (*native.ROUTES, *openai.ROUTES, *sglang.ROUTES, *shared)}
    app.add_routes(routes.values())
    return app
