"""A chat as every dialect has it: messages and tools go in, and reasoning, text and tool calls come out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rollout.frontend.response_parser import Event, ParsedMessage, ResponseParser
from rollout.frontend.tool_calls import ToolCall
from rollout.protocol.outputs import Sample, SampleDelta
from rollout.server.compat.chat_plan import plan_chat
from rollout.server.compat.chat_request import ChatRequest, encode_chat, tokenizer_of
from rollout.server.compat.generation import Generation, generate_command, start_generation
from rollout.server.state import ServerState

_CHARACTERS_ON_LOOP = 4096  # parsing more at once would hold up the event loop, and so goes to a thread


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


@contextlib.asynccontextmanager
async def start_chat(state: ServerState, request: ChatRequest, recorder: Recorder | None = None) -> AsyncIterator[Chat]:
    """Runs a chat for as long as the block lasts."""
    tokenizer = tokenizer_of(state)
    if recorder:
        request = recorder.adjust(request)
        prompt_ids = await recorder.prompt_ids(request)
    else:
        prompt_ids = await asyncio.to_thread(encode_chat, state, request)
    params, parsers = await asyncio.to_thread(plan_chat, tokenizer, request, prompt_ids)
    prompt: Any = prompt_ids
    command = generate_command([prompt], params, request.request_id, request.stream)
    async with start_generation(state, command, "messages") as generation:
        generation.refuse_long_prompts(state.info)
        replies = [
            Reply(output.sample, parser, request.parallel_tool_calls)
            for output, parser in zip(generation.outputs, parsers, strict=True)
        ]
        yield Chat(request, prompt_ids, generation, replies, recorder)
