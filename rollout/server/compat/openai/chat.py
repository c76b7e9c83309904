"""The route /v1/chat/completions."""

# ruff: noqa: RUF012 (msgspec copies defaults)
import itertools
from collections.abc import AsyncIterator, Collection, Iterable
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from rollout.frontend.response_parser import ParsedMessage
from rollout.frontend.tool_calls import ToolCall
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import Completion
from rollout.server.compat.body import read_body
from rollout.server.compat.chat import Chat, Recorder, Update, start_chat
from rollout.server.compat.chat_request import ChatRequest, NamedTool, effort_variables
from rollout.server.compat.openai.choices import ResponseBuilder
from rollout.server.compat.openai.errors import error_body
from rollout.server.compat.openai.fields import CommonFields, MaxTokens, NumTopLogprobs
from rollout.server.compat.openai.models import policy_named
from rollout.server.compat.sse import send_events
from rollout.server.route import json_reply
from rollout.server.state import ServerState, state_of


class FunctionName(msgspec.Struct):
    """The function that a `tool_choice` names."""

    name: str


class NamedToolChoice(msgspec.Struct):
    """The `tool_choice` that forces a call of one function."""

    function: FunctionName
    type: Literal["function"] = "function"


class ChatBody(CommonFields, kw_only=True):
    """The body of /v1/chat/completions."""

    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    max_tokens: MaxTokens = None
    max_completion_tokens: MaxTokens = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    include_reasoning: bool = True
    skip_special_tokens: bool | None = None  # type: ignore[assignment]
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def to_request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true")
        variables = effort_variables(self.reasoning_effort) | {"continue_final_message": self.continue_final_message}
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        choice = self.tool_choice
        max_tokens = self.max_completion_tokens or self.max_tokens
        return ChatRequest(
            messages=self.messages,
            params=self.to_params(max_tokens=max_tokens, top_logprobs=self.top_logprobs),
            request_id=self.response_id("chatcmpl"),
            stream=self.stream,
            tools=self.tools,
            tool_choice=NamedTool(choice.function.name) if isinstance(choice, NamedToolChoice) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            separate_reasoning=self.separate_reasoning,
            template_variables=variables | self.chat_template_kwargs,
            add_special_tokens=self.add_special_tokens,
        )


def _tool_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}


class _ChatCompletion:
    """Words the replies of one chat, whole or in chunks as they come. The call's handler drives it."""

    def __init__(self, state: ServerState, body: ChatBody, chat: Chat) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._builder = ResponseBuilder(state, body, chat.generation, chat.request.request_id, kind)
        self._spelled_bytes = state.tokenizer.vocabulary.spelled_bytes if state.tokenizer else {}
        self._body = body
        self._chat = chat
        self._calls_sent = [0] * len(chat.replies)

    def whole(self) -> dict[str, Any]:
        choices = []
        for index, reply in enumerate(self._chat.replies):
            message = {"role": "assistant"} | self._message(reply.message)
            if "tool_calls" in message:
                message["content"] = message["content"] or None
            choices.append(self._choice(index, reply.sample) | {"message": message})
        return self._builder.response_with_usage(choices) | self._prompt_ids() | self._builder.prompt_logprobs(0)

    async def chunks(self) -> AsyncIterator[Iterable[dict[str, Any]]]:
        # OpenAI's client fails unless it meets the choices in their order, which their first tokens need not have.
        yield map(self._opening_chunk, range(len(self._chat.replies)))
        async for updates in self._chat.updates():
            yield map(self._chunk, updates)
        if self._body.stream_options.include_usage:
            yield [self._builder.response_with_usage([])]

    def _opening_chunk(self, index: int) -> dict[str, Any]:
        choice = self._choice(index, Completion()) | {"delta": {"role": "assistant", "content": ""}}
        return self._builder.response([choice]) | self._prompt_ids()

    def _chunk(self, update: Update) -> dict[str, Any]:
        index = update.delta.index
        delta = self._message(ParsedMessage.of(update.events))
        for call in delta.get("tool_calls", ()):
            call["index"] = self._calls_sent[index]
            self._calls_sent[index] += 1
        return self._builder.response([self._choice(index, update.delta) | {"delta": delta}])

    def _prompt_ids(self) -> dict[str, Any]:
        return {"prompt_token_ids": self._chat.prompt_ids} if self._body.return_token_ids else {}

    def _message(self, parsed: ParsedMessage) -> dict[str, Any]:
        message: dict[str, Any] = {"content": parsed.content}
        if parsed.reasoning and self._body.include_reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in parsed.tool_calls]
        return message

    def _choice(self, index: int, part: Completion) -> dict[str, Any]:
        choice = self._builder.choice(index, part)
        if part.finish_reason:
            choice["finish_reason"] = self._chat.replies[index].finish_reason
        if self._body.logprobs:
            choice["logprobs"] = self._logprobs(part)
        return choice

    def _logprobs(self, part: Completion) -> dict[str, Any]:
        content = self._entries(part.token_ids, part.logprobs)
        for entry, top in zip(content, part.top_logprobs or itertools.repeat({}), strict=False):
            entry["top_logprobs"] = self._entries(top, top.values()) if top else ()
        return {"content": content}

    def _entries(self, token_ids: Collection[int], logprobs: Iterable[float]) -> list[dict[str, Any]]:
        texts = self._builder.token_texts(token_ids)
        return [
            {"token": text, "logprob": logprob, "bytes": self._spelled_bytes[token_id]}
            for token_id, text, logprob in zip(token_ids, texts, logprobs, strict=True)
        ]


async def chat_completions(request: web.Request, recorder: Recorder | None = None) -> web.StreamResponse:
    body = await read_body(request, ChatBody)
    state = await state_of(request)
    policy = None if recorder else await policy_named(state, body.model)
    async with start_chat(state, body.to_request().for_policy(policy), recorder) as chat:
        answer = _ChatCompletion(state, body, chat)
        if body.stream:
            return await send_events(request, answer.chunks(), error_body)
        await chat.finish()
        return json_reply(answer.whole())
