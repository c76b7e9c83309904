"""The small records that tell an op what to compute."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

GROUP_ROWS = 32  # each matrix of a grouped weight starts on a multiple of this

# A checked copy adds to a checksum, and raises flags for values that are not finite or were rounded.
COPY_STATS_FIELDS = 3


@dataclass(frozen=True)
class Weight:
    """A parameter. Only the backend that wrote `data` knows the order of a matrix's values."""

    data: Tensor  # flat
    shape: tuple[int, ...]

    @property
    def plain(self) -> Tensor:
        """The values in their shape, for backends that keep rows in order."""
        return self.data.view(self.shape)


class Placeholders(NamedTuple):
    """The ids that stand for an image, a video and a sound, and the token whose embedding they take in a text."""

    image: int = -1  # -1 if the model has none
    video: int = -1
    audio: int = -1
    token: int = -1


NO_PLACEHOLDERS = Placeholders()


class Norm(NamedTuple):
    """An RMSNorm, which gives x / rms(x) * (weight + offset) * scale, computed in float32."""

    weight: Weight
    eps: float
    zero_centered: bool = False  # the weight is stored less 1
    scale: float = 1.0

    @property
    def offset(self) -> float:
        return float(self.zero_centered)


class ActivationKind(IntEnum):
    """How a gated activation combines its two inputs."""

    SILU = 0  # silu(gate) * up
    GELU_TANH = 1  # gelu(gate) * up, with GELU's tanh approximation
    SIGMOID = 2  # sigmoid(gate) * up
    CLAMPED_SWIGLU = 3  # gate * sigmoid(alpha * gate) * (up + 1), once gate is at most `limit` and up is within it


class Activation(NamedTuple):
    """A gated activation. Only CLAMPED_SWIGLU reads the two numbers, which must be floats."""

    kind: ActivationKind
    alpha: float = 1.0
    limit: float = 0.0


SILU = Activation(ActivationKind.SILU)
GELU_TANH = Activation(ActivationKind.GELU_TANH)
SIGMOID = Activation(ActivationKind.SIGMOID)


class HeadShape(NamedTuple):
    """The sizes in an `AttentionSpec`. Layers that agree in these share a step's attention plan."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    kv_lora_rank: int


@dataclass(frozen=True)
class AttentionSpec:
    """Everything that the attention ops know about a layer. A new attention option is a field here.

    With MLA it describes the absorbed form: one KV head, whose value is the first `kv_lora_rank` numbers of its key.

    A row of `qkv` holds the queries, the keys and the values, but for those that the layer does not compute. With an
    output gate, each head's query and gate follow the room for the queries, which `rotate_and_store` fills from them.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a query and a key
    kv_lora_rank: int = 0  # 0 without MLA
    sliding_window: int = 0  # how many positions a token sees, with its own; 0 is all of them
    softmax_scale: float | None = None  # by default head_dim ** -0.5
    softcap: float = 0.0  # if not 0, a scaled score becomes softcap * tanh(score / softcap)
    has_sinks: bool = False  # each head's softmax has one more logit, which is a weight and has no value
    has_output_gate: bool = False  # each head's output is multiplied by the sigmoid of a gate
    keys_as_values: bool = False  # the values are the keys as they were before their norm and RoPE
    has_value_norm: bool = False  # values get an RMSNorm that has no weight
    is_kv_shared: bool = False  # the layer reads an earlier layer's cache, and computes no keys or values
    cache_group: int = 0  # which of a sequence's page tables the layer has; `Model.add_kv_cache` chooses

    @cached_property
    def head_shape(self) -> HeadShape:
        return HeadShape(self.num_heads, self.num_kv_heads, self.head_dim, self.kv_lora_rank)

    @property
    def is_mla(self) -> bool:
        return self.kv_lora_rank > 0

    @property
    def scale(self) -> float:
        """What the scores are multiplied by."""
        return self.softmax_scale or self.head_dim**-0.5

    @property
    def v_head_dim(self) -> int:
        return self.kv_lora_rank or self.head_dim

    @property
    def num_cached_heads(self) -> int:
        """How many vectors of `head_dim` a token leaves in the cache."""
        return 1 if self.is_mla else 2 * self.num_kv_heads

    @property
    def kv_width(self) -> int:
        """How many values a token leaves in the cache."""
        return self.num_cached_heads * self.head_dim

    @property
    def q_width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def query_column(self) -> int:
        """Where the projections start in a row of `qkv`."""
        return self.q_width if self.has_output_gate else 0

    @property
    def query_stride(self) -> int:
        """The distance from one head's projected query to the next."""
        return 2 * self.head_dim if self.has_output_gate else self.head_dim

    @property
    def key_column(self) -> int:
        return self.query_column + self.num_heads * self.query_stride

    @property
    def value_column(self) -> int:
        if self.is_mla or self.keys_as_values:
            return self.key_column
        return self.key_column + self.num_kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        if self.is_kv_shared:
            return self.key_column
        return self.value_column + self.num_kv_heads * self.head_dim

    @property
    def output_width(self) -> int:
        return self.num_heads * self.v_head_dim

    def output_gates(self, qkv: Tensor) -> Tensor:
        """Returns the view of `qkv` that holds the output gates: [tokens, num_heads, head_dim]."""
        return qkv[:, self.query_column : self.key_column].unflatten(1, (self.num_heads, 2, -1))[:, :, 1]


