"""Paged attention. For each KV head a page holds keys as [size, PAGE_TOKENS], then values as [PAGE_TOKENS, size].
A latent head has only the second form, and is turned into the first as it is read.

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
    word_pointer,
)
from rollout.kernels.cpu.tape import share_of
from rollout.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from rollout.kernels.cpu.tile import tile
from rollout.kernels.interface import PAGE_TOKENS

BLOCK_QUERIES = 48  # queries (rows × heads of a KV head) whose scores are held at once
SHARES_A_THREAD = 4
_ROW_COST = 128  # what a row costs beside its positions, in positions
_PAGE, _START, _FILLED, _FIRST_ROW, _STOP_ROW, _RUN_FIELDS = range(6)


def head_values(size: int, latent: int) -> int:
    """The floats that one KV head takes in a page. Rows of values are padded to whole panels."""
    return PAGE_TOKENS * ((0 if latent else size) + -(-size // PANEL) * PANEL)


def scratch_values(group: int, size: int, context: int) -> int:
    return max(BLOCK_QUERIES, group) * (2 * (size + PANEL) + 2 * (context + PAGE_TOKENS + LANES)) + size * PAGE_TOKENS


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
    latent: int,
    cache: Floats,
    qkv: Floats,
    qkv_stride: int,
    query_norm: Stored,
    key_norm: Stored,
    eps: int,
    cos_sin: Floats,
) -> None:
    half, per_head, value_stride = size // 2, _head_values(size, latent), -(-size // PANEL) * PANEL
    first, stop = share_of(count[0], share, shares)
    for row in range(first, stop):
        position = positions[row]
        angles = cos_sin + position * size
        for head in range(query_heads + kv_heads):
            x = qkv + (row * qkv_stride + head * size)
            if address(query_norm):
                rms_norm(x, size, query_norm if head < query_heads else key_norm, as_double(eps), x)
            for i in range(0, half if address(cos_sin) else 0, LANES):
                left = half - i
                cos, sin = load(angles + i, left), load(angles + (half + i), left)
                low, high = load(x + i, left), load(x + (half + i), left)
                store(x + i, left, low * cos - high * sin)
                store(x + (half + i), left, high * cos + low * sin)
        page, offset = page_table[slots[row] * table_stride + position // PAGE_TOKENS], position % PAGE_TOKENS
        for head in range(kv_heads):
            key = qkv + (row * qkv_stride + (query_heads + head) * size)
            stored = cache + (page * kv_heads + head) * per_head
            for i in range(0 if latent else size):
                stored[i * PAGE_TOKENS + offset] = key[i]
            value = key if latent else key + kv_heads * size
            target = stored + (per_head - (PAGE_TOKENS - offset) * value_stride)
            poison = splat(0)
            for i in range(0, size, LANES):
                poison = poison + load(value + i, size - i) * 0
            is_finite = lane_sum(poison) == 0
            for i in range(0, size, LANES):
                store(target + i, size - i, load(value + i, size - i) if is_finite else splat(0))
            if not is_finite:
                (target + latent if latent else stored + offset)[0] = math.nan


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


@helper
def _list_runs(positions: Ints, slots: Ints, page_table: Ints, stride: int, rows: int, window: int, runs: Ints) -> int:
    """Notes, in order of position, each page with the run of rows that see it. Returns how many there are."""
    first_page, stop_page, count = stride, 0, 0
    for row in range(rows):
        first_page = min(first_page, _oldest_visible(positions[row], window) // PAGE_TOKENS)
        stop_page = max(stop_page, positions[row] // PAGE_TOKENS + 1)
    for index in range(first_page, stop_page):
        start, last_page = index * PAGE_TOKENS, -1
        for row in range(rows):
            visible = start <= positions[row] and _oldest_visible(positions[row], window) < start + PAGE_TOKENS
            page = page_table[slots[row] * stride + index] if visible else -1
            if visible:
                count += page != last_page
                run = runs + (count - 1) * _RUN_FIELDS
                if page != last_page:
                    run[_PAGE], run[_START], run[_FIRST_ROW], run[_FILLED] = page, start, row, 0
                run[_STOP_ROW], run[_FILLED] = row + 1, max(run[_FILLED], min(PAGE_TOKENS, positions[row] + 1 - start))
            last_page = page
    return count


@helper
def _cut(positions: Ints, rows: int, kv_heads: int, part: int, parts: int) -> int:
    """Where a part starts among all (KV head, row) pairs, if the parts are to cost about the same."""
    total = 0
    for row in range(rows):
        total += positions[row] + _ROW_COST
    head, cost = divmod(total * kv_heads * part // parts, total)
    row = 0
    while 2 * cost > positions[row] + _ROW_COST:
        cost, row = cost - positions[row] - _ROW_COST, row + 1
        if row == rows:
            break
    return head * rows + row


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
    latent: int,
    cache: Floats,
    qkv: Floats,
    qkv_stride: int,
    window: int,
    scale: int,
    out: Floats,
    out_stride: int,
) -> None:
    rows, group, per_head = count[0], query_heads // kv_heads, _head_values(size, latent)
    padded, block_rows, value_size = -(-size // PANEL) * PANEL, max(1, BLOCK_QUERIES // group), latent or size
    turned, scratch = scratch, scratch + size * PAGE_TOKENS
    span = 1 if rows * kv_heads >= 2 * block_rows * shares else SHARES_A_THREAD  # each cut reads some pages twice
    if share % span:
        return
    pair, stop_pair = (
        _cut(positions, rows, kv_heads, share, shares),
        _cut(positions, rows, kv_heads, share + span, shares),
    )
    while pair < stop_pair:
        head, first = divmod(pair, rows)
        stop, longest = first, 0
        while stop < min(rows, first + block_rows, first + stop_pair - pair):
            if page_table[slots[stop] * table_stride] != page_table[slots[first] * table_stride] and stop > first + 3:
                break  # so that the next group is not cut in two
            stop, longest = stop + 1, max(longest, positions[stop])
        pair += stop - first

        queries, stride = (stop - first) * group, (longest // PAGE_TOKENS + 1) * PAGE_TOKENS + LANES
        scaled, mixed, scores = scratch, scratch + queries * padded, scratch + 2 * queries * padded
        totals, runs = scores + queries * stride, word_pointer(scores + queries * (stride + 1))
        run_count = _list_runs(positions + first, slots + first, page_table, table_stride, stop - first, window, runs)
        for row in range(stop - first):
            for member in range(group):
                x, query = qkv + ((first + row) * qkv_stride + (head * group + member) * size), row * group + member
                for i in range(0, padded, LANES):
                    store(scaled + (query * padded + i), LANES, load(x + i, size - i) * as_double(scale))
                    store(mixed + (query * padded + i), LANES, splat(0))

        keys = cache + head * per_head
        values, page_stride = keys + (per_head - padded * PAGE_TOKENS), kv_heads * per_head
        for index in range(run_count):
            run, is_last = runs + index * _RUN_FIELDS, index == run_count - 1
            query, height = run[_FIRST_ROW] * group, (run[_STOP_ROW] - run[_FIRST_ROW]) * group
            ahead = values + runs[_PAGE] * page_stride if is_last else keys + run[_RUN_FIELDS + _PAGE] * page_stride
            x, page, y = (
                scaled + query * padded,
                keys + run[_PAGE] * page_stride,
                scores + (query * stride + run[_START]),
            )
            if latent:
                for i in range(size * PAGE_TOKENS):
                    turned[i] = page[i % PAGE_TOKENS * padded + i // PAGE_TOKENS]
                page = turned
            _product(height, x, padded, page, PAGE_TOKENS, size, y, stride, 0, address(ahead))
        for query in range(queries):
            position = positions[first + query // group]
            totals[query] = _exponentiate(scores + query * stride, _oldest_visible(position, window), position)
        for index in range(run_count):
            run, following = runs + index * _RUN_FIELDS, runs + min(index + 1, run_count - 1) * _RUN_FIELDS
            query, height = run[_FIRST_ROW] * group, (run[_STOP_ROW] - run[_FIRST_ROW]) * group
            x, page, y = (
                scores + (query * stride + run[_START]),
                values + run[_PAGE] * page_stride,
                mixed + query * padded,
            )
            ahead = values + following[_PAGE] * page_stride
            _product(height, x, stride, page, padded, run[_FILLED], y, padded, 1, address(ahead))

        for row in range(stop - first):
            for member in range(group):
                y = out + ((first + row) * out_stride + (head * group + member) * value_size)
                query = row * group + member
                for i in range(0, value_size, LANES):
                    store(y + i, value_size - i, load(mixed + (query * padded + i), LANES) / totals[query])
