"""Anthropic's Messages API, translated into a chat."""

# ruff: noqa: RUF012 (msgspec copies defaults)
import asyncio
import itertools
import re
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from aiohttp import web

from rollout.frontend.response_parser import Event, Reasoning, Text
from rollout.protocol.errors import Failure, InvalidRequest
from rollout.protocol.sampling_params import SamplingParams
from rollout.server.compat.blocks import BlockStep, block_steps, whole_blocks
from rollout.server.compat.body import Body, read_body
from rollout.server.compat.chat import Chat, Recorder, start_chat
from rollout.server.compat.chat_request import ChatRequest, NamedTool, encode_chat, tokenizer_of, with_system_prompt
from rollout.server.compat.openai.models import policy_named
from rollout.server.compat.sse import send_named_events
from rollout.server.route import Route, json_reply
from rollout.server.state import state_of

JsonObject = dict[str, Any]

# Claude Code puts this line into its system prompt, with a value that changes at every request.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class TextBlock(msgspec.Struct, tag="text"):
    text: str


class ThinkingBlock(msgspec.Struct, tag="thinking"):
    thinking: str


class ToolUseBlock(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock] = ""


Block = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class BlockMessage(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]

    @property
    def blocks(self) -> list[Block]:
        return [TextBlock(self.content)] if isinstance(self.content, str) else self.content


class AnthropicTool(msgspec.Struct):
    """A tool that the client runs. Those that Anthropic defines have another `type`, and no schema."""

    name: str
    input_schema: JsonObject
    type: Literal["custom"] | None = None
    description: str | None = None


class AnthropicToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)] | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body, kw_only=True):
    """The body of /v1/messages/count_tokens."""

    # `context_management` lets a server shorten the history, and this one never does.
    ignored_fields: ClassVar[set[str]] = {"metadata", "service_tier", "speed", "cache_control", "context_management"}
    model: str = "default"
    messages: Annotated[list[BlockMessage], msgspec.Meta(min_length=1)]
    system: str | list[TextBlock] = ""
    tools: list[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = msgspec.field(default_factory=AnthropicToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    chat_template_kwargs: JsonObject = {}


class MessagesBody(CountTokensBody, kw_only=True):
    """The body of /v1/messages."""

    max_tokens: int | None = None
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    seed: int | None = None
    stop_sequences: list[str] = []
    stream: bool = False


def _error_event(failure: Failure, status: int) -> JsonObject:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


def refusal(failure: Failure, status: int) -> web.Response:
    return json_reply(_error_event(failure, status), status)


def _text_of(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _assistant_message(blocks: list[Block]) -> JsonObject:
    texts = []
    thoughts = []
    calls = []
    for block in blocks:
        match block:
            case TextBlock():
                texts.append(block.text)
            case ThinkingBlock():
                thoughts.append(block.thinking)
            case ToolUseBlock():
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "type": "function", "function": function})
            case _:
                raise InvalidRequest("messages has a tool_result in an assistant's content")
    message = {"role": "assistant", "content": "".join(texts)}
    return message | {"reasoning_content": "".join(thoughts) or None, "tool_calls": calls or None}


def _input_messages(role: str, blocks: list[Block]) -> list[JsonObject]:
    """Returns a message for each tool result, and then one with the text."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    texts = [block for block in blocks if isinstance(block, TextBlock)]
    if len(results) + len(texts) < len(blocks):
        raise InvalidRequest(f"messages has thinking or a tool_use in the content of the role {role!r}")
    messages = [
        {"role": "tool", "tool_call_id": each.tool_use_id, "content": _text_of(each.content)} for each in results
    ]
    if texts or not results:
        messages.append({"role": role, "content": _text_of(texts)})
    return messages


def _chat_messages(body: CountTokensBody) -> list[JsonObject]:
    messages: list[JsonObject] = []
    for role, run in itertools.groupby(body.messages, lambda message: message.role):  # Anthropic joins these too
        blocks = [block for message in run for block in message.blocks]
        messages += [_assistant_message(blocks)] if role == "assistant" else _input_messages(role, blocks)
    return with_system_prompt(_BILLING_LINE.sub("", _text_of(body.system)), messages)


def _chat_tool(tool: AnthropicTool) -> JsonObject:
    description = {} if tool.description is None else {"description": tool.description}
    return {"type": "function", "function": {"name": tool.name, **description, "parameters": tool.input_schema}}


def _tool_choice(choice: AnthropicToolChoice) -> Literal["auto", "none", "required"] | NamedTool:
    if choice.type == "tool":
        if choice.name is None:
            raise InvalidRequest("tool_choice needs a name, since its type is 'tool'")
        return NamedTool(choice.name)
    return "required" if choice.type == "any" else choice.type


def _chat_request(body: CountTokensBody, params: SamplingParams, stream: bool = False) -> ChatRequest:
    """Translates a body. It takes as long as the conversation is, so it runs in a thread."""
    messages = _chat_messages(body)
    if not messages:
        raise InvalidRequest("messages is empty")
    is_prefill = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
    variables: JsonObject = {"continue_final_message": is_prefill}
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    if body.output_config.effort:
        variables["reasoning_effort"] = body.output_config.effort
    return ChatRequest(
        messages=messages,
        params=params,
        request_id=f"msg_{secrets.token_hex(16)}",
        stream=stream,
        tools=[_chat_tool(tool) for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        template_variables=variables | body.chat_template_kwargs,
    )


def _content_block(block: Event, is_empty: bool = False) -> JsonObject:
    """Words a block. A stream begins each with an empty one."""
    if isinstance(block, Reasoning):
        return {"type": "thinking", "thinking": "" if is_empty else block.text, "signature": ""}
    if isinstance(block, Text):
        return {"type": "text", "text": "" if is_empty else block.text}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": {} if is_empty else block.arguments}


def _block_event(step: BlockStep) -> JsonObject:
    event = {"type": f"content_block_{step.kind}", "index": step.block_index}
    part = step.part
    if step.kind == "start":
        return event | {"content_block": _content_block(part, is_empty=True)}
    if step.kind == "stop":
        return event
    if isinstance(part, Reasoning):
        return event | {"delta": {"type": "thinking_delta", "thinking": part.text}}
    if isinstance(part, Text):
        return event | {"delta": {"type": "text_delta", "text": part.text}}
    return event | {"delta": {"type": "input_json_delta", "partial_json": part.arguments_json}}


class _MessageBuilder:
    """Words the reply of one chat, whole or as events. The call's handler drives it."""

    def __init__(self, chat: Chat, message_id: str, model: str) -> None:
        self._chat = chat
        (self._reply,) = chat.replies
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}

    async def whole(self) -> JsonObject:
        content = [_content_block(block) for block in await whole_blocks(self._chat)]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    async def events(self) -> AsyncIterator[Iterable[JsonObject]]:
        empty: JsonObject = self._head | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        yield [{"type": "message_start", "message": empty}]
        async for steps in block_steps(self._chat):
            yield map(_block_event, steps)
        yield [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def _usage(self) -> JsonObject:
        return {"input_tokens": len(self._chat.prompt_ids), "output_tokens": len(self._reply.sample.token_ids)}

    def _ending(self) -> JsonObject:
        stop = self._reply.sample.stop_reason
        if self._reply.finish_reason == "stop" and isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        return {"stop_reason": reasons[str(self._reply.finish_reason)], "stop_sequence": None}


async def create_message(request: web.Request, recorder: Recorder | None = None) -> web.StreamResponse:
    body = await read_body(request, MessagesBody)
    state = await state_of(request)
    policy = None if recorder else await policy_named(state, body.model)
    can_reason = tokenizer_of(state).response_format().reasoning is not None  # any other model is within its budget
    output_format = body.output_config.format
    params = SamplingParams(
        policy=policy,
        max_tokens=body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        stop=tuple(body.stop_sequences),
        thinking_budget=body.thinking.budget_tokens if body.thinking and can_reason else None,
        json_schema=output_format.schema if output_format else None,
    )
    chat_request = await asyncio.to_thread(_chat_request, body, params, body.stream)
    async with start_chat(state, chat_request, recorder) as chat:
        builder = _MessageBuilder(chat, chat_request.request_id, chat.generation.policy or state.model_name)
        if body.stream:
            return await send_named_events(request, builder.events(), _error_event)
        return json_reply(await builder.whole())


async def count_tokens(request: web.Request) -> web.Response:
    body = await read_body(request, CountTokensBody)
    state = await state_of(request)
    prompt_ids = await asyncio.to_thread(lambda: encode_chat(state, _chat_request(body, SamplingParams())))
    return json_reply({"input_tokens": len(prompt_ids)})


ROUTES = [
    Route("POST", "/v1/messages", create_message, "api", MessagesBody, generates=True),
    Route("POST", "/v1/messages/count_tokens", count_tokens, "api", CountTokensBody),
]
