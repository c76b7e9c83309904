"""Tracks the unfinished samples of an engine or a pool, and carries each call's output to its caller."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from typing import Any, Self

from rollout.protocol.commands import Progress
from rollout.protocol.errors import InvalidRequest, RolloutError, some_of
from rollout.protocol.outputs import SampleDelta
from rollout.protocol.requests import TokenizedRequest


class RequestTracker:
    """Owns the count of unfinished samples of each running request, over all calls. It runs on one event loop.

    An abort must not overtake its request: it would find nothing to abort, and the request would then run in full.
    So a call holds `submission_lock` from before it is tokenised until it is submitted, and an abort takes the same
    lock before it looks for its requests. Checking a grammar can take a second, so that comes before the lock, and
    holds up only the aborts that are meant for its call.
    """

    def __init__(self) -> None:
        self.submission_lock = asyncio.Lock()
        self.num_unfinished = 0
        self._unfinished: Counter[str] = Counter()  # samples, by request id
        self._checks: dict[asyncio.Task[object], list[str]] = {}  # each with the ids that its call has chosen

    async def before_submission(self, check: Coroutine[Any, Any, object], request_ids: list[str] | None) -> None:
        """Runs a slow check of a call, which must ask for `submission_lock` straight afterwards."""
        task = asyncio.create_task(check)
        self._checks[task] = request_ids or []
        try:
            await task
        finally:
            del self._checks[task]

    async def wait_for_checks(self, request_ids: list[str] | None) -> None:
        """Returns once these requests, or all, have passed `before_submission` and are in line for the lock."""
        wanted = set(request_ids or ())
        if tasks := [task for task, ids in self._checks.items() if request_ids is None or wanted.intersection(ids)]:
            await asyncio.wait(tasks)

    def is_running(self, request_id: str) -> bool:
        return request_id in self._unfinished

    def check_new_ids(self, request_ids: list[str] | None) -> None:
        """Refuses ids that are repeated, or that a running request has."""
        uses = Counter(request_ids)
        taken = [request_id for request_id in uses if uses[request_id] > 1 or self.is_running(request_id)]
        if taken:
            raise InvalidRequest(f"request_ids are repeated or still running: {some_of(taken)}")

    def add_samples(self, request_id: str, count: int) -> None:
        self.num_unfinished += count
        self._unfinished[request_id] += count

    def remove_sample(self, request_id: str) -> None:
        self.num_unfinished -= 1
        self._unfinished[request_id] -= 1
        if not self._unfinished[request_id]:
            del self._unfinished[request_id]


class OutputStream:
    """The output of one call. It owns the deltas that the caller has not read, and keeps its tracker's counts right.

    Iterating yields all that is unread as one `Progress`, with one delta for each sample, until every sample has
    finished. A sample is known by its index in the call, counted prompt-major. It runs on its tracker's event loop.
    """

    def __init__(self, tracker: RequestTracker) -> None:
        self.unfinished: dict[int, str] = {}  # the request id of each unfinished sample, by index
        self.error: RolloutError | None = None
        self._tracker = tracker
        self._num_samples = 0
        self._unread: dict[int, SampleDelta] = {}  # by index
        self._changed = asyncio.Event()

    def add(self, request: TokenizedRequest) -> range:
        """Tracks the call's next request, and returns the indices of its samples."""
        indices = range(self._num_samples, self._num_samples + len(request.samples))
        self._num_samples = indices.stop
        self.unfinished.update(dict.fromkeys(indices, request.request_id))
        self._tracker.add_samples(request.request_id, len(indices))
        return indices

    def put(self, delta: SampleDelta) -> None:
        """Takes over a delta, and queues it for the caller. One with a `finish_reason` is its sample's last."""
        unread = self._unread.setdefault(delta.index, delta)
        if unread is not delta:
            unread.add(delta)
        if delta.finish_reason:
            self._tracker.remove_sample(self.unfinished.pop(delta.index))
        self._changed.set()

    def fail(self, error: RolloutError) -> None:
        """Makes the caller raise the first such error, once it has read what is queued, if samples are unfinished."""
        if self.error is None:
            self.error = error
        self._changed.set()

    def close(self) -> None:
        """Stops tracking the unfinished samples, which frees their request ids."""
        for request_id in self.unfinished.values():
            self._tracker.remove_sample(request_id)
        self.unfinished.clear()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Progress:
        while not self._unread:
            if not self.unfinished:
                raise StopAsyncIteration
            if self.error:
                raise self.error
            self._changed.clear()
            await self._changed.wait()
        deltas = list(self._unread.values())
        self._unread.clear()
        return Progress(deltas)
