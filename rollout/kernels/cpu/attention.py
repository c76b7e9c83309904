"""Paged attention. For each KV head a page holds keys as [size, PAGE_TOKENS], then values as [PAGE_TOKENS, size].

A row's scores, softmax and weighted sum run over its positions in order, so its bits are the same however the
batch is cut. Adjacent rows that name the same page multiply it in one tile: a group reads its prompt once.
"""

from __future__ import annotations

import math

from rollout.kernels.cpu.compiler import helper
from rollout.kernels.cpu.rowwise import rms_norm
from rollout.kernels.cpu.simd import (
    Floats,
    Ints,
    Longs,
    Stored,
    address,
    as_double,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from rollout.kernels.cpu.tape import share_of
from rollout.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from rollout.kernels.cpu.tile import tile
from rollout.kernels.interface import PAGE_TOKENS

BLOCK_QUERIES = 48  # queries (rows × heads of a KV head) whose scores are held at once


def head_values(size: int) -> int:
    """The floats that one KV head takes in a page. Rows of values are padded to whole panels."""
    return PAGE_TOKENS * (size + -(-size // PANEL) * PANEL)


def scratch_values(group: int, size: int, context: int) -> int:
    return max(BLOCK_QUERIES, group) * (2 * (size + PANEL) + context + PAGE_TOKENS + 2 * LANES)


_head_values = helper(head_values)


def rotate_and_store(
    share: int,
    shares: int,
    scratch: Floats,
    count: Longs,
    positions: Ints,
    slots: Ints,
    page_table: Ints,
    table_stride: int,
    query_heads: int,
    kv_heads: int,
    size: int,
    cache: Floats,
    qkv: Floats,
    qkv_stride: int,
    query_norm: Stored,
    key_norm: Stored,
    eps: int,
    cos_sin: Floats,
) -> None:
    half, per_head = size // 2, _head_values(size)
    value_stride = per_head // PAGE_TOKENS - size
    first, stop = share_of(count[0], share, shares)
    for row in range(first, stop):
        position = positions[row]
        angles = cos_sin + position * size
        for head in range(query_heads + kv_heads):
            x = qkv + (row * qkv_stride + head * size)
            if address(query_norm):
                rms_norm(x, size, query_norm if head < query_heads else key_norm, as_double(eps), x)
            for i in range(0, half, LANES):
                left = half - i
                cos, sin = load(angles + i, left), load(angles + (half + i), left)
                low, high = load(x + i, left), load(x + (half + i), left)
                store(x + i, left, low * cos - high * sin)
                store(x + (half + i), left, high * cos + low * sin)
        page, offset = page_table[slots[row] * table_stride + position // PAGE_TOKENS], position % PAGE_TOKENS
        for head in range(kv_heads):
            key = qkv + (row * qkv_stride + (query_heads + head) * size)
            stored = cache + (page * kv_heads + head) * per_head
            for i in range(size):
                stored[i * PAGE_TOKENS + offset] = key[i]
            value, target = key + kv_heads * size, stored + (size * PAGE_TOKENS + offset * value_stride)
            for i in range(0, size, LANES):
                store(target + i, size - i, load(value + i, size - i))


@helper
def _oldest_visible(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@helper
def _exponentiate(scores: Floats, oldest: int, newest: int) -> float:
    """Turns scores into softmax weights, with zeros out to the page edges, and returns their sum."""
    start, stop = oldest // PAGE_TOKENS * PAGE_TOKENS, (newest // PAGE_TOKENS + 1) * PAGE_TOKENS
    for i in range(start, oldest):
        scores[i] = -math.inf
    for i in range(newest + 1, stop):
        scores[i] = -math.inf
    even, odd = splat(-math.inf), splat(-math.inf)
    for i in range(start, stop, 2 * LANES):
        even, odd = maximum(load(scores + i, LANES), even), maximum(load(scores + (i + LANES), LANES), odd)
    peak, total = lane_max(maximum(even, odd)), splat(0)
    for i in range(start, stop, LANES):
        weights = exp(load(scores + i, LANES) - peak)
        store(scores + i, LANES, weights)
        total = total + weights
    return lane_sum(total)


@helper
def _product(
    rows: int,
    a: Floats,
    a_stride: int,
    b: Floats,
    columns: int,
    depth: int,
    c: Floats,
    c_stride: int,
    accumulate: int,
    ahead: int,
) -> None:
    """c (+)= a @ b for a contiguous `b`, while as many bytes are prefetched from the address `ahead`."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    step = 4 * PANEL // tiles
    for index in range(tiles):
        first, stop = share_of(rows, index, tiles)
        for column in range(0, columns, PANEL):
            x, out = a + first * a_stride, c + (first * c_stride + column)
            tile(stop - first, x, a_stride, b + column, columns, depth, out, c_stride, accumulate, ahead, step)
            ahead += depth * step


def attend(
    share: int,
    shares: int,
    scratch: Floats,
    count: Longs,
    positions: Ints,
    slots: Ints,
    page_table: Ints,
    table_stride: int,
    query_heads: int,
    kv_heads: int,
    size: int,
    cache: Floats,
    qkv: Floats,
    qkv_stride: int,
    window: int,
    out: Floats,
    out_stride: int,
) -> None:
    rows, group, per_head = count[0], query_heads // kv_heads, _head_values(size)
    padded = per_head // PAGE_TOKENS - size
    block_rows = max(1, BLOCK_QUERIES // group)
    if rows * kv_heads < block_rows * shares:  # a small batch: smaller blocks keep more threads busy
        block_rows = min(block_rows, max(TILE_ROWS // group, rows * kv_heads // shares, 1))
    blocks = (rows + block_rows - 1) // block_rows
    for unit in range(share, blocks * kv_heads, shares):
        head, first = unit % kv_heads, unit // kv_heads * block_rows
        stop = min(rows, first + block_rows)
        queries, first_page, stop_page = (stop - first) * group, table_stride, 0
        for row in range(first, stop):
            first_page = min(first_page, _oldest_visible(positions[row], window) // PAGE_TOKENS)
            stop_page = max(stop_page, positions[row] // PAGE_TOKENS + 1)
        stride = stop_page * PAGE_TOKENS + LANES
        scaled, mixed, scores = scratch, scratch + queries * padded, scratch + 2 * queries * padded
        totals = scores + queries * stride

        for query in range(queries):
            x = qkv + ((first + query // group) * qkv_stride + (head * group + query % group) * size)
            for i in range(0, padded, LANES):
                store(scaled + (query * padded + i), LANES, load(x + i, size - i) * (1 / math.sqrt(size)))
                store(mixed + (query * padded + i), LANES, splat(0))

        for reading_values in range(2):
            for index in range(first_page, stop_page):
                start, row = index * PAGE_TOKENS, first
                while row < stop:
                    run, page, filled = row, -1, 0
                    while row < stop:  # the run of rows that see the same page here
                        position = positions[row]
                        visible = start <= position and _oldest_visible(position, window) < start + PAGE_TOKENS
                        own_page = page_table[slots[row] * table_stride + index] if visible else -1
                        if row > run and own_page != page:
                            break
                        page, filled, row = own_page, max(filled, position + 1 - start), row + 1
                    if page < 0:
                        continue
                    query, height = (run - first) * group, (row - run) * group
                    keys = cache + (page * kv_heads + head) * per_head
                    values, weights = keys + size * PAGE_TOKENS, scores + (query * stride + start)
                    if reading_values:
                        depth, sums = min(filled, PAGE_TOKENS), mixed + query * padded
                        _product(height, weights, stride, values, padded, depth, sums, padded, 1, address(values))
                    else:
                        x = scaled + query * padded
                        _product(height, x, padded, keys, PAGE_TOKENS, size, weights, stride, 0, address(values))
            if not reading_values:
                for query in range(queries):
                    position = positions[first + query // group]
                    totals[query] = _exponentiate(scores + query * stride, _oldest_visible(position, window), position)

        for query in range(queries):
            x = out + ((first + query // group) * out_stride + (head * group + query % group) * size)
            for i in range(0, size, LANES):
                store(x + i, size - i, load(mixed + (query * padded + i), LANES) / totals[query])
