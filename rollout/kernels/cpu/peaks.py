"""Jobs that reach this processor's limits, for the roofline."""

from __future__ import annotations

from collections.abc import Callable

import torch

from rollout.kernels.cpu.compiler import compiled, inlined
from rollout.kernels.cpu.graph import CpuGraph, Threads, chunk_range
from rollout.kernels.cpu.simd import Computed, Floats, fma, fma_pairs, lane_numbers, load, splat, store, value_bytes
from rollout.kernels.cpu.target import LANES
from rollout.kernels.memory import Arena

_CHAINS = 12  # independent sums, enough to fill the multiply-add units
_ROUNDS = 1 << 24
_FLOATS_READ = 1 << 28  # far more than any cache
_STREAMS = 4
_ONES = 0x3F803F80  # two of them, in bfloat16


@inlined
def _step(like: Computed, x: Floats, total: Floats) -> Floats:
    """Does the multiply-add of a product whose inputs are the kind of values that `like` points to."""
    if value_bytes(like) == 2:
        return fma_pairs(lane_numbers() | _ONES, lane_numbers() | _ONES, total)
    return fma(total, x, x)


def _multiply_add(chunk: int, num_chunks: int, scratch: Floats, like: Computed) -> None:
    """Does nothing but multiply-adds. The sums are _CHAINS variables, so that they stay in registers."""
    a, b, c, d, e, f = splat(chunk), splat(1), splat(2), splat(3), splat(4), splat(5)
    g, h, i, j, k, m = splat(6), splat(7), splat(8), splat(9), splat(10), splat(11)
    x = splat(1 / (num_chunks + 1))
    for _ in range(_ROUNDS):
        a, b, c, d = _step(like, x, a), _step(like, x, b), _step(like, x, c), _step(like, x, d)
        e, f, g, h = _step(like, x, e), _step(like, x, f), _step(like, x, g), _step(like, x, h)
        i, j, k, m = _step(like, x, i), _step(like, x, j), _step(like, x, k), _step(like, x, m)
    store(scratch, LANES, a + b + c + d + e + f + g + h + i + j + k + m)


def _read(chunk: int, num_chunks: int, scratch: Floats, values: Floats) -> None:
    """Reads `values` [_FLOATS_READ] once, as several streams."""
    part = _FLOATS_READ // _STREAMS
    first, stop = chunk_range(part // LANES, chunk, num_chunks)
    total = splat(0)
    for index in range(first, stop):
        line = splat(0)
        for stream in range(_STREAMS):
            line = line + load(values + (stream * part + index * LANES), LANES)
        total = total + line
    store(scratch, LANES, total)


def _graph_of(kernel: Callable[..., None], num_threads: int, values: torch.Tensor) -> CpuGraph:
    threads = Threads(num_threads)
    threads.reserve_scratch(LANES)
    graph = CpuGraph(threads)
    graph.add_kernel(compiled(kernel, incoming=values.dtype), num_threads, [values])
    return graph


def arithmetic(num_threads: int, dtype: torch.dtype) -> tuple[Callable[[], object], int]:
    """Returns a job that is bound by arithmetic, and the number of floating-point operations that it does."""
    num_products = num_threads * _ROUNDS * _CHAINS * LANES * 4 // dtype.itemsize
    return _graph_of(_multiply_add, num_threads, torch.empty(1, dtype=dtype)), 2 * num_products


def reading(num_threads: int) -> tuple[Callable[[], object], int]:
    """Returns a job that is bound by memory bandwidth, and the number of bytes that it reads."""
    (values,) = Arena([((_FLOATS_READ,), torch.float32)], torch.device("cpu")).tensors
    values.fill_(1)
    return _graph_of(_read, num_threads, values), values.nbytes
