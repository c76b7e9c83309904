"""The program that tries grammars for the frontend's `GrammarChecker`. Its argument is a socket's descriptor.

It reads a line with the vocabulary. It then answers each line with a grammar by a line with its problem, or dies of it.
"""

import resource
import signal
import socket
import sys
import threading

import msgspec

from rollout.constraints.grammars import MAX_COMPILE_SECONDS, GrammarCompiler, GrammarError, raise_if_failed
from rollout.protocol.constraints import GrammarVocabulary

_STACK_BYTES = 2**21  # no more than any of a worker's threads has


def _serve(connection: socket.socket) -> None:
    lines = connection.makefile("rb")
    vocabulary = msgspec.json.decode(lines.readline(), type=GrammarVocabulary)
    compiler = None
    for line in lines:
        problem = ""
        try:
            compiler = compiler or GrammarCompiler(vocabulary)
            signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)  # its signal ends the process
            matcher = compiler.compile(line.decode())
            matcher.compute_bitmask()
            raise_if_failed(matcher)
        except GrammarError as error:
            problem = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(msgspec.json.encode(problem) + b"\n")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[socket.socket(fileno=int(sys.argv[1]))]).start()
