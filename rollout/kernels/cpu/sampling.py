"""The sampling kernel: biases, penalties, temperature, the allowed tokens, top-k, top-p, min-p and the draw.

A token's score is its logit less the row's largest, over the temperature, and its weight is e**score. Each filter comes
down to a cutoff: the lowest score that is kept. Nothing is sorted.
"""

from __future__ import annotations

import math

import numpy as np

from rollout.kernels.cpu.compiler import helper, inlined
from rollout.kernels.cpu.simd import (
    Doubles,
    Floats,
    Ints,
    Longs,
    Shorts,
    exp,
    fma,
    lane_max,
    lane_min,
    lane_sum,
    load,
    maximum,
    minimum,
    splat,
    store,
    where_at_least,
)
from rollout.kernels.cpu.target import LANES
from rollout.kernels.gumbel import NUM_BINS, uniform
from rollout.kernels.specs import MAX_BIASES, MAX_SEEN, Draw

BLOCK = NUM_BINS  # a row's total is summed in float32 within a block and in float64 across blocks
_FLOOR = -1e30  # scores are clamped here; the padding past the vocabulary lies below it
_BANNED = -3e38  # takes the place of the logit of a token that is not allowed
_COLUMNS = len(Draw)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _PENALTY, _KEEP_LOGPROBS, _UNFILTERED, _SLOT = map(int, list(Draw)[:8])
_PRESENCE_PENALTY, _FREQUENCY_PENALTY, _NUM_BIASES, _NOISE_KEY, _FORCED, _ALLOWED = map(int, list(Draw)[8:])


def scratch_values(vocab_size: int) -> int:
    """Returns the number of floats of scratch memory that `sample` needs on each thread."""
    return 3 * (vocab_size + BLOCK)


_uniform = inlined(uniform)


@inlined
def _to_float32(value: float) -> float:
    return lane_max(splat(value))


@helper
def _max_logit(logits: Floats, vocab_size: int) -> float:
    """Returns the largest of `logits` [vocab_size], or NaN if any is not finite."""
    tail_start = vocab_size // LANES * LANES
    peaks = splat(-math.inf)
    poisons = splat(0)
    for i in range(0, tail_start, LANES):
        values = load(logits + i, LANES)
        peaks = maximum(values, peaks)
        poisons = poisons + values * 0  # 0 for a finite number, and NaN for any other
    peak = lane_max(peaks)
    poison = lane_sum(poisons)
    for i in range(tail_start, vocab_size):
        peak = max(peak, logits[i])
        poison = poison + logits[i] * 0
    return peak + poison


@helper
def _compute_scores(logits: Floats, vocab_size: int, peak: float, scale: float, scores: Floats, size: int) -> None:
    for i in range(0, vocab_size, LANES):
        store(scores + i, LANES, maximum((load(logits + i, vocab_size - i) - peak) * scale, splat(_FLOOR)))
    for i in range(vocab_size, size):
        scores[i] = -math.inf


@helper
def _compute_weights(
    scores: Floats, size: int, cutoff: float, weights: Floats, bin_weights: Floats
) -> tuple[float, float, float]:
    """Writes e**score for the `scores` [size] that reach `cutoff`, and 0 for the others.

    `weights` is [size], and `bin_weights` [NUM_BINS] gets the sum of each bin. Returns the sum of the weights,
    what that would be without a cutoff, and the entropy without a cutoff.
    """
    total = 0.0
    uncut_total = 0.0
    weighted_score = 0.0
    for i in range(0, NUM_BINS, LANES):
        store(bin_weights + i, LANES, splat(0))
    for start in range(0, size, BLOCK):
        sums = splat(0)
        uncut_sums = splat(0)
        weighted_scores = splat(0)
        for i in range(start, start + BLOCK, LANES):
            values = load(scores + i, LANES)
            uncut = exp(values)
            kept = where_at_least(values, splat(cutoff), uncut, splat(0))
            store(weights + i, LANES, kept)
            store(bin_weights + (i - start), LANES, load(bin_weights + (i - start), LANES) + kept)
            sums = sums + kept
            uncut_sums = uncut_sums + uncut
            weighted_scores = fma(uncut, maximum(values, splat(_FLOOR)), weighted_scores)
        total += lane_sum(sums)
        uncut_total += lane_sum(uncut_sums)
        weighted_score += lane_sum(weighted_scores)
    return total, uncut_total, math.log(uncut_total) - weighted_score / uncut_total


