"""Cuts a stream of tensors into buckets of whole rows."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

ALIGNMENT = 64  # of offsets in bytes, and of the rows at which a tensor is cut
_MOST_VIEWS = 1 << 14  # that one bucket keeps


class Bucket:
    """Every sync of a model cuts it in the same way, and a view takes longer to make than a small tensor to copy."""

    def __init__(self, memory: Tensor) -> None:
        self.bytes = memory
        self._views: dict[tuple[int, torch.dtype, tuple[int, ...]], Tensor] = {}

    def values(self, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        if (view := self._views.get(key := (offset, dtype, shape))) is None:
            if len(self._views) == _MOST_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):  # or later syncs, outside it, could not write to the view
                view = self.bytes[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            self._views[key] = view
        return view


def buckets_in(slots: Tensor) -> list[Bucket]:
    return [Bucket(memory) for memory in slots]


class Cursor:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.filled = capacity, 0

    def place(self, rows: range, row_bytes: int) -> Iterator[tuple[range, int] | None]:
        """Yields runs of rows with their offsets, and None where the bucket is full and the next begins."""
        while rows:
            room = (self.capacity - self.filled) // row_bytes
            count = len(rows) if room >= len(rows) else room // ALIGNMENT * ALIGNMENT
            if not count and self.filled:
                yield None
                self.filled = 0
                continue
            count, offset = count or room, self.filled
            self.filled += -(-count * row_bytes // ALIGNMENT) * ALIGNMENT
            yield rows[:count], offset
            rows = rows[count:]
