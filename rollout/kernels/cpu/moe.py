"""The kernels around an MoE layer's matrix products: selecting experts, sorting by them, and summing their results.

A pair is a token with one of its `top_k` experts. Pair p is choice p % top_k of token p // top_k.
"""

from __future__ import annotations

import math

from rollout.kernels.cpu.compiler import helper, inlined
from rollout.kernels.cpu.graph import chunk_range
from rollout.kernels.cpu.simd import Floats, Ints, Longs, address, as_double, fma, load, splat, store
from rollout.kernels.cpu.target import LANES

_MASKED = -1e30  # above -inf, which marks an expert that is taken


@helper
def _take_best(values: Floats, size: int) -> int:
    """Returns the index of the first largest of `values` [size], and marks it as taken with -inf."""
    best = 0
    for index in range(1, size):
        if values[index] > values[best]:
            best = index
    values[best] = -math.inf
    return best


@inlined
def _mask_groups(
    choice_scores: Floats, num_experts: int, num_groups: int, topk_groups: int, num_best: int, scratch: Floats
) -> None:
    """Masks `choice_scores` [num_experts] outside the `topk_groups` groups whose `num_best` experts score highest."""
    group_size = num_experts // num_groups
    group_scores = scratch  # [num_groups]
    for group in range(num_groups):
        best = -math.inf
        second = -math.inf
        for i in range(group * group_size, (group + 1) * group_size):
            second = max(second, min(best, choice_scores[i]))
            best = max(best, choice_scores[i])
        group_scores[group] = best + second if num_best == 2 else best
    for _ in range(topk_groups):
        _take_best(group_scores, num_groups)
    for i in range(num_experts):
        is_kept = group_scores[i // group_size] == -math.inf
        if not is_kept:
            choice_scores[i] = _MASKED


def select_experts(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_tokens: Longs,
    router_logits: Floats,
    logits_stride: int,
    logit_bias: Floats,
    score_bias: Floats,
    expert_scales: Floats,
    num_experts: int,
    top_k: int,
    renormalize: int,
    scale: int,  # a float's bits, so callers must pass a float
    num_groups: int,
    topk_groups: int,
    group_score_experts: int,
    topk_ids: Ints,
    ids_stride: int,
    topk_weights: Floats,
) -> None:
    """Selects each token's `top_k` experts, best first, and computes their weights.

        router_logits                          [num_tokens, num_experts]
        logit_bias, score_bias, expert_scales  [num_experts] or null
        topk_ids, topk_weights                 [num_tokens, top_k]

    Scores are the softmax of the logits or, given `score_bias`, their sigmoids. That bias sways only the choice.
    """
    scores = scratch
    choice_scores = scratch + num_experts
    first, stop = chunk_range(num_tokens[0], chunk, num_chunks)
    for row in range(first, stop):
        logits = router_logits + row * logits_stride
        if address(logit_bias):
            for i in range(num_experts):
                scores[i] = logits[i] + logit_bias[i]
            logits = scores
        peak = -math.inf
        for i in range(num_experts):
            peak = max(peak, logits[i])
        total = 0.0
        for i in range(num_experts):
            if address(score_bias):
                scores[i] = 1 / (1 + math.exp(-logits[i]))
                choice_scores[i] = scores[i] + score_bias[i]
            else:
                scores[i] = math.exp(logits[i] - peak)
                choice_scores[i] = scores[i]
            if math.isnan(scores[i]):
                choice_scores[i] = 0
            total += scores[i]
        if num_groups > 1:
            group_scores = scratch + 2 * num_experts
            _mask_groups(choice_scores, num_experts, num_groups, topk_groups, group_score_experts, group_scores)

        ids = topk_ids + row * ids_stride
        topk_total = 0.0
        for i in range(top_k):
            ids[i] = _take_best(choice_scores, num_experts)
            topk_total += scores[ids[i]]
        if renormalize:
            divisor = topk_total + 1e-20
        elif address(score_bias):
            divisor = 1.0
        else:
            divisor = total
        for i in range(top_k):
            topk_weights[row * top_k + i] = scores[ids[i]] / divisor * as_double(scale)
            if address(expert_scales):
                topk_weights[row * top_k + i] *= expert_scales[ids[i]]


def sort_by_expert(
    chunk: int,
    num_chunks: int,
    scratch: Ints,
    num_tokens: Longs,
    topk_ids: Ints,
    ids_stride: int,
    top_k: int,
    num_experts: int,
    offsets: Ints,
    source_rows: Ints,
    sorted_rows: Ints,
) -> None:
    """Sorts the pairs by expert, then by token. It is a counting sort, which the first chunk does alone.

    topk_ids     [num_tokens, top_k]
    offsets      [num_experts + 1]: where each expert's pairs start in the sorted order
    source_rows  [num_tokens * top_k]: the token of each sorted pair
    sorted_rows  [num_tokens * top_k]: where each pair went
    """
    if chunk != 0:
        return
    for expert in range(num_experts + 1):
        offsets[expert] = 0
    for pair in range(num_tokens[0] * top_k):
        expert = topk_ids[pair // top_k * ids_stride + pair % top_k]
        offsets[expert + 1] += 1
    next_rows = scratch  # [num_experts]
    for expert in range(num_experts):
        offsets[expert + 1] += offsets[expert]
        next_rows[expert] = offsets[expert]
    for pair in range(num_tokens[0] * top_k):
        expert = topk_ids[pair // top_k * ids_stride + pair % top_k]
        sorted_row = next_rows[expert]
        source_rows[sorted_row] = pair // top_k
        sorted_rows[pair] = sorted_row
        next_rows[expert] += 1


def combine(
    chunk: int,
    num_chunks: int,
    scratch: Floats,
    num_tokens: Longs,
    expert_outputs: Floats,
    sorted_rows: Ints,
    topk_weights: Floats,
    top_k: int,
    gate: Floats,
    gate_stride: int,
    out: Floats,
    hidden_size: int,
    stride: int,
    accumulate: int,
) -> None:
    """Writes the weighted sum of each token's expert outputs to `out`, or with `accumulate` adds it.

    expert_outputs             [num_tokens * top_k, hidden_size], sorted by expert
    sorted_rows, topk_weights  [num_tokens, top_k]
    gate                       [num_tokens] or null: its sigmoid scales what `out` held, the shared expert's output
    out                        [num_tokens, hidden_size]
    """
    first, stop = chunk_range(num_tokens[0], chunk, num_chunks)
    for row in range(first, stop):
        shared_weight = 1 / (1 + math.exp(-gate[row * gate_stride])) if address(gate) else 1.0
        for i in range(0, hidden_size, LANES):
            left = hidden_size - i
            total = load(out + (row * stride + i), left) * shared_weight if accumulate else splat(0)
            for pair in range(row * top_k, (row + 1) * top_k):
                values = load(expert_outputs + (sorted_rows[pair] * stride + i), left)
                total = fma(splat(topk_weights[pair]), values, total)
            store(out + (row * stride + i), left, total)
