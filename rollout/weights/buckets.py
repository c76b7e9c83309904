"""Cuts a stream of tensors into buckets of whole rows."""

from collections.abc import Iterator

ALIGNMENT = 64  # of offsets in bytes, and of the rows at which a tensor is cut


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
