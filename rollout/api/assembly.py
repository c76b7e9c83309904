"""From a generation's events to its samples."""

from collections import Counter

from rollout.protocol.commands import Progress, Started
from rollout.protocol.results import Sample


class Assembly:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._groups: dict[int, list[Sample]] = {}
        self._unfinished: Counter[int] = Counter()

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
            self._unfinished[sample.prompt_index] -= bool(delta.finish_reason)
            if not self._unfinished[sample.prompt_index]:
                completed.append(self._complete(self._groups.pop(sample.prompt_index)))
        return completed

    @staticmethod
    def _complete(group: list[Sample]) -> list[Sample]:
        """Gives each sample its own copy of what the group received once."""
        prompt_ids, prompt_logprobs = group[0].prompt_ids, group[0].prompt_logprobs
        for sample in group:
            sample.prompt_ids, sample.prompt_logprobs = list(prompt_ids), prompt_logprobs and list(prompt_logprobs)
        return group
