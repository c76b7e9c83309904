"""The Gated DeltaNet kernel: the convolution, the gated delta rule and the gated norm, one token after another.

Prefill takes this recurrent form too. The chunked form needs as many multiplications, and a CPU has no faster unit for
them. So a token's bits do not depend on where its sequence was cut into runs.

A head's state is cut into blocks of `_BLOCK` value columns, each [key_head_dim, columns]. Blocks are independent, and
one stays in the first-level cache between the two passes that a token makes over it.
"""

from __future__ import annotations

import math

from rollout.kernels.batch import Run
from rollout.kernels.cpu.compiler import helper, inlined
from rollout.kernels.cpu.graph import chunk_range
from rollout.kernels.cpu.rowwise import inverse_rms, normalize, write_gated
from rollout.kernels.cpu.simd import Floats, Ints, Longs, address, as_double, fma, load, prefetch, splat, store
from rollout.kernels.cpu.target import LANES
from rollout.kernels.delta_net import L2_NORM_EPS, DeltaNetSpec
from rollout.kernels.specs import ActivationKind

CHUNKS_PER_THREAD = 8

_BLOCK = 4 * LANES
_RUN_COLUMNS = len(Run)
_FIRST_ROW, _NUM_ROWS, _SOURCE, _TARGET = map(int, Run)
_Q, _K, _V, _Z, _B, _A = range(6)  # the rows of `sections`
_SILU = ActivationKind.SILU.value
_SIGMOID = ActivationKind.SIGMOID.value
_MIN_LOG_DECAY = -60.0  # a smaller decay counts as 0, which keeps denormals away


def scratch_values(spec: DeltaNetSpec) -> int:
    """Returns the scratch memory of a thread: a key head's taps, its window of inputs and its convolved channels."""
    return (2 * spec.conv_kernel_size + 1) * spec.conv_dim // spec.num_key_heads


@inlined
def _column(sections: Longs, section: int, head: int) -> int:
    """Returns the first of a key head's columns in one section of the projections."""
    return sections[3 * section] + head * sections[3 * section + 1]


@inlined
def _width(sections: Longs, section: int) -> int:
    return sections[3 * section + 2]


@helper
def _copy(source: Floats, width: int, target: Floats) -> None:
    for i in range(0, width, LANES):
        store(target + i, width - i, load(source + i, width - i))


