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
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Rows vary fastest in the grid, so the programs that share a tile of weights run together.
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    steps = tl.arange(0, DEPTH)
    left, right = x + row * x_stride + steps[None, :], weight + column * INPUTS + steps[:, None]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = (steps < INPUTS - start) | (INPUTS % DEPTH == 0)
        a = tl.load(left + start, mask=(row < rows) & inside[None, :], other=0.0)
        b = tl.load(right + start, mask=(column < outputs) & inside[:, None], other=0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, mask=column < outputs, other=0.0).to(tl.float32)
    tl.store(out + row * out_stride + column, sums, mask=(row < rows) & (column < outputs))
