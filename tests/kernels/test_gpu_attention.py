"""The GPU's attention backends against attention in float64, on caches whose unused positions hold NaN."""

import math
import sys
from functools import partial

import numpy as np
import pytest
import torch
from support import TRITON_DEVICE, flashinfer_stand_in

from rollout.kernels import self_check
from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch
from rollout.kernels.cuda import attention_kernels, attention_tiles
from rollout.kernels.cuda.attention import TritonAttention
from rollout.kernels.cuda.attention_kernels import Section
from rollout.kernels.cuda.flashinfer_attention import FlashInferAttention
from rollout.kernels.cuda.ops import TritonOps
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import AttentionSpec

pytestmark = pytest.mark.triton
MAX_ROWS = 64
GPT_OSS_AND_GEMMA = {"has_sinks": True, "softcap": 2.0, "cache_group": 1}
each_layer = pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        pytest.param(AttentionSpec(3, 1, 16), torch.float32, id="GQA"),
        pytest.param(AttentionSpec(2, 1, 16, sliding_window=300, **GPT_OSS_AND_GEMMA), torch.float32, id="window"),
        pytest.param(AttentionSpec(2, 1, 24, kv_lora_rank=16, softmax_scale=0.3), torch.float32, id="MLA"),
        pytest.param(AttentionSpec(16, 2, 128), torch.bfloat16, id="real GQA", marks=pytest.mark.cuda),
        pytest.param(
            AttentionSpec(16, 2, 64, sliding_window=128, **GPT_OSS_AND_GEMMA),
            torch.bfloat16,
            id="real window",
            marks=pytest.mark.cuda,
        ),
        pytest.param(AttentionSpec(8, 2, 256), torch.bfloat16, id="heads of 256", marks=pytest.mark.cuda),
        pytest.param(AttentionSpec(16, 2, 512), torch.bfloat16, id="heads of 512", marks=pytest.mark.cuda),
        pytest.param(
            AttentionSpec(16, 1, 576, kv_lora_rank=512), torch.bfloat16, id="real MLA", marks=pytest.mark.cuda
        ),
    ],
)
# The length of each sequence, and the tokens that it has in common with the one before: a system prompt, two tasks.
EPISODES = [(700, 0), (650, 608), (630, 608), (600, 320), (590, 576), (40, 0)]
DECODES = [(slot, length - 1) for slot, (length, _) in enumerate(EPISODES)]


