"""Tries each new grammar in a process of its own.

llguidance cannot be interrupted, and a small grammar can keep it busy for minutes or overflow its stack. So the engine
compiles only grammars that the other process has survived. Run as a program, this module is that process.
"""

import asyncio
import contextlib
import hashlib
import resource
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from rollout.constraints.grammars import GrammarCompiler, GrammarError, grammar_of, raise_if_failed
from rollout.protocol.constraints import GrammarVocabulary
from rollout.protocol.errors import EngineUnavailable
from rollout.protocol.sampling_params import SamplingParams

MAX_COMPILE_SECONDS = 1  # of CPU time, so that a busy machine refuses no more than an idle one
_STACK_BYTES = 2**21  # less than any of the engine's threads has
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
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"\n".join([*lines, b""]))
            process.stdin.flush()
        if not select.select([process.stdout], [], [], _REPLY_SECONDS)[0]:
            process.kill()
        if reply := process.stdout.readline():
            return msgspec.json.decode(reply, type=str)
        if cause := _CAUSES.get(process.wait()):
            return cause
        raise EngineUnavailable(f"The process that checks grammars ended with status {process.returncode}. Try again")


def _try_grammar(compiler: GrammarCompiler, grammar: str) -> None:
    matcher = compiler.compile(grammar)
    matcher.compute_bitmask()
    raise_if_failed(matcher)


def _serve() -> None:
    """Reads the vocabulary, and then answers each grammar with its problem, until the engine has gone."""
    vocabulary = msgspec.json.decode(sys.stdin.buffer.readline(), type=GrammarVocabulary)
    compiler = None
    for line in sys.stdin.buffer:
        problem = ""
        try:
            compiler = compiler or GrammarCompiler(vocabulary)
            signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)  # its signal ends the process
            _try_grammar(compiler, line.decode())
        except GrammarError as error:
            problem = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(msgspec.json.encode(problem) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
