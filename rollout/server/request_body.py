"""Reads the bodies of requests, however slowly they come, for as long as some bytes do."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import numpy as np
from aiohttp import web

from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sync_commands import SyncPut

BODY_TIMEOUT = web.AppKey("body_timeout", float)  # for which no byte may come

T = TypeVar("T")


def holds_bucket(request: web.Request) -> bool:
    """Returns whether a body is left for its handler to read with `read_bucket`."""
    is_plain = bool(request.content_length) and "Content-Encoding" not in request.headers
    return request.path == SyncPut.route and is_plain


async def read_body(request: web.Request) -> None:
    """Reads a body, after which `request.read` returns it at once."""
    content_length = request.content_length or 0
    if content_length > request.client_max_size:
        raise web.HTTPRequestEntityTooLarge(request.client_max_size, content_length)
    if not holds_bucket(request):
        await _while_it_comes(request, request.read())


async def read_bucket(request: web.Request) -> memoryview:
    """Reads a body of weights with one copy. aiohttp's own reading makes several, each into new pages."""

    async def fill() -> memoryview:
        body = np.empty(request.content_length or 0, np.uint8).data  # NumPy asks for huge pages
        filled = 0
        async for chunk, _ in request.content.iter_chunks():
            body[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return body[:filled]

    return await _while_it_comes(request, fill())


async def _while_it_comes(request: web.Request, read: Coroutine[Any, Any, T]) -> T:
    try:
        if request.content.is_eof():  # all of it has come with the headers
            return await read
        return await _watch(request, asyncio.create_task(read))
    except web.RequestPayloadError:
        raise InvalidRequest("The body does not match its Content-Encoding, length or chunks") from None


async def _watch(request: web.Request, reading: asyncio.Task[T]) -> T:
    timeout = request.app[BODY_TIMEOUT]
    num_bytes = -1
    try:
        while not reading.done():
            if num_bytes == request.content.total_bytes:
                raise web.HTTPRequestTimeout(text=f"The body stopped after {num_bytes} bytes, for {timeout:g} s")
            num_bytes = request.content.total_bytes
            await asyncio.wait([reading], timeout=timeout)
        return reading.result()
    finally:
        reading.cancel()