class Cache:
    """Sequences whose keys and values are in place, and a query for each of their positions."""

    def __init__(self, spec, sequences, dtype=torch.float32, device=TRITON_DEVICE):
        self.spec = spec
        self.dtype = dtype
        self.device = device
        num_pages = max(length for length, _ in sequences) // PAGE_TOKENS + 1
        self.table = np.arange(MAX_ROWS * num_pages, dtype=np.int32).reshape(MAX_ROWS, -1)
        generator = torch.Generator().manual_seed(0)
        page_shape = (PAGE_TOKENS, spec.num_cached_heads, spec.head_dim)
        self.tokens = torch.full((len(sequences) * num_pages, *page_shape), math.nan, dtype=dtype)
        for slot, (length, common) in enumerate(sequences):
            self.table[slot, : common // PAGE_TOKENS] = self.table[slot - 1, : common // PAGE_TOKENS]
            self.tokens[self._cells(slot, length)] = torch.randn(length, *page_shape[1:], generator=generator).to(dtype)
            self.table[slot, -(-length // PAGE_TOKENS) :] = 2**20  # stale entries point at no memory
        self.table[len(sequences) :] = 2**20
        self.queries = torch.randn(len(sequences), num_pages * PAGE_TOKENS, spec.qkv_width, generator=generator).to(
            dtype
        )
        self.batch = Batch.empty(device, MAX_ROWS, *self.table.shape, num_groups=2)
        self.batch.page_table.copy_(torch.from_numpy(self.table))
        self.sinks = (
            (4 + torch.randn(spec.num_heads, generator=generator)).to(device, dtype) if spec.has_sinks else None
        )

    def _cells(self, slot, length):
        positions = np.arange(length)
        return self.table[slot, positions // PAGE_TOKENS], positions % PAGE_TOKENS

    def expected(self, rows):
        spec = self.spec
        outputs = []
        for slot, position in rows:
            seen = self.tokens[self._cells(slot, position + 1)][-spec.sliding_window :].double().transpose(0, 1)
            keys, values = (seen, seen[..., : spec.v_head_dim]) if spec.is_mla else seen.chunk(2)
            heads = self.queries[slot, position, : spec.num_heads * spec.head_dim].view(len(keys), -1, spec.head_dim)
            scores = heads.double() @ keys.mT * spec.scale
            if spec.softcap:
                scores = spec.softcap * torch.tanh(scores / spec.softcap)
            totals = scores.logsumexp(-1, keepdim=True)
            if spec.has_sinks:
                totals = totals.logaddexp(self.sinks.cpu().double().view_as(totals))
            outputs.append(((scores - totals).exp() @ values).flatten())
        return torch.stack(outputs).float()

    def run(self, backend, rows, graph_rows=None):
        """Returns the outputs of (slot, position) rows, and whether they could run in the graph."""
        slots, positions = np.array(rows, np.int32).T.copy()
        host = HostBatch(positions, slots, self.table)
        self.batch.load(host)
        window_table = self.table.copy()
        for slot in np.unique(slots):  # pages behind the window have been given back
            first_visible = max(0, positions[slots == slot].min() + 1 - self.spec.sliding_window)
            window_table[slot, : first_visible // PAGE_TOKENS] = 2**20
        self.batch.page_tables[1] = torch.from_numpy(window_table)
        in_graph = backend.plan(host, graph_rows)
        qkv = torch.zeros(MAX_ROWS, self.spec.qkv_width, dtype=self.dtype)
        qkv[: len(rows)] = self.queries[slots, positions]
        pages = self.tokens if self.spec.is_mla else self.tokens.unflatten(2, (2, -1)).transpose(1, 2)
        out = torch.zeros(MAX_ROWS, self.spec.output_width, dtype=self.dtype, device=self.device)
        backend.run(self.spec, qkv.to(self.device), pages.flatten(1).contiguous().to(self.device), out, self.sinks)
        assert out.isfinite().all()
        return out[: len(rows)].cpu().float(), in_graph

    def assert_right(self, outputs, rows):
        tolerance = {torch.float32: 2e-5, torch.bfloat16: 1e-2}[self.dtype]
        torch.testing.assert_close(outputs, self.expected(rows), atol=tolerance, rtol=tolerance)

    def check(self, backend, rows, graph_rows=None):
        out, in_graph = self.run(backend, rows, graph_rows)
        self.assert_right(out, rows)
        return in_graph


def triton_backend(cache, deterministic, num_sms=8, max_tokens=MAX_ROWS):
    generation = torch.cuda.get_device_capability()[0] if cache.device.type == "cuda" else 9
    tiles = attention_tiles.tiles_for(cache.spec, cache.dtype, deterministic, generation)
    num_bytes = TritonAttention.workspace_bytes(cache.spec, max_tokens, cache.table.shape[1] * PAGE_TOKENS)
    workspace = torch.full((num_bytes,), 0xFF, dtype=torch.uint8, device=cache.device)  # NaN
    return TritonAttention(cache.batch, cache.spec, tiles, num_sms, workspace)


def flashinfer_backend(batch, spec, dtype, max_graph_rows):
    num_bytes = FlashInferAttention.workspace_bytes(spec, max_graph_rows, flashinfer_stand_in.NUM_SMS)
    return FlashInferAttention(batch, spec, dtype, torch.empty(num_bytes, dtype=torch.uint8, device="meta"))


def span(slot, start, stop):
    return [(slot, position) for position in range(start, stop)]


@each_layer
def test_shared_and_split_rows_match(spec, dtype):
    cache = Cache(spec, EPISODES, dtype)
    backend = triton_backend(cache, deterministic=False)
    assert cache.check(backend, DECODES, graph_rows=16)
    drafts_and_prefills = DECODES[:1] + span(1, 647, 650) + span(3, 560, 600) + span(5, 0, 9)
    cache.check(backend, drafts_and_prefills)


def test_a_long_row_merges_many_states():
    cache = Cache(AttentionSpec(3, 1, 200), [(2400, 0)])
    assert cache.check(triton_backend(cache, deterministic=False), [(0, 2399)], graph_rows=1)


def test_the_programs_of_a_graph_take_turns_at_more_items_than_they_are():
    cache = Cache(AttentionSpec(2, 2, 16), [(140, 128 * (slot % 2)) for slot in range(12)])
    backend = triton_backend(cache, deterministic=True, num_sms=1)
    assert cache.check(backend, [(slot, 139) for slot in range(12)], graph_rows=16)


@each_layer
def test_a_deterministic_row_has_the_same_bits_in_any_step(spec, dtype, monkeypatch):
    # The interpreter multiplies with BLAS, whose last bit depends on a row's place in the tile. A GPU's does not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b.astype(float)).astype(dtype))
    cache = Cache(spec, EPISODES, dtype)
    backend = triton_backend(cache, deterministic=True)
    short_of_workspace = triton_backend(cache, deterministic=True, num_sms=1, max_tokens=1)
    siblings = [(0, 620), (1, 620), (2, 620), (3, 580), (4, 580)]
    steps = [
        (backend, [(1, 620)], 1),
        (backend, [(3, 512)], None),
        (backend, siblings, 8),
        (backend, span(0, 619, 622) + span(1, 618, 622), 8),  # as drafts
        (backend, span(1, 590, 630) + span(3, 505, 515), None),  # as prefills, one of them across a split
        (short_of_workspace, siblings[1:4], 4),
    ]
    first_outputs = {}
    for runner, rows, graph_rows in steps:
        outputs, in_graph = cache.run(runner, rows, graph_rows)
        assert in_graph == (runner is backend and graph_rows is not None)
        for row, output in zip(rows, outputs, strict=True):
            assert torch.equal(first_outputs.setdefault(row, output), output)
    cache.assert_right(torch.stack(list(first_outputs.values())), first_outputs)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_self_check_of_a_gpu_sees_a_wrong_merge_of_few_states_and_of_many(deterministic, monkeypatch):
    spec = AttentionSpec(2, 1, 16)
    monkeypatch.setattr(attention_tiles, "MIN_SPLIT_LENGTH", 1024)  # the longest fixed split, as for Qwen3-8B
    merge_states = attention_kernels.merge_states
    merges = []  # for each step, the section that has rows, and the error if the states' peaks are ignored

    class Merge:
        def __getitem__(self, grid):
            return lambda *operands, **sizes: self.run(partial(merge_states[grid], **sizes), *operands)

        def run(self, merge, table, sinks, sums, norms, out, stride):
            damaged = torch.zeros_like(out)
            without_peaks = norms.clone()
            without_peaks[::2] = 0
            merge(table, sinks, sums, without_peaks, damaged, stride)
            merge(table, sinks, sums, norms, out, stride)
            for section in (Section.ROWS_OF_FEW_STATES, Section.ROWS_OF_MANY_STATES):
                if table[section + 1] > table[section]:
                    merges.append((section, float((damaged[0] - out[0]).abs().max() / out[0].abs().max())))

    def results(ops):
        trial = self_check._Trial(ops)
        return trial._attention_results(spec, (trial._weight(16), trial._weight(16)), 16, for_gpu=True)

    monkeypatch.setattr(attention_kernels, "merge_states", Merge())
    monkeypatch.setattr(TritonOps, "_num_sms", 132)
    actual = results(TritonOps(TRITON_DEVICE, torch.float32, deterministic))
    expected = results(ReferenceOps(torch.device("cpu"), torch.float32, torch.float32))
    for (_, ours), (_, theirs) in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, atol=1e-4, rtol=1e-4)
    seen = {section for section, error in merges if error > self_check._TOLERANCE[torch.bfloat16]}
    assert seen == {Section.ROWS_OF_FEW_STATES, Section.ROWS_OF_MANY_STATES}


def test_flashinfer_decodes_in_one_graph_whatever_is_shared(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_stand_in)
    pairs = [(200, 160 * (slot % 2)) for slot in range(20)]
    cache = Cache(AttentionSpec(4, 2, 16), EPISODES + pairs, device=torch.device("cpu"))
    backend = flashinfer_backend(cache.batch, cache.spec, torch.float32, 32)
    pair_rows = [(slot, 199) for slot in range(len(EPISODES), len(EPISODES) + len(pairs))]
    run = flashinfer_stand_in.Wrapper.run
    launches = []

    def counting_run(wrapper, *operands, **options):
        launches.append((wrapper, int(wrapper.tables[1][-1])))
        return run(wrapper, *operands, **options)

    monkeypatch.setattr(flashinfer_stand_in.Wrapper, "run", counting_run)
    for rows in (DECODES, pair_rows[::2], DECODES + pair_rows):  # the last has more groups than the graph holds
        assert cache.check(backend, rows, graph_rows=32)
    wrappers, pages_read = zip(*launches, strict=True)
    assert wrappers == wrappers[:2] * 3
    unshared_pages = sum(-(-length // PAGE_TOKENS) for length, _ in EPISODES)
    assert sum(pages_read[:2]) - 32 < unshared_pages / 2  # less the page that each row of padding reads

    assert cache.check(backend, DECODES[:1], graph_rows=1)
    assert cache.check(backend, DECODES[:2], graph_rows=2)
    assert not cache.check(backend, DECODES)
    assert not cache.check(backend, DECODES[:2] + span(3, 590, 600), graph_rows=32)


def test_flashinfer_merges_more_heads_than_one_block_of_threads_holds(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_stand_in)
    cache = Cache(AttentionSpec(96, 8, 128), [(200, 0), (200, 192), (40, 0)], device=torch.device("cpu"))
    backend = flashinfer_backend(cache.batch, cache.spec, torch.float32, 4)
    assert cache.check(backend, [(0, 199), (1, 199), (2, 39)], graph_rows=4)


@pytest.mark.parametrize("spec", [AttentionSpec(32, 8, 128), AttentionSpec(16, 1, 64), AttentionSpec(24, 1, 256)])
def test_flashinfers_workspace_holds_its_graphs(spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_stand_in)
    monkeypatch.setattr(flashinfer_stand_in, "NUM_SMS", 132)
    for max_rows in (2, 1024):
        batch = Batch.empty(torch.device("cpu"), max_rows, max_rows, 1)
        no_rows = HostBatch(np.zeros(0, np.int32), np.zeros(0, np.int32), batch.page_table.numpy())
        assert flashinfer_backend(batch, spec, torch.bfloat16, max_rows).plan(no_rows, max_rows)
