"""Finds which positions a step's rows should read together (cascade attention), on the host.

The rows are cut into tiles, each of one sequence. Adjacent tiles whose page tables start alike form a prefix tree: a
system prompt, below it the tasks, below those the episodes. A span is an edge of that tree: a run of rows, and the
positions that they have in the same pages. A tile's own span ends at its last row's position.

The tree comes from the table of full attention, which keeps all its pages. Under a sliding window, a span is read
through the sequence that is furthest behind, since that one still has every page that any of the rows can see.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rollout.kernels.batch import PAGE_TOKENS, HostBatch
from rollout.kernels.cuda.host_compiler import compiled_for_host, helper

_PAGES_AT_ONCE = 32  # compared with no branch, so that the comparison is vectorised
_TILE_COST = 32  # starting a program costs about as much as reading this many positions


class Span(IntEnum):
    """The columns of a table of spans."""

    FIRST_ROW = 0
    NUM_ROWS = 1
    START = 2
    STOP = 3
    IS_SHARED = 4  # 0 for a tile's own span
    SLOT = 5  # whose page table holds the positions


_SPAN_FIELDS = len(Span)


class SharingRules(NamedTuple):
    """What a kernel can read together, and what that costs it."""

    tile_rows: int  # the most rows that read a position at once
    state_cost: int  # keeping and merging a row's softmax state costs as much as reading this many positions
    stop_multiple: int = PAGE_TOKENS  # a shared span stops on a multiple of this
    start_multiple: int = PAGE_TOKENS  # and starts on a multiple of this; a huge one allows one level only
    tile_multiple: int = 0  # if set, a tile does not cross a position that is a multiple of this
    sliding_window: int = 0  # if set, spans leave out the pages that none of their rows can see


@helper
def _common_pages(first: np.ndarray, second: np.ndarray, limit: int) -> int:
    """Returns how many of their first `limit` pages two page tables have in common before they differ."""
    count = 0
    while count + _PAGES_AT_ONCE <= limit:
        difference = 0
        for index in range(_PAGES_AT_ONCE):
            column = np.uint64(count + index)  # Numba tests a signed index for wrapping around
            difference |= first[column] ^ second[column]
        if difference:
            break
        count += _PAGES_AT_ONCE
    while count < limit and first[count] == second[count]:
        count += 1
    return count


@helper
def _cut_tiles(positions: np.ndarray, slots: np.ndarray, rules: SharingRules, edges: np.ndarray) -> int:
    """Writes each tile's first row to `edges`, then the end of the last. Returns the number of tiles."""
    num_tiles = 0
    for row in range(len(slots)):
        is_first = row == 0 or slots[row] != slots[row - 1] or row - edges[num_tiles - 1] == rules.tile_rows
        if is_first or (rules.tile_multiple and positions[row] % rules.tile_multiple == 0):
            edges[num_tiles] = row
            num_tiles += 1
    edges[num_tiles] = len(slots)
    return num_tiles


@helper
def _earliest_row(positions: np.ndarray, first_row: int, end_row: int) -> int:
    """Returns the row with the lowest position."""
    earliest = first_row
    for row in range(first_row + 1, end_row):
        if positions[row] < positions[earliest]:
            earliest = row
    return earliest


@helper
def _first_visible(position: int, rules: SharingRules) -> int:
    """Returns the start of the first page that a row at `position` can see."""
    if not rules.sliding_window:
        return 0
    return (position + 1 - rules.sliding_window) // PAGE_TOKENS * PAGE_TOKENS


