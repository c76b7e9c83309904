"""Decides how far one rank's KV cache may grow, from what else holds its GPU's memory."""

from dataclasses import dataclass
from typing import NamedTuple


class GpuMemory(NamedTuple):
    """A GPU's memory at one moment, in bytes."""

    free: int
    others: int  # neither in this rank's arenas nor in torch's allocator: other processes, and CUDA's own share


@dataclass
class CacheGrowth:
    """Owns what one rank has seen of the other users of its GPU. Its `MemoryManager` calls it."""

    page_bytes: int  # with the recurrent states that are added along with a page
    max_pages: int
    headroom: int  # the bytes that stay free
    alone_below: int  # the rank has the GPU to itself if `GpuMemory.others` is less
    _most_others: int = 0

    def note(self, memory: GpuMemory) -> None:
        """Remembers what others hold while this rank is awake. They may be asleep when it grows, and need it again."""
        self._most_others = max(self._most_others, memory.others)

    def is_alone(self, memory: GpuMemory) -> bool:
        return memory.others < self.alone_below

    def pages_that_fit(self, num_pages: int, memory: GpuMemory) -> int:
        """Returns the size that a cache of `num_pages` can grow to."""
        promised = max(0, self._most_others - memory.others)
        room = max(0, memory.free - self.headroom - promised)
        return min(self.max_pages, num_pages + room // self.page_bytes)
