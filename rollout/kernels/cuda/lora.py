"""LoRA with an adapter for each row. `kernels.lora` describes the table.

A program takes a tile of rows through the factors of each policy that has one of them, with the other rows masked. In a
small launch several programs share a tile's policies. A row's sums have one order, whatever the other rows are.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.batch import RowCount
from rollout.kernels.cuda.matmul import _rows_of_tile
from rollout.kernels.cuda.matmul_lora import ENTRY, _aligned, _factor_at, _next_policy, _policies_of
from rollout.kernels.lora import Entry, LowRank

SPLITS = 8  # of the depth of a dense down factor, which has too few outputs to fill a GPU

_DOWN, _TOTAL_RANK, _UP, _FIRST_RANK, _RANK, _FIRST_OUTPUT, _NUM_OUTPUTS = (tl.constexpr(int(each)) for each in Entry)

_ROWS = 32
_SHRINK_RANKS = 32
_SHRINK_DEPTH_BYTES = 256
_EXPAND_RANKS = 16
_EXPAND_COLUMN_BYTES = 256
_MAX_SHARED_PROGRAMS = 8192


@triton.jit(do_not_specialize=["num_policies", "num_ups", "num_shares"])
def shrink(
    table: tl.tensor,
    num_policies: tl.tensor,
    num_ups: tl.tensor,
    num_shares: tl.tensor,
    policies: tl.tensor,
    token_rows: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    max_rank: tl.tensor,
    num_tokens: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    source_rows: tl.tensor,
    in_features: tl.tensor,
    offsets: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Writes each row of `x` times its policy's down factor to `values`, which is [rows, splits, max_rank].

    Given `offsets`, expert g has the rows from offsets[g] to offsets[g + 1], and its own part of each factor.
    The grid is (tiles of rows * num_shares, tiles of ranks, splits).
    """
    row_tile = tl.program_id(0) // num_shares
    if offsets is None:
        group = 0
        first_row = row_tile * ROWS
        num_rows = tl.load(num_tokens)
    else:
        group, first_row, num_rows = _rows_of_tile(row_tile, offsets, NUM_GROUPS, GROUPS_BLOCK, ROWS)
        if group >= NUM_GROUPS:
            return
    row = (first_row + tl.arange(0, ROWS))[:, None]
    owners = _policies_of(policies, token_rows, row, num_rows)
    owners = tl.where(owners % num_shares == tl.program_id(0) % num_shares, owners, -1)
    x_row = row
    if source_rows is not None:
        x_row = tl.load(source_rows + row, mask=row < num_rows, other=0)

    ranks = (tl.program_id(1) * RANKS + tl.arange(0, RANKS))[None, :]
    steps = tl.arange(0, DEPTH)
    split_depth = tl.cdiv(in_features, DEPTH * tl.num_programs(2)) * DEPTH
    first_feature = tl.program_id(2) * split_depth
    stop_feature = tl.minimum(first_feature + split_depth, in_features)
    x_pointers = x + x_row.to(tl.int64) * x_stride + steps[None, :]
    out_pointers = values + row.to(tl.int64) * values_stride + tl.program_id(2) * max_rank + ranks
    policy = _next_policy(owners, num_policies)
    while policy >= 0:
        entry = table + policy * num_ups * ENTRY
        total_rank = tl.load(entry + _TOTAL_RANK).to(tl.int32)
        if tl.program_id(1) * RANKS < total_rank:
            is_own = owners == policy
            down = _factor_at(entry + _DOWN, x) + (group * total_rank + ranks).to(tl.int64) * in_features
            sums = tl.zeros((ROWS, RANKS), tl.float32)
            for start in range(first_feature, stop_feature, DEPTH):
                inside = steps < in_features - start
                a = tl.load(x_pointers + start, mask=is_own & inside[None, :], other=0.0)
                b = tl.load(down + (start + steps)[:, None], mask=(ranks < total_rank) & inside[:, None], other=0.0)
                sums = tl.dot(a, b, sums, input_precision="ieee")
            tl.store(out_pointers, sums, mask=is_own & (ranks < total_rank))
        policy = _next_policy(owners, policy)


