"""Sampling masks, which can hold most of the vocabulary for every token, and so are kept as arrays."""

import copy
from array import array
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import msgspec

from rollout.protocol.errors import InvalidRequest

if TYPE_CHECKING:
    import numpy as np

ID_BYTES = 4


class SamplingMask(msgspec.Struct):
    """For each token of a sample, the ids that the filters kept. It reads as a list of lists of ints."""

    data: bytearray = msgspec.field(default_factory=bytearray)  # the ids of all rows, as little-endian int32
    ends: list[int] = []  # where each row ends, counted in ids

    @classmethod
    def of(cls, rows: Iterable[Iterable[int]]) -> "SamplingMask":
        """Returns the mask of these rows. A program may have put lists, such as a slice, in a mask's place."""
        if isinstance(rows, SamplingMask):
            return rows
        mask = cls()
        try:
            for row in rows:
                mask.append(row)
        except OverflowError:
            raise InvalidRequest("sampling_mask has a number that is too large for a token id") from None
        return mask

    def tolist(self) -> list[list[int]]:
        return list(self)

    def numpy(self) -> tuple["np.ndarray", "np.ndarray"]:
        """Returns all ids as int32, and offsets such that row `i` is `ids[offsets[i] : offsets[i + 1]]`."""
        import numpy as np

        return np.frombuffer(self.data, "<i4").copy(), np.array([0, *self.ends])

    @property
    def is_consistent(self) -> bool:
        """Whether the rows divide the data, which those from a caller may not."""
        offsets = [0, *self.ends]
        return offsets == sorted(offsets) and offsets[-1] * ID_BYTES == len(self.data)

    def append(self, row: bytes | Iterable[int]) -> None:
        """Adds a row, given as ids or as their bytes."""
        self.data += array("i", row)
        self.ends.append(len(self.data) // ID_BYTES)

    def extend(self, rows: Iterable[Iterable[int]]) -> None:
        more = SamplingMask.of(rows)
        start = len(self.data) // ID_BYTES
        self.data += more.data
        self.ends += [start + end for end in more.ends]

    def truncate(self, length: int) -> None:
        """Keeps the first `length` rows."""
        del self.ends[length:]
        del self.data[self._start(len(self)) * ID_BYTES :]

    def copy(self) -> Self:
        return type(self)(self.data[:], self.ends[:])

    def _start(self, row: int) -> int:
        return self.ends[row - 1] if row else 0

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]
        return array("i", self.data[self._start(row) * ID_BYTES : self.ends[row] * ID_BYTES]).tolist()

    def __iter__(self) -> Iterator[list[int]]:
        return (self[row] for row in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SamplingMask):
            return self.ends == other.ends and self.data == other.data
        return isinstance(other, list) and self.tolist() == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def with_masks_as_lists(message: Any) -> Any:
    """Returns a message for JSON, in which the masks of its samples, deltas or turns will be written as lists."""
    for field in ("samples", "deltas", "turns"):
        if completions := getattr(message, field, None):
            message = copy.copy(message)
            setattr(message, field, [_with_mask_as_lists(completion) for completion in completions])
    return message


def _with_mask_as_lists(completion: Any) -> Any:
    if not isinstance(completion.sampling_mask, SamplingMask):
        return completion
    # Row by row, since as Python ints a whole mask would take ten times its size.
    rows = b",".join(map(msgspec.json.encode, completion.sampling_mask))
    completion = copy.copy(completion)
    completion.sampling_mask = msgspec.Raw(b"[%b]" % rows)
    return completion
