"""What the responses of completions and chats have in common."""

import itertools
import time
from collections.abc import Iterable
from typing import Any

from rollout.protocol.outputs import Completion
from rollout.server.compat.generation import Generation
from rollout.server.compat.openai.fields import CommonFields
from rollout.server.state import ServerState


class ResponseBuilder:
    """Words the samples of one generation, whole or in chunks. `kind` is the response's `object`."""

    def __init__(
        self, state: ServerState, body: CommonFields, generation: Generation, response_id: str, kind: str
    ) -> None:
        self._tokenizer = state.tokenizer
        self._body = body
        self._generation = generation
        model = generation.policy or state.model_name
        self._head = {"id": response_id, "object": kind, "created": int(time.time()), "model": model}

    def response(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"choices": choices}

    def response_with_usage(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self.response(choices) | {"usage": self._generation.usage()}

    def choice(self, index: int, part: Completion) -> dict[str, Any]:
        """Returns a choice without its text and logprobs. `part` is a whole sample or a delta."""
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": part.finish_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = part.token_ids
        if self._body.return_token_ids and part.loss_mask is not None:
            choice["loss_mask"] = part.loss_mask
        if self._body.return_entropy:
            choice["entropy"] = part.entropy or []
        if part.finish_reason:
            choice |= self._ending(index, part)
        return choice

    def _ending(self, index: int, part: Completion) -> dict[str, Any]:
        """Returns the fields that only a sample's last choice has."""
        is_callers_stop = isinstance(part.stop_reason, str) or part.stop_reason in self._body.stop_token_ids
        fields: dict[str, Any] = {"stop_reason": part.stop_reason if is_callers_stop else None}
        if part.error:
            fields["error"] = part.error
        if self._body.return_weight_versions:
            fields["weight_versions"] = self._generation.version_spans(index)
        return fields

    def prompt_logprobs(self, index: int) -> dict[str, Any]:
        """Returns vLLM's `prompt_logprobs` field for a sample, if it was asked for."""
        if self._body.prompt_logprobs is None:
            return {}
        sample = self._generation.outputs[index].first_sibling
        tops = sample.prompt_top_logprobs or itertools.repeat(None)
        entries = list(map(self._prompt_entry, sample.prompt_ids, sample.prompt_logprobs or (), tops))
        return {"prompt_logprobs": entries or None}

    def _prompt_entry(self, token_id: int, logprob: float | None, top: dict[int, float] | None) -> Any:
        """Returns a prompt token and the likeliest at its position. It has a rank only if it is among those."""
        if logprob is None:
            return None
        likeliest = dict(itertools.islice((top or {}).items(), self._body.prompt_logprobs))
        ranks = dict(zip(likeliest, itertools.count(1)))
        logprobs = {token_id: logprob} | likeliest
        return {
            each: {"logprob": logprobs[each], "rank": ranks.get(each), "decoded_token": text}
            for each, text in zip(logprobs, self.token_texts(logprobs), strict=True)
        }

    def token_texts(self, token_ids: Iterable[int]) -> list[str]:
        if self._tokenizer and not self._body.return_tokens_as_token_ids:
            return list(map(self._tokenizer.vocabulary.spellings.__getitem__, token_ids))
        return [f"token_id:{token_id}" for token_id in token_ids]
