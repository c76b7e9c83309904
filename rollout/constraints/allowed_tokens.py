"""Follows one sample's output, and tells which tokens its constraint allows next.

A mask is a row of int32 in which bit t % 32 of word t // 32 is set if token t is allowed.
"""

import copy
import functools
from array import array
from collections.abc import Sequence
from typing import Self

import numpy as np
from llguidance import LLMatcher

from rollout.constraints.grammars import GrammarError, raise_if_failed
from rollout.protocol.constraints import Constraint


@functools.lru_cache(64)
def _mask_of(ids: tuple[int, ...] | range, vocab_size: int) -> np.ndarray:
    is_set = np.zeros(-(-vocab_size // 32) * 32, bool)
    is_set[[token for token in ids if token < vocab_size]] = True
    return np.packbits(is_set, bitorder="little").view(np.int32)


@functools.lru_cache(64)
def _mask_without(ids: tuple[int, ...], vocab_size: int) -> np.ndarray:
    mask: np.ndarray = _mask_of(range(vocab_size), vocab_size) & ~_mask_of(ids, vocab_size)
    return mask


def allows(mask: np.ndarray, token: int) -> bool:
    return bool(mask.item(token // 32) >> token % 32 & 1)


def allows_only_one(mask: np.ndarray) -> bool:
    return bool(np.count_nonzero(mask) == 1) and (int(mask.sum()) % 2**32).bit_count() == 1


class AllowedTokens:
    """The state of one sample's constraint. It depends on nothing but the tokens that it has been given."""

    def __init__(
        self, constraint: Constraint, vocab_size: int, matcher: LLMatcher | None = None, matcher_eos_id: int = 0
    ) -> None:
        """`matcher` is at the start of the constraint's grammar, if it has one, and is this object's to change."""
        self.tokens = array("i")
        self._constraint = constraint
        self._vocab_size = vocab_size
        self._matcher = matcher
        self._stops = _mask_of(constraint.stop_ids, vocab_size)
        # The matcher knows one EOS token, which need not be among those that end this sample.
        endings = (*constraint.stop_ids, matcher_eos_id) if matcher else constraint.stop_ids
        self._others = _mask_without(endings, vocab_size)
        self._has_others = bool(self._others.any())
        # Where the tokens between the reasoning's delimiters start and stop, once that is known:
        self._reasoning_start: int | None = None if constraint.reasoning_start else 0
        self._reasoning_stop: int | None = None

    @property
    def allows_all_from_now_on(self) -> bool:
        constraint = self._constraint
        has_reasoned = self._reasoning_stop is not None and self._forced_token() is None
        is_budget_settled = constraint.thinking_budget is None or has_reasoned
        return self._matcher is None and is_budget_settled and len(self.tokens) >= constraint.min_tokens

    def extend(self, tokens: Sequence[int]) -> None:
        """Takes the next tokens of the output."""
        for token in tokens:
            self.tokens.append(token)
            if self._matcher and not self._matcher.consume_token(token):
                raise_if_failed(self._matcher)
            if self._constraint.thinking_budget is not None:
                self._follow_reasoning()

    def fork(self) -> Self:
        """Returns a copy to try draft tokens on. llguidance's rollback is wrong after a token that a grammar names."""
        other = copy.copy(self)
        other.tokens = self.tokens[:]
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def mask(self) -> np.ndarray | None:
        """Returns the mask of the next token, which allows at least one, or None if all are allowed."""
        if (forced := self._forced_token()) is not None:
            return _mask_of((forced,), self._vocab_size)
        is_too_short = len(self.tokens) < self._constraint.min_tokens
        if self._matcher is None:
            return self._others if is_too_short and self._has_others else None
        mask = self._grammar_mask(self._matcher)
        if self._matcher.is_accepting() and not (is_too_short and mask.any()):
            return mask | self._stops
        if not mask.any():
            raise GrammarError("it needs a token that is a stop token, or that the model does not have")
        return mask

    def _grammar_mask(self, matcher: LLMatcher) -> np.ndarray:
        """Returns the tokens that continue the grammar. A tokenizer may have fewer tokens than its model, or more."""
        bits = matcher.compute_bitmask()
        raise_if_failed(matcher)
        return np.frombuffer(bits.ljust(self._others.nbytes, b"\0"), np.int32, len(self._others)) & self._others

    def _follow_reasoning(self) -> None:
        start = self._constraint.reasoning_start
        if self._reasoning_start is None:
            if tuple(self.tokens[-len(start) :]) == start:
                self._reasoning_start = len(self.tokens)
        elif self._reasoning_stop is None and self.tokens[-1] == self._constraint.reasoning_end[0]:
            self._reasoning_stop = len(self.tokens) - 1

    def _forced_token(self) -> int | None:
        """Returns the next token of the reasoning's end, if the budget is spent and that is still to be written."""
        constraint = self._constraint
        if constraint.thinking_budget is None or self._reasoning_start is None:
            return None
        spent_at = self._reasoning_start + constraint.thinking_budget
        index = len(self.tokens) - spent_at
        is_forced = self._reasoning_stop in (None, spent_at) and 0 <= index < len(constraint.reasoning_end)
        return constraint.reasoning_end[index] if is_forced else None
