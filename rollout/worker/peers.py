"""Collectives between the ranks of one engine."""

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.kernels.interface import RowCount
from rollout.weights.groups import join_group

_NEVER = 7 * 24 * 3600.0  # the front watches the ranks, and can tell a slow one from a stuck one


class RankGroup:
    def __init__(self, folder: str, rank: int, size: int, device: torch.device, deterministic: bool) -> None:
        self._size, self._device = size, device
        self._sums_in_order = deterministic or device.type == "cpu"
        self._group = join_group(dist.FileStore(f"{folder}/store", size), rank, size, device, "127.0.0.1", _NEVER)

    def _gather(self, part: Tensor) -> list[Tensor]:
        parts = [torch.empty(part.shape, dtype=part.dtype, device=part.device) for _ in range(self._size)]
        self._group.allgather([parts], [part.contiguous()]).wait()
        return parts

    def sum(self, rows: RowCount, x: Tensor) -> None:
        if self._sums_in_order:  # a ring's order depends on a value's place in the batch, and so would its last bit
            first, *others = self._gather(x[:rows])
            x[:rows] = sum(others, first)
        else:
            self._group.allreduce([x[:rows]], dist.AllreduceOptions()).wait()

    def join_columns(self, rows: RowCount, x: Tensor, parts: list[range]) -> None:
        if int(rows):
            for columns, part in zip(parts, self._gather(x[:rows, : max(map(len, parts))]), strict=True):
                x[:rows, columns.start : columns.stop] = part[:, : len(columns)]

    def least(self, value: int) -> int:
        """Also a barrier."""
        return min(map(int, self._gather(torch.tensor([value], device=self._device))))
