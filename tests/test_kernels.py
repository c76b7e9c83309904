"""Each CPU kernel against its torch reference, on shapes that fit no vector or tile."""

import math
import os
import platform
import subprocess
import sys

import pytest
import torch

from rollout.kernels.backends import checked_copy
from rollout.kernels.checked_copy import reference_copy
from rollout.kernels.cpu.ops import CpuOps
from rollout.kernels.interface import PAGE_TOKENS, Batch, Draw, Heads, RowCount, Weight
from rollout.kernels.reference import ReferenceOps

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def backends(dtype=torch.float32):
    return CpuOps(dtype, threads=3), ReferenceOps(torch.device("cpu"), dtype, torch.float32)


def buffer(ops, values):
    padded = torch.full((len(values), ops.row_stride(values.shape[1])), math.nan)
    return padded[:, : values.shape[1]].copy_(values)


def blank(ops, rows, columns):
    return buffer(ops, torch.full((rows, columns), math.nan))


def weight(ops, values):
    stored = Weight(torch.zeros(ops.weight_values(values.shape), dtype=ops.weight_dtype), tuple(values.shape))
    ops.write_rows(stored, 0, values, 0, values.shape[-1])
    return stored


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def batch_of(rows, page_table, tokens=()):
    slots, positions = zip(*rows, strict=True)
    return Batch(
        RowCount(len(rows)), ints(tokens), ints(positions), ints(slots), ints(page_table), RowCount(), ints([])
    )


def agree(run, dtype=torch.float32, atol=2e-5):
    tuned, reference = (run(ops) for ops in backends(dtype))
    torch.testing.assert_close(tuned, reference, atol=atol, rtol=1e-5)
    return tuned


def linear(ops, x, matrix, bias=None):
    out = blank(ops, len(x), matrix.shape[0])
    ops.linear(RowCount(len(x)), buffer(ops, x), matrix, bias, out)
    return out


@each_dtype
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (5, 7, 33), (13, 64, 96), (29, 131, 70), (200, 2100, 40)]
)
def test_linear_matches_and_ignores_the_batch(dtype, rows, inputs, outputs):
    x, matrix, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)

    def run(ops, x=x):
        return linear(ops, x, weight(ops, matrix), weight(ops, bias))

    assert torch.equal(agree(run, dtype)[-1:], run(CpuOps(dtype, threads=1), x[-1:]))


def test_every_finite_float16_weight_is_read_exactly():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    matrix = values[values.isfinite()].view(-1, 2)
    ops = CpuOps(torch.float16, threads=1)
    assert torch.equal(linear(ops, torch.eye(2), weight(ops, matrix)), matrix.float().T)


@each_dtype
def test_embedding_gives_zeros_outside_its_shard(dtype):
    table, tokens = torch.randn(45, 37), [9, 10, 54, 55, 43]

    def run(ops):
        out = blank(ops, 5, 37)
        ops.embed(batch_of([(0, 0)] * 5, [[0]], tokens), weight(ops, table), 10, out)
        return out

    assert agree(run, dtype, atol=0).any(dim=1).tolist() == [False, True, True, False, True]


@each_dtype
@pytest.mark.parametrize("width", [3, 64, 77])
def test_norm_gate_and_take(dtype, width):
    x, update, scale = torch.randn(7, width), torch.randn(7, width), torch.randn(width)
    gate_up = torch.randn(7, 2 * width)
    gate_up[0, :2] = torch.tensor([-200, 200])

    def run(ops):
        rows, residual = RowCount(7), buffer(ops, x)
        plain, added, gated, taken = (blank(ops, 7, width) for _ in range(4))
        ops.add_rms_norm(rows, residual, None, weight(ops, scale), 1e-5, plain)
        ops.add_rms_norm(rows, residual, buffer(ops, update), weight(ops, scale), 1e-5, added)
        ops.silu_gate(rows, buffer(ops, gate_up), gated)
        ops.take_rows(rows, residual, ints([6, 0, 0, 3, 2, 1, 5]), taken)
        return torch.stack([residual, plain, added, gated, taken])

    agree(run, dtype)


