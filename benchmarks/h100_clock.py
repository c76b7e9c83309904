"""How long an H100 would take over a step, by a formula for each kind of kernel. No H100 has calibrated it."""

import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from null_device import NUM_SMS

from rollout.kernels.batch import PAGE_TOKENS, HostBatch
from rollout.kernels.cuda.attention_plan import Item, plan_attention, positions_read
from rollout.kernels.cuda.attention_tiles import plan_config, tiles_for

_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Constants:
    """All that the model assumes about speed. gpu_constants.py measures the first group, for `load` to read."""

    memory_bytes_per_second: float = 3.0e12
    l2_bytes_per_second: float = 5.5e12
    launch_seconds: float = 2.5e-6  # of a kernel that has next to no work, in a CUDA graph
    matmul_bytes_per_second: float = 2.75e12  # of weights, when there are few rows
    matmul_flops: float = 680e12
    attention_bytes_per_second: float = 2.7e12
    attention_flops: float = 350e12
    attention_seconds_per_position: float = 1.2e-6 / 64  # of one program that has the GPU to itself
    expert_flops: float = 400e12
    sampler_bytes_per_second: float = 1.0e12  # of float32 logits, which it reads more than once

    # gpu-check cannot measure these.
    all_reduce_seconds: float = 9e-6  # these two fit what vLLM reports for symmetric memory on eight GPUs
    all_reduce_bytes_per_second: float = 210e9
    host_seconds_per_step: float = 0.3e-3  # the host works while the step before runs
    host_seconds_per_output: float = 2e-6
    peer_attention_bytes_per_second: float = 2.85e12
    peer_attention_flops: float = 580e12
    peer_expert_flops: float = 500e12

    @classmethod
    def load(cls, file):
        """Returns the assumed constants, with those of a JSON file in their place."""
        return replace(cls(), **json.loads(file.read_text()))


class StepCost(NamedTuple):
    """One step's counts and modelled seconds. The counts are in positions of one KV head."""

    kv_read: int  # for the decode rows
    unique_kv: int
    all_kv_read: int  # with the rows of prompts, each tile of which reads its context again
    all_unique_kv: int
    seconds: Counter  # by kind of kernel
    slow_peer_seconds: float  # if each sample reads shared pages from memory
    fast_peer_seconds: float  # if all but the first find them in L2


def _num_decode_rows(num_rows, output_sources):
    """Counts the leading rows that need logits. A step has the rows of prompts after those."""
    needs_logits = np.zeros(num_rows + 1, bool)
    needs_logits[output_sources] = True
    return int(needs_logits.argmin())


def _unique_positions(host, num_rows):
    """Counts the positions that the first `num_rows` rows attend to, taking each page once."""
    if not num_rows:
        return 0
    last_rows = np.flatnonzero(np.diff(host.slots[:num_rows], append=-1))  # of each sequence
    lengths = host.positions[last_rows] + 1
    page_starts = np.arange(0, lengths.max(), PAGE_TOKENS, dtype=np.int32)
    pages = host.page_table[host.slots[last_rows], : len(page_starts)]
    positions_in_page = np.zeros(pages.max() + 1, np.int32)
    np.maximum.at(positions_in_page, pages.ravel(), (lengths[:, None] - page_starts).clip(0, PAGE_TOKENS).ravel())
    return int(positions_in_page.sum())


