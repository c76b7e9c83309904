"""Qwen2 and Qwen3, dense and MoE, and the language models of their vision models."""

from dataclasses import replace
from typing import Any

from rollout.kernels.specs import RouterSpec
from rollout.models.config import MoEConfig
from rollout.models.families.common import (
    Family,
    Fields,
    attention_bias,
    gqa_layers,
    no_windows,
    one_window,
    window_by_layer,
)


def _qwen2(config: Any) -> Fields:
    return gqa_layers(config, window_by_layer(config)) | {"qkv_bias": True}


def _qwen3(config: Any) -> Fields:
    return gqa_layers(config, window_by_layer(config)) | attention_bias(config) | {"qk_norm": True}


def qwen_routed_experts(config: Any, renormalize: bool) -> MoEConfig | None:
    if not config.num_experts:
        return None
    step = config.decoder_sparse_step
    dense_layers = config.mlp_only_layers or ()
    return MoEConfig(
        routing=RouterSpec(config.num_experts, config.num_experts_per_tok, renormalize),
        layers=tuple(index for index in range(step - 1, config.num_hidden_layers, step) if index not in dense_layers),
        intermediate_size=config.moe_intermediate_size,
    )


def with_shared_expert(config: Any, moe: MoEConfig | None) -> MoEConfig | None:
    if moe is None:
        return None
    shared_size = config.shared_expert_intermediate_size
    return replace(moe, shared_intermediate_size=shared_size, shared_name="shared_expert", has_shared_gate=True)


def _qwen2_moe(config: Any) -> Fields:
    moe = with_shared_expert(config, qwen_routed_experts(config, config.norm_topk_prob))
    return gqa_layers(config, window_by_layer(config), moe) | {"qkv_bias": config.qkv_bias}


def _qwen3_moe(config: Any) -> Fields:
    layers = gqa_layers(config, one_window(config), qwen_routed_experts(config, config.norm_topk_prob))
    return layers | attention_bias(config) | {"qk_norm": True}


def _qwen3_vl(config: Any, moe: MoEConfig | None = None) -> Fields:
    return gqa_layers(config, no_windows(config), moe) | attention_bias(config) | {"qk_norm": True}


def _qwen3_vl_moe(config: Any) -> Fields:
    return _qwen3_vl(config, qwen_routed_experts(config, renormalize=True))


FAMILIES = {
    "qwen2": Family(_qwen2),
    "qwen3": Family(_qwen3),
    "qwen2_moe": Family(_qwen2_moe),
    "qwen3_moe": Family(_qwen3_moe),
    # On text, the three positions that their multimodal RoPE gives a token are equal, which makes it plain RoPE.
    "qwen2_vl_text": Family(_qwen2),
    "qwen2_5_vl_text": Family(_qwen2),
    "qwen3_vl_text": Family(_qwen3_vl),
    "qwen3_vl_moe_text": Family(_qwen3_vl_moe),
}
