"""Runs a step through a model's own code.

The step's runs are grouped into micro-batches, each of which is one call of the model on one stacked cache. The calls
run in lockstep, so that a matrix product or a paged attention layer runs once for the whole step.
"""

import inspect
import sys
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.generation.utils import ALL_CACHE_NAMES

from rollout.kernels.batch import Run, to_device
from rollout.models.hf_backend.attention import WITHOUT_MASKS, AttentionCall, PagedAttention, redirect_attention
from rollout.models.hf_backend.caches import mark_paged
from rollout.models.hf_backend.lockstep import Lockstep
from rollout.models.hf_backend.mamba2 import adjust_mamba2_layers
from rollout.models.hf_backend.routing import replace_forward, watch_routes
from rollout.models.hf_backend.rowwise import sharing
from rollout.models.hf_backend.states import StackedCache, StateStore
from rollout.models.hf_backend.trace import Batching, Strategy, Structure
from rollout.protocol.step import NO_STATE

_LAST = sys.maxsize  # paged attention needs every row of the step, so it waits for all else
_MAX_STACKED_PREFILLS = 4  # Mamba's scan pads each to a whole chunk, however short it is


class Step(NamedTuple):
    """What a step reads and writes."""

    token_ids: Tensor  # [rows]
    positions: np.ndarray  # [rows]
    run_table: np.ndarray  # [runs, len(Run)]
    output_sources: np.ndarray  # [outputs]: the rows that need logits
    attention: PagedAttention
    logits: Tensor  # [at least outputs, this rank's part of the vocabulary]
    first_token: int = 0  # of that part
    routes: Tensor | None = None  # [at least rows, MoE layers * top_k]


class _MicroBatch(NamedTuple):
    rows: np.ndarray  # [samples, tokens] of the step
    home: StackedCache


def cache_in(output: Any) -> tuple[str, Any]:
    """Returns the name and the value of the cache in a model's output. The model takes it back under that name."""
    names = (name for name in (*ALL_CACHE_NAMES, "past_key_values") if name in output.keys())  # noqa: SIM118
    name = next(names, "")
    return name, output[name] if name else None


