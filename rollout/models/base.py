"""What every model is made of: declared weights, KV caches, states and buffers, and a forward pass over ops.

A model allocates nothing. Its blocks declare what they need when they are built, and the worker allocates that and
hands it back in a `ForwardContext`. Loading, syncs, sharding and the memory plan all follow from the declarations.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.kernels.batch import Batch, HostBatch, RowCount
from rollout.kernels.lora import Lora, LowRank
from rollout.kernels.memory import Block
from rollout.kernels.ops import Ops
from rollout.kernels.specs import AttentionSpec, Weight
from rollout.models.cache_groups import CacheGroups
from rollout.models.config import ModelConfig
from rollout.models.sharding import Shard
from rollout.weights.layout import Layout


class Collectives(Protocol):
    """What a model needs from the TP group."""

    def sum(self, rows: RowCount, x: Tensor, /) -> None:
        """All-reduces the leading rows of `x` in place."""


class Buffer(NamedTuple):
    """Declares a [rows_per_token * tokens, width] tensor that a step works in."""

    width: int
    rows_per_token: int = 1  # 0 makes a single row
    dtype: torch.dtype | None = None  # by default the activations', with padded rows


@dataclass(frozen=True)
class ForwardContext:
    """Everything that a forward pass reads and writes. None of it moves, so a pass can be recorded.

    In the shapes that model code states, `tokens` is the most that a step can have. Ops touch only the rows in use.
    """

    ops: Ops
    batch: Batch
    weights: Mapping[str, Weight]  # by parameter
    loras: Mapping[str, Lora]  # by parameter, for those that any policy has an adapter on
    buffers: Mapping[str, Tensor]  # with any adapter, also "low_rank"
    kv_caches: Mapping[str, Tensor]  # each [num_pages, page_values]
    rope_tables: Sequence[Tensor]  # one for each of `config.ropes`: [positions, rotary_dim]
    logits: Tensor  # [outputs, this rank's part of the vocabulary]
    tp_group: Collectives | None
    states: Mapping[str, Tensor] = field(default_factory=dict)  # each [num_states, *declared shape], contiguous

    @property
    def cos_sin(self) -> Tensor:
        """The table of the first RoPE, which is most models' only one."""
        return self.rope_tables[0]

    def linear(
        self, parameter: str, x: Tensor, out: Tensor, num_rows: RowCount | None = None, add_bias: bool = True
    ) -> Tensor:
        """Applies a linear layer, with its bias and its LoRA update if it has them.

        `x` is [tokens, in_features]. Returns the leading columns of `out` that it wrote: [tokens, out_features].
        """
        if num_rows is None:
            num_rows = self.batch.rows
        weight = self.weights[parameter]
        bias = self.weights.get(f"{parameter}_bias") if add_bias else None
        out = out[:, : weight.shape[0]]
        self.ops.linear(num_rows, x, weight, bias, out)
        if lora := self.loras.get(parameter):
            token_rows = self.batch.output_sources if num_rows is self.batch.output_rows else None
            self.ops.add_lora(
                num_rows, x, LowRank(lora, self.batch.policies, token_rows, self.buffers["low_rank"]), out
            )
        return out

    def all_reduce(self, x: Tensor) -> None:
        """Sums `x`, which is [tokens, width], over the TP group in place."""
        if self.tp_group:
            self.ops.call(partial(self.tp_group.sum, self.batch.rows, x))


class Model(ABC):
    """One rank's part of a model. It owns the declarations, which are complete once it is built, and no memory."""

    is_recordable = True  # whether `forward` and `compute_logits` do nothing but call ops
    embedding_name: str  # of the two weights that a config may tie
    head_name: str
    # A model that keeps recurrent states of its own, as Python objects by their numbers, says how large one gets.
    own_state_bytes = 0
    own_state_bytes_per_token = 0
    max_step_tokens: int | None = None  # if the usual step would take too much memory; `max_running` may exceed it

    def __init__(self, config: ModelConfig, shard: Shard) -> None:
        self.config = config
        self.shard = shard
        self.layout = Layout()
        self.buffers: dict[str, Buffer] = {}
        self.kv_caches: dict[str, AttentionSpec] = {}
        self.states: dict[str, Block] = {}  # of one sequence
        cached = [layer.attention for layer in config.layers if layer.attention and not layer.attention.is_kv_shared]
        self.cache_groups = CacheGroups([shard.attention(spec) for spec in cached], config.max_positions)

    @abstractmethod
    def forward(self, ctx: ForwardContext) -> None:
        """Runs the layers on every row, which fills the KV caches."""

    @abstractmethod
    def compute_logits(self, ctx: ForwardContext) -> None:
        """Fills the logits of the rows that need them, after `forward`. Its ops cover only `batch.output_rows`."""

    def begin_step(self, host: HostBatch) -> None:  # noqa: B027
        """Shows a model with states of its own the step that `forward` runs next. The steps before it have run."""

    def free_states(self, states: Iterable[int]) -> None:  # noqa: B027
        """Drops those of these states that the model holds. A sleep frees all of them."""

    @property
    def has_own_states(self) -> bool:
        return bool(self.own_state_bytes or self.own_state_bytes_per_token)

    @cached_property
    def attention_specs(self) -> tuple[AttentionSpec, ...]:
        """The distinct kinds of attention that this rank runs. A step is planned and recorded for these."""
        return tuple(dict.fromkeys(self.kv_caches.values()))

    def add_kv_cache(self, name: str, spec: AttentionSpec) -> AttentionSpec:
        """Declares a paged cache for this rank's heads, which a block then finds as `ctx.kv_caches[name]`.

        Returns the spec with its cache group, which the ops must be given. A later layer that attends to this cache
        declares none, and takes the same group.
        """
        assert name not in self.kv_caches, name
        self.kv_caches[name] = replace(spec, cache_group=self.cache_groups.take_group(spec))
        return self.kv_caches[name]

    def add_state(self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> None:
        """Declares this rank's part of a sequence's recurrent state, which a block then finds as `ctx.states[name]`.

        `batch.run_table` says which of them a step reads and writes. One that no run has left holds any bits.
        """
        assert name not in self.states, name
        self.states[name] = (shape, dtype)

    def add_buffers(self, **buffers: Buffer | int) -> None:
        """Declares buffers, each by its width or in full. Blocks that give one name share the widest."""
        for name, buffer in buffers.items():
            wanted = Buffer(buffer) if isinstance(buffer, int) else buffer
            if name not in self.buffers or wanted.width >= self.buffers[name].width:
                self.buffers[name] = wanted

    def add_linear(
        self,
        parameter: str,
        name: str,
        shape: tuple[int, int],
        rows: range | None = None,
        columns: range | None = None,
        bias: bool = False,
    ) -> None:
        """Declares the checkpoint's weight `name` as the next rows of `parameter`, which `ctx.linear` runs.

        `shape` is the whole weight's. A column-parallel layer gives this rank's `rows`, and a row-parallel one its
        `columns`. The weight can take a LoRA adapter.
        """
        self.layout.add(parameter, name, shape, rows, columns)
        self.layout.adaptable[name] = shape
        if bias:
            self.layout.add(f"{parameter}_bias", name.removesuffix("weight") + "bias", shape[:1], rows)
