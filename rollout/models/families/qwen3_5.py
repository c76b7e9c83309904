"""Qwen3.5, dense and MoE, and Qwen3-Next: hybrids of Gated DeltaNet and gated attention."""

from dataclasses import replace
from typing import Any

from rollout.kernels.delta_net import CHUNK_ROWS, DeltaNetSpec
from rollout.kernels.specs import AttentionSpec, RouterSpec
from rollout.models.config import LayerSpec, MoEConfig
from rollout.models.families.common import Family, Fields, NotNative, attention_bias, head_dim_of
from rollout.models.families.qwen import qwen_routed_experts, with_shared_expert

_LINEAR = "linear_attention"


def _delta_net(config: Any, interleaved: bool) -> DeltaNetSpec:
    if not 1 < config.linear_conv_kernel_dim <= CHUNK_ROWS:
        raise NotNative(f"linear_conv_kernel_dim={config.linear_conv_kernel_dim}")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise NotNative(f"linear_num_value_heads={config.linear_num_value_heads}")
    return DeltaNetSpec(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_head_dim=config.linear_key_head_dim,
        value_head_dim=config.linear_value_head_dim,
        conv_kernel_size=config.linear_conv_kernel_dim,
        interleaved=interleaved,
    )


def _hybrid(config: Any, moe: MoEConfig | None = None, interleaved: bool = False) -> Fields:
    """On text, the three positions that multimodal RoPE gives a token are equal, which makes it plain RoPE."""
    heads = (config.num_attention_heads, config.num_key_value_heads, head_dim_of(config))
    full = LayerSpec(AttentionSpec(*heads, has_output_gate=True))
    linear = LayerSpec(None, gated_delta_net=_delta_net(config, interleaved))
    layers = []
    for index, layer_type in enumerate(config.layer_types):
        layer_moe = moe if moe and index in moe.layers else None
        layers.append(replace(linear if layer_type == _LINEAR else full, moe=layer_moe))
    return attention_bias(config) | {
        "layers": tuple(layers),
        "moe": moe,
        "qk_norm": True,
        "zero_centered_norms": True,
        "ignored_weights": (r"^mtp\.",),  # the layer for multi-token prediction
    }


def _qwen3_5_moe(config: Any) -> Fields:
    routed = MoEConfig(
        routing=RouterSpec(config.num_experts, config.num_experts_per_tok, renormalize=True),
        layers=tuple(range(config.num_hidden_layers)),
        intermediate_size=config.moe_intermediate_size,
    )
    return _hybrid(config, with_shared_expert(config, routed)) | {"intermediate_size": 0}


def _qwen3_next(config: Any) -> Fields:
    moe = with_shared_expert(config, qwen_routed_experts(config, config.norm_topk_prob))
    return _hybrid(config, moe, interleaved=True)


_READERS = {"qwen3_5_text": _hybrid, "qwen3_5_moe_text": _qwen3_5_moe, "qwen3_next": _qwen3_next}
FAMILIES = {
    model_type: Family(read, layer_types=(_LINEAR, "full_attention"), is_partly_rotary=True)
    for model_type, read in _READERS.items()
}
