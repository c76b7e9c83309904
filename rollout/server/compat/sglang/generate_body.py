"""The body of SGLang's /generate."""

from typing import Annotated, Any, ClassVar

import msgspec

from rollout.protocol.sampling_params import MAX_TOP_LOGPROBS
from rollout.server.compat.body import Body, SamplingFields


class CustomParams(msgspec.Struct, forbid_unknown_fields=True):
    """The `custom_params` that are understood."""

    return_top_p_token_ids: bool = False  # of slime's patched SGLang, whose logprobs are then those after the filters


class Sampling(SamplingFields):
    """SGLang's `sampling_params`."""

    neutral_values: ClassVar[dict[str, Any]] = {
        "do_sample": True,
        "add_special_tokens": True,
    }
    ignored_fields: ClassVar[set[str]] = {"spaces_between_special_tokens", "stream_interval"}
    max_new_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)] | None = 128
    min_new_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)] = 0
    no_stop_trim: bool = False
    sampling_seed: Annotated[int, msgspec.Meta(ge=-(2**63))] | None = None
    custom_params: CustomParams = msgspec.field(default_factory=CustomParams)


class GenerateBody(Body):
    """The body of SGLang's /generate."""

    neutral_values: ClassVar[dict[str, Any]] = {
        "return_hidden_states": False,
        "return_bytes": False,
        "image_data": [],
        "video_data": [],
        "audio_data": [],
        "modalities": [],
        "token_ids_logprob": [],
        "background": False,
        "routed_experts_start_len": 0,
        "require_reasoning": False,
        # These are on unless a request says otherwise, so false would not be nothing.
        "skip_special_tokens": True,
        "do_sample": True,
    }
    ignored_fields: ClassVar[set[str]] = {
        "model",
        "log_metrics",
        "no_logs",
        "custom_labels",
        "conversation_id",
        "routing_key",
        "data_parallel_rank",
        "routed_dp_rank",
        "priority",
        "session_id",
        "extra_key",
        "cache_salt",
        "kv_router_hint",
        "external_trace_header",
        "received_time",
    }
    input_ids: list[int | list[int]] | None = None
    text: str | list[str] | None = None
    sampling_params: Sampling | list[Sampling] = msgspec.field(default_factory=Sampling)
    add_special_tokens: bool | None = None
    rid: str | list[str] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, msgspec.Meta(ge=-1, lt=2**31 - 1)] = -1
    top_logprobs_num: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    return_text_in_logprobs: bool = False
    return_entropy: bool = False
    return_sampling_mask: bool = False
    return_routed_experts: bool = False

    @classmethod
    def fields_to_convert(cls, fields: Any) -> Any:
        fields = super().fields_to_convert(fields)
        given = fields.get("sampling_params", {})
        if isinstance(given, list):
            sampling = [Sampling.fields_to_convert(each) for each in given]
        else:
            sampling = Sampling.fields_to_convert(given)
        return fields | {"sampling_params": sampling}

    def sampling_of(self, prompt_index: int) -> Sampling:
        if isinstance(self.sampling_params, list):
            return self.sampling_params[prompt_index]
        return self.sampling_params
