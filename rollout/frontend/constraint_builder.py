"""Works out a request's `Constraint` from its parameters, its prompt and the way in which the model reasons."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from rollout.constraints.grammars import grammar_of, vocabulary_of
from rollout.frontend.grammar_checker import GrammarChecker
from rollout.frontend.response_parser import open_region
from rollout.frontend.tokenizer import Tokenizer
from rollout.protocol.constraints import Constraint, GrammarVocabulary
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sampling_params import SamplingParams

_SEPARATORS = ("\n", "\n\n")  # what models write between their reasoning and their answer


class _Reasoning(NamedTuple):
    """The token ids with which a model marks its reasoning."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    answer_start: tuple[int, ...]  # what an answer that is not a tool call begins with, as gpt-oss has it
    separators: tuple[int, ...]

    @property
    def lark_separator(self) -> str:
        return f"<[{','.join(map(str, self.separators))}]>?" if self.separators else ""

    @property
    def lark_rest(self) -> str:
        """Matches all that follows the start of the reasoning, up to the answer."""
        return f"<[^{self.end[0]}]>* {_lark_tokens(self.end)} {self.lark_separator}"


def _lark_tokens(ids: Iterable[int]) -> str:
    return " ".join(f"<[{token}]>" for token in ids)


class ConstraintBuilder:
    """Makes the constraints of one replica's requests. It owns the checker of their grammars."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._checker = GrammarChecker(lambda: self.vocabulary)

    @functools.cached_property
    def vocabulary(self) -> GrammarVocabulary:
        assert self._tokenizer
        return vocabulary_of(self._tokenizer.transformers_tokenizer)

    async def check(self, grammars: list[tuple[str, str]]) -> None:
        """Raises InvalidRequest unless each of `Generate.grammars` can be used. Calls take turns at that."""
        for name, text in grammars:
            if not self._tokenizer:
                raise InvalidRequest(f"{name} needs a tokenizer, and the model has none. Set the `tokenizer` option")
            if problem := await self._checker.problem_with(name, text):
                raise InvalidRequest(f"{name} cannot be used: {problem}")

    def close(self) -> None:
        self._checker.close()

    def build(self, prompt_ids: list[int], params: SamplingParams, stop_ids: set[int]) -> Constraint | None:
        """Returns None if every token is always allowed."""
        stops = tuple(sorted(stop_ids))
        if not params.may_force_tokens:
            return Constraint(stop_ids=stops, min_tokens=params.min_tokens) if stops else None
        if params.grammar_field and not stops:
            raise InvalidRequest(f"{params.grammar_field} needs a stop token to end with, so it cannot have ignore_eos")
        reasoning = self._reasoning
        if reasoning is None:
            if params.thinking_budget is not None:
                raise InvalidRequest("thinking_budget needs a model whose chat template marks reasoning with tokens")
            return Constraint(stop_ids=stops, min_tokens=params.min_tokens, grammar=grammar_of(params))

        assert self._tokenizer
        vocabulary = self._tokenizer.vocabulary
        response_format = self._tokenizer.response_format()
        prompt = vocabulary.decode([token for token in prompt_ids if token < vocabulary.size])
        is_reasoning = open_region(response_format, prompt) == response_format.reasoning
        may_call_tools = params.grammar is not None or (bool(params.tools) and not params.grammar_field)
        answer_start = () if may_call_tools else reasoning.answer_start
        before_answer = ""
        if is_reasoning:
            before_answer = f"{reasoning.lark_rest} {_lark_tokens(answer_start)}"
        elif prompt.rstrip().endswith(response_format.turn_starts):
            # Where the template ends without a line break, as GLM's does, the model writes one first.
            separator = "" if prompt[-1].isspace() else reasoning.lark_separator
            whole = f"{separator} {_lark_tokens(reasoning.start)} {reasoning.lark_rest}"
            before_answer = f"({whole})? {_lark_tokens(answer_start)}"
        return Constraint(
            stop_ids=stops,
            min_tokens=params.min_tokens,
            grammar=grammar_of(params, before_answer) if params.grammar_field else None,
            thinking_budget=params.thinking_budget,
            reasoning_start=() if is_reasoning else reasoning.start,
            reasoning_end=reasoning.end + answer_start,
        )

    @functools.cached_property
    def _reasoning(self) -> _Reasoning | None:
        """The model's delimiters, or None unless it has some and a token of its own ends the reasoning."""
        if not self._tokenizer:
            return None
        response_format = self._tokenizer.response_format()
        region = response_format.reasoning
        if region is None or region.close not in self._tokenizer.added_tokens:
            return None
        encode = functools.partial(self._tokenizer.transformers_tokenizer.encode, add_special_tokens=False)
        start = tuple(encode(region.open))
        if answer := next((each for each in response_format.regions if each.kind == "text"), None):
            end = encode(region.close + response_format.turn_starts[0])  # the answer is a message of its own
            return _Reasoning(start, tuple(end), tuple(encode(answer.open)), separators=())
        separators = [ids[0] for ids in map(encode, _SEPARATORS) if len(ids) == 1]
        return _Reasoning(start, (self._tokenizer.added_tokens[region.close],), (), tuple(separators))
