"""What sleep, wake and a sync do to one rank's memory."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import torch

from rollout.distributed.tp_group import TPGroup
from rollout.kernels.memory import Arena, arena_bytes
from rollout.kernels.paged_memory import DevicePages
from rollout.kernels.streams import wait_for_stream
from rollout.protocol.errors import InvalidState
from rollout.protocol.executor import (
    AbortWrite,
    BeginWrite,
    CommitWrite,
    CopyBase,
    FreePolicy,
    GrowCache,
    GrowIfAlone,
    LendPages,
    MemoryChange,
    RecordGraphs,
    ReleaseMemory,
    RestoreMemory,
    ShrinkCache,
    StageApart,
)
from rollout.protocol.outputs import WeightChange
from rollout.protocol.policies import LIVE
from rollout.weights.layout import WeightSet, weight_blocks
from rollout.weights.store import WeightStore
from rollout.worker import hardware
from rollout.worker.cache_growth import CacheGrowth, GpuMemory
from rollout.worker.model_runner import ModelRunner

_MOST_BYTES_APART = 256 << 20  # tensors that are staged apart take this from the GPU's headroom
_LEAST_FREE_BYTES = 512 << 20  # that named policies leave, for the graphs that they need and for a sync's buckets


class MemoryManager:
    """Releases, restores and grows a rank's memory, and begins, commits and aborts its store's transaction.

    It runs on the worker's main thread, between steps. Every rank makes the same changes in the same order.
    """

    def __init__(
        self,
        runner: ModelRunner,
        store: WeightStore,
        tp_group: TPGroup | None,
        growth: CacheGrowth | None = None,
        local_ranks: int = 1,
    ) -> None:
        self.num_parts_offloaded = 0  # shows the watchdog that a long sleep advances
        self._runner = runner
        self._store = store
        self._tp_group = tp_group
        self._growth = growth
        self._local_ranks = local_ranks
        self._pages = runner.kv_memory
        self._least_pages = self._pages.num_pages
        self._buffers_released = False
        self._staged_apart: WeightSet | None = None  # the open sync's few tensors, if it borrows no pages

    @property
    def num_kv_pages(self) -> int:
        """The pages of the KV cache that have memory. All ranks have as many."""
        return self._pages.num_pages

    @property
    def needs_recording(self) -> bool:
        """Whether the graphs are stale, and the buffers are there to record new ones on."""
        return self._runner.has_stale_graphs and not self._buffers_released

    def measure_change(self) -> WeightChange | None:
        """Returns how much the commit that has just been made has changed this rank's weights."""
        return self._store.measure_change()

    def apply(self, change: MemoryChange) -> bool:
        """Makes a change and waits for all ranks. Returns False if it has left any rank's live weights half written."""
        assert not self._runner.pending_steps
        store = self._store
        is_intact = True
        match change:
            case ReleaseMemory():
                self._sleep(change.keep_weights)
            case RestoreMemory(weights_only=True):
                self._restore([store.live.arena])
            case RestoreMemory():
                self._wake()
            case GrowIfAlone():
                self._grow_if_alone()
            case ShrinkCache():
                self._runner.clear_page_tables()
                self._pages.resize(self._least_pages)
            case GrowCache():
                assert self._growth
                self._grow(self._growth)
            case BeginWrite():
                self._begin(change)
            case CopyBase():
                self._copy_base(change.policy)
            case LendPages():
                self._lend_pages()
            case StageApart():
                self._stage_apart(change.names)
            case CommitWrite():
                store.commit(change.bases)
            case AbortWrite():
                is_intact = self._on_all_ranks(store.abort())
                store.keep_policies(store.named_bases.by_policy if is_intact else change.bases_if_spoiled)
            case FreePolicy():
                store.keep_policies(change.bases)
            case RecordGraphs():
                self._runner.record_graphs()
        if not store.transaction and not store.named_bases.copy:
            self._free_staged_memory()
        wait_for_stream(self._runner.ops.device)
        self._on_all_ranks(True)
        return is_intact

    def _begin(self, begin: BeginWrite) -> None:
        store = self._store
        live_ranks = store.adapters[LIVE].lora_ranks if LIVE in store.adapters else {}
        lora_ranks = live_ranks if begin.is_snapshot else begin.lora_ranks
        if begin.policy == LIVE:
            self._restore([store.live.arena, *self._staged_arenas()] if begin.staged else [store.live.arena])

        def open_sync() -> None:
            if begin.is_snapshot:
                store.begin_snapshot(begin.policy)
            else:
                store.begin(begin.staged, begin.may_round, lora_ranks, begin.policy)

        if not lora_ranks:
            open_sync()
            return
        num_bytes = store.adapter_bytes(lora_ranks) + self._runner.loras.most_buffer_bytes(lora_ranks)
        if begin.policy != LIVE:
            num_bytes += _LEAST_FREE_BYTES
        elif lora_ranks == live_ranks:  # it has its buffer, and usually its memory from the sync before
            num_bytes = 0
        self._allocate("the adapter", num_bytes, open_sync, store.abort)

    def _copy_base(self, policy: int) -> None:
        store = self._store
        source = store.base_of(policy).arena
        self._restore([source])
        what = "the weights that named policies keep as they are" if policy == LIVE else "a policy's own weights"
        self._allocate(what, source.bytes.nbytes + _LEAST_FREE_BYTES, partial(store.copy_base, policy), store.drop_copy)

    def _allocate(self, what: str, least_free: int, allocate: Callable[[], None], undo: Callable[[], object]) -> None:
        """Allocates on every rank, or else on none and raises. It looks first, as running out kills a CPU's rank."""
        free = self._least_of_ranks(hardware.free_bytes(self._runner.ops.device, self._local_ranks))
        fits = least_free <= free
        try:
            if fits:
                allocate()
        except torch.OutOfMemoryError:
            fits = False
        if not self._on_all_ranks(fits):
            undo()
            raise InvalidState(
                f"There is no memory for {what}: a rank has only {free / 2**30:.2f} GiB free. Nothing was changed. "
                "Drop a named policy, or start the engine with a lower kv_cache_tokens or a higher tp_size"
            )

    def _lend_pages(self) -> None:
        assert isinstance(self._pages, DevicePages) and self._store.staged
        self._restore([], self._pages.num_lendable_pages)  # they have no memory if the rank is asleep
        self._pages.clear_lendable()  # the padding of weights has to be zeros
        self._store.staged.has_memory = True

    def _stage_apart(self, names: list[str]) -> None:
        ops = self._runner.ops
        layout = self._store.layout_of(names)
        if not layout.parameters:
            return
        if arena_bytes(weight_blocks(layout, ops)) <= _MOST_BYTES_APART:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._staged_apart = WeightSet(layout, ops)
        if not self._on_all_ranks(self._staged_apart is not None):
            self._free_staged_apart()
            raise InvalidState("These tensors are too large to be staged apart")
        assert self._store.transaction and self._staged_apart
        self._store.transaction.target = self._staged_apart

    def _free_staged_apart(self) -> None:
        if self._staged_apart:
            self._staged_apart.arena.release()  # dropping it would free nothing, since buckets keep plans into it
            self._staged_apart = None

    def _free_staged_memory(self) -> None:
        """Returns what a sync has used: to the KV cache or, while the rank is asleep, to the device."""
        self._free_staged_apart()
        staged = self._store.staged
        if isinstance(self._pages, DevicePages) and self._pages.num_lendable_pages and staged and staged.has_memory:
            staged.has_memory = False
            # As KV, a weight's bytes may be NaN, which a masked score of 0 does not cancel.
            self._pages.clear_lendable()
        if self._buffers_released:
            self._pages.resize(0)
            for arena in self._staged_arenas():
                arena.release()
            for arena in self._store.named_arenas:
                self._offload(arena)
            torch.cuda.empty_cache()  # torch still holds the memory of past broadcasts and activations

    def _sleep(self, keep_weights: bool) -> None:
        if self._growth and not self._buffers_released:
            self._growth.note(self._gpu_memory())
        self._buffers_released = True
        self._runner.release()
        if keep_weights:
            self._offload(self._store.live.arena)
        else:
            self._store.live.arena.release()

    def _offload(self, arena: Arena) -> None:
        # Pinning host memory can take minutes. Ranks go part by part together, so that none seems to stand still.
        while not self._on_all_ranks(arena.offload_part()):
            self.num_parts_offloaded += 1
        arena.release(keep_contents=True)

    def _wake(self) -> None:
        if not self._buffers_released:
            return
        others = [*self._staged_arenas(), *self._store.named_arenas]
        self._restore([self._store.live.arena, self._runner.arena, *others], self._least_pages)
        self._buffers_released = False
        if self._growth:  # an engine that sleeps is not in its trainer's way
            self._grow(self._growth)

    def _grow_if_alone(self) -> None:
        assert self._growth
        memory = self._gpu_memory()
        self._growth.note(memory)
        if self._on_all_ranks(self._growth.is_alone(memory)):
            self._grow(self._growth)

    def _grow(self, growth: CacheGrowth) -> None:
        """Takes the pages that fit on every rank. If another process takes that memory first, the cache stays as is."""
        earlier_pages = self._pages.num_pages
        num_pages = self._least_of_ranks(growth.pages_that_fit(earlier_pages, self._gpu_memory()))
        if not self._on_all_ranks(self._pages.resize(num_pages)):
            self._pages.resize(earlier_pages)

    def _gpu_memory(self) -> GpuMemory:
        """Measures the GPU's memory. The rank must be awake."""
        device = self._runner.ops.device
        free, total = torch.cuda.mem_get_info(device)
        arenas = [self._store.live.arena, self._runner.arena, *self._store.named_arenas]
        if copy := self._store.named_bases.copy:
            arenas.append(copy.arena)
        own = sum(arena.bytes.nbytes for arena in arenas)
        own += self._pages.device_bytes + torch.cuda.memory_reserved(device)
        return GpuMemory(free, others=max(0, total - free - own))

    def _restore(self, arenas: Sequence[Arena], num_pages: int = 0) -> None:
        """Maps these arenas and at least this many KV pages on every rank, or changes nothing and raises."""
        earlier_pages = self._pages.num_pages
        pages_fit = self._pages.resize(max(earlier_pages, num_pages))
        if not Arena.restore(arenas, lambda arenas_fit: self._on_all_ranks(arenas_fit and pages_fit)):
            self._pages.resize(earlier_pages)
            raise InvalidState(
                "The engine stays asleep, because the GPU has no room for the memory that it gave up. "
                "Free some in the trainer, call torch.cuda.empty_cache() there, and try again"
            )

    def _staged_arenas(self) -> list[Arena]:
        return [self._store.staged.arena] if self._store.staged else []

    def _on_all_ranks(self, holds: bool) -> bool:
        """Returns whether something holds on every rank. It is also a barrier."""
        return bool(self._least_of_ranks(holds))

    def _least_of_ranks(self, value: int) -> int:
        return self._tp_group.all_reduce_min(value) if self._tp_group else value
