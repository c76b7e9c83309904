"""DeepSeek-V3."""

import math
from typing import Any

from rollout.kernels.specs import AttentionSpec, RouterSpec
from rollout.models.config import MLAConfig, MoEConfig
from rollout.models.families.common import Family, Fields, attention_bias, layers_of, no_windows
from rollout.protocol.errors import StartupError


def _deepseek_softmax_scale(config: Any) -> float:
    """Returns the scale of the attention scores, which includes YaRN's `mscale`."""
    rope = config.rope_parameters
    mscale = 1.0
    if rope.get("rope_type", "default") != "default" and rope["factor"] > 1:
        mscale += 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
    return mscale**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)


def _deepseek_moe(config: Any) -> MoEConfig:
    routing = RouterSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        routed_scaling_factor=config.routed_scaling_factor,
        num_groups=config.n_group,
        topk_groups=config.topk_group,
    )
    return MoEConfig(
        routing=routing,
        layers=tuple(range(config.first_k_dense_replace, config.num_hidden_layers)),
        intermediate_size=config.moe_intermediate_size,
        shared_intermediate_size=config.moe_intermediate_size * config.n_shared_experts,
        has_score_bias=True,
    )


def _deepseek_v3(config: Any) -> Fields:
    supported = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "num_key_value_heads": config.num_attention_heads,
    }
    for field, value in supported.items():
        if getattr(config, field, value) != value:
            raise StartupError(f"The config has {field}={getattr(config, field)!r}. Supported: {value}")
    attention = AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=1,
        head_dim=config.kv_lora_rank + config.qk_rope_head_dim,
        kv_lora_rank=config.kv_lora_rank,
        softmax_scale=_deepseek_softmax_scale(config),
    )
    mla = MLAConfig(config.q_lora_rank, config.qk_nope_head_dim, config.v_head_dim, config.rope_interleave)
    layers = layers_of(attention, no_windows(config), _deepseek_moe(config), mla)
    return layers | attention_bias(config) | {"has_mtp_layer": True}


FAMILIES = {"deepseek_v3": Family(_deepseek_v3, ships_stock_code=True)}
