"""The sequences that wait for a slot, in the order in which they are admitted."""

import itertools
from collections import OrderedDict

from rollout.scheduler.sequence import Sequence

_LOOKAHEAD = 1024  # waiting sequences that a step looks through, so that planning stays cheap with any queue


class WaitingQueue:
    """Owns the order of the waiting sequences, and whether later ones may start. The scheduler calls it."""

    def __init__(self) -> None:
        self.by_id: OrderedDict[int, Sequence] = OrderedDict()  # the head first
        self.admit_below: int | None = None  # sequences with this id or higher stay in the queue

    def __len__(self) -> int:
        return len(self.by_id)

    def put_first(self, sequence: Sequence) -> None:
        self.by_id[sequence.id] = sequence
        self.by_id.move_to_end(sequence.id, last=False)

    def head(self) -> Sequence | None:
        """Returns the first sequence, unless admission is closed to it."""
        first = next(iter(self.by_id.values()), None)
        return first if first and self._may_admit(first) else None

    def has_any_of(self, policy: str | None) -> bool:
        """Returns whether a sequence of this policy waits, and admission is open to it."""
        admissible = itertools.takewhile(self._may_admit, self.by_id.values())
        return any(sequence.params.policy == policy for sequence in admissible)

    def first_beside_scoring(self, scores: list[Sequence]) -> Sequence | None:
        """Returns the first sample that may pass these unfinished scores, and those that wait.

        None passes a score of its own prompt. It finds that prompt cached afterwards, and its `prompt_logprobs` are
        there before its first token.
        """
        scored_prompts = {score.prompt_hash for score in scores}
        for sequence in itertools.islice(self.by_id.values(), _LOOKAHEAD):
            if not self._may_admit(sequence):
                return None
            if sequence.is_scoring:
                scored_prompts.add(sequence.prompt_hash)
            elif sequence.prompt_hash not in scored_prompts:
                return sequence
        return None

    def first_with_other_prompt(self, sequence: Sequence) -> Sequence | None:
        """Returns the first sequence whose prompt is not this one's."""
        waiting = itertools.islice(self.by_id.values(), _LOOKAHEAD)
        return next((other for other in waiting if other.prompt_hash != sequence.prompt_hash), None)

    def _may_admit(self, sequence: Sequence) -> bool:
        return self.admit_below is None or sequence.id < self.admit_below
