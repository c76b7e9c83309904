"""A matrix product that sums in one fixed order, so a row's bits do not depend on the batch as cuBLAS's do."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    offsets: tl.tensor,
    group_rows: tl.tensor,
    x_step: tl.tensor,
    out_step: tl.tensor,
    ACCUMULATE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Rows vary fastest in the grid, so the programs that share a tile of weights run together.
    first_row, group = tl.program_id(0) * TILE, tl.program_id(2)
    if offsets is not None:  # each group has tiles of its own, and the grid has enough for any split of the rows
        ids = tl.arange(0, GROUPS_BLOCK)
        starts, stops = tl.load(offsets + tl.minimum(ids, GROUPS)), tl.load(offsets + tl.minimum(ids + 1, GROUPS))
        spans = tl.cdiv(stops - starts, TILE) * TILE
        is_before = tl.cumsum(spans, 0) <= first_row
        group = tl.sum(is_before.to(tl.int32))
        if group >= GROUPS:
            return
        first_row += tl.load(offsets + group) - tl.sum(tl.where(is_before, spans, 0))
        rows = tl.load(offsets + group + 1)
    row = (first_row + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    steps = tl.arange(0, DEPTH)
    left = x + group * x_step + row * x_stride + steps[None, :]
    right = weight + (group * group_rows + column) * INPUTS + steps[:, None]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = (steps < INPUTS - start) | (INPUTS % DEPTH == 0)
        a = tl.load(left + start, mask=(row < rows) & inside[None, :], other=0.0)
        b = tl.load(right + start, mask=(column < outputs) & inside[:, None], other=0.0)
        sums = tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")
    places, real = out + group * out_step + row * out_stride + column, (row < rows) & (column < outputs)
    if bias is not None:
        sums += tl.load(bias + column, mask=column < outputs, other=0.0).to(tl.float32)
    if ACCUMULATE:
        sums += tl.load(places, mask=real, other=0.0).to(tl.float32)
    tl.store(places, sums, mask=real)
