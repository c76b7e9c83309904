"""The matrix product for what cuBLAS cannot do: experts, and rows whose bits must not depend on the batch.

With one tiling, an output is summed in one fixed order, wherever its row lies.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.cuda.matmul_lora import _policies_of, _with_expert_update
from rollout.kernels.cuda.matmul_tilings import Tiling
from rollout.kernels.cuda.rowwise import _gated
from rollout.kernels.lora import LowRank
from rollout.kernels.specs import PLAIN_EXPERTS, ExpertSpec, Weight

_VECTOR = tl.constexpr(8)  # the 16-bit values in one load


@triton.jit
def _rows_of_tile(
    row_tile: tl.tensor, offsets: tl.tensor, NUM_GROUPS: tl.constexpr, GROUPS_BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's group, its first row and the end of the group's rows. Each group has tiles of its own.

    A tile past the last gets the group NUM_GROUPS or more.
    """
    ids = tl.arange(0, GROUPS_BLOCK)
    starts = tl.load(offsets + tl.minimum(ids, NUM_GROUPS))
    stops = tl.load(offsets + tl.minimum(ids + 1, NUM_GROUPS))
    num_tiles = tl.cdiv(stops - starts, ROWS)
    is_before = tl.cumsum(num_tiles, 0) <= row_tile
    group = tl.sum(is_before.to(tl.int32))
    tile_in_group = row_tile - tl.sum(tl.where(is_before, num_tiles, 0))
    first_row = tl.load(offsets + tl.minimum(group, NUM_GROUPS)) + tile_in_group * ROWS
    return group, first_row, tl.load(offsets + tl.minimum(group + 1, NUM_GROUPS))


