"""The items of which the Responses API makes a conversation: as chat messages, and stored for later requests."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from rollout.protocol.errors import InvalidRequest

Item = dict[str, Any]

_ENTRY_OVERHEAD_BYTES = 256


class _Part(msgspec.Struct):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class _Message(msgspec.Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Reasoning(msgspec.Struct, tag="reasoning"):
    content: list[_Part] | None = None  # a summary, or encrypted content, is not what the model wrote


class _FunctionCall(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: str | list[_Part]


_TypedItem = _Message | _Reasoning | _FunctionCall | _FunctionOutput


def _text_of(content: str | list[_Part], separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


def _is_from_model(item: _TypedItem) -> bool:
    return item.role == "assistant" if isinstance(item, _Message) else not isinstance(item, _FunctionOutput)


def _assistant_message(items: list[_TypedItem]) -> dict[str, Any]:
    """Joins the items of one reply."""
    texts = [_text_of(item.content, "") for item in items if isinstance(item, _Message)]
    thoughts = [_text_of(item.content or "", "") for item in items if isinstance(item, _Reasoning)]
    calls = [
        {"id": item.call_id, "type": "function", "function": {"name": item.name, "arguments": item.arguments}}
        for item in items
        if isinstance(item, _FunctionCall)
    ]
    message = {"role": "assistant", "content": "".join(texts)}
    return message | {"reasoning_content": "".join(thoughts) or None, "tool_calls": calls or None}


def _input_message(item: _TypedItem) -> dict[str, Any]:
    if isinstance(item, _FunctionOutput):
        return {"role": "tool", "tool_call_id": item.call_id, "content": _text_of(item.output, "\n")}
    assert isinstance(item, _Message)
    return {"role": item.role, "content": _text_of(item.content, "\n")}


def chat_messages(items: list[Item]) -> list[dict[str, Any]]:
    """Returns items as the messages of chat completions. An item without a `type` is a message."""
    try:
        typed = msgspec.convert([{"type": "message"} | item for item in items], list[_TypedItem])
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error).replace("`$", "`$.input")) from None
    messages = []
    for is_from_model, run in itertools.groupby(typed, _is_from_model):
        if is_from_model:
            messages.append(_assistant_message(list(run)))
        else:
            messages += map(_input_message, run)
    return messages


class ResponseStore:
    """Owns the items of the responses that a request may name as its `previous_response_id`."""

    def __init__(self, count_bytes: Callable[[int], None]) -> None:
        """`count_bytes` is told how much memory each response takes."""
        self._count_bytes = count_bytes
        self._responses: dict[str, tuple[str | None, bytes]] = {}  # the id of the one before, and the new items

    def add(self, response_id: str, previous_id: str | None, items: list[Item]) -> None:
        encoded = msgspec.json.encode(items)
        self._responses[response_id] = (previous_id, encoded)
        self._count_bytes(_ENTRY_OVERHEAD_BYTES + len(encoded))

    def items_through(self, response_id: str) -> list[Item]:
        """Returns the conversation that a response has ended."""
        if response_id not in self._responses:
            raise InvalidRequest("previous_response_id names no stored response of this recording")
        parts = []
        earlier: str | None = response_id
        while earlier is not None:
            earlier, encoded = self._responses[earlier]
            parts.append(encoded)
        return [item for encoded in reversed(parts) for item in msgspec.json.decode(encoded)]
