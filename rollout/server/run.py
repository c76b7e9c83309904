"""A server's life: listen, start the engine, and stop on a signal or when the engine does."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Callable

from aiohttp import web

from rollout.engine.front import Front
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions
from rollout.server.guard import is_loopback
from rollout.server.native import make_app

log = logging.getLogger("rollout")

_BACKLOG = 4096


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not api_key and not is_loopback(str(address[0])):
            raise StartupError(
                f"Anyone who can reach {host} could replace the weights. To serve there, set an API key "
                "with ROLLOUT_API_KEY or --api-key"
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {error}") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


async def serve(
    options: EngineOptions, listener: socket.socket, api_key: str | None, on_ready: Callable[[], None]
) -> None:
    """Returns after SIGINT or SIGTERM. Raises if the engine cannot start, or dies."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # trainers open a connection a sample
    starting = asyncio.create_task(Front.start(options))
    runner = web.AppRunner(make_app(starting, api_key), handler_cancellation=True, access_log=None, shutdown_timeout=2)

    async def live() -> None:
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        front = await starting
        on_ready()
        raise await asyncio.shield(front.ended)

    living = asyncio.create_task(live())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, living.cancel)
    try:
        await living
    except asyncio.CancelledError:
        log.info("Stopping")
    finally:
        starting.cancel()
        (front,) = await asyncio.gather(starting, return_exceptions=True)
        if isinstance(front, Front):
            await front.close()  # first, so that open requests are answered with an error
        await runner.cleanup()
