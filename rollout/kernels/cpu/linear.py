"""Kernels that read packed matrices. `packing` describes the layout."""

from __future__ import annotations

from rollout.kernels.cpu.compiler import inlined
from rollout.kernels.cpu.graph import chunk_range
from rollout.kernels.cpu.simd import (
    Computed,
    Floats,
    Ints,
    Longs,
    Stored,
    address,
    as_double,
    load,
    splat,
    store,
    value_bytes,
    word_pointer,
)
from rollout.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from rollout.kernels.cpu.tile import tile

_BLOCK_BYTES = 384 * 1024  # a block of inputs stays in the second-level cache while the weights stream past
_LINE_BYTES = 4 * PANEL
_STREAM_AHEAD = 4096  # bytes


@inlined
def _write_tile(sums: Floats, height: int, width: int, bias: Stored, column: int, out: Floats, out_stride: int) -> None:
    """Writes `sums` [height, PANEL], plus the bias from `column` on, to at most `width` columns of `out`."""
    for lane in range(0, min(width, PANEL), LANES):
        biases = load(bias + (column + lane), width - lane) if address(bias) else splat(0)
        for row in range(height):
            target = out + (row * out_stride + lane)
            values = load(sums + (row * PANEL + lane), LANES) + biases
            store(target, width - lane, values)


@inlined
def prefetch_plan(panel: Stored, num_lines: int, num_tiles: int, panels_ahead: int) -> tuple[int, int]:
    """Returns the address that a panel's first tile starts to prefetch, and the bytes that a tile advances by a line.

    Several tiles fetch a later panel between them as they compute. A lone tile just streams this one.
    """
    step = _LINE_BYTES // max(1, num_tiles)
    return address(panel) + (_STREAM_AHEAD if step == _LINE_BYTES else panels_ahead * num_lines * _LINE_BYTES), step


def round_inputs(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_rows: Longs,
    x: Floats,
    x_stride: int,
    x_group_stride: int,
    source_rows: Ints,
    num_groups: int,
    width: int,
    out: Computed,
    out_stride: int,
) -> None:
    """Rounds `x` into `out` [num_rows, num_groups, width]. `source_rows` names each row's source, or is null."""
    first, stop = chunk_range(num_rows[0], chunk, num_chunks)
    for row in range(first, stop):
        source_row = source_rows[row] if address(source_rows) else row
        for group in range(num_groups):
            source = x + (source_row * x_stride + group * x_group_stride)
            target = out + (row * out_stride + group * width)
            for i in range(0, width, LANES):
                store(target + i, width - i, load(source + i, width - i))


def linear(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_tokens: Longs,
    x: Computed,
    x_stride: int,
    weight: Stored,
    bias: Stored,
    in_features: int,
    out_features: int,
    out: Floats,
    out_stride: int,
    num_groups: int,
    group_rows: int,
    x_group_stride: int,
    out_group_stride: int,
) -> None:
    """Writes x @ weight.T + bias to `out`.

        x       [num_tokens, in_features]
        weight  [out_features, in_features], packed
        bias    [out_features] or null
        out     [num_tokens, out_features]

    If `num_groups` is not 0, `weight` is a stack of that many matrices, `group_rows` rows apart. Matrix g takes
    x[:, g] into out[:, g].

    A unit of work is one panel of weights times one block: a group, or else as many rows as the cache holds.
    """
    num_rows = num_tokens[0]
    num_lines = (in_features * value_bytes(weight) + 3) // 4
    num_panels = (out_features + PANEL - 1) // PANEL
    num_tiles = (num_rows + TILE_ROWS - 1) // TILE_ROWS
    max_block_tiles = max(4, _BLOCK_BYTES // (value_bytes(x) * in_features * TILE_ROWS))
    num_blocks = num_groups if num_groups else (num_tiles + max_block_tiles - 1) // max_block_tiles
    first_unit, stop_unit = chunk_range(num_blocks * num_panels, chunk, num_chunks)
    for unit in range(first_unit, stop_unit):
        block = unit // num_panels
        column = unit % num_panels * PANEL
        first_tile, stop_tile = (0, num_tiles) if num_groups else chunk_range(num_tiles, block, num_blocks)
        panel = weight + (block * group_rows + column) * num_lines * 4 // value_bytes(weight)
        width = out_features - column
        ahead, step = prefetch_plan(panel, num_lines, stop_tile - first_tile, 1)
        writes_directly = width >= PANEL and not address(bias)
        for index in range(first_tile, stop_tile):
            first, stop = chunk_range(num_rows, index, num_tiles)
            source = x + (first * x_stride + block * x_group_stride)
            target = out + (first * out_stride + block * out_group_stride + column)
            sums = target if writes_directly else scratch
            sums_stride = out_stride if writes_directly else PANEL
            tile(stop - first, source, x_stride, panel, PANEL, in_features, sums, sums_stride, 0, ahead, step)
            ahead += num_lines * step
            if not writes_directly:
                _write_tile(sums, stop - first, width, bias, column, target, out_stride)


def embed(
    chunk: int,
    num_chunks: int,
    scratch: Stored,
    num_tokens: Longs,
    token_ids: Ints,
    drawn: Ints,
    image_token: int,  # these four are the `Placeholders`
    video_token: int,
    audio_token: int,
    placeholder_token: int,
    table: Stored,
    first_token: int,
    table_rows: int,
    hidden_size: int,
    out: Floats,
    out_stride: int,
    scale: int,  # a float's bits
) -> None:
    """Looks `token_ids` [num_tokens] up in the packed `table` [table_rows, hidden_size], times `scale`, into `out`.

    The id -1 - i stands for drawn[i]. The table starts at `first_token`, and a token outside it gives zeros.
    """
    num_lines = (hidden_size * value_bytes(table) + 3) // 4
    gathered = word_pointer(scratch)
    first, stop = chunk_range(num_tokens[0], chunk, num_chunks)
    for row in range(first, stop):
        token = token_ids[row]
        if token < 0:
            token = drawn[-1 - token]
        if token in (image_token, video_token, audio_token):
            token = placeholder_token
        table_row = token - first_token
        is_in_table = 0 <= table_row < table_rows
        if is_in_table:
            words = word_pointer(table) + (table_row // PANEL * num_lines * PANEL + table_row % PANEL)
            for line in range(num_lines):
                gathered[line] = words[line * PANEL]
        for i in range(0, hidden_size, LANES):
            values = load(scratch + i, hidden_size - i) * as_double(scale) if is_in_table else splat(0)
            store(out + (row * out_stride + i), hidden_size - i, values)
