"""Guesses at a sample's next tokens, which a step with rows to spare checks for little extra time.

Each checked position draws its token exactly as it would have in a step of its own. A guess that proves right only
means that the row after it had the right input, so guessing cannot change a token or a logprob.
"""

import math
from collections import OrderedDict, defaultdict
from typing import Protocol

import numpy as np

from rollout.scheduler.sequence import Sequence

_DEPTH = 15  # guesses for one sample in a step
_MOST_SAMPLES = 64  # a larger batch keeps any device busy
_LEAST_GAIN = 0.05  # of a step's tokens: the next step cannot be planned while one with drafts runs
_LEARNED_AT_ONCE = 128
_REMEMBERED_PROMPTS = 256


class Guesser(Protocol):
    context: int  # how many of the last tokens it looks at

    def learn(self, runs: list[tuple[int, list[int], list[float]]]) -> None:
        """Each is a family, tokens, and a logprob or NaN for each of the last ones. The others are their context."""

    def guess(self, contexts: list[tuple[int, list[int]]], depth: int, least: float) -> tuple[np.ndarray, np.ndarray]:
        """[contexts, depth] tokens, and by how much the chance that all up to each are right exceeds `least`, or 0."""


class RowPrice:
    """How many tokens one more row costs, from the differences between steps that follow each other."""

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None
        self._yield = 0.0  # tokens a step, lately
        self._slowdown = self._weight = 0.0  # their ratio is the share of a step's time that a row adds

    def tokens(self) -> float:
        return max(0.05, self._yield * self._slowdown / self._weight) if self._weight else 1.0

    def note(self, rows: int, tokens: int, seconds: float) -> None:
        if not self._last:
            self._yield, self._weight = tokens, 2.0 * rows
            self._slowdown = 0.4 / rows * self._weight
        elif more := rows - self._last[0]:
            bound = abs(more) / min(rows, self._last[0]) + 0.1  # anything beyond was another process's doing
            slower = min(bound, max(-bound, 2 * (seconds - self._last[1]) / (seconds + self._last[1])))
            self._slowdown, self._weight = 0.98 * self._slowdown + more * slower, 0.98 * self._weight + more**2
        else:
            self._slowdown *= 0.999  # so that a price that stopped all drafts is tested again in the end
        self._last, self._yield = (rows, seconds), 0.9 * self._yield + 0.1 * tokens


class Drafter:
    def __init__(self, guesser: Guesser) -> None:
        self._guesser = guesser
        self._prices: defaultdict[int, RowPrice] = defaultdict(RowPrice)  # by the bit length of the number of samples
        self._prompts: OrderedDict[int, None] = OrderedDict()  # the families whose prompts were learned lately

    def note_step(self, samples: int, rows: int, tokens: int, seconds: float) -> None:
        self._prices[samples.bit_length()].note(rows, tokens, seconds)

    def note_tokens(self, sequences: list[Sequence], ended: list[Sequence]) -> None:
        self._learn([*ended, *(s for s in sequences if len(s.unlearned) >= _LEARNED_AT_ONCE)])

    def drafts(self, sequences: list[Sequence], spare_rows: int) -> list[list[int]]:
        """For each decoding sample, the tokens that are worth a row each. Empty if there are too few to pay."""
        price = self._prices[len(sequences).bit_length()].tokens()
        if not 0 < len(sequences) <= _MOST_SAMPLES or not spare_rows or price >= 1 - _LEAST_GAIN:
            return []
        self._learn_prompts(sequences)
        self._learn(sequences)
        contexts = [(s.family, s.tokens[-self._guesser.context :]) for s in sequences]
        tokens, gains = self._guesser.guess(contexts, _DEPTH, price)
        if not gains.any():
            return []
        drafts, total = [], 0.0
        for sequence, guessed, gained in zip(sequences, tokens.tolist(), gains.tolist(), strict=True):
            first = sequence.in_flight  # the token that the running step is drawing needs no row
            room = min(spare_rows, sequence.max_length - sequence.length - 1)
            # A penalty's record of the tokens seen could not take a wrong guess back.
            stop = first + room * (sequence.params.repetition_penalty == 1)
            drafts.append([token for token, gain in zip(guessed[first:stop], gained[first:], strict=False) if gain > 0])
            spare_rows, total = spare_rows - len(drafts[-1]), total + sum(gained[first:stop])
        return drafts if total > _LEAST_GAIN * len(sequences) else []

    def _learn(self, sequences: list[Sequence]) -> None:
        runs = []
        for sequence in sequences:
            if new := sequence.unlearned:
                runs.append((sequence.family, sequence.tokens[-len(new) - self._guesser.context :], new))
                sequence.unlearned = []
        if runs:
            self._guesser.learn(runs)

    def _learn_prompts(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.family not in self._prompts:
                length = sequence.prompt_length
                self._guesser.learn([(sequence.family, sequence.tokens[:length], [math.nan] * length)])
                self._prompts[sequence.family] = None
            self._prompts.move_to_end(sequence.family)
        while len(self._prompts) > _REMEMBERED_PROMPTS:
            self._prompts.popitem(last=False)
