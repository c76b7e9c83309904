"""LoRA with an adapter for each row. `kernels.lora` describes the table, and `packing` the layout of the factors."""

from __future__ import annotations

from llvmlite import ir

from rollout.kernels.cpu.compiler import inlined
from rollout.kernels.cpu.graph import chunk_range
from rollout.kernels.cpu.linear import prefetch_plan
from rollout.kernels.cpu.simd import (
    F32,
    ArgumentTypes,
    Floats,
    Ints,
    Longs,
    Pointer,
    address,
    load,
    primitive,
    store,
    word_pointer,
)
from rollout.kernels.cpu.target import GATHERED_TILE_ROWS, LANES, PANEL, TILE_ROWS
from rollout.kernels.cpu.tile import gathered_tile, tile
from rollout.kernels.lora import Entry

_DOWN, _TOTAL_RANK, _UP, _FIRST_RANK, _RANK, _FIRST_OUTPUT, _NUM_OUTPUTS = map(int, Entry)
_ENTRY = len(Entry)

_BLOCK_ROWS = 128  # among which the rows of a policy are gathered into tiles
_BLOCK_COLUMNS = 8 * PANEL
_SUMS = TILE_ROWS * PANEL  # a thread's scratch memory has these, and then two lists of rows
SCRATCH_VALUES = _SUMS + 2 * TILE_ROWS


@primitive(lambda _: Pointer("float32"))
def _floats_at(builder: ir.IRBuilder, kinds: ArgumentTypes, location: ir.Value) -> ir.Value:
    return builder.inttoptr(location, F32.as_pointer())


@inlined
def _policy_of(policies: Ints, token_rows: Ints, row: int) -> int:
    return policies[token_rows[row] if address(token_rows) else row]


@inlined
def _gather(policies: Ints, token_rows: Ints, policy: int, start: int, stop: int, rows: Ints) -> tuple[int, int]:
    """Lists a tile of this policy's rows, from `start` on. Returns their number, and where the next search starts."""
    height = 0
    row = start
    while row < stop and height < GATHERED_TILE_ROWS:
        if _policy_of(policies, token_rows, row) == policy:
            rows[height] = row
            height += 1
        row += 1
    return height, row


