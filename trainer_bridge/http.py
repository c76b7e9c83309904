"""An engine across HTTP. A call may take as long as it needs, provided that the server goes on answering."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from rollout.protocol.channel import Channel
from rollout.protocol.commands import Abort, Command, Generate, Prepare, Progress, Started
from rollout.protocol.errors import EngineUnavailable, InvalidRequest, QueueFull
from rollout.protocol.wire import LENGTH_BYTES, MSGPACK, RETRY_SECONDS, Event, Failed, Finished, allow_many_connections
from rollout.replicas.pool import Pool
from trainer_bridge.held import HeldCall

_PROBES = 4  # this many unanswered health checks in a row fill the timeout


async def _next_event(response: aiohttp.ClientResponse) -> Any:
    length = int.from_bytes(await response.content.readexactly(LENGTH_BYTES), "big")
    if isinstance(event := MSGPACK.decode(await response.content.readexactly(length), Event), Failed):
        raise event.error.error()
    return event


class HttpChannel:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.host = urlsplit(url).hostname or ""
        self._url, self._timeout = url, timeout
        headers = {"Content-Type": MSGPACK.content_type} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        # No limit on connections: `resume` must not queue behind the requests that wait for it.
        allow_many_connections()
        connector = aiohttp.TCPConnector(limit=0)
        self._http = aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout())
        self._deadlines: set[asyncio.Timeout] = set()
        self._held: set[HeldCall] = set()
        self._watch = asyncio.create_task(self._watch_server())

    async def call(self, command: Command) -> Any:
        if isinstance(command, Abort):
            for held in self._held:
                held.aborts.append(command)
        async with self._post(command) as response:
            return MSGPACK.decode(await response.read(), command.reply)

    async def generate(self, command: Generate) -> AsyncGenerator[Started | Progress]:
        """A call that finds the queue full has started, to its caller. It is sent again until there is room."""
        self._held.add(held := HeldCall(command))
        try:
            while True:
                with contextlib.suppress(QueueFull):
                    async with self._post(held.command) as response:
                        started = await _next_event(response)
                        self._held.remove(held)
                        if not held.samples:
                            yield started
                        elif late := held.aborted():  # those aborts may have overtaken it on the way
                            await self.call(Abort(request_ids=late))
                        while not isinstance(event := await _next_event(response), Finished):
                            yield held.renumbered(event) if held.samples else event
                        await response.read()
                        return
                if not held.samples:
                    yield held.prepared(await self.call(Prepare(generate=command)))
                await asyncio.sleep(RETRY_SECONDS)
                if deltas := held.drop_aborted():
                    yield Progress(deltas)
                if not held.command.prompts:
                    return
        finally:
            self._held.discard(held)

    async def close(self) -> None:
        self._watch.cancel()
        await self._http.close()

    @contextlib.asynccontextmanager
    async def _post(self, command: Command) -> AsyncIterator[aiohttp.ClientResponse]:
        body = aiohttp.BytesPayload(MSGPACK.encode(command), content_type=MSGPACK.content_type)
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                async with self._http.post(self._url + command.route, data=body, allow_redirects=False) as response:
                    if response.content_type != MSGPACK.content_type:
                        raise EngineUnavailable(f"{self._url} is not a rollout engine: it answered {response.status}")
                    if response.status != 200:
                        raise MSGPACK.decode(await response.read(), Failed).error.error()
                    yield response
        except (aiohttp.ClientError, asyncio.IncompleteReadError, OSError) as error:
            cause = f"{type(error).__name__}: {error}"  # its repr can hold the request's headers, and so the key
            cause = f"it has not answered for {self._timeout:g} s" if deadline.expired() else cause
            message = f"{command.route} failed at {self._url}: {cause}. Check that the engine is running there"
            raise EngineUnavailable(message) from error
        finally:
            self._deadlines.discard(deadline)

    async def _watch_server(self) -> None:
        period, missed = self._timeout / _PROBES, 0
        while True:
            started = time.monotonic()
            missed = missed + 1 if self._deadlines and not await self._answers(period) else 0
            if missed == _PROBES:
                missed, expired, self._deadlines = 0, self._deadlines, set()
                for deadline in expired:
                    deadline.reschedule(0)
            await asyncio.sleep(max(0, started + period - time.monotonic()))

    async def _answers(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds), self._http.get(f"{self._url}/health", allow_redirects=False):
                return True
        except (aiohttp.ClientError, OSError):
            return False


def checked_urls(url: Any) -> list[str]:
    urls = list(url) if isinstance(url, list | tuple) and url else [url]
    for each in urls:
        if not isinstance(each, str) or not each.startswith(("http://", "https://")):
            raise InvalidRequest(f"The URL must look like http://127.0.0.1:30000, not {each!r}")
    return list(dict.fromkeys(each.rstrip("/") for each in urls))


async def connect(urls: list[str], api_key: str | None, timeout: float) -> Channel:
    async def open_one(url: str) -> Channel:
        return HttpChannel(url, api_key, timeout)

    if len(urls) == 1:
        return await open_one(urls[0])
    return await Pool.start(
        {url: partial(open_one, url) for url in urls}, urlsplit(urls[0]).hostname or "", owned=False
    )
