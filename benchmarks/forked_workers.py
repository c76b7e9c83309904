"""Starts workers by forking a process that has done their imports, which otherwise take most of an engine's start."""

import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path

import msgspec

from rollout.frontend import launcher

_FORK_SERVER = multiprocessing.get_context("forkserver")


def fork_workers(context):
    """Makes this process's later engines, which must have one rank, fork a worker that runs within `context()`."""
    preloaded = ["rollout.worker.__main__", "rollout.worker.startup", "rollout.models.hf_backend.model"]
    _FORK_SERVER.set_forkserver_preload([Path(sys.argv[0]).stem, *preloaded])
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # the fork server does not take over `sys.path`
    launcher.start_module = partial(_ForkedWorker, context)


class _ForkedWorker:
    """Stands for a worker's `Popen`."""

    def __init__(self, context, module, settings, pass_fds):
        self._process = _FORK_SERVER.Process(target=_run_worker, args=[context, settings], daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode


def _run_worker(context, settings):
    from rollout.worker.__main__ import main

    values = msgspec.json.decode(settings) | {"parent_pid": os.getppid()}  # so that it ends with the fork server
    sys.argv[1:] = [msgspec.json.encode(values).decode()]
    with context():
        main()