# No size is a constant, so all layers share a few binaries, and the self-check runs those that serve.
@triton.jit(do_not_specialize=["num_rows"])
def linear(
    x: tl.tensor,
    x_stride: tl.tensor,
    source_rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    num_rows: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    offsets: tl.tensor,
    group_rows: tl.tensor,
    x_group_stride: tl.tensor,
    out_group_stride: tl.tensor,
    lora_table: tl.tensor,  # these five are a `LowRank`, or None
    policies: tl.tensor,
    token_rows: tl.tensor,
    low_rank: tl.tensor,
    low_rank_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    LORA_ALIGNED: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    EVEN_DEPTH: tl.constexpr,  # whether DEPTH divides `in_features`
    ALIGNED: tl.constexpr,  # whether _VECTOR divides both strides and both numbers of features
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Writes x @ weight.T + bias to `out`.

        x            [num_rows, in_features], or any number of rows with `source_rows`
        source_rows  [num_rows] or None: the row of `x` behind each row of `out`
        weight       [out_features, in_features]
        bias         [out_features] for each matrix, or None
        out          [num_rows, out_features]

    `weight` may be a stack of matrices, `group_rows` rows apart. Matrix g takes the rows from offsets[g] to
    offsets[g + 1] or, if `offsets` is None, x[:, g] into out[:, g]. With GATED, each is a gate matrix and, from its
    middle row on or if INTERLEAVED in every second row, an up matrix. The result is then their activation.

    The grid is (tiles, matrices that have no offsets).
    """
    if ALIGNED:  # Triton notices only multiples of 16, and would read a rank's 360 columns one value at a time
        x_stride = x_stride // _VECTOR * _VECTOR
        out_stride = out_stride // _VECTOR * _VECTOR
        in_features = in_features // _VECTOR * _VECTOR
        out_features = out_features // _VECTOR * _VECTOR
    MATRICES: tl.constexpr = 2 if GATED else 1
    OUT_COLUMNS: tl.constexpr = COLUMNS // MATRICES
    num_column_tiles = tl.cdiv(out_features, OUT_COLUMNS)
    num_row_tiles = tl.num_programs(0) // num_column_tiles
    row_tile, column_tile = tl.swizzle2d(
        tl.program_id(0) // num_column_tiles, tl.program_id(0) % num_column_tiles, num_row_tiles, num_column_tiles, BAND
    )
    if offsets is None:
        group = tl.program_id(1)
        first_row = row_tile * ROWS
    else:
        group, first_row, num_rows = _rows_of_tile(row_tile, offsets, NUM_GROUPS, GROUPS_BLOCK, ROWS)
        if group >= NUM_GROUPS:
            return
    row = (first_row + tl.arange(0, ROWS))[:, None]
    x_row = row
    if source_rows is not None:
        x_row = tl.load(source_rows + row, mask=row < num_rows, other=0)

    lanes = tl.arange(0, COLUMNS)[None, :]
    if GATED:  # a gate column and its up column are neighbours, so that one thread holds both sums
        column = column_tile * OUT_COLUMNS + lanes // 2
        matrix = lanes % 2
    else:
        column = column_tile * OUT_COLUMNS + lanes
        matrix = 0
    if INTERLEAVED:
        weight_row = column_tile * COLUMNS + lanes
        bias_row = weight_row
    else:
        weight_row = column + matrix * (group_rows // 2)
        bias_row = column + matrix * out_features
    steps = tl.arange(0, DEPTH)
    x_pointers = x + group * x_group_stride + x_row.to(tl.int64) * x_stride + steps[None, :]
    weight_pointers = weight + (group * group_rows + weight_row).to(tl.int64) * in_features + steps[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, in_features, DEPTH):
        inside = (steps < in_features - start) | EVEN_DEPTH
        a = tl.load(x_pointers + start, mask=(row < num_rows) & inside[None, :], other=0.0)
        b = tl.load(weight_pointers + start, mask=(column < out_features) & inside[:, None], other=0.0)
        sums = tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")

    if lora_table is not None:
        owners = _policies_of(policies, token_rows, row, num_rows)
        inputs = low_rank + row * low_rank_stride
        up_row = (column * NUM_GROUPS + group) * MATRICES + matrix
        sums = _with_expert_update(sums, lora_table, owners, inputs, up_row, column < out_features, x, LORA_ALIGNED)
    if bias is not None:
        bias_pointers = bias + group * MATRICES * out_features + bias_row
        sums += tl.load(bias_pointers, mask=column < out_features, other=0.0).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (ROWS, OUT_COLUMNS, 2)))
        results = _gated(gate, up, ACTIVATION, alpha, limit)
    else:
        results = sums
    out_column = (column_tile * OUT_COLUMNS + tl.arange(0, OUT_COLUMNS))[None, :]
    out_pointers = out + group * out_group_stride + row.to(tl.int64) * out_stride + out_column
    out_mask = (row < num_rows) & (out_column < out_features)
    tl.store(out_pointers, results, mask=out_mask)


def multiply(
    tiling: Tiling,
    num_rows: int,
    x: Tensor,
    weight: Weight,
    out: Tensor,
    *,
    bias: Weight | None = None,
    offsets: Tensor | None = None,
    source_rows: Tensor | None = None,
    gated: bool = False,
    spec: ExpertSpec = PLAIN_EXPERTS,
    update: LowRank | None = None,
) -> None:
    """Launches `linear`. With `offsets`, `num_rows` only bounds the rows, and the grid suits any split of them."""
    in_features = weight.shape[1]
    out_features = out.shape[-1]
    if x.dim() == 3:  # a matrix for each head
        num_heads = x.shape[1]
        head_strides = (x.stride(1), out.stride(1))
    else:
        num_heads = 1
        head_strides = (0, 0)
    num_experts = 1 if offsets is None else len(offsets) - 1
    row_tiles = min(num_rows, triton.cdiv(num_rows, tiling.rows) + num_experts - 1)
    column_tiles = triton.cdiv(2 * out_features if gated else out_features, tiling.columns)
    activation, is_interleaved = spec
    lora: tuple[Tensor | int | None, ...] = (None,) * 5
    if update:
        lora = (update.lora.table, update.policies, update.token_rows, update.values, update.values.stride(0))
    linear[(row_tiles * column_tiles, num_heads)](
        x,
        x.stride(0),
        source_rows,
        weight.data,
        bias.data if bias else None,
        out,
        out.stride(0),
        num_rows,
        in_features,
        out_features,
        offsets,
        weight.shape[0] // (num_heads * num_experts),
        *head_strides,
        *lora,
        activation.alpha,
        activation.limit,
        LORA_ALIGNED=update.lora.bounds.is_aligned if update else False,
        GATED=gated,
        INTERLEAVED=is_interleaved,
        ACTIVATION=int(activation.kind),
        NUM_GROUPS=num_experts,
        GROUPS_BLOCK=triton.next_power_of_2(num_experts),
        EVEN_DEPTH=in_features % tiling.depth == 0,
        ALIGNED=math.gcd(x.stride(0), out.stride(0), in_features, out_features) % _VECTOR.value == 0,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        BAND=tiling.band,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
