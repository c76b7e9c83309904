"""The host's side of sampling: each running sequence's settings and random numbers, and a step's results."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout.distributed.tp_group import TPGroup
from rollout.kernels.batch import Batch, to_device, to_host, upload
from rollout.kernels.gumbel import noise_keys
from rollout.kernels.memory import Block
from rollout.kernels.ops import Ops
from rollout.kernels.specs import MAX_SEEN, Draw, SamplerTables
from rollout.models.base import Model
from rollout.protocol.outputs import RoutedExperts
from rollout.protocol.step import NewSequence, StepOutput, StepPlan, TokenMasks
from rollout.worker.distributions import DistributionReader
from rollout.worker.logits_exchange import LogitsExchange, exchange_blocks


class KeepLogprobs(IntEnum):
    """The values of `Draw.KEEP_LOGPROBS`: which logprobs the sampling kernel writes over a row of logits."""

    NONE = 0
    FILTERED = 1  # those of the tokens that top-k, top-p and min-p kept, and -inf for the others
    ALL = 2


def _settings_of(sequence: NewSequence) -> tuple[float, ...]:
    """Returns the columns of `Draw` that are the same in every step, which are those before `Draw.NOISE_KEY`."""
    params = sequence.params
    unfiltered = params.unfiltered_logprobs and (params.filters or params.may_force_tokens or params.min_tokens > 0)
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
        params.presence_penalty,
        params.frequency_penalty,
        len(params.logit_bias or ()),
    )


def _seen_entries(sequence: NewSequence) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids in a sequence's history, and their values in `SamplerTables.seen`."""
    ids, places = np.unique(sequence.history, return_inverse=True)
    counts = np.bincount(places[sequence.prompt_length :], minlength=len(ids))
    return ids, np.minimum(1 + counts, MAX_SEEN).astype(np.int16)


def sampler_blocks(model: Model, ops: Ops, max_running: int) -> dict[str, Block]:
    """Returns the sampler's large buffers. The LM head writes to "logits"."""
    vocab_size = model.config.vocab_size
    blocks = SamplerTables.blocks(max_running, vocab_size)
    if model.shard.tp_size > 1:
        return blocks | exchange_blocks(model.shard, vocab_size, ops, max_running)
    return blocks | {"logits": ((max_running, ops.row_stride(vocab_size)), torch.float32)}


