"""Computes the masks of the constrained sequences, in such a way that a slow grammar holds up only its own samples.

A mask depends on the token before it. So a step's masks are computed once the step before has ended, while the device
runs the step's layers. That happens in the engine core's thread if it is quick. Compiling a grammar, and each mask of a
slow one, is left to that grammar's own thread, and its sequence sits out the steps until the mask is there.
"""

import concurrent.futures
import functools
import time
import weakref
from array import array
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from rollout.constraints.allowed_tokens import AllowedTokens, allows, allows_only_one
from rollout.constraints.grammars import GrammarCompiler, GrammarError
from rollout.protocol.constraints import Constraint, GrammarVocabulary
from rollout.protocol.step import TokenMasks
from rollout.scheduler.sequence import NO_SLOT, Sequence
from rollout.scheduler.step_builder import StepBuilder

# A grammar is slow if its masks take longer than both of these, on average:
_QUICK_MASK_SECONDS = 200e-6
_QUICK_MASK_SHARE = 0.25  # of a step's time for one output
_AVERAGED_MASKS = 16
_MAX_SECONDS_A_STEP = 0.05  # from here on, a step goes without the samples of a grammar that has just turned slow
_WAIT_SECONDS = 0.005


class _Grammar:
    """What the running samples with one grammar share."""

    def __init__(self) -> None:
        self.start: LLMatcher | None = None  # once it is compiled
        self.mask_seconds = 0.0  # a moving average of CPU time
        self.thread = concurrent.futures.ThreadPoolExecutor(1, "rollout-grammar")


class _State:
    """One sequence's constraint. While it has a `job`, only that may touch `allowed`."""

    def __init__(self, constraint: Constraint, grammar: _Grammar | None) -> None:
        self.constraint = constraint
        self.grammar = grammar
        self.allowed: AllowedTokens | None = None
        self.job: concurrent.futures.Future[np.ndarray | None] | None = None  # gives the mask of its next token
        self.is_retrying = False


class StepMasks(NamedTuple):
    """A step's masks, and the sequences that have none, whose outputs must not be used."""

    masks: TokenMasks
    postponed: list[Sequence]
    failed: dict[Sequence, str]


