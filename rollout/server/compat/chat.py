"""A chat as every dialect has it: messages and tools go in, and reasoning, text and tool calls come out."""

import asyncio
import contextlib
import functools
import json
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import msgspec

from rollout.frontend.call_grammars import call_grammar
from rollout.frontend.response_formats import ResponseFormat
from rollout.frontend.response_parser import Event, ParsedMessage, ResponseParser, open_region, supported
from rollout.frontend.tokenizer import Tokenizer
from rollout.frontend.tool_calls import CallReader, ToolCall, function_of
from rollout.protocol.chats import plain_data
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.outputs import Sample, SampleDelta
from rollout.protocol.sampling_params import SamplingParams
from rollout.server.compat.generation import Generation, generate_command, start_generation
from rollout.server.state import ServerState

log = logging.getLogger("rollout")

_GENERATION_PROMPT_TOKENS = 64  # more than any template needs to start the model's turn
_CHARACTERS_ON_LOOP = 4096  # parsing more at once would hold up the event loop, and so goes to a thread


class NamedTool(NamedTuple):
    """The `tool_choice` that forces a call of one function."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """What a dialect has translated its body to. Messages and tools are as in OpenAI's chat completions."""

    messages: list[dict[str, Any]]
    params: SamplingParams
    request_id: str
    stream: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False

    def for_policy(self, policy: str | None) -> Self:
        return replace(self, params=msgspec.structs.replace(self.params, policy=policy))


class Reply:
    """Owns the parsing of one sample, and the events so far."""

    def __init__(self, sample: Sample, parser: ResponseParser, parallel_tool_calls: bool) -> None:
        self.sample = sample
        self.events: list[Event] = []
        self._parser = parser
        self._parallel_tool_calls = parallel_tool_calls
        self._has_call = False

    @property
    def message(self) -> ParsedMessage:
        return ParsedMessage.of(self.events)

    @property
    def finish_reason(self) -> str | None:
        """The sample's, or `tool_calls` if it has stopped after a call."""
        return "tool_calls" if self._has_call and self.sample.finish_reason == "stop" else self.sample.finish_reason

    def parse(self, delta: SampleDelta) -> list[Event]:
        """Returns the events that the sample's next part has decided."""
        start = len(self.events)
        for event in self._parser.feed(delta.text, delta.finish_reason):
            if isinstance(event, ToolCall):
                if self._has_call and not self._parallel_tool_calls:
                    continue
                self._has_call = True
            self.events.append(event)
        return self.events[start:]


class Update(NamedTuple):
    """The next part of the reply with the index `delta.index`."""

    delta: SampleDelta
    events: list[Event]


class Recorder(Protocol):
    """Where a recording supplies a chat's prompt, and sees what is drawn from it."""

    def adjust(self, request: ChatRequest) -> ChatRequest:
        """Returns the request to run, given the caller's."""

    async def prompt_ids(self, request: ChatRequest) -> list[int]:
        """Returns the prompt, in the place of `encode_chat`."""

    def drawn(self, reply: Reply) -> None:
        """Takes a reply that has ended, before the caller gets its last part."""


@dataclass
class Chat:
    """The replies to one request, as they grow. The call's handler drives it."""

    request: ChatRequest
    prompt_ids: list[int]
    generation: Generation
    replies: list[Reply]
    recorder: Recorder | None

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Yields the updates that have come together, at most one a reply."""
        async for deltas in self.generation.deltas():
            if sum(len(delta.text) for delta in deltas) > _CHARACTERS_ON_LOOP:
                updates = await asyncio.to_thread(self._parse, deltas)
            else:
                updates = self._parse(deltas)
            for delta in deltas:
                if self.recorder and delta.finish_reason:
                    self.recorder.drawn(self.replies[delta.index])
            yield updates

    async def finish(self) -> None:
        """Waits until every reply has ended."""
        async for _ in self.updates():
            pass

    def _parse(self, deltas: list[SampleDelta]) -> list[Update]:
        return [Update(delta, self.replies[delta.index].parse(delta)) for delta in deltas]


class _TextPart(msgspec.Struct):
    """A part of a message's content. Only text is served."""

    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    """What is checked of a message. The template gets its other keys too."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


def template_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns messages as chat templates want them: a tool call's arguments parsed, and `developer` as `system`."""
    return [_for_template(message) for message in messages]


def _for_template(given: dict[str, Any]) -> dict[str, Any]:
    message = msgspec.convert(given, _Message)
    reasoning = message.reasoning_content or message.reasoning
    if message.content is None and not message.tool_calls and not reasoning:
        raise ValueError("a message needs content or tool_calls")
    result = {"content": ""} | {name: value for name, value in given.items() if value is not None}
    if message.role == "developer":
        result["role"] = "system"
    if message.tool_calls:
        result["tool_calls"] = [_with_parsed_arguments(call) for call in message.tool_calls]
    if reasoning:
        result["reasoning_content"] = reasoning
    return result


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError):  # a model may have written it
            arguments = msgspec.json.decode(arguments or "{}")
    return call | {"function": call["function"] | {"arguments": arguments}}


def tokenizer_of(state: ServerState) -> Tokenizer:
    if not state.tokenizer:
        raise InvalidRequest("messages needs a tokenizer, and the model has none. Start with --tokenizer")
    return state.tokenizer


