"""Writes and compiles grammars, with llguidance."""

import copy
import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from rollout.protocol.constraints import GrammarVocabulary
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sampling_params import SamplingParams

MAX_COMPILE_SECONDS = 1  # of CPU time, so that a busy machine refuses no more than an idle one
# Without a bound, a model that would rather not answer writes white space until it reaches `max_tokens`.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}


class GrammarError(Exception):
    """A grammar cannot be compiled, or cannot go on from the tokens so far."""


def grammar_of(params: SamplingParams, before_answer: str = "") -> str:
    """Returns the grammar of a request's answer, behind what the Lark expression `before_answer` matches."""
    answer: dict[str, Any]
    if params.json_schema is not None:
        schema = json.loads(str(params.json_schema))
        options = schema.get("x-guidance", _JSON_OPTIONS)
        answer = {"json_schema": schema | {"x-guidance": options}}
    elif params.regex is not None:
        answer = {"lark_grammar": f"start: /{regex_to_lark(params.regex)}/" if params.regex else 'start: ""'}
    else:
        answer = {"lark_grammar": params.grammar}
    return json.dumps({"grammars": [{"lark_grammar": f"start: {before_answer} @answer"}, {"name": "answer", **answer}]})


def vocabulary_of(tokenizer: Any) -> GrammarVocabulary:
    """Describes a transformers tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InvalidRequest(f"A grammar needs a tokenizer of the tokenizers library, not {type(tokenizer).__name__}")
    backend = copy.copy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    return GrammarVocabulary(backend.to_str(), tokenizer.eos_token_id)


class GrammarCompiler:
    """Compiles the grammars of one vocabulary. Making one holds the GIL for some tenths of a second."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, eos_token=vocabulary.eos_id)
        except ValueError as error:
            raise GrammarError(f"llguidance cannot read this model's tokenizer: {error}") from None
        self.eos_id = self._tokenizer.eos_token

    def compile(self, grammar: str) -> LLMatcher:
        """Returns a matcher at the grammar's start. Its copies share a lexer, and what that has cached."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        raise_if_failed(matcher)
        return matcher


def raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        message = matcher.get_error().partition("<non-verbose/>")[0].strip()
        raise GrammarError("no text matches it" if message == "NoExtensionBias" else message[:500])
