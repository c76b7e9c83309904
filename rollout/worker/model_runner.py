"""Runs steps on one rank. Every rank runs this same code on the same plans."""

import contextlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from rollout.distributed.tp_group import TPGroup
from rollout.kernels.batch import Batch, upload
from rollout.kernels.memory import Arena
from rollout.kernels.ops import Ops, SplitProgram
from rollout.models.base import ForwardContext, Model
from rollout.models.layers.rope import RopeTable
from rollout.protocol.policies import LIVE
from rollout.protocol.sampling_params import SamplingParams
from rollout.protocol.step import DRAW, NO_STATE, NewSequence, StepOutput, StepPlan, TokenMasks
from rollout.scheduler.config import SchedulerConfig
from rollout.weights.layout import WeightSet
from rollout.weights.store import WeightStore
from rollout.worker.kv_cache import KVCache
from rollout.worker.lora_tables import LoraTables
from rollout.worker.memory_plan import working_blocks
from rollout.worker.routing_replay import RoutingReplay
from rollout.worker.sampler import PendingOutput, Sampler
from rollout.worker.step_inputs import PageTables, skipped_tokens


class _PendingStep(NamedTuple):
    """A step that has been launched. Its results can be read once all `waits` have returned."""

    waits: list[Callable[[], None]]  # one for each of its parts
    plan: StepPlan
    results: PendingOutput


def _do_nothing() -> None:
    """Stands in for a program, as in a step that only changes pages."""


