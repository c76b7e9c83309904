"""A server's open recordings, their keys, their limits and their expiry."""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from aiohttp import web

from rollout.protocol.errors import InvalidRequest, InvalidState, QueueFull, Unauthorized
from rollout.protocol.recordings import OpenRecording, Recorded, unknown_recording_error
from rollout.protocol.sampling_params import sample_seed
from rollout.server.auth import offers_key
from rollout.server.compat.openai.response_items import ResponseStore
from rollout.server.recordings.turn_tree import TurnTree

log = logging.getLogger("rollout")

MAX_OPEN_REQUESTS = 256  # of one recording
MAX_AGENT_BODY_BYTES = 32 << 20
_EMPTY_RECORDING_BYTES = 8192
_MAX_FAILURES = 16  # different ones
_LONGEST_FAILURE = 300


@dataclass
class _Memory:
    """The memory of all recordings together."""

    max_bytes: int
    num_bytes: int = 0

    def require_room(self) -> None:
        if self.num_bytes >= self.max_bytes:
            raise InvalidState(
                f"Open recordings hold {self.num_bytes} bytes, and --max-recorded-bytes is {self.max_bytes}. "
                "Close each recording once its episodes have been read"
            )


class Recording:
    """Owns one recording's turns, and knows its agent's open requests. It runs on the server's event loop."""

    def __init__(self, settings: OpenRecording, memory: _Memory, on_expiry: Callable[[], None]) -> None:
        self.settings = settings
        self.api_key = secrets.token_urlsafe()
        self.tree = TurnTree()
        self.responses = ResponseStore(self.count_bytes)
        self.drawing: set[object] = set()  # the recorders whose replies have not all ended
        self._memory = memory
        self._num_bytes = 0
        self._num_seeds = 0
        self._failures: Counter[str] = Counter()
        self._requests: set[asyncio.Task[object]] = set()
        self._on_expiry = on_expiry
        self._expiry = self._expiry_timer()
        self.count_bytes(_EMPTY_RECORDING_BYTES)

    def renew(self) -> None:
        self._expiry.cancel()
        self._expiry = self._expiry_timer()

    def count_bytes(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        self._memory.num_bytes += num_bytes

    def next_seed(self) -> int | None:
        """Returns a seed that no other request of this recording has, if the trainer has given one."""
        seed = self.settings.params.seed
        if seed is None:
            return None
        self._num_seeds += 1
        return sample_seed(seed, self._num_seeds, 0)

    @contextlib.contextmanager
    def open_request(self) -> Iterator[None]:
        """Admits a request of the agent's, which is cancelled if the recording is closed meanwhile."""
        if len(self._requests) >= MAX_OPEN_REQUESTS:
            raise QueueFull(f"A recording may have at most {MAX_OPEN_REQUESTS} open requests")
        task = asyncio.current_task()
        assert task
        self._requests.add(task)
        self.renew()
        try:
            yield
        finally:
            self._requests.remove(task)

    def room_for_turn(self, request_bytes: int) -> contextlib.AbstractContextManager[None]:
        """Counts a request's body while it runs. The limits apply before it does, so no drawn turn is dropped."""
        if self._num_bytes >= self.settings.max_bytes:
            raise InvalidRequest(f"The recording is full: its max_bytes is {self.settings.max_bytes}")
        self._memory.require_room()
        return self._counting(request_bytes)

    def room_for_siblings(self, num_bytes: int) -> contextlib.AbstractContextManager[None]:
        """Counts the copies of a request that its further choices will keep. Those may not pass the limit."""
        if num_bytes and self._num_bytes + num_bytes > self.settings.max_bytes:
            raise InvalidRequest(f"n is too large for this recording, whose max_bytes is {self.settings.max_bytes}")
        return self._counting(num_bytes)

    @contextlib.contextmanager
    def _counting(self, num_bytes: int) -> Iterator[None]:
        self.count_bytes(num_bytes)
        try:
            yield
        finally:
            self.count_bytes(-num_bytes)

    def note_failure(self, cause: str) -> None:
        """Counts a request that has left no turn, for the trainer to read."""
        cause = cause[:_LONGEST_FAILURE]
        if cause not in self._failures and len(self._failures) >= _MAX_FAILURES:
            cause = "Other causes"
        self._failures[cause] += 1

    async def read(self) -> Recorded:
        failures = self._failures + Counter({"The request was still running": len(self.drawing)})
        turns = list(self.tree.turns)
        return Recorded(await asyncio.to_thread(lambda: [turn.recorded() for turn in turns]), dict(failures))

    def close(self) -> None:
        self._expiry.cancel()
        self.count_bytes(-self._num_bytes)
        self._memory = _Memory(max_bytes=0)  # a request that is under way must not add to the server's count
        self.tree = TurnTree()  # now, and not when the garbage collector finds this object's cycles
        self.responses = ResponseStore(self.count_bytes)
        for task in self._requests:
            task.cancel()

    def _expiry_timer(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.settings.expires_after, self._on_expiry)


class Recordings:
    """Owns the open recordings. It runs on the server's event loop."""

    def __init__(self, max_bytes: int) -> None:
        self._memory = _Memory(max_bytes)
        self._open: dict[str, Recording] = {}

    def open(self, settings: OpenRecording) -> str:
        """Opens a recording, and returns its id."""
        self._memory.require_room()
        recording_id = secrets.token_hex(16)
        self._open[recording_id] = Recording(settings, self._memory, lambda: self._expire(recording_id))
        return recording_id

    def get(self, recording_id: str) -> Recording:
        if recording_id not in self._open:
            raise unknown_recording_error()
        return self._open[recording_id]

    def of_agent(self, request: web.Request) -> Recording:
        """Returns the recording that a request's path names, if the request has its key."""
        recording = self._open.get(request.match_info["name"])
        if recording is None:
            raise Unauthorized("This recording has been closed or has expired")
        if not offers_key(request, recording.api_key):
            raise Unauthorized("This request needs its recording's api_key")
        return recording

    def close(self, recording_id: str) -> None:
        self.get(recording_id).close()
        del self._open[recording_id]

    def _expire(self, recording_id: str) -> None:
        recording = self._open[recording_id]
        if num_turns := len(recording.tree.turns):
            idle_seconds = recording.settings.expires_after
            log.warning("A recording with %d turns has expired, after %g s without a call", num_turns, idle_seconds)
        self.close(recording_id)


RECORDINGS = web.AppKey("recordings", Recordings)
