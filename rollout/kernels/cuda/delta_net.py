"""Plans a step's Gated DeltaNet, and launches the Triton kernels for each layer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from rollout.kernels.batch import Batch, HostBatch, Run, upload
from rollout.kernels.cuda import delta_net_kernels as kernels
from rollout.kernels.delta_net import CHUNK_ROWS, DeltaNetSpec, DeltaNetWeights

_MIN_DOT_SIZE = 16
_NO_LONG_RUNS = 2**30


class Tiles(NamedTuple):
    """The sizes of the kernels' programs."""

    conv_rows: int = 4
    conv_warps: int = 2
    recurrent_values: int = 32
    recurrent_warps: int = 4
    prepare_warps: int = 2
    chunked_values: int = 64
    chunked_warps: int = 4
    chunked_stages: int = 3
    norm_heads: int = 16


def _chunk_table(host: HostBatch, is_long: np.ndarray) -> np.ndarray:
    """Returns the table that the kernels read. `is_long` says which runs are cut into chunks."""
    segment_stops = np.flatnonzero(host.state_targets >= 0) + 1
    segment_starts = np.concatenate([[0], segment_stops[:-1]])
    runs = np.searchsorted(host.run_table[:, Run.FIRST_ROW], segment_stops) - 1
    counts = -((segment_starts - segment_stops) // CHUNK_ROWS) * is_long[runs]
    segments = np.repeat(np.arange(len(counts)), counts)
    chunks_before = (counts.cumsum() - counts)[segments]
    starts = segment_starts[segments] + (np.arange(len(segments)) - chunks_before) * CHUNK_ROWS
    stops = np.minimum(starts + CHUNK_ROWS, segment_stops[segments])
    long_runs = np.flatnonzero(is_long)
    sections = ([len(starts), len(long_runs)], np.column_stack([starts, stops]).ravel(), long_runs)
    return np.concatenate(sections, dtype=np.int32)


def _graph_chunks(graph_rows: int) -> int:
    """Returns how many chunks a graph covers, which leaves room for the short ones that stored states cause."""
    return graph_rows // 4 if graph_rows >= CHUNK_ROWS else 0


class TritonDeltaNet:
    """Gives runs of CHUNK_ROWS rows or more the chunked form, on tensor cores, and the others the recurrent form.

    With `deterministic`, all take the recurrent form, whose bits do not depend on where a sequence is cut into runs. So
    they do in float32, which has no tensor cores. It owns the next step's plan. The model runner's thread runs it.
    """

    def __init__(self, batch: Batch, dtype: torch.dtype, deterministic: bool) -> None:
        self.tiles = Tiles()
        self._batch = batch
        self._deterministic = deterministic
        self._has_chunked_form = not deterministic and dtype != torch.float32
        self._table = batch.run_table.new_zeros(2 + 3 * len(batch.tokens))
        self._num_long_runs = 0
        self._num_chunks = 0
        self._log_decays: dict[int, Tensor] = {}  # by the number of heads

    def plan(self, host: HostBatch, graph_rows: int | None) -> bool:
        """Plans the next step. Returns whether it can run in the CUDA graph of `graph_rows` rows."""
        is_long = host.run_table[:, Run.NUM_ROWS] >= CHUNK_ROWS
        if is_long.any():
            table = _chunk_table(host, is_long)
            upload(self._table, table)
            self._num_chunks, self._num_long_runs = table[:2].tolist()
        elif self._num_chunks:
            self._table[:2].zero_()
            self._num_chunks = self._num_long_runs = 0
        return self._num_chunks <= _graph_chunks(graph_rows or 0)

    def run(
        self,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaNetWeights,
        eps: float,
        conv_states: Tensor,
        recurrent_states: Tensor,
        workspace: Tensor,
        out: Tensor,
    ) -> None:
        """Does what `Ops.gated_delta_net` does, for the planned step."""
        num_long_runs = self._num_long_runs
        num_chunks = self._num_chunks
        if graph_rows := self._batch.rows.padded:  # a graph has to cover any step of its size
            num_long_runs = graph_rows // CHUNK_ROWS
            num_chunks = _graph_chunks(graph_rows)
        self._convolve(spec, num_chunks, projected, weights, conv_states, workspace)
        self._run_recurrent(spec, projected, weights, workspace, recurrent_states, out)
        if num_long_runs and self._has_chunked_form:
            self._prepare_chunks(spec, num_chunks, projected, weights, workspace)
            self._run_chunked(spec, num_long_runs, workspace, recurrent_states, out)
        self._normalize(spec, projected, weights, eps, out)

    def _convolve(
        self,
        spec: DeltaNetSpec,
        num_chunks: int,
        projected: Tensor,
        weights: DeltaNetWeights,
        conv_states: Tensor,
        mixed: Tensor,
    ) -> None:
        batch = self._batch
        q, k, v, *_ = spec.sections
        kernels.causal_conv[(batch.max_runs + num_chunks, 2 * spec.num_key_heads + spec.num_value_heads)](
            batch.runs.on_device,
            batch.run_table,
            batch.state_targets,
            self._table,
            projected,
            projected.stride(0),
            weights.conv.data,
            conv_states,
            mixed,
            mixed.stride(0),
            KEY_HEADS=spec.num_key_heads,
            VALUE_HEADS=spec.num_value_heads,
            K_DIM=spec.key_head_dim,
            V_DIM=spec.value_head_dim,
            Q_STRIDE=q.stride,
            K_START=k.start,
            V_START=v.start,
            V_STRIDE=v.stride,
            TAPS=spec.conv_kernel_size,
            ROWS_BLOCK=max(self.tiles.conv_rows, next_power_of_2(spec.conv_kernel_size - 1)),
            BLOCK=next_power_of_2(max(spec.key_head_dim, spec.value_head_dim)),
            enable_fp_fusion=not self._deterministic,
            num_warps=self.tiles.conv_warps,
        )

    def _run_recurrent(
        self,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaNetWeights,
        mixed: Tensor,
        states: Tensor,
        out: Tensor,
    ) -> None:
        batch = self._batch
        *_, b, a = spec.sections
        v_block = min(self.tiles.recurrent_values, next_power_of_2(spec.value_head_dim))
        kernels.recurrent_delta_rule[(spec.num_value_heads * cdiv(spec.value_head_dim, v_block), batch.max_runs)](
            batch.runs.on_device,
            batch.run_table,
            batch.state_targets,
            projected,
            projected.stride(0),
            weights.a_log.data,
            weights.dt_bias.data,
            mixed,
            mixed.stride(0),
            states,
            out,
            out.stride(0),
            KEY_HEADS=spec.num_key_heads,
            VALUE_HEADS=spec.num_value_heads,
            K_DIM=spec.key_head_dim,
            V_DIM=spec.value_head_dim,
            B_START=b.start,
            A_START=a.start,
            BA_STRIDE=b.stride,
            LONG_RUN=CHUNK_ROWS if self._has_chunked_form else _NO_LONG_RUNS,
            K_BLOCK=next_power_of_2(spec.key_head_dim),
            V_BLOCK=v_block,
            # The compiler could fuse the copies of the loop that it makes differently.
            enable_fp_fusion=not self._deterministic,
            num_warps=self.tiles.recurrent_warps,
        )

    def _log_decays_for(self, spec: DeltaNetSpec) -> Tensor:
        """Returns a small buffer for use within one `run`. It is made in the run that comes before a capture."""
        if spec.num_value_heads not in self._log_decays:
            shape = (len(self._batch.tokens), spec.num_value_heads)
            self._log_decays[spec.num_value_heads] = torch.empty(shape, device=self._table.device)
        return self._log_decays[spec.num_value_heads]

    def _prepare_chunks(
        self, spec: DeltaNetSpec, num_chunks: int, projected: Tensor, weights: DeltaNetWeights, workspace: Tensor
    ) -> None:
        *_, b, a = spec.sections
        kernels.prepare_chunks[(spec.num_value_heads, num_chunks)](
            self._table,
            projected,
            projected.stride(0),
            weights.a_log.data,
            weights.dt_bias.data,
            workspace,
            workspace[:, spec.conv_dim :],
            workspace.stride(0),
            self._log_decays_for(spec),
            KEY_HEADS=spec.num_key_heads,
            VALUE_HEADS=spec.num_value_heads,
            K_DIM=spec.key_head_dim,
            B_START=b.start,
            A_START=a.start,
            BA_STRIDE=b.stride,
            K_BLOCK=max(_MIN_DOT_SIZE, next_power_of_2(spec.key_head_dim)),
            num_warps=self.tiles.prepare_warps,
        )

    def _run_chunked(self, spec: DeltaNetSpec, num_runs: int, workspace: Tensor, states: Tensor, out: Tensor) -> None:
        v_block = max(_MIN_DOT_SIZE, min(self.tiles.chunked_values, next_power_of_2(spec.value_head_dim)))
        kernels.chunked_delta_rule[(spec.num_value_heads * cdiv(spec.value_head_dim, v_block), num_runs)](
            self._batch.run_table,
            self._batch.state_targets,
            self._table,
            workspace,
            workspace[:, spec.conv_dim :],
            workspace.stride(0),
            self._log_decays_for(spec),
            states,
            out,
            out.stride(0),
            KEY_HEADS=spec.num_key_heads,
            VALUE_HEADS=spec.num_value_heads,
            K_DIM=spec.key_head_dim,
            V_DIM=spec.value_head_dim,
            K_BLOCK=max(_MIN_DOT_SIZE, next_power_of_2(spec.key_head_dim)),
            V_BLOCK=v_block,
            num_warps=self.tiles.chunked_warps,
            num_stages=self.tiles.chunked_stages,
        )

    def _normalize(
        self, spec: DeltaNetSpec, projected: Tensor, weights: DeltaNetWeights, eps: float, out: Tensor
    ) -> None:
        z = spec.sections[3]
        heads_block = min(self.tiles.norm_heads, next_power_of_2(spec.num_value_heads))
        kernels.gated_norm[(int(self._batch.rows), cdiv(spec.num_value_heads, heads_block))](
            projected,
            projected.stride(0),
            weights.norm.data,
            eps,
            out,
            out.stride(0),
            KEY_HEADS=spec.num_key_heads,
            VALUE_HEADS=spec.num_value_heads,
            V_DIM=spec.value_head_dim,
            Z_START=z.start,
            Z_STRIDE=z.stride,
            HEADS_BLOCK=heads_block,
            V_BLOCK=next_power_of_2(spec.value_head_dim),
        )
