"""A model's tokenizer, as the engine uses it."""

import functools
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollout.frontend.chat_template import needs_special_tokens, render_chat, use_processors_template
from rollout.frontend.detokenizer import Detokenizer
from rollout.frontend.response_formats import ResponseFormat, response_format
from rollout.frontend.stop_strings import may_complete
from rollout.frontend.turns import ids_after_turn
from rollout.frontend.vocabulary import TokenTable, Vocabulary
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import Completion
from rollout.protocol.sampling_params import SamplingParams

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
_TEMPLATE_SETTINGS = {"add_generation_prompt", "continue_final_message", "documents"}
_CHARACTERS_AT_ONCE = 2**18
_REMEMBERED_STOP_LISTS = 16


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


def _processors_template(folder: Path) -> str | None:
    """Returns the chat template that a multimodal processor finds in a folder, and a tokenizer does not."""
    files = [folder / name for name in _PROCESSOR_FILES]
    templates = (json.loads(file.read_bytes()).get("chat_template") for file in files if file.is_file())
    return next(filter(None, templates), None)


class Tokenizer:
    """Owns the frontend's transformers tokenizer. It tokenises prompts, and makes their samples' detokenizers."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        use_processors_template(self._tokenizer, _processors_template(folder))
        # This also makes the first `encode`, which may change the tokenizer's settings and is unsafe beside a decode.
        self.vocabulary = Vocabulary(self._tokenizer)
        self.may_stop = functools.lru_cache(_REMEMBERED_STOP_LISTS)(self._may_stop)
        self.added_tokens = {str(token): id for id, token in self._tokenizer.added_tokens_decoder.items()}
        self.eos_id: int | None = self._tokenizer.eos_token_id
        self._pad_id: int | None = self._tokenizer.pad_token_id
        self.max_model_len = sys.maxsize
        self._reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - _TEMPLATE_SETTINGS

    @property
    def transformers_tokenizer(self) -> Any:
        return self._tokenizer

    def encode(self, index: int, prompt: str | list[Any], params: SamplingParams | None = None) -> list[int]:
        """Returns the token ids of a text or a chat. `index` names the prompt in an error."""
        params = params or SamplingParams()
        add_special_tokens = params.add_special_tokens
        try:
            if not isinstance(prompt, str):
                return self.encode_chat(prompt, params.tools, params.chat_template_kwargs, bool(add_special_tokens))
            if add_special_tokens is None:
                add_special_tokens = needs_special_tokens(self._tokenizer, prompt)
            return self._ids(prompt, add_special_tokens)
        except Exception as error:  # a template is code, and can raise anything
            raise InvalidRequest(f"prompts[{index}] cannot be tokenised: {error}") from error

    def encode_chat(
        self,
        messages: list[Any],
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
        add_special_tokens: bool = False,
    ) -> list[int]:
        """Returns the token ids of a chat, and raises whatever its template does."""
        return self._ids(self.render_chat(messages, tools, variables), add_special_tokens)

    def render_chat(
        self, messages: list[Any], tools: list[Any] | None = None, variables: dict[str, Any] | None = None
    ) -> str:
        """Returns the text of a chat, and raises whatever its template does."""
        return render_chat(self._tokenizer, messages, **self._template_options(tools, variables))

    def ids_after_turn(
        self,
        history: list[Any],
        reply: dict[str, Any],
        turn: Completion,
        messages: list[Any],
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> list[int]:
        """Returns the ids between two of the model's turns, as `turns.ids_after_turn` does."""
        options = self._template_options(tools, variables)
        encode = functools.partial(self._ids, add_special_tokens=False)
        return ids_after_turn(self._tokenizer, history, reply, turn, messages, options, encode)

    def _template_options(self, tools: list[Any] | None, variables: dict[str, Any] | None) -> dict[str, Any]:
        variables = variables or {}
        if reserved := variables.keys() & self._reserved:
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}")
        return variables | {"tools": tools}

    def response_format(self, tools: list[Any] | None = None) -> ResponseFormat:
        """Returns how the model marks its reasoning, and its calls of these tools."""
        return response_format(self._tokenizer, tools)

    def detokenizer(self, prompt_ids: list[int], params: SamplingParams, eos_ids: set[int]) -> Detokenizer:
        """Returns a detokenizer for one sample of this prompt."""
        special_ids = self.vocabulary.special_ids
        if params.skip_special_tokens is None:
            hidden_ids = special_ids & {*eos_ids, self._pad_id}
        else:
            hidden_ids = special_ids if params.skip_special_tokens else set()
        return Detokenizer(self.vocabulary, prompt_ids, params, hidden_ids)

    def _may_stop(self, stops: Sequence[str]) -> TokenTable[bool]:
        """Returns a table that tells which tokens may complete one of these stop strings."""
        if not self.vocabulary.has_pieces:  # a token's text may differ from its spelling
            return TokenTable(lambda token: True)
        return TokenTable(lambda token: may_complete(stops, self.vocabulary.spellings[token]))

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenises a text, or only the start of one far beyond the context, which could take minutes and gigabytes."""
        length = _CHARACTERS_AT_ONCE
        while True:
            ids = self._tokenizer.encode(text[:length], add_special_tokens=add_special_tokens, verbose=False)
            if length >= len(text) or len(ids) > 2 * self.max_model_len:
                return list(ids)
            length *= 4
