"""Streams a reply as server-sent events, as OpenAI, Anthropic and SGLang do."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from aiohttp import web

from rollout.protocol.codec import JSON
from rollout.protocol.errors import Failure, RolloutError

_BYTES_AT_ONCE = 1 << 18

Batches = AsyncIterator[Iterable[Any]]
ErrorEvent = Callable[[Failure, int], Any]  # words a failure and its status as the last event
Frame = Callable[[Any], bytes]


async def send_events(request: web.Request, batches: Batches, error_event: ErrorEvent) -> web.StreamResponse:
    """Sends each batch of events, and then `[DONE]`."""
    return await _send(request, batches, error_event, _frame, ending=b"data: [DONE]\n\n")


async def send_named_events(request: web.Request, batches: Batches, error_event: ErrorEvent) -> web.StreamResponse:
    """Sends each event under the name in its `type`, as the Responses and Messages APIs do."""
    return await _send(request, batches, error_event, _named_frame, ending=b"")


async def _send(
    request: web.Request, batches: Batches, error_event: ErrorEvent, frame: Frame, ending: bytes
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            async for events in batches:
                await _write(response, events, frame)
        except RolloutError as error:
            await response.write(frame(error_event(Failure.of(error), error.http_status)))
        await response.write_eof(ending)
    return response


async def _write(response: web.StreamResponse, events: Iterable[object], frame: Frame) -> None:
    """Sends events in one write, or if they are large in several, between which other callers get their turn."""
    unsent = bytearray()
    for event in events:
        if len(unsent) >= _BYTES_AT_ONCE:
            await response.write(unsent)
            await asyncio.sleep(0)
            unsent = bytearray()
        unsent += frame(event)
    await response.write(unsent)


def _frame(event: object) -> bytes:
    return b"data: %b\n\n" % JSON.encode(event)


def _named_frame(event: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), _frame(event))