class Clock:
    """Prices the steps of one rank of a native model, with the product's own attention plans.

    The peer runs the same steps on the same cuBLAS and collectives. Its attention is ideal for any batch, but reads a
    shared prefix once for each sample.
    """

    def __init__(self, model, tp_size, deterministic, constants):
        self._constants = constants
        self._config = model.config
        self._tp_size = tp_size
        (self._spec,) = model.attention_specs
        self._plan_config = plan_config(self._spec, tiles_for(self._spec, _DTYPE, deterministic), NUM_SMS)

        layout = model.layout
        experts = {layout.places[name].parameter for name in layout.routed_experts}
        vocab_tables = {
            place.parameter for place in layout.places.values() if place.shape[0] == model.config.vocab_size
        }
        matrices = {name: shape for name, shape in layout.parameters.items() if len(shape) == 2}
        self._dense_shapes = Counter(shape for name, shape in matrices.items() if name not in experts | vocab_tables)
        self._expert_values = sum(math.prod(matrices[name]) for name in experts)
        self._head_shape = matrices[layout.places[model.embedding_name].parameter]

    def cost(self, host: HostBatch, output_sources) -> StepCost:
        constants = self._constants
        num_rows = len(host.slots)
        num_outputs = len(output_sources)
        num_decode_rows = _num_decode_rows(num_rows, output_sources)
        unique_kv = _unique_positions(host, num_decode_rows)
        rounds = plan_attention(host, self._plan_config)

        common = Counter(
            matmul=sum(count * self._matmul(shape, num_rows) for shape, count in self._dense_shapes.items()),
            head=self._matmul(self._head_shape, num_outputs),
            rowwise=self._rowwise(num_rows),
            sampler=num_outputs * self._config.vocab_size * 4 / constants.sampler_bytes_per_second,
            collectives=self._collectives(num_rows, num_outputs),
        )
        host_seconds = self.host_seconds(num_outputs)

        seconds = common + Counter(
            attention=self._config.num_layers * sum(self._attention(each, host) for each in rounds),
            experts=self._experts(num_rows, constants.expert_flops),
        )
        seconds["host"] = max(0.0, host_seconds - seconds.total())

        peer_seconds = common.total() + self._experts(num_rows, constants.peer_expert_flops)
        slow, fast = (
            max(host_seconds, peer_seconds + self._config.num_layers * attention)
            for attention in self._peer_attention(host, num_decode_rows, unique_kv)
        )
        kv_read = positions_read(rounds, num_decode_rows)
        all_unique_kv = unique_kv if num_decode_rows == num_rows else _unique_positions(host, num_rows)
        return StepCost(kv_read, unique_kv, positions_read(rounds), all_unique_kv, seconds, slow, fast)

    def host_seconds(self, num_outputs):
        return self._constants.host_seconds_per_step + num_outputs * self._constants.host_seconds_per_output

    def _matmul(self, shape, num_rows):
        constants = self._constants
        memory = math.prod(shape) * _DTYPE.itemsize / constants.matmul_bytes_per_second
        arithmetic = 2 * math.prod(shape) * num_rows / constants.matmul_flops
        return (memory**4 + arithmetic**4) ** 0.25 + constants.launch_seconds  # near the corner neither hides the other

    def _rowwise(self, num_rows):
        """Prices the norms, RoPE and activations: four kernels a layer, which read what the products write."""
        constants = self._constants
        values = sum(count * sum(shape) for shape, count in self._dense_shapes.items())
        launches = 4 * self._config.num_layers * constants.launch_seconds
        return launches + num_rows * values * _DTYPE.itemsize / constants.memory_bytes_per_second

    def _experts(self, num_rows, flops):
        """Prices the MoE blocks of all layers, with even routing: five kernels each."""
        moe = self._config.moe
        if not moe:
            return 0.0
        constants = self._constants
        fraction = moe.routing.top_k / moe.routing.num_experts
        values_read = self._expert_values * (1 - (1 - fraction) ** num_rows)
        memory = values_read * _DTYPE.itemsize / constants.matmul_bytes_per_second
        arithmetic = 2 * self._expert_values * fraction * num_rows / flops
        row_values = 2 * moe.routing.top_k * (self._config.hidden_size + moe.intermediate_size / self._tp_size)
        rowwise = num_rows * row_values * _DTYPE.itemsize / constants.memory_bytes_per_second
        return max(memory, arithmetic) + len(moe.layers) * (rowwise + 5 * constants.launch_seconds)

    def _collectives(self, num_rows, num_outputs):
        """Prices two all-reduces a layer, one for the embedding, and the exchange of a rank's float32 logits."""
        if self._tp_size == 1:
            return 0.0
        constants = self._constants
        num_all_reduces = 2 * self._config.num_layers + 1
        num_bytes = num_all_reduces * num_rows * self._config.hidden_size * _DTYPE.itemsize
        num_bytes += num_outputs * self._head_shape[0] * 4
        return (num_all_reduces + 1) * constants.all_reduce_seconds + num_bytes / constants.all_reduce_bytes_per_second

    def _position_bytes(self):
        return self._spec.kv_width * _DTYPE.itemsize

    def _position_flops(self):
        return 2 * self._spec.num_heads * (self._spec.head_dim + self._spec.v_head_dim)

    def _attention(self, planned_round, host):
        """Prices a layer's two launches, each bound by memory, arithmetic or its longest program, and the merge."""
        constants = self._constants
        seconds = 3 * constants.launch_seconds
        for items in (planned_round.wide, planned_round.narrow):
            if not len(items):
                continue
            lengths = (items[:, Item.STOP] - items[:, Item.START]).astype(np.int64)
            first_rows = items[:, Item.FIRST_ROW]
            # The later tiles of a prompt find in L2 what its first has read.
            is_reread = (first_rows > 0) & (host.slots[first_rows] == host.slots[first_rows - 1])
            memory = lengths[~is_reread].sum() * self._position_bytes() / constants.attention_bytes_per_second
            arithmetic = (lengths * items[:, Item.NUM_ROWS]).sum() * self._position_flops() / constants.attention_flops
            seconds += max(memory, arithmetic, lengths.max() * constants.attention_seconds_per_position)
        state_bytes = int(planned_round.first_states[-1]) * self._spec.output_width * 4
        return seconds + 2 * state_bytes / constants.memory_bytes_per_second

    def _peer_attention(self, host, num_decode_rows, unique_kv):
        """Prices a layer if shared pages always miss L2, and if they always hit."""
        constants = self._constants
        lengths = host.positions.astype(np.int64) + 1
        prefill = lengths[num_decode_rows:].sum() * self._position_flops() / constants.peer_attention_flops
        fixed = prefill + 2 * constants.launch_seconds
        bytes_read = lengths[:num_decode_rows].sum() * self._position_bytes()
        unique = unique_kv * self._position_bytes() / constants.peer_attention_bytes_per_second
        slow = bytes_read / constants.peer_attention_bytes_per_second
        fast = max(unique, bytes_read / constants.l2_bytes_per_second)
        return fixed + slow, fixed + fast
