"""The kernels around an MoE layer's matrix products. No grid depends on the routing, so CUDA graphs can hold them.

A pair is a token with one of its TOP_K experts. Pair p is choice p % TOP_K of token p // TOP_K. A size that ends in
BLOCK is a power of two.
"""

import triton
import triton.language as tl


@triton.jit
def _mask_groups(
    choice_scores: tl.tensor,
    experts: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    NUM_BEST: tl.constexpr,
) -> tl.tensor:
    """Masks `choice_scores` [EXPERTS_BLOCK] outside the TOPK_GROUPS groups whose NUM_BEST experts score highest."""
    groups = tl.arange(0, GROUPS_BLOCK)
    is_member = experts[None, :] // (NUM_EXPERTS // NUM_GROUPS) == groups[:, None]
    members = tl.where(is_member, choice_scores[None, :], -float("inf"))
    group_scores = tl.max(members, 1)
    if NUM_BEST == 2:
        others = tl.where(experts[None, :] == tl.argmax(members, 1)[:, None], -float("inf"), members)
        group_scores += tl.max(others, 1)
    is_tied_before = (group_scores[None, :] == group_scores[:, None]) & (groups[None, :] < groups[:, None])
    is_better = (group_scores[None, :] > group_scores[:, None]) | is_tied_before
    num_better = tl.sum(is_better.to(tl.int32), 1)
    is_left_out = tl.max((is_member & (num_better >= TOPK_GROUPS)[:, None]).to(tl.int32), 0) > 0
    return tl.where(is_left_out, tl.minimum(choice_scores, -1e30), choice_scores)


