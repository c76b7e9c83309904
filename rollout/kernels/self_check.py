"""Runs each kernel against its reference at start, so that a bad kernel or driver is an error, not wrong tokens."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch, RowCount
from rollout.kernels.delta_net import DeltaNetSpec, DeltaNetWeights
from rollout.kernels.ops import Ops
from rollout.kernels.packed_masks import packed_words
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.specs import (
    COPY_STATS_FIELDS,
    GROUP_ROWS,
    PLAIN_EXPERTS,
    SIGMOID,
    SILU,
    Activation,
    AttentionSpec,
    Draw,
    ExpertSpec,
    Norm,
    RouterSpec,
    SamplerTables,
    Weight,
)

_NUM_ROWS = 11
_GPU_PAIRS = 300  # of a token and an expert: more than a GPU sorts in one program
_EXPERT_DEPTH = 128  # a multiple of every tile's depth, as a real model's sizes are
_EXPERT_WIDTH = 2 * GROUP_ROWS
_EXPERT_LOADS = (4, 12, 32, 96, 256)  # rows for each expert, which a GPU chooses its tiles by
_NUM_DRAWS = 3
_TABLE_ROWS = 80
_CONTEXT = 3 * PAGE_TOKENS
_PAGE_TABLE = [[2, 0, 1], [2, 0, 3], [2, 0, 4], [5, 0, 0]]  # three sequences share their first two pages
_STEPS = [  # the positions and the slots of their rows
    (list(range(70)), [0] * 70),  # a prefill
    ([70, 64, 64], [0, 1, 2]),  # decodes behind a shared prefix
    ([71, 0, 65], [0, 3, 1]),  # decodes that are padded to the size of a graph
]
# A GPU splits a long context and merges the parts. These steps only attend, over the few pages of `_LONG_PAGES`.
_LONG_STEPS = [
    ([8500], [0]),  # more than eight parts of the longest split, which are merged in a way of their own
    ([1100, 1110], [0, 1]),  # a few parts, and a shared prefix that stops within one
    ([*range(1100, 1120), 1100], [0] * 20 + [1]),  # the same for a prefill
]
_LONG_PAGES = np.arange(272, dtype=np.int32) // 32 % 3  # parts must differ, or their weights would not matter
_STATE_STEPS = [  # each run's source, and the target of each of its rows
    [(-1, [-1, -1, -1, 0])],
    [(0, [1]), (0, [2, 3])],  # a fork, and a draft
    [(1, [1]), (3, [3])],
]
_CHUNKED_STATE_STEPS = [[(2, [-1] * 36 + [0, -1, -1, 2])], [(0, [0]), (2, [2])]]  # a GPU has another form for prefill
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of the largest value

Results = Iterator[tuple[str, Tensor]]  # a kernel's name, and a tensor that is valid until the next is asked for


class DecoderOptions(NamedTuple):
    """What a model asks of the row-wise kernels. Each choice is another binary on a GPU."""

    activation: Activation = SILU
    has_output_norms: bool = False
    has_layer_scalars: bool = False
    caps_logits: bool = False
    rotary_dims: Mapping[int, int] = {}  # by head_dim, where it is another


_PLAIN_DECODER = DecoderOptions()


def host_batch_of_runs(runs: Sequence[tuple[int, list[int]]]) -> HostBatch:
    """Returns a step without pages, from each run's source and the targets of its rows."""
    run_table = []
    state_targets: list[int] = []
    for source, targets in runs:
        run_table.append((len(state_targets), len(targets), source, targets[-1]))
        state_targets += targets
    zeros = np.zeros(len(state_targets), np.int32)
    states = {"run_table": np.array(run_table, np.int32), "state_targets": np.array(state_targets, np.int32)}
    return HostBatch(zeros, zeros, zeros[:, None], **states)


