"""The route /v1/completions."""

import itertools
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Annotated, Any

import msgspec
from aiohttp import web

from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import Completion, Sample
from rollout.protocol.sampling_params import SamplingParams
from rollout.server.compat.body import read_body
from rollout.server.compat.generation import Generation, Prompts, generate_command, is_batch, start_generation
from rollout.server.compat.openai.choices import ResponseBuilder
from rollout.server.compat.openai.errors import error_body
from rollout.server.compat.openai.fields import CommonFields, NumTopLogprobs
from rollout.server.compat.openai.models import policy_named
from rollout.server.compat.sse import send_events
from rollout.server.route import json_reply
from rollout.server.state import ServerState, state_of

_Token = tuple[int, float | None, dict[int, float] | None]  # an id, its logprob, and the top logprobs at its position


class CompletionBody(CommonFields, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | Prompts
    max_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)] | None = 16
    echo: bool = False
    logprobs: NumTopLogprobs | None = None
    add_special_tokens: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        return list(self.prompt) if is_batch(self.prompt) else [self.prompt]

    def to_completion_params(self) -> SamplingParams:
        echoes_logprobs = self.echo and self.logprobs is not None
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("max_tokens must be at least 1, unless echo is true")
        if echoes_logprobs and self.stream and self.n > 1:
            raise InvalidRequest("echo cannot have logprobs in a stream with n above 1")
        return self.to_params(
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,  # that token is dropped
            top_logprobs=self.logprobs or 0,
            prompt_logprobs=echoes_logprobs,
            prompt_top_logprobs=self.logprobs if echoes_logprobs else 0,
            add_special_tokens=self.add_special_tokens,
        )


def _logprobs_by_token(
    token_ids: list[int], logprobs: Sequence[float | None], tops: Sequence[dict[int, float] | None] | None
) -> list[_Token]:
    return list(zip(token_ids, logprobs, tops or itertools.repeat(None), strict=False))


class _Completions:
    """Words the samples of one call, whole or in chunks as they come. The call's handler drives it."""

    def __init__(self, state: ServerState, body: CompletionBody, generation: Generation, response_id: str) -> None:
        self._body = body
        self._prompts = body.prompts
        self._tokenizer = state.tokenizer
        self._generation = generation
        self._builder = ResponseBuilder(state, body, generation, response_id, "text_completion")
        self._text_offsets: dict[int, int] = {}  # for the samples that have begun, where the next token's text starts

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(index, output.sample) for index, output in enumerate(self._generation.outputs)]
        return self._builder.response_with_usage(choices)

    async def chunks(self) -> AsyncIterator[Iterable[dict[str, Any]]]:
        async for deltas in self._generation.deltas():
            yield (self._builder.response([self._choice(delta.index, delta)]) for delta in deltas)
        if self._body.stream_options.include_usage:
            yield [self._builder.response_with_usage([])]

    def _choice(self, index: int, part: Completion) -> dict[str, Any]:
        sample, first_sibling = self._generation.outputs[index]
        if self._body.max_tokens == 0 and part.token_ids:
            sample.truncate(0)
            part = Completion(finish_reason="length")
        is_first_part = index not in self._text_offsets
        self._text_offsets.setdefault(index, 0)
        echoes = self._body.echo and is_first_part

        choice = self._builder.choice(index, part) | self._builder.prompt_logprobs(index)
        choice["text"] = self._prompt_text(first_sibling) + part.text if echoes else part.text
        if self._body.return_token_ids and is_first_part:
            choice["prompt_token_ids"] = first_sibling.prompt_ids
        if self._body.logprobs is not None:
            tokens = _logprobs_by_token(part.token_ids, part.logprobs, part.top_logprobs)
            if echoes:
                tokens[:0] = _logprobs_by_token(
                    first_sibling.prompt_ids, first_sibling.prompt_logprobs or (), first_sibling.prompt_top_logprobs
                )
            choice["logprobs"] = self._logprobs(index, tokens)
        return choice

    def _prompt_text(self, first_sibling: Sample) -> str:
        prompt = self._prompts[first_sibling.prompt_index]
        if isinstance(prompt, str):
            return prompt
        return self._tokenizer.vocabulary.decode(prompt) if self._tokenizer else ""

    def _logprobs(self, index: int, tokens: list[_Token]) -> dict[str, Any]:
        texts = self._builder.token_texts(token_id for token_id, _, _ in tokens)
        offsets = list(itertools.accumulate(map(len, texts), initial=self._text_offsets[index]))
        self._text_offsets[index] = offsets.pop()
        tops: list[dict[str, float] | None] = []
        for text, (_, logprob, top) in zip(texts, tokens, strict=True):
            likeliest = zip(self._builder.token_texts(top), top.values(), strict=True) if top else ()
            shown = dict(itertools.islice(likeliest, self._body.logprobs))
            tops.append(None if logprob is None else shown | {text: logprob})
        logprobs = [logprob for _, logprob, _ in tokens]
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}


async def completions(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, CompletionBody)
    state = await state_of(request)
    params = msgspec.structs.replace(body.to_completion_params(), policy=await policy_named(state, body.model))
    response_id = body.response_id("cmpl")
    command = generate_command(body.prompts, params, response_id, body.stream)
    async with start_generation(state, command, "prompt") as generation:
        generation.refuse_long_prompts(state.info)
        answer = _Completions(state, body, generation, response_id)
        if body.stream:
            return await send_events(request, answer.chunks(), error_body)
        await generation.finish()
        return json_reply(answer.whole())