@triton.jit(do_not_specialize=["ids_stride"], do_not_specialize_on_alignment=["topk_ids"])  # one binary for all layers
def select_experts(
    router_logits: tl.tensor,
    logits_stride: tl.tensor,
    logit_bias: tl.tensor,
    score_bias: tl.tensor,
    expert_scales: tl.tensor,
    scale: tl.tensor,
    topk_ids: tl.tensor,
    ids_stride: tl.tensor,
    topk_weights: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_BLOCK: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    GROUP_SCORE_EXPERTS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Selects each token's TOP_K experts, best first, and computes their weights. The grid is (num_tokens,).

        router_logits                          [num_tokens, NUM_EXPERTS]
        logit_bias, score_bias, expert_scales  [NUM_EXPERTS] or None
        topk_ids, topk_weights                 [num_tokens, TOP_K]

    Scores are the softmax of the logits or, given `score_bias`, their sigmoids. That bias sways only the choice.
    """
    row = tl.program_id(0)
    experts = tl.arange(0, EXPERTS_BLOCK)
    choices = tl.arange(0, TOP_K_BLOCK)
    logits = tl.load(router_logits + row * logits_stride + experts, mask=experts < NUM_EXPERTS, other=-float("inf"))
    if logit_bias is not None:
        logits += tl.load(logit_bias + experts, mask=experts < NUM_EXPERTS, other=0.0)
    if score_bias is not None:
        scores = 1 / (1 + tl.exp(tl.minimum(-logits, 80.0)))
        choice_scores = scores + tl.load(score_bias + experts, mask=experts < NUM_EXPERTS, other=0.0)
    else:
        choice_scores = tl.exp(logits - tl.max(logits))
        scores = choice_scores / tl.sum(choice_scores)
    choice_scores = tl.where(choice_scores == choice_scores, choice_scores, 0.0)  # NaN counts as 0
    choice_scores = tl.where(experts < NUM_EXPERTS, choice_scores, -float("inf"))
    if NUM_GROUPS > 1:
        choice_scores = _mask_groups(
            choice_scores, experts, NUM_EXPERTS, NUM_GROUPS, GROUPS_BLOCK, TOPK_GROUPS, GROUP_SCORE_EXPERTS
        )

    ids = tl.zeros((TOP_K_BLOCK,), tl.int32)
    weights = tl.zeros((TOP_K_BLOCK,), tl.float32)
    for choice in range(TOP_K):
        best = tl.argmax(choice_scores, 0)
        ids = tl.where(choices == choice, best, ids)
        weights = tl.where(choices == choice, tl.sum(tl.where(experts == best, scores, 0.0)), weights)
        choice_scores = tl.where(experts == best, -float("inf"), choice_scores)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids)
    tl.store(topk_ids + row * ids_stride + choices, ids, mask=choices < TOP_K)
    tl.store(topk_weights + row * TOP_K + choices, weights * scale, mask=choices < TOP_K)


@triton.jit
def _own_pairs(num_tokens: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the start and the stop of this program's chunk of the pairs."""
    num_pairs = tl.load(num_tokens).to(tl.int32) * TOP_K
    length = tl.cdiv(num_pairs, tl.num_programs(0) * BLOCK) * BLOCK
    start = tl.program_id(0) * length
    return start, tl.minimum(start + length, num_pairs)


@triton.jit
def _experts_of(
    pairs: tl.tensor, stop: tl.tensor, topk_ids: tl.tensor, ids_stride: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """Returns the expert of each of `pairs`, and 0 for those from `stop` on."""
    return tl.load(topk_ids + pairs // TOP_K * ids_stride + pairs % TOP_K, mask=pairs < stop, other=0)


@triton.jit
def _count_own_pairs(
    num_tokens: tl.tensor,
    topk_ids: tl.tensor,
    ids_stride: tl.tensor,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns [EXPERTS_BLOCK]: how many pairs each expert has in this program's chunk."""
    first, stop = _own_pairs(num_tokens, TOP_K, BLOCK)
    counts = tl.zeros((EXPERTS_BLOCK,), tl.int32)
    for start in range(first, stop, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        ids = _experts_of(pairs, stop, topk_ids, ids_stride, TOP_K)
        counts += tl.histogram(ids, EXPERTS_BLOCK, mask=pairs < stop)
    return counts


@triton.jit(do_not_specialize=["ids_stride"], do_not_specialize_on_alignment=["topk_ids"])
def count_by_expert(
    num_tokens: tl.tensor,
    topk_ids: tl.tensor,
    ids_stride: tl.tensor,
    counts: tl.tensor,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes `counts` [chunks, EXPERTS_BLOCK]: each expert's pairs in each chunk of them. The grid is (chunks,)."""
    own_counts = _count_own_pairs(num_tokens, topk_ids, ids_stride, EXPERTS_BLOCK, TOP_K, BLOCK)
    tl.store(counts + tl.program_id(0) * EXPERTS_BLOCK + tl.arange(0, EXPERTS_BLOCK), own_counts)


@triton.jit(do_not_specialize=["ids_stride"], do_not_specialize_on_alignment=["topk_ids"])
def sort_by_expert(
    num_tokens: tl.tensor,
    topk_ids: tl.tensor,
    ids_stride: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    source_rows: tl.tensor,
    sorted_rows: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    MAX_CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sorts the pairs by expert, then by token. It is a counting sort, in which each program places a chunk of them.

        topk_ids     [num_tokens, TOP_K]
        counts       what `count_by_expert` wrote on the same grid, or None if there is one chunk
        offsets      [NUM_EXPERTS + 1]: where each expert's pairs start in the sorted order
        source_rows  [num_tokens * TOP_K]: the token of each sorted pair
        sorted_rows  [num_tokens * TOP_K]: where each pair went

    The grid is (chunks,).
    """
    experts = tl.arange(0, EXPERTS_BLOCK)
    if counts is None:
        totals = _count_own_pairs(num_tokens, topk_ids, ids_stride, EXPERTS_BLOCK, TOP_K, BLOCK)
        in_earlier_chunks = 0
    else:
        chunks = tl.arange(0, MAX_CHUNKS)[:, None]
        by_chunk = tl.load(counts + chunks * EXPERTS_BLOCK + experts, mask=chunks < tl.num_programs(0), other=0)
        totals = tl.sum(by_chunk, 0)
        in_earlier_chunks = tl.sum(tl.where(chunks < tl.program_id(0), by_chunk, 0), 0)
    ends = tl.cumsum(totals, 0)
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
        tl.store(offsets + 1 + experts, ends, mask=experts < NUM_EXPERTS)

    next_rows = ends - totals + in_earlier_chunks  # [EXPERTS_BLOCK]
    lanes = tl.arange(0, BLOCK)
    first, stop = _own_pairs(num_tokens, TOP_K, BLOCK)
    for start in range(first, stop, BLOCK):
        pairs = start + lanes
        ids = _experts_of(pairs, stop, topk_ids, ids_stride, TOP_K)
        goes_before = (ids[:, None] == ids[None, :]) & (lanes[:, None] < lanes[None, :])
        rows = tl.gather(next_rows, ids, 0) + tl.sum(goes_before.to(tl.int32), 0)
        tl.store(source_rows + rows, pairs // TOP_K, mask=pairs < stop)
        tl.store(sorted_rows + pairs, rows, mask=pairs < stop)
        next_rows += tl.histogram(ids, EXPERTS_BLOCK, mask=pairs < stop)


@triton.jit
def combine(
    expert_outputs: tl.tensor,
    sorted_rows: tl.tensor,
    topk_weights: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    ACCUMULATE: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the weighted sum of each token's expert outputs to `out`, or with ACCUMULATE adds it.

        expert_outputs             [num_tokens * TOP_K, HIDDEN_SIZE], sorted by expert
        sorted_rows, topk_weights  [num_tokens, TOP_K]
        gate                       [num_tokens] or None: its sigmoid scales what `out` held, the shared expert's output
        out                        [num_tokens, HIDDEN_SIZE]

    The grid is (num_tokens, blocks of columns).
    """
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if ACCUMULATE:
        total = tl.load(out + row * stride + columns, mask=columns < HIDDEN_SIZE, other=0.0).to(tl.float32)
    if gate is not None:
        total /= 1 + tl.exp(tl.minimum(-tl.load(gate + row * gate_stride), 80.0))
    for choice in tl.static_range(TOP_K):  # unrolled, so that all the loads are in flight at once
        pair = row * TOP_K + choice
        sorted_row = tl.load(sorted_rows + pair).to(tl.int64)
        values = tl.load(expert_outputs + sorted_row * stride + columns, mask=columns < HIDDEN_SIZE)
        total += tl.load(topk_weights + pair) * values.to(tl.float32)
    tl.store(out + row * stride + columns, total, mask=columns < HIDDEN_SIZE)
