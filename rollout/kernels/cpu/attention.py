"""Paged attention on CPU.

For each KV head a page holds keys as [head_dim, PAGE_TOKENS], then values as [PAGE_TOKENS, padded head_dim]. With MLA
(`kv_lora_rank` is not 0) it holds only the second form, which is transposed into the first as it is read. In bfloat16,
each two successive rows of those matrices are interleaved, as `tile` takes them.

A query's softmax and weighted sum advance a page at a time, in order, so its bits are the same however the batch is
cut. Adjacent rows that name the same page multiply it in one tile, so the samples of a request read their prompt once.

Both kernels take these operands:

    positions, slots  [num_tokens]
    page_table        [num_slots, max pages]
    cache             [num_pages, num_kv_heads, head_values]
    qkv               [num_tokens, qkv_width], as `AttentionSpec` describes
"""

from __future__ import annotations

import math

from rollout.kernels.batch import PAGE_TOKENS
from rollout.kernels.cpu.compiler import helper, inlined
from rollout.kernels.cpu.graph import chunk_range
from rollout.kernels.cpu.rowwise import cap_values, inverse_rms, normalize
from rollout.kernels.cpu.simd import (
    Computed,
    Floats,
    Ints,
    Longs,
    Stored,
    address,
    any_above,
    as_double,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    pointer_like,
    splat,
    store,
    value_bytes,
    word_pointer,
)
from rollout.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from rollout.kernels.cpu.tile import tile

BLOCK_QUERIES = 48  # queries (rows × query heads of a KV head) that go through the pages together
CHUNKS_PER_THREAD = 4
_MIN_BLOCK_ROWS = 4
_ROW_COST = 128  # what a row costs beside its positions, in positions
_HEADROOM = 8.0  # how far a score may exceed the base score before a query's sums are rescaled
_LOWEST = -3e38  # the base score before the first page; finite, since -inf less -inf is NaN

# A run is a page with the adjacent rows that see it. Its fields are the page, the page's first position, the number of
# its tokens that any of the rows sees, and the range of the rows.
_PAGE, _START, _FILLED, _FIRST_ROW, _STOP_ROW, _RUN_FIELDS = range(6)