@pytest.mark.parametrize("window", [0, 5, 40])
@pytest.mark.parametrize(
    ("heads", "normed"), [(Heads(9, 3, 64), False), (Heads(2, 2, 10), True), (Heads(50, 1, 40), True)]
)
def test_attention_matches_and_ignores_the_batch(heads, normed, window):
    page_table = [[4, 2, 7, 0], [4, 2, 1, 0], [4, 5, 0, 0], [6, 0, 0, 0]]  # three samples share pages
    rows = [(slot, p) for slot, span in enumerate([(0, 100), (64, 70), (32, 33), (0, 3)]) for p in range(*span)]
    rows.sort(key=lambda row: row[1] >= 66 and row[1])  # the last rows of two siblings end up interleaved
    qkv = torch.randn(len(rows), (heads.query + 2 * heads.kv) * heads.size)
    angles, scales = torch.randn(4 * PAGE_TOKENS, heads.size // 2), torch.randn(2, heads.size)

    def run(ops, chunk=None):
        cache = torch.full((8, ops.page_values(heads)), math.nan)
        norms = (weight(ops, scales[0]), weight(ops, scales[1])) if normed else None
        x, out = buffer(ops, qkv), blank(ops, len(rows), heads.query * heads.size)
        for start in range(0, len(rows), chunk or len(rows)):
            batch = batch_of(rows[start : chunk and start + chunk], page_table)
            ops.rotate_and_store(
                batch, heads, x[start:], norms, 1e-6, torch.cat([angles.cos(), angles.sin()], 1), cache
            )
            ops.attend(batch, heads, x[start:], cache, window, out[start:])
        return out

    together = agree(run)
    assert torch.equal(together, run(backends()[0], chunk=1))
    assert torch.equal(together, run(backends()[0], chunk=7))


def sample(ops, logits, seen=None, **settings):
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
    for name, value in (defaults | {"uniform": torch.linspace(0.001, 0.999, rows)} | settings).items():
        draws[:, Draw[name.upper()]] = value
    seen = torch.zeros(logits.shape, dtype=torch.uint8) if seen is None else seen.clone()
    logits, tokens, logprobs = buffer(ops, logits), ints([0] * rows), torch.zeros(rows)
    ops.sample(RowCount(rows), logits, draws, seen, tokens, logprobs)
    return tokens, logprobs, logits, seen


@pytest.mark.parametrize("vocabulary", [5, 1031])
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
        {"temperature": 1.7, "top_k": 200, "top_p": 0.8, "min_p": 0.1, "penalty": 1.3},
    ],
    ids=str,
)
def test_sampling_matches(vocabulary, settings):
    logits, seen = torch.randn(24, vocabulary) * 3, (torch.rand(24, vocabulary) < 0.3).byte()
    logits[:4] = logits[:4].round()  # ties
    agree(lambda ops: sample(ops, logits, seen, **settings), atol=1e-4)


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
@pytest.mark.parametrize(
    "settings", [{"top_k": 3}, {"temperature": 1e-300}, {"top_k": 3, "temperature": 1e-20}], ids=str
)
def test_extreme_draws_stay_inside_the_kept_set(uniform, settings):
    logits = torch.randn(16, 2000)
    tokens, logprobs, *_ = sample(backends()[0], logits, uniform=uniform, **settings)
    assert (logits.topk(3).indices == tokens[:, None]).any(dim=1).all() and (logprobs > -10).all()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_bad_logit_spoils_its_row_alone(poison):
    logits = torch.randn(3, 37)
    logits[0, 2] = logits[2, 36] = poison
    assert (agree(lambda ops: sample(ops, logits)[0]) < 0).tolist() == [True, False, True]


@each_dtype
@pytest.mark.parametrize("source_dtype", [*DTYPES, torch.float64], ids=str)
def test_checked_copies_match_and_add_across_shards(dtype, source_dtype):
    source, ops = torch.randn(70, 77, dtype=torch.float64).to(source_dtype), backends(dtype)[0]
    expected, copied = torch.empty(70, 77, dtype=dtype), torch.empty(70, 77, dtype=dtype)
    whole = reference_copy(source, expected, 2**33, 77)
    assert checked_copy(source.T.contiguous().T, copied, 2**33, 77) == whole and torch.equal(copied, expected)

    checksum = 0
    for columns in (slice(0, 40), slice(40, 77)):
        shard = source[:, columns]
        packed = weight(ops, torch.zeros(shard.shape))
        for rows in (slice(0, 3), slice(3, 67), slice(67, 70)):
            first_index = 2**33 + rows.start * 77 + columns.start
            checksum += ops.write_rows(packed, rows.start, shard[rows], first_index, 77).checksum
        assert torch.equal(linear(ops, torch.eye(shard.shape[1]), packed).T, expected[:, columns].float())
    assert checksum % 2**64 == whole.checksum


@each_dtype
def test_checksum_sees_order_and_sign(dtype):
    values = torch.randn(64, 64).to(dtype)
    variants = [values, values.T, values.flip(0), values.flip(1), -values, values.roll(1)]
    assert len({checked_copy(v, torch.empty(64, 64, dtype=dtype), 0, 64).checksum for v in variants}) == len(variants)


@each_dtype
def test_copies_report_values_that_are_or_become_not_finite(dtype):
    all_ones_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    for value in (math.nan, -math.inf, all_ones_nan, 3.4e38):
        source = torch.zeros(35)
        source[34] = value
        tally = checked_copy(source, torch.empty(35, dtype=dtype), 0, 0)
        assert tally.finite == bool(source.to(dtype).isfinite().all())


@pytest.mark.parametrize(("first", "count"), [(0, 100), (3, 2), (5, 90), (32, 64), (64, 36)])
def test_copying_rows_leaves_their_neighbours(first, count):
    old, new = torch.randn(100, 9), torch.randn(100, 9)

    def run(ops):
        target = weight(ops, old)
        ops.copy_rows(weight(ops, new), target, first, count)
        return linear(ops, torch.eye(9), target)

    agree(run, torch.bfloat16, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code compiled for older x86-64 processors")
@pytest.mark.parametrize(("name", "features"), [("x86-64", "+sse2"), ("haswell", "+avx,+avx2,+fma,+f16c")])
def test_kernels_on_older_processors(name, features):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=environment).returncode == 0
