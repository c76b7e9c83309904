"""A server's life: listen, start the engine, and stop on a signal or when the engine does."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rollout.frontend.launcher import WHOLE_HOST, HostTenant
from rollout.frontend.startup import start_with_tokenizer
from rollout.protocol.commands import GetStatus
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions
from rollout.protocol.sync_commands import GetSchema
from rollout.server.admission import AdmissionController
from rollout.server.app import make_app
from rollout.server.auth import ApiKeys
from rollout.server.compat.sglang.state import SGLangState
from rollout.server.connections import Acceptor
from rollout.server.garbage import collect_garbage_rarely, reuse_freed_memory
from rollout.server.monitoring.recorder import Monitor
from rollout.server.state import ServerOptions, ServerState
from rollout.utils.net import allow_many_connections, is_loopback, with_port

log = logging.getLogger("rollout")

_BACKLOG = 4096
_READ_BUFFER_BYTES = 2 << 20  # with less, reading a bucket of weights is paused and resumed at every chunk
_STOP_SECONDS = 15
_LINGER_SECONDS = 2.0  # after a failure, callers that were between two calls still learn its cause


def listen(host: str, port: int, api_key: str | None, has_trusted_networks: bool = False) -> socket.socket:
    """Opens the server's socket. Off loopback, it needs an API key or trusted networks."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not (api_key or has_trusted_networks or is_loopback(str(address[0]))):
            raise StartupError(
                f"Anyone who can reach {host} could replace the weights. To serve there, set an API key "
                "with ROLLOUT_API_KEY or --api-key, or name the callers with --trusted-network"
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {error}") from error


def url_of(listener: socket.socket) -> str:
    return f"http://{with_port(*listener.getsockname()[:2])}"


async def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Runs `work` until it ends, or until SIGINT or SIGTERM cancels it."""
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        log.info("Stopping")
        last_resort = threading.Timer(_STOP_SECONDS, os._exit, [0])  # Python would wait for a download's thread
        last_resort.daemon = True
        last_resort.start()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filters out malformed requests, which aiohttp would log with a traceback and with bytes that may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


async def _start_state(
    engine_options: EngineOptions, server_options: ServerOptions, host_share: HostTenant, monitor: Monitor
) -> ServerState:
    """Starts the engine, and builds around it what the routes share."""
    running, tokenizer = await start_with_tokenizer(engine_options, host_share, monitor)
    engine = AdmissionController(running, server_options.max_queue, server_options.random_seed)
    try:
        info = await engine.call(GetStatus())
        schema = await engine.call(GetSchema())
        sglang = SGLangState(engine, schema, server_options.weight_version, info.timeout)
    except BaseException:
        await engine.close()
        raise
    monitor.start(engine, info)
    return ServerState(engine, sglang, tokenizer, info, schema, engine_options, server_options)


async def serve(
    options: EngineOptions,
    listener: socket.socket,
    keys: ApiKeys,
    on_ready: Callable[[], None],
    host_share: HostTenant = WHOLE_HOST,
    server_options: ServerOptions | None = None,
) -> None:
    """Serves until SIGINT or SIGTERM. Raises if the engine cannot start, or dies."""
    allow_many_connections()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    monitor = Monitor()
    server_options = server_options or ServerOptions()
    starting = asyncio.create_task(_start_state(options, server_options, host_share, monitor))
    app = make_app(starting, monitor, keys, options.timeout, server_options.max_recorded_bytes)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=2, read_bufsize=_READ_BUFFER_BYTES
    )

    await runner.setup()
    assert runner.server
    acceptor = Acceptor(listener, runner.server, options.timeout)

    async def wait_for_failure() -> None:
        state = await starting
        collect_garbage_rarely()
        reuse_freed_memory()
        on_ready()
        failure = await asyncio.shield(state.engine.ended)
        await asyncio.sleep(_LINGER_SECONDS)
        raise failure

    try:
        await until_signalled(wait_for_failure())
    finally:
        starting.cancel()
        (state,) = await asyncio.gather(starting, return_exceptions=True)
        monitor.stop()
        if not isinstance(state, BaseException):
            await state.engine.close()  # first, so that open requests are answered
        acceptor.close()
        await runner.cleanup()
