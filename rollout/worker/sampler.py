"""The host's side of sampling: each running sequence's settings and random numbers, and a step's results."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout.distributed.tp_group import TPGroup
from rollout.kernels.batch import Batch, to_device, to_host, upload
from rollout.kernels.memory import Block
from rollout.kernels.ops import Ops
from rollout.kernels.specs import Draw
from rollout.models.base import Model
from rollout.protocol.outputs import RoutedExperts
from rollout.protocol.step import NewSequence, StepOutput, StepPlan
from rollout.worker.distributions import DistributionReader
from rollout.worker.logits_exchange import LogitsExchange, exchange_blocks


class KeepLogprobs(IntEnum):
    """The values of `Draw.KEEP_LOGPROBS`: which logprobs the sampling kernel writes over a row of logits."""

    NONE = 0
    FILTERED = 1  # those of the tokens that top-k, top-p and min-p kept, and -inf for the others
    ALL = 2


_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment


def _mix(state: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's output function."""
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def uniforms(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns for each seed and position a number in [0, 1) that depends on those two alone."""
    bits = _mix(_mix(seeds + _GOLDEN_GAMMA) + positions.astype(np.uint64) * _GOLDEN_GAMMA)
    return (bits >> np.uint64(11)) * 2.0**-53


def _settings_of(sequence: NewSequence) -> tuple[float, ...]:
    """Returns the columns of `Draw` that are the same in every step, which are those before `Draw.UNIFORM`."""
    params = sequence.params
    unfiltered = params.unfiltered_logprobs and params.filters
    if params.returns_mask:
        keep = KeepLogprobs.FILTERED
    elif params.top_logprobs:
        keep = KeepLogprobs.ALL if unfiltered else KeepLogprobs.FILTERED
    else:
        keep = KeepLogprobs.NONE
    return (
        params.temperature,
        params.top_k,
        params.top_p,
        params.min_p,
        params.repetition_penalty,
        keep,
        unfiltered,
        sequence.slot,
    )


def sampler_blocks(model: Model, ops: Ops, max_running: int) -> dict[str, Block]:
    """Returns the sampler's large buffers. The LM head writes to "logits"."""
    vocab_size = model.config.vocab_size
    blocks: dict[str, Block] = {"seen": ((max_running, vocab_size), torch.uint8)}  # for the repetition penalty
    if model.shard.tp_size > 1:
        return blocks | exchange_blocks(model.shard, vocab_size, ops, max_running)
    return blocks | {"logits": ((max_running, ops.row_stride(vocab_size)), torch.float32)}


class PendingOutput:
    """One pending step's draws: what to ask the kernel for, and copies of its answers that no later step overwrites."""

    tokens: Tensor  # on the host, as is the next; `Sampler.copy_out` sets them
    logprobs: Tensor

    def __init__(self, draws: np.ndarray, top_counts: np.ndarray, wants_mask: np.ndarray) -> None:
        """`draws` is [outputs, len(Draw)]. The other two say what else each output wants."""
        self.draws = draws
        self.top_counts = top_counts
        self.wants_mask = wants_mask
        # Each of these is replaced in a step that has such results.
        self.read_top_logprobs: Callable[[], dict[int, dict[int, float]]] = dict
        self.read_masks: Callable[[], dict[int, bytes]] = dict
        self.read_routes: Callable[[], dict[int, RoutedExperts]] = dict

    def read(self) -> StepOutput:
        """Returns the step's output. The step must have ended."""
        return StepOutput(
            tokens=self.tokens.tolist(),
            logprobs=self.logprobs.tolist(),
            top_logprobs=self.read_top_logprobs(),
            masks=self.read_masks(),
            routes=self.read_routes(),
        )


class Sampler:
    """Owns each slot's sampling settings and seed, and the sampling kernel's operands. The model runner calls it.

    A step goes through `plan`, `load`, `draw` and `copy_out`. `plan` runs while the step before may still be running,
    and the other three in the device's order. With several ranks, each draws for its share of the outputs, and all
    learn every token.
    """

    def __init__(
        self, model: Model, ops: Ops, batch: Batch, buffers: Mapping[str, Tensor], tp_group: TPGroup | None
    ) -> None:
        """`buffers` has those of `sampler_blocks`."""
        vocab_size = model.config.vocab_size
        self.logits = buffers["logits"][:, : len(model.shard.part(vocab_size))]  # for the LM head to write
        self._ops = ops
        self._batch = batch
        self._seen = buffers["seen"]
        self._reports_results = model.shard.rank == 0
        self._exchange: LogitsExchange | None = None
        if tp_group:
            self._exchange = LogitsExchange(tp_group, model.shard, vocab_size, batch.output_rows, buffers)
        distributions = self._exchange.own_logits if self._exchange else self.logits
        self._distribution_reader = DistributionReader(ops, distributions, self._exchange)

        num_slots = len(self._seen)
        self._settings = np.zeros((num_slots, len(Draw)))
        self._seeds = np.zeros(num_slots, np.uint64)
        self._top_counts = np.zeros(num_slots, np.int64)
        self._wants_mask = np.zeros(num_slots, bool)
        self._draws = torch.zeros(len(distributions), len(Draw), dtype=torch.float64, device=ops.device)
        self._logprobs = torch.zeros(num_slots, device=ops.device)

    def plan(self, step: StepPlan, slots: np.ndarray, positions: np.ndarray) -> PendingOutput:
        """Works out a step's draws on the host. `slots` and `positions` are those of its outputs."""
        for sequence in step.new_sequences:
            self._settings[sequence.slot, : Draw.UNIFORM] = _settings_of(sequence)
            self._seeds[sequence.slot] = sequence.seed % 2**64
            self._top_counts[sequence.slot] = sequence.params.top_logprobs
            self._wants_mask[sequence.slot] = sequence.params.returns_mask
        draws = self._settings.take(slots, axis=0)
        draws[:, Draw.UNIFORM] = uniforms(self._seeds.take(slots), positions)
        draws[:, Draw.FORCED] = step.forced
        return PendingOutput(draws, self._top_counts.take(slots), self._wants_mask.take(slots))

    def load(self, new_sequences: list[NewSequence], results: PendingOutput) -> None:
        """Uploads a step's draws, and the tokens that its new sequences have seen."""
        for sequence in new_sequences:
            if sequence.history:
                seen = self._seen[sequence.slot]
                seen.zero_()
                seen.index_fill_(0, to_device(np.array(sequence.history), self._ops.device), 1)
        upload(self._draws, self._exchange.own(results.draws) if self._exchange else results.draws)

    def draw(self) -> None:
        """Runs the sampling kernel, as part of the recorded step."""
        ops = self._ops
        batch = self._batch
        exchange = self._exchange
        if not exchange:
            ops.sample(batch.output_rows, self.logits, self._draws, self._seen, batch.drawn, self._logprobs)
            return
        ops.call(exchange.scatter_logits)
        ops.sample(
            exchange.own_rows, exchange.own_logits, self._draws, self._seen, exchange.own_tokens, exchange.own_logprobs
        )
        ops.call(partial(exchange.gather_draws, batch.drawn, self._logprobs))

    def copy_out(self, results: PendingOutput) -> None:
        """Queues the copies of a step's results to the host, and does not wait."""
        num_outputs = len(results.draws)
        results.tokens = to_host(self._batch.drawn[:num_outputs])
        results.logprobs = to_host(self._logprobs[:num_outputs])
        if self._exchange:
            self._mark_seen(results.draws)
        if len(outputs := np.flatnonzero(results.top_counts)):
            top_logprobs = self._distribution_reader.top_logprobs(outputs, results.top_counts[outputs])
            if self._reports_results:
                results.read_top_logprobs = top_logprobs.read
        if len(outputs := np.flatnonzero(results.wants_mask)):
            masks = self._distribution_reader.masks(outputs)
            if self._reports_results:
                results.read_masks = masks.read

    def _mark_seen(self, draws: np.ndarray) -> None:
        """Marks the tokens that other ranks drew under a penalty, since a sequence's next draw may fall to this one."""
        outputs = np.flatnonzero(draws[:, Draw.PENALTY] != 1)
        if not len(outputs):
            return
        row_starts = draws[outputs, Draw.SLOT].astype(np.int64) * self._seen.stride(0)
        indices, starts = to_device(np.stack([outputs, row_starts]), self._ops.device)
        tokens = self._batch.drawn.index_select(0, indices).clamp(min=0)  # a sample that drew -1 fails anyway
        self._seen.view(-1).index_fill_(0, starts + tokens, 1)
