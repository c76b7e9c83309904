"""Sampling under tensor parallelism, where the LM head leaves each rank some columns of every row of logits.

One all-to-all gives each rank every column of some rows instead: output i becomes row i // size of rank i % size. That
rule does not depend on how far a step is padded, so the host can follow it. Only results are gathered afterwards.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from rollout.distributed.tp_group import TPGroup
from rollout.kernels.batch import RowCount, to_device
from rollout.kernels.memory import Block
from rollout.kernels.ops import Ops
from rollout.models.sharding import Shard


def exchange_blocks(shard: Shard, vocab_size: int, ops: Ops, max_outputs: int) -> dict[str, Block]:
    """Returns the two buffers of the exchange. While its own values are dead, each holds the messages."""
    max_own_rows = -(-max_outputs // shard.tp_size)
    widest = max(map(len, shard.parts(vocab_size)))
    return {
        "logits": ((shard.tp_size * max_own_rows, ops.row_stride(widest)), torch.float32),
        "own_logits": ((max_own_rows, ops.row_stride(shard.tp_size * widest)), torch.float32),
    }


class _OwnRows(RowCount):
    """How many of a step's outputs are one rank's. It follows their count, and that count's padding."""

    def __init__(self, outputs: RowCount, shard: Shard) -> None:
        super().__init__(outputs.on_device.device)
        self._outputs = outputs
        self._shard = shard

    def __index__(self) -> int:
        return len(range(self._shard.rank, int(self._outputs), self._shard.tp_size))

    def update_device(self) -> None:
        """Derives the device's count from the device's count of outputs, so that a graph can hold this."""
        size = self._shard.tp_size
        self.on_device.copy_((self._outputs.on_device + (size - 1 - self._shard.rank)) // size)


class LogitsExchange:
    """Owns one rank's rows of logits and the tokens that it draws from them. The sampler calls it, on every rank."""

    def __init__(
        self, tp_group: TPGroup, shard: Shard, vocab_size: int, outputs: RowCount, buffers: Mapping[str, Tensor]
    ) -> None:
        self._tp_group = tp_group
        self._shard = shard
        self._outputs = outputs
        self._parts = shard.parts(vocab_size)
        self._head_buffer = buffers["logits"]
        self._own_buffer = buffers["own_logits"]
        self._results = torch.zeros(3, len(self._own_buffer), dtype=torch.int32, device=self._own_buffer.device)
        self.own_rows = _OwnRows(outputs, shard)
        self.own_logits = self._own_buffer[:, :vocab_size]
        self.own_tokens = self._results[0]
        self.own_results = self._results[1:].view(torch.float32)  # logprobs and entropies; one gather takes all three

    def own(self, values: np.ndarray) -> np.ndarray:
        """Returns this rank's entries of an array that has one for each output."""
        return np.ascontiguousarray(values[self._shard.rank :: self._shard.tp_size])

    def others(self, outputs: np.ndarray) -> np.ndarray:
        """Returns those of `outputs` that other ranks draw."""
        return outputs[outputs % self._shard.tp_size != self._shard.rank]

    def scatter_logits(self) -> None:
        """Fills `own_logits` from all ranks' LM heads, as part of the recorded step."""
        self.own_rows.update_device()
        num_outputs = int(self._outputs)
        if not num_outputs:
            return
        size = self._shard.tp_size
        most_rows = -(-num_outputs // size)
        widest = max(map(len, self._parts))
        num_values = size * most_rows * widest
        sent = self._own_buffer.view(-1)[:num_values].view(size, most_rows, widest)
        received = self._head_buffer.view(-1)[:num_values].view(size, most_rows, widest)

        by_row = self._head_buffer[: most_rows * size, :widest].unflatten(0, (most_rows, size))
        sent.copy_(by_row.transpose(0, 1))
        self._tp_group.all_to_all(sent, received)
        for columns, part in zip(self._parts, received, strict=True):
            self.own_logits[:most_rows, columns.start : columns.stop] = part[:, : len(columns)]

    def gather_draws(self, tokens: Tensor, results: Tensor) -> None:
        """Writes every output's token, logprob and entropy on every rank, as part of the recorded step."""
        if not int(self._outputs):
            return
        by_rank = self._tp_group.all_gather(self._results)  # [size, 3, own rows]
        by_output = by_rank.permute(1, 2, 0).flatten(1)[:, : len(tokens)]
        tokens.copy_(by_output[0])
        results.view(torch.int32).copy_(by_output[1:])

    def map_outputs(self, outputs: np.ndarray, compute: Callable[[np.ndarray], Tensor]) -> Tensor:
        """Returns a row for each of `outputs`, which its rank makes by calling `compute` on rows of `own_logits`."""
        size = self._shard.tp_size
        rows, ranks = np.divmod(outputs, size)
        most_rows = int(np.bincount(ranks).max())
        rows_by_rank = np.zeros((size, most_rows), np.int64)  # a rank with fewer repeats row 0, which nobody reads
        places = np.zeros(len(outputs), np.int64)
        for rank in range(size):
            (chosen,) = np.nonzero(ranks == rank)
            rows_by_rank[rank, : len(chosen)] = rows[chosen]
            places[chosen] = rank * most_rows + np.arange(len(chosen))
        gathered = self._tp_group.all_gather(compute(rows_by_rank[self._shard.rank]))
        return gathered.flatten(0, 1).index_select(0, to_device(places, gathered.device))
