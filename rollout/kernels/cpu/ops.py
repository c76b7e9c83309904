"""The op interface on the Numba kernels."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.batch import PAGE_TOKENS, Batch, RowCount, common_stride
from rollout.kernels.checked_copy import PlannedCopy
from rollout.kernels.cpu import attention, delta_net, experts, linear, lora, masks, moe, packing, rowwise, sampling
from rollout.kernels.cpu.compiler import compiled
from rollout.kernels.cpu.graph import Argument, CpuGraph, Threads
from rollout.kernels.cpu.target import PANEL, TILE_ROWS
from rollout.kernels.delta_net import DeltaNetSpec, DeltaNetWeights
from rollout.kernels.lora import LowRank
from rollout.kernels.ops import Ops
from rollout.kernels.specs import (
    NO_PLACEHOLDERS,
    PLAIN_EXPERTS,
    Activation,
    AttentionSpec,
    ExpertSpec,
    Norm,
    Placeholders,
    RouterSpec,
    SamplerTables,
    Weight,
)

_LINEAR_CHUNKS_PER_THREAD = 16


def _attention_operands(batch: Batch, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor) -> tuple[Argument, ...]:
    """Returns the arguments that both attention kernels start with."""
    page_table = batch.page_table_of(spec)
    paging = (batch.rows, batch.positions, batch.slots, page_table, page_table.stride(0))
    return (*paging, *spec.head_shape, kv_cache, qkv, qkv.stride(0))


def _norm_operands(norm: Norm | None) -> tuple[Argument, ...]:
    return (norm.weight, float(norm.eps), norm.offset, float(norm.scale)) if norm else (None, 0, 0, 0)


def _lora_operands(update: LowRank) -> tuple[Argument, ...]:
    """Returns the arguments that both LoRA kernels start with."""
    table = update.lora.table
    return (table, *table.shape[:2], update.policies, update.token_rows, update.values, update.values.stride(0))


class _Launch(NamedTuple):
    before: Callable[[], None]
    program: Callable[[], None]

    def start(self) -> None:
        self.before()
        if isinstance(self.program, CpuGraph):
            self.program.start()


class CpuOps(Ops):
    """The CPU backend, with packed weights and float32 activations.

    With `compute_dtype` bfloat16, the inputs of products are rounded to it first, and KV is kept in it.

    It owns the kernels' helper threads, the graph that is being recorded and the queue of launched steps. The model
    runner's thread runs the steps, and works beside the helpers while it waits for one.
    """

    def __init__(self, weight_dtype: torch.dtype, threads: int, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(torch.device("cpu"), weight_dtype, torch.float32)
        self.compute_dtype = compute_dtype
        self._rounded = torch.empty(0, dtype=compute_dtype)  # the inputs of the product at hand
        self._threads = Threads(threads)
        self._threads.reserve_scratch(TILE_ROWS * PANEL)
        self._recording: CpuGraph | None = None
        self._launches: deque[_Launch] = deque()  # only the first has started

    def row_stride(self, columns: int) -> int:
        stride = -(-columns // PANEL) * PANEL
        return stride + 16 if stride % 128 == 0 else stride  # or a tile's rows would fight for the same cache sets

    def weight_values(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        return shape[0] if len(shape) == 1 else packing.packed_values(shape[0], shape[1], dtype)

    def page_values(self, spec: AttentionSpec) -> int:
        return spec.num_kv_heads * attention.head_values(spec.head_dim, spec.kv_lora_rank)

    def write_rows(
        self, weight: Weight, first_row: int, values: Tensor, first_index: int, index_stride: int, copy_stats: Tensor
    ) -> None:
        self.plan_write(weight, first_row, values, first_index, index_stride)(values, copy_stats)

    def plan_write(
        self, weight: Weight, first_row: int, like: Tensor, first_index: int, index_stride: int
    ) -> PlannedCopy:
        if len(weight.shape) == 1:
            return packing.plan_copy(like, weight.data[first_row:][: len(like)], first_index, index_stride)
        return packing.plan_pack(like, weight, first_row, first_index, index_stride)

    def write_columns(self, weight: Weight, first_row: int, first_column: int, values: Tensor) -> None:
        packing.pack_columns(weight, first_row, first_column, values)

    def copy_rows(self, source: Weight, target: Weight, first_row: int, num_rows: int) -> None:
        if len(source.shape) == 1:
            target.data[first_row : first_row + num_rows] = source.data[first_row : first_row + num_rows]
        else:
            packing.copy_packed_rows(source, target, first_row, num_rows)

    def record(self, step: Callable[[], None], batch: Batch, specs: Sequence[AttentionSpec]) -> Callable[[], None]:
        graph = CpuGraph(self._threads)
        self._recording = graph
        try:
            step()
        finally:
            self._recording = None
        return graph

    def launch(
        self, before: Callable[[], None], program: Callable[[], None], after: Callable[[], None]
    ) -> Callable[[], None]:
        """Starts the helper threads on a step as soon as it is the oldest. The caller joins them when it waits."""
        launch = _Launch(before, program)

        def wait() -> None:
            assert self._launches[0] is launch, "steps are waited for in order"
            program()
            after()
            self._launches.popleft()
            if self._launches:
                self._launches[0].start()

        self._launches.append(launch)
        if len(self._launches) == 1:
            launch.start()
        return wait

    def call(self, function: Callable[[], None]) -> None:
        if self._recording:
            self._recording.add_function(function)
        else:
            function()

    def progress(self) -> int:
        return int(self._threads.progress)

    def _run(self, kernel: Callable[..., None], *arguments: Argument, chunks_per_thread: int = 1) -> None:
        """Adds a kernel to the graph that is being recorded, or runs it now if there is none."""
        stored_dtype = None  # a kernel that reads weights is compiled for each of their dtypes
        if "Stored" in kernel.__annotations__.values():
            stored_dtype = next((each.data.dtype for each in arguments if isinstance(each, Weight)), self.weight_dtype)
        computed_dtype = None
        if "Computed" in kernel.__annotations__.values():
            is_rounded = any(isinstance(each, Tensor) and each.dtype == torch.bfloat16 for each in arguments)
            computed_dtype = torch.bfloat16 if is_rounded else torch.float32
        graph = self._recording or CpuGraph(self._threads)
        function = compiled(kernel, stored_dtype, computed_dtype)
        graph.add_kernel(function, chunks_per_thread * self._threads.count, arguments)
        if not self._recording:
            graph()

    def _rounds_inputs(self, weight: Weight) -> bool:
        """Whether a product with `weight` is in bfloat16. A model may keep some weights, such as a router's, wider."""
        return self.compute_dtype == weight.data.dtype == torch.bfloat16

    def _round(self, num_rows: RowCount, x: Tensor, source_rows: Tensor | None = None) -> Tensor:
        """Returns `x`, or those of its rows, in bfloat16. The result is valid until the next call."""
        groups = x if x.dim() == 3 else x[:, None]
        height = len(x if source_rows is None else source_rows)
        width = groups.shape[1] * groups.shape[2]
        stride = 2 * self.row_stride(-(-width // 2))
        if height * stride > len(self._rounded):  # a graph keeps the memory that it was recorded with
            self._rounded = self._rounded.new_empty(height * stride)
        rounded = self._rounded[: height * stride].view(height, stride)[:, :width]
        source = (x, *groups.stride()[:2], source_rows, *groups.shape[1:])
        self._run(linear.round_inputs, num_rows, *source, rounded, stride)
        return rounded.unflatten(1, x.shape[1:])

    def embed(
        self,
        batch: Batch,
        table: Weight,
        first_token: int,
        out: Tensor,
        scale: float = 1.0,
        placeholders: Placeholders = NO_PLACEHOLDERS,
    ) -> None:
        self._threads.reserve_scratch(table.shape[1])
        tokens = (batch.rows, batch.tokens, batch.drawn, *placeholders)
        self._run(linear.embed, *tokens, table, first_token, *table.shape, out, out.stride(0), float(scale))

    def linear(self, num_rows: RowCount, x: Tensor, weight: Weight, bias: Weight | None, out: Tensor) -> None:
        out_features, in_features = weight.shape
        if self._rounds_inputs(weight):
            x = self._round(num_rows, x[:, :in_features])
        operands = (num_rows, x, x.stride(0), weight, bias, in_features, out_features, out, out.stride(0))
        no_groups = (0, 0, 0, 0)
        self._run(linear.linear, *operands, *no_groups, chunks_per_thread=_LINEAR_CHUNKS_PER_THREAD)

    def add_lora(self, num_rows: RowCount, x: Tensor, update: LowRank, out: Tensor) -> None:
        self._shrink(num_rows, x, None, None, update)
        operands = (*_lora_operands(update), update.lora.bounds.num_outputs, num_rows, out, out.stride(0))
        self._run(lora.expand, *operands, chunks_per_thread=_LINEAR_CHUNKS_PER_THREAD)

    def grouped_lora_down(
        self, num_pairs: RowCount, x: Tensor, offsets: Tensor, source_rows: Tensor | None, update: LowRank
    ) -> None:
        self._shrink(num_pairs, x, offsets, source_rows, update)

    def _shrink(
        self, num_rows: RowCount, x: Tensor, offsets: Tensor | None, source_rows: Tensor | None, update: LowRank
    ) -> None:
        self._threads.reserve_scratch(lora.SCRATCH_VALUES)
        inputs = (
            num_rows,
            x,
            x.stride(0),
            source_rows,
            x.shape[1],
            offsets,
            0 if offsets is None else len(offsets) - 1,
        )
        operands = (*_lora_operands(update), update.lora.bounds.total_rank, *inputs)
        self._run(lora.shrink, *operands, chunks_per_thread=_LINEAR_CHUNKS_PER_THREAD)

    def grouped_linear(
        self,
        num_rows: RowCount,
        x: Tensor,
        weight: Weight,
        offsets: Tensor | None,
        out: Tensor,
        source_rows: Tensor | None = None,
        bias: Weight | None = None,
        update: LowRank | None = None,
    ) -> None:
        if offsets is not None:
            self._multiply_experts(num_rows, x, source_rows, weight, bias, offsets, update, out, gating=None)
            return
        if self._rounds_inputs(weight):
            x = self._round(num_rows, x)
        num_groups = x.shape[1]
        operands = (num_rows, x, x.stride(0), weight, None, weight.shape[1], out.shape[-1], out, out.stride(0))
        groups = (num_groups, weight.shape[0] // num_groups, x.stride(1), out.stride(1))
        self._run(linear.linear, *operands, *groups, chunks_per_thread=4 * _LINEAR_CHUNKS_PER_THREAD)

    def grouped_gate_up(
        self,
        num_pairs: RowCount,
        x: Tensor,
        source_rows: Tensor,
        weight: Weight,
        offsets: Tensor,
        out: Tensor,
        spec: ExpertSpec = PLAIN_EXPERTS,
        bias: Weight | None = None,
        update: LowRank | None = None,
    ) -> None:
        self._multiply_experts(num_pairs, x, source_rows, weight, bias, offsets, update, out, gating=spec)

    def _multiply_experts(
        self,
        num_pairs: RowCount,
        x: Tensor,
        source_rows: Tensor | None,
        weight: Weight,
        bias: Weight | None,
        offsets: Tensor,
        update: LowRank | None,
        out: Tensor,
        gating: ExpertSpec | None,
    ) -> None:
        if self._rounds_inputs(weight):
            x = self._round(num_pairs, x, source_rows)
            source_rows = None
        self._threads.reserve_scratch(experts.SCRATCH_VALUES)
        num_experts = len(offsets) - 1
        operands = (x, x.stride(0), source_rows, weight, bias, weight.shape[1], out.shape[1], out, out.stride(0))
        groups = (num_experts, weight.shape[0] // num_experts, offsets)
        updates: tuple[Argument, ...] = (None,) * 5
        if update:
            updates = (update.lora.table, update.policies, update.token_rows, update.values, update.values.stride(0))
        form = (2, gating.is_interleaved, *gating.activation) if gating else (1, False, 0, 0.0, 0.0)
        arguments = (*operands, *groups, *updates, *form)
        self._run(experts.multiply, *arguments, chunks_per_thread=4 * _LINEAR_CHUNKS_PER_THREAD)

    def select_experts(
        self,
        num_tokens: RowCount,
        spec: RouterSpec,
        router_logits: Tensor,
        score_bias: Weight | None,
        topk_ids: Tensor,
        topk_weights: Tensor,
        logit_bias: Weight | None = None,
        expert_scales: Weight | None = None,
    ) -> None:
        self._threads.reserve_scratch(3 * spec.num_experts)
        inputs = (num_tokens, router_logits, router_logits.stride(0), logit_bias, score_bias, expert_scales)
        settings = (spec.num_experts, spec.top_k, spec.renormalize, float(spec.routed_scaling_factor))
        groups = (spec.num_groups, spec.topk_groups, spec.group_score_experts)
        self._run(moe.select_experts, *inputs, *settings, *groups, topk_ids, topk_ids.stride(0), topk_weights)

    def sort_by_expert(
        self,
        num_tokens: RowCount,
        topk_ids: Tensor,
        expert_offsets: Tensor,
        source_rows: Tensor,
        sorted_rows: Tensor,
    ) -> None:
        self._threads.reserve_scratch(len(expert_offsets))
        top_k = topk_ids.shape[1]
        num_experts = len(expert_offsets) - 1
        outputs = (expert_offsets, source_rows, sorted_rows)
        self._run(moe.sort_by_expert, num_tokens, topk_ids, topk_ids.stride(0), top_k, num_experts, *outputs)

    def combine(
        self,
        num_tokens: RowCount,
        expert_outputs: Tensor,
        sorted_rows: Tensor,
        topk_weights: Tensor,
        shared_gate: Tensor | None,
        out: Tensor,
        add: bool,
    ) -> None:
        top_k = topk_weights.shape[1]
        gate_stride = 0 if shared_gate is None else shared_gate.stride(0)
        inputs = (num_tokens, expert_outputs, sorted_rows, topk_weights, top_k, shared_gate, gate_stride)
        self._run(moe.combine, *inputs, out, out.shape[1], common_stride(expert_outputs, out), add)

    def rms_norm(
        self,
        num_rows: RowCount,
        x: Tensor,
        norm: Norm | None,
        out: Tensor | None,
        update: Tensor | None = None,
        update_norm: Norm | None = None,
        layer_scalar: Weight | None = None,
    ) -> None:
        either_norm = norm or update_norm
        width = either_norm.weight.shape[0] if either_norm else x.shape[1]
        rows = (num_rows, x, update, out, common_stride(x, update, out), x.shape[1] // width, width)
        norms = (*_norm_operands(norm), *_norm_operands(update_norm))
        self._run(rowwise.rms_norm, *rows, *norms, layer_scalar)

    def gated_activation(
        self, num_rows: RowCount, activation: Activation, gate: Tensor, up: Tensor, out: Tensor
    ) -> None:
        heads = gate if gate.dim() == 3 else gate[:, None]
        operands = (heads, heads.stride(0), heads.stride(1), up, up.stride(0), out, out.stride(0))
        self._run(rowwise.gated_activation, num_rows, *activation, *heads.shape[1:], *operands)

    def soft_cap(self, num_rows: RowCount, x: Tensor, cap: float) -> None:
        self._run(rowwise.soft_cap, num_rows, x, x.stride(0), x.shape[1], float(cap))

    def take_rows(self, num_rows: RowCount, x: Tensor, sources: Tensor, out: Tensor) -> None:
        self._run(rowwise.take_rows, num_rows, x, sources, out, out.shape[1], common_stride(x, out))

    def rotate(self, batch: Batch, x: Tensor, cos_sin: Tensor, interleaved: bool, out: Tensor) -> None:
        angles = (batch.rows, batch.positions, batch.slots, batch.angle_offsets, cos_sin)
        self._run(rowwise.rotate, *angles, *x.shape[1:], interleaved, x, *x.stride()[:2], out, *out.stride()[:2])

    def rotate_and_store(
        self,
        batch: Batch,
        spec: AttentionSpec,
        qkv: Tensor,
        qk_norms: tuple[Weight, Weight | None] | None,
        eps: float,
        cos_sin: Tensor | None,
        kv_cache: Tensor,
        zero_centered: bool = False,
    ) -> None:
        self._threads.reserve_scratch(spec.head_dim + PANEL)
        q_norm, k_norm = qk_norms or (None, None)
        operands = _attention_operands(batch, spec, qkv, kv_cache)
        key_column = 0 if spec.is_kv_shared else spec.key_column
        columns = (spec.query_column, spec.query_stride, key_column, spec.value_column)
        norms = (q_norm, k_norm, spec.has_value_norm, float(eps), float(zero_centered))
        rope = (cos_sin, 0 if cos_sin is None else cos_sin.shape[1], batch.angle_offsets)
        self._run(attention.rotate_and_store, *operands, *columns, *norms, *rope)

    def attend(
        self, batch: Batch, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor, out: Tensor, sinks: Weight | None = None
    ) -> None:
        max_context = batch.page_table.shape[1] * PAGE_TOKENS
        queries_per_kv = spec.num_heads // spec.num_kv_heads
        self._threads.reserve_scratch(attention.scratch_values(queries_per_kv, spec.head_dim, max_context))
        operands = _attention_operands(batch, spec, qkv, kv_cache)
        options = (spec.sliding_window, float(spec.scale), float(spec.softcap), sinks)
        self._run(
            attention.attend, *operands, *options, out, out.stride(0), chunks_per_thread=attention.CHUNKS_PER_THREAD
        )

    def gated_delta_net(
        self,
        batch: Batch,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaNetWeights,
        eps: float,
        conv_states: Tensor,
        recurrent_states: Tensor,
        workspace: Tensor,
        out: Tensor,
    ) -> None:
        self._threads.reserve_scratch(delta_net.scratch_values(spec))
        runs = (batch.runs, batch.run_table, batch.state_targets)
        sizes = (spec.num_key_heads, spec.conv_kernel_size, torch.tensor(spec.sections))
        operands = (projected, projected.stride(0), *weights, float(eps), conv_states, recurrent_states)
        arguments = (*runs, *sizes, *operands, out, out.stride(0))
        self._run(delta_net.gated_delta_net, *arguments, chunks_per_thread=delta_net.CHUNKS_PER_THREAD)

    def sample(
        self,
        num_rows: RowCount,
        logits: Tensor,
        draws: Tensor,
        tables: SamplerTables,
        tokens: Tensor,
        logprobs: Tensor,
        entropies: Tensor,
    ) -> None:
        vocab_size = logits.shape[1]
        self._threads.reserve_scratch(sampling.scratch_values(vocab_size))
        operands = (num_rows, logits, logits.stride(0), vocab_size, draws, *tables, tokens, logprobs, entropies)
        self._run(sampling.sample, *operands, chunks_per_thread=4)

    def pack_masks(self, logprobs: Tensor, rows: Tensor, out: Tensor) -> None:
        masks.pack_masks(logprobs.numpy(), rows.numpy(), out.numpy())
