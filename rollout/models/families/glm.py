"""GLM-4 MoE (GLM-4.5 and its successors): DeepSeek-V3's experts, with grouped-query attention and partial RoPE."""

from typing import Any

from rollout.models.families.common import Family, Fields, gqa_layers, mtp_layer, no_windows
from rollout.models.families.deepseek import deepseek_moe


def _glm4v_moe(config: Any) -> Fields:
    layers = gqa_layers(config, no_windows(config), deepseek_moe(config))
    return layers | {"qkv_bias": config.attention_bias} | mtp_layer(config)


def _glm4_moe(config: Any) -> Fields:
    return _glm4v_moe(config) | {"qk_norm": config.use_qk_norm}


FAMILIES = {
    "glm4_moe": Family(_glm4_moe, is_partly_rotary=True),
    "glm4v_moe_text": Family(_glm4v_moe, is_partly_rotary=True),  # on text, its multimodal RoPE is plain RoPE
}
