"""verl's requests as ours, and our samples as verl's."""

from typing import Any

from verl.workers.rollout.replica import TokenOutput

from rollout import InvalidRequest, RolloutError, Sample, SamplingParams
from trainer_bridge.vllm_names import AS_IN_VLLM, fields_of

_ALSO_TAKEN = {"max_new_tokens", "logprobs", "prompt_logprobs", "detokenize"}


def params_of(given: dict[str, Any], config: Any, prompt_length: int) -> SamplingParams:
    """Translates verl's sampling_params, which are spelled as for vLLM."""
    given = {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(given.keys() - AS_IN_VLLM - _ALSO_TAKEN):
        raise InvalidRequest(f"The engine cannot honour these sampling_params: {', '.join(unknown)}")
    budget = min(config.response_length, config.prompt_length + config.response_length - prompt_length)
    fields = {
        "repetition_penalty": config.repetition_penalty,
        "ignore_eos": config.ignore_eos,
        "prompt_logprobs": "prompt_logprobs" in given,
        "prompt_top_logprobs": given.get("prompt_logprobs", 0),
        "return_routed_experts": config.enable_rollout_routing_replay,
    } | fields_of(given)
    fields["max_tokens"] = max(1, given.get("max_tokens", given.get("max_new_tokens", budget)))
    fields["min_tokens"] = min(fields.get("min_tokens", 0), fields["max_tokens"])  # a late turn may have little room
    return SamplingParams(**fields)


def nothing_yet(version: int) -> TokenOutput:
    """Returns the answer to a request that was aborted before its first token."""
    return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": version})


def _teacher_fields(sample: Sample) -> dict[str, list[list[Any]]]:
    """Returns the top-k of each prompt position, or else its own token, as verl has them: one position earlier."""
    own_tokens = [{id: logprob} for id, logprob in zip(sample.prompt_ids, sample.prompt_logprobs or (), strict=True)]
    positions: list[Any] = sample.prompt_top_logprobs or own_tokens
    rows = positions[1:]
    width = len(rows[0]) if rows else 1
    return {
        "prompt_ids": [*map(list, rows), [0] * width],
        "prompt_logprobs": [*(list(row.values()) for row in rows), [0.0] * width],
    }


def output_of(sample: Sample, with_logprobs: bool, version: int) -> TokenOutput:
    if sample.error:
        raise RolloutError(sample.error)
    if not sample.token_ids:
        return nothing_yet(version)
    first = sample.weight_versions[0]
    last = sample.weight_versions[-1]
    extra: dict[str, Any] = {"global_steps": last, "min_global_steps": first, "max_global_steps": last}
    if sample.prompt_logprobs:
        extra |= _teacher_fields(sample)
    return TokenOutput(
        token_ids=sample.token_ids,
        log_probs=sample.logprobs if with_logprobs else None,
        routed_experts=sample.routed_experts and sample.routed_experts.numpy(),
        stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
        extra_fields=extra,
    )
