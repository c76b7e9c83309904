"""Reads the bodies of OpenAI's and SGLang's routes, whose clients send many fields that this engine lacks."""

import contextlib
import difflib
import functools
from typing import Any, ClassVar, TypeVar

import msgspec
from aiohttp import web

from rollout.protocol.codec import JSON
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sampling_params import SamplingParams

_LONGEST_NAME = 64


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A request's body, in which a field is honoured, dropped because it changes nothing, or refused by name."""

    neutral_values: ClassVar[dict[str, Any]] = {}  # fields that we cannot honour, and the value that does nothing
    ignored_fields: ClassVar[set[str]] = set()  # fields that cannot change the result

    @classmethod
    def fields_to_convert(cls, fields: Any) -> Any:
        """Drops the fields that change nothing. An unknown one that may matter stays, so the conversion refuses it."""
        if not isinstance(fields, dict):
            return fields
        declared = _declared_fields(cls)
        kept = {}
        for name, value in fields.items():
            if name in declared:
                # A null is a field left out, but for the limit on tokens, where it is no limit.
                if value is not None or name.startswith("max_"):
                    is_flag_for_number = isinstance(value, bool) and _is_number(declared[name].type)
                    kept[name] = int(value) if is_flag_for_number else value
            elif value is None or name in cls.ignored_fields:
                continue
            elif name in cls.neutral_values:
                _require_neutral(name, value, cls.neutral_values[name])
            elif not cls._asks_for_nothing(name, value):
                kept[name] = value
        return kept

    @classmethod
    def _asks_for_nothing(cls, name: str, value: Any) -> bool:
        """Tells whether an unknown field is empty or switched off. Zero is neither: think of `temprature: 0`."""
        if value is not False:
            return value in ("", [], {})
        not_off = [field.name for field in _declared_fields(cls).values() if field.default is not False]
        is_misspelt = bool(difflib.get_close_matches(name[:_LONGEST_NAME], not_off, cutoff=0.8))
        return not is_misspelt


@functools.cache
def _declared_fields(kind: type[Body]) -> dict[str, msgspec.inspect.Field]:
    info = msgspec.inspect.type_info(kind)
    assert isinstance(info, msgspec.inspect.StructType)
    return {field.name: field for field in info.fields}


def _is_number(kind: msgspec.inspect.Type) -> bool:
    if isinstance(kind, msgspec.inspect.UnionType):
        return any(map(_is_number, kind.types))
    return isinstance(kind, msgspec.inspect.IntType | msgspec.inspect.FloatType)


def _require_neutral(name: str, value: Any, neutral: Any) -> None:
    """Refuses a field unless it has the value at which it does nothing."""
    kind = float if type(neutral) is int else type(neutral)
    with contextlib.suppress(msgspec.ValidationError):
        value = msgspec.convert(value, kind, strict=False)
    if value != neutral:
        raise InvalidRequest(f"{name} is not supported, unless it is {JSON.encode(neutral).decode()}")


class SamplingFields(Body):
    """The sampling fields that both dialects spell as `SamplingParams` does."""

    n: int = 1
    temperature: float = 1
    top_p: float = 1
    top_k: int = -1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[str, float] | None = None
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    thinking_budget: int | None = None
    stop: str | list[str] = msgspec.field(default_factory=list)
    stop_token_ids: list[int] = msgspec.field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def sampling_params(self, **more: Any) -> SamplingParams:
        """Returns these fields as `SamplingParams`, together with those that the dialect has translated."""
        given = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        return SamplingParams(**given | more)


BodyT = TypeVar("BodyT", bound=Body)


async def read_body(request: web.Request, body_type: type[BodyT]) -> BodyT:
    """Reads a request's body. Types are coerced, as SGLang and vLLM do: "29500" and 29500.0 are both 29500."""
    fields = JSON.decode(await request.read() or b"{}", Any)
    try:
        return msgspec.convert(body_type.fields_to_convert(fields), body_type, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error)) from None
