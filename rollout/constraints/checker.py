"""Tries each new grammar in a process of its own.

llguidance cannot be interrupted, and a small grammar can keep it busy for minutes or overflow its stack. So the engine
compiles only grammars that the other process has survived. Run as a program, this module is that process.
"""

import contextlib
import hashlib
import resource
import select
import signal
import subprocess
import sys
import threading

import msgspec

from rollout.constraints.grammars import GrammarCompiler, GrammarError, raise_if_failed
from rollout.protocol.constraints import GrammarVocabulary
from rollout.protocol.errors import EngineUnavailable

MAX_COMPILE_SECONDS = 1  # of CPU time, so that a busy machine refuses no more than an idle one
_STACK_BYTES = 2**21  # less than any of the engine's threads has
_REPLY_SECONDS = 120
_REMEMBERED_GRAMMARS = 2**16
_CAUSES = {
    -signal.SIGPROF: f"it is too complex, since compiling it takes more than {MAX_COMPILE_SECONDS} s",
    -signal.SIGSEGV: "its rules or references are nested too deeply",
}


def _digest(grammar: str) -> bytes:
    return hashlib.blake2b(grammar.encode(), digest_size=16).digest()


class GrammarChecker:
    """Owns the other process, which it starts when that is needed, and the verdicts so far."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self._process: subprocess.Popen[bytes] | None = None
        self._problems: dict[bytes, str] = {}  # by digest, oldest first
        self._lock = threading.Lock()

    def problem_with(self, grammar: str) -> str:
        """Returns why a grammar cannot be used, or "" if it can. It blocks, and any thread may call it."""
        digest = _digest(grammar)
        with self._lock:
            if digest not in self._problems:
                if len(self._problems) == _REMEMBERED_GRAMMARS:
                    del self._problems[next(iter(self._problems))]
                self._problems[digest] = self._ask(grammar)
            return self._problems[digest]

    def close(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()

    def _ask(self, grammar: str) -> str:
        lines = [grammar.encode()]  # which is JSON, and so one line
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
            lines.insert(0, msgspec.json.encode(self._vocabulary))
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