@helper
def _find_cutoff(scores: Floats, size: int, low: float, weights: Floats, weighted: int, target: float) -> float:
    """Returns the highest score such that the tokens at or above it weigh `target` (or number it, unless `weighted`).

    It bisects between `low` and 0, and moves each bound onto the nearest real score.
    """
    high = 0.0
    while low < high:
        # The cutoff is nearly always within a few dozen of the top, however far down the scores go.
        pivot = splat(max((low + high) / 2, 2 * high - 16))
        if lane_max(pivot) <= low:
            pivot = splat(high)
        above = splat(0)  # the lowest scores that reach the pivot
        below = splat(-math.inf)  # the highest that do not
        total = 0.0
        for start in range(0, size, BLOCK):
            sums = splat(0)
            block_above = splat(0)
            block_below = splat(-math.inf)
            for i in range(start, start + BLOCK, LANES):
                values = load(scores + i, LANES)
                amounts = load(weights + i, LANES) if weighted else splat(1)
                sums = sums + where_at_least(values, pivot, amounts, splat(0))
                block_above = minimum(where_at_least(values, pivot, values, splat(0)), block_above)
                block_below = maximum(where_at_least(values, pivot, splat(-math.inf), values), block_below)
            above = minimum(above, block_above)
            below = maximum(below, block_below)
            total = total + lane_sum(sums)
        if total >= target:
            low = lane_min(above)
        else:
            high = lane_max(below)
    return low


@helper
def _gumbel_max(weights: Floats, first: int, stop: int, stride: int, key: float, index_offset: int) -> int:
    """Returns the index of the winner among `weights[first:stop:stride]`. A weight of 0 never wins."""
    winner = first
    best = 0.0
    for index in range(first, stop, stride):
        noise = _uniform(np.uint64(key), np.uint64(index_offset + index))
        if weights[index] > best * (1 - noise):  # -log(u) is at least 1 - u, so few need the logarithm
            value = weights[index] / -math.log(noise)
            if value > best:
                winner = index
                best = value
    return winner


@inlined
def _draw_token(key: float, weights: Floats, bin_weights: Floats, vocab_size: int) -> int:
    drawn_bin = _gumbel_max(bin_weights, 0, NUM_BINS, 1, key, 0)
    return _gumbel_max(weights, drawn_bin, vocab_size, NUM_BINS, key, NUM_BINS)


@inlined
def _apply_penalties(logits: Floats, vocab_size: int, seen: Shorts, draw: Doubles) -> None:
    penalty = draw[_PENALTY]
    for i in range(vocab_size):
        if seen[i]:
            logits[i] = logits[i] / penalty if logits[i] > 0 else logits[i] * penalty
            if seen[i] > 1:
                logits[i] -= (seen[i] - 1) * draw[_FREQUENCY_PENALTY] + draw[_PRESENCE_PENALTY]


