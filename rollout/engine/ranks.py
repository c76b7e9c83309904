"""The rank processes: messages to and from them, and the watch that turns any death or stall into an error."""

import asyncio
import copy
import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from rollout.engine.processes import how_it_ended, start_module
from rollout.protocol.errors import EngineUnavailable, RolloutError, StartupError
from rollout.protocol.options import EngineOptions
from rollout.protocol.ranks import (
    HEARTBEAT_SECONDS,
    Fatal,
    FrontMessage,
    Heartbeat,
    LoopMessage,
    Message,
    Outputs,
    RankSettings,
    Ready,
    ReceiverMessage,
    Reply,
    open_socket,
)
from rollout.protocol.results import SampleDelta

_LEAST_STARTUP_TIMEOUT = 60.0  # loading a shared library can keep a rank from answering
_LONGEST_SOCKET_FOLDER = 70  # a socket's path is limited to 107 bytes


@dataclass
class _Rank:
    """Times are counted in turns of the watch, so a front that was itself suspended blames nobody."""

    process: subprocess.Popen[bytes]
    ready: Ready | None = None
    silent_for: float = 0
    activities: dict[str, int] = field(default_factory=dict)
    still_for: dict[str, float] = field(default_factory=dict)

    @property
    def phase(self) -> str:
        return " and ".join(self.activities) or ("idle" if self.ready else "starting")


class Ranks:
    def __init__(self, options: EngineOptions, folder: Path) -> None:
        self.on_outputs: Callable[[list[SampleDelta]], None] = lambda deltas: None
        self.ended: asyncio.Future[RolloutError] = asyncio.get_running_loop().create_future()
        self._timeout = options.timeout
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        self._folder = tempfile.mkdtemp(prefix="rollout-", dir=None if short else "/tmp")
        self._context = zmq.Context()
        self._inbox = open_socket(zmq.asyncio.Context(self._context), self._folder, "front", inbox=True)
        self._loop_box = open_socket(self._context, self._folder, "loop-0", inbox=False)
        ranks = range(options.tp_size)
        self._weight_boxes = [open_socket(self._context, self._folder, f"weights-{r}", inbox=False) for r in ranks]
        settings = [RankSettings(options, str(folder), rank, os.getpid(), self._folder) for rank in ranks]
        self._ranks = [_Rank(start_module("rollout.worker", msgspec.json.encode(each))) for each in settings]
        self._numbers = itertools.count(1)
        self._calls: dict[int, tuple[asyncio.Future[Any], Any]] = {}
        self._started = asyncio.Event()
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]

    async def wait_until_ready(self) -> Ready:
        await self._started.wait()
        self.check()
        assert self._ranks[0].ready
        return self._ranks[0].ready

    def check(self) -> None:
        if self.ended.done():
            raise copy.copy(self.ended.result())

    def ask_loop(self, message: LoopMessage, reply: Any = None) -> asyncio.Future[Any]:
        """Sends at once, so messages arrive in the order of these calls."""
        return self._ask(self._loop_box, message, reply)

    def ask_receivers(self, message: ReceiverMessage, reply: Any = None, data: Any = None) -> asyncio.Future[list[Any]]:
        return asyncio.gather(*(self._ask(box, message, reply, data) for box in self._weight_boxes))

    def _ask(self, box: zmq.Socket, message: Message, reply: Any, data: Any = None) -> asyncio.Future[Any]:
        self.check()
        message.call = next(self._numbers)
        header = msgspec.msgpack.encode(message)
        box.send_multipart([header] if data is None else [header, data], copy=False)
        future = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # callers need not wait for it
        self._calls[message.call] = (future, reply)
        return future

    def stop(self, reason: RolloutError) -> None:
        """Kills the ranks, which hold nothing that outlives them, and fails every call."""
        if self.ended.done():
            return
        self.ended.set_result(reason)
        self._started.set()
        for future, _ in self._calls.values():
            if not future.done():
                future.set_exception(copy.copy(reason))
        for task in self._tasks:
            task.cancel()
        for rank in self._ranks:
            rank.process.kill()
        for socket in (self._inbox, self._loop_box, *self._weight_boxes):
            socket.close()
        self._context.term()

    async def close(self) -> None:
        self.stop(EngineUnavailable("The engine has been closed"))
        deadline = asyncio.get_running_loop().time() + self._timeout
        while any(rank.process.poll() is None for rank in self._ranks) and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.01)
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(FrontMessage)
        try:
            while True:
                message = decoder.decode(await self._inbox.recv())
                if isinstance(message, Fatal):
                    await asyncio.sleep(HEARTBEAT_SECONDS * (len(self._ranks) > 1))  # a dead peer is the likelier cause
                    self._fail(self._death() or self._describe_fatal(message))
                    return
                self._handle(message)
        except Exception as error:
            self.stop(EngineUnavailable(f"The engine's front failed: {error!r}"))

    def _handle(self, message: Heartbeat | Ready | Reply | Outputs) -> None:
        match message:
            case Outputs():
                self.on_outputs(message.deltas)
            case Reply():
                future, kind = self._calls.pop(message.call)
                if future.done():
                    return
                if message.failure:
                    future.set_exception(message.failure.error())
                else:
                    future.set_result(msgspec.convert(message.value, kind))
            case Heartbeat():
                rank, activities = self._ranks[message.rank], message.activities
                unchanged = {name for name, progress in activities.items() if rank.activities.get(name) == progress}
                rank.still_for = {name: rank.still_for[name] if name in unchanged else 0 for name in activities}
                rank.activities, rank.silent_for = activities, 0
            case Ready():
                self._ranks[message.rank].ready = message
                if all(rank.ready for rank in self._ranks):
                    self._started.set()

    def _describe_fatal(self, fatal: Fatal) -> str:
        if fatal.failure.type != "RolloutError" and not self._started.is_set():
            return fatal.failure.message
        return f"Rank {fatal.rank} failed while {self._ranks[fatal.rank].phase}: {fatal.failure.message}"

    async def _watch(self) -> None:
        while not (problem := self._death() or self._stall()):
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for rank in self._ranks:
                rank.silent_for += HEARTBEAT_SECONDS
                rank.still_for = {name: seconds + HEARTBEAT_SECONDS for name, seconds in rank.still_for.items()}
        self._fail(problem)

    def _fail(self, problem: str) -> None:
        started = self._started.is_set()
        self.stop(EngineUnavailable(f"{problem}. Start a new engine") if started else StartupError(problem))

    def _death(self) -> str | None:
        for number, rank in enumerate(self._ranks):
            if (code := rank.process.poll()) is not None:
                return f"Rank {number} (pid {rank.process.pid}) {how_it_ended(code)} while {rank.phase}"
        return None

    def _stall(self) -> str | None:
        limit = self._timeout if self._started.is_set() else max(self._timeout, _LEAST_STARTUP_TIMEOUT)
        stalled = [rank for rank in self._ranks if max(0, rank.silent_for, *rank.still_for.values()) > limit]
        if not stalled:
            return None
        # A rank that waits for a frozen one stalls too, but goes on answering.
        rank = next((rank for rank in self._ranks if rank.silent_for > limit / 2), stalled[0])
        symptom = "has not answered" if rank.silent_for > limit / 2 else "has made no progress"
        return (
            f"Rank {self._ranks.index(rank)} (pid {rank.process.pid}) {symptom} for {limit:g} s while {rank.phase}. "
            "If that is to be expected here, raise `timeout`"
        )
