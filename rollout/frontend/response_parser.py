"""Splits a model's reply into reasoning, text and tool calls, with the same result however it is streamed."""

import functools
import logging
import re
from dataclasses import dataclass
from typing import Any, Self

from rollout.frontend.response_formats import Region, ResponseFormat
from rollout.frontend.tool_calls import OLDEST_TRANSFORMERS, CallReader, ToolCall, can_parse
from rollout.protocol.errors import InvalidRequest

log = logging.getLogger("rollout")

_CHARACTERS_AT_ONCE = 512
_OUTSIDE = "outside"  # the response template's field for what is in no region


@dataclass(frozen=True)
class Reasoning:
    """The next part of the reasoning."""

    text: str


@dataclass(frozen=True)
class Text:
    """The next part of the content."""

    text: str


Event = Reasoning | Text | ToolCall


@dataclass
class ParsedMessage:
    """What the events of a reply add up to."""

    reasoning: str
    content: str
    tool_calls: list[ToolCall]

    @classmethod
    def of(cls, events: list[Event]) -> Self:
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        content = "".join(event.text for event in events if isinstance(event, Text))
        return cls(reasoning, content, [event for event in events if isinstance(event, ToolCall)])

    def to_dict(self) -> dict[str, Any]:
        """Returns the assistant's message as chat templates take it."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message


def open_region(response_format: ResponseFormat, prompt: str) -> Region | None:
    """Returns the reasoning or text that a prompt has opened and not closed, as a template does with `<think>`."""
    turn_start = max(map(prompt.rfind, response_format.turn_starts), default=-1)
    turn = prompt[turn_start:] if turn_start >= 0 else ""
    for region in response_format.regions:
        if region.kind == "call" or not region.close:
            continue
        if prompt.rstrip().endswith(region.open) or turn.rfind(region.open) > turn.rfind(region.close):
            return region
    return None


def supported(response_format: ResponseFormat, remedy: str) -> ResponseFormat:
    """Returns as much of a format as the installed transformers can parse. Calls are never silently left as text."""
    if can_parse() or not response_format.regions:
        return response_format
    if response_format.call:
        raise InvalidRequest(f"tools need transformers {OLDEST_TRANSFORMERS} or later to have calls parsed. {remedy}")
    _warn_of_unparsed_reasoning()
    return ResponseFormat(response_format.name)


@functools.cache
def _warn_of_unparsed_reasoning() -> None:
    log.warning("Reasoning stays in a reply's content: parsing it needs transformers %s or later", OLDEST_TRANSFORMERS)


@functools.cache
def _region_template(response_format: ResponseFormat) -> Any:
    """Returns the response template that finds a format's regions, in fields that are named by their index."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields: dict[str, Any] = {_OUTSIDE: {"close": list(response_format.dropped)} if response_format.dropped else {}}
    for index, region in enumerate(response_format.regions):
        fields[str(index)] = {"open": region.open} | ({"close": region.close} if region.close else {})
    return load_response_template({"start_anchor": "unused", "fields": fields})


@functools.cache
def _first_characters(response_format: ResponseFormat) -> re.Pattern[str]:
    """Returns a pattern that is found in any text in which a delimiter begins."""
    delimiters = [*response_format.dropped]
    for region in response_format.regions:
        delimiters += filter(None, (region.open, region.close))
    return re.compile("|".join({re.escape(delimiter[0]) for delimiter in delimiters}))


class _Trimmer:
    """Passes a text on, but for the white space that only sets it off from markup."""

    def __init__(self) -> None:
        self._spaces: list[str] = []
        self._has_begun = False
        self._is_after_markup = False

    def add(self, text: str) -> str:
        if self._is_after_markup:
            text = text.lstrip("\n")
        words = text.rstrip()
        if text:
            self._is_after_markup = False
        if not words:
            self._spaces.append(text)
            return ""
        passed = "".join(self._spaces) + words
        self._spaces = [text[len(words) :]]
        self._has_begun = True
        return passed

    def meet_markup(self) -> None:
        self._is_after_markup = True
        if not self._has_begun:
            self._spaces = []

    def finish(self) -> str:
        return "" if self._is_after_markup else "".join(self._spaces)


class ResponseParser:
    """Owns the parsing of one reply. A call is given out once it has closed, and as text if it is malformed.

    transformers finds the regions, and then reads each call apart from the rest, so that a failure loses no text.
    """

    def __init__(self, response_format: ResponseFormat, calls: CallReader, region: Region | None = None) -> None:
        """`region` is the one that the prompt has opened."""
        self._format = response_format
        self._calls = calls
        self._region = region
        self._undecided = ""  # may be the start of a delimiter
        self._call_parts: list[str] = []
        self._reasoning = _Trimmer()
        self._content = _Trimmer()
        self._events: list[Event] = []
        if region and region.kind == "reasoning":
            self._reasoning.meet_markup()

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        """Takes the next text, and with a `finish_reason` the last. Returns the events that it has decided."""
        if not self._format.regions:
            return [Text(text)] if text else []
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            part = self._undecided + text[start : start + _CHARACTERS_AT_ONCE]
            if _first_characters(self._format).search(part):
                self._find_regions(part)
            else:
                self._add(part)
        if finish_reason:
            self._finish(finish_reason)
        events = self._events
        self._events = []
        return events

    def _find_regions(self, text: str) -> None:
        """Handles the regions in a text, and keeps its end if that is undecided.

        transformers' parser takes time quadratic in all that it has been fed. So each short text gets a new one.
        """
        from transformers.utils import chat_parsing

        parser = chat_parsing.ResponseParser(_region_template(self._format), prefix="")
        if self._region:
            parser.feed(self._region.open)
        for event in parser.feed(text):
            if event["type"] == "region_chunk":
                self._add(event["text"])
            elif event["field"] == _OUTSIDE:
                continue
            elif event["type"] == "region_open":
                self._open(self._format.regions[int(event["field"])])
            else:
                self._close()
        _, last_events = parser.finalize()
        self._undecided = "".join(event.get("text", "") for event in last_events)

    def _open(self, region: Region) -> None:
        self._region = region
        if region.kind == "reasoning":
            self._reasoning.meet_markup()
            self._content.meet_markup()

    def _add(self, text: str) -> None:
        kind = self._region.kind if self._region else "text"
        if kind == "call":
            self._call_parts.append(text)
        elif kind == "reasoning":
            self._emit(Reasoning, self._reasoning.add(text))
        else:
            self._emit(Text, self._content.add(text))

    def _close(self) -> None:
        assert self._region
        if self._region.kind == "call":
            self._end_call(self._region.close or "", may_be_whole=True)
        elif self._region.kind == "reasoning":
            self._reasoning.meet_markup()
            self._content.meet_markup()
        self._region = None

    def _end_call(self, closing: str, may_be_whole: bool) -> None:
        assert self._region
        text = self._region.open + "".join(self._call_parts)
        self._call_parts = []
        if may_be_whole and (call := self._calls.read(text)):
            self._events.append(call)
            self._content.meet_markup()
        else:
            self._emit(Text, self._content.add(text + closing))

    def _finish(self, finish_reason: str) -> None:
        self._add(self._undecided)
        if self._region and self._region.kind == "call":
            # An EOS or a stop string may have taken the place of the closing delimiter.
            self._end_call("", may_be_whole=finish_reason == "stop")
        self._emit(Reasoning, self._reasoning.finish())
        self._emit(Text, self._content.finish())

    def _emit(self, kind: type[Reasoning | Text], text: str) -> None:
        if text:
            self._events.append(kind(text))
