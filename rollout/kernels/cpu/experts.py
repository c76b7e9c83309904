"""The matrix products of an MoE layer's experts. `packing` describes the layout of the matrices."""

from __future__ import annotations

from llvmlite import ir

from rollout.kernels.cpu import simd
from rollout.kernels.cpu.compiler import inlined
from rollout.kernels.cpu.graph import chunk_range
from rollout.kernels.cpu.linear import prefetch_plan
from rollout.kernels.cpu.lora import add_to_expert_tile
from rollout.kernels.cpu.rowwise import write_gated
from rollout.kernels.cpu.simd import (
    ArgumentTypes,
    Computed,
    Floats,
    Ints,
    Longs,
    Stored,
    address,
    as_double,
    load,
    primitive,
    store,
    value_bytes,
)
from rollout.kernels.cpu.target import GATHERED_TILE_ROWS, LANES, PANEL, TILE_ROWS
from rollout.kernels.cpu.tile import gathered_tile, tile

_SUMS_STRIDE = 2 * PANEL  # a row of sums has a panel's from the gate matrix, and then those from the up matrix
SCRATCH_VALUES = TILE_ROWS * _SUMS_STRIDE


@primitive(lambda a, b: a)
def _even_lanes(builder: ir.IRBuilder, kinds: ArgumentTypes, first: ir.Value, second: ir.Value) -> ir.Value:
    return simd.shuffle(builder, first, second, list(range(0, 2 * LANES, 2)))


@primitive(lambda a, b: a)
def _odd_lanes(builder: ir.IRBuilder, kinds: ArgumentTypes, first: ir.Value, second: ir.Value) -> ir.Value:
    return simd.shuffle(builder, first, second, list(range(1, 2 * LANES, 2)))


@inlined
def _deinterleave(sums: Floats, height: int) -> None:
    """Moves the even columns of `sums` [height, _SUMS_STRIDE] to its first half, and the odd ones to its second."""
    for row in range(height):
        values = sums + row * _SUMS_STRIDE
        first = load(values, LANES)
        second = load(values + LANES, LANES)
        third = load(values + 2 * LANES, LANES)
        fourth = load(values + 3 * LANES, LANES)
        store(values, LANES, _even_lanes(first, second))
        store(values + LANES, LANES, _even_lanes(third, fourth))
        store(values + PANEL, LANES, _odd_lanes(first, second))
        store(values + PANEL + LANES, LANES, _odd_lanes(third, fourth))


@inlined
def _add_bias(sums: Floats, height: int, bias: Stored, width: int) -> None:
    """Adds `bias` [width] to at most PANEL columns of `sums` [height, _SUMS_STRIDE]."""
    for lane in range(0, min(width, PANEL), LANES):
        biases = load(bias + lane, width - lane)
        for row in range(height):
            values = sums + (row * _SUMS_STRIDE + lane)
            store(values, LANES, load(values, LANES) + biases)


def multiply(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    x: Computed,
    x_stride: int,
    source_rows: Ints,
    weight: Stored,
    bias: Stored,
    in_features: int,
    width: int,
    out: Floats,
    out_stride: int,
    num_experts: int,
    expert_rows: int,
    offsets: Ints,
    lora_table: Longs,  # these five are a `LowRank`, or null
    policies: Ints,
    token_rows: Ints,
    low_rank: Floats,
    low_rank_stride: int,
    num_matrices: int,
    interleaved: int,
    activation: int,
    alpha: int,  # a float's bits, as the next is
    limit: int,
) -> None:
    """Multiplies each pair's row by its expert's matrix, or by its gate and up matrices and applies the activation.

        x            [num_pairs, in_features], or any number of rows with `source_rows`
        source_rows  [num_pairs] or null: the row of `x` behind each row of `out`
        weight       [num_experts * expert_rows, in_features], packed
        bias         [num_experts, num_matrices * width] or null
        out          [num_pairs, width], in which expert e has the rows from offsets[e] to offsets[e + 1]

    An up matrix starts at the middle of its expert's rows or, if `interleaved`, has every second one.
    A unit of work is PANEL columns of one expert's results.
    """
    num_lines = (in_features * value_bytes(weight) + 3) // 4
    row_values = num_lines * 4 // value_bytes(weight)
    num_panels = (width + PANEL - 1) // PANEL
    max_height = GATHERED_TILE_ROWS if address(source_rows) else TILE_ROWS
    first_unit, stop_unit = chunk_range(num_experts * num_panels, chunk, num_chunks)
    for unit in range(first_unit, stop_unit):
        expert = unit // num_panels
        column = unit % num_panels * PANEL
        num_columns = min(width - column, PANEL)
        num_rows = offsets[expert + 1] - offsets[expert]
        if num_rows == 0:
            continue
        if interleaved:
            weight_row = 2 * column
            bias_step = PANEL
            panel_step = PANEL * row_values if 2 * num_columns > PANEL else 0  # the last panel has no second
        else:
            weight_row = column
            bias_step = width
            panel_step = expert_rows // 2 * row_values
        first_panel = weight + (expert * expert_rows + weight_row) * row_values
        num_tiles = (num_rows + max_height - 1) // max_height
        ahead, step = prefetch_plan(first_panel, num_lines, num_tiles, 1 + interleaved)

        for index in range(num_tiles):
            first, stop = chunk_range(num_rows, index, num_tiles)
            height = stop - first
            pair = offsets[expert] + first
            for matrix in range(num_matrices):
                panel = first_panel + matrix * panel_step
                sums = scratch + matrix * PANEL
                wanted = ahead + matrix * panel_step * value_bytes(weight)
                if address(source_rows):
                    rows = source_rows + pair
                    gathered_tile(
                        height, rows, x, x_stride, panel, PANEL, in_features, sums, _SUMS_STRIDE, 0, wanted, step
                    )
                else:
                    source = x + pair * x_stride
                    tile(height, source, x_stride, panel, PANEL, in_features, sums, _SUMS_STRIDE, 0, wanted, step)
                if address(bias):
                    first_bias = weight_row + matrix * bias_step
                    biases = bias + (expert * num_matrices * width + first_bias)
                    _add_bias(sums, height, biases, num_matrices * width - first_bias)
            ahead += num_lines * step
            if interleaved:
                _deinterleave(scratch, height)

            for matrix in range(num_matrices if address(low_rank) else 0):
                add_to_expert_tile(
                    lora_table,
                    policies,
                    token_rows + pair,
                    low_rank + pair * low_rank_stride,
                    low_rank_stride,
                    height,
                    column,
                    expert * num_matrices + matrix,
                    num_experts * num_matrices,
                    scratch + matrix * PANEL,
                    _SUMS_STRIDE,
                )

            for row in range(height):
                sums = scratch + row * _SUMS_STRIDE
                target = out + ((pair + row) * out_stride + column)
                if num_matrices == 2:
                    write_gated(activation, as_double(alpha), as_double(limit), sums, sums + PANEL, num_columns, target)
                else:
                    for lane in range(0, num_columns, LANES):
                        store(target + lane, num_columns - lane, load(sums + lane, num_columns - lane))
