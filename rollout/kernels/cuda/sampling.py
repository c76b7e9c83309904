"""The sampling kernels: one program a row, with no sort and no host sync.

A token's score is its logit less the row's largest (`peak`), times `scale`, which is 1 / temperature. Its weight is
e**score. Each filter comes down to a cutoff: the lowest score that is kept.

Token t is read by lane t % BLOCK. To find the cutoff of top-k or top-p, one pass keeps each lane's two highest scores
in registers, as candidates. Every token above the highest other score is a candidate, so a cutoff of the candidates
that reaches that score is exact. With 4,096 lanes that is usually so for the best few hundred tokens.
"""

import triton
import triton.language as tl

from rollout.kernels import gumbel
from rollout.kernels.packed_masks import HEAD_WORDS, LISTED_IDS
from rollout.kernels.specs import MAX_BIASES, MAX_SEEN, Draw

_COLUMNS = tl.constexpr(len(Draw))
_INDICES = [tl.constexpr(int(column)) for column in Draw]
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _PENALTY, _KEEP_LOGPROBS, _UNFILTERED, _SLOT = _INDICES[:8]
_PRESENCE_PENALTY, _FREQUENCY_PENALTY, _NUM_BIASES, _NOISE_KEY, _FORCED, _ALLOWED = _INDICES[8:]
_NUM_BINS = tl.constexpr(gumbel.NUM_BINS)
_GAMMA = tl.constexpr(int(gumbel.GAMMA))
_FIRST_MULTIPLIER = tl.constexpr(int(gumbel.FIRST_MULTIPLIER))
_SECOND_MULTIPLIER = tl.constexpr(int(gumbel.SECOND_MULTIPLIER))
_MAX_BIASES = tl.constexpr(MAX_BIASES)
_MAX_SEEN = tl.constexpr(MAX_SEEN)
_HEAD_WORDS = tl.constexpr(HEAD_WORDS)
_LISTED_IDS = tl.constexpr(LISTED_IDS)
_FLOOR = tl.constexpr(-(2.0**100))  # scores are clamped here; the padding past the vocabulary lies below it
_BANNED = tl.constexpr(-3e38)  # takes the place of the logit of a token that is not allowed


