"""From a transformers config to the few numbers that the decoder needs. What it cannot honour is refused."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout.kernels.interface import Heads
from rollout.protocol.errors import StartupError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# `dynamic` departs from `default` only past max_position_embeddings, which no sample reaches.
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: Heads
    windows: tuple[int, ...]  # for each layer; 0 is full attention
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    max_positions: int
    rope_frequencies: Tensor
    rope_scale: float
    dtype: torch.dtype
    eos_ids: list[int]

    def cos_sin(self, positions: int) -> Tensor:
        """[positions, head size]: cosines, then sines, from float32 angles as in training."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.rope_frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def _refuse_unsupported(config: Any) -> None:
    rope = config.rope_parameters
    choices = {
        "hidden_act": (config.hidden_act, ("silu", "swish")),
        "rope_type": (rope.get("rope_type", "default"), ROPE_TYPES),
        "partial_rotary_factor": (rope.get("partial_rotary_factor", 1), (1,)),
        "quantization_config": (getattr(config, "quantization_config", None), (None,)),
        "is_causal": (getattr(config, "is_causal", True), (True,)),
    }
    for index, kind in enumerate(getattr(config, "layer_types", None) or ()):
        choices[f"layer_types[{index}]"] = (kind, ("full_attention", "sliding_attention"))
    for field, (value, supported) in choices.items():
        if value not in supported:
            raise StartupError(f"The config has {field}={value!r}. Supported: {', '.join(map(str, supported))}")


def _family(config: Any, trust_remote_code: bool) -> str:
    """A config class of the model's own counts as the family that it derives from, unless it brings its own maths."""
    if trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        raise StartupError(
            "This model brings its own modelling code, which the engine cannot run. If it is the same maths as "
            f"one of {', '.join(FAMILIES)}, name that as its model_type and leave trust_remote_code off"
        )
    for kind in type(config).__mro__:
        if kind.__module__.startswith("transformers.") and (family := getattr(kind, "model_type", "")) in FAMILIES:
            return family
    raise StartupError(f"Models of type {config.model_type!r} are not supported. Supported: {', '.join(FAMILIES)}")


def _windows(config: Any, family: str) -> tuple[int, ...]:
    if family.startswith("qwen"):
        return tuple(config.sliding_window if kind == "sliding_attention" else 0 for kind in config.layer_types)
    return ((family == "mistral" and config.sliding_window) or 0,) * config.num_hidden_layers


def _eos_ids(folder: Path, config: Any) -> list[int]:
    file = folder / "generation_config.json"
    eos = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
    eos = config.eos_token_id if eos is None else eos
    return [eos] if isinstance(eos, int) else list(eos or ())


def read_config(folder: Path, trust_remote_code: bool) -> ModelConfig:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise StartupError(f"The config in {folder} cannot be read: {error}") from error
    family = _family(config, trust_remote_code)
    _refuse_unsupported(config)

    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope, max_positions = config.rope_parameters, config.max_position_embeddings
    if rope.get("rope_type", "default") == "default":
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, "cpu")
    if rope.get("rope_type") == "yarn":
        max_positions = max(max_positions, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=Heads(config.num_attention_heads, config.num_key_value_heads, size),
        windows=_windows(config, family),
        norm_eps=config.rms_norm_eps,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied=config.tie_word_embeddings,
        max_positions=max_positions,
        rope_frequencies=frequencies,
        rope_scale=scale,
        dtype=config.dtype or torch.float32,
        eos_ids=_eos_ids(folder, config),
    )