def shrink(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    table: Longs,
    num_policies: int,
    num_ups: int,
    policies: Ints,
    token_rows: Ints,
    values: Floats,
    values_stride: int,
    max_rank: int,
    num_tokens: Longs,
    x: Floats,
    x_stride: int,
    source_rows: Ints,
    in_features: int,
    offsets: Ints,
    num_experts: int,
) -> None:
    """Writes each row of `x` times its policy's down factor to `values`. The arguments are those of `LowRank`.

    Given `offsets`, expert e has the rows from offsets[e] to offsets[e + 1], and its own part of each factor.
    A unit of work is one panel of one policy's factor times one block: an expert's rows, or else _BLOCK_ROWS.
    """
    rows = word_pointer(scratch + _SUMS)
    x_rows = rows + TILE_ROWS
    num_blocks = num_experts if num_experts else (num_tokens[0] + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    num_panels = (max_rank + PANEL - 1) // PANEL + (num_experts > 0)  # an expert's part may start inside a panel
    first_unit, stop_unit = chunk_range(num_blocks * num_policies * num_panels, chunk, num_chunks)
    for unit in range(first_unit, stop_unit):
        block = unit // (num_policies * num_panels)
        policy = unit // num_panels % num_policies
        entry = table + policy * num_ups * _ENTRY
        factor_row = block * entry[_TOTAL_RANK] if num_experts else 0
        column = unit % num_panels * PANEL - factor_row % PANEL
        first_column = max(column, 0)
        num_columns = min(entry[_TOTAL_RANK], column + PANEL) - first_column
        if num_columns <= 0:
            continue
        panel = _floats_at(entry[_DOWN]) + (factor_row + column) * in_features
        ahead, step = prefetch_plan(panel, in_features, 1, 1)
        start, stop = chunk_range(num_tokens[0], block, num_blocks)
        if num_experts:
            start = offsets[block]
            stop = offsets[block + 1]
        while start < stop:
            height, start = _gather(policies, token_rows, policy, start, stop, rows)
            for index in range(height):
                x_rows[index] = source_rows[rows[index]] if address(source_rows) else rows[index]
            gathered_tile(height, x_rows, x, x_stride, panel, PANEL, in_features, scratch, PANEL, 0, ahead, step)
            for index in range(height):
                sums = scratch + (index * PANEL + first_column - column)
                target = values + (rows[index] * values_stride + first_column)
                for lane in range(0, num_columns, LANES):
                    store(target + lane, num_columns - lane, load(sums + lane, num_columns - lane))


def expand(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    table: Longs,
    num_policies: int,
    num_ups: int,
    policies: Ints,
    token_rows: Ints,
    values: Floats,
    values_stride: int,
    max_outputs: int,
    num_tokens: Longs,
    out: Floats,
    out_stride: int,
) -> None:
    """Adds each row of `values` times its policy's up factors to `out`.

    A unit of work is _BLOCK_COLUMNS outputs of one up factor, for its policy's rows in one block.
    """
    rows = word_pointer(scratch + _SUMS)
    num_blocks = (num_tokens[0] + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    num_entries = num_policies * num_ups
    num_strips = (max_outputs + _BLOCK_COLUMNS - 1) // _BLOCK_COLUMNS
    first_unit, stop_unit = chunk_range(num_blocks * num_entries * num_strips, chunk, num_chunks)
    for unit in range(first_unit, stop_unit):
        entry_index = unit // num_strips % num_entries
        entry = table + entry_index * _ENTRY
        first_column = unit % num_strips * _BLOCK_COLUMNS
        stop_column = min(first_column + _BLOCK_COLUMNS, entry[_NUM_OUTPUTS])
        if stop_column <= first_column:
            continue
        rank = entry[_RANK]
        inputs = values + entry[_FIRST_RANK]
        start, stop = chunk_range(num_tokens[0], unit // (num_entries * num_strips), num_blocks)
        while start < stop:
            height, start = _gather(policies, token_rows, entry_index // num_ups, start, stop, rows)
            for column in range(first_column, stop_column, PANEL):
                panel = _floats_at(entry[_UP]) + column * rank
                ahead, step = prefetch_plan(panel, rank, 1, 1)
                gathered_tile(height, rows, inputs, values_stride, panel, PANEL, rank, scratch, PANEL, 0, ahead, step)
                width = stop_column - column
                for index in range(height):
                    target = out + (rows[index] * out_stride + entry[_FIRST_OUTPUT] + column)
                    for lane in range(0, min(width, PANEL), LANES):
                        total = load(scratch + (index * PANEL + lane), LANES) + load(target + lane, width - lane)
                        store(target + lane, width - lane, total)


@inlined
def add_to_expert_tile(
    table: Longs,
    policies: Ints,
    token_rows: Ints,  # of the tile's pairs, as the next is
    values: Floats,
    values_stride: int,
    height: int,
    column: int,
    matrix: int,
    num_matrices: int,  # in the whole stack, as `matrix` counts
    sums: Floats,
    sums_stride: int,
) -> None:
    """Adds each pair's `values` times its policy's up factor to a tile of one matrix's sums, from `column` on."""
    first = 0
    while first < height:
        policy = policies[token_rows[first]]
        stop = first + 1
        while stop < height and policies[token_rows[stop]] == policy:
            stop += 1
        rank = table[policy * _ENTRY + _RANK]
        panel = _floats_at(table[policy * _ENTRY + _UP]) + (column * num_matrices + matrix * PANEL) * rank
        inputs = values + first * values_stride
        target = sums + first * sums_stride
        tile(stop - first, inputs, values_stride, panel, PANEL, rank, target, sums_stride, 1, address(target), 0)
        first = stop
