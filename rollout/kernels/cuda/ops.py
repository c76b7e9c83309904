"""The op interface on Triton kernels and cuBLAS, with a CUDA graph for each of a few batch sizes."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch, RowCount, common_stride
from rollout.kernels.checked_copy import PlannedCopy
from rollout.kernels.cuda import copying, lora, matmul, moe, rowwise, sampling
from rollout.kernels.cuda.attention import TritonAttention
from rollout.kernels.cuda.attention_tiles import tiles_for
from rollout.kernels.cuda.cache import use_tolerant_cache
from rollout.kernels.cuda.delta_net import TritonDeltaNet
from rollout.kernels.cuda.flashinfer_attention import FlashInferAttention
from rollout.kernels.cuda.matmul_tilings import Tiling, dense_tiling, expert_tiling
from rollout.kernels.delta_net import DeltaNetSpec, DeltaNetWeights
from rollout.kernels.gumbel import NUM_BINS
from rollout.kernels.lora import LowRank
from rollout.kernels.ops import SplitProgram
from rollout.kernels.reference import PlainLayout
from rollout.kernels.specs import (
    NO_PLACEHOLDERS,
    PLAIN_EXPERTS,
    Activation,
    AttentionSpec,
    ExpertSpec,
    HeadShape,
    Norm,
    Placeholders,
    RouterSpec,
    SamplerTables,
    Weight,
)

_MAX_GRAPH_ROWS = 2048  # a larger step is long enough to hide its launches
_WIDENED_ROWS = 2048  # how many rows are cast at a time for a float32 weight
_SORT_BLOCK = 128  # pairs
_MAX_UNSPLIT_PAIRS = 256  # one program counts and sorts this many, which saves a launch
_MAX_SORT_CHUNKS = 32
_COMBINE_BLOCK = 1024
_ELEMENTWISE_BLOCK = 2048
_HEAD_VALUES_PER_WARP = 512  # with more, partial RoPE runs short of registers
_SAMPLING_BLOCK = 4096
_INTERPRETER_SMS = 4  # the multiprocessors that attention is planned for where there is no GPU
_INTERPRETER_GENERATION = 9
_INTERPRETER_SHARED_BYTES = 228 * 1024


class AttentionBackend(Protocol):
    """Runs the attention of all layers that have one `HeadShape` and one sliding window, from one plan a step."""

    def plan(self, host: HostBatch, graph_rows: int | None) -> bool:
        """Plans the next step. Returns whether it can run in the CUDA graph of `graph_rows` rows."""

    def run(self, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor, out: Tensor, sinks: Tensor | None) -> None:
        """Does what `Ops.attend` does, for the planned step."""


def _graph_sizes(max_rows: int) -> list[int]:
    """Returns the batch sizes to capture, in rising order. The gaps grow with the size, so that there are few."""
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, _MAX_GRAPH_ROWS, 128))
    return [*(size for size in sizes if size < max_rows), min(max_rows, _MAX_GRAPH_ROWS)]


@contextlib.contextmanager
def _padded(batch: Batch, num_rows: int) -> Iterator[None]:
    """Makes ops cover `num_rows` rows, whatever the batch holds."""
    batch.rows.padded = num_rows
    batch.output_rows.padded = num_rows
    batch.pairs.padded = num_rows * batch.top_k
    try:
        yield
    finally:
        for count in (batch.rows, batch.output_rows, batch.pairs):
            count.padded = None


def _with_blocks(*sizes: int) -> list[int]:
    """Follows each size by the power of two that holds it, since a Triton block must be one."""
    return [number for size in sizes for number in (size, next_power_of_2(size))]


def _data_of(weight: Weight | None) -> Tensor | None:
    return None if weight is None else weight.data


def _norm_operands(norm: Norm | None) -> tuple[Tensor | None, float, float, float]:
    return (norm.weight.data, float(norm.eps), norm.offset, float(norm.scale)) if norm else (None, 0.0, 0.0, 0.0)


class TritonOps(PlainLayout):
    """The GPU backend, which Triton's interpreter can also run on a CPU.

    It owns the attention backends, the ops' scratch buffers and the choice of graph for the planned step, and serves
    only the first batch that it is given. The model runner's thread runs the steps.
    """

    lora_splits = lora.SPLITS

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool, flashinfer: bool = False) -> None:
        super().__init__(device, dtype, dtype)
        use_tolerant_cache()
        self._deterministic = deterministic
        self._uses_flashinfer = flashinfer
        self._attention: dict[tuple[HeadShape, int], AttentionBackend] = {}  # by heads and sliding window
        self._delta_net: TritonDeltaNet | None = None
        self._graph_sizes: list[int] = []
        self._planned_graph_rows: int | None = None  # None if the planned step runs eagerly
        self._scratch: dict[tuple[int, int, torch.dtype], Tensor] = {}

    def _scratch_buffer(self, num_rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Returns a buffer for use within one op. It is made in the run that comes before a capture, and then kept."""
        key = (num_rows, width, dtype)
        if key not in self._scratch:
            self._scratch[key] = torch.empty(num_rows, width, dtype=dtype, device=self.device)
        return self._scratch[key]

    @functools.cached_property
    def _shared_bytes(self) -> int:
        if not self.is_cuda:
            return _INTERPRETER_SHARED_BYTES
        return torch.cuda.get_device_properties(self.device).shared_memory_per_multiprocessor

    @functools.cached_property
    def _num_sms(self) -> int:
        if not self.is_cuda:
            return _INTERPRETER_SMS
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    def attention_workspace_bytes(
        self, specs: Sequence[AttentionSpec], max_tokens: int, max_running: int, max_length: int
    ) -> int:
        if self._uses_flashinfer:
            max_graph_rows = _graph_sizes(max_running)[-1]
            return max(FlashInferAttention.workspace_bytes(spec, max_graph_rows, self._num_sms) for spec in specs)
        return max((TritonAttention.workspace_bytes(spec, max_tokens, max_length) for spec in specs), default=0)

    def write_rows(
        self, weight: Weight, first_row: int, values: Tensor, first_index: int, index_stride: int, copy_stats: Tensor
    ) -> None:
        copying.copy(values, weight.plain[first_row : first_row + len(values)], first_index, index_stride, copy_stats)

    def plan_write(
        self, weight: Weight, first_row: int, like: Tensor, first_index: int, index_stride: int
    ) -> PlannedCopy:
        target = weight.plain[first_row : first_row + len(like)]
        return copying.TritonCopy(like, target, first_index, index_stride, target.device)

    def plan(self, batch: Batch, specs: Sequence[AttentionSpec], host: HostBatch) -> None:
        self._plan(batch, specs, host, self._graph_rows_for(len(host.slots)))

    def _graph_rows_for(self, num_rows: int) -> int | None:
        """Returns the smallest graph size that holds `num_rows` rows, or None if there are none or too many."""
        index = bisect.bisect_left(self._graph_sizes, num_rows)
        return self._graph_sizes[index] if num_rows and index < len(self._graph_sizes) else None

    def _plan(self, batch: Batch, specs: Sequence[AttentionSpec], host: HostBatch, graph_rows: int | None) -> None:
        for spec in specs:
            if (spec.head_shape, spec.sliding_window) not in self._attention:
                self._attention[spec.head_shape, spec.sliding_window] = self._new_attention(batch, spec)
        self._planned_graph_rows = graph_rows
        for backend in self._attention.values():
            if not backend.plan(host, graph_rows):
                self._planned_graph_rows = None
        if (self._delta_net or len(host.run_table)) and not self._delta_net_for(batch).plan(host, graph_rows):
            self._planned_graph_rows = None

    def _delta_net_for(self, batch: Batch) -> TritonDeltaNet:
        if self._delta_net is None:
            self._delta_net = TritonDeltaNet(batch, self.activation_dtype, self._deterministic)
        return self._delta_net

    def _new_attention(self, batch: Batch, spec: AttentionSpec) -> AttentionBackend:
        workspace = self.attention_workspace
        if workspace is None:
            max_running, max_pages = batch.page_table.shape
            num_bytes = self.attention_workspace_bytes([spec], len(batch.tokens), max_running, max_pages * PAGE_TOKENS)
            workspace = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        if self._uses_flashinfer:
            return FlashInferAttention(batch, spec, self.weight_dtype, workspace)
        generation = torch.cuda.get_device_properties(self.device).major if self.is_cuda else _INTERPRETER_GENERATION
        tiles = tiles_for(spec, self.weight_dtype, self._deterministic, generation)
        return TritonAttention(batch, spec, tiles, self._num_sms, workspace)

    def record(self, step: Callable[[], None], batch: Batch, specs: Sequence[AttentionSpec]) -> Callable[[], None]:
        no_rows = HostBatch(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(batch.page_table.shape, np.int32))
        self._graph_sizes = _graph_sizes(len(batch.page_table))
        graphs = self._capture(step, batch, prepare=functools.partial(self._plan, batch, specs, no_rows))

        def program() -> None:
            if self._planned_graph_rows:
                graphs[self._planned_graph_rows]()
            else:
                step()

        return program

    def record_with_head(
        self, layers: Callable[[], None], head: Callable[[], None], batch: Batch, specs: Sequence[AttentionSpec]
    ) -> Callable[[], None]:
        """Gives the head graphs of its own, since a step with prefill has far fewer outputs than rows."""
        run_layers = self.record(layers, batch, specs)
        head_graphs = self._capture(head, batch)

        def run_head() -> None:
            if graph_rows := self._graph_rows_for(int(batch.output_rows)):
                head_graphs[graph_rows]()
            else:
                head()

        return SplitProgram(run_layers, run_head)

    def _capture(
        self, step: Callable[[], None], batch: Batch, prepare: Callable[[int], None] | None = None
    ) -> dict[int, Callable[[], None]]:
        """Returns what replays `step` at each graph size. `prepare` is given each size before its capture."""
        batch.rows.set(0)
        batch.output_rows.set(0)
        pool = torch.cuda.graph_pool_handle() if self.is_cuda else None

        def capture(num_rows: int) -> Callable[[], None]:
            def padded_step() -> None:
                with _padded(batch, num_rows):
                    step()

            if not self.is_cuda:
                return padded_step
            if prepare:
                prepare(num_rows)
            padded_step()  # Triton and cuBLAS set themselves up at the first call, which a capture cannot hold
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                padded_step()
            return graph.replay

        return {size: capture(size) for size in reversed(self._graph_sizes)}  # the largest sizes the shared pool

    def embed(
        self,
        batch: Batch,
        table: Weight,
        first_token: int,
        out: Tensor,
        scale: float = 1.0,
        placeholders: Placeholders = NO_PLACEHOLDERS,
    ) -> None:
        table_rows, width = table.shape
        operands = (
            batch.tokens,
            batch.drawn,
            *placeholders,
            table.data,
            first_token,
            table_rows,
            float(scale),
            out,
            out.stride(0),
        )
        rowwise.embed[(int(batch.rows), cdiv(width, _ELEMENTWISE_BLOCK))](*operands, width, _ELEMENTWISE_BLOCK)

    def linear(self, num_rows: RowCount, x: Tensor, weight: Weight, bias: Weight | None, out: Tensor) -> None:
        rows = int(num_rows)
        if not rows:
            return
        dtype = weight.data.dtype
        is_one_dtype = x.dtype == dtype == out.dtype
        if not self._deterministic and not bias and (out.dtype == dtype or self.is_cuda):  # CPU has no `out_dtype`
            self._cublas_product(x[:rows], weight.plain.T, out[:rows])
        elif not self._deterministic and bias and is_one_dtype:
            torch.addmm(bias.data, x[:rows], weight.plain.T, out=out[:rows])
        else:
            tiling = dense_tiling(out.shape[1], dtype)
            matmul.multiply(tiling, rows, x, weight, out, bias=bias)

    def add_lora(self, num_rows: RowCount, x: Tensor, update: LowRank, out: Tensor) -> None:
        lora.launch_shrink(num_rows, x, update)
        lora.launch_expand(num_rows, x, update, out)

    def grouped_lora_down(
        self, num_pairs: RowCount, x: Tensor, offsets: Tensor, source_rows: Tensor | None, update: LowRank
    ) -> None:
        lora.launch_shrink(num_pairs, x, update, offsets, source_rows)

    def _cublas_product(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        """Writes x @ matrix to `out`. Of the three, either `out` or both it and `matrix` may be wider than `x`."""
        if x.dtype == out.dtype:
            torch.mm(x, matrix, out=out)
        elif x.dtype == matrix.dtype:
            torch.mm(x, matrix, out_dtype=out.dtype, out=out)
        else:  # DeepSeek's router, whose float32 weights must not be rounded
            widened = self._scratch_buffer(_WIDENED_ROWS, x.shape[1], matrix.dtype)
            for source, target in zip(x.split(_WIDENED_ROWS), out.split(_WIDENED_ROWS), strict=True):
                torch.mm(widened[: len(source)].copy_(source), matrix, out=target)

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
        if offsets is None:
            tiling = dense_tiling(out.shape[-1], weight.data.dtype)
        else:
            tiling = self._expert_tiling(num_rows, offsets)
        matmul.multiply(
            tiling, int(num_rows), x, weight, out, bias=bias, offsets=offsets, source_rows=source_rows, update=update
        )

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
        matmul.multiply(
            self._expert_tiling(num_pairs, offsets),
            int(num_pairs),
            x,
            weight,
            out,
            bias=bias,
            offsets=offsets,
            source_rows=source_rows,
            gated=True,
            spec=spec,
            update=update,
        )

    def _expert_tiling(self, num_pairs: RowCount, offsets: Tensor) -> Tiling:
        load = int(num_pairs) / (len(offsets) - 1)
        return expert_tiling(load, self.weight_dtype, self._deterministic, self._shared_bytes)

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
        vectors = map(_data_of, (logit_bias, score_bias, expert_scales))
        inputs = (router_logits, router_logits.stride(0), *vectors, spec.routed_scaling_factor)
        outputs = (topk_ids, topk_ids.stride(0), topk_weights)
        sizes = _with_blocks(spec.num_experts, spec.top_k, spec.num_groups)
        settings = (spec.topk_groups, spec.group_score_experts, spec.renormalize)
        moe.select_experts[(int(num_tokens),)](*inputs, *outputs, *sizes, *settings)

    def sort_by_expert(
        self,
        num_tokens: RowCount,
        topk_ids: Tensor,
        expert_offsets: Tensor,
        source_rows: Tensor,
        sorted_rows: Tensor,
    ) -> None:
        top_k = topk_ids.shape[1]
        num_experts = len(expert_offsets) - 1
        inputs = (num_tokens.on_device, topk_ids, topk_ids.stride(0))
        experts_block = next_power_of_2(num_experts)
        num_pairs = int(num_tokens) * top_k
        num_chunks = 1
        counts = None
        if num_pairs > _MAX_UNSPLIT_PAIRS:
            num_chunks = min(cdiv(num_pairs, _SORT_BLOCK), _MAX_SORT_CHUNKS)
            counts = self._scratch_buffer(_MAX_SORT_CHUNKS, experts_block, torch.int32)
            moe.count_by_expert[(num_chunks,)](*inputs, counts, experts_block, top_k, _SORT_BLOCK)
        outputs = (expert_offsets, source_rows, sorted_rows)
        sizes = (num_experts, experts_block, top_k, _MAX_SORT_CHUNKS, _SORT_BLOCK)
        moe.sort_by_expert[(num_chunks,)](*inputs, counts, *outputs, *sizes, num_warps=8)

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
        hidden_size = out.shape[1]
        gate_stride = 0 if shared_gate is None else shared_gate.stride(0)
        inputs = (expert_outputs, sorted_rows, topk_weights, shared_gate, gate_stride)
        grid = (int(num_tokens), cdiv(hidden_size, _COMBINE_BLOCK))
        moe.combine[grid](*inputs, out, common_stride(expert_outputs, out), add, top_k, hidden_size, _COMBINE_BLOCK)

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
        rows = (x, update, out, common_stride(x, update, out))
        weights = (*_norm_operands(norm), *_norm_operands(update_norm), _data_of(layer_scalar))
        rowwise.rms_norm[(int(num_rows), x.shape[1] // width)](*rows, *weights, *_with_blocks(width), num_warps=8)

    def gated_activation(
        self, num_rows: RowCount, activation: Activation, gate: Tensor, up: Tensor, out: Tensor
    ) -> None:
        width = out.shape[1]
        heads = (gate.shape[2], gate.stride(1)) if gate.dim() == 3 else (0, 0)
        operands = (gate, gate.stride(0), up, up.stride(0), out, out.stride(0), activation.alpha, activation.limit)
        grid = (int(num_rows), cdiv(width, _ELEMENTWISE_BLOCK))
        rowwise.gated_activation[grid](*operands, activation.kind.value, *heads, width, _ELEMENTWISE_BLOCK)

    def soft_cap(self, num_rows: RowCount, x: Tensor, cap: float) -> None:
        width = x.shape[1]
        grid = (int(num_rows), cdiv(width, _ELEMENTWISE_BLOCK))
        rowwise.soft_cap[grid](x, x.stride(0), float(cap), width, _ELEMENTWISE_BLOCK)

    def take_rows(self, num_rows: RowCount, x: Tensor, sources: Tensor, out: Tensor) -> None:
        width = out.shape[1]
        rowwise.take_rows[(int(num_rows),)](x, sources, out, common_stride(x, out), width, next_power_of_2(width))

    def rotate(self, batch: Batch, x: Tensor, cos_sin: Tensor, interleaved: bool, out: Tensor) -> None:
        _, num_heads, rotary_dim = x.shape
        angles = (batch.rows.on_device, batch.positions, batch.slots, batch.angle_offsets, cos_sin)
        operands = (x, *x.stride()[:2], out, *out.stride()[:2])
        rowwise.rotate[(int(batch.rows),)](*angles, *operands, interleaved, num_heads, rotary_dim // 2)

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
        q_norm, k_norm = qk_norms or (None, None)
        page_table = batch.page_table_of(spec)
        paging = (batch.rows.on_device, batch.positions, batch.slots, page_table, page_table.stride(0))
        norms = (_data_of(q_norm), _data_of(k_norm), float(eps), float(zero_centered))
        widest = next_power_of_2(spec.num_heads) * next_power_of_2(spec.head_dim)
        rowwise.rotate_and_store[(int(batch.rows),)](
            *paging,
            qkv,
            qkv.stride(0),
            *norms,
            cos_sin,
            batch.angle_offsets,
            kv_cache,
            NUM_HEADS=spec.num_heads,
            NUM_KV_HEADS=0 if spec.is_kv_shared else spec.num_kv_heads,
            HEAD_DIM=spec.head_dim,
            HALF=(spec.head_dim if cos_sin is None else cos_sin.shape[1]) // 2,
            QUERY_COLUMN=spec.query_column,
            QUERY_STRIDE=spec.query_stride,
            KEY_COLUMN=spec.key_column,
            VALUE_COLUMN=spec.value_column,
            HAS_VALUE_NORM=spec.has_value_norm,
            KV_LORA_RANK=spec.kv_lora_rank,
            PAGE_TOKENS=PAGE_TOKENS,
            num_warps=4 if spec.is_mla else min(max(4, widest // _HEAD_VALUES_PER_WARP), 16),
        )

    def attend(
        self, batch: Batch, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor, out: Tensor, sinks: Weight | None = None
    ) -> None:
        self._attention[spec.head_shape, spec.sliding_window].run(spec, qkv, kv_cache, out, _data_of(sinks))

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
        self._delta_net_for(batch).run(spec, projected, weights, eps, conv_states, recurrent_states, workspace, out)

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
        bin_size = next_power_of_2(cdiv(vocab_size, NUM_BINS))
        block = min(_SAMPLING_BLOCK, NUM_BINS * bin_size)
        operands = (num_rows.on_device, logits, logits.stride(0), draws, *tables, tokens, logprobs, entropies)
        sampling.sample[(int(num_rows),)](*operands, vocab_size, block, bin_size, num_warps=16)

    def pack_masks(self, logprobs: Tensor, rows: Tensor, out: Tensor) -> None:
        vocab_size = logprobs.shape[1]
        block = min(_SAMPLING_BLOCK, max(32, next_power_of_2(vocab_size)))
        operands = (logprobs, logprobs.stride(0), rows, out, out.stride(0))
        sampling.pack_masks[(len(rows),)](*operands, vocab_size, block, num_warps=8)
