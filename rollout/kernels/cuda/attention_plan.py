"""Cuts a step's attention into items, on the host. An item is a tile of rows over a run of positions.

Rows read the prefixes that they share together (`prefix_tree`), and long spans are split along the KV so that a few
sequences still fill the GPU. A row that is covered by one item gets its output from it. Otherwise its items leave
softmax states. A narrow item that has all of its rows' own positions merges those that the wide launch has left, as in
most decode steps. A last launch merges the rest.

With `fixed_split`, a row has one state for each run of that many positions, whatever else is in the step. Where a
shared prefix stops within a run, the row's own item resumes that state. Its blocks are then folded in the same order
as if nothing were shared, so its bits do not depend on the batch.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rollout.kernels.batch import HostBatch
from rollout.kernels.cuda.host_compiler import compiled_for_host, helper
from rollout.kernels.cuda.prefix_tree import SharingRules, Span, find_spans

SPLIT_MULTIPLE = 128  # splits are whole multiples of this long, but for a span's last. The kernel's blocks divide it
MIN_SPLIT_LENGTH = 256
_MAX_STATES_MERGED_BY_AN_ITEM = 8  # it takes them one at a time, where the last launch takes many


class Item(IntEnum):
    """The columns of a table of items. An item is the work of one program for each KV head."""

    FIRST_ROW = 0
    NUM_ROWS = 1
    START = 2  # the positions to attend to
    STOP = 3
    SLOT = 4  # whose page table holds them
    STATE = 5  # which of each row's states it writes
    IS_FINAL = 6  # if set, it merges the states before that one instead, and writes the output
    IS_NARROW = 7  # which launch runs it


_ITEM_FIELDS = len(Item)


class PlanConfig(NamedTuple):
    """What the plan must know about the kernel and the GPU."""

    sharing: SharingRules  # its `tile_rows` are those of the wide launch
    narrow_rows: int  # the most rows of an item of the narrow launch
    wide_items: int  # how many items of each launch fill the GPU
    narrow_items: int
    fixed_split: int  # 0 splits by the load
    max_states: int  # that the workspace holds


class Round(NamedTuple):
    """The launches for a run of rows whose states fit the workspace. The longest items come first."""

    wide: np.ndarray  # [items, len(Item)]: of many rows or, with a fixed split, the shared ones. They run first
    narrow: np.ndarray  # [items, len(Item)]: the others
    first_states: np.ndarray  # [rows + 1], from the step's first row: where each row's states start in the workspace
    merged_rows: np.ndarray  # those that no item finishes


@helper
def _cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


@helper
def _count_splits(
    lengths: np.ndarray, num_tiles: np.ndarray, is_narrow: np.ndarray, launch: int, wanted: int, num_splits: np.ndarray
) -> None:
    """Shares out the `wanted` items of one launch among its spans, by their work."""
    work = 0
    for span in range(len(lengths)):
        if is_narrow[span] == launch:
            work += lengths[span] * num_tiles[span]
    for span in range(len(lengths)):
        if is_narrow[span] == launch:
            # Shares are rounded down, since a few programs more than the GPU holds would take as long again.
            num_splits[span] = max(1, min(lengths[span] * wanted // work, lengths[span] // MIN_SPLIT_LENGTH))


def _cut_items(
    spans: np.ndarray, first_row_of_round: int, end_row_of_round: int, sizes: tuple[int, int, int, int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the items of the spans, unsorted, `Round.first_states`, and whether the last launch merges each row."""
    tile_rows, narrow_rows, wide_items, narrow_items, fixed_split = sizes
    first_rows = spans[:, Span.FIRST_ROW.value]
    num_rows = spans[:, Span.NUM_ROWS.value]
    starts = spans[:, Span.START.value]
    stops = spans[:, Span.STOP.value]
    is_shared = spans[:, Span.IS_SHARED.value]

    lengths = np.empty(len(spans), np.int64)
    num_tiles = np.empty(len(spans), np.int64)
    is_narrow = np.empty(len(spans), np.int64)
    num_splits = np.empty(len(spans), np.int64)
    for span in range(len(spans)):
        lengths[span] = stops[span] - starts[span]
        num_tiles[span] = _cdiv(num_rows[span], tile_rows)
        is_narrow[span] = not is_shared[span] if fixed_split else num_rows[span] <= narrow_rows
        if fixed_split:
            num_splits[span] = _cdiv(stops[span], fixed_split) - starts[span] // fixed_split
    if not fixed_split:  # the launches run one after the other, so each must fill the GPU by itself
        for launch, wanted in enumerate((wide_items, narrow_items)):
            _count_splits(lengths, num_tiles, is_narrow, launch, wanted, num_splits)
    num_items = 0
    for span in range(len(spans)):
        num_items += num_splits[span] * num_tiles[span]

    items = np.empty((num_items, _ITEM_FIELDS), np.int32)
    first_states = np.empty(end_row_of_round + 1, np.int32)
    needs_merge = np.empty(end_row_of_round + 1, np.bool_)
    for row in range(len(first_states)):
        first_states[row] = 0
        needs_merge[row] = False
    num_states = first_states[first_row_of_round + 1 :]  # of each row, until they are summed
    num_items = 0
    for span in range(len(spans)):
        first_row, start, stop = first_rows[span], starts[span], stops[span]
        first_state = start // fixed_split if fixed_split else num_states[first_row]
        # An item can count only on the states of an earlier launch.
        may_merge = is_narrow[span] and not fixed_split and not needs_merge[first_row_of_round + first_row]
        max_states = _MAX_STATES_MERGED_BY_AN_ITEM if may_merge else 0
        is_final = not is_shared[span] and num_splits[span] == 1 and first_state <= max_states
        num_multiples = _cdiv(lengths[span], SPLIT_MULTIPLE)
        split_stop = start
        for split in range(num_splits[span]):
            split_start = split_stop
            if fixed_split:
                split_stop = (first_state + split + 1) * fixed_split
            else:
                split_stop = start + (split + 1) * num_multiples // num_splits[span] * SPLIT_MULTIPLE
            for tile in range(num_tiles[span]):
                item = items[num_items]
                item[Item.FIRST_ROW.value] = first_row_of_round + first_row + tile * tile_rows
                item[Item.NUM_ROWS.value] = min(tile_rows, num_rows[span] - tile * tile_rows)
                item[Item.START.value] = split_start
                item[Item.STOP.value] = min(split_stop, stop)
                item[Item.SLOT.value] = spans[span, Span.SLOT.value]
                item[Item.STATE.value] = first_state + split
                item[Item.IS_FINAL.value] = is_final
                item[Item.IS_NARROW.value] = is_narrow[span]
                num_items += 1
        if not is_final:
            for row in range(first_row, first_row + num_rows[span]):
                num_states[row] = first_state + num_splits[span]
                if not is_shared[span] or is_narrow[span]:
                    needs_merge[first_row_of_round + row] = True
    for row in range(1, len(first_states)):
        first_states[row] += first_states[row - 1]
    return items, first_states, needs_merge


