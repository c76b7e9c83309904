"""A rank's weights: the live set, the staged set, and the transaction that fills either."""

import dataclasses
from collections.abc import Iterable

import msgspec
from torch import Tensor

from rollout.kernels.ops import Ops
from rollout.protocol.outputs import WeightChange
from rollout.protocol.sync_commands import Schema
from rollout.weights.change import ChangeMeter
from rollout.weights.layout import Layout, WeightSet, dtype_name
from rollout.weights.lora import AdapterCopy, keeps_adapter, with_adapter
from rollout.weights.transaction import Transaction


class WeightStore:
    """Owns a rank's live and staged weights, its adapter, and the open transaction.

    The thread that runs the model calls `begin`, `commit` and `abort`, between steps. A sync is open exactly while
    `transaction` is set, and during that time the weight receiver fills it from another thread.
    """

    def __init__(self, layout: Layout, ops: Ops, may_round: bool, staging: bool) -> None:
        """`staging` gives it a staged set with memory of its own. A GPU calls `stage_in` instead."""
        self.schema = _schema_of(layout, ops, may_round)
        self.live = WeightSet(layout, ops)
        self.staged = WeightSet(layout, ops) if staging else None
        self.swaps = staging  # on a GPU the live weights keep their addresses, for the graphs
        self.adapter: AdapterCopy | None = None
        self.transaction: Transaction | None = None
        self._staged_adapter: AdapterCopy | None = None
        self._base_meter = ChangeMeter()
        self._adapter_meter = ChangeMeter()
        self._layout = layout
        self._ops = ops

    def stage_in(self, borrowed: Tensor) -> None:
        """Puts the staged set in memory that is only on loan during a sync, and is zeros when the loan begins."""
        self.staged = WeightSet(self._layout, self._ops, borrowed)

    def begin(self, staged: bool, may_round: bool = False, ranks: dict[str, int] | None = None) -> Transaction:
        """Opens a sync into the staged weights or the live ones. `ranks` gives its adapter's LoRA rank by weight."""
        adapter = self._stage_adapter(ranks) if ranks else None
        target = self.staged if staged and self.staged else self.live
        schema = with_adapter(self.schema, ranks or {})
        schema = msgspec.structs.replace(schema, may_round=may_round or self.schema.may_round)
        self.transaction = Transaction(self._ops, schema, target, adapter)
        return self.transaction

    def layout_of(self, names: Iterable[str]) -> Layout:
        """Returns the layout of only the parameters that hold these tensors. It skips unknown names."""
        places = self._layout.places
        parts = {self.schema.canonical(part) for name in names for part in self.schema.part_names(name)}
        wanted = {places[part].parameter for part in parts & places.keys()}
        parameters = {name: shape for name, shape in self._layout.parameters.items() if name in wanted}
        return dataclasses.replace(self._layout, parameters=parameters)

    def commit(self) -> None:
        """Makes what the open sync has written live."""
        transaction = self.transaction
        self.transaction = None
        assert transaction
        weight_names = self._layout.places.keys()
        written = transaction.validator.written
        if not keeps_adapter(written, weight_names):
            self._replace_adapter(transaction.adapter)
        if transaction.target is not self.live:
            self._make_live(transaction.target, written & weight_names)

    def measure_change(self) -> WeightChange | None:
        """Returns how much the live adapter, or without one the live weights, have changed since the last call."""
        of_base = self._base_meter.measure(self.live.arena)
        return self._adapter_meter.measure(self.adapter.arena) if self.adapter else of_base

    def abort(self) -> bool:
        """Drops the open sync, if there is one. Returns whether the live weights are intact."""
        transaction = self.transaction
        self.transaction = None
        if transaction is None:
            return True
        return not (transaction.has_written_target and transaction.target is self.live)

    def _stage_adapter(self, lora_ranks: dict[str, int]) -> AdapterCopy:
        """Returns memory for an incoming adapter. That of the last one is used again if its LoRA ranks are equal."""
        if self._staged_adapter is None or self._staged_adapter.lora_ranks != lora_ranks:
            _release(self._staged_adapter)
            self._staged_adapter = AdapterCopy(self._layout, lora_ranks, self._ops)
        return self._staged_adapter

    def _make_live(self, staged: WeightSet, written: set[str]) -> None:
        if len(written) < len(self._layout.places):  # the other staged tensors are stale
            for name in written:
                spec = self._layout.places[name]
                new = staged.weights[spec.parameter]
                old = self.live.weights[spec.parameter]
                self._ops.copy_rows(new, old, spec.parameter_row, spec.parameter_rows)
        elif self.swaps:
            self.live, self.staged = staged, self.live
        else:
            self.live.arena.bytes.copy_(staged.arena.bytes)

    def _replace_adapter(self, new: AdapterCopy | None) -> None:
        old = self.adapter
        if old and new and old.lora_ranks == new.lora_ranks:
            old.arena.bytes.copy_(new.arena.bytes)  # it keeps its addresses, so no graph is captured again
            return
        _release(old)
        self.adapter = new
        if new:
            self._staged_adapter = None


def _schema_of(layout: Layout, ops: Ops, may_round: bool) -> Schema:
    other_dtypes = {}
    for name, spec in layout.places.items():
        dtype = layout.dtype_of(spec.parameter, ops)
        if dtype != ops.weight_dtype:
            other_dtypes[name] = dtype_name(dtype)
    return Schema(
        shapes={name: spec.shape for name, spec in layout.places.items()},
        aliases=layout.aliases,
        dtype=dtype_name(ops.weight_dtype),
        may_round=may_round,
        dtypes=other_dtypes,
        wholes=layout.wholes,
        ignored=[r"rotary_emb\.inv_freq$", *layout.ignored],  # old checkpoints store it; the config decides
        adaptable=layout.adaptable,
        adaptable_experts={name: shard.stack for name, shard in layout.adaptable_experts.items()},
        adapter_dtype=dtype_name(ops.activation_dtype),
    )


def _release(weight_set: WeightSet | None) -> None:
    if weight_set:
        weight_set.arena.release()