@helper
def _ban_tokens(logits: Floats, vocab_size: int, allowed: Ints) -> None:
    """Overwrites the logits whose bits in `allowed` are not set."""
    for start in range(0, vocab_size, 32):
        word = allowed[start // 32]
        if word != -1:
            for bit in range(min(32, vocab_size - start)):
                logits[start + bit] = logits[start + bit] if (word >> bit) & 1 else _BANNED


@inlined
def _filter_cutoff(
    draw: Doubles, scores: Floats, vocab_size: int, size: int, weights: Floats, bin_weights: Floats
) -> float:
    """Returns the lowest score that top-k, top-p and min-p keep, applied in that order."""
    cutoff = float(_to_float32(_FLOOR))
    if draw[_TEMPERATURE] > 0:
        # `weighted` is made from `size`, because Numba would compile `_find_cutoff` again for each literal.
        if 0 < draw[_TOP_K] < vocab_size:
            cutoff = _find_cutoff(scores, size, cutoff, weights, size * 0, draw[_TOP_K])
        if draw[_TOP_P] < 1:
            nucleus = draw[_TOP_P] * _compute_weights(scores, size, cutoff, weights, bin_weights)[0]
            cutoff = _find_cutoff(scores, size, cutoff, weights, size, nucleus)
        if draw[_MIN_P] > 0:
            cutoff = max(cutoff, math.log(draw[_MIN_P]))
    return cutoff


def sample(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_rows: Longs,
    all_logits: Floats,
    logits_stride: int,
    vocab_size: int,
    draws: Doubles,
    all_seen: Shorts,
    bias_ids: Ints,
    biases: Floats,
    allowed: Ints,
    token_ids: Ints,
    logprobs: Floats,
    entropies: Floats,
) -> None:
    """Does what `Ops.sample` says. The four arguments after `draws` are its `SamplerTables`."""
    size = (vocab_size + BLOCK - 1) // BLOCK * BLOCK
    scores = scratch
    weights = scratch + size
    bin_weights = scratch + 2 * size
    for row in range(chunk, num_rows[0], num_chunks):
        logits = all_logits + row * logits_stride
        draw = draws + row * _COLUMNS
        slot = int(draw[_SLOT])
        for i in range(slot * MAX_BIASES, slot * MAX_BIASES + int(draw[_NUM_BIASES])):
            logits[bias_ids[i]] += biases[i]
        seen = all_seen + slot * vocab_size
        has_penalties = draw[_PENALTY] != 1 or draw[_PRESENCE_PENALTY] != 0 or draw[_FREQUENCY_PENALTY] != 0
        if has_penalties:
            _apply_penalties(logits, vocab_size, seen, draw)
        uncut_peak = _max_logit(logits, vocab_size)
        if math.isnan(uncut_peak):
            token_ids[row] = -1
            continue

        temperature = draw[_TEMPERATURE]
        scale = min(1 / temperature, -_FLOOR) if temperature > 0 else 1.0
        peak = uncut_peak
        _compute_scores(logits, vocab_size, peak, scale, scores, size)
        uncut = (0.0, 0.0, 0.0)
        if draw[_ALLOWED]:
            uncut = _compute_weights(scores, size, float(_FLOOR), weights, bin_weights)
            _ban_tokens(logits, vocab_size, allowed + (int(draw[_ALLOWED]) - 1) * ((vocab_size + 31) // 32))
            peak = _max_logit(logits, vocab_size)
            _compute_scores(logits, vocab_size, peak, scale, scores, size)
        cutoff = _filter_cutoff(draw, scores, vocab_size, size, weights, bin_weights)
        total, uncut_total, entropy = _compute_weights(scores, size, cutoff, weights, bin_weights)
        if draw[_ALLOWED]:
            _, uncut_total, entropy = uncut

        token = int(draw[_FORCED])
        if token < 0 and temperature > 0:
            token = _draw_token(draw[_NOISE_KEY], weights, bin_weights, vocab_size)
        elif token < 0:
            token = 0
            while logits[token] < peak:
                token += 1

        log_total = _to_float32(math.log(total))
        is_cut = scores[token] < _to_float32(cutoff) or logits[token] < _BANNED / 2
        if draw[_UNFILTERED]:
            log_total = _to_float32(math.log(uncut_total) + min((uncut_peak - peak) * scale, -_FLOOR))
        token_ids[row] = token
        logprobs[row] = -math.inf if is_cut and not draw[_UNFILTERED] else scores[token] - log_total
        entropies[row] = entropy
        if has_penalties:
            seen[token] = min(max(seen[token], 1), MAX_SEEN - 1) + 1
        if draw[_KEEP_LOGPROBS] > 1:
            cutoff = _FLOOR
        if draw[_KEEP_LOGPROBS]:
            for i in range(0, vocab_size, LANES):
                values = load(scores + i, LANES)
                kept = where_at_least(values, splat(cutoff), values - log_total, splat(-math.inf))
                kept = where_at_least(load(logits + i, vocab_size - i), splat(_BANNED / 2), kept, splat(-math.inf))
                store(logits + i, vocab_size - i, kept)
