"""Speculative decoding: draft tokens, which a step verifies for less time than steps of their own would take.

Each verified position draws its token exactly as it would have in a step of its own. An accepted draft token only
means that its row had the right input, so speculation cannot change a token or a logprob.
"""

import itertools
import math
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from rollout.scheduler.self_drafts import AcceptanceRate
from rollout.scheduler.sequence import Sequence
from rollout.scheduler.step_cost import StepCost, StepSize

_MAX_DRAFT_TOKENS = 15  # for one sequence in a step
_MAX_SELF_DRAFT_TOKENS = 8
_TRIAL_DEPTH = 2
_MIN_SELF_DRAFT_POSITION = 768  # before it, a draft step would see half of the KV or more
_LOOKUPS_A_STEP = 64  # on average, while they find nothing that pays; each costs the host a few microseconds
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


def _trial_schedule() -> Iterator[bool]:
    """Yields whether to try a round that the cost model advises against. Only that shows it what KV really costs."""
    for trial in itertools.count():
        yield from [False] * (8 << min(trial, 6))
        yield True


class SelfDraftOption(NamedTuple):
    """What a round of self-drafts would take."""

    draft_step: StepSize
    max_depth: int  # the most draft tokens a sequence that there is room for


class Proposal(NamedTuple):
    """Either each sequence's draft tokens, or how many tokens each should draft for itself, or neither."""

    drafts: list[list[int]]
    self_draft_depth: int = 0


class Drafter:
    """Chooses among the proposer's draft tokens, self-drafts and none, for the most tokens a second.

    It owns the proposer and the cost model. The scheduler calls it, in the engine core's thread.
    """

    def __init__(self, proposer: Proposer, max_rows: int, kv_token_cost: float = 0, self_drafts: bool = False) -> None:
        """`kv_token_cost` is as `StepCost` takes it. `self_drafts` says whether the model can run draft steps."""
        self.cost = StepCost(max_rows, kv_token_cost)
        self.acceptance = AcceptanceRate()
        self._proposer = proposer
        self._max_rows = max_rows
        self._self_drafts = self_drafts
        self._fractions = _exploration_schedule()
        self._trials = _trial_schedule()
        self._kv_token_cost = kv_token_cost
        self._steps_until_lookup = 0
        self._learned_prompts: OrderedDict[int, None] = OrderedDict()  # their hashes, least recently used first
        self._turns = itertools.cycle(range(_LEARNING_PERIOD))

    def may_self_draft(self, positions: np.ndarray) -> bool:
        """Returns whether self-drafting is worth pricing for rows at these positions."""
        return self._self_drafts and positions.max() >= _MIN_SELF_DRAFT_POSITION

    def note_tokens(self, sequences: list[Sequence], finished: list[Sequence]) -> None:
        """Teaches the proposer the new tokens of finished sequences, and of a few of a step's sequences in turn."""
        self._learn_outputs(finished + sequences[next(self._turns) :: _LEARNING_PERIOD])

    def propose(
        self,
        sequences: list[Sequence],
        row_tokens: np.ndarray,
        size: StepSize,
        contexts: np.ndarray,
        option: SelfDraftOption | None,
    ) -> Proposal:
        """Returns what to draft in a step that has this `size` without drafts.

        `row_tokens` has the token of each sequence's own row, which is negative if it is still being drawn. `contexts`
        has the number of tokens that the row attends to.
        """
        depth, self_draft_speedup = self._best_depth(size, option) if option else (0, 0.0)
        self._steps_until_lookup -= 1
        if self._steps_until_lookup < 0 and size.rows < self._max_rows:
            tokens, chances = self._look_up(sequences, row_tokens)
            owners, speedup = self._best_candidates(chances, size, contexts)
            if speedup >= max(_MIN_SPEEDUP, self_draft_speedup):
                self.acceptance.note_idle_step()
                counts = np.bincount(owners[: self._explored(len(owners))], minlength=size.rows).tolist()
                return Proposal([own[:count] for own, count in zip(tokens, counts, strict=True)])
            self._steps_until_lookup = size.rows // _LOOKUPS_A_STEP
        if self_draft_speedup >= _MIN_SPEEDUP:
            return Proposal([], self._explored(depth))
        if option and self._is_mostly_kv(size, option) and next(self._trials):
            return Proposal([], min(_TRIAL_DEPTH, option.max_depth))
        self.acceptance.note_idle_step()
        return Proposal([])

    def _is_mostly_kv(self, size: StepSize, option: SelfDraftOption) -> bool:
        """Returns whether a draft step would skip more bytes than the weights have."""
        return (size.kv_tokens - option.draft_step.kv_tokens) * self._kv_token_cost > 1

    def _explored(self, count: int) -> int:
        return int(count * next(self._fractions))

    def _best_depth(self, size: StepSize, option: SelfDraftOption) -> tuple[int, float]:
        """Returns the number of draft steps that gives the most tokens a second, and its speed-up over plain steps."""
        depths = np.arange(1, min(option.max_depth, _MAX_SELF_DRAFT_TOKENS) + 1)
        expected_tokens = 1 + (self.acceptance.value**depths).cumsum()
        verification = self.cost.time(size.rows * (1 + depths), size.kv_tokens, size.attended_tokens * (1 + depths))
        round_times = depths * self.cost.time(*option.draft_step) + verification
        speedups = expected_tokens * self.cost.time(*size) / round_times
        return int(speedups.argmax()) + 1, speedups.max()

    def _look_up(self, sequences: list[Sequence], row_tokens: np.ndarray) -> tuple[list[list[int]], np.ndarray]:
        """Returns each sequence's draft tokens from the proposer, and the chances of those that it may verify."""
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
        return [own[start:] for own, start in zip(tokens.tolist(), starts, strict=True)], chances

    def _best_candidates(self, chances: np.ndarray, size: StepSize, contexts: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns the sequence of each draft token that is worth its row, likeliest first, and their speed-up."""
        owners, depths = chances.nonzero()
        if not len(owners):
            return owners, 0.0
        candidates = chances[owners, depths]
        likeliest = np.argsort(-candidates, kind="stable")[: self._max_rows - size.rows]
        owners = owners[likeliest]
        # Entry i of these is for a step with the i + 1 likeliest draft tokens.
        expected_tokens = 1 + candidates[likeliest].cumsum() / size.rows
        rows = size.rows + np.arange(1, len(owners) + 1)
        times = self.cost.time(rows, size.kv_tokens, size.attended_tokens + contexts[owners].cumsum())
        speedups = expected_tokens * self.cost.time(*size) / times
        return owners[: speedups.argmax() + 1], speedups.max()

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
