"""Gemma 2, 3 and 4. All have GELU, a scaled embedding, and a norm both before and after each block."""

from dataclasses import replace
from typing import Any

from rollout.kernels.specs import GELU_TANH, AttentionSpec, RouterSpec
from rollout.models.config import LayerNorms, LayerSpec, MoEConfig, PerLayerEmbeddingConfig
from rollout.models.families.common import Family, Fields, NotNative, attention_bias, require, window_by_layer
from rollout.models.families.rope import read_layer_rope

_GELU = ("gelu_pytorch_tanh",)
_NORMS = LayerNorms(
    after_mixer="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def _gemma(config: Any, layers: list[LayerSpec]) -> Fields:
    return attention_bias(config) | {
        "layers": tuple(layers),
        "activation": GELU_TANH,
        "embedding_scale": config.hidden_size**0.5,
        "logit_softcap": config.final_logit_softcapping or 0,
    }


def _gemma2_layers(config: Any) -> list[LayerSpec]:
    if config.use_bidirectional_attention:
        raise NotNative("use_bidirectional_attention")
    attention = AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        softmax_scale=config.query_pre_attn_scalar**-0.5,
        softcap=config.attn_logit_softcapping or 0,
    )
    return [LayerSpec(replace(attention, sliding_window=window), norms=_NORMS) for window in window_by_layer(config)]


def _with_rope_by_layer_type(config: Any, layers: list[LayerSpec]) -> Fields:
    """Returns the fields of a Gemma whose sliding and full layers each have a RoPE of their own."""
    head_dims = [layer.attention.head_dim for layer in layers if layer.attention]
    kinds = list(zip(config.layer_types, head_dims, strict=True))
    distinct = list(dict.fromkeys(kinds))
    layers = [replace(layer, rope_index=distinct.index(kind)) for layer, kind in zip(layers, kinds, strict=True)]
    ropes = tuple(read_layer_rope(config, layer_type, head_dim) for layer_type, head_dim in distinct)
    return _gemma(config, layers) | {"ropes": ropes, "qk_norm": True}


def _gemma2(config: Any) -> Fields:
    return _gemma(config, _gemma2_layers(config)) | {"zero_centered_norms": True}


def _gemma3(config: Any) -> Fields:
    require(config, attn_logit_softcapping=None)  # transformers' Gemma 3 has the field, and does not apply it
    return _with_rope_by_layer_type(config, _gemma2_layers(config)) | {"zero_centered_norms": True}


def _gemma4_kv_heads(config: Any, index: int) -> tuple[int, int]:
    """Returns a layer's number of KV heads and their size, which the config spells in one of two ways."""
    if not hasattr(config, "global_head_dim"):  # from transformers 5.15 on
        layer_config = config.per_layer_config[index]
        return layer_config.num_key_value_heads, layer_config.head_dim
    if config.layer_types[index] == "sliding_attention":
        return config.num_key_value_heads, config.head_dim
    num_kv_heads = config.num_global_key_value_heads if config.attention_k_eq_v else None
    return num_kv_heads or config.num_key_value_heads, config.global_head_dim or config.head_dim


def _gemma4_moe(config: Any) -> MoEConfig | None:
    if not getattr(config, "enable_moe_block", False):
        return None
    return MoEConfig(
        routing=RouterSpec(config.num_experts, config.top_k_experts, renormalize=True, has_expert_scales=True),
        layers=tuple(range(config.num_hidden_layers)),
        intermediate_size=config.moe_intermediate_size,
        router_name="router.proj",
        activation=GELU_TANH,
    )


def _gemma4(config: Any) -> Fields:
    moe = _gemma4_moe(config)
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    last_of_type = {layer_type: index for index, layer_type in enumerate(config.layer_types[:first_shared])}
    if last_of_type.keys() != set(config.layer_types):
        raise NotNative(f"num_kv_shared_layers={config.num_kv_shared_layers}")
    layers = []
    for index, window in enumerate(window_by_layer(config)):
        is_kv_shared = index >= first_shared
        kv_source = last_of_type[config.layer_types[index]] if is_kv_shared else None
        num_kv_heads, head_dim = _gemma4_kv_heads(config, index)
        attention = AttentionSpec(
            num_heads=config.num_attention_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            sliding_window=window,
            softmax_scale=1.0,
            keys_as_values=config.attention_k_eq_v and not window,
            has_value_norm=True,
            is_kv_shared=is_kv_shared,
        )
        mlp_size = config.intermediate_size * (2 if is_kv_shared and config.use_double_wide_mlp else 1)
        layers.append(LayerSpec(attention, moe=moe, norms=_NORMS, kv_source=kv_source, intermediate_size=mlp_size))

    fields = _with_rope_by_layer_type(config, layers)
    fields |= {"moe": moe, "has_mlp_beside_moe": True, "has_layer_scalars": True}
    if size := getattr(config, "hidden_size_per_layer_input", 0):
        fields["per_layer_embedding"] = PerLayerEmbeddingConfig(config.vocab_size_per_layer_input, size)
    return fields


_GEMMA4 = Family(_gemma4, activations=_GELU, per_layer_fields=("head_dim", "num_key_value_heads"))
FAMILIES = {
    "gemma2": Family(_gemma2, activations=_GELU),
    "gemma3_text": Family(_gemma3, activations=_GELU),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(_GEMMA4, since="5.10"),
}
