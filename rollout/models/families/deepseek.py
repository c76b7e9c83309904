"""DeepSeek-V3, and the models with multi-head latent attention (MLA) that differ from it only in settings."""

import math
from dataclasses import replace
from typing import Any

from rollout.kernels.specs import AttentionSpec, RouterSpec
from rollout.models.config import MLAConfig, MoEConfig
from rollout.models.families.common import Family, Fields, attention_bias, layers_of, mtp_layer, no_windows, require
from rollout.protocol.errors import StartupError


def _softmax_scale(config: Any) -> float:
    """Returns the scale of the attention scores, which includes YaRN's `mscale`."""
    rope = config.rope_parameters
    mscale = 1.0
    if rope.get("rope_type", "default") != "default" and rope["factor"] > 1:
        mscale += 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
    return mscale**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)


def _mla_layers(config: Any, moe: MoEConfig | None, rope_interleave: bool) -> Fields:
    require(config, num_key_value_heads=config.num_attention_heads, head_dim=config.qk_rope_head_dim)
    attention = AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=1,
        head_dim=config.kv_lora_rank + config.qk_rope_head_dim,
        kv_lora_rank=config.kv_lora_rank,
        softmax_scale=_softmax_scale(config),
    )
    mla = MLAConfig(config.q_lora_rank, config.qk_nope_head_dim, config.v_head_dim, rope_interleave)
    return layers_of(attention, no_windows(config), moe, mla) | attention_bias(config)


def deepseek_moe(config: Any, layers: tuple[int, ...] | None = None) -> MoEConfig:
    """Describes DeepSeek-V3's experts. By default they are in every layer from `first_k_dense_replace` on."""
    routing = RouterSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        routed_scaling_factor=config.routed_scaling_factor,
        num_groups=config.n_group,
        topk_groups=config.topk_group,
        has_score_bias=True,
    )
    if layers is None:
        layers = tuple(range(config.first_k_dense_replace, config.num_hidden_layers))
    return MoEConfig(
        routing=routing,
        layers=layers,
        intermediate_size=config.moe_intermediate_size,
        shared_intermediate_size=config.moe_intermediate_size * config.n_shared_experts,
    )


def _deepseek_v3(config: Any) -> Fields:
    # The makers' code reads these and transformers' does not, so no one result would be right for other values.
    for field, value in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
        if getattr(config, field, value) != value:
            raise StartupError(f"The config has {field}={getattr(config, field)!r}. Supported: {value}")
    return _mla_layers(config, deepseek_moe(config), config.rope_interleave) | mtp_layer(config)


def _deepseek_v2(config: Any) -> Fields:
    """Its router takes a softmax, and ranks a group by its one best expert."""
    require(config, norm_topk_prob=False, scoring_func="softmax", moe_layer_freq=1)
    moe = deepseek_moe(config)
    routing = replace(moe.routing, group_score_experts=1, has_score_bias=False)
    if config.topk_method != "group_limited_greedy":
        require(config, topk_method="greedy")
        routing = replace(routing, num_groups=1, topk_groups=1)
    moe = replace(moe, routing=routing, has_float32_router=True)
    return _mla_layers(config, moe, rope_interleave=True) | {"mlp_bias": config.mlp_bias}


def _glm4_moe_lite(config: Any) -> Fields:
    layers = tuple(index for index, kind in enumerate(config.mlp_layer_types) if kind == "sparse")
    return _mla_layers(config, deepseek_moe(config, layers), config.rope_interleave) | mtp_layer(config)


def _youtu(config: Any) -> Fields:
    return _mla_layers(config, None, config.rope_interleave)


FAMILIES = {
    "deepseek_v3": Family(_deepseek_v3, ships_stock_code=True),
    "deepseek_v2": Family(_deepseek_v2, since="5.15", ships_stock_code=True),  # before, it left out `mscale`
    "glm4_moe_lite": Family(_glm4_moe_lite),
    "sarvam_mla": Family(_deepseek_v3, since="5.24"),
    "youtu": Family(_youtu),
}
