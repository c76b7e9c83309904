"""Puts every route behind one middleware, which checks each request and words each refusal in its route's dialect."""

import asyncio
import contextlib
import functools
import logging
from typing import Any

from aiohttp import web

from rollout.protocol.codec import MAX_BODY_BYTES, RETRY_SECONDS
from rollout.protocol.errors import Failure, RolloutError
from rollout.protocol.recordings import MAX_RECORDED_BYTES
from rollout.server import native
from rollout.server.auth import KEYS, ApiKeys
from rollout.server.compat import anthropic
from rollout.server.compat.openai import errors as openai_errors
from rollout.server.compat.openai import routes as openai_routes
from rollout.server.compat.sglang import control
from rollout.server.compat.sglang.generate import GENERATE_ROUTE
from rollout.server.compat.sglang.generate_body import Sampling
from rollout.server.connections import check_room_to_generate, close_if_files_are_short
from rollout.server.garbage import FailedBodies
from rollout.server.monitoring.recorder import MONITOR, Monitor
from rollout.server.monitoring.routes import MONITORING_ROUTES
from rollout.server.openapi import openapi_document
from rollout.server.recordings.routes import AGENT_ROUTES, TRAINER_ROUTES
from rollout.server.recordings.store import MAX_AGENT_BODY_BYTES, RECORDINGS, Recordings
from rollout.server.request_body import BODY_TIMEOUT, read_body
from rollout.server.route import Access, Handler, Route, json_reply
from rollout.server.shared_routes import SHARED_HANDLERS
from rollout.server.state import STATE, ServerState

log = logging.getLogger("rollout")

_LONGEST_MESSAGE = 4000


@functools.cache
def _document() -> dict[str, Any]:
    return openapi_document(DIALECTS, nested_bodies=[Sampling])


async def _openapi(_: web.Request) -> web.Response:
    return json_reply(_document())


DIALECTS = {
    "native": [*native.ROUTES, *TRAINER_ROUTES],
    "openai": openai_routes.ROUTES,
    "anthropic": anthropic.ROUTES,
    "recording": AGENT_ROUTES,
    "sglang": [*control.ROUTES, GENERATE_ROUTE],
    "monitoring": [*MONITORING_ROUTES, Route("GET", "/openapi.json", _openapi, "api")],
}
_ROUTES = {(route.method, route.path): route for routes in DIALECTS.values() for route in routes}
_GENERATING_PATHS = {route.path for route in _ROUTES.values() if route.generates}


def make_app(
    starting: asyncio.Task[ServerState],
    monitor: Monitor,
    keys: ApiKeys,
    timeout: float,
    max_recorded_bytes: int = MAX_RECORDED_BYTES,
) -> web.Application:
    """Builds the application. It answers at once, and the routes that need the engine wait for `starting`."""
    accesses: dict[web.AbstractRoute, Access] = {}
    failed_bodies = FailedBodies()

    @web.middleware
    async def check_and_answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        access = accesses.get(request.match_info.route, "api")
        has_failed = True  # also if its caller leaves
        try:
            response = await _check_and_answer(request, handler, access)
            has_failed = response.status >= 400
            return response
        finally:
            if has_failed and request.body_exists:
                failed_bodies.add(request.content.total_bytes)

    app = web.Application(middlewares=[check_and_answer], client_max_size=MAX_BODY_BYTES)
    app.on_response_prepare.append(close_if_files_are_short)
    app[STATE] = starting
    app[MONITOR] = monitor
    app[KEYS] = keys
    app[RECORDINGS] = Recordings(max_recorded_bytes)
    app[BODY_TIMEOUT] = timeout
    for (method, path), route in _ROUTES.items():
        handler = SHARED_HANDLERS.get((method, path), route.handler)
        for added in web.route(method, path, handler).register(app.router):
            for sibling in added.resource or ():  # aiohttp adds a HEAD route beside each GET
                accesses.setdefault(sibling, route.access)
    return app


async def _check_and_answer(request: web.Request, handler: Handler, access: Access) -> web.StreamResponse:
    """Runs a handler if the request may use it, turns an error into a refusal, and counts the answer."""
    resource = request.match_info.route.resource
    path = resource.canonical if resource else "unknown"
    failure = None
    recording = None
    try:
        if request.path.startswith("/recordings/") and request.match_info.http_exception:
            raise request.match_info.http_exception  # an agent that tries a route must not hear that its key is wrong
        if access == "recording":
            recording = request.app[RECORDINGS].of_agent(request)
            request = request.clone(client_max_size=MAX_AGENT_BODY_BYTES)
        else:
            request.app[KEYS].check(request, access)
        with recording.open_request() if recording else contextlib.nullcontext():
            if request.body_exists:
                await read_body(request)
            if path in _GENERATING_PATHS:
                check_room_to_generate(request)
            response = await handler(request)
    except web.HTTPClientError as error:
        failure = Failure("InvalidRequest", error.text or error.reason)
        response = _refusal(request, failure, error.status)
    except Exception as error:
        if request.writer.output_size:  # a stream has begun, so all that is left is to cut it
            raise
        if not isinstance(error, RolloutError):
            log.exception("A request has met a bug")
        failure = Failure.of(error)
        response = _refusal(request, failure, getattr(error, "http_status", 500))
    if response.status == 429:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    if recording and failure:
        recording.note_failure(failure.message)
    request.app[MONITOR].answered(path, response.status, failure)
    return response


def _refusal(request: web.Request, failure: Failure, status: int) -> web.Response:
    message = failure.message
    if len(message) > _LONGEST_MESSAGE:  # it quotes its input; the field is at one of its ends
        half = _LONGEST_MESSAGE // 2
        failure.message = f"{message[:half]} ... {message[-half:]}"
    if "/v1/messages" in request.path:
        return anthropic.refusal(failure, status)
    if "/v1/" in request.path:
        return openai_errors.refusal(failure, status)
    if request.path in control.CONTROL_PATHS:
        return control.refusal(failure, status)
    return native.refusal(request, failure, status)  # SGLang's clients find `error.message` in this too