@dataclass(frozen=True)
class RouterSpec:
    """How a token picks experts: by the softmax of its logits or, given a score bias, by their sigmoids plus that."""

    num_experts: int
    top_k: int
    renormalize: bool  # the top-k weights add up to `routed_scaling_factor`
    routed_scaling_factor: float = 1.0
    num_groups: int = 1
    topk_groups: int = 1  # experts come only from this many groups, whose best experts score highest
    group_score_experts: int = 2  # how many experts that is, 1 or 2
    has_score_bias: bool = False  # the router works in float32, with sigmoids and `e_score_correction_bias`
    has_logit_bias: bool = False  # the router is a linear layer with a bias
    has_expert_scales: bool = False  # each expert has a number that multiplies its top-k weight


class ExpertSpec(NamedTuple):
    """How an expert's gate and up matrices are stored, and combined."""

    activation: Activation = SILU
    is_interleaved: bool = False  # the two have the rows in turn, and not a half each


PLAIN_EXPERTS = ExpertSpec()


class Draw(IntEnum):
    """Columns of the float64 table that tells `Ops.sample` what to do with each row of logits."""

    TEMPERATURE = 0  # 0 takes the likeliest token and reports the plain log-softmax
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    PENALTY = 4
    KEEP_LOGPROBS = 5  # overwrites the row of logits with logprobs: 1 those of the kept tokens, 2 those of all
    UNFILTERED = 6  # if set, logprobs are normalised over all tokens, and not just over the kept ones
    SLOT = 7  # which row of the tables by slot is this one's
    PRESENCE_PENALTY = 8
    FREQUENCY_PENALTY = 9
    NUM_BIASES = 10
    NOISE_KEY = 11  # a whole number below 2**53, from which gumbel.py derives the draw's noise
    FORCED = 12  # a token to score instead of drawing one, or -1
    ALLOWED = 13  # 1 + its row of `SamplerTables.allowed`, or 0 if every token is allowed


MAX_BIASES = 1024
MAX_SEEN = 2**15 - 1


class SamplerTables(NamedTuple):
    """The contiguous tables that a row of `Draw` points into."""

    # [slots, vocab_size]: 0 for a token that is not in the sequence. For any other it is 1 + its count in the output,
    # up to MAX_SEEN.
    seen: Tensor
    bias_ids: Tensor  # [slots, MAX_BIASES]; a slot names no id twice
    biases: Tensor  # [slots, MAX_BIASES]
    allowed: Tensor  # [slots, words]: bit t % 32 of word t // 32 is set if token t may be drawn

    @staticmethod
    def blocks(num_slots: int, vocab_size: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Returns the shape and the dtype of each table."""
        return {
            "seen": ((num_slots, vocab_size), torch.int16),
            "bias_ids": ((num_slots, MAX_BIASES), torch.int32),
            "biases": ((num_slots, MAX_BIASES), torch.float32),
            "allowed": ((num_slots, -(-vocab_size // 32)), torch.int32),
        }

    @classmethod
    def zeros(cls, num_slots: int, vocab_size: int, device: torch.device) -> "SamplerTables":
        blocks = cls.blocks(num_slots, vocab_size).values()
        return cls(*(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in blocks))
