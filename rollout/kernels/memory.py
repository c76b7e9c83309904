"""Large allocations whose memory can be given back and taken again while the tensors in them stay valid."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 256
_HUGE_PAGE = 2 << 20

Block = tuple[tuple[int, ...], torch.dtype]


def _aligned_bytes(block: Block) -> int:
    shape, dtype = block
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def arena_bytes(blocks: Sequence[Block]) -> int:
    return sum(map(_aligned_bytes, blocks))


class Arena:
    """Zeroed tensors in one allocation. On CPU a page costs nothing until it is first written."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        self._size = arena_bytes(blocks)
        self._mapping: mmap.mmap | None = None
        self._host_copy: Tensor | None = None
        if device.type == "cpu":
            self._mapping = mmap.mmap(-1, self._size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
            self._bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)
        else:
            self._bytes = torch.zeros(self._size, dtype=torch.uint8, device=device)
        self.tensors: list[Tensor] = []
        offset = 0
        for shape, dtype in blocks:
            self.tensors.append(
                self._bytes[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            )
            offset += _aligned_bytes((shape, dtype))

    def release(self, keep_contents: bool = False) -> None:
        """Gives the memory back. Kept contents wait in host memory, which on CPU is where they already are."""
        if self._mapping is not None:
            if not keep_contents:
                self._mapping.madvise(mmap.MADV_DONTNEED)
            return
        storage = self._bytes.untyped_storage()
        if not keep_contents:
            self._host_copy = None
        elif storage.size():
            self._host_copy = self._bytes.cpu()
        storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Makes the tensors usable again: with their contents if those were kept, and otherwise as zeros."""
        storage = self._bytes.untyped_storage()
        if storage.size():
            return
        storage.resize_(self._size)
        if self._host_copy is None:
            self._bytes.zero_()
        else:
            self._bytes.copy_(self._host_copy)
            self._host_copy = None
