"""The products and lookups that a `Matrix` hands to our kernels. Each returns a new tensor."""

import dataclasses
import functools

import torch
from torch import Tensor

from rollout.kernels.batch import RowCount
from rollout.models.base import ForwardContext

_row_count = functools.lru_cache(maxsize=4096)(RowCount)


def _empty(ctx: ForwardContext, *shape: int) -> Tensor:
    return ctx.buffers["qkv"].new_empty(shape)


def project(ctx: ForwardContext, parameter: str, x: Tensor) -> Tensor:
    """Multiplies [rows, in_features] by a matrix and its adapter, into [rows, out_features]."""
    out = _empty(ctx, len(x), ctx.weights[parameter].shape[0])
    x = x.to(out.dtype).contiguous()
    # A layer may be applied to all that a cache holds, which is more than an adapter's buffer has room for.
    max_rows = len(ctx.buffers["low_rank"]) if ctx.loras else max(1, len(x))
    for start in range(0, len(x), max_rows):
        rows = x[start : start + max_rows]
        ctx.linear(parameter, rows, out[start : start + max_rows], _row_count(out.device, len(rows)), add_bias=False)
    return out


def project_by_expert(
    ctx: ForwardContext, parameter: str, num_experts: int, out_features: int, x: Tensor, expert_ids: Tensor
) -> Tensor:
    """Multiplies each of [rows, in_features] by the matrix of its own expert, into [rows, out_features]."""
    out = _empty(ctx, len(x), out_features)
    if not len(x):
        return out
    num_rows = _row_count(out.device, len(x))
    offsets = out.new_empty(num_experts + 1, dtype=torch.int32)
    source_rows = offsets.new_empty(len(x))
    sorted_rows = offsets.new_empty(len(x))
    ctx.ops.sort_by_expert(num_rows, expert_ids.int()[:, None].contiguous(), offsets, source_rows, sorted_rows)
    ctx.ops.grouped_linear(num_rows, x.to(out.dtype).index_select(0, source_rows), ctx.weights[parameter], offsets, out)
    return out.index_select(0, sorted_rows)


def look_up(ctx: ForwardContext, parameter: str, ids: Tensor) -> Tensor:
    """Looks [rows] of ids up in an embedding, into [rows, embedding_dim]."""
    table = ctx.weights[parameter]
    out = _empty(ctx, len(ids), table.shape[1])
    batch = dataclasses.replace(ctx.batch, rows=_row_count(out.device, len(ids)), tokens=ids.int().contiguous())
    ctx.ops.embed(batch, table, 0, out)
    return out


def all_reduce(ctx: ForwardContext, x: Tensor) -> Tensor:
    """Sums [rows, width] over the TP group in place, and returns it."""
    assert ctx.tp_group
    if len(x):
        ctx.tp_group.sum(_row_count(x.device, len(x)), x)
    return x
