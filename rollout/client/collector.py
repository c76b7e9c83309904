"""Assembles a generation's samples from its events, and counts them towards a quota."""

from collections import Counter
from collections.abc import AsyncIterable

from rollout.protocol.commands import Progress, Started
from rollout.protocol.outputs import Sample, SampleDelta
from rollout.protocol.sampling_params import checked_number


def deltas_of(event: Started | Progress) -> list[SampleDelta]:
    return event.deltas if isinstance(event, Progress) else []


class SampleCollector:
    """Owns the samples of one call, and adds each delta to them. It runs wherever the events are read."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._groups: dict[int, list[Sample]] = {}  # the incomplete ones, by prompt index
        self._unfinished: Counter[int] = Counter()  # samples, by prompt index

    def add(self, event: Started | Progress) -> list[list[Sample]]:
        """Returns the groups, all samples of a prompt, that this event completes."""
        if isinstance(event, Started):
            self.samples = event.samples
            for sample in self.samples:
                self._groups.setdefault(sample.prompt_index, []).append(sample)
                self._unfinished[sample.prompt_index] += 1
            return []
        completed = []
        for delta in event.deltas:
            sample = self.samples[delta.index]
            sample.add(delta)
            if delta.finish_reason:
                self._unfinished[sample.prompt_index] -= 1
            if not self._unfinished[sample.prompt_index]:
                completed.append(self._complete(self._groups.pop(sample.prompt_index)))
        return completed

    @staticmethod
    def _complete(group: list[Sample]) -> list[Sample]:
        """Gives each sample its own copy of what the group received once."""
        prompt_ids = group[0].prompt_ids
        prompt_logprobs = group[0].prompt_logprobs
        prompt_top_logprobs = group[0].prompt_top_logprobs
        for sample in group:
            sample.prompt_ids = list(prompt_ids)
            sample.constraint = group[0].constraint
            sample.prompt_logprobs = None if prompt_logprobs is None else list(prompt_logprobs)
            sample.prompt_top_logprobs = None if prompt_top_logprobs is None else list(prompt_top_logprobs)
        return group


async def all_samples(events: AsyncIterable[Started | Progress]) -> list[Sample]:
    """Reads a generation to its end, and returns its samples."""
    collector = SampleCollector()
    async for event in events:
        collector.add(event)
    return collector.samples


class Quota:
    """Counts the groups of one call whose samples have all come to their own end. It runs on the session's thread."""

    def __init__(self, groups: int) -> None:
        self._num_missing = checked_number("quota", groups, int, 1, 2**31 - 1)
        self._request_ids: list[str] = []  # by sample
        self._unfinished: Counter[str] = Counter()  # samples, by request id
        self._cut_short: set[str] = set()  # requests with a sample that was aborted or has failed

    def surplus_after(self, event: Started | Progress) -> list[str]:
        """Returns the ids of the requests to abort, if this is the event that meets the quota."""
        if isinstance(event, Started):
            self._request_ids = [sample.request_id for sample in event.samples]
            self._unfinished.update(self._request_ids)
            return []
        if self._num_missing <= 0:
            return []
        for delta in event.deltas:
            if delta.finish_reason:
                self._count_ending(delta)
        if self._num_missing > 0:
            return []
        return [request_id for request_id, count in self._unfinished.items() if count > 0]

    def _count_ending(self, delta: SampleDelta) -> None:
        request_id = self._request_ids[delta.index]
        self._unfinished[request_id] -= 1
        if delta.finish_reason not in ("stop", "length"):
            self._cut_short.add(request_id)
        if not self._unfinished[request_id] and request_id not in self._cut_short:
            self._num_missing -= 1
