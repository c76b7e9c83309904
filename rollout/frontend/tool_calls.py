"""Reads one tool call, by transformers' response parsing."""

import functools
import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

from packaging.version import Version

from rollout.frontend.response_formats import ResponseFormat
from rollout.protocol.chats import plain_data
from rollout.protocol.errors import InvalidRequest

OLDEST_TRANSFORMERS = "5.15"  # the first whose response parser types arguments by the tools' schemas
_ARGUMENTS_DEPTH = 6  # how deep in a chat the arguments of a call are


@dataclass(frozen=True)
class ToolCall:
    """A well-formed call. Its function need not be among the tools, nor its arguments fit the function's schema."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

    @classmethod
    def from_dict(cls, call: dict[str, Any]) -> Self:
        return cls(call["function"]["name"], call["function"]["arguments"], call["id"])

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False, allow_nan=False)

    def to_dict(self) -> dict[str, Any]:
        """Returns the call as chat templates take it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@functools.cache
def can_parse() -> bool:
    """Tells whether the installed transformers can parse responses."""
    import transformers

    return Version(transformers.__version__) >= Version(OLDEST_TRANSFORMERS)


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's function, which templates take with or without OpenAI's wrapping."""
    function = tool.get("function", tool)
    return function if isinstance(function, dict) else {}


def parameters_of(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = function_of(tool).get("parameters")
    return parameters if isinstance(parameters, dict) else {}


def properties_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns the schemas of a tool's arguments, with their types where pydantic has only a reference."""
    parameters = parameters_of(tool)
    properties = parameters.get("properties")
    if not isinstance(properties, dict):
        return {}
    return {name: resolved(schema, parameters) for name, schema in properties.items()}


def resolved(schema: Any, root: dict[str, Any]) -> Any:
    """Returns what a schema refers to in `root`, also for each choice of a union."""
    if not isinstance(schema, dict):
        return schema
    for union in ("anyOf", "oneOf"):
        if isinstance(schema.get(union), list):
            return schema | {union: [resolved(choice, root) for choice in schema[union]]}
    if not isinstance(schema.get("$ref"), str):
        return schema
    target: Any = root
    for key in schema["$ref"].split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else schema


@functools.cache
def _call_template(response_format: ResponseFormat) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return load_response_template({"start_anchor": "unused", "fields": {"call": response_format.call}})


class CallReader:
    """Reads the calls of one format. Where that writes 3 and "3" alike, the tools' schemas tell them apart."""

    def __init__(self, response_format: ResponseFormat, tools: list[dict[str, Any]]) -> None:
        self._format = response_format
        self._tools = [
            {"name": function_of(tool).get("name"), "parameters": {"properties": properties_of(tool)}} for tool in tools
        ]

    def read(self, text: str) -> ToolCall | None:
        """Reads a call's region, with its opening but not its closing delimiter. Returns None if it is malformed."""
        from transformers.utils.chat_parsing import parse_response

        template = _call_template(self._format)
        try:
            message = parse_response(self._format.rewrite_call(text), template, prefix="", tools=self._tools)
            function = message["call"]["function"]
            # The call must be fit to go to the caller as JSON, and to come back in its next request.
            call = ToolCall(function["name"], plain_data("arguments", function.get("arguments", {}), _ARGUMENTS_DEPTH))
            (call.name + call.arguments_json).encode()
        except (ValueError, LookupError, TypeError, RecursionError, InvalidRequest):
            return None
        return call if call.name and isinstance(call.arguments, dict) else None
