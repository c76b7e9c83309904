"""Each CPU and Triton kernel against its torch reference, on shapes that fit no vector or tile."""

import math
import os
import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.kernel_helpers import CPU, agree, bfloat16_ops, blank, buffer, ints, linear, new_tally, weight

from rollout.kernels.backends import ops_for
from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch, RowCount
from rollout.kernels.checked_copy import reference_copy
from rollout.kernels.gumbel import NUM_BINS
from rollout.kernels.reference import PlainLayout, ReferenceOps
from rollout.kernels.self_check import DecoderOptions, first_wrong_kernel
from rollout.kernels.specs import (
    GELU_TANH,
    MAX_SEEN,
    SIGMOID,
    SILU,
    Activation,
    ActivationKind,
    AttentionSpec,
    Draw,
    Norm,
    Placeholders,
    SamplerTables,
)

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def read(copy_stats):
    checksum, *flags = copy_stats.tolist()
    return checksum, *map(bool, flags)


@each_dtype
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (5, 7, 33), (13, 64, 96), (29, 131, 70), (200, 2100, 40)]
)
def test_linear_matches_and_ignores_the_batch(tuned, dtype, rows, inputs, outputs):
    x, matrix, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)

    def run(ops, x=x):
        return linear(ops, x, weight(ops, matrix), weight(ops, bias))

    assert torch.equal(agree(run, tuned(dtype))[-1:], run(tuned(dtype), x[-1:]))
    agree(run, tuned(dtype, deterministic=False))


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (5, 7, 33), (29, 131, 70), (200, 2100, 40)])
def test_a_bfloat16_product_rounds_its_inputs_and_nothing_else(rows, inputs, outputs):
    torch.manual_seed(0)
    x, matrix = torch.randn(rows, inputs), (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    x[0, 0] = 1 + 2**-8  # a tie
    ops = bfloat16_ops()
    product = linear(ops, x, weight(ops, matrix))
    torch.testing.assert_close(product, x.bfloat16().float() @ matrix.float().T, atol=2e-5, rtol=0)
    assert torch.equal(product[-1:], linear(ops, x[-1:], weight(ops, matrix)))

    x[0, -1] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # the NaN that a carry would turn into 0
    spoilt = linear(ops, x, weight(ops, matrix))
    assert spoilt[0].isnan().all() and torch.equal(spoilt[1:], product[1:])


def test_every_finite_float16_weight_is_read_exactly(tuned):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    matrix = values[values.isfinite()].view(-1, 64)
    ops = tuned(torch.float16)
    assert torch.equal(linear(ops, torch.eye(64), weight(ops, matrix)).cpu().float(), matrix.float().T)


@each_dtype
def test_embedding_gives_zeros_outside_its_shard(tuned, dtype):
    table, tokens = torch.randn(45, 37), [9, 10, 54, 55, -2, 99]

    def run(ops):
        out = blank(ops, 6, 37)
        batch = Batch.empty(ops.device, max_tokens=6, max_running=2, max_pages=1)
        batch.rows.set(6)
        batch.tokens.copy_(ints(ops, tokens))
        batch.drawn[1] = 43
        ops.embed(batch, weight(ops, table), 10, out, scale=4, placeholders=Placeholders(image=43, audio=99, token=11))
        return out

    assert agree(run, tuned(dtype), atol=0).any(dim=1).tolist() == [False, True, True, False, True, True]


@each_dtype
@pytest.mark.parametrize("width", [3, 64, 77])
def test_norms_and_take(tuned, dtype, width):
    x, update = torch.randn(2, 7, 2 * width)
    weights = torch.randn(2, width) / 2

    def run(ops):
        rows = RowCount(ops.device, 7)
        residual, added = buffer(ops, x), buffer(ops, update)
        outs = [blank(ops, 7, 2 * width) for _ in range(4)]
        plain = Norm(weight(ops, weights.flatten()), 1e-5)
        ops.rms_norm(rows, residual, plain, outs[0])
        ops.rms_norm(rows, residual, plain, outs[1], added)
        before = Norm(weight(ops, weights[0]), 0.1, zero_centered=True, scale=0.7)  # each half of a row by itself
        after = Norm(weight(ops, weights[1]), 0.3, zero_centered=True, scale=1.5)
        ops.rms_norm(rows, residual, before, outs[2], added, after, layer_scalar=weight(ops, torch.tensor([0.6])))
        ops.rms_norm(rows, residual, None, None, added, plain)
        ops.take_rows(rows, residual, ints(ops, [6, 0, 0, 3, 2, 1, 5]), outs[3])
        return torch.stack([residual, added, *outs])

    agree(run, tuned(dtype))


ACTIVATIONS = [SILU, GELU_TANH, SIGMOID, Activation(ActivationKind.CLAMPED_SWIGLU, 1.702, 1.5)]


@each_dtype
def test_activations_and_the_soft_cap_match_and_keep_nan(tuned, dtype):
    gates, ups = torch.randn(4, 3 * 2 * 13) * 2, torch.randn(4, 3 * 13)
    gates[0, 13:15] = torch.tensor([-200, 200])
    gates[1, 13] = ups[2, 0] = math.nan

    def run(ops):
        rows = RowCount(ops.device, 4)
        by_head = buffer(ops, gates).unflatten(1, (3, 2, 13))[:, :, 1]
        outs = []
        for activation, gate in zip(ACTIVATIONS, [by_head.flatten(1), by_head] * 2, strict=True):
            outs.append(up := buffer(ops, ups))
            ops.gated_activation(rows, activation, gate, up, up)
        outs.append(logits := buffer(ops, gates * 20, torch.float32))
        ops.soft_cap(rows, logits, 30)
        return torch.cat(outs, dim=1).nan_to_num(nan=1000)

    agree(run, tuned(dtype))


def attend(ops, spec, page_table, steps, normed=False, rotary_dim=None):
    """Runs steps of (slot, position) rows. A row's inputs depend on its place in the cache alone.

    A window gets a cache group of its own, whose entries name a page of NaN once their slot cannot see them.
    """
    spec = replace(spec, cache_group=int(spec.sliding_window > 0))
    generator, page_table = torch.Generator().manual_seed(0), np.array(page_table, np.int32)
    inputs = torch.randn(page_table.max() + 1, PAGE_TOKENS, spec.qkv_width, generator=generator)
    angles = torch.randn(page_table.shape[1] * PAGE_TOKENS, (rotary_dim or spec.head_dim) // 2, generator=generator)
    cos_sin, scales = (
        torch.cat([angles.cos(), angles.sin()], 1).to(ops.device),
        torch.randn(2, spec.head_dim, generator=generator),
    )
    norms = (weight(ops, scales[0]), weight(ops, scales[1])) if normed else None
    sinks = weight(ops, torch.linspace(-20, 10, spec.num_heads)) if spec.has_sinks else None
    cache = torch.full((len(inputs) + 1, ops.page_values(spec)), math.nan, dtype=ops.compute_dtype, device=ops.device)
    batch = Batch.empty(ops.device, max(map(len, steps)), *page_table.shape, num_groups=2)
    outputs = {}
    for rows in steps:
        slots, positions = np.array(rows, np.int32).T.copy()
        host = HostBatch(positions, slots, np.zeros_like(page_table), [np.zeros_like(page_table)])
        table = host.page_table_of(spec)
        table[:] = page_table
        for slot in set(slots) if spec.sliding_window else ():
            oldest = max(0, positions[slots == slot].min() + 1 - spec.sliding_window)
            table[slot, : oldest // PAGE_TOKENS] = len(inputs)
        batch.page_table_of(spec).copy_(torch.from_numpy(table))
        batch.load(host)
        ops.plan(batch, [spec], host)
        qkv = buffer(ops, inputs[page_table[slots, positions // PAGE_TOKENS], positions % PAGE_TOKENS])
        ops.rotate_and_store(batch, spec, qkv, norms, 1e-6, None if spec.is_mla else cos_sin, cache, bool(rotary_dim))
        ops.attend(batch, spec, qkv, cache, out := blank(ops, len(rows), spec.output_width), sinks)
        outputs |= dict(zip(rows, out, strict=True))
    return torch.stack([outputs[row] for row in sorted(outputs)])


def span(slot, start, stop):
    return [(slot, position) for position in range(start, stop)]


SHARING = [[4, 2, 7, 0], [4, 2, 1, 0], [4, 5, 0, 0], [6, 0, 0, 0]]  # three samples share pages
PREFILLS = [span(0, 0, 100), span(1, 64, 70), span(2, 32, 34), span(3, 0, 3)]
THEN_DECODING = [[row for rows in PREFILLS for row in rows[:-1]], [rows[-1] for rows in PREFILLS]]


@pytest.mark.parametrize(
    ("spec", "normed", "dtype"),
    [
        (AttentionSpec(9, 3, 64), False, torch.bfloat16),
        (AttentionSpec(9, 3, 64, sliding_window=5), False, torch.float16),
        (AttentionSpec(2, 2, 10), True, torch.float32),
        (AttentionSpec(4, 2, 10, sliding_window=40, softcap=1.5, has_sinks=True), True, torch.float32),
        (AttentionSpec(50, 1, 40), True, torch.float32),
        (AttentionSpec(6, 1, 46, kv_lora_rank=38, softmax_scale=0.2), False, torch.float32),
        (AttentionSpec(6, 1, 46, kv_lora_rank=38, softmax_scale=1.5), False, torch.float32),  # later pages dwarf others
    ],
    ids=str,
)
def test_attention_matches_and_ignores_the_batch(tuned, spec, normed, dtype):
    check_attention(lambda: tuned(dtype), spec, normed)


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(9, 3, 64),
        AttentionSpec(4, 2, 10, sliding_window=41, softcap=1.5, has_sinks=True),
        AttentionSpec(50, 1, 40, sliding_window=5),
        AttentionSpec(6, 1, 45, kv_lora_rank=37, softmax_scale=0.2),
    ],
    ids=str,
)
def test_attention_in_bfloat16_matches_and_ignores_the_batch(spec):
    check_attention(bfloat16_ops, spec, normed=False, atol=2e-2)


def check_attention(new_ops, spec, normed, atol=None):
    def run(ops, steps=THEN_DECODING):
        return attend(ops, spec, SHARING, steps, normed)

    together = agree(run, new_ops(), atol)
    in_chunks = [rows[start : start + 33] for rows in PREFILLS for start in range(0, len(rows), 33)]
    assert torch.equal(together, run(new_ops(), in_chunks))
    with_drafts = [[row for rows in PREFILLS for row in rows[:-2]], PREFILLS[0][-2:] + PREFILLS[1][-2:]]
    assert torch.equal(together, run(new_ops(), [*with_drafts, PREFILLS[2][-2:] + PREFILLS[3][-2:]]))


@pytest.mark.parametrize(
    ("spec", "rotary_dim"),
    [
        (AttentionSpec(6, 2, 20, has_output_gate=True), 6),
        (AttentionSpec(2, 2, 12, keys_as_values=True, has_value_norm=True), None),
    ],
    ids=["gated and partly rotary", "keys as values"],
)
def test_other_forms_of_qkv_match(tuned, spec, rotary_dim):
    agree(lambda ops: attend(ops, spec, [[1, 0], [2, 0]], [span(0, 0, 5) + span(1, 0, 2)], True, rotary_dim), tuned())


def test_a_layer_that_shares_kv_prepares_its_queries_and_leaves_the_cache(tuned):
    spec = AttentionSpec(3, 1, 12, is_kv_shared=True)
    queries, scale, cos_sin = torch.randn(2, spec.qkv_width), torch.randn(12), torch.randn(9, 12)

    def run(ops):
        batch = Batch.empty(ops.device, max_tokens=2, max_running=1, max_pages=1)
        batch.load(HostBatch(np.array([3, 4], np.int32), np.zeros(2, np.int32), np.zeros((1, 1), np.int32)))
        batch.angle_offsets.fill_(4)
        cache = torch.ones(1, ops.page_values(spec), device=ops.device)
        qkv = buffer(ops, queries)
        ops.rotate_and_store(batch, spec, qkv, (weight(ops, scale), None), 1e-6, cos_sin.to(ops.device), cache)
        assert (cache == 1).all()
        return qkv

    agree(run, tuned())


@pytest.mark.parametrize("window", [0, 300])
def test_attention_splits_long_contexts(tuned, window):
    page_table = [[*range(18), *range(18 + 9 * slot, 27 + 9 * slot)] for slot in range(2)]
    steps = [span(0, 0, 850) + span(1, 576, 600), [(0, 850), (1, 600)], [(0, 851)]]
    spec = AttentionSpec(1, 1, 16, sliding_window=window)
    ops = tuned(deterministic=False)
    if isinstance(ops, PlainLayout):  # the interpreter would take seconds to store so many rows
        ops.rotate_and_store = ReferenceOps(ops.device, torch.float32, torch.float32).rotate_and_store
    agree(lambda ops: attend(ops, spec, page_table, steps), ops)


@each_dtype
def test_the_self_check_passes_and_catches_a_wrong_kernel(tuned, dtype, monkeypatch):
    specs = [AttentionSpec(4, 2, 32), AttentionSpec(2, 1, 16, sliding_window=40)]
    assert first_wrong_kernel(tuned(dtype), specs, 96, vocab_size=5000) is None
    broken = tuned(dtype)
    attend = broken.attend

    def ignore_window(batch, spec, *operands):
        attend(batch, replace(spec, sliding_window=0), *operands)

    monkeypatch.setattr(broken, "attend", ignore_window)
    assert first_wrong_kernel(broken, specs, 96, vocab_size=5000) == "attend"


@pytest.mark.parametrize("op", ["rms_norm", "gated_activation", "soft_cap", "rotate_and_store"])
def test_the_self_check_covers_a_models_options(op, monkeypatch):
    ops = ReferenceOps(CPU, torch.float32, torch.float32)
    right = getattr(ops, op)
    mistakes = {
        "rms_norm": lambda *operands: right(*operands[:-1]),  # without the layer scalar
        "gated_activation": lambda rows, activation, *operands: right(rows, SILU, *operands),
        "soft_cap": lambda *operands: None,
        "rotate_and_store": lambda *operands: right(*operands[:5], operands[5].repeat(1, 4)[:, :8], operands[6]),
    }
    monkeypatch.setattr(ops, op, mistakes[op])
    model = ([AttentionSpec(2, 1, 8)], 16, 32)
    assert first_wrong_kernel(ops, *model) is None
    assert first_wrong_kernel(ops, *model, decoder=DecoderOptions(GELU_TANH, True, True, True, {8: 4})) == op


def sample(ops, logits, tables=None, **settings):
    rows = len(logits)
    draws = torch.zeros(rows, len(Draw), dtype=torch.float64)
    defaults = {
        "temperature": 1,
        "top_p": 1,
        "penalty": 1,
        "forced": -1,
        "keep_logprobs": 1,
        "slot": torch.arange(rows),
    }
    for name, value in (defaults | {"noise_key": 2**53 - 1 - torch.arange(rows)} | settings).items():
        draws[:, Draw[name.upper()]] = value
    tables = tables or SamplerTables.zeros(*logits.shape, logits.device)
    tables = SamplerTables(*(table.to(ops.device, copy=True) for table in tables))
    logits, tokens = buffer(ops, logits), ints(ops, [0] * rows)
    logprobs, entropies = torch.zeros(2, rows, device=ops.device)
    ops.sample(RowCount(ops.device, rows), logits, draws.to(ops.device), tables, tokens, logprobs, entropies)
    return tokens, logprobs, entropies, logits, tables.seen


@pytest.mark.parametrize("vocabulary", [5, 9031])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0, "top_k": 2, "top_p": 0.1},
        {"temperature": 0.01},
        {"temperature": 0.6, "top_k": 3},
        {"top_k": 1},
        {"top_p": 0.9},
        {"top_p": 1e-9},
        {"min_p": 0.05},
        {"min_p": 1},
        {"forced": 4},
        {"temperature": 0.7, "top_k": 3, "unfiltered": 1},
        {"top_p": 0.5, "unfiltered": 1, "keep_logprobs": 2},
        {"temperature": 1.7, "top_k": 200, "top_p": 0.8, "min_p": 0.1, "penalty": 1.3},
        {"forced": 4, "top_k": 2},
        {"presence_penalty": -0.5, "frequency_penalty": 2**-12, "num_biases": 4, "penalty": 1.3},
        {"allowed": torch.arange(8)},
        {"allowed": torch.arange(8), "temperature": 0},
        {"allowed": torch.arange(8), "forced": 4},
        {"allowed": torch.arange(8), "top_k": 3, "top_p": 0.9},
        {"allowed": torch.arange(8), "top_k": 2, "unfiltered": 1, "keep_logprobs": 2},
    ],
    ids=str,
)
def test_sampling_matches(tuned, vocabulary, settings):
    logits = torch.randn(8, vocabulary) * 3
    tables = SamplerTables.zeros(8, vocabulary, logits.device)
    tables.seen[:] = torch.tensor([0, 0, 0, 1, 2, 5, MAX_SEEN])[torch.randint(7, logits.shape)]
    tables.bias_ids[:, :5] = torch.stack([torch.randperm(vocabulary)[:5] for _ in range(8)])
    tables.biases.normal_(0, 4)
    tables.allowed.random_(-(2**31), 2**31)
    tables.allowed[::2, :] = 0  # so that these rows have only the token that follows
    tables.allowed[:, 0] |= 8
    logits[:2] = logits[:2].round()  # ties
    agree(lambda ops: sample(ops, logits, tables, **settings), tuned(), atol=2e-5)


@pytest.mark.parametrize(
    "settings", [{"top_k": 3}, {"temperature": 1e-300}, {"top_k": 3, "temperature": 1e-20}], ids=str
)
def test_extreme_draws_stay_inside_the_kept_set(tuned, settings):
    logits = torch.randn(16, 2000)
    tokens, logprobs, *_ = (part.cpu() for part in sample(tuned(), logits, **settings))
    assert (logits.topk(3).indices == tokens[:, None]).any(dim=1).all() and (logprobs > -10).all()


def test_draws_follow_the_softmax_and_similar_rows_share_them():
    ops = ops_for("auto", CPU, torch.float32, 1, False)
    num_draws = 6000
    likely = torch.tensor([3, 4, 7, 3 + NUM_BINS, 3 + 2 * NUM_BINS, 4 + NUM_BINS, 1099])  # several share a bin
    torch.manual_seed(0)
    logits = torch.zeros(1100).index_copy(0, likely, 6 + torch.randn(len(likely)) / 2)
    similar = logits + 0.1 * torch.randn(1100)
    tokens, similar_tokens = (sample(ops, row.repeat(num_draws, 1))[0] for row in (logits, similar))

    expected = num_draws * logits.softmax(0)[likely]
    counts = tokens.bincount(minlength=1100)[likely]
    assert ((counts - expected).abs() < 4 * expected.sqrt()).all()
    total_variation = (logits.softmax(0) - similar.softmax(0)).abs().sum() / 2
    assert (tokens != similar_tokens).float().mean() < 2.5 * total_variation


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_bad_logit_spoils_its_row_alone(tuned, poison):
    logits = torch.randn(3, 37)
    logits[0, 2] = logits[2, 36] = poison
    assert (agree(lambda ops: sample(ops, logits)[0], tuned()) < 0).tolist() == [True, False, True]


@each_dtype
@pytest.mark.parametrize("source_dtype", [*DTYPES, torch.float64], ids=str)
def test_checked_copies_match_and_add_across_shards(tuned, dtype, source_dtype):
    source, ops = torch.randn(70, 77, dtype=torch.float64).to(source_dtype), tuned(dtype)
    expected, whole, copy_stats = torch.empty(70, 77, dtype=dtype), new_tally(), new_tally(ops.device)
    reference_copy(source, expected, 2**33 + 2**31 - 99, 77, whole)
    for columns in (slice(0, 40), slice(40, 77)):
        shard = source.T.contiguous().T[:, columns] if columns.start else source[:, columns]
        packed = weight(ops, torch.zeros(shard.shape))
        for rows in (slice(0, 3), slice(3, 67), slice(67, 70)):
            first_index = 2**33 + 2**31 - 99 + rows.start * 77 + columns.start
            ops.write_rows(packed, rows.start, shard[rows], first_index, 77, copy_stats)
        assert torch.equal(linear(ops, torch.eye(shard.shape[1]), packed).T.cpu().float(), expected[:, columns].float())
    assert read(copy_stats) == read(whole)


@each_dtype
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_copies_report_values_that_are_or_become_not_finite(tuned, dtype):
    ops, all_ones_nan = tuned(dtype), torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    for value in (math.nan, -math.inf, all_ones_nan, 3.4e38):
        source = torch.zeros(35)
        source[34] = value
        ops.write_rows(weight(ops, torch.zeros(35)), 0, source, 0, 0, copy_stats := new_tally(ops.device))
        assert read(copy_stats)[1] != bool(source.to(dtype).isfinite().all())


@pytest.mark.parametrize(("first", "count"), [(0, 100), (3, 2), (5, 90), (32, 64), (64, 36)])
def test_copying_rows_leaves_their_neighbours(tuned, first, count):
    old, new = torch.randn(100, 9), torch.randn(100, 9)

    def run(ops):
        target = weight(ops, old)
        ops.copy_rows(weight(ops, new), target, first, count)
        return linear(ops, torch.eye(9), target)

    agree(run, tuned(torch.float16), atol=0)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code compiled for older x86-64 processors")
@pytest.mark.parametrize(("name", "features"), [("x86-64", "+sse2"), ("haswell", "+avx,+avx2,+fma,+f16c")])
def test_kernels_on_older_processors(name, features):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert (
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "not triton and not slow", __file__], env=environment
        ).returncode
        == 0
    )
