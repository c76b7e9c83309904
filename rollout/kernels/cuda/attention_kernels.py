"""Paged attention in Triton, over the items of `attention_plan`.

A layer's cache is [num_pages, 2, PAGE_TOKENS, num_kv_heads, head_dim]. With MLA it is [num_pages, PAGE_TOKENS,
kv_lora_rank + qk_rope_head_dim]: the value, then the rest of the key. MLA's query heads are taken in groups as if each
group had a KV head. Positions past a sequence's end or behind its window may hold any bits, so they are never loaded.

Both kernels read a round's plan from one int32 table: a header, `Round.first_states`, and then the `Section`s. A grid
of any size does all of a section's work, so a CUDA graph can fix its grids before it knows the step.
"""

import math
from enum import IntEnum

import triton
import triton.language as tl

from rollout.kernels.cuda.attention_plan import Item
from rollout.kernels.cuda.rowwise import _soft_capped


class Section(IntEnum):
    """The lists in a table. The header holds where each starts, and then where the last ends."""

    WIDE_ITEMS = 0
    NARROW_ITEMS = 1
    ROWS_OF_FEW_STATES = 2
    ROWS_OF_MANY_STATES = 3


_HEADER = tl.constexpr(len(Section) + 1)
_FEW_SECTION = tl.constexpr(Section.ROWS_OF_FEW_STATES.value)
_MANY_SECTION = tl.constexpr(Section.ROWS_OF_MANY_STATES.value)
_ITEM_FIELDS = tl.constexpr(len(Item))
_FIRST_ROW = tl.constexpr(Item.FIRST_ROW.value)
_NUM_ROWS = tl.constexpr(Item.NUM_ROWS.value)
_START = tl.constexpr(Item.START.value)
_STOP = tl.constexpr(Item.STOP.value)
_SLOT = tl.constexpr(Item.SLOT.value)
_STATE = tl.constexpr(Item.STATE.value)
_IS_FINAL = tl.constexpr(Item.IS_FINAL.value)
# Scores are in powers of two. The peak starts finite, so that a block that a row cannot see changes nothing.
_LOWEST_PEAK = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _queries_of(
    plan: tl.tensor,
    item: tl.tensor,
    kv_head: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns each query's row, head and place among the states, and whether it is more than padding."""
    row_in_item = tl.arange(0, QUERIES) // GROUP
    is_real = row_in_item < tl.load(item + _NUM_ROWS)
    row = tl.load(item + _FIRST_ROW) + row_in_item
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    first_state = tl.load(plan + _HEADER + row, mask=is_real, other=0)
    state = (first_state + tl.load(item + _STATE)) * (KV_HEADS * GROUP) + head
    return row, head, state, is_real


@triton.jit
def _with_sinks(total: tl.tensor, peak: tl.tensor, sinks: tl.tensor, head: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns what each query's sums are divided by. A sink is one more score, which has no value."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head, mask=mask, other=0.0).to(tl.float32) * _LOG2_E - tl.where(mask, peak, 0))
    return tl.where(mask, total, 1.0)


# The self-check has a narrower page table than a real step, and must run the same binary.
@triton.jit(do_not_specialize=["section", "table_stride", "window"])
def attend(
    plan: tl.tensor,
    section: tl.tensor,
    positions: tl.tensor,  # [tokens]
    page_table: tl.tensor,  # [max_running, pages]
    table_stride: tl.tensor,
    qkv: tl.tensor,  # [tokens, qkv_width]
    qkv_stride: tl.tensor,
    kv_cache: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,  # of a score before it is scaled, or None
    sinks: tl.tensor,  # [num_heads] or None
    state_sums: tl.tensor,  # [states, num_heads, V_DIM]
    state_norms: tl.tensor,  # [states, num_heads, 2]: the peak score, and the total weight
    out: tl.tensor,  # [tokens, num_heads * V_DIM]
    out_stride: tl.tensor,
    GROUP: tl.constexpr,  # the query heads of a program
    KV_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    ROPE_DIM: tl.constexpr,  # MLA's qk_rope_head_dim, and otherwise 0
    ROPE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,  # positions at a time
    PAGE: tl.constexpr,
    FIXED_SPLIT: tl.constexpr,
    MERGES: tl.constexpr,  # whether a final item may have states to merge
) -> None:
    """Runs items for one KV head, with an online softmax. A query is one head of one of an item's rows."""
    kv_head = tl.program_id(0) % KV_HEADS
    first = tl.load(plan + section) + tl.program_id(0) // KV_HEADS * _ITEM_FIELDS
    stride = tl.num_programs(0) // KV_HEADS * _ITEM_FIELDS
    # What the compiler would hoist out of this loop would take registers from the one inside.
    for offset in tl.range(first, tl.load(plan + section + 1), stride, num_stages=1, disable_licm=True):
        item = plan + offset
        start = tl.load(item + _START)
        stop = tl.load(item + _STOP)
        pages = page_table + tl.load(item + _SLOT) * table_stride
        row, head, state, is_real = _queries_of(plan, item, kv_head, GROUP, KV_HEADS, QUERIES)
        columns = tl.arange(0, V_BLOCK)[None, :]
        rope_columns = tl.arange(0, ROPE_BLOCK)[None, :]
        q_mask = is_real[:, None] & (columns < V_DIM)  # [QUERIES, V_BLOCK]
        q_start = qkv + (row * qkv_stride + head * (V_DIM + ROPE_DIM))[:, None]
        q = tl.load(q_start + columns, mask=q_mask, other=0.0)
        if ROPE_DIM:
            q_rope_mask = is_real[:, None] & (rope_columns < ROPE_DIM)
            q_rope = tl.load(q_start + V_DIM + rope_columns, mask=q_rope_mask, other=0.0)
        first_position = tl.load(positions + tl.load(item + _FIRST_ROW))
        q_position = tl.load(positions + row, mask=is_real, other=first_position)

        if FIXED_SPLIT:
            resumes = tl.where(is_real, start, 0) % FIXED_SPLIT != 0
            peak = tl.load(state_norms + 2 * state, mask=resumes, other=_LOWEST_PEAK)
            total = tl.load(state_norms + 2 * state + 1, mask=resumes, other=0.0)
            sums = tl.load(state_sums + state[:, None] * V_DIM + columns, mask=q_mask & resumes[:, None], other=0.0)
        else:
            peak = tl.full((QUERIES,), _LOWEST_PEAK, tl.float32)
            total = tl.zeros((QUERIES,), tl.float32)
            sums = tl.zeros((QUERIES, V_BLOCK), tl.float32)

        # Every row sees all positions from `open_start` to `open_stop`, so blocks between them need no mask.
        least_position = tl.min(q_position)
        open_start = tl.max(q_position) + 1 - window
        open_stop = tl.minimum(least_position + 1, stop)
        first_visible = tl.maximum(least_position + 1 - window, start)
        hidden_blocks = (first_visible - start) // BLOCK
        for block in range(start + hidden_blocks * BLOCK, stop, BLOCK):
            in_block = tl.arange(0, BLOCK)
            exists = (first_visible - block <= in_block) & (in_block < stop - block)
            position = block + in_block
            page = tl.load(pages + position // PAGE, mask=exists, other=0)
            in_page = position % PAGE
            if ROPE_DIM:
                k_offset = page.to(tl.int64) * (PAGE * (V_DIM + ROPE_DIM)) + in_page * (V_DIM + ROPE_DIM)
            else:
                k_offset = page.to(tl.int64) * (2 * PAGE * KV_HEADS * V_DIM) + (in_page * KV_HEADS + kv_head) * V_DIM
            k_start = kv_cache + k_offset[:, None]
            kv_mask = exists[:, None] & (columns < V_DIM)  # [BLOCK, V_BLOCK]
            k = tl.load(k_start + columns, mask=kv_mask, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")  # [QUERIES, BLOCK]
            if ROPE_DIM:
                k_rope_mask = exists[:, None] & (rope_columns < ROPE_DIM)
                k_rope = tl.load(k_start + V_DIM + rope_columns, mask=k_rope_mask, other=0.0)
                scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
                v = k
            else:
                v = tl.load(k_start + (PAGE * KV_HEADS * V_DIM + columns), mask=kv_mask, other=0.0)
            if softcap is not None:
                scores = _soft_capped(scores, softcap)
            if (block < open_start) | (block + BLOCK > open_stop):
                newest = (tl.minimum(q_position, stop - 1) - block)[:, None]
                oldest = (q_position + 1 - window - block)[:, None]
                is_visible = (oldest <= in_block[None, :]) & (in_block[None, :] <= newest)
                scores = tl.where(is_visible, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
            weights = tl.exp2(scores * scale - new_peak[:, None])
            rescale = tl.exp2(peak - new_peak)
            total = total * rescale + tl.sum(weights, axis=1)
            sums = tl.dot(weights.to(v.dtype), v, sums * rescale[:, None], input_precision="ieee")
            peak = new_peak

        # These are worked out again, since keeping them through the loop would spill registers.
        row, head, state, is_real = _queries_of(plan, item, kv_head, GROUP, KV_HEADS, QUERIES)
        q_mask = is_real[:, None] & (columns < V_DIM)
        if tl.load(item + _IS_FINAL):
            if MERGES:
                for _ in tl.range(tl.load(item + _STATE), num_stages=1):
                    state -= KV_HEADS * GROUP
                    other_peak = tl.load(state_norms + 2 * state, mask=is_real, other=_LOWEST_PEAK)
                    other_total = tl.load(state_norms + 2 * state + 1, mask=is_real, other=0.0)
                    other_sums = tl.load(state_sums + state[:, None] * V_DIM + columns, mask=q_mask, other=0.0)
                    new_peak = tl.maximum(peak, other_peak)
                    rescale = tl.exp2(peak - new_peak)
                    weight = tl.exp2(other_peak - new_peak)
                    total = total * rescale + other_total * weight
                    sums = sums * rescale[:, None] + other_sums * weight[:, None]
                    peak = new_peak
            targets = out + (row * out_stride + head * V_DIM)[:, None] + columns
            tl.store(targets, sums / _with_sinks(total, peak, sinks, head, is_real)[:, None], mask=q_mask)
        else:
            tl.store(state_sums + state[:, None] * V_DIM + columns, sums, mask=q_mask)
            tl.store(state_norms + 2 * state, peak, mask=is_real)
            tl.store(state_norms + 2 * state + 1, total, mask=is_real)


@triton.jit
def _merge_rows(
    plan: tl.tensor,
    sinks: tl.tensor,
    state_sums: tl.tensor,
    state_norms: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    SECTION: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,  # of a program
    STATES: tl.constexpr,  # at a time
) -> None:
    head_blocks: tl.constexpr = (NUM_HEADS + HEADS - 1) // HEADS
    first = tl.load(plan + SECTION)
    num_tasks = (tl.load(plan + SECTION + 1) - first) * head_blocks
    task = tl.program_id(0)
    while task < num_tasks:
        row = tl.load(plan + first + task // head_blocks)
        head = task % head_blocks * HEADS + tl.arange(0, HEADS)
        columns = tl.arange(0, V_BLOCK)
        out_mask = (head < NUM_HEADS)[:, None] & (columns < V_DIM)[None, :]  # [HEADS, V_BLOCK]
        end_state = tl.load(plan + _HEADER + row + 1)
        peak = tl.full((HEADS,), _LOWEST_PEAK, tl.float32)
        total = tl.zeros((HEADS,), tl.float32)
        sums = tl.zeros((HEADS, V_BLOCK), tl.float32)
        for first_state in range(tl.load(plan + _HEADER + row), end_state, STATES):
            state = first_state + tl.arange(0, STATES)
            index = state[:, None] * NUM_HEADS + head[None, :]  # [STATES, HEADS]
            exists = (state < end_state)[:, None] & (head < NUM_HEADS)[None, :]
            peaks = tl.load(state_norms + 2 * index, mask=exists, other=_LOWEST_PEAK)
            totals = tl.load(state_norms + 2 * index + 1, mask=exists, other=0.0)
            parts_mask = exists[:, :, None] & out_mask[None, :, :]
            parts = tl.load(state_sums + index[:, :, None] * V_DIM + columns[None, None, :], mask=parts_mask, other=0.0)
            new_peak = tl.maximum(peak, tl.max(peaks, axis=0))
            weights = tl.exp2(peaks - new_peak[None, :])
            rescale = tl.exp2(peak - new_peak)
            total = total * rescale + tl.sum(totals * weights, axis=0)
            sums = sums * rescale[:, None] + tl.sum(parts * weights[:, :, None], axis=0)
            peak = new_peak
        targets = out + row * out_stride + head[:, None] * V_DIM + columns[None, :]
        tl.store(targets, sums / _with_sinks(total, peak, sinks, head, head < NUM_HEADS)[:, None], mask=out_mask)
        task += tl.num_programs(0)


@triton.jit
def merge_states(
    plan: tl.tensor,
    sinks: tl.tensor,
    state_sums: tl.tensor,
    state_norms: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    FEW_HEADS: tl.constexpr,  # of a program, for a row of few states
    FEW_STATES: tl.constexpr,
) -> None:
    """Writes the output of the rows that no item has finished.

    A program takes several heads of a row that has few states, or one head of a row that has many. The order of a sum
    depends only on the number of the row's states.
    """
    operands = (plan, sinks, state_sums, state_norms, out, out_stride)
    _merge_rows(*operands, _FEW_SECTION, NUM_HEADS, V_DIM, V_BLOCK, FEW_HEADS, FEW_STATES)
    _merge_rows(*operands, _MANY_SECTION, NUM_HEADS, V_DIM, V_BLOCK, 1, FEW_HEADS * FEW_STATES)