@triton.jit(do_not_specialize=["num_policies", "num_shares"])
def expand(
    table: tl.tensor,
    num_policies: tl.tensor,
    num_shares: tl.tensor,
    policies: tl.tensor,
    token_rows: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    max_rank: tl.tensor,
    num_tokens: tl.tensor,
    x: tl.tensor,  # only says what dtype the factors have
    out: tl.tensor,
    out_stride: tl.tensor,
    ALIGNED: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums each row of `values` over its splits, and adds that times its policy's up factors to `out`.

    The grid is (tiles of rows * num_shares, tiles of one up factor's outputs, up factors).
    """
    row = (tl.program_id(0) // num_shares * ROWS + tl.arange(0, ROWS))[:, None]
    owners = _policies_of(policies, token_rows, row, tl.load(num_tokens))
    owners = tl.where(owners % num_shares == tl.program_id(0) % num_shares, owners, -1)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    max_rank = _aligned(max_rank, ALIGNED)
    policy = _next_policy(owners, num_policies)
    while policy >= 0:
        entry = table + (policy * tl.num_programs(2) + tl.program_id(2)) * ENTRY
        num_outputs = _aligned(tl.load(entry + _NUM_OUTPUTS), ALIGNED)
        if tl.program_id(1) * COLUMNS < num_outputs:
            is_own = owners == policy
            rank = _aligned(tl.load(entry + _RANK), ALIGNED)
            inputs = values + row.to(tl.int64) * values_stride + _aligned(tl.load(entry + _FIRST_RANK), ALIGNED)
            up = _factor_at(entry + _UP, x) + column * rank
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first_rank in range(0, rank, RANKS):
                ranks = first_rank + tl.arange(0, RANKS)
                a = tl.zeros((ROWS, RANKS), tl.float32)
                for split in tl.static_range(SPLITS):
                    split_pointers = inputs + split * max_rank + ranks[None, :]
                    a += tl.load(split_pointers, mask=is_own & (ranks < rank)[None, :], other=0.0)
                b = tl.load(up + ranks[:, None], mask=(column < num_outputs) & (ranks < rank)[:, None], other=0.0)
                sums = tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")
            first_output = _aligned(tl.load(entry + _FIRST_OUTPUT), ALIGNED)
            out_pointers = out + row.to(tl.int64) * out_stride + first_output + column
            out_mask = is_own & (column < num_outputs)
            tl.store(out_pointers, sums + tl.load(out_pointers, mask=out_mask, other=0.0), mask=out_mask)
        policy = _next_policy(owners, policy)


def _num_shares(update: LowRank, num_programs: int) -> int:
    """Returns how many programs share the policies of a tile. In a large launch most would find nothing to do."""
    return max(1, min(update.lora.bounds.num_policies, _MAX_SHARED_PROGRAMS // max(1, num_programs)))


def launch_shrink(
    num_rows: RowCount, x: Tensor, update: LowRank, offsets: Tensor | None = None, source_rows: Tensor | None = None
) -> None:
    """Launches `shrink`. With `offsets`, `num_rows` only bounds the rows, and the depth is not split."""
    bounds = update.lora.bounds
    num_experts = 1 if offsets is None else len(offsets) - 1
    num_splits = SPLITS if offsets is None else 1
    row_tiles = min(int(num_rows), triton.cdiv(int(num_rows), _ROWS) + num_experts - 1)
    rank_tiles = triton.cdiv(bounds.total_rank, _SHRINK_RANKS)
    num_shares = _num_shares(update, row_tiles * rank_tiles * num_splits)
    shrink[(row_tiles * num_shares, rank_tiles, num_splits)](
        *(update.lora.table, bounds.num_policies, bounds.num_ups, num_shares, update.policies, update.token_rows),
        *(update.values, update.values.stride(0), bounds.total_rank),
        *(num_rows.on_device, x, x.stride(0), source_rows, x.shape[1], offsets),
        NUM_GROUPS=num_experts,
        GROUPS_BLOCK=triton.next_power_of_2(num_experts),
        ROWS=_ROWS,
        RANKS=_SHRINK_RANKS,
        DEPTH=_SHRINK_DEPTH_BYTES // x.itemsize,
    )


def launch_expand(num_rows: RowCount, x: Tensor, update: LowRank, out: Tensor) -> None:
    """Launches `expand`, after `launch_shrink` without experts."""
    bounds = update.lora.bounds
    row_tiles = triton.cdiv(int(num_rows), _ROWS)
    columns = _EXPAND_COLUMN_BYTES // x.itemsize
    column_tiles = triton.cdiv(bounds.num_outputs, columns)
    num_shares = _num_shares(update, row_tiles * column_tiles * bounds.num_ups)
    expand[(row_tiles * num_shares, column_tiles, bounds.num_ups)](
        *(update.lora.table, bounds.num_policies, num_shares, update.policies, update.token_rows),
        *(update.values, update.values.stride(0), bounds.total_rank),
        *(num_rows.on_device, x, out, out.stride(0)),
        ALIGNED=bounds.is_aligned,
        SPLITS=SPLITS,
        ROWS=_ROWS,
        RANKS=_EXPAND_RANKS,
        COLUMNS=columns,
        num_warps=8,
    )
