"""The kernels of Gated DeltaNet: the convolution, the gated delta rule in two forms, and the gated norm.

A segment is a part of a run that ends where a state is stored. Each segment of a long run is cut into chunks from its
start. The kernels share these arguments:

    num_runs, run_table  those of `Batch`, as is `state_targets`
    chunk_table          the numbers of chunks and of long runs, each chunk's first and stop row, and each long run
    projected            [num_tokens, any]. Key head h has its columns of q from Q_START + h * Q_STRIDE on, and so on
    mixed                [num_tokens, conv_dim]: the convolved queries and keys, both of length 1, and the values
    states               [num_states, VALUE_HEADS, V_DIM, K_DIM], float32
    out                  [num_tokens, VALUE_HEADS * V_DIM]

A size that ends in BLOCK is a power of two. Strides are in values.
"""

import triton
import triton.language as tl

from rollout.kernels.batch import Run
from rollout.kernels.delta_net import CHUNK_ROWS, L2_NORM_EPS

_RUN_COLUMNS = tl.constexpr(len(Run))
_FIRST_ROW = tl.constexpr(Run.FIRST_ROW.value)
_NUM_ROWS = tl.constexpr(Run.NUM_ROWS.value)
_SOURCE = tl.constexpr(Run.SOURCE.value)
_CHUNK = tl.constexpr(CHUNK_ROWS)
_CHUNK_LEVELS = tl.constexpr(CHUNK_ROWS.bit_length() - 1)
_MIN_LOG_DECAY = tl.constexpr(-30.0)  # as good as any less, which would take the digits of the later tokens' sums
_SEARCH_BLOCK = tl.constexpr(256)
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def _read_run(run_table: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a run's first row, the row after its last, and its source."""
    entry = run_table + run * _RUN_COLUMNS
    first_row = tl.load(entry + _FIRST_ROW)
    return first_row, first_row + tl.load(entry + _NUM_ROWS), tl.load(entry + _SOURCE).to(tl.int64)


@triton.jit
def _read_chunk(chunk_table: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns a chunk's first row, and the row after its last."""
    return tl.load(chunk_table + 2 + 2 * chunk), tl.load(chunk_table + 3 + 2 * chunk)


@triton.jit
def _segment_stop(state_targets: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Returns the row after the first one from `start` on that stores a state, or `stop` if that is less."""
    while start < stop - 1:
        rows = start + tl.arange(0, _SEARCH_BLOCK)
        targets = tl.load(state_targets + rows, mask=rows < stop, other=-1)
        stop = tl.min(tl.where(targets >= 0, rows + 1, stop))
        start += _SEARCH_BLOCK
    return stop


@triton.jit
def _lanes(BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the columns [1, BLOCK], marked so that a thread takes as many 16-bit values as it takes float32 ones.

    Loads of both then have one layout, and their values meet without passing through shared memory.
    """
    return tl.max_contiguous(tl.arange(0, BLOCK), min(BLOCK, 4))[None, :]


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Returns log(1 + e**x). A head with a long memory has a very negative x, where the sum loses digits."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def _conv_inputs(
    x: tl.tensor,
    stride: tl.tensor,
    history: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    source: tl.tensor,
    inside: tl.tensor,
    HISTORY: tl.constexpr,
    CONV_DIM: tl.constexpr,
) -> tl.tensor:
    """Returns the convolution's inputs at `rows`. Those before `first_row` come from the state `source`."""
    own = tl.load(x + rows.to(tl.int64) * stride, mask=inside & (rows >= first_row), other=0.0)
    kept_rows = source * HISTORY + rows - first_row + HISTORY
    kept = tl.load(history + kept_rows * CONV_DIM, mask=inside & (rows < first_row) & (kept_rows >= 0), other=0.0)
    return own.to(tl.float32) + kept


@triton.jit
def causal_conv(
    num_runs: tl.tensor,
    run_table: tl.tensor,
    state_targets: tl.tensor,
    chunk_table: tl.tensor,
    projected: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    conv_states: tl.tensor,
    mixed: tl.tensor,
    mixed_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    K_START: tl.constexpr,
    V_START: tl.constexpr,
    V_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills `mixed`, and stores the last inputs of each segment in `conv_states` [num_states, TAPS - 1, conv_dim].

    The grid is (the runs and then the chunks, the heads of q, k and v). A run's program does the first _CHUNK rows of
    each segment, from the state that the one before has left. No other touches states, so the run may store to its
    source. ROWS_BLOCK is at least TAPS - 1.
    """
    HISTORY: tl.constexpr = TAPS - 1
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    CONV_DIM: tl.constexpr = 2 * KEY_HEADS * K_DIM + VALUE_HEADS * V_DIM
    chunk = tl.program_id(0) - tl.load(num_runs).to(tl.int32)
    is_run = chunk < 0
    if chunk >= tl.load(chunk_table):
        return
    if is_run:
        start, last_stop, source = _read_run(run_table, tl.program_id(0))
    else:
        start, last_stop = _read_chunk(chunk_table, chunk)
        source = tl.full((), -1, tl.int64)
        starts_segment = tl.load(state_targets + start - 1, mask=start > 0, other=0) >= 0
        last_stop = tl.where(starts_segment, start, last_stop)

    head = tl.program_id(1)
    value_head = head - 2 * KEY_HEADS
    is_value = value_head >= 0
    qk_column = head // KEY_HEADS * K_START + head % KEY_HEADS * Q_STRIDE
    v_column = V_START + value_head // GROUP * V_STRIDE + value_head % GROUP * V_DIM
    lanes = _lanes(BLOCK)
    is_channel = lanes < tl.where(is_value, V_DIM, K_DIM)
    channels = tl.where(is_value, 2 * KEY_HEADS * K_DIM + value_head * V_DIM, head * K_DIM) + lanes
    x = projected + tl.where(is_value, v_column, qk_column) + lanes
    history = conv_states + channels
    steps = tl.arange(0, ROWS_BLOCK)[:, None]
    taps = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight + channels * TAPS + tap, mask=is_channel, other=0.0),)  # type: ignore[assignment]

    while start < last_stop:
        stop = _segment_stop(state_targets, start, last_stop)
        first = tl.where(is_run, start, 0)
        for row in range(start, tl.minimum(start + _CHUNK, stop), ROWS_BLOCK):
            rows = row + steps
            inside = (rows < stop) & is_channel
            total = tl.zeros((ROWS_BLOCK, BLOCK), tl.float32)
            for tap in tl.static_range(TAPS):
                inputs = _conv_inputs(
                    x, stride, history, rows + tap - HISTORY, first, source, inside, HISTORY, CONV_DIM
                )
                total += inputs * taps[tap]
            total *= _sigmoid(total)
            total *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + _L2_NORM_EPS))
            tl.store(mixed + rows.to(tl.int64) * mixed_stride + channels, total, mask=inside)
        if is_run:
            is_kept = (steps < HISTORY) & is_channel
            last = _conv_inputs(x, stride, history, stop - HISTORY + steps, first, source, is_kept, HISTORY, CONV_DIM)
            source = tl.load(state_targets + stop - 1).to(tl.int64)
            tl.debug_barrier()  # threads read values of a state that others write
            tl.store(history + (source * HISTORY + steps) * CONV_DIM, last, mask=is_kept)
            tl.debug_barrier()
        start = stop


@triton.jit
def recurrent_delta_rule(
    num_runs: tl.tensor,
    run_table: tl.tensor,
    state_targets: tl.tensor,
    projected: tl.tensor,
    stride: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    mixed: tl.tensor,
    mixed_stride: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    B_START: tl.constexpr,
    A_START: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    LONG_RUN: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
) -> None:
    """Applies the gated delta rule one token at a time, to the runs of fewer than LONG_RUN rows.

    The grid is (value heads * blocks of V_BLOCK values, runs). A program reads its block of the state once, and keeps
    it in registers.
    """
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    NUM_BLOCKS: tl.constexpr = (V_DIM + V_BLOCK - 1) // V_BLOCK
    first_row, stop_row, source = _read_run(run_table, tl.program_id(1))
    if (tl.program_id(1) >= tl.load(num_runs)) | (stop_row - first_row >= LONG_RUN):
        return
    head = tl.program_id(0) // NUM_BLOCKS
    keys = _lanes(K_BLOCK)
    values = tl.program_id(0) % NUM_BLOCKS * V_BLOCK + tl.arange(0, V_BLOCK)
    is_key = keys < K_DIM
    is_value = values < V_DIM
    block = states + (head * V_DIM + values[:, None]) * K_DIM + keys
    is_stored = values[:, None] < tl.where(source >= 0, V_DIM, 0)
    state = tl.load(block + source * (VALUE_HEADS * V_DIM * K_DIM), mask=is_stored & is_key, other=0.0)

    rate = -tl.exp(tl.load(a_log + head))
    bias = tl.load(dt_bias + head)
    gates = projected + head // GROUP * BA_STRIDE + head % GROUP
    # Every thread loads the numbers that meet its part of the state, so that none pass through shared memory.
    q_columns = tl.broadcast_to(head // GROUP * K_DIM + keys, (V_BLOCK, K_BLOCK))
    v_columns = 2 * KEY_HEADS * K_DIM + head * V_DIM + values
    for row in range(first_row.to(tl.int64), stop_row.to(tl.int64)):
        target = tl.load(state_targets + row).to(tl.int64)
        token = mixed + row * mixed_stride
        q = tl.load(token + q_columns, mask=is_key, other=0.0).to(tl.float32)
        k = tl.load(token + KEY_HEADS * K_DIM + q_columns, mask=is_key, other=0.0).to(tl.float32)
        v = tl.load(token + v_columns, mask=is_value, other=0.0).to(tl.float32)
        beta = _sigmoid(tl.load(gates + row * stride + B_START).to(tl.float32))
        state *= tl.exp(rate * _softplus(tl.load(gates + row * stride + A_START).to(tl.float32) + bias))
        delta = beta * (v - tl.sum(state * k, 1))
        state = tl.fma(tl.broadcast_to(delta[:, None], (V_BLOCK, K_BLOCK)), k, state)
        output = tl.sum(state * q, 1) * K_DIM**-0.5
        tl.store(out + row * out_stride + head * V_DIM + values, output, mask=is_value)
        if target >= 0:
            tl.debug_barrier()  # the target may be the source, and several threads may read one value of it
            tl.store(block + target * (VALUE_HEADS * V_DIM * K_DIM), state, mask=is_value[:, None] & is_key)


@triton.jit
def _unit_lower_inverse(lower: tl.tensor) -> tl.tensor:
    """Returns the inverse of I + `lower`, which is strictly lower triangular, by joining diagonal blocks in pairs.

    Summing the powers of `lower` would take as many products, and cancels badly when keys repeat.
    """
    rows = tl.arange(0, _CHUNK)[:, None]
    columns = tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows // 2 == columns // 2, -lower, 0.0))
    for level in tl.static_range(1, _CHUNK_LEVELS):
        joining = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        joined = tl.dot(inverse, joining, input_precision="tf32")
        inverse -= tl.dot(joined, inverse, input_precision="tf32")
    return inverse


@triton.jit
def prepare_chunks(
    chunk_table: tl.tensor,
    projected: tl.tensor,
    stride: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    mixed: tl.tensor,
    matrices: tl.tensor,
    mixed_stride: tl.tensor,
    log_decays: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    B_START: tl.constexpr,
    A_START: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    K_BLOCK: tl.constexpr,
) -> None:
    """Does the part of the chunked form that needs no state. The grid is (value heads, chunks).

    `log_decays` [num_tokens, VALUE_HEADS] gets the log of the decay from the chunk's start through each token.
    `matrices` [num_tokens, VALUE_HEADS, 2, _CHUNK], with the stride of `mixed`, gets two for each chunk. The first (the
    paper's UT transform) turns the errors of the chunk's first state into the tokens' deltas. The second (the masked
    scores) turns the deltas into their part of the outputs.
    """
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    if tl.program_id(1) >= tl.load(chunk_table):
        return
    start, stop_row = _read_chunk(chunk_table, tl.program_id(1))
    head = tl.program_id(0)
    steps = tl.arange(0, _CHUNK)
    rows = (start + steps).to(tl.int64)
    inside = rows < stop_row

    gates = projected + rows * stride + head // GROUP * BA_STRIDE + head % GROUP
    beta = _sigmoid(tl.load(gates + B_START, mask=inside, other=0.0).to(tl.float32))
    a = tl.load(gates + A_START, mask=inside, other=0.0).to(tl.float32)
    own_log_decay = -tl.exp(tl.load(a_log + head)) * _softplus(a + tl.load(dt_bias + head))
    log_decay = tl.cumsum(tl.maximum(own_log_decay, _MIN_LOG_DECAY), 0)
    tl.store(log_decays + rows * VALUE_HEADS + head, log_decay, mask=inside)
    decay_between = tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0))

    keys = tl.arange(0, K_BLOCK)[None, :]
    queries = mixed + rows[:, None] * mixed_stride + head // GROUP * K_DIM + keys
    q = tl.load(queries, mask=inside[:, None] & (keys < K_DIM), other=0.0)
    k = tl.load(queries + KEY_HEADS * K_DIM, mask=inside[:, None] & (keys < K_DIM), other=0.0)
    targets = matrices + rows[:, None] * mixed_stride + head * 2 * _CHUNK + steps[None, :]
    scores = tl.dot(q, tl.trans(k)) * decay_between
    tl.store(targets + _CHUNK, tl.where(steps[:, None] >= steps[None, :], scores, 0.0), mask=inside[:, None])
    overlaps = tl.dot(k, tl.trans(k)) * decay_between * beta[:, None]
    lower = tl.where(steps[:, None] > steps[None, :], overlaps, 0.0)
    inverse = _unit_lower_inverse(lower)
    tl.store(targets, inverse * beta[None, :], mask=inside[:, None])


@triton.jit
def chunked_delta_rule(
    run_table: tl.tensor,
    state_targets: tl.tensor,
    chunk_table: tl.tensor,
    mixed: tl.tensor,
    matrices: tl.tensor,
    mixed_stride: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
) -> None:
    """Applies the gated delta rule to the long runs, one chunk at a time, after `prepare_chunks`.

    The grid is (value heads * blocks of V_BLOCK values, long runs). Tokens are the columns of each result, so that the
    left side of every product is in registers and the right side comes from memory.
    """
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    NUM_BLOCKS: tl.constexpr = (V_DIM + V_BLOCK - 1) // V_BLOCK
    if tl.program_id(1) >= tl.load(chunk_table + 1):
        return
    run = tl.load(chunk_table + 2 + 2 * tl.load(chunk_table) + tl.program_id(1))
    first_row, run_stop, source = _read_run(run_table, run)
    head = tl.program_id(0) // NUM_BLOCKS
    steps = tl.arange(0, _CHUNK)
    keys = tl.arange(0, K_BLOCK)[None, :]
    values = tl.program_id(0) % NUM_BLOCKS * V_BLOCK + tl.arange(0, V_BLOCK)
    is_key = keys < K_DIM
    is_value = values < V_DIM
    block = states + (head * V_DIM + values[:, None]) * K_DIM + keys
    is_stored = values[:, None] < tl.where(source >= 0, V_DIM, 0)
    state = tl.load(block + source * (VALUE_HEADS * V_DIM * K_DIM), mask=is_stored & is_key, other=0.0)

    q_offsets = steps[:, None] * mixed_stride + head // GROUP * K_DIM + keys
    v_offsets = steps[:, None] * mixed_stride + 2 * KEY_HEADS * K_DIM + head * V_DIM + values[None, :]
    matrix_offsets = steps[:, None] * mixed_stride + head * 2 * _CHUNK + steps[None, :]
    out_offsets = steps[:, None] * out_stride + head * V_DIM + values[None, :]
    while first_row < run_stop:
        stop_row = _segment_stop(state_targets, first_row, run_stop)
        for start in range(first_row, stop_row, _CHUNK):
            inside = (start + steps < stop_row)[:, None]
            row = tl.cast(start, tl.int64)
            tokens = mixed + row * mixed_stride
            q = tl.load(tokens + q_offsets, mask=inside & is_key, other=0.0)
            k = tl.load(tokens + KEY_HEADS * K_DIM + q_offsets, mask=inside & is_key, other=0.0)
            v = tl.load(tokens + v_offsets, mask=inside & is_value[None, :], other=0.0)
            transform = tl.load(matrices + row * mixed_stride + matrix_offsets, mask=inside, other=0.0)
            scores = tl.load(matrices + row * mixed_stride + _CHUNK + matrix_offsets, mask=inside, other=0.0)
            # The rows past the segment repeat its last, so the least of these is the whole chunk's.
            log_decay = tl.load(log_decays + tl.minimum(start + steps, stop_row - 1) * VALUE_HEADS + head)[None, :]
            chunk_log_decay = tl.min(log_decay, 1, keep_dims=True)
            decay = tl.exp(log_decay)

            rounded = state.to(k.dtype)
            errors = tl.trans(v).to(tl.float32) - decay * tl.dot(rounded, tl.trans(k))
            output = decay * tl.dot(rounded, tl.trans(q))
            deltas = tl.dot(errors.to(k.dtype), tl.trans(transform))
            output = tl.dot(deltas.to(k.dtype), tl.trans(scores), output)
            lasting = deltas * tl.exp(chunk_log_decay - log_decay)
            state = tl.dot(lasting.to(k.dtype), k, state * tl.exp(chunk_log_decay))
            tl.store(
                out + row * out_stride + out_offsets, tl.trans(output * K_DIM**-0.5), mask=inside & is_value[None, :]
            )
        target = tl.load(state_targets + stop_row - 1).to(tl.int64)
        tl.store(block + target * (VALUE_HEADS * V_DIM * K_DIM), state, mask=is_value[:, None] & is_key)
        first_row = stop_row


@triton.jit
def gated_norm(
    projected: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    Z_START: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
) -> None:
    """Replaces each head of `out` by its RMSNorm times silu(z). The grid is (rows, blocks of heads)."""
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK))[:, None]
    values = tl.arange(0, V_BLOCK)[None, :]
    inside = (heads < VALUE_HEADS) & (values < V_DIM)
    outputs = out + row * out_stride + heads * V_DIM + values
    z_columns = Z_START + heads // GROUP * Z_STRIDE + heads % GROUP * V_DIM + values
    x = tl.load(outputs, mask=inside, other=0.0).to(tl.float32)
    z = tl.load(projected + row * stride + z_columns, mask=inside, other=0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / V_DIM + eps)
    tl.debug_barrier()  # several threads may hold one value
    tl.store(outputs, normed * tl.load(weight + values, mask=values < V_DIM) * z * _sigmoid(z), mask=inside)