class PendingOutput:
    """One pending step's draws: what to ask the kernel for, and copies of its answers that no later step overwrites."""

    tokens: Tensor  # on the host, as is the next; `Sampler.copy_out` sets them
    values: Tensor  # [2, outputs or more]: logprobs and entropies

    def __init__(self, draws: np.ndarray, top_counts: np.ndarray, wants_mask: np.ndarray) -> None:
        """`draws` is [outputs, len(Draw)]. The other two say what else each output wants."""
        self.draws = draws
        self.top_counts = top_counts
        self.wants_mask = wants_mask
        # Each of these is replaced in a step that has such results.
        self.forced_outputs: set[int] = set()
        self.read_top_logprobs: Callable[[], dict[int, dict[int, float]]] = dict
        self.read_masks: Callable[[], dict[int, bytes]] = dict
        self.read_routes: Callable[[], dict[int, RoutedExperts]] = dict

    def read(self) -> StepOutput:
        """Returns the step's output. The step must have ended."""
        logprobs, entropies = self.values.numpy()[:, : len(self.draws)].tolist()
        return StepOutput(
            tokens=self.tokens.tolist(),
            logprobs=logprobs,
            entropies=entropies,
            forced_outputs=self.forced_outputs,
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
        self._tables = SamplerTables(*(buffers[name] for name in SamplerTables._fields))
        self._reports_results = model.shard.rank == 0
        self._exchange: LogitsExchange | None = None
        if tp_group:
            self._exchange = LogitsExchange(tp_group, model.shard, vocab_size, batch.output_rows, buffers)
        distributions = self._exchange.own_logits if self._exchange else self.logits
        self._distribution_reader = DistributionReader(ops, distributions, self._exchange)

        num_slots = len(self._tables.seen)
        self._settings = np.zeros((num_slots, len(Draw)))
        self._seeds = np.zeros(num_slots, np.uint64)
        self._top_counts = np.zeros(num_slots, np.int64)
        self._wants_mask = np.zeros(num_slots, bool)
        self._draws = torch.zeros(len(distributions), len(Draw), dtype=torch.float64, device=ops.device)
        self._results = torch.zeros(2, num_slots, device=ops.device)  # logprobs and entropies

    def plan(self, step: StepPlan, slots: np.ndarray, positions: np.ndarray) -> PendingOutput:
        """Works out a step's draws on the host. `slots` and `positions` are those of its outputs."""
        for sequence in step.new_sequences:
            self._settings[sequence.slot, : Draw.NOISE_KEY] = _settings_of(sequence)
            self._seeds[sequence.slot] = sequence.seed % 2**64
            self._top_counts[sequence.slot] = sequence.params.top_logprobs
            self._wants_mask[sequence.slot] = sequence.params.returns_mask
        draws = self._settings.take(slots, axis=0)
        draws[:, Draw.NOISE_KEY] = noise_keys(self._seeds.take(slots), positions)
        draws[:, Draw.FORCED] = step.forced
        if step.is_draft:
            draws[:, Draw.KEEP_LOGPROBS] = KeepLogprobs.NONE
            return PendingOutput(draws, np.zeros(len(slots), np.int64), np.zeros(len(slots), bool))
        return PendingOutput(draws, self._top_counts.take(slots), self._wants_mask.take(slots))

    def load(self, new_sequences: list[NewSequence], results: PendingOutput, masks: TokenMasks | None = None) -> None:
        """Uploads a step's draws and masks, and its new sequences' biases and the tokens that they have seen."""
        tables = self._tables
        if masks and len(masks.masks):
            upload(tables.allowed, masks.masks)
            results.draws[:, Draw.ALLOWED] = masks.rows
            results.forced_outputs = set(masks.forced_outputs)
        for sequence in new_sequences:
            if sequence.history:
                ids, values = (to_device(array, self._ops.device) for array in _seen_entries(sequence))
                tables.seen[sequence.slot].zero_().index_copy_(0, ids, values)
            if biases := sequence.params.logit_bias:
                upload(tables.bias_ids[sequence.slot], np.fromiter(biases, np.int32))
                upload(tables.biases[sequence.slot], np.fromiter(biases.values(), np.float32))
        upload(self._draws, self._exchange.own(results.draws) if self._exchange else results.draws)

    def draw(self) -> None:
        """Runs the sampling kernel, as part of the recorded step."""
        ops = self._ops
        batch = self._batch
        exchange = self._exchange
        if not exchange:
            ops.sample(batch.output_rows, self.logits, self._draws, self._tables, batch.drawn, *self._results)
            return
        ops.call(exchange.scatter_logits)
        ops.sample(
            exchange.own_rows,
            exchange.own_logits,
            self._draws,
            self._tables,
            exchange.own_tokens,
            *exchange.own_results,
        )
        ops.call(partial(exchange.gather_draws, batch.drawn, self._results))

    def copy_out(self, results: PendingOutput) -> None:
        """Queues the copies of a step's results to the host, and does not wait."""
        num_outputs = len(results.draws)
        results.tokens = to_host(self._batch.drawn[:num_outputs])
        results.values = to_host(self._results)  # whole, since a part would not be contiguous
        if self._exchange:
            self._count_other_ranks_tokens(results.draws, self._exchange)
        if len(outputs := np.flatnonzero(results.top_counts)):
            top_logprobs = self._distribution_reader.top_logprobs(outputs, results.top_counts[outputs])
            if self._reports_results:
                results.read_top_logprobs = top_logprobs.read
        if len(outputs := np.flatnonzero(results.wants_mask)):
            masks = self._distribution_reader.masks(outputs)
            if self._reports_results:
                results.read_masks = masks.read

    def _count_other_ranks_tokens(self, draws: np.ndarray, exchange: LogitsExchange) -> None:
        """Counts the tokens that other ranks drew under a penalty, since a sequence's next draw may be this one's."""
        has_penalties = draws[:, [Draw.PENALTY, Draw.PRESENCE_PENALTY, Draw.FREQUENCY_PENALTY]] != (1, 0, 0)
        outputs = exchange.others(np.flatnonzero(has_penalties.any(axis=1)))
        if not len(outputs):
            return
        seen = self._tables.seen
        row_starts = draws[outputs, Draw.SLOT].astype(np.int64) * seen.stride(0)
        indices, starts = to_device(np.stack([outputs, row_starts]), self._ops.device)
        places = starts + self._batch.drawn.index_select(0, indices).clamp(min=0)  # a sample that drew -1 fails anyway
        seen.view(-1).index_copy_(0, places, seen.view(-1).index_select(0, places).clamp(1, MAX_SEEN - 1) + 1)
