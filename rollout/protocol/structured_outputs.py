"""OpenAI's and vLLM's ways of asking for a grammar, as fields of `SamplingParams`."""

import re
from typing import Any, Literal

import msgspec

from rollout.protocol.errors import InvalidRequest

_ANY_OBJECT = {"type": "object"}


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's `structured_outputs`."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def to_fields(self) -> dict[str, Any]:
        given: list[dict[str, Any]] = [{"json_schema": self.json}, {"regex": self.regex}, {"grammar": self.grammar}]
        if self.json_object:
            given.append({"json_schema": _ANY_OBJECT})
        if self.choice:
            given.append({"regex": "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", each) for each in self.choice)})
        if fields := only_grammar(*given):
            return fields
        raise InvalidRequest("structured_outputs needs one of json, json_object, regex, choice and grammar")


class NamedSchema(msgspec.Struct):
    """The `json_schema` of a `response_format`. It is always enforced, whatever its `strict` says."""

    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def to_fields(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"json_schema": _ANY_OBJECT} if self.type == "json_object" else {}
        if self.json_schema is None or self.json_schema.schema is None:
            raise InvalidRequest("response_format needs json_schema.schema")
        return {"json_schema": self.json_schema.schema}


def only_grammar(*given: dict[str, Any]) -> dict[str, Any]:
    """Returns the one field among these that has a value, or none if none has."""
    fields = [(name, value) for each in given for name, value in each.items() if value is not None]
    if len(fields) > 1:
        raise InvalidRequest(f"Give only one of {' and '.join(name for name, _ in fields)}")
    return dict(fields)
