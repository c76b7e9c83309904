"""What restricts a sample's tokens, once it has been worked out for one model and one prompt."""

from typing import NamedTuple

import msgspec


class Constraint(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's `min_tokens`, grammar and thinking budget, in token ids."""

    stop_ids: tuple[int, ...] = ()  # allowed from `min_tokens` on, and only where the grammar is complete
    min_tokens: int = 0
    grammar: str | None = None  # in llguidance's JSON form; it covers the reasoning as well as the answer
    thinking_budget: int | None = None
    reasoning_start: tuple[int, ...] = ()  # empty if the prompt has started the reasoning
    reasoning_end: tuple[int, ...] = ()  # the first of these ends it, and a spent budget forces them all


class OutputSpan(NamedTuple):
    """The tokens of an episode that one request has drawn. Penalties and constraints start afresh with each."""

    start: int
    stop: int
    constraint: Constraint | None


class GrammarVocabulary(msgspec.Struct, frozen=True):
    """What llguidance needs to know of a tokenizer."""

    tokenizer_json: str
    eos_id: int | None
