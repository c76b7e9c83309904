"""Reads the frequencies of RoPE from a transformers config."""

from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout.models.config import Rope
from rollout.models.families.common import NotNative, head_dim_of

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")


def read_rope(config: Any) -> Rope:
    """Returns the RoPE of a config that has the same one in all layers."""
    rope = config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    if rope_type not in _ROPE_TYPES:
        raise NotNative(f"rope_type={rope_type!r}")
    if rope_type == "default":
        rotary_dim = int(head_dim_of(config) * rope.get("partial_rotary_factor", 1))
        return Rope(1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim))

    def frequencies_at(length: int) -> torch.Tensor:
        scaled: torch.Tensor = ROPE_INIT_FUNCTIONS[rope_type](config, "cpu", seq_len=length)[0]
        return scaled

    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, "cpu")
    if rope_type == "dynamic":
        return Rope(frequencies, short_positions=config.max_position_embeddings, frequencies_at=frequencies_at)
    if rope_type == "longrope":
        short_positions = rope["original_max_position_embeddings"]
        long_frequencies = frequencies_at(short_positions + 1)
        return Rope(long_frequencies, scale, short_frequencies=frequencies, short_positions=short_positions)
    return Rope(frequencies, scale)


def read_layer_rope(config: Any, layer_type: str, head_dim: int) -> Rope:
    """Returns the RoPE of one type of layer, which must turn whole heads, in the same way at every length."""
    layer_config = PreTrainedConfig()
    layer_config.head_dim = head_dim
    layer_config.hidden_size = config.hidden_size
    layer_config.num_attention_heads = config.num_attention_heads
    layer_config.max_position_embeddings = config.max_position_embeddings
    layer_config.rope_parameters = dict(config.rope_parameters[layer_type])
    rope = read_rope(layer_config)
    if rope.depends_on_length or rope.rotary_dim != head_dim:
        raise NotNative(f"rope_parameters={config.rope_parameters}")
    return rope
