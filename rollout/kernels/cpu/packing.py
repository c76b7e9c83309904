"""The packed layout of matrices, and the checked copies that fill it.

A matrix is stored in panels of PANEL rows. A panel is a run of lines, and line i holds the i-th 32-bit word of each
of its rows: the transpose, taken on words. A product then reads every panel once, from start to end.

A checked copy adds to `copy_stats` [3]: the checksum, a flag for values that are not finite, and one for rounding.
source[r, c] has the logical index first_index + r * index_stride + c.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from rollout.kernels.checked_copy import KEY_MULTIPLIER, KEY_PERIOD_BITS, MIX_MULTIPLIER, WORD_MASK, PlannedCopy
from rollout.kernels.cpu import simd
from rollout.kernels.cpu.compiler import compiled, helper, inlined
from rollout.kernels.cpu.graph import c_function, invoke, word
from rollout.kernels.cpu.simd import (
    I32,
    I64,
    WORDS,
    ArgumentTypes,
    Incoming,
    Ints,
    Longs,
    Stored,
    as_longs,
    first_lanes,
    lane_max,
    lane_numbers,
    lane_sum,
    load_bits,
    maximum,
    primitive,
    store_bits,
    value_bytes,
    word_pointer,
)
from rollout.kernels.cpu.target import LANES, PANEL
from rollout.kernels.specs import Weight

_READ_AHEAD = 4096  # the processor stops reading ahead at the end of each small page
_INFINITY_BITS = {"float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00}
_FUSED_CASTS = {torch.float32, torch.bfloat16}
_KEY_STEP = 2 * KEY_MULTIPLIER  # from one index's key to the next one's
_MAGNITUDES = 0x7FFF7FFF  # of the two 16-bit values in a word
_CACHE_LINE = 64
_COLUMN_BLOCK_LINES = 8  # that a transposing copy writes to one panel before it goes on to the next
_FOUR_WORDS = ir.VectorType(I32, 4)

Vector: TypeAlias = Any

_infinity = primitive(lambda p: types.int64)(lambda builder, kinds, p: I64(_INFINITY_BITS[kinds[0].format]))


@primitive(lambda a, b: a)
def _maximum_of_halves(builder: ir.IRBuilder, kinds: ArgumentTypes, a: ir.Value, b: ir.Value) -> ir.Value:
    """Returns the larger of each two 16-bit halves of words."""
    halves = ir.VectorType(simd.I16, 2 * LANES)
    a = builder.bitcast(a, halves)
    b = builder.bitcast(b, halves)
    return builder.bitcast(builder.select(builder.icmp_signed(">", a, b), a, b), WORDS)


@primitive(lambda: types.void)
def _fence(builder: ir.IRBuilder, kinds: ArgumentTypes) -> None:
    """Makes the stores that bypassed the cache visible to other threads."""
    builder.fence("seq_cst")


@primitive(lambda *_: types.void)
def _stream(builder: ir.IRBuilder, kinds: ArgumentTypes, target: ir.Value, vector: ir.Value) -> None:
    """Stores a vector past the cache, which saves reading it. That is slow unless its whole cache line follows."""
    written = builder.store(vector, builder.bitcast(target, WORDS.as_pointer()), align=4 * LANES)
    written.set_metadata("nontemporal", builder.module.add_metadata([ir.Constant(I32, 1)]))


@primitive(lambda *_: types.void)
def _transpose(
    builder: ir.IRBuilder, kinds: ArgumentTypes, source: ir.Value, source_stride: ir.Value, target: ir.Value
) -> None:
    """Turns LANES rows of LANES words into halves of LANES lines of a panel.

    It works on blocks of 4 by 4 words. The loads put each block in its place, and shuffles then transpose within the
    blocks, since shuffles that stay within 128 bits are the cheap ones.
    """

    def load_block_rows(row: int, column: int) -> ir.Value:
        """Returns 4 words from `column` on, of `row` and of every fourth row after it."""
        starts = [builder.add(builder.mul(source_stride, I64(r)), I64(column)) for r in range(row, LANES, 4)]
        pointers = [builder.bitcast(builder.gep(source, [start]), _FOUR_WORDS.as_pointer()) for start in starts]
        parts = [builder.load(pointer, align=2) for pointer in pointers]
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            parts = [simd.shuffle(builder, parts[i], parts[i + 1], both) for i in range(0, len(parts), 2)]
        return parts[0]

    # These interleave the low halves of two vectors' blocks, and the high halves. Two such rounds make a transpose.
    lows = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)]
    highs = [lane + 2 for lane in lows]
    for column in range(0, LANES, 4):
        vectors = [load_block_rows(row, column) for row in range(4)]
        for _ in range(2):
            vectors = [
                simd.shuffle(builder, vectors[r], vectors[r + 2], lanes) for r in (0, 1) for lanes in (lows, highs)
            ]
        for line, vector in enumerate(vectors, start=column):
            builder.store(
                vector, builder.bitcast(builder.gep(target, [I64(line * PANEL)]), WORDS.as_pointer()), align=4
            )


@inlined
def _transpose_tile(source: Ints, source_stride: int, tile: Ints) -> None:
    """Turns PANEL rows of LANES words into `tile` [LANES, PANEL]."""
    _transpose(source, source_stride, tile)
    _transpose(source + LANES * source_stride, source_stride, tile + LANES)


@inlined
def _terms(mixed: Vector, keys: Vector) -> Vector:
    """Finishes the checksum's terms from their first mixing on, and adds them up in twos."""
    mixed = mixed * MIX_MULTIPLIER
    pairs = as_longs(mixed ^ (mixed >> 15))
    key_pairs = as_longs(keys)
    return (pairs & WORD_MASK) * (key_pairs & WORD_MASK) + (pairs >> 32) * (key_pairs >> 32)


