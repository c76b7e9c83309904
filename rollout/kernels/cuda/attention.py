"""Plans a step's attention, and launches the Triton kernels for each layer."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch, to_device, upload
from rollout.kernels.cuda import attention_kernels
from rollout.kernels.cuda.attention_kernels import Section
from rollout.kernels.cuda.attention_plan import Item, Round, max_states_of_a_row, plan_attention
from rollout.kernels.cuda.attention_tiles import (
    WORKSPACE_BYTES,
    Tiles,
    block_size,
    group_size,
    plan_config,
    state_bytes,
)
from rollout.kernels.specs import AttentionSpec

_NO_WINDOW = 2**30
_FEW_STATES = 4  # a program of the merge takes this many states at a time, and as many heads as then fit
_MERGED_VALUES = 4096  # that a program of the merge holds
_MAX_MERGE_PROGRAMS_PER_SM = 4
_USUAL_SHARED_SPANS = 2  # of a row: a system prompt and a task


class _Launches(NamedTuple):
    """A round's plan on the device, and the sizes of its launches. A launch of size 0 is not made."""

    table: Tensor
    wide_items: int
    narrow_items: int
    merged_rows: int


def _table_of(planned: Round) -> np.ndarray:
    """Returns the table that the kernels read."""
    rows = planned.merged_rows
    has_many = planned.first_states[rows + 1] - planned.first_states[rows] > 2 * _FEW_STATES
    sections = (planned.wide.ravel(), planned.narrow.ravel(), rows[~has_many], rows[has_many])
    header = [len(Section) + 1 + len(planned.first_states)]
    for section in sections:
        header.append(header[-1] + len(section))
    return np.concatenate((header, planned.first_states, *sections), dtype=np.int32)


class TritonAttention:
    """Plans and launches attention for layers with the heads and the sliding window of `spec`.

    It owns the next step's plan. `workspace` holds softmax states, and only during a `run`, so others may use it in
    between. The model runner's thread runs it.
    """

    def __init__(self, batch: Batch, spec: AttentionSpec, tiles: Tiles, num_sms: int, workspace: Tensor) -> None:
        self._batch = batch
        self._num_sms = num_sms
        self._tiles = tiles
        self._config = plan_config(spec, tiles, num_sms, len(workspace))
        max_states = self._config.max_states
        states = workspace[: max_states * state_bytes(spec)].view(torch.float32)
        self._state_sums = states[: max_states * spec.output_width]  # [states, num_heads, v_head_dim]
        self._state_norms = states[max_states * spec.output_width :]  # [states, num_heads, 2]

        max_running = len(batch.page_table)
        # A graph's step has at most `max_running` rows. Each of its items writes a state or a row's output.
        table_size = len(Section) + 2 + 2 * max_running + len(Item) * (max_states + 2 * max_running)
        self._graph_table = torch.zeros(table_size, dtype=torch.int32, device=workspace.device)
        self._launches: list[_Launches] = []

    @staticmethod
    def workspace_bytes(spec: AttentionSpec, max_tokens: int, max_length: int) -> int:
        """Returns the workspace for steps of up to `max_tokens` rows. It holds the states of any one row."""
        of_a_row = max_states_of_a_row(max_length) * state_bytes(spec)
        of_shared_prefixes = _USUAL_SHARED_SPANS * state_bytes(spec)
        of_a_step = max_tokens * (of_a_row + of_shared_prefixes)
        return max(of_a_row, min(of_a_step, WORKSPACE_BYTES))

    def plan(self, host: HostBatch, graph_rows: int | None) -> bool:
        """Plans the next step. A step of one round can run in the graph of `graph_rows`."""
        rounds = plan_attention(host, self._config)
        if graph_rows and len(rounds) == 1:
            upload(self._graph_table, _table_of(rounds[0]))
            self._launches = [self._graph_launches(graph_rows)]
            return True
        self._launches = []
        for planned in rounds:
            table = to_device(_table_of(planned), self._graph_table.device)
            self._launches.append(_Launches(table, len(planned.wide), len(planned.narrow), len(planned.merged_rows)))
        return False

    def _graph_launches(self, graph_rows: int) -> _Launches:
        """Returns sizes that give each item of a usual step its own program. Programs take turns at any more."""
        config = self._config
        wide_items = config.wide_items + graph_rows // 8
        if graph_rows <= (1 if config.fixed_split else config.narrow_rows):
            wide_items = 0
        # Fixed splits are made however many rows there are. Several waves of programs even out their turns.
        num_waves = 4 if config.fixed_split else 1
        return _Launches(self._graph_table, wide_items, num_waves * config.narrow_items + graph_rows, graph_rows)

    def run(self, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        """Does what `Ops.attend` does, for the planned step."""
        operands = (spec, qkv, kv_cache, out, sinks)
        for table, wide_items, narrow_items, merged_rows in self._launches:
            if wide_items:
                self._attend(table, Section.WIDE_ITEMS, wide_items, *operands)
            if narrow_items:
                self._attend(table, Section.NARROW_ITEMS, narrow_items, *operands)
            if merged_rows:
                self._merge(table, merged_rows, spec, out, sinks)

    def _attend(
        self,
        table: Tensor,
        section: Section,
        num_items: int,
        spec: AttentionSpec,
        qkv: Tensor,
        kv_cache: Tensor,
        out: Tensor,
        sinks: Tensor | None,
    ) -> None:
        is_narrow = section == Section.NARROW_ITEMS
        tile = self._tiles.narrow if is_narrow else self._tiles.wide
        page_table = self._batch.page_table_of(spec)
        group = group_size(spec)
        num_groups = spec.num_heads // group
        rope_dim = spec.head_dim - spec.v_head_dim
        attention_kernels.attend[(num_items * num_groups,)](
            table,
            section.value,
            self._batch.positions,
            page_table,
            page_table.stride(0),
            qkv,
            qkv.stride(0),
            kv_cache,
            spec.sliding_window or _NO_WINDOW,
            math.log2(math.e) * spec.scale,
            spec.softcap / spec.scale if spec.softcap else None,
            sinks,
            self._state_sums,
            self._state_norms,
            out,
            out.stride(0),
            GROUP=group,
            KV_HEADS=num_groups,
            V_DIM=spec.v_head_dim,
            V_BLOCK=block_size(spec.v_head_dim),
            ROPE_DIM=rope_dim,
            ROPE_BLOCK=block_size(rope_dim),
            QUERIES=tile.queries,
            BLOCK=tile.block,
            PAGE=PAGE_TOKENS,
            FIXED_SPLIT=self._config.fixed_split,
            MERGES=is_narrow and not self._config.fixed_split,
            # The compiler could fuse the copies of the loop that it makes for a pipeline differently.
            enable_fp_fusion=not self._tiles.deterministic,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )

    def _merge(self, table: Tensor, num_rows: int, spec: AttentionSpec, out: Tensor, sinks: Tensor | None) -> None:
        v_block = block_size(spec.v_head_dim)
        num_programs = min(num_rows * spec.num_heads, _MAX_MERGE_PROGRAMS_PER_SM * self._num_sms)
        attention_kernels.merge_states[(num_programs,)](
            table,
            sinks,
            self._state_sums,
            self._state_norms,
            out,
            out.stride(0),
            NUM_HEADS=spec.num_heads,
            V_DIM=spec.v_head_dim,
            V_BLOCK=v_block,
            FEW_HEADS=max(1, _MERGED_VALUES // (_FEW_STATES * v_block)),
            FEW_STATES=_FEW_STATES,
        )
