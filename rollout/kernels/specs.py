"""The small records that tell an op what to compute."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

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
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a query and a key
    kv_lora_rank: int = 0  # 0 without MLA
    sliding_window: int = 0  # how many positions a token sees, with its own; 0 is all of them
    softmax_scale: float | None = None  # by default head_dim ** -0.5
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
    def qkv_width(self) -> int:
        """The width of a row of `qkv`: the queries, then the keys, then the values unless they are part of the key."""
        return self.num_heads * self.head_dim + self.kv_width

    @property
    def output_width(self) -> int:
        return self.num_heads * self.v_head_dim


@dataclass(frozen=True)
class RouterSpec:
    """How a token picks experts: by the softmax of its logits or, given a score bias, by their sigmoids plus that."""

    num_experts: int
    top_k: int
    renormalize: bool  # the top-k weights add up to `routed_scaling_factor`
    routed_scaling_factor: float = 1.0
    num_groups: int = 1
    topk_groups: int = 1  # experts come only from this many groups, whose two best experts score highest


class Draw(IntEnum):
    """Columns of the float64 table that tells `Ops.sample` what to do with each row of logits."""

    TEMPERATURE = 0  # 0 takes the likeliest token and reports the plain log-softmax
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    PENALTY = 4
    KEEP_LOGPROBS = 5  # overwrites the row of logits with logprobs: 1 those of the kept tokens, 2 those of all
    UNFILTERED = 6  # if set, logprobs are normalised over all tokens, and not just over the kept ones
    SLOT = 7  # which row of `seen` is this one's
    UNIFORM = 8  # in [0, 1): the token is the one at this point of the cumulative distribution
    FORCED = 9  # a token to score instead of drawing one, or -1
