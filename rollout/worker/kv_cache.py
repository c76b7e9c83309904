"""The tensors of a rank's KV pages and recurrent states, which follow from what the model's blocks declare."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rollout.kernels.batch import to_device
from rollout.kernels.memory import Block
from rollout.kernels.ops import Ops
from rollout.kernels.paged_memory import DevicePages, HostPages, PagedMemory, Pool
from rollout.models.base import Model
from rollout.scheduler.config import SchedulerConfig

_COPY_BYTES = 64 << 20  # a GPU copies pages through a temporary of this size


class _Place(NamedTuple):
    """Where a layer's pages lie among the caches of one width."""

    width: int
    cache: int
    part: int  # of that cache's page, which may hold several narrower ones
    page_values: int


class PageLayout:
    """Lays the cache groups over each other, since a page is used by only one of them at a time.

    Kernels take a layer's pages to lie back to back. So if k layers of a group share a wider page, each has a view in
    which the pool's page p is number k * p. That k is the group's entry in `page_factors`.
    """

    def __init__(self, model: Model, ops: Ops) -> None:
        self.places: dict[str, _Place] = {}
        self.page_factors: list[int] = []
        self._dtype = ops.compute_dtype
        self._num_caches: Counter[int] = Counter()  # by width

        widest = max(map(ops.page_values, model.attention_specs), default=0)
        for group in range(1 + len(model.cache_groups.windows)):
            sizes = {name: ops.page_values(spec) for name, spec in model.kv_caches.items() if spec.cache_group == group}
            distinct = set(sizes.values())
            factor = widest // min(distinct) if len(distinct) == 1 and widest % min(distinct) == 0 else 1
            self.page_factors.append(factor)
            num_placed: Counter[int] = Counter()
            for name, page_values in sizes.items():
                width = factor * page_values
                cache, part = divmod(num_placed[width], factor)
                num_placed[width] += 1
                self.places[name] = _Place(width, cache, part, page_values)
                self._num_caches[width] = max(self._num_caches[width], cache + 1)

    def blocks(self, num_pages: int) -> list[Block]:
        """Returns the memory to allocate: a [caches, num_pages, width] block for each width."""
        return [((count, num_pages, width), self._dtype) for width, count in self._num_caches.items()]

    def views(self, stacks: Sequence[Tensor]) -> dict[str, Tensor]:
        """Returns each layer's [pages, page_values] in the tensors of `blocks`."""
        by_width = {stack.shape[2]: stack for stack in stacks}
        return {
            name: by_width[place.width][place.cache].view(-1, place.page_values)[place.part :]
            for name, place in self.places.items()
        }


def _state_names(model: Model) -> Mapping[Block, list[str]]:
    names: dict[Block, list[str]] = {}
    for name, block in model.states.items():
        names.setdefault(block, []).append(name)
    return names


def state_blocks(model: Model, num_states: int) -> list[Block]:
    """Returns the memory to allocate: a [layers, num_states, values] block for each shape of state."""
    return [
        ((len(names), num_states, math.prod(shape)), dtype) for (shape, dtype), names in _state_names(model).items()
    ]


def _mapped_states(limits: SchedulerConfig, num_pages: int) -> int:
    """Returns how many states have memory beside this many pages. Asleep, a rank has at most those that it lends."""
    if num_pages >= limits.first_pages:
        return limits.states_at(num_pages)
    return limits.staging_states if num_pages else 0


def _copy(stacks: Sequence[Tensor], copies: Sequence[tuple[int, int]]) -> None:
    """Copies each source to its target, along the second dimension of every stack. Nothing may be both."""
    if not stacks or not copies:
        return
    if stacks[0].is_cpu:
        for source, target in copies:
            for stack in stacks:
                stack[:, target] = stack[:, source]
        return
    # Batches save a launch for each, since a step may fork a thousand pages and a sync may move several thousand.
    pairs = to_device(np.array(copies, np.int64), stacks[0].device)
    for stack in stacks:
        batch_size = max(1, _COPY_BYTES // stack[:, 0].nbytes)
        for batch in pairs.split(batch_size):
            sources, targets = batch.unbind(1)
            stack.index_copy_(1, targets, stack[:, sources])


class KVCache:
    """Owns one rank's KV pages and recurrent states, for the model runner's thread. The scheduler gives them out.

    Caches of one size share a tensor, so that one op copies a page or a state in all of them.
    """

    def __init__(self, model: Model, ops: Ops, limits: SchedulerConfig) -> None:
        """Allocates them at the size that the cache starts with."""
        layout = PageLayout(model, ops)
        page_blocks = layout.blocks(limits.pages)
        pools = [
            Pool(page_blocks, lambda num_pages: num_pages, limits.staging_pages),
            Pool(state_blocks(model, limits.states), partial(_mapped_states, limits), limits.staging_states),
        ]
        self.memory: PagedMemory
        if ops.is_cuda and any(pool.blocks for pool in pools):
            self.memory = DevicePages(pools, ops.device, limits.first_pages)
        else:
            self.memory = HostPages(pools, limits.first_pages)
        self._num_pages = limits.pages
        self._page_stacks = self.memory.tensors[: len(page_blocks)]
        self._state_stacks = self.memory.tensors[len(page_blocks) :]

        self.page_factors = layout.page_factors
        self.by_name = layout.views(self._page_stacks)
        self.states: dict[str, Tensor] = {}  # each [num_states, *declared shape]
        for stack, ((shape, _), names) in zip(self._state_stacks, _state_names(model).items(), strict=True):
            self.states.update(zip(names, stack.unflatten(2, shape), strict=True))

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copies each source page to its target page, in every layer. It skips the pages that have no KV."""
        _copy(self._page_stacks, [copy for copy in copies if copy[0] < self._num_pages])

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copies each source state to its target state, in every layer."""
        _copy(self._state_stacks, copies)