class ConstraintManager:
    """Owns the state of each constraint, from its sequence's first admission to its end. The scheduler calls it."""

    def __init__(self, vocab_size: int) -> None:
        self.vocabulary: GrammarVocabulary | None = None  # comes with the first request that has a grammar
        self.seconds_per_output = 0.0  # in the last step
        self._vocab_size = vocab_size
        self._states: dict[Sequence, _State] = {}
        self._grammars = weakref.WeakValueDictionary[str, _Grammar]()

    def __bool__(self) -> bool:
        return bool(self._states)

    def add(self, sequence: Sequence) -> None:
        """Takes on a sequence that is admitted, for the first time or again."""
        constraint = sequence.constraint
        if constraint is None or sequence in self._states:
            return
        grammar = None
        if constraint.grammar:
            grammar = self._grammars.get(constraint.grammar) or _Grammar()
            self._grammars[constraint.grammar] = grammar
        state = _State(constraint, grammar)
        if grammar is None or (grammar.start is not None and not sequence.has_output):
            state.allowed = self._new_allowed_tokens(state)
        self._states[sequence] = state

    def remove(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence, None)
        if state and state.job:
            state.job.cancel()

    def constrains_any(self, sequences: list[Sequence]) -> bool:
        return bool(self._states) and not self._states.keys().isdisjoint(sequences)

    def slow_sequences(self) -> list[Sequence]:
        """Returns the running sequences whose next mask must come from their grammar's thread."""
        return [s for s, state in self._states.items() if s.slot != NO_SLOT and not self._is_quick(state)]

    def prepare_mask(self, sequence: Sequence) -> bool:
        """Returns whether a sequence's next mask is quick or has been computed. If not, it is being computed now."""
        state = self._states.get(sequence)
        if state is None or self._is_quick(state):
            return True
        if state.job is None:
            assert state.grammar
            state.job = state.grammar.thread.submit(self._next_mask, state, sequence.tokens[sequence.prompt_length :])
        return state.job.done()

    def takes_drafts(self, sequence: Sequence) -> bool:
        state = self._states.get(sequence)
        return state is None or (self._is_quick(state) and not state.is_retrying)

    def wait(self) -> None:
        """Waits a moment for any job to end."""
        if jobs := [state.job for state in self._states.values() if state.job and not state.job.done()]:
            concurrent.futures.wait(jobs, _WAIT_SECONDS, concurrent.futures.FIRST_COMPLETED)

    def masks_for(self, step: StepBuilder) -> StepMasks:
        """Computes the masks of a step's outputs. The tokens of every step before it must have been appended."""
        outputs: dict[Sequence, list[int]] = {}  # each sequence's own output, and then those of its draft tokens
        for index, sequence in enumerate(step.output_owners):
            if sequence in self._states and sequence.slot != NO_SLOT:
                outputs.setdefault(sequence, []).append(index)
        row_tokens = step.plan.tokens[step.plan.output_sources].tolist()
        deadline = time.monotonic() + _MAX_SECONDS_A_STEP

        masks: dict[int, np.ndarray] = {}  # by output
        postponed = []
        failed = {}
        for sequence, indices in outputs.items():
            state = self._states[sequence]
            if state.job is None and not self._is_quick(state) and time.monotonic() > deadline:
                postponed.append(sequence)
                continue
            try:
                own_masks = self._masks_of(sequence, state, [row_tokens[index] for index in indices[1:]])
            except GrammarError as error:
                if state.is_retrying:
                    failed[sequence] = f"The grammar cannot go on after {sequence.num_output_tokens} tokens: {error}"
                else:
                    self._retry(state)
                    postponed.append(sequence)
                continue
            masks |= {index: mask for index, mask in zip(indices, own_masks, strict=False) if mask is not None}
        return StepMasks(_to_message(masks, len(row_tokens)), postponed, failed)

    def _is_quick(self, state: _State) -> bool:
        if state.job or state.allowed is None:
            return False
        limit = max(_QUICK_MASK_SECONDS, _QUICK_MASK_SHARE * self.seconds_per_output)
        return state.grammar is None or state.grammar.mask_seconds <= limit

    def _masks_of(self, sequence: Sequence, state: _State, draft: list[int]) -> list[np.ndarray | None]:
        """Returns the mask of a sequence's next token, and the one after each draft token that could be accepted."""
        job = state.job
        state.job = None
        masks = [job.result() if job else self._next_mask(state, sequence.tokens, sequence.prompt_length)]
        allowed = state.allowed
        assert allowed
        if allowed.allows_all_from_now_on:
            self.remove(sequence)
        elif draft:
            allowed = allowed.fork()
            for token in draft:
                if token in sequence.stop_ids or (masks[-1] is not None and not allows(masks[-1], token)):
                    break
                allowed.extend([token])
                masks.append(self._timed_mask(state.grammar, allowed))
        return masks

    def _next_mask(self, state: _State, tokens: "array[int]", prompt_length: int = 0) -> np.ndarray | None:
        """Brings a state up to these tokens, and returns its mask. It runs in either thread."""
        allowed = state.allowed or self._new_allowed_tokens(state)
        state.allowed = allowed
        allowed.extend(tokens[prompt_length + len(allowed.tokens) :])
        return self._timed_mask(state.grammar, allowed)

    @staticmethod
    def _timed_mask(grammar: _Grammar | None, allowed: AllowedTokens) -> np.ndarray | None:
        if grammar is None:
            return allowed.mask()
        start = time.thread_time()
        try:
            return allowed.mask()
        finally:
            grammar.mask_seconds += (time.thread_time() - start - grammar.mask_seconds) / _AVERAGED_MASKS

    def _new_allowed_tokens(self, state: _State) -> AllowedTokens:
        constraint = state.constraint
        grammar = state.grammar
        if grammar is None or constraint.grammar is None:
            return AllowedTokens(constraint, self._vocab_size)
        if state.is_retrying:
            matcher = self._compiler.compile(constraint.grammar)
        else:
            grammar.start = grammar.start or self._compiler.compile(constraint.grammar)
            matcher = grammar.start.deep_copy()
        return AllowedTokens(constraint, self._vocab_size, matcher, self._compiler.eos_id)

    def _retry(self, state: _State) -> None:
        """Has a sample start over with a lexer of its own, since other samples may have exhausted the shared one."""
        self._grammars.pop(state.constraint.grammar or "", None)
        state.allowed = None
        state.is_retrying = True

    @functools.cached_property
    def _compiler(self) -> GrammarCompiler:
        assert self.vocabulary
        return GrammarCompiler(self.vocabulary)


def _to_message(masks: dict[int, np.ndarray], num_outputs: int) -> TokenMasks:
    """Returns the masks of some outputs as the ranks take them. Outputs share one array under `min_tokens`."""
    rows = np.zeros(num_outputs, np.int32)
    if not masks:
        return TokenMasks(rows, np.zeros((0, 0), np.int32), [])
    distinct = {id(mask): mask for mask in masks.values()}
    row_of = {key: row for row, key in enumerate(distinct, 1)}
    rows[list(masks)] = [row_of[id(mask)] for mask in masks.values()]
    forcing = {key for key, mask in distinct.items() if allows_only_one(mask)}
    forced = [index for index, mask in masks.items() if id(mask) in forcing]
    return TokenMasks(rows, np.stack(list(distinct.values())), forced)
