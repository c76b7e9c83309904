"""What a family is, and the pieces that families are written with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollout.kernels.specs import AttentionSpec
from rollout.models.config import LayerSpec, MLAConfig, MoEConfig

Fields = dict[str, Any]
ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention")


class NotNative(Exception):
    """Says which setting of a config the native code lacks. Transformers' code then runs the model."""


@dataclass(frozen=True)
class Family:
    """A native family.

    `read` turns transformers' text config into fields of a `ModelConfig`, or raises NotNative. It may leave out the
    fields that transformers' config has under the same name, and `ropes` if all layers have the same RoPE.
    """

    read: Callable[[Any], Fields]
    since: str = "5.5"  # the first version of transformers whose code computes what the native code does
    activations: tuple[str, ...] = ("silu", "swish")  # the names in a config for what its MLPs compute
    layer_types: tuple[str, ...] = ATTENTION_LAYER_TYPES
    per_layer_fields: tuple[str, ...] = ()  # those that `read` looks for in `per_layer_config`
    is_partly_rotary: bool = False  # its code has a meaning for partial_rotary_factor
    ships_stock_code: bool = False  # its makers' checkpoints carry a copy of the same maths


def require(config: Any, **values: Any) -> None:
    """Raises NotNative if the config has one of these fields with another value."""
    for field, value in values.items():
        if getattr(config, field, value) != value:
            raise NotNative(f"{field}={getattr(config, field)!r}")


def head_dim_of(config: Any) -> int:
    head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return head_dim


def no_windows(config: Any) -> list[int]:
    return [0] * int(config.num_hidden_layers)


def one_window(config: Any) -> list[int]:
    return [config.sliding_window or 0] * int(config.num_hidden_layers)


def window_by_layer(config: Any) -> list[int]:
    window = config.sliding_window or 0
    return [0 if layer_type == "full_attention" else window for layer_type in config.layer_types]


def layers_of(
    attention: AttentionSpec, windows: Sequence[int], moe: MoEConfig | None, mla: MLAConfig | None = None
) -> Fields:
    """Describes a layer for each sliding window, where 0 is full attention."""
    layers = []
    for index, window in enumerate(windows):
        layer_moe = moe if moe and index in moe.layers else None
        layers.append(LayerSpec(replace(attention, sliding_window=window), mla, layer_moe))
    return {"layers": tuple(layers), "moe": moe}


def gqa_layers(config: Any, windows: Sequence[int], moe: MoEConfig | None = None) -> Fields:
    attention = AttentionSpec(config.num_attention_heads, config.num_key_value_heads, head_dim_of(config))
    return layers_of(attention, windows, moe)


def mtp_layer(config: Any) -> Fields:
    """Lets a checkpoint have a layer for multi-token prediction (MTP) after the last."""
    return {"ignored_weights": (rf"^model\.layers\.{config.num_hidden_layers}\.",)}


def attention_bias(config: Any) -> Fields:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}
