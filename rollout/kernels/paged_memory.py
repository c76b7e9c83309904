"""Memory for a paged cache. On a GPU it can grow at fixed addresses, and its first pages have a second address."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.kernels.granules import GRANULE_BYTES, whole_granules
from rollout.kernels.memory import Arena, Block


class Pool(NamedTuple):
    """Tensors of shape [caches, entries, values] that grow together. An entry is a KV page or a recurrent state."""

    blocks: Sequence[Block]
    entries_at: Callable[[int], int]  # how many of the first entries have memory, given the number of KV pages
    num_lendable: int


class PagedMemory(Protocol):
    """The tensors of some pools, in order. Only the entries that go with `num_pages` may be touched."""

    tensors: list[Tensor]
    num_pages: int

    @property
    def device_bytes(self) -> int:
        """The memory that it holds on a GPU."""

    def resize(self, num_pages: int) -> bool:
        """Adds zeroed pages, or goes back to an earlier size. If they do not fit, it only returns False."""


class HostPages:
    """The CPU's `PagedMemory`. It has all of its pages or none."""

    device_bytes = 0

    def __init__(self, pools: Sequence[Pool], num_pages: int) -> None:
        self._arena = Arena([block for pool in pools for block in pool.blocks], torch.device("cpu"))
        self.tensors = self._arena.tensors
        self.num_pages = num_pages

    def resize(self, num_pages: int) -> bool:
        if not num_pages:
            self._arena.release()
        self.num_pages = num_pages
        return True


def slack_bytes(page_blocks: Sequence[Block]) -> int:
    """Returns the most memory that a `DevicePages` loses by mapping each cache in whole granules."""
    return GRANULE_BYTES * sum(num_caches for (num_caches, _, _), _ in page_blocks)


class _Cache(NamedTuple):
    """Where one cache lies, in bytes."""

    pool: Pool
    entry_bytes: int
    offset: int  # among all caches
    lendable_bytes: int  # at its start
    lendable_offset: int  # of those, in `DevicePages.lendable`


class _Mapping(NamedTuple):
    """One physical allocation."""

    added_to: int  # the number of pages that there were before it was made
    size: int
    addresses: list[int]


class DevicePages:
    """A GPU's `PagedMemory`. It owns addresses for all the entries of its pools, and memory for the first of them.

    The first `num_lendable` entries of every cache are mapped a second time, back to back, as `lendable`. That gives a
    borrower one contiguous range, although each cache has only a part of it. CUDA allows such aliases as long as an
    operation on one has ended before an operation on the other begins. One thread at a time may resize it.
    """

    def __init__(self, pools: Sequence[Pool], device: torch.device, num_pages: int) -> None:
        """The first pool is that of the KV pages."""
        from rollout.kernels.cuda import driver

        self.num_lendable_pages = pools[0].num_lendable
        self._pools = [pool for pool in pools for _ in pool.blocks]  # by tensor
        blocks = [block for pool in pools for block in pool.blocks]
        self._driver = driver
        self._device = device
        self._caches: list[_Cache] = []
        self._mappings: list[_Mapping] = []
        block_sizes = []
        size = 0
        lendable_size = 0
        for pool, ((num_caches, max_entries, entry_values), dtype) in zip(self._pools, blocks, strict=True):
            entry_bytes = entry_values * dtype.itemsize
            stride = whole_granules(max_entries * entry_bytes)
            lendable_bytes = pool.num_lendable * entry_bytes // GRANULE_BYTES * GRANULE_BYTES
            block_sizes.append(num_caches * stride)
            for _ in range(num_caches):
                self._caches.append(_Cache(pool, entry_bytes, size, lendable_bytes, lendable_size))
                size += stride
                lendable_size += lendable_bytes
        self._address = driver.reserve_addresses(size + lendable_size, device)
        self._lendable_address = self._address + size

        self.num_pages = 0
        self._map(num_pages)  # first, since torch asks the driver which device an address is on
        everything = driver.view(self._address, size + lendable_size, device)
        *parts, self.lendable = everything.split([*block_sizes, lendable_size])
        self.tensors: list[Tensor] = []
        for part, ((num_caches, max_entries, entry_values), dtype) in zip(parts, blocks, strict=True):
            caches = part.view(dtype).view(num_caches, -1)[:, : max_entries * entry_values]
            self.tensors.append(caches.view(num_caches, max_entries, entry_values))
        self._clear_added(num_pages)
        self.num_pages = num_pages

    @property
    def device_bytes(self) -> int:
        return sum(mapping.size for mapping in self._mappings)

    def resize(self, num_pages: int) -> bool:
        if num_pages <= self.num_pages:
            self._unmap_beyond(num_pages)
        else:
            try:
                self._map(num_pages)
            except torch.OutOfMemoryError:
                self._unmap_beyond(self.num_pages)
                return False
            self._clear_added(num_pages)
        self.num_pages = num_pages
        return True

    def clear_lendable(self) -> None:
        """Fills the entries that can be lent with zeros, in stream order."""
        for pool, tensor in zip(self._pools, self.tensors, strict=True):
            tensor[:, : pool.num_lendable].zero_()

    def _clear_added(self, num_pages: int) -> None:
        for pool, tensor in zip(self._pools, self.tensors, strict=True):
            tensor[:, pool.entries_at(self.num_pages) : pool.entries_at(num_pages)].zero_()

    def _map(self, num_pages: int) -> None:
        for cache in self._caches:
            start = whole_granules(cache.pool.entries_at(self.num_pages) * cache.entry_bytes)
            stop = whole_granules(cache.pool.entries_at(num_pages) * cache.entry_bytes)
            # The driver maps only whole allocations, so none may straddle the end of the lendable part.
            self._map_range(cache, start, min(stop, cache.lendable_bytes))
            self._map_range(cache, max(start, cache.lendable_bytes), stop)

    def _map_range(self, cache: _Cache, start: int, stop: int) -> None:
        if start >= stop:
            return
        addresses = [self._address + cache.offset + start]
        if start < cache.lendable_bytes:
            addresses.append(self._lendable_address + cache.lendable_offset + start)
        self._driver.map_memory(addresses, stop - start, self._device)
        self._mappings.append(_Mapping(self.num_pages, stop - start, addresses))

    def _unmap_beyond(self, num_pages: int) -> None:
        while self._mappings and self._mappings[-1].added_to >= num_pages:
            mapping = self._mappings.pop()
            self._driver.unmap_memory(mapping.addresses, mapping.size, self._device)
