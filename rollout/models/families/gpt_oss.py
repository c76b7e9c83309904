"""OpenAI's gpt-oss."""

from typing import Any

from rollout.kernels.specs import Activation, ActivationKind, AttentionSpec, RouterSpec
from rollout.models.config import MoEConfig
from rollout.models.families.common import Family, Fields, attention_bias, head_dim_of, layers_of, window_by_layer

_SWIGLU_DEFAULTS = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}


def _activation(config: Any) -> Activation:
    """A version of transformers whose config class lacks these fields uses the defaults, whatever the file says."""
    alpha, limit = (
        getattr(config, field) if hasattr(type(config), field) else default
        for field, default in _SWIGLU_DEFAULTS.items()
    )
    return Activation(ActivationKind.CLAMPED_SWIGLU, float(alpha), float(limit))


def _gpt_oss(config: Any) -> Fields:
    attention = AttentionSpec(
        config.num_attention_heads, config.num_key_value_heads, head_dim_of(config), has_sinks=True
    )
    moe = MoEConfig(
        # The softmax of the top-k logits is the softmax of all, renormalised.
        routing=RouterSpec(config.num_local_experts, config.num_experts_per_tok, renormalize=True, has_logit_bias=True),
        layers=tuple(range(config.num_hidden_layers)),
        intermediate_size=config.intermediate_size,
        router_name="router",
        activation=_activation(config),
        is_interleaved=True,
    )
    return layers_of(attention, window_by_layer(config), moe) | attention_bias(config)


FAMILIES = {"gpt_oss": Family(_gpt_oss)}