@inlined
def _terms_of_pairs(pairs: Vector, keys: Vector) -> Vector:
    """Returns the terms of words that hold two unsalted 16-bit values each. `keys` are those of the first values."""
    second_keys = keys + _KEY_STEP
    first = keys ^ (((pairs << 16) ^ keys) >> 16)
    second = second_keys ^ ((pairs ^ second_keys) >> 16)
    return _terms(first, keys) + _terms(second, second_keys)


@inlined
def _keys_from(index: int, step: int) -> Vector:
    """Returns the checksum's keys for `index`, `index + step` and so on."""
    return (lane_numbers() * (2 * step) + (2 * index + 1)) * KEY_MULTIPLIER


@inlined
def _add_pair_stats(sums: Vector, largest: Vector, infinity: int, copy_stats: Longs) -> None:
    """Adds a checksum to `copy_stats`, and the flag for `largest`, which holds 16-bit magnitudes."""
    copy_stats[0] += types.int64(lane_sum(sums))
    copy_stats[1] |= lane_max(maximum(largest >> 16, largest & 0xFFFF)) >= infinity


@inlined
def _comes_in_pairs(source: Incoming, target: Stored, stop_index: int) -> bool:
    """Returns whether values below `stop_index` can be handled two to a word: they need no cast and have no salt."""
    return value_bytes(source) == 2 and value_bytes(target) == 2 and stop_index >> KEY_PERIOD_BITS == 0


@helper
def _copy_pairs(source: Incoming, target: Stored, width: int, index: int, copy_stats: Longs) -> None:
    """Makes a checked copy of whole vectors of values that come in pairs."""
    keys = _keys_from(index, 2)
    largest = lane_numbers() * 0
    sums = as_longs(largest)
    for i in range(0, width, 2 * LANES):
        simd.prefetch(simd.address(source + i) + _READ_AHEAD)
        pairs = load_bits(word_pointer(source + i), LANES)
        store_bits(word_pointer(target + i), LANES, pairs)
        largest = _maximum_of_halves(largest, pairs & _MAGNITUDES)
        sums = sums + _terms_of_pairs(pairs, keys)
        keys = keys + 2 * LANES * _KEY_STEP
    _add_pair_stats(sums, largest, _infinity(source), copy_stats)


