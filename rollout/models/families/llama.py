"""Llama, and the families that differ from it only in settings: Mistral, Mixtral and Phi-3."""

from typing import Any

from rollout.kernels.specs import RouterSpec
from rollout.models.config import MoEConfig, MoENames
from rollout.models.families.common import Family, Fields, attention_bias, gqa_layers, no_windows, one_window


def _llama(config: Any) -> Fields:
    return gqa_layers(config, no_windows(config)) | attention_bias(config) | {"mlp_bias": config.mlp_bias}


def _mistral(config: Any) -> Fields:
    return gqa_layers(config, one_window(config))


def _phi3(config: Any) -> Fields:
    return gqa_layers(config, one_window(config)) | {"has_fused_projections": True}


def _mixtral(config: Any) -> Fields:
    moe = MoEConfig(
        routing=RouterSpec(config.num_local_experts, config.num_experts_per_tok, renormalize=True),
        layers=tuple(range(config.num_hidden_layers)),
        intermediate_size=config.intermediate_size,
        names_on_disk=MoENames(mlp="block_sparse_moe", gate_proj="w1", up_proj="w3", down_proj="w2"),
    )
    return gqa_layers(config, one_window(config), moe)


FAMILIES = {
    "llama": Family(_llama),
    "mistral": Family(_mistral),
    "phi3": Family(_phi3, is_partly_rotary=True, ships_stock_code=True),
    "mixtral": Family(_mixtral),
}
