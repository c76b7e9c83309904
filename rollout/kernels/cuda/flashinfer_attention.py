"""Attention by FlashInfer, on the same cache layout as the Triton kernel.

A decode step is a cascade of two levels: a prefill wrapper reads each group's prefix, and a decode wrapper each row's
own positions. `MultiLevelCascadeAttentionWrapper` would not do in a graph. It merges every row, though some share
nothing, and on Hopper it gives a row's own positions to a kernel that reads them once for each query head.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch, to_device, upload
from rollout.kernels.cuda.prefix_tree import SharingRules, Span, find_spans
from rollout.kernels.specs import AttentionSpec

_MIN_WORKSPACE_BYTES = 256 << 20
_DECODE_TILE = 16  # the queries of FlashInfer's tiles
_PREFILL_TILE = 128
_PLAN_BYTES = 256 << 10  # for a wrapper of a graph, which needs under 32 bytes a tile and would take 8 MiB
_ONE_LEVEL = 2**30


def _max_requests(graph_rows: int) -> int:
    """Returns the size of a graph's shared level. Each of its requests costs workspace, even when it has no rows."""
    return min(graph_rows, graph_rows // 8 + 3)


def _indptr(counts: np.ndarray) -> Tensor:
    return torch.from_numpy(np.concatenate([[0], np.cumsum(counts)]).astype(np.int32))


def _request_edges(groups: np.ndarray, num_rows: int) -> np.ndarray:
    """Returns the rows at which the shared level's requests start and end. Rows between groups make a request too."""
    first_rows = groups[:, Span.FIRST_ROW]
    return np.unique(np.concatenate([[0, num_rows], first_rows, first_rows + groups[:, Span.NUM_ROWS]]))


def _groups_that_fit(groups: np.ndarray, num_rows: int, max_requests: int) -> np.ndarray:
    """Returns all groups if their requests fit, and otherwise those that save the most reading."""
    if len(_request_edges(groups, num_rows)) - 1 <= max_requests:
        return groups
    saved = (groups[:, Span.NUM_ROWS] - 1) * groups[:, Span.STOP]
    best: np.ndarray = groups[np.argsort(-saved, kind="stable")[: (max_requests - 1) // 2]]
    return best


class FlashInferAttention:
    """Runs decode steps in graphs, whether or not their rows share prefixes. Other steps run eagerly.

    It owns FlashInfer's wrappers and the plan of the next step. `workspace` holds partial outputs, and only during a
    `run`, so others may use it in between. The model runner's thread runs it.
    """

    def __init__(self, batch: Batch, spec: AttentionSpec, dtype: torch.dtype, workspace: Tensor) -> None:
        import flashinfer

        self._flashinfer = flashinfer
        self._dtype = dtype
        self._device = batch.tokens.device
        self._sizes = (spec.num_heads, spec.num_kv_heads, spec.head_dim, PAGE_TOKENS)
        group = spec.num_heads // spec.num_kv_heads
        self._sharing = SharingRules(max(1, _PREFILL_TILE // group), state_cost=group, start_multiple=_ONE_LEVEL)
        self._workspace = workspace
        self._own_pages = self._zeros(batch.page_table.numel())
        self._shared_pages = self._zeros(batch.page_table.numel())
        self._num_kv_heads = spec.num_kv_heads
        self._has_prefix = self._zeros(len(batch.tokens) * spec.num_kv_heads, torch.bool)  # of each row's KV heads
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD")
        self._cascades: dict[int | None, tuple[Any, Any]] = {}  # the two levels' wrappers, by the rows of their graph
        self._own_level: Any = None  # the wrappers of the next step
        self._shared_level: Any = None
        self._num_rows = 0  # of that step, with padding
        self._last_plan_copied = torch.cuda.Event() if self._device.type == "cuda" else None

    @staticmethod
    def workspace_bytes(spec: AttentionSpec, max_graph_rows: int, num_sms: int) -> int:
        """Returns the room for a float32 output and a norm for each query of the most tiles that a launch may have."""
        group = spec.num_heads // spec.num_kv_heads
        num_queries = max_graph_rows * group
        decode_tile = _DECODE_TILE if group <= _DECODE_TILE else _PREFILL_TILE
        decode_tiles = -(-num_queries // decode_tile) + max_graph_rows
        prefill_tiles = -(-num_queries // _PREFILL_TILE) + _max_requests(max_graph_rows)
        split_tiles = 2 * num_sms // spec.num_kv_heads
        padded_queries = max(decode_tiles * decode_tile, max(prefill_tiles, split_tiles) * _PREFILL_TILE)
        num_values = spec.num_heads * padded_queries * (spec.head_dim + 2)
        return max(_MIN_WORKSPACE_BYTES, num_values * torch.float32.itemsize)

    def _zeros(self, size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self._device)

    def plan(self, host: HostBatch, graph_rows: int | None) -> bool:
        """Plans the next step. Returns whether it can run in the graph of `graph_rows`."""
        if self._last_plan_copied:  # a wrapper plans in one pinned buffer, which the GPU copies in its own time
            self._last_plan_copied.synchronize()
        first_rows = np.flatnonzero(np.diff(host.slots, prepend=-1))
        is_decode = len(first_rows) == len(host.slots)
        if is_decode:
            self._plan_decode(host, graph_rows)
        else:
            self._plan_prefill(host, first_rows)
        if self._last_plan_copied:
            self._last_plan_copied.record()
        return is_decode and graph_rows is not None

    def _plan_prefill(self, host: HostBatch, first_rows: np.ndarray) -> None:
        sizes = np.diff(first_rows, append=len(host.slots))
        pages = self._pages(host, host.slots[first_rows], 0, host.positions[first_rows + sizes - 1] + 1)
        self._prefill.plan(_indptr(sizes), *pages, *self._sizes, causal=True, q_data_type=self._dtype)
        self._own_level = self._prefill
        self._shared_level = None
        self._num_rows = len(host.slots)

    def _plan_decode(self, host: HostBatch, graph_rows: int | None) -> None:
        num_rows = graph_rows or len(host.slots)
        spans = find_spans(host, self._sharing)
        groups = spans[spans[:, Span.IS_SHARED] == 1]
        if graph_rows:
            groups = _groups_that_fit(groups, num_rows, _max_requests(graph_rows))
        prefix_lengths = np.zeros(num_rows, np.int32)
        for first_row, size, _, stop, *_ in groups.tolist():
            prefix_lengths[first_row : first_row + size] = stop

        # Padding reads one position of a running sequence, since the pages of an idle slot may not be mapped.
        padding = (0, num_rows - len(host.slots))
        slots = np.pad(host.slots, padding, constant_values=host.slots[0] if len(host.slots) else 0)
        stops = np.pad(host.positions + 1, padding, constant_values=1)
        self._num_rows = num_rows
        self._own_level, self._shared_level = self._cascade(graph_rows)
        self._own_level.plan(*self._pages(host, slots, prefix_lengths, stops), *self._sizes, q_data_type=self._dtype)
        if num_rows == 1 or not (graph_rows or len(groups)):
            self._shared_level = None
            return

        edges = _request_edges(groups, num_rows)
        if graph_rows:  # a graph's number of requests is fixed, so the rest have no rows
            edges = np.pad(edges, (0, _max_requests(graph_rows) + 1 - len(edges)), mode="edge")
        first_rows = np.minimum(edges[:-1], num_rows - 1)
        # Rows that share nothing read one position, and are left out of the merge.
        pages = self._pages(host, slots[first_rows], 0, np.maximum(prefix_lengths[first_rows], 1))
        self._shared_level.plan(_indptr(np.diff(edges)), *pages, *self._sizes, causal=False, q_data_type=self._dtype)
        upload(self._has_prefix, np.repeat(prefix_lengths > 0, self._num_kv_heads))

    def _pages(
        self, host: HostBatch, slots: np.ndarray, starts: np.ndarray | int, stops: np.ndarray
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns FlashInfer's indptr, indices and last_page_len for each slot's positions from start to stop."""
        first_pages = np.broadcast_to(starts, stops.shape) // PAGE_TOKENS
        num_pages = -(-stops // PAGE_TOKENS) - first_pages
        indptr = _indptr(num_pages)
        first_cells = slots.astype(np.int64) * host.page_table.shape[1] + first_pages
        cells = np.repeat(first_cells - indptr.numpy()[:-1], num_pages) + np.arange(num_pages.sum())
        last_page_len = torch.from_numpy(((stops - 1) % PAGE_TOKENS + 1).astype(np.int32))
        return indptr, to_device(host.page_table.take(cells), self._device), last_page_len

    def _cascade(self, graph_rows: int | None) -> tuple[Any, Any]:
        """Returns the wrappers for the own and the shared positions of a graph, or of eager steps."""
        if graph_rows in self._cascades:
            return self._cascades[graph_rows]
        own_options: dict[str, Any] = {}
        shared_options: dict[str, Any] = {}
        if graph_rows:
            num_requests = _max_requests(graph_rows)
            own_options = {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": self._zeros(graph_rows + 1),
                "paged_kv_indices_buffer": self._own_pages,
                "paged_kv_last_page_len_buffer": self._zeros(graph_rows),
            }
            shared_options = {
                "use_cuda_graph": True,
                "qo_indptr_buf": self._zeros(num_requests + 1),
                "paged_kv_indptr_buf": self._zeros(num_requests + 1),
                "paged_kv_indices_buf": self._shared_pages,
                "paged_kv_last_page_len_buf": self._zeros(num_requests),
            }
        # Only fa2 puts the query heads of a KV head in one tile, and splits a long prefix along the KV.
        flashinfer = self._flashinfer
        own = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, "NHD", use_tensor_cores=True, backend="fa2", **own_options
        )
        shared = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD", backend="fa2", **shared_options)
        if graph_rows:
            for wrapper in (own, shared):
                wrapper.reset_workspace_buffer(self._workspace, self._zeros(_PLAN_BYTES, torch.uint8))
        self._cascades[graph_rows] = (own, shared)
        return own, shared

    def run(self, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        """Does what `Ops.attend` does, for the planned step."""
        assert not (spec.sliding_window or spec.softmax_scale or spec.softcap or spec.has_sinks)
        heads = qkv[: self._num_rows].unflatten(1, (-1, spec.head_dim))
        query = heads[:, : spec.num_heads].contiguous()  # [tokens, num_heads, head_dim]
        pages = kv_cache.view(-1, 2, PAGE_TOKENS, spec.num_kv_heads, spec.head_dim)
        if self._shared_level:
            values, log_totals = self._own_level.run(query, pages, return_lse=True)
            shared_state = self._shared_level.run(query, pages, return_lse=True)
            # The merge gives a row one block of threads, which 65 heads of 128 would overfill. So it gets a KV head's.
            num_groups = len(query) * spec.num_kv_heads
            by_kv_head = (part.view(num_groups, -1, *part.shape[2:]) for part in (values, log_totals, *shared_state))
            self._flashinfer.merge_state_in_place(*by_kv_head, self._has_prefix[:num_groups])
        else:
            values = self._own_level.run(query, pages)
        out[: self._num_rows] = values.flatten(1)