@helper
def _convert_values(source: Incoming, target: Stored, width: int, index: int, copy_stats: Longs) -> None:
    """Makes a checked copy of consecutive values that share one salt. `checked_copy` defines the checksum."""
    keys = _keys_from(index, 1)
    salt = (index >> KEY_PERIOD_BITS) * MIX_MULTIPLIER
    zeros = lane_numbers() * 0
    largest_in = zeros  # magnitudes, as bits
    largest_out = zeros
    dropped = zeros  # the bits that rounding loses
    sums = as_longs(zeros)
    magnitude_mask = (1 << (8 * value_bytes(source) - 1)) - 1
    for i in range(0, width, LANES):
        simd.prefetch(simd.address(source + i) + _READ_AHEAD)
        bits = load_bits(source + i, width - i)
        largest_in = maximum(largest_in, bits & magnitude_mask)
        if value_bytes(source) < value_bytes(target):
            bits = bits << 16
        elif value_bytes(source) > value_bytes(target):  # round to nearest, ties to even
            dropped = dropped | (bits & 0xFFFF)
            bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            largest_out = maximum(largest_out, bits & 0x7FFF)
        store_bits(target + i, width - i, bits)
        mixed = bits ^ keys ^ salt
        mixed = mixed ^ (mixed >> 16)
        if width - i < LANES:
            mixed = first_lanes(mixed, width - i)
        sums = sums + _terms(mixed, keys)
        keys = keys + LANES * _KEY_STEP
    copy_stats[0] += types.int64(lane_sum(sums))
    copy_stats[1] |= (lane_max(largest_in) >= _infinity(source)) | (lane_max(largest_out) >= _infinity(target))
    copy_stats[2] |= lane_max(dropped) > 0


@helper
def _convert_row(source: Incoming, target: Stored, width: int, index: int, copy_stats: Longs) -> None:
    """Makes a checked copy of `source` [width], in parts that end where the checksum's salt changes."""
    done = 0
    if _comes_in_pairs(source, target, index + width):
        done = width - width % (2 * LANES)
        _copy_pairs(source, target, done, index, copy_stats)
    while done < width:
        next_salt_index = (((index + done) >> KEY_PERIOD_BITS) + 1) << KEY_PERIOD_BITS
        stop = min(width, next_salt_index - index)
        _convert_values(source + done, target + done, stop - done, index + done, copy_stats)
        done = stop


def _copy(
    source: Incoming,
    stride: int,
    num_rows: int,
    width: int,
    first_index: int,
    index_stride: int,
    copy_stats: Longs,
    target: Stored,
) -> None:
    """Makes a checked copy of `source` [num_rows, width] into the contiguous `target`."""
    if stride == width and index_stride == width:
        _convert_row(source, target, num_rows * width, first_index, copy_stats)
        return
    for row in range(num_rows):
        _convert_row(source + row * stride, target + row * width, width, first_index + row * index_stride, copy_stats)


