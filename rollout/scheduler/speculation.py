"""Speculative decoding: draft tokens, which a step with rows to spare verifies for little extra time.

Each verified position draws its token exactly as it would have in a step of its own. An accepted draft token only
means that its row had the right input, so speculation cannot change a token or a logprob.
"""

import itertools
import math
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from rollout.scheduler.sequence import Sequence
from rollout.scheduler.step_cost import StepCost

_MAX_DRAFT_TOKENS = 15  # for one sequence in a step
_MAX_SEQUENCES = 64  # a larger batch keeps any device busy
_MIN_CHANCE = 0.08
_MIN_SPEEDUP = 1.06  # above 1, since the next step cannot be planned while one with draft tokens runs
_LEARNING_PERIOD = 128  # the steps in which each running sequence has one turn to teach its new tokens
_PROMPT_TOKENS_A_STEP = 8192  # once the proposer has learned this many, further prompts wait for the next step
_REMEMBERED_PROMPTS = 256

Run = tuple[int, "array[int]", "array[float]"]  # a prompt's hash, tokens, and the logprobs of the last of those


class Proposer(Protocol):
    """A source of draft tokens, such as the n-gram table."""

    context: int  # how many of the last tokens it looks at

    def learn(self, runs: list[Run]) -> None:
        """Takes runs of tokens. Those without a logprob are only context, and a prompt's logprobs are NaN."""

    def propose(
        self, contexts: list[tuple[int, "array[int]"]], depth: int, min_chance: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns draft tokens for each (prompt hash, last tokens), and their chances. Both are [contexts, depth].

        A token's chance is that it and all before it are accepted, or 0 where that is below `min_chance`.
        """


def _exploration_schedule() -> Iterator[float]:
    """Yields the fraction of the chosen draft tokens to verify.

    It is usually 1. An occasional smaller step gives the cost model a second batch size to compare.
    """
    for trial, fraction in enumerate(itertools.cycle((0, 0.5, 0.75))):
        yield from [1] * min(trial + 1, 32)
        yield fraction


class Drafter:
    """Chooses the draft tokens that are worth their rows. It owns the proposer and the cost model.

    The scheduler calls it, in the engine core's thread.
    """

    def __init__(self, proposer: Proposer, max_rows: int) -> None:
        self.cost = StepCost(max_rows)
        self._proposer = proposer
        self._max_rows = max_rows
        self._fractions = _exploration_schedule()
        self._learned_prompts: OrderedDict[int, None] = OrderedDict()  # their hashes, least recently used first
        self._turns = itertools.cycle(range(_LEARNING_PERIOD))

    def note_tokens(self, sequences: list[Sequence], finished: list[Sequence]) -> None:
        """Teaches the proposer the new tokens of finished sequences, and of a few of a step's sequences in turn."""
        self._learn_outputs(finished + sequences[next(self._turns) :: _LEARNING_PERIOD])

    def propose(self, sequences: list[Sequence], row_tokens: np.ndarray) -> list[list[int]]:
        """Returns each sequence's draft tokens, chosen for the most tokens a second, or [] if none would pay.

        `row_tokens` has the token of each one's own row, which is negative if it is still being drawn.
        """
        if not 0 < len(sequences) <= min(_MAX_SEQUENCES, self._max_rows - 1):
            return []
        self._learn_prompts(sequences)
        self._learn_outputs(sequences)
        contexts = [(s.prompt_hash, s.tokens[-self._proposer.context :]) for s in sequences]
        tokens, chances = self._proposer.propose(contexts, _MAX_DRAFT_TOKENS, _MIN_CHANCE)
        # A token that is being drawn needs no row, so the drafts start behind the guess at it.
        starts = [1 if token < 0 else 0 for token in row_tokens.tolist()]
        for index, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
            room = sequence.stop_length - len(sequence.tokens) - 1
            if sequence.params.has_penalties:
                room = 0  # the penalties' count of the tokens seen could not take a rejected one back
            if room < _MAX_DRAFT_TOKENS:
                chances[index, room:] = 0
            if start:
                chances[index, 0] = 0

        counts = self._choose_counts(chances)
        if counts is None:
            return []
        return [own[start : start + count] for own, start, count in zip(tokens.tolist(), starts, counts, strict=True)]

    def _choose_counts(self, chances: np.ndarray) -> list[int] | None:
        """Returns how many draft tokens each sequence gets, or None if none pays. `chances` is [sequences, depth]."""
        num_sequences = len(chances)
        owners, depths = chances.nonzero()
        if not len(owners):
            return None
        candidates = chances[owners, depths]
        likeliest = np.argsort(-candidates, kind="stable")[: self._max_rows - num_sequences]
        # Entry i of these is for a step with the i + 1 likeliest draft tokens, relative to a step with none.
        expected_tokens = 1 + candidates[likeliest].cumsum() / num_sequences
        speedups = expected_tokens / self.cost.growth(num_sequences, len(likeliest))
        if speedups.max() < _MIN_SPEEDUP:
            return None
        num_taken = int((speedups.argmax() + 1) * next(self._fractions))
        counts: list[int] = np.bincount(owners[likeliest[:num_taken]], minlength=num_sequences).tolist()
        return counts

    def _learn_outputs(self, sequences: list[Sequence]) -> None:
        runs = []
        for sequence in sequences:
            if logprobs := sequence.logprobs[sequence.num_learned_logprobs :]:
                sequence.num_learned_logprobs += len(logprobs)
                if not sequence.params.temperature:
                    logprobs = array("d", [0.0]) * len(logprobs)  # a greedy choice is certain
                tokens = sequence.tokens[-len(logprobs) - self._proposer.context :]
                runs.append((sequence.prompt_hash, tokens, logprobs))
        if runs:
            self._proposer.learn(runs)

    def _learn_prompts(self, sequences: list[Sequence]) -> None:
        num_learned_tokens = 0
        for sequence in sequences:
            if sequence.prompt_hash in self._learned_prompts:
                self._learned_prompts.move_to_end(sequence.prompt_hash)
            elif num_learned_tokens < _PROMPT_TOKENS_A_STEP:
                prompt = sequence.tokens[: sequence.prompt_length]
                self._proposer.learn([(sequence.prompt_hash, prompt, array("d", [math.nan]) * len(prompt))])
                self._learned_prompts[sequence.prompt_hash] = None
                num_learned_tokens += len(prompt)
        while len(self._learned_prompts) > _REMEMBERED_PROMPTS:
            self._learned_prompts.popitem(last=False)
