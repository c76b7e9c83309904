"""What is learned about a model by running its code on stand-in weights."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from rollout.kernels.specs import AttentionSpec, RouterSpec
from rollout.models.config import LayerSpec, MoEConfig


class Batching(Enum):
    """Which samples share a call of the model, from the fastest way to the slowest."""

    PACKED = "packed"  # all, as one sequence; the model keeps no cache of its own
    ANY_LENGTH = "any length"  # those whose caches have equal shapes
    SAME_LENGTH = "same length"  # those that also have equally many tokens
    ALONE = "alone"  # none, and no product is shared either
    RECOMPUTE = "recompute"  # none, and each call starts again from the sample's first token


@dataclass(frozen=True)
class Strategy:
    """A way to run a step through a model's code."""

    batching: Batching
    is_paged: bool = False  # the layers that our attention can serve use it
    gives_positions: bool = False  # otherwise the model counts them from its cache
    is_token_by_token: bool = False  # a cache that has tokens is given only one more in each call


class PagedLayers(NamedTuple):
    """The attention that our pages can serve."""

    specs: tuple[AttentionSpec, ...] = ()  # in the order of the calls
    modules: tuple[str, ...] = ()
    cache_layers: frozenset[int] = frozenset()
    is_all: bool = False  # no other layer attends, so no masks are needed


class Routing(NamedTuple):
    """Where a model chooses experts."""

    modules: tuple[str, ...]  # in the order of their calls
    num_experts: int
    top_k: int


@dataclass(frozen=True)
class Structure:
    """What a model's code does with its modules and weights."""

    plain_weights: frozenset[str]  # matrices whose values it reads itself
    rowwise_modules: tuple[str, ...]  # those that work on each token by itself, so that samples can share a call
    paged: PagedLayers
    routing: Routing | None
    vocab_size: int  # of the logits
    max_positions: int


@dataclass(frozen=True)
class Trace:
    """A rank's structure, and the fastest strategy that agrees with the model's plain forward pass."""

    structure: Structure
    strategy: Strategy
    state_bytes: int = 0  # a sample's own cache takes at most this, and `state_bytes_per_token` for each token
    state_bytes_per_token: int = 0

    @property
    def attention_specs(self) -> tuple[AttentionSpec, ...]:
        return self.structure.paged.specs if self.strategy.is_paged else ()

    @property
    def routing(self) -> Routing | None:
        """The routing, if it can be replayed."""
        return None if self.strategy.batching is Batching.RECOMPUTE else self.structure.routing

    def config_fields(self) -> dict[str, Any]:
        """Returns the fields of a `ModelConfig` that follow from the whole model's trace."""
        moe = None
        if routing := self.routing:
            spec = RouterSpec(routing.num_experts, routing.top_k, renormalize=False)
            moe = MoEConfig(spec, layers=tuple(range(len(routing.modules))), intermediate_size=0)
        return {
            "layers": tuple(map(LayerSpec, self.attention_specs)),
            "moe": moe,
            "vocab_size": self.structure.vocab_size,
            "max_positions": self.structure.max_positions,
        }
