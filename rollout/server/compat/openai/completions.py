"""The route /v1/completions."""

import itertools
from collections.abc import AsyncIterator, Iterable
from typing import Any

from aiohttp import web

from rollout.protocol.outputs import Completion
from rollout.server.compat.body import read_body
from rollout.server.compat.generation import Generation, Prompts, generate_command, is_batch, start_generation
from rollout.server.compat.openai.choices import ResponseBuilder
from rollout.server.compat.openai.errors import error_body
from rollout.server.compat.openai.fields import CommonFields, MaxTokens, NumTopLogprobs
from rollout.server.compat.openai.models import check_model
from rollout.server.compat.sse import send_events
from rollout.server.route import json_reply
from rollout.server.state import ServerState, state_of


class CompletionBody(CommonFields, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | Prompts
    max_tokens: MaxTokens = 16
    logprobs: NumTopLogprobs | None = None
    add_special_tokens: bool | None = None


class _Completions:
    """Words the samples of one call, whole or in chunks as they come. The call's handler drives it."""

    def __init__(self, state: ServerState, body: CompletionBody, generation: Generation, response_id: str) -> None:
        self._body = body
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
        choice = self._builder.choice(index, part) | {"text": part.text}
        if self._body.return_token_ids and index not in self._text_offsets:
            choice["prompt_token_ids"] = self._generation.outputs[index].first_sibling.prompt_ids
        self._text_offsets.setdefault(index, 0)
        if self._body.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, part)
        return choice

    def _logprobs(self, index: int, part: Completion) -> dict[str, Any]:
        tokens = self._builder.token_texts(part.token_ids)
        offsets = list(itertools.accumulate(map(len, tokens), initial=self._text_offsets[index]))
        self._text_offsets[index] = offsets.pop()
        tops = [{text: logprob} for text, logprob in zip(tokens, part.logprobs, strict=True)]
        for position, top in enumerate(part.top_logprobs or ()):
            tops[position] = dict(zip(self._builder.token_texts(top), top.values(), strict=True)) | tops[position]
        return {"tokens": tokens, "token_logprobs": part.logprobs, "top_logprobs": tops, "text_offset": offsets}


async def completions(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, CompletionBody)
    state = await state_of(request)
    check_model(state, body.model)
    prompts: Any = body.prompt if is_batch(body.prompt) else [body.prompt]
    params = body.to_params(
        top_logprobs=body.logprobs or 0, max_tokens=body.max_tokens, add_special_tokens=body.add_special_tokens
    )
    response_id = body.response_id("cmpl")
    command = generate_command(prompts, params, response_id, body.stream)
    async with start_generation(state, command, "prompt") as generation:
        generation.refuse_long_prompts(state.info)
        answer = _Completions(state, body, generation, response_id)
        if body.stream:
            return await send_events(request, answer.chunks(), error_body)
        await generation.finish()
        return json_reply(answer.whole())
