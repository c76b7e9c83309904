"""Buffers, weights and comparisons for the tests of the kernels."""

import math

import numpy as np
import pytest
import torch

from rollout.kernels.backends import ops_for
from rollout.kernels.batch import RowCount
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import COPY_STATS_FIELDS, Weight
from support import TRITON_DEVICE

CPU = torch.device("cpu")

TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@pytest.fixture(params=["numba", pytest.param("triton", marks=pytest.mark.triton)])
def tuned(request, monkeypatch):
    """Makes a fresh backend."""
    # The interpreter multiplies with BLAS, whose last bit depends on a row's place in the tile. A GPU's does not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b.astype(float)).astype(dtype))

    def make(dtype=torch.float32, deterministic=True):
        if request.param == "numba":
            return ops_for("auto", CPU, dtype, 3, deterministic)
        if TRITON_DEVICE == CPU and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter does not compute in bfloat16")
        return ops_for("triton", TRITON_DEVICE, dtype, 1, deterministic)

    torch.manual_seed(0)
    return make


def bfloat16_ops():
    """Returns the CPU backend of compute_dtype="bfloat16"."""
    return ops_for("auto", CPU, torch.bfloat16, 3, True, compute_dtype=torch.bfloat16)


def buffer(ops, values, dtype=None):
    padded = torch.full((len(values), ops.row_stride(values.shape[1])), math.nan, device=ops.device)
    return padded.to(dtype or ops.activation_dtype)[:, : values.shape[1]].copy_(values)


def blank(ops, rows, columns, dtype=None):
    return buffer(ops, torch.full((rows, columns), math.nan), dtype)


def new_tally(device=CPU):
    return torch.zeros(COPY_STATS_FIELDS, dtype=torch.int64, device=device)


def weight(ops, values):
    data = torch.zeros(ops.weight_values(values.shape, ops.weight_dtype), dtype=ops.weight_dtype, device=ops.device)
    ops.write_rows(stored := Weight(data, tuple(values.shape)), 0, values, 0, values.shape[-1], new_tally(ops.device))
    return stored


def ints(ops, values):
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


def agree(run, ops, atol=None):
    def plain(result):
        return [part.cpu().float() for part in result] if isinstance(result, tuple) else result.cpu().float()

    actual, expected = run(ops), run(ReferenceOps(CPU, ops.weight_dtype, torch.float32))
    atol = TOLERANCE[ops.compute_dtype] if atol is None else atol
    torch.testing.assert_close(plain(actual), plain(expected), atol=atol, rtol=atol / 2)
    return actual


def linear(ops, x, matrix, bias=None):
    out = blank(ops, len(x), matrix.shape[0])
    ops.linear(RowCount(ops.device, len(x)), buffer(ops, x), matrix, bias, out)
    return out