class StepRunner:
    """Owns the samples' own caches, and changes the model's modules until `close`. One thread runs it."""

    def __init__(self, model: Any, structure: Structure, strategy: Strategy) -> None:
        self.states = StateStore()
        self.length_offset = 0  # is added to the length that caches report, for the self-check
        self._model = model
        self._strategy = strategy
        self._paged_layers = structure.paged.cache_layers if strategy.is_paged else frozenset()
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._cache_name = ""
        self._lockstep = Lockstep()
        self._undo = ExitStack()

        # These belong to the step that is running.
        self._step: Step
        self._micro_batches: list[_MicroBatch] = []
        self._output_of_row = np.zeros(0, np.int64)  # or -1
        self._rows_by_members: dict[tuple[int, ...], Tensor | slice] = {}
        self._next_attention = 0

        if strategy.is_paged:
            paged = structure.paged
            modules = model.modules() if paged.is_all else map(model.get_submodule, paged.modules)
            redirect_attention(modules, WITHOUT_MASKS, self._attend, self._undo)
        if strategy.batching is not Batching.RECOMPUTE:
            adjust_mamba2_layers(model, self._undo)
            for layer, name in enumerate(structure.routing.modules if structure.routing else ()):
                watch_routes(model.get_submodule(name), partial(self._store_routes, layer), self._undo)
        if strategy.batching in (Batching.ANY_LENGTH, Batching.SAME_LENGTH):
            for order, name in enumerate(structure.rowwise_modules):
                module = model.get_submodule(name)
                replace_forward(module, sharing(module.forward, order, self._lockstep), self._undo)

    def close(self) -> None:
        """Leaves the model as it was found."""
        self._undo.close()

    def run(self, step: Step) -> None:
        """Fills the step's logits and routes, and leaves each run's state at its target."""
        self._step = step
        self._next_attention = 0
        self._rows_by_members = {}
        self._output_of_row = np.full(len(step.positions), -1)
        self._output_of_row[step.output_sources] = np.arange(len(step.output_sources))

        whole_runs = self._group_runs(step)
        self._micro_batches = [part for micro_batch in whole_runs for part in self._cut(micro_batch)]
        for rows, home in whole_runs:
            mark_paged(home.cache, self._paged_layers, int(step.positions[rows[:, 0]].max()) + self.length_offset)
        passes = [partial(self._forward, micro_batch) for micro_batch in self._micro_batches]
        if self._strategy.batching in (Batching.ALONE, Batching.RECOMPUTE):
            self._lockstep.run_in_turn(passes)
        else:
            self._lockstep.run(passes)
        for _, home in whole_runs:
            mark_paged(home.cache, self._paged_layers, 0)  # so that the length is no part of its signature
        self._micro_batches = []

    def _group_runs(self, step: Step) -> list[_MicroBatch]:
        if self._strategy.batching is Batching.PACKED:
            return [_MicroBatch(np.arange(len(step.positions))[None], StackedCache(None, 1))]
        groups: dict[Hashable, list[list[int]]] = {}
        # In the order of the states, so that a group that stays together finds its cache as it left it.
        for run in step.run_table[step.run_table[:, Run.TARGET].argsort()].tolist():
            groups.setdefault(self._group_of(run, step), []).append(run)

        micro_batches = []
        for group in groups.values():
            num_rows = group[0][Run.NUM_ROWS]
            size = len(group) if num_rows == 1 else _MAX_STACKED_PREFILLS
            for start in range(0, len(group), size):
                runs = np.array(group[start : start + size])
                sources = runs[:, Run.SOURCE].tolist()
                targets = runs[:, Run.TARGET].tolist()
                home = self.states.create(targets) if sources[0] == NO_STATE else self.states.advance(sources, targets)
                micro_batches.append(_MicroBatch(runs[:, Run.FIRST_ROW, None] + np.arange(num_rows), home))
        self.states.compact()
        return micro_batches

    def _group_of(self, run: list[int], step: Step) -> Hashable:
        """Returns a value that is equal for the runs that can be one micro-batch."""
        batching = self._strategy.batching
        if batching in (Batching.ALONE, Batching.RECOMPUTE):
            return run[Run.TARGET]
        signature = None if run[Run.SOURCE] == NO_STATE else self.states.signature(run[Run.SOURCE])
        length = step.positions[run[Run.FIRST_ROW]] if batching is Batching.SAME_LENGTH else None
        return run[Run.NUM_ROWS], length, signature

    def _cut(self, micro_batch: _MicroBatch) -> list[_MicroBatch]:
        """Cuts a micro-batch into single tokens, if its cache takes no more at a time.

        They share the cache. In lockstep each layer sees them in order, and their products are still one.
        """
        rows, home = micro_batch
        if not self._strategy.is_token_by_token or home.cache is None:
            return [micro_batch]
        return [_MicroBatch(column[:, None], home) for column in rows.T]

    def _forward(self, micro_batch: _MicroBatch) -> None:
        step = self._step
        rows, home = micro_batch
        batching = self._strategy.batching
        token_ids = step.token_ids[self._index(rows.ravel())].long().view(rows.shape)
        inputs: dict[str, Any] = {"use_cache": batching not in (Batching.PACKED, Batching.RECOMPUTE)}
        if batching is Batching.RECOMPUTE:
            token_ids = token_ids.clone() if home.cache is None else torch.cat([home.cache, token_ids], dim=1)
        elif home.cache is not None:
            inputs[self._cache_name] = home.cache
        if self._strategy.gives_positions:
            inputs["position_ids"] = self._to_device(step.positions[rows])

        outputs = self._output_of_row[rows]  # [samples, tokens]
        columns = (outputs >= 0).any(axis=0).nonzero()[0]
        kept = self._to_device(columns + token_ids.shape[1] - rows.shape[1])
        if self._keeps_logits:
            inputs["logits_to_keep"] = kept
        result = self._model(input_ids=token_ids, **inputs)
        if batching is Batching.RECOMPUTE:
            home.cache = token_ids
        elif inputs["use_cache"]:
            self._cache_name, home.cache = cache_in(result)
        logits = result.logits if result.logits.shape[1] == len(columns) else result.logits[:, kept]
        self._store_logits(logits.flatten(0, 1), outputs[:, columns].ravel())

    def _store_logits(self, logits: Tensor, outputs: np.ndarray) -> None:
        """Stores each row of `logits` as the output that `outputs` gives for it, unless that is -1."""
        target = self._step.logits
        needed = (outputs >= 0).nonzero()[0]
        if len(needed):
            part = logits[self._index(needed), self._step.first_token :][:, : target.shape[1]]
            target[self._index(outputs[needed]), : part.shape[1]] = part.to(target.dtype)

    def _attend(self, module: nn.Module, call: AttentionCall) -> Tensor:
        output: Tensor = self._lockstep.meet(_LAST, self._attend_once, call)
        return output

    def _attend_once(self, calls: list[AttentionCall]) -> list[Tensor]:
        layer = self._next_attention
        self._next_attention += 1
        return self._step.attention.run(layer, calls, self._member_rows())

    def _store_routes(self, layer: int, expert_ids: Tensor) -> None:
        routes = self._step.routes
        if routes is not None:
            routes.split(expert_ids.shape[1], dim=1)[layer][self._member_rows()] = expert_ids.to(routes.dtype)

    def _member_rows(self) -> Tensor | slice:
        """Returns the step's rows of the micro-batches for which the running code works."""
        members = self._lockstep.members
        if members not in self._rows_by_members:
            rows = np.concatenate([self._micro_batches[member].rows.ravel() for member in members])
            self._rows_by_members[members] = self._index(rows)
        return self._rows_by_members[members]

    def _index(self, rows: np.ndarray) -> Tensor | slice:
        """Returns what selects these rows of a tensor: a slice if they are in order, since that copies nothing."""
        if (np.diff(rows) == 1).all():
            return slice(int(rows[0]), int(rows[-1]) + 1)
        return self._to_device(rows)

    def _to_device(self, values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64), self._step.token_ids.device)
