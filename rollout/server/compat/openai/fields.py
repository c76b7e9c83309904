"""The fields that the bodies of completions and chats both have."""

import secrets
from typing import Annotated, Any, ClassVar

import msgspec

from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from rollout.protocol.structured_outputs import ResponseFormat, StructuredOutputs, only_grammar
from rollout.server.compat.body import SamplingFields

MaxTokens = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)] | None
NumTopLogprobs = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(msgspec.Struct):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = False


class CommonFields(SamplingFields):
    """The fields that completions and chats both have."""

    neutral_values: ClassVar[dict[str, Any]] = {
        "routed_experts_prompt_start": 0,
        "echo": False,
        "use_beam_search": False,
        "best_of": 1,
        "suffix": "",
        "bad_words": [],
        "modalities": ["text"],
        # These are on unless a request says otherwise, so false is not nothing, as it is for an unknown field.
        "parallel_tool_calls": True,
        "include_reasoning": True,
        "do_sample": True,
        # These belong in chat_template_kwargs.
        "enable_thinking": None,
        "thinking": None,
    }
    ignored_fields: ClassVar[set[str]] = {
        "user",
        "metadata",
        "safety_identifier",
        "service_tier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "prediction",
        "store",
        "spaces_between_special_tokens",
        "stream_interval",
        "priority",
        "session_id",
        "cache_salt",
        "extra_key",
        "custom_labels",
        "data_parallel_rank",
        "routed_dp_rank",
        "return_mm_kwargs",
        # These qualify fields that are refused.
        "length_penalty",
        "truncation_side",
        # These are SGLang's. The first does something only in a chat, and the second only changes the size of chunks.
        "separate_reasoning",
        "stream_reasoning",
    }
    model: str = "default"
    seed: int | None = None
    min_tokens: int = 0
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    include_stop_str_in_output: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    request_id: str | None = None
    prompt_logprobs: NumTopLogprobs | None = None
    return_entropy: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False
    # SGLang's names for `seed`, `include_stop_str_in_output` and `request_id`:
    sampling_seed: int | None = None
    no_stop_trim: bool = False
    rid: str | None = None

    def to_params(self, **more: Any) -> SamplingParams:
        """Returns the sampling parameters. `more` are those that the two routes spell differently."""
        seed = self.sampling_seed if self.seed is None else self.seed
        include_stop = self.include_stop_str_in_output or self.no_stop_trim
        if self.prompt_logprobs is not None:
            if self.stream:
                raise InvalidRequest("prompt_logprobs cannot be streamed")
            num_top_logprobs = max(self.prompt_logprobs, more.get("prompt_top_logprobs", 0))
            more |= {"prompt_logprobs": True, "prompt_top_logprobs": num_top_logprobs}
        grammars = [each.to_fields() for each in (self.response_format, self.structured_outputs) if each]
        more |= only_grammar(*grammars, {"json_schema": self.json_schema, "regex": self.regex})
        more |= {"min_tokens": self.min_tokens, "return_entropy": self.return_entropy}
        return self.sampling_params(seed=seed, include_stop_str_in_output=include_stop, **more)

    def response_id(self, prefix: str) -> str:
        """Returns the id that the caller has chosen, or else a new one."""
        return self.request_id or self.rid or f"{prefix}-{secrets.token_hex(16)}"
