"""OpenAI's Responses API, translated into a chat."""

# ruff: noqa: RUF012 (msgspec copies defaults)
import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, ClassVar, Literal

import msgspec
from aiohttp import web

from rollout.frontend.response_parser import Event, Reasoning, ToolCall
from rollout.protocol.errors import Failure, InvalidRequest
from rollout.protocol.sampling_params import SamplingParams
from rollout.server.compat.blocks import BlockStep, block_steps, whole_blocks
from rollout.server.compat.body import Body, read_body
from rollout.server.compat.chat import Chat, Recorder, start_chat
from rollout.server.compat.chat_request import ChatRequest, NamedTool, effort_variables, with_system_prompt
from rollout.server.compat.openai.models import policy_named
from rollout.server.compat.openai.response_items import Item, ResponseStore, chat_messages
from rollout.server.compat.sse import send_named_events
from rollout.server.route import json_reply
from rollout.server.state import state_of

JsonObject = dict[str, Any]


class FunctionTool(msgspec.Struct, omit_defaults=True):
    """A tool that the client runs. OpenAI's hosted tools have another `type`."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class FunctionChoice(msgspec.Struct):
    type: Literal["function"]
    name: str


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None


class TextFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: JsonObject | None = None

    def json_schema(self) -> JsonObject | None:
        if (self.type == "json_schema") != (self.schema is not None):
            raise InvalidRequest("text.format needs a schema if its type is json_schema, and otherwise takes none")
        return {"type": "object"} if self.type == "json_object" else self.schema


class TextOptions(msgspec.Struct):
    format: TextFormat = msgspec.field(default_factory=TextFormat)


class ResponsesBody(Body, kw_only=True):
    """The body of /v1/responses."""

    neutral_values: ClassVar[dict[str, Any]] = {"background": False, "truncation": "disabled", "top_logprobs": 0}
    ignored_fields: ClassVar[set[str]] = {
        "user",
        "metadata",
        "client_metadata",
        "safety_identifier",
        "service_tier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "stream_options",
    }
    model: str = "default"
    input: str | list[JsonObject]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    include: list[Literal["reasoning.encrypted_content"]] = []  # reasoning comes in plain text instead
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    chat_template_kwargs: JsonObject = {}
    max_output_tokens: int | None = None
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None
    stream: bool = False

    @property
    def items(self) -> list[Item]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input


def _chat_tool(tool: FunctionTool) -> JsonObject:
    function = msgspec.to_builtins(tool)
    return {"type": function.pop("type"), "function": function}


def _chat_request(body: ResponsesBody, store: ResponseStore | None) -> ChatRequest:
    """Translates a body. It takes as long as the conversation is, so it runs in a thread."""
    messages = chat_messages(_earlier_items(body, store) + body.items)
    if not messages:
        raise InvalidRequest("input is empty")
    choice = body.tool_choice
    params = SamplingParams(
        max_tokens=body.max_output_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        seed=body.seed,
        json_schema=body.text.format.json_schema(),
    )
    return ChatRequest(
        messages=with_system_prompt(body.instructions, messages),
        params=params,
        request_id=f"resp_{secrets.token_hex(16)}",
        stream=body.stream,
        tools=[_chat_tool(tool) for tool in body.tools],
        tool_choice=NamedTool(choice.name) if isinstance(choice, FunctionChoice) else choice,
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=effort_variables(body.reasoning.effort) | body.chat_template_kwargs,
    )


def _content_part(block: Event, text: str) -> JsonObject:
    if isinstance(block, Reasoning):
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class _ResponseBuilder:
    """Words the reply of one chat, whole or as events, and stores it. The call's handler drives it."""

    def __init__(
        self, chat: Chat, body: ResponsesBody, response_id: str, model: str, store: ResponseStore | None
    ) -> None:
        self._chat = chat
        self._body = body
        self._id = response_id
        self._store = store
        self._output: list[Item] = []
        self._sequence_numbers = itertools.count()
        echoed = ("instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls")
        self._head = {"id": response_id, "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= {name: getattr(body, name) for name in echoed}

    async def whole(self) -> JsonObject:
        blocks = await whole_blocks(self._chat)
        self._output = [self._item(index, block) for index, block in enumerate(blocks)]
        return self._finish()

    async def events(self) -> AsyncIterator[Iterable[JsonObject]]:
        yield [self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")]
        async for steps in block_steps(self._chat):
            yield [event for step in steps for event in self._step_events(step)]
        response = self._finish()
        yield [self._event(response["status"], response=response)]

    def failure_event(self, failure: Failure, status: int) -> JsonObject:
        error = {"code": "server_error", "message": failure.message}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _response(self, status: str) -> JsonObject:
        return self._head | {"status": status, "output": self._output, "error": None, "incomplete_details": None}

    def _finish(self) -> JsonObject:
        if self._store and self._body.store:
            self._store.add(self._id, self._body.previous_response_id, self._body.items + self._output)
        sample = self._chat.replies[0].sample
        response = self._response("completed")
        if sample.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        response["usage"] = {
            "input_tokens": len(self._chat.prompt_ids),
            "output_tokens": len(sample.token_ids),
            "total_tokens": len(self._chat.prompt_ids) + len(sample.token_ids),
            # The API requires these, but the server does not count them for each request.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return response

    def _item_id(self, index: int) -> str:
        return f"item_{self._id.removeprefix('resp_')}_{index}"

    def _item(self, index: int, block: Event, is_empty: bool = False) -> Item:
        """Words a block. A stream begins each with an empty one."""
        item: Item = {"id": self._item_id(index), "status": "in_progress" if is_empty else "completed"}
        if isinstance(block, ToolCall):
            arguments = "" if is_empty else block.arguments_json
            return item | {"type": "function_call", "call_id": block.id, "name": block.name, "arguments": arguments}
        item["content"] = [] if is_empty else [_content_part(block, block.text)]
        if isinstance(block, Reasoning):
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _event(self, kind: str, **fields: Any) -> JsonObject:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _step_events(self, step: BlockStep) -> list[JsonObject]:
        index = step.block_index
        events = []
        if step.kind == "start":
            item = self._item(index, step.part, is_empty=True)
            events.append(self._event("output_item.added", output_index=index, item=item))
        for kind, fields in _inner_events(step):
            events.append(self._event(kind, item_id=self._item_id(index), output_index=index, **fields))
        if step.kind == "stop":
            self._output.append(self._item(index, step.part))
            events.append(self._event("output_item.done", output_index=index, item=self._output[-1]))
        return events


def _inner_events(step: BlockStep) -> list[tuple[str, JsonObject]]:
    """Returns the kind and the fields of each event that a step makes inside its item."""
    part = step.part
    if isinstance(part, ToolCall):
        if step.kind == "start":
            return []
        if step.kind == "delta":
            return [("function_call_arguments.delta", {"delta": part.arguments_json})]
        return [("function_call_arguments.done", {"name": part.name, "arguments": part.arguments_json})]
    if step.kind == "start":
        return [("content_part.added", {"content_index": 0, "part": _content_part(part, "")})]
    name = "reasoning_text" if isinstance(part, Reasoning) else "output_text"
    if step.kind == "delta":
        return [(f"{name}.delta", {"content_index": 0, "logprobs": [], "delta": part.text})]
    return [
        (f"{name}.done", {"content_index": 0, "logprobs": [], "text": part.text}),
        ("content_part.done", {"content_index": 0, "part": _content_part(part, part.text)}),
    ]


def _earlier_items(body: ResponsesBody, store: ResponseStore | None) -> list[Item]:
    if body.previous_response_id is None:
        return []
    if store is None:
        raise InvalidRequest("previous_response_id works only in a recording. Send the whole conversation as input")
    return store.items_through(body.previous_response_id)


async def create_response(
    request: web.Request, recorder: Recorder | None = None, store: ResponseStore | None = None
) -> web.StreamResponse:
    body = await read_body(request, ResponsesBody)
    state = await state_of(request)
    policy = None if recorder else await policy_named(state, body.model)
    chat_request = await asyncio.to_thread(_chat_request, body, store)
    async with start_chat(state, chat_request.for_policy(policy), recorder) as chat:
        model = chat.generation.policy or state.model_name
        builder = _ResponseBuilder(chat, body, chat_request.request_id, model, store)
        if body.stream:
            return await send_named_events(request, builder.events(), builder.failure_event)
        return json_reply(await builder.whole())
