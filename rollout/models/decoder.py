"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from functools import partial
from typing import Protocol

from torch import Tensor

from rollout.kernels.interface import Batch, Ops, RowCount, Weight
from rollout.models.config import ModelConfig
from rollout.models.sharding import Shard


class Peers(Protocol):
    """The ranks that hold the rest of the model."""

    def sum(self, rows: RowCount, x: Tensor) -> None: ...

    def join_columns(self, rows: RowCount, x: Tensor, parts: list[range]) -> None:
        """Each rank has its part at the start of its rows. Afterwards all have whole rows."""


def activation_widths(config: ModelConfig, shard: Shard) -> dict[str, int]:
    """The buffers that `Decoder` works in, each with a row for every token of a step."""
    heads, hidden, mlp = shard.heads, config.hidden_size, len(shard.mlp_rows)
    return {
        **dict.fromkeys(("residual", "normed", "update"), hidden),
        "qkv": (heads.query + 2 * heads.kv) * heads.size,
        "attended": heads.query * heads.size,
        "gate_up": 2 * mlp,
        "gated": mlp,
    }


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        ops: Ops,
        peers: Peers | None,
        activations: Mapping[str, Tensor],
        cos_sin: Tensor,
    ) -> None:
        self.config, self.shard, self.ops, self.peers = config, shard, ops, peers
        self.activations, self.cos_sin = activations, cos_sin

    def forward(self, weights: Mapping[str, Weight], batch: Batch, caches: Tensor, logits: Tensor) -> None:
        """Fills `caches` [layers, pages, values] for every row, and `logits` [outputs, vocabulary]."""
        ops, eps, rows, heads = self.ops, self.config.norm_eps, batch.rows, self.shard.heads
        residual, normed, update, qkv, attended, gate_up, gated = self.activations.values()

        def linear(name: str, x: Tensor, out: Tensor) -> None:
            ops.linear(rows, x, weights[name], weights.get(f"{name}_bias"), out)

        def linear_summed(name: str, x: Tensor) -> None:
            ops.linear(rows, x, weights[name], None if self.shard.rank else weights.get(f"{name}_bias"), update)
            self._sum(rows, update)

        ops.embed(batch, weights["embedding"], self.shard.vocab_rows[self.shard.rank].start, residual)
        self._sum(rows, residual)
        for layer, window in enumerate(self.config.windows):
            ops.add_rms_norm(rows, residual, update if layer else None, weights[f"{layer}.attention_norm"], eps, normed)
            linear(f"{layer}.qkv", normed, qkv)
            norms = (weights[f"{layer}.q_norm"], weights[f"{layer}.k_norm"]) if self.config.qk_norm else None
            ops.rotate_and_store(batch, heads, qkv, norms, eps, self.cos_sin, caches[layer])
            ops.attend(batch, heads, qkv, caches[layer], window, attended)
            linear_summed(f"{layer}.output", attended)
            ops.add_rms_norm(rows, residual, update, weights[f"{layer}.mlp_norm"], eps, normed)
            linear(f"{layer}.gate_up", normed, gate_up)
            ops.silu_gate(rows, gate_up, gated)
            linear_summed(f"{layer}.down", gated)
        ops.add_rms_norm(rows, residual, update, weights["final_norm"], eps, normed)

        head = weights["embedding" if self.config.tied else "head"]
        ops.take_rows(batch.output_rows, normed, batch.output_sources, update)
        ops.linear(batch.output_rows, update, head, None, logits[:, : head.shape[0]])
        if self.peers:
            ops.call(partial(self.peers.join_columns, batch.output_rows, logits, self.shard.vocab_rows))

    def _sum(self, rows: RowCount, x: Tensor) -> None:
        if self.peers:
            self.ops.call(partial(self.peers.sum, rows, x))
