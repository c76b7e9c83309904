"""The numbers that describe a model, whichever family it is of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.kernels.delta_net import DeltaNetSpec
from rollout.kernels.specs import NO_PLACEHOLDERS, SILU, Activation, AttentionSpec, ExpertSpec, Placeholders, RouterSpec


@dataclass(frozen=True)
class Rope:
    """The frequencies of a model's rotary position embedding (RoPE).

    Two kinds depend on a sequence's length. Up to `short_positions`, long RoPE takes `short_frequencies` and dynamic
    RoPE takes `frequencies`. Beyond that, long RoPE takes `frequencies` and dynamic RoPE takes `frequencies_at` the
    length that the sequence may reach. One choice holds for all of a sequence's positions.
    """

    frequencies: Tensor  # [rotary_dim / 2]
    scale: float = 1.0  # of the cosines and sines
    short_frequencies: Tensor | None = None
    short_positions: int = 2**31
    frequencies_at: Callable[[int], Tensor] | None = None

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def depends_on_length(self) -> bool:
        return self.short_frequencies is not None or self.frequencies_at is not None

    def is_long(self, length: int) -> bool:
        """Returns whether a sequence whose KV is computed when it has `length` tokens takes the long frequencies."""
        return length > self.short_positions

    def cache_salt(self, length: int, max_length: int) -> int:
        """Returns a number that is equal for sequences with the same frequencies. Only those may share KV."""
        if not self.is_long(length):
            return 0
        return max_length if self.frequencies_at else 1

    def table(self, num_positions: int) -> Tensor:
        """Returns [num_positions, rotary_dim]: cosines, then sines, from float32 angles as in training.

        With long RoPE, the rows for the short frequencies follow.
        """
        angles = _angles(num_positions, self.frequencies)
        if self.short_frequencies is not None:
            short_angles = _angles(min(num_positions, self.short_positions), self.short_frequencies)
            angles = torch.cat([angles, short_angles])
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.scale


def _angles(num_positions: int, frequencies: Tensor) -> Tensor:
    return torch.outer(torch.arange(num_positions).float(), frequencies)


class MoENames(NamedTuple):
    """The module names of a MoE block and of each expert's projections."""

    mlp: str
    gate_proj: str
    up_proj: str
    down_proj: str


@dataclass(frozen=True)
class MoEConfig:
    """Describes a model's mixture-of-experts (MoE) blocks."""

    routing: RouterSpec
    layers: tuple[int, ...]  # the layers that have such a block, in the order in which routing replay reports them
    intermediate_size: int  # of one routed expert
    shared_intermediate_size: int = 0  # 0 if there is no shared expert
    shared_name: str = "shared_experts"
    has_shared_gate: bool = False  # the sigmoid of one more logit scales the shared expert's output
    names_on_disk: MoENames | None = None  # where checkpoints have other names than the model in memory
    router_name: str = "gate"  # the module that has the router's weight
    has_float32_router: bool = False  # even without a score bias
    activation: Activation = SILU  # of the routed experts
    is_interleaved: bool = False  # as in gpt-oss: experts have biases, and are transposed, with gate and up in turn

    @property
    def experts(self) -> ExpertSpec:
        return ExpertSpec(self.activation, self.is_interleaved)


@dataclass(frozen=True)
class MLAConfig:
    """The sizes of multi-head latent attention (MLA) outside the attention op. The others are in `AttentionSpec`."""

    q_lora_rank: int | None
    qk_nope_head_dim: int  # the part of a query that is not rotated
    v_head_dim: int
    rope_interleave: bool


class PerLayerEmbeddingConfig(NamedTuple):
    """The sizes of Gemma 4's per-layer embeddings."""

    vocab_size: int
    size: int  # of one layer's input


class LayerNorms(NamedTuple):
    """The module names of the norms of a layer's inputs to its blocks, and of any of their outputs."""

    before_mixer: str = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None


_USUAL_NORMS = LayerNorms()


@dataclass(frozen=True)
class LayerSpec:
    """Describes one decoder layer of the whole model, before it is split over ranks."""

    attention: AttentionSpec | None  # None if another block mixes the tokens
    mla: MLAConfig | None = None  # None for grouped-query attention
    moe: MoEConfig | None = None  # None for a dense MLP
    gated_delta_net: DeltaNetSpec | None = None  # in place of attention
    rope_index: int = 0  # in `ModelConfig.ropes`
    kv_source: int | None = None  # the earlier layer whose KV it reads, if it has none of its own
    intermediate_size: int = 0  # of its dense MLP, if that is not the model's
    norms: LayerNorms = _USUAL_NORMS


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that the engine needs to know about a model. `registry.read_config` makes it."""

    implementation: str  # a native family, or "transformers"
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    dtype: torch.dtype
    eos_ids: list[int]
    transformers_config: Any  # what all this was read from; a multimodal model's has the text config inside
    has_master_weights: bool = False  # its trainer casts weights to `dtype` for every forward pass
    trace: Callable[[int], Any] | None = None  # how transformers' code runs on a number of ranks; it may raise
    native_code_lacks: str = ""  # why transformers' code runs it, if it does

    # Only native families have the rest.
    intermediate_size: int = 0  # of a dense MLP
    rms_norm_eps: float = 0
    tie_word_embeddings: bool = False
    ropes: tuple[Rope, ...] = (Rope(torch.zeros(0)),)  # if there are several, none depends on the length
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    zero_centered_norms: bool = False  # a norm multiplies by 1 + weight
    activation: Activation = SILU  # of the MLPs
    placeholders: Placeholders = NO_PLACEHOLDERS
    has_fused_projections: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    embedding_scale: float = 1.0
    per_layer_embedding: PerLayerEmbeddingConfig | None = None
    has_layer_scalars: bool = False  # each layer ends by multiplying the residual by its `layer_scalar`
    has_mlp_beside_moe: bool = False  # a MoE layer also has a dense MLP, as in Gemma 4
    logit_softcap: float = 0  # 0 if the logits are not capped
    ignored_weights: tuple[str, ...] = ()  # patterns of the names of weights that only training uses
    moe: MoEConfig | None = None  # the MoE layers may differ from it, but not in `layers` or `routing`

    @property
    def text_config(self) -> Any:
        """Transformers' config of the language model."""
        return self.transformers_config.get_text_config(decoder=True)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def rope(self) -> Rope:
        """The first RoPE, which says for all layers how the frequencies depend on a sequence's length."""
        return self.ropes[0]

    @property
    def attention_specs(self) -> tuple[AttentionSpec, ...]:
        """The distinct kinds of attention among the layers."""
        return tuple(dict.fromkeys(layer.attention for layer in self.layers if layer.attention))

    @property
    def delta_net_specs(self) -> tuple[DeltaNetSpec, ...]:
        """The distinct kinds of Gated DeltaNet among the layers."""
        return tuple(dict.fromkeys(layer.gated_delta_net for layer in self.layers if layer.gated_delta_net))

    @property
    def is_native(self) -> bool:
        return self.implementation != "transformers"