@helper
def _clear(target: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        store(target + i, width - i, splat(0))


@helper
def _l2_norm(x: Floats, width: int, length: float) -> None:
    """Scales `x` [width] to this length, in place."""
    factor = inverse_rms(x, width, L2_NORM_EPS / width) * length / math.sqrt(width)
    for i in range(0, width, LANES):
        store(x + i, width - i, load(x + i, width - i) * factor)


@helper
def _gather_taps(
    conv_weight: Floats, sections: Longs, head: int, num_heads: int, kernel_size: int, channels: int, taps: Floats
) -> None:
    """Writes the taps of a key head's channels to `taps` [kernel_size, channels]."""
    done = 0
    for section in range(_V + 1):
        width = _width(sections, section)
        weights = conv_weight + (done * num_heads + head * width) * kernel_size
        for channel in range(width):
            for tap in range(kernel_size):
                taps[tap * channels + done + channel] = weights[channel * kernel_size + tap]
        done += width


@helper
def _convolve(window: Floats, taps: Floats, kernel_size: int, channels: int, out: Floats) -> None:
    """Writes the SiLU of the convolution to `out` [channels], and moves `window` [kernel_size, channels] up a row."""
    for i in range(0, channels, LANES):
        left = channels - i
        total = load(window + i, left) * load(taps + i, left)
        for offset in range(channels + i, kernel_size * channels, channels):
            inputs = load(window + offset, left)
            total = fma(inputs, load(taps + offset, left), total)
            store(window + (offset - channels), left, inputs)
        store(out + i, left, total)
    write_gated(_SIGMOID, 1.0, 0.0, out, out, channels, out)


@inlined
def _update_row(source: Floats, target: Floats, left: int, decay: Floats, key: Floats, delta: Floats) -> Floats:
    """Updates one vector of a block of the state, and returns it."""
    updated = fma(key, delta, load(source, left) * decay)
    store(target, left, updated)
    return updated


@inlined
def _update_block(
    source: Floats,
    target: Floats,
    depth: int,
    width: int,
    q: Floats,
    k: Floats,
    v: Floats,
    decay: float,
    beta: float,
    out: Floats,
    ahead: int,
) -> None:
    """Applies a token to a block [depth, width] of a state, and writes its outputs. It prefetches a block at `ahead`.

    The four vectors of a row are spelled out so that their sums stay in registers.
    """
    left1 = width - LANES
    left2 = width - 2 * LANES
    left3 = width - 3 * LANES
    sum0 = sum1 = sum2 = sum3 = splat(0)
    for i in range(depth):
        row = source + i * width
        key = splat(k[i])
        sum0 = fma(key, load(row, width), sum0)
        sum1 = fma(key, load(row + LANES, left1), sum1)
        sum2 = fma(key, load(row + 2 * LANES, left2), sum2)
        sum3 = fma(key, load(row + 3 * LANES, left3), sum3)
    decays = splat(decay)
    delta0 = (load(v, width) - sum0 * decays) * beta
    delta1 = (load(v + LANES, left1) - sum1 * decays) * beta
    delta2 = (load(v + 2 * LANES, left2) - sum2 * decays) * beta
    delta3 = (load(v + 3 * LANES, left3) - sum3 * decays) * beta

    sum0 = sum1 = sum2 = sum3 = splat(0)
    for i in range(depth):
        for offset in range(0, 4 * _BLOCK, 64):
            prefetch(ahead + i * 4 * _BLOCK + offset)
        old = source + i * width
        new = target + i * width
        key = splat(k[i])
        query = splat(q[i])
        sum0 = fma(query, _update_row(old, new, width, decays, key, delta0), sum0)
        sum1 = fma(query, _update_row(old + LANES, new + LANES, left1, decays, key, delta1), sum1)
        sum2 = fma(query, _update_row(old + 2 * LANES, new + 2 * LANES, left2, decays, key, delta2), sum2)
        sum3 = fma(query, _update_row(old + 3 * LANES, new + 3 * LANES, left3, decays, key, delta3), sum3)
    store(out, width, sum0)
    store(out + LANES, left1, sum1)
    store(out + 2 * LANES, left2, sum2)
    store(out + 3 * LANES, left3, sum3)


@helper
def _update_head(
    source: Floats,
    target: Floats,
    key_dim: int,
    value_dim: int,
    q: Floats,
    k: Floats,
    v: Floats,
    decay: float,
    beta: float,
    out: Floats,
    upcoming: int,
) -> None:
    """Applies a token to a value head's state. `upcoming` is the address of the state that will be read next."""
    for column in range(0, value_dim, _BLOCK):
        old = source + column * key_dim
        new = target + column * key_dim
        width = value_dim - column
        ahead = address(old + _BLOCK * key_dim) if width > _BLOCK else upcoming
        if width >= _BLOCK:  # a constant width compiles to loops without masks
            _update_block(old, new, key_dim, _BLOCK, q, k, v + column, decay, beta, out + column, ahead)
        else:
            _update_block(old, new, key_dim, width, q, k, v + column, decay, beta, out + column, ahead)


@helper
def _decay(a: float, a_log: float, dt_bias: float) -> float:
    x = a + dt_bias
    softplus = x if x > 20 else math.log1p(math.exp(x))
    log_decay = -math.exp(a_log) * softplus
    return 0.0 if log_decay < _MIN_LOG_DECAY else math.exp(log_decay)


def gated_delta_net(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_runs: Longs,
    run_table: Ints,
    state_targets: Ints,
    num_heads: int,
    kernel_size: int,
    sections: Longs,
    projected: Floats,
    stride: int,
    conv_weight: Floats,
    a_log: Floats,
    dt_bias: Floats,
    norm_weight: Floats,
    eps: int,  # a float's bits
    conv_states: Floats,
    recurrent_states: Floats,
    out: Floats,
    out_stride: int,
) -> None:
    """Does what `Ops.gated_delta_net` does. `sections` [6, 3] is `DeltaNetSpec.sections`, of `num_heads` key heads.

    A unit of work is one key head of one run, and the chunks have nearly equal numbers of tokens. A convolution's state
    is [num_heads, kernel_size - 1, a key head's channels].
    """
    key_dim = _width(sections, _K)
    group_size = _width(sections, _B)
    value_dim = _width(sections, _V) // group_size
    channels = 2 * key_dim + group_size * value_dim
    history_values = (kernel_size - 1) * channels
    head_values = key_dim * value_dim
    group_values = group_size * head_values
    taps = scratch
    window = taps + kernel_size * channels
    q = window + kernel_size * channels
    k = q + key_dim
    v = k + key_dim

    if not num_runs[0]:
        return
    last_run = run_table + (num_runs[0] - 1) * _RUN_COLUMNS
    total_rows = last_run[_FIRST_ROW] + last_run[_NUM_ROWS]
    first_unit, stop_unit = chunk_range(num_heads * total_rows, chunk, num_chunks)
    for head in range(first_unit // total_rows, (stop_unit + total_rows - 1) // total_rows):
        _gather_taps(conv_weight, sections, head, num_heads, kernel_size, channels, taps)
        for index in range(num_runs[0]):
            run = run_table + index * _RUN_COLUMNS
            if not first_unit <= head * total_rows + run[_FIRST_ROW] < stop_unit:
                continue
            next_run = run_table + min(index + 1, num_runs[0] - 1) * _RUN_COLUMNS
            next_source = recurrent_states + (max(next_run[_SOURCE], 0) * num_heads + head) * group_values
            if run[_SOURCE] < 0:
                source = recurrent_states + (run[_TARGET] * num_heads + head) * group_values
                _clear(window, history_values)
                _clear(source, group_values)
            else:
                _copy(conv_states + (run[_SOURCE] * num_heads + head) * history_values, history_values, window)
                source = recurrent_states + (run[_SOURCE] * num_heads + head) * group_values

            stop_row = run[_FIRST_ROW] + run[_NUM_ROWS]
            for row in range(run[_FIRST_ROW], stop_row):
                x = projected + row * stride
                for section in range(_V + 1):
                    newest = window + (history_values + section * key_dim)
                    _copy(x + _column(sections, section, head), _width(sections, section), newest)
                _convolve(window, taps, kernel_size, channels, q)
                _l2_norm(q, key_dim, 1 / math.sqrt(key_dim))
                _l2_norm(k, key_dim, 1.0)
                saved = state_targets[row]
                if saved >= 0:
                    _copy(window, history_values, conv_states + (saved * num_heads + head) * history_values)
                else:  # the run's last target holds the state meanwhile
                    saved = run[_TARGET]
                target = recurrent_states + (saved * num_heads + head) * group_values
                for member in range(group_size):
                    value_head = head * group_size + member
                    decay = _decay(x[_column(sections, _A, head) + member], a_log[value_head], dt_bias[value_head])
                    beta = 1 / (1 + math.exp(-x[_column(sections, _B, head) + member]))
                    old = source + member * head_values
                    new = target + member * head_values
                    upcoming = old + head_values
                    if member == group_size - 1:
                        upcoming = next_source if row == stop_row - 1 else target
                    values = v + member * value_dim
                    output = out + (row * out_stride + value_head * value_dim)
                    _update_head(old, new, key_dim, value_dim, q, k, values, decay, beta, output, address(upcoming))
                    gate = x + (_column(sections, _Z, head) + member * value_dim)
                    normalize(output, value_dim, norm_weight, as_double(eps), 0.0, 1.0, output)
                    write_gated(_SILU, 1.0, 0.0, gate, output, value_dim, output)
                source = target