class ModelRunner:
    """Runs the model and the sampler, on the worker's main thread.

    It owns the KV cache, the fixed buffers of a step, and the graphs that are recorded over them.
    """

    def __init__(
        self, model: Model, ops: Ops, limits: SchedulerConfig, store: WeightStore, tp_group: TPGroup | None
    ) -> None:
        self.ops = ops
        self.store = store
        self._model = model
        self._limits = limits
        self._tp_group = tp_group
        config = model.config

        blocks = working_blocks(model, ops, limits)
        self.arena = Arena(list(blocks.values()), ops.device)
        buffers = dict(zip(blocks, self.arena.tensors, strict=True))
        ops.attention_workspace = buffers.get("attention_workspace")
        self._kv_cache = KVCache(model, ops, limits)
        self.kv_memory = self._kv_cache.memory
        self._buffers = {name: buffers[name][:, : buffer.width] for name, buffer in model.buffers.items()}

        pages_per_sequence = -(-limits.max_model_len // limits.page_tokens)
        top_k = config.moe.routing.top_k if config.moe else 0
        self._batch = Batch.empty(
            ops.device, limits.step_tokens, limits.max_running, pages_per_sequence, top_k, limits.num_groups
        )
        page_factors = self._kv_cache.page_factors
        self._page_tables = PageTables(self._batch, page_factors)
        self._rope = RopeTable(config.rope, self._batch, limits.max_model_len)
        self._other_rope_tables = [rope.table(limits.max_model_len).to(ops.device) for rope in config.ropes[1:]]
        self._sampler = Sampler(model, ops, self._batch, buffers, tp_group)
        self._routing_replay: RoutingReplay | None = None
        if config.moe and config.moe.layers and model.shard.rank == 0:
            self._routing_replay = RoutingReplay(config.moe, limits, buffers["routes"], page_factors[0])

        self._pending: deque[_PendingStep] = deque()
        self._awaiting_masks: Callable[[], None] = _do_nothing  # the rest of the newest step's program
        self._programs: dict[WeightSet, Callable[[], None]] = {}  # for each set of weights that can be live
        self.loras = LoraTables(model.layout, ops, limits.step_tokens)
        self._recorded_policies: object = None
        self.record_graphs()

    @property
    def pending_steps(self) -> int:
        return len(self._pending)

    @property
    def has_stale_graphs(self) -> bool:
        """Whether a policy or an adapter has been added, dropped or moved since `record_graphs`."""
        return self._recorded_policies != (self.store.adapters, self.store.named_bases.by_policy)

    def record_graphs(self) -> None:
        """Shows the kernels the policies that there now are, and records the graphs that are then missing."""
        store = self.store
        policies = store.named_bases.by_policy
        if self.loras.load(store.adapters, max(policies, default=LIVE)):
            self._programs = {}
        # Old graphs go first, so that they give their memory back.
        self._programs = {base: self._programs[base] for base in store.bases if base in self._programs}
        self._batch.policies.zero_()  # for the steps of an engine without named policies
        self._batch.runs.set(0)  # a capture runs the step, which must not advance the last step's states again
        for base in store.bases:
            if base not in self._programs:
                self._programs[base] = self._record(base, self._buffers | self.loras.buffers)
        self._recorded_policies = (dict(store.adapters), policies)

    def release(self) -> None:
        """Gives back the memory of the buffers and the KV cache, for a sleep. No sequence may be running."""
        self.arena.release()
        self.kv_memory.resize(0)
        self._model.free_states(range(self._limits.states))
        self.clear_page_tables()

    def clear_page_tables(self) -> None:
        """Makes it safe for the cache to shrink, since rows that pad a graph read stale entries."""
        self._page_tables.clear()

    def warm_up(self) -> None:
        """Runs a step of one token, so that the first request waits for no compiler."""
        limits = self._limits
        zero = np.zeros(1, np.int32)
        pages = [limits.pages if limits.index_pages else len(limits.windows), *range(len(limits.windows))]  # by group
        step = StepPlan(
            new_sequences=[NewSequence(0, SamplingParams(), 0, [])],
            new_pages=np.array([(group * limits.max_running, 0, page) for group, page in enumerate(pages)], np.int32),
            tokens=zero,
            positions=zero,
            slots=zero,
            output_sources=zero,
            forced=np.full(1, DRAW, np.int32),
        )
        if limits.states:
            step.state_sources = np.full(1, NO_STATE, np.int32)
            step.state_targets = zero
        self.launch(step)
        self.collect()
        self._model.free_states([0])

    def launch(self, step: StepPlan) -> None:
        """Queues a step behind the one that is running, and does not wait.

        Of a step that awaits masks it queues only the layers, so that the masks can be computed while those run.
        """
        results = self._sampler.plan(step, step.slots[step.output_sources], step.positions[step.output_sources])
        program = self._programs[self._base_of(step)] if len(step.tokens) else _do_nothing
        after: Callable[[], None] = partial(self._copy_outputs, step, results)
        if step.awaits_masks:
            # A CPU's graph is in one piece, since its cores could not compute masks while they run the layers.
            parts = program if isinstance(program, SplitProgram) else SplitProgram(_do_nothing, program)
            program = parts.layers
            self._awaiting_masks = parts.head
            after = _do_nothing
        # The backend calls these three, since on the CPU they must wait until the step before has ended.
        wait = self.ops.launch(partial(self._load_inputs, step, results), program, after)
        self._pending.append(_PendingStep([wait], step, results))

    def draw_with(self, masks: TokenMasks) -> None:
        """Queues the rest of the newest step, which has awaited these masks."""
        waits, step, results = self._pending[-1]
        load = partial(self._sampler.load, step.new_sequences, results, masks)
        waits.append(self.ops.launch(load, self._awaiting_masks, partial(self._copy_outputs, step, results)))
        self._awaiting_masks = _do_nothing

    def collect(self) -> StepOutput:
        """Waits for the oldest pending step."""
        pending = self._pending.popleft()
        with self._tp_group.waiting_for_device() if self._tp_group else contextlib.nullcontext():
            for wait in pending.waits:
                wait()
        return pending.results.read()

    def _base_of(self, step: StepPlan) -> WeightSet:
        return self.store.base_of(step.policies.item(0) if len(step.policies) else LIVE)

    def _record(self, weight_set: WeightSet, buffers: dict[str, torch.Tensor]) -> Callable[[], None]:
        """Returns the program that runs a step on these weights."""
        context = ForwardContext(
            self.ops,
            self._batch,
            weight_set.weights,
            self.loras.by_parameter,
            buffers,
            self._kv_cache.by_name,
            [self._rope.cos_sin, *self._other_rope_tables],
            self._sampler.logits,
            self._tp_group,
            self._kv_cache.states,
        )
        layers = partial(self._model.forward, context)
        head = partial(self._sample, context)
        if not self._model.is_recordable:
            return SplitProgram(layers, head)
        return self.ops.record_with_head(layers, head, self._batch, self._model.attention_specs)

    def _load_inputs(self, step: StepPlan, results: PendingOutput) -> None:
        """Writes a step into the fixed buffers that its program reads."""
        batch = self._batch
        self._page_tables.update(step)
        self._kv_cache.copy_pages(step.early_page_copies)
        self._rope.add_sequences(step.new_sequences)
        if not step.awaits_masks:
            self._sampler.load(step.new_sequences, results)
        if len(step.tokens):
            host_batch = self._page_tables.host_batch(step)
            batch.load(host_batch)
            self._rope.load(step.slots, skipped_tokens(step) if step.is_draft else None)
            batch.output_rows.set(len(step.output_sources))
            upload(batch.tokens, step.tokens)
            if len(step.policies):
                self._load_policies(step.policies)
            upload(batch.output_sources, step.output_sources)
            self.ops.plan(batch, self._model.attention_specs, host_batch)
            self._model.begin_step(host_batch)

    def _load_policies(self, policies: np.ndarray) -> None:
        if self._model.is_recordable:
            upload(self._batch.policies, policies)
        else:  # the step has one policy, and transformers' code may multiply other rows than the step's
            self._batch.policies.fill_(policies.item(0))

    def _sample(self, context: ForwardContext) -> None:
        self._model.compute_logits(context)
        self._sampler.draw()

    def _copy_outputs(self, step: StepPlan, results: PendingOutput) -> None:
        """Copies a step's results out before the next overwrites them, and then copies the pages that it has filled."""
        self._sampler.copy_out(results)
        if self._routing_replay and not step.is_draft:
            results.read_routes = self._routing_replay.copy_out(step, self._page_tables.on_host[0])
        self._kv_cache.copy_pages(step.page_copies)
        self._kv_cache.copy_states(step.state_copies)
