"""A request's sampling settings, their checks, and each sample's seed."""

import hashlib
import json
import math
import numbers
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from rollout.protocol.chats import clean_template_kwargs, clean_tools, plain_data
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.policies import MAX_NAME_LENGTH

MAX_SAMPLES = 1_000_000  # in one call
MAX_SIBLINGS = 4096
MAX_TOP_LOGPROBS = 256
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 2**18
MAX_LOGIT_BIASES = 1024
MAX_GRAMMAR_LENGTH = 2**18  # in characters
GRAMMAR_FIELDS = ("json_schema", "regex", "grammar")
_INT32_MAX = 2**31 - 1

# The type, the least and the greatest value of each numeric field.
RANGES: dict[str, tuple[type, float, float]] = {
    "n": (int, 1, MAX_SIBLINGS),
    "temperature": (float, 0, 1e6),
    "top_p": (float, math.ulp(0), 1),
    "top_k": (int, -1, _INT32_MAX),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-6, 1e6),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "max_tokens": (int, 1, _INT32_MAX),
    "min_tokens": (int, 0, _INT32_MAX),
    "thinking_budget": (int, 0, _INT32_MAX),
    "seed": (int, -(2**63), 2**64 - 1),
    "top_logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "prompt_top_logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs_start": (int, 0, _INT32_MAX),
}
_OPTIONAL_NUMBERS = ("max_tokens", "thinking_budget", "seed")
_FLAGS = (
    *("ignore_eos", "prompt_logprobs", "unfiltered_logprobs"),
    *("return_entropy", "return_sampling_mask", "return_routed_experts"),
)
_OPTIONAL_FLAGS = ("add_special_tokens", "skip_special_tokens", "include_stop_str_in_output")


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)


def checked_number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    """Returns `value` as a plain int or float. Raises InvalidRequest unless it is one from `low` to `high`."""
    if type(value) not in (int, kind) and not _is_number(value, kind):  # the first test is much the faster
        raise InvalidRequest(f"{name} must be {'an integer' if kind is int else 'a number'}, not {value!r}")
    if not low <= value <= high:
        lowest = "above 0" if low == math.ulp(0) else f"at least {low}"
        raise InvalidRequest(f"{name} must be {lowest} and at most {high}, not {value}")
    return kind(value)


def checked_text(name: str, text: str) -> str:
    """Returns `text`. Raises InvalidRequest if it has a lone surrogate, which no message could carry."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} is not valid Unicode: {error}") from None
    return text


def _as_tuple(name: str, value: Any) -> tuple[Any, ...]:
    """Returns a list, an array, a single string or None as a tuple."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    if not isinstance(value, Iterable):
        raise InvalidRequest(f"{name} must be a list, not {value!r}")
    return tuple(value)


def _checked_biases(biases: Any) -> dict[int, float] | None:
    """Returns `logit_bias` with ints for keys, which JSON has as strings."""
    if biases is None:
        return None
    if not isinstance(biases, Mapping) or len(biases) > MAX_LOGIT_BIASES:
        raise InvalidRequest(f"logit_bias must map at most {MAX_LOGIT_BIASES} token ids to numbers")
    checked = {}
    for key, bias in biases.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        token = checked_number("logit_bias's ids", token, int, 0, _INT32_MAX)
        checked[token] = checked_number("logit_bias's values", bias, float, -100, 100)
    return checked or None