@triton.jit
def _scores(
    logits: tl.tensor, ids: tl.tensor, peak: tl.tensor, scale: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """Returns the scores of the tokens `ids`, which are -inf past the vocabulary."""
    values = tl.load(logits + ids, mask=ids < VOCAB_SIZE, other=0.0)
    return tl.where(ids < VOCAB_SIZE, tl.maximum((values - peak) * scale, _FLOOR), -float("inf"))


@triton.jit
def _lane_weights(
    logits: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    cutoff: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the weight that reaches `cutoff` in each lane, as [BLOCK], and the uncut entropy."""
    sums = tl.zeros((BLOCK,), tl.float32)
    uncut_sums = tl.zeros((BLOCK,), tl.float32)
    weighted_scores = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        scores = _scores(logits, start + tl.arange(0, BLOCK), peak, scale, VOCAB_SIZE)
        uncut = tl.exp(scores)
        sums += tl.where(scores >= cutoff, uncut, 0.0)
        uncut_sums += uncut
        weighted_scores += uncut * tl.maximum(scores, _FLOOR)
    uncut_total = tl.sum(uncut_sums)
    return sums, tl.log(uncut_total) - tl.sum(weighted_scores) / uncut_total


@triton.jit
def _amounts(scores: tl.tensor, low: tl.tensor, WEIGHTED: tl.constexpr) -> tl.tensor:
    """Returns what each score adds towards a filter's target: its weight or 1 if it reaches `low`, and otherwise 0."""
    return tl.where(scores >= low, tl.exp(scores) if WEIGHTED else 1.0, 0.0)


@triton.jit
def _pivot(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Returns a point in (low, high]. A cutoff is nearly always within a few dozen of the top, however low `low` is."""
    pivot = tl.maximum((low + high) * 0.5, 2 * high - 16)
    return tl.where(pivot > low, pivot, high)


@triton.jit
def _rank_in_lanes(
    scores: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each lane's three highest scores, given its three highest so far and one more."""
    third = tl.maximum(third, tl.minimum(second, scores))
    second = tl.maximum(second, tl.minimum(first, scores))
    return tl.maximum(first, scores), second, third


@triton.jit
def _top_candidates(
    logits: tl.tensor, peak: tl.tensor, scale: tl.tensor, low: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns each lane's highest score and its second, the highest other score, and the weight from `low` up."""
    first = tl.full((BLOCK,), -float("inf"), tl.float32)
    second = first
    third = first
    weights = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        scores = _scores(logits, start + tl.arange(0, BLOCK), peak, scale, VOCAB_SIZE)
        first, second, third = _rank_in_lanes(scores, first, second, third)
        weights += _amounts(scores, low, True)
    return first, second, tl.max(third), tl.sum(weights.to(tl.float64))


@triton.jit
def _candidates_amount(first: tl.tensor, second: tl.tensor, low: tl.tensor, WEIGHTED: tl.constexpr) -> tl.tensor:
    """Returns the weight or the number of the candidates that reach `low`, in float64."""
    return tl.sum((_amounts(first, low, WEIGHTED) + _amounts(second, low, WEIGHTED)).to(tl.float64))


@triton.jit
def _cutoff_of_candidates(
    first: tl.tensor, second: tl.tensor, low: tl.tensor, target: tl.tensor, WEIGHTED: tl.constexpr
) -> tl.tensor:
    """Returns the highest score above `low` at which the candidates alone make up `target`, or else `low`.

    It bisects without reading memory, and moves each bound onto the nearest candidate.
    """
    high = tl.max(first)
    if _candidates_amount(first, second, low, WEIGHTED) < target:
        high = low
    while low < high:
        pivot = _pivot(low, high)
        if _candidates_amount(first, second, pivot, WEIGHTED) >= target:
            low = tl.min(tl.where(second >= pivot, second, tl.where(first >= pivot, first, 0.0)))
        else:
            high = tl.max(tl.where(first < pivot, first, tl.where(second < pivot, second, -float("inf"))))
    return low


@triton.jit
def _cutoff_of_row(
    logits: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    WEIGHTED: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the highest score such that the tokens at or above it weigh `target` (or number it, unless WEIGHTED).

    That score is `low` or lies in (low, high]. Each pass over the logits halves that range, and also takes candidates
    from just under its pivot, which end the search if the cutoff is among them.
    """
    while low < high:
        pivot = _pivot(low, high)
        amounts = tl.zeros((BLOCK,), tl.float32)
        above = tl.zeros((BLOCK,), tl.float32)  # the lowest scores that reach the pivot
        first = tl.full((BLOCK,), -float("inf"), tl.float32)
        second = first
        third = first
        for start in range(0, VOCAB_SIZE, BLOCK):
            scores = _scores(logits, start + tl.arange(0, BLOCK), peak, scale, VOCAB_SIZE)
            amounts += _amounts(scores, pivot, WEIGHTED)
            above = tl.minimum(above, tl.where(scores >= pivot, scores, 0.0))
            below = tl.where(scores >= pivot, -float("inf"), scores)
            first, second, third = _rank_in_lanes(below, first, second, third)
        missing = target - tl.sum(amounts.to(tl.float64))
        if missing <= 0:
            low = tl.min(above)
        else:
            high = tl.max(third)
            low = _cutoff_of_candidates(first, second, low, missing, WEIGHTED)
    return low


@triton.jit
def _top_k_top_p_cutoff(
    logits: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the lowest score that top-k and then top-p keep. A `top_k` of 0 keeps all."""
    cutoff = tl.full((), _FLOOR, tl.float32)
    first, second, best_other, total = _top_candidates(logits, peak, scale, cutoff, VOCAB_SIZE, BLOCK)
    if top_k > 0:
        cutoff = _cutoff_of_candidates(first, second, cutoff, top_k, False)
        if cutoff > best_other:
            total = _candidates_amount(first, second, cutoff, True)
        else:
            cutoff = _cutoff_of_row(logits, peak, scale, cutoff, best_other, top_k, False, VOCAB_SIZE, BLOCK)
            # They are taken anew, since the registers cannot hold them through that search.
            first, second, best_other, total = _top_candidates(logits, peak, scale, cutoff, VOCAB_SIZE, BLOCK)
    if top_p < 1:
        nucleus = top_p * total
        cutoff = _cutoff_of_candidates(first, second, cutoff, nucleus, True)
        cutoff = _cutoff_of_row(logits, peak, scale, cutoff, best_other, nucleus, True, VOCAB_SIZE, BLOCK)
    return cutoff


@triton.jit
def _gumbel_max(weights: tl.tensor, key: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Returns the one of `indices` whose weight wins. The noise is that of `gumbel.uniform`."""
    state = key + indices.to(tl.uint64) * _GAMMA
    state = (state ^ state >> 30) * _FIRST_MULTIPLIER
    state = (state ^ state >> 27) * _SECOND_MULTIPLIER
    bits = state ^ state >> 31
    uniforms = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52
    values = weights.to(tl.float64) / -tl.log(uniforms)
    return tl.max(tl.where(values == tl.max(values), indices, 0))


@triton.jit
def _add_biases(logits: tl.tensor, bias_ids: tl.tensor, biases: tl.tensor, num_biases: tl.tensor) -> None:
    index = tl.arange(0, _MAX_BIASES)
    is_used = index < num_biases
    targets = logits + tl.load(bias_ids + index, mask=is_used, other=0)
    values = tl.load(targets, mask=is_used, other=0.0) + tl.load(biases + index, mask=is_used, other=0.0)
    tl.debug_barrier()
    tl.store(targets, values, mask=is_used)
    tl.debug_barrier()


@triton.jit
def _apply_penalties(
    logits: tl.tensor,
    seen: tl.tensor,
    repetition: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies the penalties in place to the `logits` [VOCAB_SIZE] that `seen` [VOCAB_SIZE] marks."""
    lanes = tl.arange(0, BLOCK)
    for start in range(0, VOCAB_SIZE, BLOCK):
        counts = tl.load(seen + start + lanes, mask=start + lanes < VOCAB_SIZE, other=0).to(tl.float32) - 1
        is_seen = counts >= 0
        values = tl.load(logits + start + lanes, mask=is_seen, other=0.0)
        values = tl.where(values > 0, values / repetition, values * repetition)
        tl.debug_barrier()
        values = tl.where(counts > 0, values - (counts * frequency + presence), values)
        tl.store(logits + start + lanes, values, mask=is_seen)
    tl.debug_barrier()


@triton.jit
def _ban_tokens(logits: tl.tensor, allowed: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Overwrites the logits whose bits in `allowed` are not set."""
    tl.debug_barrier()
    for start in range(0, VOCAB_SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        words = tl.load(allowed + ids // 32, mask=ids < VOCAB_SIZE, other=-1)
        tl.store(logits + ids, _BANNED, mask=(words >> (ids % 32)) & 1 == 0)
    tl.debug_barrier()


@triton.jit
def _peak(logits: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest logit, and the first token that has it. The token is -1 if any logit is not finite."""
    lanes = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    likeliest = lanes  # the token at each lane's peak
    not_finite = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        values = tl.load(logits + start + lanes, mask=start + lanes < VOCAB_SIZE, other=_BANNED)
        not_finite |= tl.where(tl.abs(values) < float("inf"), 0, 1)
        likeliest = tl.where(values > peaks, start + lanes, likeliest)
        peaks = tl.maximum(values, peaks)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(not_finite > 0, -1, tl.where(peaks == peak, likeliest, VOCAB_SIZE)))


@triton.jit
def sample(
    num_rows: tl.tensor,
    all_logits: tl.tensor,
    logits_stride: tl.tensor,
    draws: tl.tensor,
    all_seen: tl.tensor,
    bias_ids: tl.tensor,
    biases: tl.tensor,
    allowed: tl.tensor,
    token_ids: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BIN_SIZE: tl.constexpr,
) -> None:
    """Does what `Ops.sample` says. The four arguments after `draws` are its `SamplerTables`.

    The grid is (rows,). BLOCK is a multiple of the number of bins, and BIN_SIZE is a power of two.
    """
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    if row >= tl.load(num_rows):
        return
    logits = all_logits + row * logits_stride
    draw = draws + row * _COLUMNS
    slot = tl.load(draw + _SLOT).to(tl.int64)
    num_biases = tl.load(draw + _NUM_BIASES).to(tl.int32)
    if num_biases > 0:
        _add_biases(logits, bias_ids + slot * _MAX_BIASES, biases + slot * _MAX_BIASES, num_biases)
    seen = all_seen + slot * VOCAB_SIZE
    repetition = tl.load(draw + _PENALTY)
    frequency = tl.load(draw + _FREQUENCY_PENALTY)
    presence = tl.load(draw + _PRESENCE_PENALTY)
    has_penalties = (repetition != 1) | (frequency != 0) | (presence != 0)
    if has_penalties:
        _apply_penalties(
            logits,
            seen,
            repetition.to(tl.float32),
            frequency.to(tl.float32),
            presence.to(tl.float32),
            VOCAB_SIZE,
            BLOCK,
        )
    peak, greedy_token = _peak(logits, VOCAB_SIZE, BLOCK)
    if greedy_token < 0:
        tl.store(token_ids + row, -1)
        return

    temperature = tl.load(draw + _TEMPERATURE)
    scale = tl.minimum(1 / tl.where(temperature > 0, temperature, 1.0), 1e30).to(tl.float32)
    floor = tl.full((), _FLOOR, tl.float32)
    is_unfiltered = tl.load(draw + _UNFILTERED) != 0
    allowed_row = tl.load(draw + _ALLOWED).to(tl.int64) - 1
    uncut_log_total = tl.zeros((), tl.float32)
    if is_unfiltered | (allowed_row >= 0):
        uncut_sums, uncut_entropy = _lane_weights(logits, peak, scale, floor, VOCAB_SIZE, BLOCK)
        uncut_log_total = tl.log(tl.sum(uncut_sums.to(tl.float64))).to(tl.float32)
        tl.store(entropies + row, uncut_entropy, mask=allowed_row >= 0)
    if allowed_row >= 0:
        _ban_tokens(logits, allowed + allowed_row * ((VOCAB_SIZE + 31) // 32), VOCAB_SIZE, BLOCK)
        uncut_peak = peak
        peak, greedy_token = _peak(logits, VOCAB_SIZE, BLOCK)
        uncut_log_total += tl.minimum((uncut_peak - peak) * scale, -_FLOOR)

    cutoff = floor
    top_k = tl.load(draw + _TOP_K)
    top_k = tl.where(top_k < VOCAB_SIZE, top_k, 0.0)
    top_p = tl.load(draw + _TOP_P)
    min_p = tl.load(draw + _MIN_P)
    if temperature > 0:
        if (top_k > 0) | (top_p < 1):
            cutoff = _top_k_top_p_cutoff(logits, peak, scale, top_k, top_p, VOCAB_SIZE, BLOCK)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, tl.log(min_p).to(tl.float32))
    sums, entropy = _lane_weights(logits, peak, scale, cutoff, VOCAB_SIZE, BLOCK)
    tl.store(entropies + row, entropy, mask=allowed_row < 0)
    total = tl.sum(sums.to(tl.float64))

    # The draw finds a bin, and then a token in it. A greedy or a forced token takes its place.
    key = tl.load(draw + _NOISE_KEY).to(tl.uint64)
    bin_weights = tl.sum(tl.reshape(sums, (BLOCK // _NUM_BINS, _NUM_BINS)), 0)
    members = _gumbel_max(bin_weights, key, tl.arange(0, _NUM_BINS)) + tl.arange(0, BIN_SIZE) * _NUM_BINS
    member_weights = _amounts(_scores(logits, members, peak, scale, VOCAB_SIZE), cutoff, True)
    token = _gumbel_max(member_weights, key, members + _NUM_BINS) - _NUM_BINS
    token = tl.where(temperature > 0, token, greedy_token)
    forced = tl.load(draw + _FORCED).to(tl.int32)
    token = tl.where(forced >= 0, forced, token)

    log_total = tl.where(is_unfiltered, uncut_log_total, tl.log(total).to(tl.float32))
    score = _scores(logits, token, peak, scale, VOCAB_SIZE)
    is_kept = is_unfiltered | ((score >= cutoff) & (tl.load(logits + token) > _BANNED))
    tl.store(token_ids + row, token)
    tl.store(logprobs + row, tl.where(is_kept, score - log_total, -float("inf")))
    if has_penalties:
        times_seen = tl.load(seen + token).to(tl.int32)
        tl.debug_barrier()
        tl.store(seen + token, tl.minimum(tl.maximum(times_seen, 1), _MAX_SEEN - 1) + 1)
    cutoff = tl.where(tl.load(draw + _KEEP_LOGPROBS) > 1, floor, cutoff)
    if tl.load(draw + _KEEP_LOGPROBS) != 0:
        for start in range(0, VOCAB_SIZE, BLOCK):
            ids = start + lanes
            values = tl.load(logits + ids, mask=ids < VOCAB_SIZE, other=_BANNED)
            scores = tl.maximum((values - peak) * scale, _FLOOR)
            tl.debug_barrier()
            kept = tl.where((values > _BANNED) & (scores >= cutoff), scores - log_total, -float("inf"))
            tl.store(logits + ids, kept, mask=ids < VOCAB_SIZE)


@triton.jit
def pack_masks(
    all_logprobs: tl.tensor,
    logprobs_stride: tl.tensor,
    rows: tl.tensor,
    all_packed: tl.tensor,
    packed_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Does what `Ops.pack_masks` says. The grid is (len(rows),), and BLOCK is a multiple of 32."""
    index = tl.program_id(0).to(tl.int64)
    logprobs = all_logprobs + tl.load(rows + index).to(tl.int64) * logprobs_stride
    packed = all_packed + index * packed_stride
    count = tl.zeros((), tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        is_kept = tl.load(logprobs + ids, mask=ids < VOCAB_SIZE, other=-float("inf")) > -float("inf")
        ones = is_kept.to(tl.int32)
        num_kept = tl.sum(ones)
        if (num_kept > 0) & (count < _LISTED_IDS):
            places = count + tl.cumsum(ones, 0)  # from 1, since the count comes first
            tl.store(packed + places, ids, mask=is_kept & (places <= _LISTED_IDS))
        count += num_kept
        bits = tl.reshape(ones << (ids % 32), (BLOCK // 32, 32))
        words = start // 32 + tl.arange(0, BLOCK // 32)
        tl.store(packed + _HEAD_WORDS + words, tl.sum(bits, 1), mask=words * 32 < VOCAB_SIZE)
    tl.store(packed, count)
