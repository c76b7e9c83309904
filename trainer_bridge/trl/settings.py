"""A TRL trainer's settings as ours. One that would change the samples is honoured or refused."""

import os
from typing import Any

from rollout import InvalidRequest, SamplingParams
from trainer_bridge.vllm_names import AS_IN_VLLM, fields_of

_SHARED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_AS_IN_TRANSFORMERS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_NOT_IN_TRL_LOGPROBS = ("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")
_WITHOUT_EFFECT = {"pad_token_id", "bos_token_id", "cache_implementation", "use_cache", "disable_compile"}


def sampling_params(trainer: Any, with_masks: bool) -> SamplingParams:
    """Returns the trainer's sampling settings, with its `generation_kwargs` over them."""
    args = trainer.args
    extra = {_AS_IN_TRANSFORMERS.get(name, name): value for name, value in (args.generation_kwargs or {}).items()}
    if args.vllm_structured_outputs_regex is not None:  # as in TRL, it overrides the one in generation_kwargs
        extra["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
    is_greedy = not extra.pop("do_sample", True)
    eos_ids = extra.pop("eos_token_id", None)
    if unknown := extra.keys() - AS_IN_VLLM - _WITHOUT_EFFECT:
        raise InvalidRequest(f"These generation_kwargs cannot be honoured: {', '.join(sorted(unknown))}")
    fields = {name: getattr(trainer, name) for name in _SHARED}
    fields |= {"max_tokens": trainer.max_completion_length, "seed": args.seed, "return_sampling_mask": with_masks}
    fields |= fields_of(extra)
    if is_greedy:
        fields["temperature"] = 0
    if eos_ids is not None:  # transformers takes these in place of the model's own
        fields["ignore_eos"] = True
        eos_ids = [eos_ids] if isinstance(eos_ids, int) else eos_ids
    elif not fields.get("ignore_eos"):
        eos_ids = trainer.eos_token_ids
    fields["stop_token_ids"] = [*(eos_ids or ()), *(fields.get("stop_token_ids") or ())]
    params = SamplingParams(**{name: value for name, value in fields.items() if value is not None})
    is_cut = params.filters or params.grammar_field is not None
    if is_cut and not with_masks and getattr(args, "off_policy_mask_threshold", None) is not None:
        raise InvalidRequest(
            "off_policy_mask_threshold with top_k, top_p, min_p or a grammar needs sampling masks: "
            "use attach, with vllm_importance_sampling_correction=True"
        )
    return params


def check_importance_sampling(trainer: Any) -> None:
    """Refuses settings that would spoil the importance weights. TRL checks this only if built with use_vllm=True."""
    params = sampling_params(trainer, True)
    is_left_out = {name: getattr(params, name) != getattr(SamplingParams(), name) for name in _NOT_IN_TRL_LOGPROBS}
    is_left_out["a temperature in generation_kwargs"] = params.temperature != trainer.temperature
    if setting := next(filter(is_left_out.get, is_left_out), None):
        raise InvalidRequest(
            f"TRL's logprobs leave out {setting}, so its importance sampling would mask or shrink most samples. "
            "Drop that setting, or set vllm_importance_sampling_correction=False"
        )
    if trainer.loss_type == "vespo" and not trainer.vllm_importance_sampling_mode.startswith("token"):
        raise InvalidRequest("loss_type='vespo' needs vllm_importance_sampling_mode 'token_truncate' or 'token_mask'")


def engine_options(trainer: Any) -> dict[str, Any]:
    """Returns the options of a co-located engine, whose replicas together use the GPUs that this host trains on."""
    args = trainer.args
    device = trainer.accelerator.device
    on_gpu = device.type == "cuda"
    num_gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if on_gpu else 1
    # TRL's default cannot be told from a choice. It is too little for the weights of many a model that fits the GPU.
    is_share_chosen = args.vllm_gpu_memory_utilization != type(args).vllm_gpu_memory_utilization
    return {
        "device": device if on_gpu else "cpu",
        "tp_size": args.vllm_tensor_parallel_size,
        "dp_size": max(1, num_gpus // args.vllm_tensor_parallel_size),
        "colocated": True,
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization if is_share_chosen else None,
        "max_model_len": args.vllm_max_model_length,
        "tokenizer": getattr(trainer.processing_class, "tokenizer", trainer.processing_class),
        "trust_remote_code": args.trust_remote_code,
    }
