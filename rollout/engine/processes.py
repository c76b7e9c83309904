"""Starting our own Python processes."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence


def start_module(
    module: str, argument: bytes, pass_fds: Sequence[int] = (), **variables: str
) -> subprocess.Popen[bytes]:
    """A plain subprocess, so users need no `__main__` guard. Its own session keeps Ctrl-C for the parent."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | variables
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    environment["PYTHONPATH"] += os.pathsep + package_root
    command = [sys.executable, "-P", "-m", module, argument.decode()]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, pass_fds=pass_fds, start_new_session=True
    )


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal.Signals(-code).name}" + " (was memory exhausted?)" * (-code == signal.SIGKILL)