def _plan_rows(host: HostBatch, first_row: int, end_row: int, config: PlanConfig) -> list[Round]:
    rows = slice(first_row, end_row)
    spans = find_spans(HostBatch(host.positions[rows], host.slots[rows], host.page_table), config.sharing)
    cut = compiled_for_host(_cut_items, "(int32[:, ::1], int64, int64, UniTuple(int64, 5))")
    tile_rows = config.sharing.tile_rows
    sizes = (tile_rows, config.narrow_rows, config.wide_items, config.narrow_items, config.fixed_split)
    items, first_states, needs_merge = cut(spans, first_row, end_row, sizes)

    if first_states[-1] <= config.max_states:
        # The longest come first, so that none is left running alone.
        is_narrow = items[:, Item.IS_NARROW]
        order = np.argsort(items[:, Item.START] - items[:, Item.STOP] + (is_narrow << 30), kind="stable")
        items = items.take(order, axis=0)
        num_wide = len(items) - np.count_nonzero(is_narrow)
        return [Round(items[:num_wide], items[num_wide:], first_states, needs_merge.nonzero()[0])]

    assert end_row - first_row > 1, "the workspace holds the states of any one row"
    rounds = []
    while first_row < end_row:
        room = first_states[first_row] + config.max_states
        num_rows = max(1, int(np.searchsorted(first_states, room, side="right")) - 1 - first_row)
        if tile_rows < num_rows < end_row - first_row:
            num_rows -= num_rows % tile_rows
        rounds += _plan_rows(host, first_row, first_row + num_rows, config)
        first_row += num_rows
    return rounds


def plan_attention(host: HostBatch, config: PlanConfig) -> list[Round]:
    """Plans a step. It has one round, unless its rows have more states than the workspace holds."""
    return _plan_rows(host, 0, len(host.slots), config)


def max_states_of_a_row(max_length: int) -> int:
    """Returns a bound on the states that a row has in a round of its own."""
    return -(-max_length // MIN_SPLIT_LENGTH)


def positions_read(rounds: list[Round], num_rows: int | None = None) -> int:
    """Returns how many positions each KV head reads, in all or in the items that start in the first `num_rows` rows."""
    items = np.concatenate([launch for each in rounds for launch in (each.wide, each.narrow)])
    if num_rows is not None:
        items = items[items[:, Item.FIRST_ROW] < num_rows]
    return int((items[:, Item.STOP] - items[:, Item.START]).sum())
