"""Self-drafting: the policy guesses its own next tokens while it attends to a small part of its KV.

A round has a few draft steps, and then one step that verifies their tokens with full attention. That step overwrites
the KV that the draft steps have stored, so nothing that they compute outlasts the round.
"""

import numpy as np

from rollout.scheduler.running_batch import DecodeRows
from rollout.scheduler.sequence import NO_SLOT, Sequence

_LEAST_SEEN_PAGES = 12
_SEEN_FRACTION = 1 / 12  # of a longer sequence's pages
_PRIOR_ACCEPTANCE = 0.85
_PRIOR_TRIALS = 16
_REMEMBERED_TRIALS = 1024
_IDLE_DECAY = 0.998  # for each step without self-drafts, so that they are tried again after a bad spell


def skipped_pages(positions: np.ndarray, prompt_lengths: np.ndarray, page_tokens: int, window: int = 0) -> np.ndarray:
    """Returns what `StepPlan.skipped_pages` holds for draft rows at these positions.

    A row sees its last pages, and up to as many from the start of its prompt, which holds the task. The last pages
    cover `window`, so a layer with a sliding window sees all that it would.
    """
    num_pages = positions // page_tokens + 1
    budget = np.maximum(_LEAST_SEEN_PAGES, (num_pages * _SEEN_FRACTION).astype(np.int32))
    num_first = np.minimum(-(-prompt_lengths // page_tokens), budget // 2)
    num_last = np.maximum(budget - num_first, -(-window // page_tokens) + 1)
    return np.stack([num_first, (num_pages - num_first - num_last).clip(0)], axis=1, dtype=np.int32)


class AcceptanceRate:
    """Estimates the chance that a self-drafted token is accepted, given that all before it were."""

    def __init__(self) -> None:
        self._successes = 0.0
        self._trials = 0.0

    @property
    def value(self) -> float:
        return (self._successes + _PRIOR_ACCEPTANCE * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)

    def note(self, num_accepted: int, num_rejections: int) -> None:
        """Takes the result of a verification. A draft has at most one rejection, which ends it."""
        self._successes += num_accepted
        self._trials += num_accepted + num_rejections
        if self._trials > _REMEMBERED_TRIALS:
            self._decay(_REMEMBERED_TRIALS / self._trials)

    def note_idle_step(self) -> None:
        self._decay(_IDLE_DECAY)

    def _decay(self, factor: float) -> None:
        self._successes *= factor
        self._trials *= factor


class DraftRound:
    """The draft steps of one round, and the tokens that they have drawn."""

    def __init__(self, rows: DecodeRows, depths: np.ndarray) -> None:
        """`rows` are those that the verification will start from, and `depths` says how many tokens each drafts."""
        self.drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in rows.sequences}
        self._rows = rows
        self._depths = depths
        self._num_planned_steps = 0

    def next_rows(self) -> DecodeRows:
        """Returns the rows of the next draft step. There are none once it is time to verify."""
        depth = self._num_planned_steps
        self._num_planned_steps += 1
        sequences, slots, positions = self._rows
        goes_on = (depth < self._depths) & np.array([sequence.slot != NO_SLOT for sequence in sequences])
        chosen = goes_on.nonzero()[0]
        return DecodeRows([sequences[row] for row in chosen.tolist()], slots[chosen], positions[chosen] + depth)

    def stop_drafting(self) -> None:
        """Makes it time to verify the tokens that there are."""
        self._depths[:] = 0

    def last_token(self, sequence: Sequence) -> int:
        return (self.drafts[sequence] or sequence.tokens)[-1]

    def add_tokens(self, sequences: list[Sequence], tokens: list[int]) -> None:
        """Takes a draft step's output. Any token will do as a guess where the logits were not finite."""
        for sequence, token in zip(sequences, tokens, strict=True):
            self.drafts[sequence].append(max(token, 0))
