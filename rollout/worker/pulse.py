"""A rank's line to the front: messages, signs of life, and its end when the front is gone."""

import contextlib
import itertools
import os
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import zmq

from rollout.protocol.errors import Failure, RolloutError
from rollout.protocol.ranks import HEARTBEAT_SECONDS, Fatal, FrontMessage, Heartbeat, RankSettings, Reply, open_socket


class Pulse:
    def __init__(self, settings: RankSettings) -> None:
        self._settings = settings
        self._socket = open_socket(zmq.Context.instance(), settings.sockets, "front", inbox=False)
        self._sending = threading.Lock()
        self._activities: dict[str, Callable[[], int]] = {}
        self._serials = itertools.count()
        threading.Thread(target=self._beat, name="rollout-pulse", daemon=True).start()

    def send(self, message: FrontMessage) -> None:
        encoded = msgspec.msgpack.encode(message)
        with self._sending:
            self._socket.send(encoded)

    def reply(self, call: int, value: Any = None) -> None:
        self.send(Reply(call, failure=Failure.of(value)) if isinstance(value, Exception) else Reply(call, value))

    @contextlib.contextmanager
    def doing(self, activity: str, progress: Callable[[], int] = int, patient: bool = False) -> Iterator[None]:
        """The front ends the engine if `progress` stands still for too long. Patient work need only stay alive."""
        serial = next(self._serials)
        self._activities[activity] = (lambda: next(self._serials)) if patient else lambda: hash((serial, progress()))
        try:
            yield
        finally:
            del self._activities[activity]

    @contextlib.contextmanager
    def fatal_errors(self) -> Iterator[None]:
        """Reports an error that nothing handled, and waits for the front to end this process."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, RolloutError):
                traceback.print_exc()
            self.send(Fatal(self._settings.rank, Failure.of(error)))
            threading.Event().wait()

    def _beat(self) -> None:
        while os.getppid() == self._settings.parent_pid:
            activities = {name: progress() for name, progress in self._activities.copy().items()}
            self.send(Heartbeat(self._settings.rank, activities))
            time.sleep(HEARTBEAT_SECONDS)
        shutil.rmtree(self._settings.sockets, ignore_errors=True)
        os._exit(1)
