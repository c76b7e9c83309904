"""Spreads a client's recordings over its servers. Each stays on one, which then has its turns in its prefix cache."""

import contextlib
from collections import Counter
from typing import Any

from msgspec.structs import replace

from rollout.protocol.errors import EngineUnavailable
from rollout.protocol.recordings import (
    CloseRecording,
    OpenedRecording,
    OpenRecording,
    RecordingCommand,
    unknown_recording_error,
)
from rollout.replicas.replica_set import Replica, ReplicaSet


class RecordingRouter:
    """Owns the knowledge of which replica has each open recording. It runs on the pool's event loop."""

    def __init__(self, replica_set: ReplicaSet) -> None:
        self._replica_set = replica_set
        self._holders: dict[str, Replica] = {}  # by the recording's id
        self._counts: Counter[Replica] = Counter()  # of the recordings that are open, or are being opened

    async def open(self, command: OpenRecording) -> OpenedRecording:
        """Opens a recording on the serving replica that has the fewest, or on the next if that one is lost."""
        for replica in sorted(self._replica_set.serving, key=self._counts.__getitem__):
            with contextlib.suppress(EngineUnavailable):
                return await self._open_on(replica, command)
        raise self._replica_set.why_none_serves()

    async def call(self, command: RecordingCommand[Any]) -> Any:
        replica = self._holders.get(command.recording_id)
        if replica is None:
            raise unknown_recording_error()
        if isinstance(command, CloseRecording):
            del self._holders[command.recording_id]
            self._counts[replica] -= 1
        return await replica.call(command)

    async def _open_on(self, replica: Replica, command: OpenRecording) -> OpenedRecording:
        self._counts[replica] += 1
        try:
            opened = await replica.call(command)
        except BaseException:
            self._counts[replica] -= 1
            raise
        self._holders[opened.recording_id] = replica
        return replace(opened, server_url=replica.name)