class TemplateInputs(NamedTuple):
    """A request as the chat template gets it."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]

    @classmethod
    def of(cls, request: ChatRequest) -> Self:
        # As in vLLM and SGLang, a last assistant message is continued only on request.
        variables = {"continue_final_message": False} | plain_data("chat_template_kwargs", request.template_variables)
        return cls(template_messages(request.messages), plain_data("tools", request.tools) or None, variables)


@contextlib.contextmanager
def refusing_bad_chats() -> Iterator[None]:
    """Turns any error into a refusal of the messages. A template is code, and can raise anything."""
    try:
        yield
    except Exception as error:
        raise InvalidRequest(f"messages cannot be tokenised ({type(error).__name__}: {error})") from error


def encode_chat(state: ServerState, request: ChatRequest) -> list[int]:
    """Returns the token ids of a chat. It blocks, so it runs in a thread."""
    tokenizer = tokenizer_of(state)
    with refusing_bad_chats():
        return tokenizer.encode_chat(*TemplateInputs.of(request), request.add_special_tokens)


def _format_to_parse(tokenizer: Tokenizer, request: ChatRequest) -> ResponseFormat:
    response_format = tokenizer.response_format(request.tools)
    if request.tool_choice == "none":
        response_format = response_format.without("call")
    elif request.tools and not response_format.call:
        _warn_of_unparsed_calls()
    if not request.separate_reasoning:
        response_format = response_format.without("reasoning")
    return supported(response_format, 'Upgrade it, or get the calls as text with tool_choice="none"')


@functools.cache
def _warn_of_unparsed_calls() -> None:
    log.warning("Tool calls stay in a reply's content, since this model's chat template has no known form for them")


def _with_tool_choice(tokenizer: Tokenizer, request: ChatRequest, response_format: ResponseFormat) -> SamplingParams:
    """Returns the request's parameters, with a grammar if a call is forced or must be allowed beside a JSON answer."""
    params = request.params
    choice = request.tool_choice
    is_forced = choice not in ("auto", "none")
    if is_forced and not request.tools:
        raise InvalidRequest("tool_choice needs tools")
    if is_forced and not response_format.call:
        raise InvalidRequest("tool_choice cannot force a call: this model's chat template has no known form for one")
    if response_format.call and (params.regex is not None or params.grammar is not None):
        raise InvalidRequest('tool_choice must be "none" with a regex or a grammar, which leaves no room for a call')
    if not response_format.call:
        return params
    if not is_forced and params.json_schema is None:
        # Unless the engine knows of the tools, a spent thinking budget forces gpt-oss to answer in text.
        return params if params.thinking_budget is None else msgspec.structs.replace(params, tools=request.tools)

    tools = request.tools
    if isinstance(choice, NamedTool):
        tools = [tool for tool in tools if function_of(tool).get("name") == choice.name]
        if not tools:
            raise InvalidRequest(f"tool_choice names {choice.name!r:.80}, which is not among the tools")
    is_parallel = request.parallel_tool_calls and not isinstance(choice, NamedTool)
    answer_schema = None if is_forced else json.loads(str(params.json_schema))
    grammar = call_grammar(response_format, tokenizer.added_tokens, tools, is_parallel, answer_schema)
    return msgspec.structs.replace(params, grammar=grammar, json_schema=None)


def _plan(
    tokenizer: Tokenizer, request: ChatRequest, prompt_ids: list[int]
) -> tuple[SamplingParams, list[ResponseParser]]:
    """Returns the parameters to sample with, and a parser for each sample. It blocks, so it runs in a thread."""
    response_format = _format_to_parse(tokenizer, request)
    params = _with_tool_choice(tokenizer, request, response_format)
    if _has_special_markup(tokenizer, response_format):
        params = msgspec.structs.replace(params, skip_special_tokens=None)
    elif params.skip_special_tokens is None and not request.tools:  # with tools, a call's tags may be special tokens
        params = msgspec.structs.replace(params, skip_special_tokens=True)

    is_prefilled = request.template_variables.get("continue_final_message")
    turn_ids = prompt_ids if is_prefilled else prompt_ids[-_GENERATION_PROMPT_TOKENS:]
    region = open_region(response_format, tokenizer.vocabulary.decode(turn_ids))
    calls = CallReader(response_format, request.tools)
    return params, [ResponseParser(response_format, calls, region) for _ in range(params.n)]


def _has_special_markup(tokenizer: Tokenizer, response_format: ResponseFormat) -> bool:
    """Tells whether the parser must see special tokens."""
    vocabulary = tokenizer.vocabulary
    markup = "".join(region.open + (region.close or "") for region in response_format.regions)
    return any(text in markup and token in vocabulary.special_ids for text, token in tokenizer.added_tokens.items())


@contextlib.asynccontextmanager
async def start_chat(state: ServerState, request: ChatRequest, recorder: Recorder | None = None) -> AsyncIterator[Chat]:
    """Runs a chat for as long as the block lasts."""
    tokenizer = tokenizer_of(state)
    if recorder:
        request = recorder.adjust(request)
        prompt_ids = await recorder.prompt_ids(request)
    else:
        prompt_ids = await asyncio.to_thread(encode_chat, state, request)
    params, parsers = await asyncio.to_thread(_plan, tokenizer, request, prompt_ids)
    prompt: Any = prompt_ids
    command = generate_command([prompt], params, request.request_id, request.stream)
    async with start_generation(state, command, "messages") as generation:
        generation.refuse_long_prompts(state.info)
        replies = [
            Reply(output.sample, parser, request.parallel_tool_calls)
            for output, parser in zip(generation.outputs, parsers, strict=True)
        ]
        yield Chat(request, prompt_ids, generation, replies, recorder)