def head_values(head_dim: int, kv_lora_rank: int) -> int:
    """Returns the number of values that one KV head takes in a page. Rows of values are padded to whole panels."""
    key_width = 0 if kv_lora_rank else head_dim + head_dim % 2
    value_width = -(-head_dim // PANEL) * PANEL
    return PAGE_TOKENS * (key_width + value_width)


def scratch_values(heads_per_kv: int, head_dim: int, max_positions: int) -> int:
    """Returns the number of floats of scratch memory that `attend` needs on each thread."""
    queries_and_states = max(BLOCK_QUERIES, heads_per_kv) * 2 * (head_dim + PANEL + LANES)
    keys_and_scores = (head_dim + 2 * TILE_ROWS) * PAGE_TOKENS
    runs = BLOCK_QUERIES * (max_positions // PAGE_TOKENS + 1) * _RUN_FIELDS
    return queries_and_states + keys_and_scores + runs


_head_values = helper(head_values)


@inlined
def _padded(width: int) -> int:
    return -(-width // PANEL) * PANEL


@inlined
def _place(matrix: Computed, width: int, row: int, column: int) -> Computed:
    """Returns a pointer to an entry of a page's keys or values, which have `width` columns."""
    per_word = 4 // value_bytes(matrix)
    return matrix + ((row // per_word * width + column) * per_word + row % per_word)


@inlined
def _column(row: Computed, column: int) -> Computed:
    """Returns a pointer to an entry of the row of a page's keys or values that starts at `row`."""
    return row + column * (4 // value_bytes(row))


@inlined
def _num_lines(matrix: Computed, num_rows: int) -> int:
    return (num_rows * value_bytes(matrix) + 3) // 4


@helper
def _prepare_head(
    x: Floats, head_dim: int, norm: Stored, eps: float, offset: float, angles: Floats, half: int, out: Floats
) -> None:
    """Writes `x` [head_dim] to `out`, which may be `x`, after any norm and with RoPE on its first 2 * half numbers.

    `angles` [2 * half] holds the cosines, then the sines.
    """
    if address(norm):
        normalize(x, head_dim, norm, eps, offset, 1.0, out)
    elif address(out) != address(x):
        for i in range(0, head_dim, LANES):
            store(out + i, head_dim - i, load(x + i, head_dim - i))
    for i in range(0, half, LANES):
        left = half - i
        cos = load(angles + i, left)
        sin = load(angles + (half + i), left)
        low = load(out + i, left)
        high = load(out + (half + i), left)
        store(out + i, left, low * cos - high * sin)
        store(out + (half + i), left, high * cos + low * sin)


@inlined
def _store_value(value: Floats, head_dim: int, factor: float, rounded: Computed, target: Computed) -> bool:
    """Writes `value` [head_dim] times `factor` as a row of values, or zeros unless it is finite. Returns whether it is.

    `rounded` is scratch of [padded head_dim].
    """
    poison = splat(0)
    for i in range(0, head_dim, LANES):
        store(rounded + i, LANES, load(value + i, head_dim - i) * factor)
        poison = poison + load(rounded + i, LANES) * 0  # 0 for a finite number, and NaN for any other
    is_finite = lane_sum(poison) == 0
    for i in range(0, 0 if is_finite else head_dim, LANES):
        store(rounded + i, LANES, splat(0))
    for i in range(head_dim):
        _column(target, i)[0] = rounded[i]
    return is_finite


@inlined
def _store_key(key: Floats, head_dim: int, rounded: Computed, target: Computed) -> None:
    """Writes `key` [head_dim] as a column of keys. `rounded` is scratch of [padded head_dim]."""
    for i in range(0, head_dim, LANES):
        store(rounded + i, LANES, load(key + i, head_dim - i))
    for line in range(_num_lines(target, head_dim)):
        word_pointer(target)[line * PAGE_TOKENS] = word_pointer(rounded)[line]


def rotate_and_store(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_tokens: Longs,
    positions: Ints,
    slots: Ints,
    page_table: Ints,
    table_stride: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    kv_lora_rank: int,
    cache: Computed,
    qkv: Floats,
    qkv_stride: int,
    query_column: int,
    query_stride: int,
    key_column: int,  # 0 if the layer has no keys or values
    value_column: int,
    query_norm: Stored,
    key_norm: Stored,
    has_value_norm: int,
    eps_bits: int,  # a float's bits, as is the next, so callers must pass floats
    norm_offset_bits: int,
    cos_sin: Floats,
    rotary_dim: int,
    angle_offsets: Ints,
) -> None:
    """Normalises and rotates the queries and keys in `qkv`, and writes the keys and values to `cache`.

    `query_norm` and `key_norm` are [head_dim] or null, and `cos_sin` is [any, rotary_dim]. A value that is not finite
    is cached as zeros, with NaN in its key, so that it spoils only the rows that can see it.
    """
    eps = as_double(eps_bits)
    norm_offset = as_double(norm_offset_bits)
    half = rotary_dim // 2
    head_stride = _head_values(head_dim, kv_lora_rank)
    value_stride = _padded(head_dim)
    rounded = pointer_like(scratch, cache)
    first, stop = chunk_range(num_tokens[0], chunk, num_chunks)
    for row in range(first, stop):
        position = positions[row]
        angles = cos_sin + (position + angle_offsets[slots[row]]) * rotary_dim
        x = qkv + row * qkv_stride
        for head in range(num_heads):
            query = x + (query_column + head * query_stride)
            _prepare_head(query, head_dim, query_norm, eps, norm_offset, angles, half, x + head * head_dim)
        if not key_column:
            continue

        page = page_table[slots[row] * table_stride + position // PAGE_TOKENS]
        offset = position % PAGE_TOKENS
        for head in range(num_kv_heads):
            key = x + (key_column + head * head_dim)
            value = x + (value_column + head * head_dim)  # it may be the key, so it goes first
            cached_keys = cache + (page * num_kv_heads + head) * head_stride
            cached_value = _place(cached_keys + (head_stride - PAGE_TOKENS * value_stride), value_stride, offset, 0)
            factor = inverse_rms(value, head_dim, eps) if has_value_norm else 1.0
            is_finite = _store_value(value, head_dim, factor, rounded, cached_value)
            if kv_lora_rank:
                key_only_entry = _column(cached_value, kv_lora_rank)
            else:
                key_only_entry = _column(cached_keys, offset)
                _prepare_head(key, head_dim, key_norm, eps, norm_offset, angles, half, key)
                _store_key(key, head_dim, rounded, key_only_entry)
            if not is_finite:
                store(key_only_entry, 1, splat(math.nan))


@helper
def _oldest_visible(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@inlined
def _state_stride(width: int) -> int:
    """Returns the length of a query's state in the online softmax.

    A state is `width` weighted sums of values, a vector of partial sums of the weights, and then the base score, which
    all the weights are relative to.
    """
    return width + 2 * LANES


@helper
def _softmax_step(scores: Floats, first: int, stop: int, state: Floats, width: int, out: Computed) -> None:
    """Turns a query's `scores` [PAGE_TOKENS] into weights in `out`, zero outside `first` to `stop`. Updates `state`."""
    for i in range(first):
        scores[i] = -math.inf
    for i in range(stop, PAGE_TOKENS):
        scores[i] = -math.inf
    peaks = load(scores, LANES)
    base = state[width + LANES]
    for i in range(LANES, PAGE_TOKENS, LANES):
        peaks = maximum(load(scores + i, LANES), peaks)
    if any_above(peaks - base, splat(_HEADROOM)):
        peak = lane_max(peaks)
        shrink = exp(splat(base - peak))
        base = peak
        for i in range(0, width + LANES, LANES):
            store(state + i, LANES, load(state + i, LANES) * shrink)
        state[width + LANES] = base
    total = load(state + width, LANES)
    for i in range(0, PAGE_TOKENS, LANES):
        weights = exp(load(scores + i, LANES) - base)
        store(out + i, LANES, weights)
        total = total + weights
    store(state + width, LANES, total)


@helper
def _list_runs(
    positions: Ints, slots: Ints, page_table: Ints, table_stride: int, num_rows: int, window: int, runs: Ints
) -> int:
    """Fills `runs` [num_runs, _RUN_FIELDS] for a block of rows, in order of position. Returns `num_runs`."""
    first_index = table_stride
    stop_index = 0
    for row in range(num_rows):
        first_index = min(first_index, _oldest_visible(positions[row], window) // PAGE_TOKENS)
        stop_index = max(stop_index, positions[row] // PAGE_TOKENS + 1)

    num_runs = 0
    for index in range(first_index, stop_index):
        start = index * PAGE_TOKENS
        last_page = -1
        for row in range(num_rows):
            is_visible = start <= positions[row] and _oldest_visible(positions[row], window) < start + PAGE_TOKENS
            if not is_visible:
                last_page = -1
                continue
            page = page_table[slots[row] * table_stride + index]
            if page != last_page:
                new_run = runs + num_runs * _RUN_FIELDS
                new_run[_PAGE] = page
                new_run[_START] = start
                new_run[_FIRST_ROW] = row
                new_run[_FILLED] = 0
                num_runs += 1
            run = runs + (num_runs - 1) * _RUN_FIELDS
            run[_STOP_ROW] = row + 1
            run[_FILLED] = max(run[_FILLED], min(PAGE_TOKENS, positions[row] + 1 - start))
            last_page = page
    return num_runs


@helper
def _row_cost(position: int, window: int) -> int:
    return position - _oldest_visible(position, window) + _ROW_COST


@helper
def _chunk_start(positions: Ints, num_rows: int, num_kv_heads: int, window: int, chunk: int, num_chunks: int) -> int:
    """Returns where a chunk starts among all (KV head, row) pairs, if the chunks are to cost about the same."""
    head_cost = 0
    for row in range(num_rows):
        head_cost += _row_cost(positions[row], window)
    head, cost = divmod(head_cost * num_kv_heads * chunk // num_chunks, head_cost)
    row = 0
    while row < num_rows and 2 * cost > _row_cost(positions[row], window):
        cost -= _row_cost(positions[row], window)
        row += 1
    return head * num_rows + row


@helper
def _block_rows(positions: Ints, slots: Ints, page_table: Ints, table_stride: int, max_rows: int, window: int) -> int:
    """Returns how many rows make the next block. It ends early so that the next request's samples are not cut."""
    for row in range(_MIN_BLOCK_ROWS, max_rows):
        index = _oldest_visible(max(positions[0], positions[row]), window) // PAGE_TOKENS  # earlier entries are stale
        if page_table[slots[row] * table_stride + index] != page_table[slots[0] * table_stride + index]:
            return row
    return max_rows


@inlined
def _start_query(x: Floats, head_dim: int, scale: float, query: Computed, state: Floats, width: int) -> None:
    """Writes `x` [head_dim] times `scale` to `query` [padded head_dim], and empties the query's `state`."""
    for i in range(0, _padded(head_dim), LANES):
        store(query + i, LANES, load(x + i, head_dim - i) * scale)
    for i in range(0, width + LANES, LANES):
        store(state + i, LANES, splat(0))
    state[width + LANES] = _LOWEST


@inlined
def _finish_query(state: Floats, width: int, out: Floats, v_head_dim: int) -> None:
    """Divides a query's weighted sums by its total weight, into `out` [v_head_dim]."""
    total = lane_sum(load(state + width, LANES))
    for i in range(0, v_head_dim, LANES):
        store(out + i, v_head_dim - i, load(state + i, LANES) / total)


@inlined
def _attend_to_page(
    run: Ints,
    positions: Ints,
    window: int,
    softcap: float,
    heads_per_kv: int,
    head_dim: int,
    width: int,
    queries: Computed,
    states: Floats,
    scores: Floats,
    keys: Computed,
    values: Computed,
    next_page: int,
) -> None:
    """Adds one page to the states of a run's queries, a tile of queries at a time.

    `positions` is [block rows], `queries` is [block rows * heads_per_kv, padded head_dim], `states` has a state for
    each query, and `scores` is scratch of [2 * TILE_ROWS, PAGE_TOKENS]. `next_page` is the address to prefetch.
    """
    padded_dim = _padded(head_dim)
    state_stride = _state_stride(width)
    weights = pointer_like(scores + TILE_ROWS * PAGE_TOKENS, values)
    filled = run[_FILLED]
    queries_left = (run[_STOP_ROW] - run[_FIRST_ROW]) * heads_per_kv
    num_tiles = (queries_left + TILE_ROWS - 1) // TILE_ROWS
    # The tiles fetch the next page between them, as one stream.
    ahead = next_page
    step = 4 * PANEL // num_tiles
    row = run[_FIRST_ROW]
    member = 0  # which of the row's query heads is next
    first_query = row * heads_per_kv
    for tiles_left in range(num_tiles, 0, -1):
        height = queries_left // tiles_left
        x = queries + first_query * padded_dim
        y = states + first_query * state_stride
        for i in range(0, PAGE_TOKENS, PANEL):  # scores = x @ keys
            panel = _column(keys, i)
            tile(height, x, padded_dim, panel, PAGE_TOKENS, head_dim, scores + i, PAGE_TOKENS, 0, ahead, step)
            ahead += _num_lines(keys, head_dim) * step
        if softcap:
            cap_values(scores, height * PAGE_TOKENS, softcap)
        for i in range(height):
            oldest = _oldest_visible(positions[row], window) - run[_START]
            newest = positions[row] - run[_START]
            start = i * PAGE_TOKENS
            _softmax_step(scores + start, oldest, newest + 1, y + i * state_stride, width, weights + start)
            member += 1
            if member == heads_per_kv:
                row += 1
                member = 0
        for i in range(0, width, PANEL):  # y += weights @ values
            panel = _column(values, i)
            tile(height, weights, PAGE_TOKENS, panel, padded_dim, filled, y + i, state_stride, 1, ahead, step)
            ahead += _num_lines(values, filled) * step
        first_query += height
        queries_left -= height


def attend(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_tokens: Longs,
    positions: Ints,
    slots: Ints,
    page_table: Ints,
    table_stride: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    kv_lora_rank: int,
    cache: Computed,
    qkv: Floats,
    qkv_stride: int,
    window: int,
    scale: int,  # a float's bits, as is the next, so callers must pass floats
    softcap: int,
    sinks: Stored,  # [num_heads] or null
    out: Floats,
    out_stride: int,
) -> None:
    """Computes causal attention of the queries in `qkv` over `cache`, into `out` [num_tokens, num_heads, v_head_dim].

    A row sees its last `window` positions, or all of them if `window` is 0. A chunk is a range of (KV head, row) pairs.
    It is done in blocks of adjacent rows of one KV head, and each block goes through its pages once.
    """
    num_rows = num_tokens[0]
    heads_per_kv = num_heads // num_kv_heads
    head_stride = _head_values(head_dim, kv_lora_rank)
    padded_dim = _padded(head_dim)
    v_head_dim = kv_lora_rank or head_dim
    width = _padded(v_head_dim)
    state_stride = _state_stride(width)
    max_block_rows = max(1, BLOCK_QUERIES // heads_per_kv)
    max_queries = max_block_rows * heads_per_kv

    scores = scratch  # [2 * TILE_ROWS, PAGE_TOKENS]
    mla_keys = pointer_like(scores + 2 * TILE_ROWS * PAGE_TOKENS, cache)  # [head_dim, PAGE_TOKENS]
    queries = mla_keys + (head_dim + head_dim % 2) * PAGE_TOKENS  # [max_queries, padded_dim]
    states = pointer_like(queries + max_queries * padded_dim, scratch)  # [max_queries, state_stride]
    runs = word_pointer(states + max_queries * state_stride)

    # Each cut between chunks reads some pages twice, so a small batch merges the chunks of a thread.
    is_large = num_rows * num_kv_heads >= 2 * max_block_rows * num_chunks
    num_merged = 1 if is_large else CHUNKS_PER_THREAD
    if chunk % num_merged:
        return
    pair = _chunk_start(positions, num_rows, num_kv_heads, window, chunk, num_chunks)
    stop_pair = _chunk_start(positions, num_rows, num_kv_heads, window, chunk + num_merged, num_chunks)
    while pair < stop_pair:
        kv_head, first = divmod(pair, num_rows)
        max_rows = min(num_rows - first, max_block_rows, stop_pair - pair)
        block_positions = positions + first
        block_rows = _block_rows(block_positions, slots + first, page_table, table_stride, max_rows, window)
        pair += block_rows
        num_runs = _list_runs(block_positions, slots + first, page_table, table_stride, block_rows, window, runs)

        for row in range(block_rows):
            for member in range(heads_per_kv):
                head = kv_head * heads_per_kv + member
                x = qkv + ((first + row) * qkv_stride + head * head_dim)
                query = row * heads_per_kv + member
                state = states + query * state_stride
                _start_query(x, head_dim, as_double(scale), queries + query * padded_dim, state, width)
                if address(sinks):  # the sink is the first base score, so its weight is 1
                    state[width] = 1
                    state[width + LANES] = lane_sum(load(sinks + head, 1))

        for index in range(num_runs):
            run = runs + index * _RUN_FIELDS
            next_run = runs + min(index + 1, num_runs - 1) * _RUN_FIELDS
            keys = cache + (run[_PAGE] * num_kv_heads + kv_head) * head_stride
            values = keys + (head_stride - padded_dim * PAGE_TOKENS)
            if kv_lora_rank:
                for i in range(head_dim):
                    for token in range(PAGE_TOKENS):
                        _place(mla_keys, PAGE_TOKENS, i, token)[0] = _place(values, padded_dim, token, i)[0]
                keys = mla_keys
            ahead = address(cache + (next_run[_PAGE] * num_kv_heads + kv_head) * head_stride)
            _attend_to_page(
                run,
                block_positions,
                window,
                as_double(softcap),
                heads_per_kv,
                head_dim,
                width,
                queries,
                states,
                scores,
                keys,
                values,
                ahead,
            )

        for row in range(block_rows):
            for member in range(heads_per_kv):
                y = out + ((first + row) * out_stride + (kv_head * heads_per_kv + member) * v_head_dim)
                _finish_query(states + (row * heads_per_kv + member) * state_stride, width, y, v_head_dim)
