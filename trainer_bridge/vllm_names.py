"""TRL and verl both spell sampling settings as vLLM does."""

from typing import Any

import msgspec

from rollout import InvalidRequest
from rollout.protocol.structured_outputs import StructuredOutputs

# The fields of `SamplingParams` that have the same name and meaning there.
_SAME_NAMES = {
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "seed"),
}
AS_IN_VLLM = _SAME_NAMES | {"structured_outputs"}


def fields_of(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that are in `AS_IN_VLLM` as fields of `SamplingParams`."""
    fields = {name: given[name] for name in _SAME_NAMES & given.keys()}
    if (structured := given.get("structured_outputs")) is not None:
        try:
            fields |= msgspec.convert(structured, StructuredOutputs, from_attributes=True).to_fields()
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"structured_outputs cannot be honoured: {error}") from None
    return fields
