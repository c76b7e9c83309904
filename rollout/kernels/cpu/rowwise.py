"""Kernels that treat each token's row by itself: RMSNorm, gated activations, soft-capping, a gather and RoPE."""

from __future__ import annotations

import math

from rollout.kernels.cpu.compiler import helper
from rollout.kernels.cpu.graph import chunk_range
from rollout.kernels.cpu.simd import (
    Floats,
    Ints,
    Longs,
    Stored,
    address,
    as_double,
    exp,
    fma,
    lane_sum,
    load,
    maximum,
    minimum,
    splat,
    store,
)
from rollout.kernels.cpu.target import LANES
from rollout.kernels.specs import ActivationKind

_GELU_TANH = ActivationKind.GELU_TANH.value
_SIGMOID = ActivationKind.SIGMOID.value
_CLAMPED_SWIGLU = ActivationKind.CLAMPED_SWIGLU.value
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2 * x)


@helper
def inverse_rms(x: Floats, width: int, eps: float) -> float:
    """Returns the factor by which an RMSNorm multiplies `x` [width]."""
    squares = splat(0)
    for i in range(0, width, LANES):
        values = load(x + i, width - i)
        squares = fma(values, values, squares)
    return 1 / math.sqrt(lane_sum(squares) / width + eps)


@helper
def normalize(x: Floats, width: int, weight: Stored, eps: float, offset: float, scale: float, out: Floats) -> None:
    """Writes the RMSNorm of `x`, times (weight + offset) * scale, to `out`, which may be `x`. All are [width]."""
    factor = inverse_rms(x, width, eps) * scale
    for i in range(0, width, LANES):
        store(out + i, width - i, load(x + i, width - i) * factor * (load(weight + i, width - i) + offset))


def rms_norm(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_tokens: Longs,
    x: Floats,
    update: Floats,
    out: Floats,
    stride: int,
    num_parts: int,
    width: int,
    weight: Stored,
    eps: int,  # a float's bits, as are all the norms' numbers, so callers must pass floats
    offset: int,
    scale: int,
    update_weight: Stored,
    update_eps: int,
    update_offset: int,
    update_scale: int,
    layer_scalar: Stored,
) -> None:
    """Does what `Ops.rms_norm` does. `x`, `update` and `out` are [num_tokens, num_parts, width]."""
    scalar = lane_sum(load(layer_scalar, 1)) if address(layer_scalar) else 1
    first, stop = chunk_range(num_tokens[0] * num_parts, chunk, num_chunks)
    for part in range(first, stop):
        start = part // num_parts * stride + part % num_parts * width
        if address(update):
            factor = 1.0
            if address(update_weight):
                factor = inverse_rms(update + start, width, as_double(update_eps)) * as_double(update_scale)
            for i in range(0, width, LANES):
                left = width - i
                added = load(update + (start + i), left)
                if address(update_weight):
                    added = added * factor * (load(update_weight + i, left) + as_double(update_offset))
                store(x + (start + i), left, (load(x + (start + i), left) + added) * scalar)
        if address(out):
            normalize(x + start, width, weight, as_double(eps), as_double(offset), as_double(scale), out + start)


@helper
def write_gated(kind: int, alpha: float, limit: float, gate: Floats, up: Floats, width: int, out: Floats) -> None:
    """Writes a gated activation to `out`. All three are [width]. Each kind is gates * sigmoid(logits) * ups."""
    for i in range(0, width, LANES):
        gates = load(gate + i, width - i)
        ups = load(up + i, width - i)
        logits = gates
        if kind == _GELU_TANH:
            logits = gates * (gates * gates * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)
        elif kind == _SIGMOID:
            gates = splat(1)
        elif kind == _CLAMPED_SWIGLU:  # with the bounds first, NaN stays NaN
            gates = minimum(splat(limit), gates)
            ups = maximum(splat(-limit), minimum(splat(limit), ups)) + 1
            logits = gates * alpha
        store(out + i, width - i, gates / (exp(minimum(splat(80), logits * -1)) + 1) * ups)


def gated_activation(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_tokens: Longs,
    kind: int,
    alpha: int,  # a float's bits, as is `limit`
    limit: int,
    num_heads: int,
    width: int,
    gate: Floats,
    gate_stride: int,
    gate_head_stride: int,
    up: Floats,
    up_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Writes the activation of `gate` and `up` to `out`. All three are [num_tokens, num_heads, width]."""
    first, stop = chunk_range(num_tokens[0], chunk, num_chunks)
    for row in range(first, stop):
        for head in range(num_heads):
            gates = gate + (row * gate_stride + head * gate_head_stride)
            ups = up + (row * up_stride + head * width)
            target = out + (row * out_stride + head * width)
            write_gated(kind, as_double(alpha), as_double(limit), gates, ups, width, target)


@helper
def cap_values(x: Floats, width: int, cap: float) -> None:
    """Replaces `x` [width] with cap * tanh(x / cap). NaN stays NaN."""
    for i in range(0, width, LANES):
        growth = exp(minimum(splat(80), load(x + i, width - i) * (2 / cap)))
        store(x + i, width - i, (growth - 1) / (growth + 1) * cap)


def soft_cap(
    chunk: int, num_chunks: int, scratch: Floats, num_rows: Longs, x: Floats, stride: int, width: int, cap: int
) -> None:
    """Replaces `x` [num_rows, width] with cap * tanh(x / cap). `cap` is a float's bits."""
    first, stop = chunk_range(num_rows[0], chunk, num_chunks)
    for row in range(first, stop):
        cap_values(x + row * stride, width, as_double(cap))


def take_rows(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_rows: Longs,
    x: Floats,
    source_rows: Ints,
    out: Floats,
    width: int,
    stride: int,
) -> None:
    """Copies the rows of `x` [any, width] that `source_rows` [num_rows] names to `out` [num_rows, width]."""
    first, stop = chunk_range(num_rows[0], chunk, num_chunks)
    for row in range(first, stop):
        for i in range(0, width, LANES):
            store(out + (row * stride + i), width - i, load(x + (source_rows[row] * stride + i), width - i))


def rotate(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_tokens: Longs,
    positions: Ints,
    slots: Ints,
    angle_offsets: Ints,
    cos_sin: Floats,
    num_heads: int,
    rotary_dim: int,
    interleaved: int,
    x: Floats,
    x_stride: int,
    x_head_stride: int,
    out: Floats,
    out_stride: int,
    out_head_stride: int,
) -> None:
    """Applies RoPE to `x`, into `out`. A pair is two neighbours if `interleaved`, and else a number of each half.

    positions, slots  [num_tokens]
    angle_offsets     [num_slots]: the row of `cos_sin` for each slot's position 0
    cos_sin           [any, rotary_dim]: the cosines, then the sines
    x, out            [num_tokens, num_heads, rotary_dim]; they may be the same
    """
    half = rotary_dim // 2
    spacing = 2 if interleaved else 1  # from one pair to the next
    gap = 1 if interleaved else half  # between the two numbers of a pair
    first, stop = chunk_range(num_tokens[0], chunk, num_chunks)
    for row in range(first, stop):
        angles = cos_sin + (positions[row] + angle_offsets[slots[row]]) * rotary_dim
        for head in range(num_heads):
            source = x + (row * x_stride + head * x_head_stride)
            target = out + (row * out_stride + head * out_head_stride)
            for i in range(half):
                low = source[i * spacing]
                high = source[i * spacing + gap]
                cos = angles[i]
                sin = angles[half + i]
                target[i * spacing] = low * cos - high * sin
                target[i * spacing + gap] = high * cos + low * sin