@helper
def _pack_pairs(
    source: Incoming, stride: int, width: int, index: int, index_stride: int, copy_stats: Longs, panel: Ints, tile: Ints
) -> None:
    """Makes a checked copy of PANEL rows that come in pairs into a panel. It checks the very lines that it stores."""
    keys = _keys_from(index, index_stride)
    half_step = LANES * index_stride * _KEY_STEP  # from the keys of a line's first half to those of its second
    largest = lane_numbers() * 0
    sums = as_longs(largest)
    next_rows = simd.address(source + PANEL * stride)
    for first_line in range(0, width // 2, LANES):
        _transpose_tile(word_pointer(source) + first_line, stride // 2, tile)
        for line in range(LANES):
            start = (first_line + line) * PANEL
            first = load_bits(tile + line * PANEL, LANES)
            second = load_bits(tile + line * PANEL + LANES, LANES)
            _stream(panel + start, first)
            _stream(panel + start + LANES, second)
            for byte in range(0, 4 * PANEL, _CACHE_LINE):
                simd.prefetch(next_rows + 4 * start + byte)
            largest = _maximum_of_halves(largest, first & _MAGNITUDES)
            largest = _maximum_of_halves(largest, second & _MAGNITUDES)
            sums = sums + _terms_of_pairs(first, keys) + _terms_of_pairs(second, keys + half_step)
            keys = keys + 2 * _KEY_STEP
    _add_pair_stats(sums, largest, _infinity(source), copy_stats)


@helper
def _store_rows(rows: Ints, stride: int, height: int, num_lines: int, target: Ints, tile: Ints) -> None:
    """Stores `rows` [height, num_lines], in words, in a panel. `target` is the first row's place in the first line."""
    num_tiled = num_lines - num_lines % LANES if height == PANEL else 0
    for first_line in range(0, num_tiled, LANES):
        _transpose_tile(rows + first_line, stride, tile)
        for i in range(0, LANES * PANEL, LANES):
            _stream(target + first_line * PANEL + i, load_bits(tile + i, LANES))
    for line in range(num_tiled, num_lines):
        for r in range(height):
            target[line * PANEL + r] = rows[r * stride + line]


def _pack(
    source: Incoming,
    stride: int,
    num_rows: int,
    width: int,
    first_index: int,
    index_stride: int,
    copy_stats: Longs,
    packed: Stored,
    first_row: int,
    scratch: Stored,
    scratch_stride: int,
    tile: Ints,
) -> None:
    """Makes a checked copy of `source` [num_rows, width] into the rows of `packed` from `first_row` on.

    It goes a panel at a time. Rows that are not whole tiles of pairs are first cast into `scratch` [PANEL,
    scratch_stride]. `tile` has room for LANES lines.
    """
    num_lines = (width * value_bytes(packed) + 3) // 4
    word_stride = scratch_stride * value_bytes(packed) // 4
    has_whole_tiles = width % (2 * LANES) == 0 and stride % 2 == 0
    stop_index = first_index + num_rows * index_stride + width
    has_tiles_of_pairs = has_whole_tiles and _comes_in_pairs(source, packed, stop_index)
    done = 0
    while done < num_rows:
        row = first_row + done
        height = min(num_rows - done, PANEL - row % PANEL)
        rows = source + done * stride
        index = first_index + done * index_stride
        target = word_pointer(packed) + (row // PANEL * num_lines * PANEL + row % PANEL)
        if height == PANEL and has_tiles_of_pairs:
            _pack_pairs(rows, stride, width, index, index_stride, copy_stats, target, tile)
        else:
            for r in range(height):
                row_index = index + r * index_stride
                _convert_row(rows + r * stride, scratch + r * scratch_stride, width, row_index, copy_stats)
            _store_rows(word_pointer(scratch), word_stride, height, num_lines, target, tile)
        done += height
    _fence()


class _NumbaCopy:
    """A `PlannedCopy` that runs `_copy` or `_pack` on the calling thread. It keeps its target, but not its source."""

    __slots__ = ("_arguments", "_cast", "_function", "_is_strided", "_kept", "_target_arguments")

    def __init__(
        self,
        kernel: Callable[..., None],
        like: Tensor,
        indices: tuple[int, int],
        target_arguments: tuple[Tensor | int, ...],
    ) -> None:
        """`target_arguments` are those of the kernel after `copy_stats`. The first is the target."""
        target = target_arguments[0]
        assert isinstance(target, Tensor)
        is_fused = like.dtype == target.dtype or {like.dtype, target.dtype} == _FUSED_CASTS
        self._cast = None if is_fused else target.dtype  # the dtype that torch casts to beforehand
        self._is_strided = like.stride(-1) != 1 or not is_fused
        self._function = c_function(compiled(kernel, target.dtype, self._cast or like.dtype))
        num_rows, width = (1, *like.shape)[-2:]  # a vector is one row
        stride = width if self._is_strided or like.dim() == 1 else like.stride(0)
        self._arguments = (stride, num_rows, width, *indices)
        self._kept = target_arguments
        self._target_arguments = tuple(map(word, target_arguments))

    def __call__(self, source: Tensor, copy_stats: Tensor) -> None:
        if self._cast:
            exact = source
            source = exact.to(self._cast)
            copy_stats[2] |= not torch.equal(source.to(exact.dtype), exact)
        if self._is_strided:
            source = source.contiguous()
        self._function(source.data_ptr(), *self._arguments, copy_stats.data_ptr(), *self._target_arguments)


def plan_copy(like: Tensor, target: Tensor, first_index: int, index_stride: int) -> PlannedCopy:
    """Plans a checked copy of a vector or a matrix into a plain `target` of the same shape."""
    assert like.shape == target.shape and target.is_contiguous()
    return _NumbaCopy(_copy, like, (first_index, index_stride), (target,))


@functools.cache
def _scratch(thread: int, stride: int) -> tuple[Tensor, Tensor]:
    """Returns a thread's own rows and tile for `_pack`. `thread` serves only as part of the cache's key."""
    return torch.empty(PANEL, stride), torch.empty(LANES, PANEL)


def plan_pack(like: Tensor, weight: Weight, first_row: int, first_index: int, index_stride: int) -> PlannedCopy:
    """Plans a checked copy of [num_rows, columns] into a packed weight's rows from `first_row` on.

    Copies that one thread has planned share their scratch memory, so they must run one at a time.
    """
    stride = weight.shape[1] // 32 * 32 + 32
    assert like.shape[1] == weight.shape[1] and 0 <= first_row <= weight.shape[0] - like.shape[0]
    assert weight.data.data_ptr() % 64 == 0
    rows, tile = _scratch(threading.get_ident(), stride)
    return _NumbaCopy(_pack, like, (first_index, index_stride), (weight.data, first_row, rows, stride, tile))


def _num_panels(num_rows: int) -> int:
    return -(-num_rows // PANEL)


def packed_values(num_rows: int, num_columns: int, dtype: torch.dtype) -> int:
    """Returns the length of a packed matrix, whose rows are padded to whole panels and columns to whole words."""
    per_word = 4 // dtype.itemsize
    num_lines = -(-num_columns // per_word)
    return _num_panels(num_rows) * PANEL * num_lines * per_word


def copy_packed_rows(source: Weight, target: Weight, first_row: int, num_rows: int) -> None:
    """Copies a range of rows between two packed weights of the same shape."""
    num_panels = _num_panels(source.shape[0])
    source_words = source.data.view(torch.int32).view(num_panels, -1, PANEL)
    target_words = target.data.view(torch.int32).view(num_panels, -1, PANEL)
    row = first_row
    stop = first_row + num_rows
    while row < stop:  # at most a part of a panel, a run of whole ones, and another part
        panel, lane = divmod(row, PANEL)
        num_lanes = min(stop - row, PANEL - lane)
        span = (stop - row) // PANEL if num_lanes == PANEL else 1
        part = (slice(panel, panel + span), slice(None), slice(lane, lane + num_lanes))
        target_words[part] = source_words[part]
        row += span * num_lanes


def _pack_columns(
    values: Stored, num_columns: int, num_rows: int, first_column: int, panels: Ints, num_lines: int
) -> None:
    """Stores the transpose of `values` [num_columns, num_rows] in `panels`, from their column `first_column` on.

    A line holds one or two rows of `values` as they are, so no vector is transposed.
    """
    per_word = 4 // value_bytes(values)
    stop_line = (first_column + num_columns + per_word - 1) // per_word
    for first_line in range(first_column // per_word, stop_line, _COLUMN_BLOCK_LINES):
        for panel_row in range(0, num_rows, PANEL):
            for line in range(first_line, min(first_line + _COLUMN_BLOCK_LINES, stop_line)):
                column = line * per_word - first_column
                for row in range(panel_row, panel_row + PANEL, LANES):
                    target = panels + (panel_row * num_lines + line * PANEL + row - panel_row)
                    source = values + (column * num_rows + row)
                    left = num_rows - row
                    # Where the columns start or end within a word, its other half stays.
                    words = load_bits(source, left) if column >= 0 else load_bits(target, LANES) & 0xFFFF
                    if per_word == 2:
                        has_second = column + 1 < num_columns
                        second = load_bits(source + num_rows, left) if has_second else load_bits(target, LANES) >> 16
                        words = words | (second << 16)
                    _stream(target, words)
    _fence()


def pack_columns(weight: Weight, first_row: int, first_column: int, values: Tensor) -> None:
    """Stores the transpose of `values` [columns, rows] in a packed weight, unchecked. `first_row` starts a panel."""
    num_columns, num_rows = values.shape
    assert values.dtype == weight.data.dtype and weight.data.data_ptr() % 64 == 0
    assert first_row + num_rows <= weight.shape[0] and first_column + num_columns <= weight.shape[1]
    panels = weight.data.view(torch.int32).view(_num_panels(weight.shape[0]), -1, PANEL)[first_row // PANEL :]
    kernel = compiled(_pack_columns, values.dtype)
    invoke(kernel, values.contiguous(), num_columns, num_rows, first_column, panels, panels.shape[1])
