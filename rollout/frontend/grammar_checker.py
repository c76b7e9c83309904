"""Tries each new grammar in a process of its own.

llguidance cannot be interrupted, and a small grammar can keep it busy for minutes or overflow its stack. So the engine
compiles only grammars that the other process has survived.
"""

import asyncio
import contextlib
import hashlib
import signal
import socket
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from rollout.constraints.grammars import MAX_COMPILE_SECONDS, grammar_of
from rollout.frontend.launcher import how_it_ended, start_module
from rollout.protocol.constraints import GrammarVocabulary
from rollout.protocol.errors import EngineUnavailable
from rollout.protocol.sampling_params import SamplingParams

_REPLY_SECONDS = 120
_REMEMBERED_GRAMMARS = 2**16
_CAUSES = {
    -signal.SIGPROF: f"it is too complex, since compiling it takes more than {MAX_COMPILE_SECONDS} s",
    -signal.SIGSEGV: "its rules or references are nested too deeply",
}


class GrammarChecker:
    """Owns the other process, which it starts when that is needed, and the verdicts so far. An event loop calls it."""

    def __init__(self, get_vocabulary: Callable[[], GrammarVocabulary]) -> None:
        self._get_vocabulary = get_vocabulary
        self._thread = ThreadPoolExecutor(1, "rollout-grammar-checks")
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: socket.socket | None = None
        self._problems: dict[bytes, str] = {}  # by digest, oldest first
        self._is_closed = False

    async def problem_with(self, name: str, text: str) -> str:
        """Returns why the field `name` of `SamplingParams` cannot have this text, or "" if it can."""
        digest = hashlib.blake2b(f"{name} {text}".encode(), digest_size=16).digest()
        if (problem := self._problems.get(digest)) is not None:
            return problem
        return await asyncio.wrap_future(self._thread.submit(self._judge, digest, name, text))

    def close(self) -> None:
        self._is_closed = True
        if process := self._process:
            process.kill()
            process.wait()
        self._disconnect()

    def _judge(self, digest: bytes, name: str, text: str) -> str:
        if self._is_closed:
            raise EngineUnavailable("The engine has stopped")
        if digest not in self._problems:  # or a call that was ahead of this one had the same grammar
            if len(self._problems) == _REMEMBERED_GRAMMARS:
                del self._problems[next(iter(self._problems))]
            self._problems[digest] = self._ask(grammar_of(SamplingParams(**{name: text})))  # type: ignore[arg-type]
        return self._problems[digest]

    def _ask(self, grammar: str) -> str:
        lines = [grammar.encode()]  # which is JSON, and so one line
        if self._process is None or self._process.poll() is not None:
            lines.insert(0, msgspec.json.encode(self._get_vocabulary()))
            self._start()
        assert self._process and self._connection
        with contextlib.suppress(OSError), self._connection.makefile("rb") as replies:
            self._connection.sendall(b"\n".join([*lines, b""]))
            if reply := replies.readline():
                return msgspec.json.decode(reply, type=str)
        self._process.kill()  # if it is frozen. One that is dying already keeps its own status
        status = self._process.wait()
        if status in _CAUSES:
            return _CAUSES[status]
        raise EngineUnavailable(f"The process that checks grammars {how_it_ended(status)}. Try again")

    def _start(self) -> None:
        self._disconnect()
        self._connection, other_end = socket.socketpair()
        self._connection.settimeout(_REPLY_SECONDS)
        with other_end:
            descriptor = other_end.fileno()
            self._process = start_module("rollout.constraints.trial", b"%d" % descriptor, [descriptor])

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
