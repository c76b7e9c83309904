"""Kernels that treat each token's row by itself: the embedding, RMSNorm, activations, RoPE and the KV write.

The grid's first axis is the row. Under a CUDA graph it covers padding rows too, so a kernel that they could harm reads
the real count from `num_tokens` [1]. A size that ends in BLOCK is a power of two. Strides are in values.
"""

import math

import triton
import triton.language as tl

from rollout.kernels.specs import ActivationKind

_GELU_TANH = tl.constexpr(ActivationKind.GELU_TANH.value)
_SIGMOID = tl.constexpr(ActivationKind.SIGMOID.value)
_CLAMPED_SWIGLU = tl.constexpr(ActivationKind.CLAMPED_SWIGLU.value)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))  # (1 + tanh(x)) / 2 is sigmoid(2 * x)


@triton.jit(do_not_specialize=["image_token", "video_token", "audio_token", "placeholder_token"])
def embed(
    token_ids: tl.tensor,
    drawn: tl.tensor,
    image_token: tl.tensor,  # these four are the `Placeholders`
    video_token: tl.tensor,
    audio_token: tl.tensor,
    placeholder_token: tl.tensor,
    table: tl.tensor,
    first_token: tl.tensor,
    table_rows: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Looks `token_ids` [num_tokens] up in `table` [table_rows, WIDTH], times `scale`, into `out` [num_tokens, WIDTH].

    The id -1 - i stands for drawn[i]. The table starts at `first_token`, and a token outside it gives zeros.
    """
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(token_ids + row)
    token = tl.where(token < 0, tl.load(drawn - 1 - token, mask=token < 0, other=0), token)
    is_placeholder = (token == image_token) | (token == video_token) | (token == audio_token)
    table_row = tl.where(is_placeholder, placeholder_token, token) - first_token
    width = tl.where(table_row >= 0, tl.where(table_row < table_rows, WIDTH, 0), 0)
    values = tl.load(table + table_row.to(tl.int64) * WIDTH + columns, mask=columns < width, other=0.0)
    tl.store(out + row * stride + columns, values.to(tl.float32) * scale, mask=columns < WIDTH)


@triton.jit
def _load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def rms_norm(
    x: tl.tensor,
    update: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    update_weight: tl.tensor,
    update_eps: tl.tensor,
    update_offset: tl.tensor,
    update_scale: tl.tensor,
    layer_scalar: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Does what `Ops.rms_norm` does. `x`, `update` and `out` are [num_tokens, the grid's second axis, WIDTH]."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * stride + tl.program_id(1) * WIDTH + columns
    inside = columns < WIDTH
    values = _load_floats(x + offsets, inside)
    if update is not None:
        added = _load_floats(update + offsets, inside)
        if update_weight is not None:
            update_weights = _load_floats(update_weight + columns, inside) + update_offset
            added *= tl.rsqrt(tl.sum(added * added) / WIDTH + update_eps) * update_scale * update_weights
        values += added
        if layer_scalar is not None:
            values *= tl.load(layer_scalar).to(tl.float32)
    if out is not None:
        weights = _load_floats(weight + columns, inside) + offset
        normed = values * (tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale) * weights
    tl.debug_barrier()  # a short row is held by several warps, and all must read it before one overwrites it
    if update is not None:
        tl.store(x + offsets, values, mask=inside)
    if out is not None:
        tl.store(out + offsets, normed, mask=inside)


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, alpha: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Returns a gated activation of float32 operands. Each kind is gate * sigmoid(logit) * up. NaN stays NaN."""
    logit = gate
    if KIND == _GELU_TANH:
        logit = gate * (gate * gate * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)
    elif KIND == _SIGMOID:
        gate = tl.where(gate == gate, 1.0, gate)
    elif KIND == _CLAMPED_SWIGLU:
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        logit = gate * alpha
    return gate / (1 + tl.exp(tl.minimum(-logit, 80.0))) * up


@triton.jit
def gated_activation(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the activation of `gate` and `up` to `out`. All three are [num_tokens, WIDTH].

    Unless HEAD_DIM is 0, a row of `gate` lies in pieces of that length, which start HEAD_STRIDE apart.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate_columns = columns
    if HEAD_DIM:
        gate_columns = columns // HEAD_DIM * HEAD_STRIDE + columns % HEAD_DIM
    gates = _load_floats(gate + row * gate_stride + gate_columns, inside)
    ups = _load_floats(up + row * up_stride + columns, inside)
    tl.store(out + row * out_stride + columns, _gated(gates, ups, KIND, alpha, limit), mask=inside)


@triton.jit
def _soft_capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Returns cap * tanh(x / cap), for float32 `x`. NaN stays NaN."""
    decay = tl.exp(tl.abs(x) * (-2 / cap))
    return tl.where(x < 0, -cap, cap) * (1 - decay) / (1 + decay)


@triton.jit
def soft_cap(x: tl.tensor, stride: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Replaces `x` [num_rows, WIDTH] with cap * tanh(x / cap)."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = x + tl.program_id(0).to(tl.int64) * stride + columns
    tl.store(pointers, _soft_capped(_load_floats(pointers, columns < WIDTH), cap), mask=columns < WIDTH)


@triton.jit
def take_rows(
    x: tl.tensor, source_rows: tl.tensor, out: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Copies the rows of `x` [any, WIDTH] that `source_rows` [num_rows] names to `out` [num_rows, WIDTH]."""
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + tl.load(source_rows + row) * stride + columns, mask=columns < WIDTH)
    tl.store(out + row * stride + columns, values, mask=columns < WIDTH)


@triton.jit
def rotate(
    num_tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    angle_offsets: tl.tensor,
    cos_sin: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    INTERLEAVED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Applies RoPE to `x`, into `out`. A pair is two neighbours if INTERLEAVED, and else a number of each half.

    positions, slots  [num_tokens]
    angle_offsets     [num_slots]: the row of `cos_sin` for each slot's position 0
    cos_sin           [any, 2 * HALF]: the cosines, then the sines
    x, out            [num_tokens, NUM_HEADS, 2 * HALF]; they may be the same
    """
    row = tl.program_id(0)
    if row >= tl.load(num_tokens):  # a stale position and a new offset could together lie past the table
        return
    angles = cos_sin + (tl.load(positions + row) + tl.load(angle_offsets + tl.load(slots + row))) * (2 * HALF)
    source = x + row * x_stride
    target = out + row * out_stride
    _rotate_heads(
        source, x_head_stride, target, out_head_stride, None, 0.0, 0.0, angles, INTERLEAVED, NUM_HEADS, 2 * HALF, HALF
    )


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    x_head_stride: tl.tensor,
    target: tl.tensor,
    target_head_stride: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    norm_offset: tl.tensor,
    angles: tl.tensor,
    INTERLEAVED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Writes one token's heads `x` [NUM_HEADS, HEAD_DIM] to `target`, after RMSNorm and RoPE.

    `norm` is [HEAD_DIM], and `angles` is [2 * HALF], for the start of each head. None leaves either step out.
    """
    heads = tl.arange(0, triton.next_power_of_2(NUM_HEADS))[:, None]
    x += heads * x_head_stride
    target += heads * target_head_stride
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (heads < NUM_HEADS) & (columns < HALF)
    lows = 2 * columns if INTERLEAVED else columns
    highs = lows + (1 if INTERLEAVED else HALF)
    low = _load_floats(x + lows, inside)
    high = _load_floats(x + highs, inside)
    if HEAD_DIM > 2 * HALF:
        rest_columns = 2 * HALF + tl.arange(0, triton.next_power_of_2(HEAD_DIM - 2 * HALF))[None, :]
        rest_inside = (heads < NUM_HEADS) & (rest_columns < HEAD_DIM)
        rest = _load_floats(x + rest_columns, rest_inside)
    if norm is not None:
        squares = tl.sum(low * low + high * high, axis=1)
        if HEAD_DIM > 2 * HALF:
            squares += tl.sum(rest * rest, axis=1)
        scale = tl.rsqrt(squares / HEAD_DIM + eps)[:, None]
        low *= scale * (_load_floats(norm + columns, columns < HALF) + norm_offset)
        high *= scale * (_load_floats(norm + HALF + columns, columns < HALF) + norm_offset)
        if HEAD_DIM > 2 * HALF:
            rest *= scale * (_load_floats(norm + rest_columns, rest_columns < HEAD_DIM) + norm_offset)
    if angles is not None:
        cos = _load_floats(angles + columns, columns < HALF)
        sin = _load_floats(angles + HALF + columns, columns < HALF)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.debug_barrier()  # a small tile is held by several warps, and all must read it before one overwrites it
    tl.store(target + lows, low, mask=inside)
    tl.store(target + highs, high, mask=inside)
    if HEAD_DIM > 2 * HALF:
        tl.store(target + rest_columns, rest, mask=rest_inside)


@triton.jit(do_not_specialize=["table_stride"])  # so that the self-check runs the binary that serves
def rotate_and_store(
    num_tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    qkv: tl.tensor,
    stride: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    norm_offset: tl.tensor,
    cos_sin: tl.tensor,
    angle_offsets: tl.tensor,
    cache: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,  # 0 if the layer has no keys or values
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    QUERY_COLUMN: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_COLUMN: tl.constexpr,
    VALUE_COLUMN: tl.constexpr,
    HAS_VALUE_NORM: tl.constexpr,
    KV_LORA_RANK: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
) -> None:
    """Normalises and rotates the queries into the start of `qkv`, and the keys into `cache`, with the values.

        positions, slots      [num_tokens]
        page_table            [num_slots, max pages]
        qkv                   [num_tokens, qkv_width], as `AttentionSpec` describes
        query_norm, key_norm  [HEAD_DIM] or None
        cos_sin               [any, 2 * HALF] or None
        angle_offsets         [num_slots]: the row of `cos_sin` for each slot's position 0
        cache                 [num_pages, 2, PAGE_TOKENS, NUM_KV_HEADS, HEAD_DIM]: keys, then values

    With MLA (KV_LORA_RANK is not 0), one vector follows the queries. It is stored as it is, in a cache of
    [num_pages, PAGE_TOKENS, HEAD_DIM], and its first KV_LORA_RANK numbers serve as the value.

    A value that is not finite is cached as zeros, with NaN in its key, so that it spoils only the rows that can see it.
    """
    row = tl.program_id(0)
    if row >= tl.load(num_tokens):
        return
    position = tl.load(positions + row)
    slot = tl.load(slots + row)
    x = qkv + row * stride
    if cos_sin is not None:
        cos_sin += (position + tl.load(angle_offsets + slot)) * (2 * HALF)
    if NUM_KV_HEADS:  # these loads start before the queries' barrier
        page = tl.load(page_table + slot * table_stride + position // PAGE_TOKENS).to(tl.int64)
        heads = tl.arange(0, triton.next_power_of_2(NUM_KV_HEADS))[:, None]
        columns = tl.arange(0, triton.next_power_of_2(HEAD_DIM))[None, :]
        offsets = heads * HEAD_DIM + columns
        inside = (heads < NUM_KV_HEADS) & (columns < HEAD_DIM)
        values = _load_floats(x + VALUE_COLUMN + offsets, inside)
        if HAS_VALUE_NORM:
            values *= tl.rsqrt(tl.sum(values * values, axis=1) / HEAD_DIM + eps)[:, None]
        not_finite = inside & ~(tl.abs(values) < float("inf"))

    if KV_LORA_RANK:
        marked = tl.where(columns < KV_LORA_RANK, 0.0, float("nan"))
        kept = tl.where(tl.max(not_finite.to(tl.int32)) > 0, marked, values)
        tl.store(cache + (page * PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_DIM + offsets, kept, mask=inside)
    else:
        query = x + QUERY_COLUMN
        _rotate_heads(
            query, QUERY_STRIDE, x, HEAD_DIM, query_norm, eps, norm_offset, cos_sin, False, NUM_HEADS, HEAD_DIM, HALF
        )
        if NUM_KV_HEADS:
            width = NUM_KV_HEADS * HEAD_DIM
            key = x + KEY_COLUMN
            cached = cache + (page * 2 * PAGE_TOKENS + position % PAGE_TOKENS) * width
            _rotate_heads(
                key,
                HEAD_DIM,
                cached,
                HEAD_DIM,
                key_norm,
                eps,
                norm_offset,
                cos_sin,
                False,
                NUM_KV_HEADS,
                HEAD_DIM,
                HALF,
            )
            tl.store(cached + PAGE_TOKENS * width + offsets, tl.where(not_finite, 0.0, values), mask=inside)
            tl.debug_barrier()
            tl.store(cached + offsets, float("nan"), mask=not_finite)