class _Trial:
    """Runs kernels of one backend on seeded inputs, which are the same for every backend."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._generator = torch.Generator().manual_seed(0)
        self._num_rows = RowCount(ops.device, _NUM_ROWS)
        self._copy_stats = torch.zeros(COPY_STATS_FIELDS, dtype=torch.int64, device=ops.device)
        self._batch = Batch.empty(ops.device, _CONTEXT, len(_PAGE_TABLE), len(_LONG_PAGES))

    def _random(self, *shape: int) -> Tensor:
        """Returns values that are exact in every dtype."""
        return (torch.randint(-64, 64, shape, generator=self._generator) / 64).to(self._ops.device)

    def _buffer(self, width: int, height: int = _NUM_ROWS, dtype: torch.dtype | None = None) -> Tensor:
        ops = self._ops
        padded = torch.zeros(height, ops.row_stride(width), dtype=dtype or ops.activation_dtype, device=ops.device)
        return padded[:, :width].copy_(self._random(height, width))

    def _weight(self, *shape: int) -> Weight:
        ops = self._ops
        data = torch.zeros(ops.weight_values(shape, ops.weight_dtype), dtype=ops.weight_dtype, device=ops.device)
        weight = Weight(data, shape)
        ops.write_rows(weight, 0, self._random(*shape).to(ops.weight_dtype), 0, shape[-1], self._copy_stats)
        return weight

    def results(
        self,
        specs: Sequence[AttentionSpec],
        hidden_size: int,
        vocab_size: int,
        routing: RouterSpec | None,
        for_gpu: bool,
        experts: ExpertSpec = PLAIN_EXPERTS,
        delta_nets: Sequence[DeltaNetSpec] = (),
        decoder: DecoderOptions = _PLAIN_DECODER,
    ) -> Results:
        """Runs every kernel that such a model needs."""
        table = self._weight(_TABLE_ROWS, hidden_size)
        norm = self._weight(hidden_size)
        qk_norms = [
            (self._weight(spec.head_dim), None if spec.is_kv_shared else self._weight(spec.head_dim)) for spec in specs
        ]
        yield "checked copy", self._copy_stats.view(torch.uint8)
        yield from self._dense_results(table, for_gpu)
        yield from self._rowwise_results(norm, decoder, vocab_size)
        if routing:
            yield from self._moe_results(routing, experts, for_gpu)
        for delta_net in delta_nets:
            yield from self._delta_net_results(delta_net, for_gpu)
        for spec, norms in zip(specs, qk_norms, strict=True):
            rotary_dim = decoder.rotary_dims.get(spec.head_dim, spec.head_dim)
            yield from self._attention_results(_for_random_inputs(spec), norms, rotary_dim, for_gpu)
        yield from self._sampling_results(vocab_size)

    def _dense_results(self, table: Weight, for_gpu: bool) -> Results:
        ops = self._ops
        batch = self._batch
        num_rows = self._num_rows
        hidden_size = table.shape[1]
        batch.tokens.copy_(torch.arange(_CONTEXT) * 7 % _TABLE_ROWS)
        batch.rows.set(_NUM_ROWS)
        x = self._buffer(hidden_size)
        ops.embed(batch, table, 0, x, scale=2.0)
        yield "embed", x
        for dtype in (ops.activation_dtype, torch.float32):
            bias = self._weight(_TABLE_ROWS)
            logits = self._buffer(_TABLE_ROWS, dtype=dtype)
            ops.linear(num_rows, x, table, bias, logits)
            yield "linear", logits
        if for_gpu:  # where many outputs take a larger tile, and each source dtype has a binary
            narrow = self._buffer(64)
            head = self._weight(8256, 64)
            logits = self._buffer(8256, dtype=torch.float32)
            ops.linear(num_rows, narrow, head, None, logits)
            yield "linear", logits
            from_trainer = self._random(*table.shape)  # in float32
            ops.write_rows(table, 0, from_trainer, 0, hidden_size, self._copy_stats)
            yield "checked copy", self._copy_stats.view(torch.uint8)

    def _rowwise_results(self, norm_weight: Weight, decoder: DecoderOptions, vocab_size: int) -> Results:
        ops = self._ops
        num_rows = self._num_rows
        x, update, out = (self._buffer(norm_weight.shape[0]) for _ in range(3))
        norm = Norm(norm_weight, 1e-6, zero_centered=True, scale=0.5)
        update_norm = Norm(norm_weight, 1e-6) if decoder.has_output_norms else None
        updates: list[tuple[Tensor | None, Norm | None, Weight | None]] = [(None, None, None)]
        updates.append((update, update_norm, None))
        if decoder.has_layer_scalars:
            updates.append((update, update_norm, self._weight(1)))
        for operands in updates:
            ops.rms_norm(num_rows, x, norm, out, *operands)
            yield "rms_norm", x
            yield "rms_norm", out
        ops.take_rows(num_rows, x, self._batch.tokens % _NUM_ROWS, out)
        yield "take_rows", out
        ops.gated_activation(num_rows, decoder.activation, x, update, out)
        yield "gated_activation", out
        if decoder.caps_logits:
            logits = self._buffer(vocab_size, 1, torch.float32)
            ops.soft_cap(RowCount(ops.device, 1), logits, 0.5)
            yield "soft_cap", logits

    def _moe_results(self, spec: RouterSpec, experts: ExpertSpec, for_gpu: bool) -> Results:
        ops = self._ops
        height = max(_NUM_ROWS, _GPU_PAIRS // spec.top_k) if for_gpu else _NUM_ROWS
        num_tokens = RowCount(ops.device, height)
        topk_ids = torch.zeros(height, spec.top_k, dtype=torch.int32, device=ops.device)
        topk_weights = torch.zeros(topk_ids.shape, device=ops.device)
        source_rows = topk_ids.new_zeros(topk_ids.numel())
        sorted_rows = topk_ids.new_zeros(topk_ids.numel())
        expert_offsets = topk_ids.new_zeros(spec.num_experts + 1)
        score_bias, logit_bias, expert_scales = (
            Weight(self._random(spec.num_experts) / 8, (spec.num_experts,)) if is_used else None
            for is_used in (spec.has_score_bias, spec.has_logit_bias, spec.has_expert_scales)
        )
        router_logits = torch.randn(height, spec.num_experts, generator=self._generator).to(ops.device)
        ops.select_experts(
            num_tokens, spec, router_logits, score_bias, topk_ids, topk_weights, logit_bias, expert_scales
        )
        yield "select_experts", topk_ids
        yield "select_experts", topk_weights

        for count in (num_tokens, self._num_rows):
            ops.sort_by_expert(count, topk_ids, expert_offsets, source_rows, sorted_rows)
            for result in (expert_offsets, source_rows, sorted_rows):
                yield "sort_by_expert", result

        expert_outputs = self._buffer(_EXPERT_WIDTH, _NUM_ROWS * spec.top_k)
        yield from self._expert_results(experts, source_rows, expert_offsets, expert_outputs, for_gpu)

        out = self._buffer(_EXPERT_WIDTH)
        shared_gate = topk_weights[:, :1]
        ops.combine(self._num_rows, expert_outputs, sorted_rows, topk_weights, shared_gate, out, add=True)
        yield "combine", out

    def _expert_results(
        self, spec: ExpertSpec, source_rows: Tensor, offsets: Tensor, out: Tensor, for_gpu: bool
    ) -> Results:
        """Runs both products of the experts. On a GPU, padding the count of pairs makes them take each tile in turn."""
        ops = self._ops
        num_experts = len(offsets) - 1
        num_pairs, width = out.shape
        gate_up_proj = self._weight(2 * num_experts * width, _EXPERT_DEPTH)
        down_proj = self._weight(num_experts * width, _EXPERT_DEPTH)
        gate_up_bias, down_bias = (
            self._weight(weight.shape[0]) if spec.is_interleaved else None for weight in (gate_up_proj, down_proj)
        )
        x = self._buffer(_EXPERT_DEPTH, num_pairs)
        for load in _EXPERT_LOADS if for_gpu else (0,):
            padded_pairs = RowCount(ops.device, max(num_pairs, load * num_experts))
            ops.grouped_gate_up(padded_pairs, x, source_rows, gate_up_proj, offsets, out, spec, gate_up_bias)
            yield "grouped_gate_up", out
            ops.grouped_linear(padded_pairs, x, down_proj, offsets, out, bias=down_bias)
            yield "grouped_linear", out

    def _delta_net_results(self, spec: DeltaNetSpec, for_gpu: bool) -> Results:
        """Backends order a state's values as they like, so a state is checked by the outputs that follow from it."""
        ops = self._ops
        batch = self._batch
        sizes = (spec.conv_dim * spec.conv_kernel_size, spec.num_value_heads, spec.num_value_heads, spec.value_head_dim)
        weights = DeltaNetWeights(*(Weight(self._random(size), (size,)) for size in sizes))
        weights.dt_bias.data.sub_(3)  # or a state would be forgotten within a few tokens
        shapes = (spec.conv_state_shape, spec.recurrent_state_shape)
        conv_states, recurrent_states = (torch.full((4, *shape), math.nan, device=ops.device) for shape in shapes)
        workspace = self._buffer(spec.workspace_width, _CONTEXT)
        out = self._buffer(spec.value_dim, _CONTEXT)
        for runs in _STATE_STEPS + _CHUNKED_STATE_STEPS if for_gpu else _STATE_STEPS:
            host = host_batch_of_runs(runs)
            batch.load(host)
            ops.plan(batch, [], host)
            projected = self._buffer(spec.projected_width, len(host.slots))
            ops.gated_delta_net(batch, spec, projected, weights, 1e-6, conv_states, recurrent_states, workspace, out)
            yield "gated_delta_net", out[: len(host.slots)]

    def _attention_results(
        self, spec: AttentionSpec, qk_norms: tuple[Weight, Weight | None], rotary_dim: int, for_gpu: bool
    ) -> Results:
        ops = self._ops
        batch = self._batch
        page_table = np.zeros(batch.page_table.shape, np.int32)
        page_table[:, : _CONTEXT // PAGE_TOKENS] = _PAGE_TABLE
        num_pages = int(page_table.max()) + 1
        kv_cache = torch.zeros(num_pages, ops.page_values(spec), dtype=ops.compute_dtype, device=ops.device)
        batch.page_table.copy_(torch.from_numpy(page_table))
        qkv = self._buffer(spec.qkv_width, _CONTEXT)
        out = self._buffer(spec.output_width, _CONTEXT)
        cos_sin = self._random(_CONTEXT, rotary_dim)
        sinks = self._weight(spec.num_heads) if spec.has_sinks else None

        def attention() -> None:
            if spec.is_mla:
                heads = qkv.unflatten(1, (-1, spec.head_dim))
                ops.rotate(batch, heads, cos_sin, True, heads)
                ops.store_kv(batch, spec, qkv, kv_cache)
            else:
                ops.rotate_and_store(batch, spec, qkv, qk_norms, 1e-6, cos_sin, kv_cache)
            ops.attend(batch, spec, qkv, kv_cache, out, sinks)
            if spec.has_output_gate:
                ops.gated_activation(batch.rows, SIGMOID, spec.output_gates(qkv), out, out)

        # A window hides whole parts of a long context, so that is also run without one.
        specs = [replace(spec, sliding_window=window) for window in sorted({0, spec.sliding_window})]

        def load(positions: list[int], slots: list[int]) -> None:
            host = HostBatch(np.array(positions, np.int32), np.array(slots, np.int32), page_table)
            batch.load(host)
            ops.plan(batch, specs, host)
            qkv[: len(slots)] = self._random(len(slots), spec.qkv_width)

        recorded = ops.record(attention, batch, [spec])
        for positions, slots in _STEPS:
            load(positions, slots)
            recorded()
            yield "rotate_and_store", qkv[: len(slots), : spec.q_width]
            yield "attend", out[: len(slots)]
        if not for_gpu or spec.is_kv_shared:  # the layer whose KV it reads has the same attention
            return

        # Each page has keys and values of another size, so that the parts have other peaks and weights.
        kv_cache.copy_(self._random(*kv_cache.shape) * torch.arange(2, 2 + num_pages, device=ops.device)[:, None])
        page_table[:] = _LONG_PAGES
        batch.page_table.copy_(torch.from_numpy(page_table))
        for positions, slots in _LONG_STEPS:
            load(positions, slots)
            for each in specs:
                ops.attend(batch, each, qkv, kv_cache, out, sinks)
                yield "attend", out[: len(slots)]

    def _sampling_results(self, vocab_size: int) -> Results:
        device = self._ops.device
        settings = {Draw.TEMPERATURE: 0.5, Draw.TOP_K: 30, Draw.TOP_P: 0.9, Draw.PENALTY: 1, Draw.FORCED: -1}
        draws = torch.tensor([[settings.get(column, 0) for column in Draw]] * _NUM_DRAWS, dtype=torch.float64)
        draws[:, Draw.NOISE_KEY] = 2**52 + torch.arange(_NUM_DRAWS)
        draws[1, [Draw.PRESENCE_PENALTY, Draw.FREQUENCY_PENALTY, Draw.NUM_BIASES, Draw.ALLOWED]] = 1
        tables = SamplerTables.zeros(1, vocab_size, device)
        tables.seen[:, ::3] = 2
        tables.biases.fill_(2)
        tables.allowed.fill_(0b1001011)
        tokens = self._batch.tokens[:_NUM_DRAWS]
        results = torch.zeros(2, _NUM_DRAWS, device=device)  # logprobs and entropies
        logits = self._buffer(vocab_size, _NUM_DRAWS, torch.float32)
        self._ops.sample(RowCount(device, _NUM_DRAWS), logits, draws.to(device), tables, tokens, *results)
        yield "sample", tokens
        yield "sample", results
        logits.copy_(torch.where(self._random(_NUM_DRAWS, vocab_size) > 0.5, 0.0, -math.inf))
        packed = torch.zeros(2, packed_words(vocab_size), dtype=torch.int32, device=device)
        self._ops.pack_masks(logits, torch.tensor([2, 0], device=device), packed)
        yield "pack_masks", packed.view(torch.uint8)


def _for_random_inputs(spec: AttentionSpec) -> AttentionSpec:
    """Keeps the scores small, or rounding alone would fail Gemma 4's scale of 1, and makes any cap matter to them."""
    scale = spec.softmax_scale and min(spec.softmax_scale, spec.head_dim**-0.5)
    return replace(spec, softmax_scale=scale, softcap=min(spec.softcap, 0.5))


def first_wrong_kernel(
    ops: Ops,
    specs: Sequence[AttentionSpec],
    hidden_size: int,
    vocab_size: int,
    routing: RouterSpec | None = None,
    experts: ExpertSpec = PLAIN_EXPERTS,
    delta_nets: Sequence[DeltaNetSpec] = (),
    decoder: DecoderOptions = _PLAIN_DECODER,
) -> str | None:
    """Returns the name of the first kernel that disagrees with its reference at a model's sizes, if any does.

    `ops` must be an instance of its own, since a backend ties itself to the first batch that it sees.
    """
    reference = ReferenceOps(torch.device("cpu"), ops.weight_dtype, torch.float32)
    model = (specs, hidden_size, vocab_size, routing, ops.is_cuda, experts, delta_nets, decoder)
    actual_results = _Trial(ops).results(*model)
    expected_results = _Trial(reference).results(*model)
    for (name, actual), (_, expected) in zip(actual_results, expected_results, strict=True):
        tolerance = _TOLERANCE[ops.compute_dtype] if expected.is_floating_point() else 0
        error = (actual.cpu().float() - expected).abs().max()
        if not error <= tolerance * expected.abs().max():  # so that NaN fails
            return name
    return None