def _schema_text(schema: Any) -> str:
    """Returns a JSON Schema as text. It may be given as text, as a dict or as a pydantic model."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        if isinstance(schema, str):
            schema = json.loads(_checked_grammar("json_schema", schema))
        if isinstance(schema, Mapping):
            plain = plain_data("json_schema", schema)
            return json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except InvalidRequest:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"json_schema is not JSON: {error}") from None
    raise InvalidRequest(f"json_schema must be a JSON object, not {schema!r:.100}")


def _checked_grammar(name: str, text: Any) -> str:
    if not isinstance(text, str) or len(text) > MAX_GRAMMAR_LENGTH:
        raise InvalidRequest(f"{name} must be a text of at most {MAX_GRAMMAR_LENGTH} characters")
    return checked_text(name, text)


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """How a request's samples are drawn, when they end, and what is returned with them.

    Logits go through the biases, the penalties, the temperature, the constraints, top-k, top-p and min-p, in that
    order. A checkpoint's own sampling settings never apply.
    """

    n: int = 1
    policy: str | None = None  # a snapshot's or an adapter's name; by default the live policy
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    json_schema: dict[str, Any] | str | None = None  # is kept as text
    regex: str | None = None
    grammar: str | None = None  # in llguidance's dialect of Lark
    thinking_budget: int | None = None
    stop: tuple[str, ...] | str | None = ()
    stop_token_ids: tuple[int, ...] | None = ()
    ignore_eos: bool = False
    seed: int | None = None
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    prompt_top_logprobs: int = 0
    prompt_logprobs_start: int = 0  # the prompt's tokens before this position are not scored, and so may be cached
    unfiltered_logprobs: bool = False
    return_entropy: bool = False
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None  # by default, to a text prompt that does not start with BOS
    skip_special_tokens: bool | None = None  # by default, only EOS and padding
    include_stop_str_in_output: bool | None = None  # by default, the text has a stop token but not a stop string

    def __post_init__(self) -> None:
        """Checks every field, and replaces its value by one of a plain Python type."""
        self._check_numbers()
        self._check_flags()
        self._check_stops()
        self._check_policy()
        self._check_constraints()
        force_setattr(self, "logit_bias", _checked_biases(self.logit_bias))
        if (self.prompt_top_logprobs or self.prompt_logprobs_start) and not self.prompt_logprobs:
            raise InvalidRequest("prompt_top_logprobs and prompt_logprobs_start need prompt_logprobs")
        force_setattr(self, "chat_template_kwargs", clean_template_kwargs(self.chat_template_kwargs))
        force_setattr(self, "tools", clean_tools(self.tools))

    def _check_numbers(self) -> None:
        for name, (kind, low, high) in RANGES.items():
            value = getattr(self, name)
            if type(value) is kind and low <= value <= high:  # type: ignore[operator]
                continue
            if value is not None or name not in _OPTIONAL_NUMBERS:
                force_setattr(self, name, checked_number(name, value, kind, low, high))

    def _check_flags(self) -> None:
        for name in _FLAGS + _OPTIONAL_FLAGS:
            value = getattr(self, name)
            if type(value) is bool or (value is None and name in _OPTIONAL_FLAGS):
                continue
            if value not in (True, False):
                raise InvalidRequest(f"{name} must be true or false, not {value!r}")
            force_setattr(self, name, bool(value))

    def _check_policy(self) -> None:
        if self.policy is None:
            return
        if not isinstance(self.policy, str) or not 0 < len(self.policy) <= MAX_NAME_LENGTH:
            raise InvalidRequest(f"policy must be a name of 1 to {MAX_NAME_LENGTH} characters, not {self.policy!r:.80}")
        force_setattr(self, "policy", checked_text("policy", str(self.policy)))

    def _check_stops(self) -> None:
        stop = _as_tuple("stop", self.stop)
        ids = _as_tuple("stop_token_ids", self.stop_token_ids)
        if len(stop) > MAX_STOP_STRINGS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stop):
            raise InvalidRequest(
                f"stop must be at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters"
            )
        if len(ids) > MAX_STOP_IDS:
            raise InvalidRequest(f"stop_token_ids must be at most {MAX_STOP_IDS} ids")
        force_setattr(self, "stop", tuple(checked_text("stop", each) for each in stop))
        checked_ids = tuple(checked_number("stop_token_ids", each, int, 0, _INT32_MAX) for each in ids)
        force_setattr(self, "stop_token_ids", checked_ids)

    def _check_constraints(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest(f"min_tokens ({self.min_tokens}) must not be above max_tokens ({self.max_tokens})")
        given = [name for name in GRAMMAR_FIELDS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InvalidRequest(f"Give only one of {' and '.join(given)}")
        for name in given:
            text = _schema_text(self.json_schema) if name == "json_schema" else getattr(self, name)
            force_setattr(self, name, _checked_grammar(name, text))

    def __hash__(self) -> int:
        """Hashes all fields but the chat template's, which are dicts and lists."""
        scalars = (value for value in msgspec.structs.astuple(self) if not isinstance(value, dict | list))
        return hash((*scalars, frozenset((self.logit_bias or {}).items())))

    @property
    def grammar_field(self) -> str | None:
        """The name of the field that gives the answer a grammar, if one does."""
        if self.json_schema is not None:
            return "json_schema"
        if self.regex is not None:
            return "regex"
        return None if self.grammar is None else "grammar"

    @property
    def may_force_tokens(self) -> bool:
        """Whether there may be places where only one token is allowed. Such samples get a `loss_mask`."""
        return self.thinking_budget is not None or self.grammar_field is not None

    @property
    def has_penalties(self) -> bool:
        """Whether a token's logit depends on its having come before."""
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def filters(self) -> bool:
        """Whether top-k, top-p or min-p may cut tokens from the distribution."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def returns_mask(self) -> bool:
        """Whether samples get a sampling mask. They get none if it would hold next to every token."""
        return self.return_sampling_mask and (self.filters or self.grammar_field is not None)


def sample_seed(seed: int | None, prompt_index: int, sibling: int) -> int:
    """Returns one sample's seed, derived from the given one, or random if there is none.

    A call's first sample keeps the given seed, so `SamplingParams(seed=sample.seed)` repeats any sample by itself.
    """
    if seed is None:
        return secrets.randbits(63)
    if prompt_index == sibling == 0:
        return seed
    digest = hashlib.blake2b(f"{seed} {prompt_index} {sibling}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