@helper
def _choose_stop(
    common: np.ndarray, edges: np.ndarray, first: int, end: int, start: int, depth: int, rules: SharingRules
) -> int:
    """Returns where the span of tiles `first` to `end`, alike up to `depth`, stops. It is `start` if none pays."""
    # No shared span can follow one that stops past `floor`, so these tiles' gain competes with their subtrees'.
    floor = depth // rules.start_multiple * rules.start_multiple
    gain_here = 0
    gain_below = 0
    reads_apart = 0  # how often a position is read if each subtree reads it for itself
    child = first
    for tile in range(first + 1, end + 1):
        if tile < end and common[tile] > depth:
            gain_below += common[tile] - depth
        else:
            if tile < end:
                gain_here += depth - floor
            reads_apart += -((edges[child] - edges[tile]) // rules.tile_rows)
            child = tile
    stop: int = depth if gain_here >= gain_below else floor
    num_rows = edges[end] - edges[first]
    reads_together = -(-num_rows // rules.tile_rows)
    saved = (stop - start) * (reads_apart - reads_together)
    return stop if saved > num_rows * rules.state_cost + reads_together * _TILE_COST else start


@helper
def _write_span(
    span: np.ndarray, first_row: int, end_row: int, start: int, stop: int, is_shared: bool, slot: int
) -> None:
    span[Span.FIRST_ROW.value] = first_row
    span[Span.NUM_ROWS.value] = end_row - first_row
    span[Span.START.value] = start
    span[Span.STOP.value] = stop
    span[Span.IS_SHARED.value] = is_shared
    span[Span.SLOT.value] = slot


def _find_spans(
    positions: np.ndarray, slots: np.ndarray, page_table: np.ndarray, fields: tuple[int, int, int, int, int, int]
) -> np.ndarray:
    rules = SharingRules(*fields)
    edges = np.empty(len(slots) + 1, np.int64)
    num_tiles = _cut_tiles(positions, slots, rules, edges)

    # How many positions each tile has in common with the one before. A full tile gains nothing from company.
    common = np.empty(num_tiles + 1, np.int64)
    for tile in range(1, num_tiles):
        before, row, after = edges[tile - 1], edges[tile], edges[tile + 1]
        num_pages = 0
        if max(row - before, after - row) < rules.tile_rows:
            limit = min(positions[before], positions[row]) // PAGE_TOKENS
            num_pages = _common_pages(page_table[slots[before]], page_table[slots[row]], limit)
        common[tile] = num_pages * PAGE_TOKENS // rules.stop_multiple * rules.stop_multiple

    # A walk in preorder. `ends` and `starts` hold the subtrees on the path to the tile `first`.
    spans = np.empty((2 * num_tiles, _SPAN_FIELDS), np.int32)
    num_spans = 0
    ends = np.empty(num_tiles + 1, np.int64)
    starts = np.empty(num_tiles + 1, np.int64)
    depths = np.empty(num_tiles + 1, np.int64)  # what all of a subtree's tiles have in common
    level = 0
    ends[0], starts[0], depths[0] = num_tiles, 0, 0
    first = 0
    while first < num_tiles:
        while first == ends[level]:
            level -= 1
        start = starts[level]
        end = first + 1
        depth = 2**62
        while start % rules.start_multiple == 0 and end < ends[level] and common[end] > depths[level]:
            depth = min(depth, common[end])
            end += 1
        first_row, end_row = edges[first], edges[end]
        earliest = _earliest_row(positions, first_row, end_row)
        visible = max(start, _first_visible(positions[earliest], rules))
        if end == first + 1:
            stop = positions[end_row - 1] + 1
            _write_span(spans[num_spans], first_row, end_row, visible, stop, False, slots[earliest])
            num_spans += 1
            first = end
            continue
        stop = _choose_stop(common, edges, first, end, visible, depth, rules)
        if stop > visible:
            _write_span(spans[num_spans], first_row, end_row, visible, stop, True, slots[earliest])
            num_spans += 1
        level += 1
        ends[level], starts[level], depths[level] = end, stop, depth
    return spans[:num_spans]


def find_spans(host: HostBatch, rules: SharingRules) -> np.ndarray:
    """Returns spans that cover each position that a row can see once. A row's spans come in order of position."""
    find = compiled_for_host(_find_spans, "(int32[::1], int32[::1], int32[:, ::1], UniTuple(int64, 6))")
    positions, slots, page_table = (np.ascontiguousarray(values, np.int32) for values in host[:3])
    spans: np.ndarray = find(positions, slots, page_table, tuple(rules))
    return spans
