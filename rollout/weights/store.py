"""A rank's weights: the live set, the staged set, those of named policies, and the transaction that fills any."""

import dataclasses
from collections.abc import Iterable

import msgspec
from torch import Tensor

from rollout.kernels.memory import Arena, arena_bytes
from rollout.kernels.ops import Ops
from rollout.protocol.outputs import WeightChange
from rollout.protocol.policies import LIVE, Bases
from rollout.protocol.sync_commands import Schema
from rollout.weights.change import ChangeMeter
from rollout.weights.layout import Layout, WeightSet, dtype_name, weight_blocks
from rollout.weights.lora import AdapterCopy, adapter_layout, keeps_adapter, with_adapter
from rollout.weights.named_bases import NamedBases
from rollout.weights.transaction import Transaction


class WeightStore:
    """Owns a rank's live and staged weights, its policies' adapters and bases, and the open transaction.

    The thread that runs the model calls `begin`, `commit` and `abort`, between steps. A sync is open exactly while
    `transaction` is set, and during that time the weight receiver fills it from another thread.
    """

    def __init__(self, layout: Layout, ops: Ops, may_round: bool, staging: bool) -> None:
        """`staging` gives it a staged set with memory of its own. A GPU calls `stage_in` instead."""
        self.schema = _schema_of(layout, ops, may_round)
        self.live = WeightSet(layout, ops)
        self.staged = WeightSet(layout, ops) if staging else None
        self.swaps = staging  # on a GPU the live weights keep their addresses, for the graphs
        self.adapters: dict[int, AdapterCopy] = {}  # by policy
        self.named_bases = NamedBases(ops)
        self.transaction: Transaction | None = None
        self._policy = LIVE  # of the open sync, as is the next
        self._is_snapshot = False
        self._staged_adapter: AdapterCopy | None = None
        self._base_meter = ChangeMeter()
        self._adapter_meter = ChangeMeter()
        self._layout = layout
        self._ops = ops

    @property
    def bases(self) -> list[WeightSet]:
        """Every set of weights that a step may come to run on."""
        staged = [self.staged] if self.swaps and self.staged else []
        return [self.live, *staged, *self.named_bases.kept]

    @property
    def named_arenas(self) -> list[Arena]:
        """The memory that only named policies use."""
        adapters = [adapter for policy, adapter in self.adapters.items() if policy != LIVE]
        return [weight_set.arena for weight_set in (*self.named_bases.kept, *adapters)]

    def base_of(self, policy: int) -> WeightSet:
        return self.named_bases.get(policy) or self.live

    def adapter_bytes(self, lora_ranks: dict[str, int]) -> int:
        return arena_bytes(weight_blocks(adapter_layout(self._layout, lora_ranks), self._ops))

    def stage_in(self, borrowed: Tensor) -> None:
        """Puts the staged set in memory that is only on loan during a sync, and is zeros when the loan begins."""
        self.staged = WeightSet(self._layout, self._ops, borrowed)

    def begin(
        self, staged: bool, may_round: bool = False, ranks: dict[str, int] | None = None, policy: int = LIVE
    ) -> Transaction:
        """Opens a sync into the staged weights or the live ones. `ranks` gives its adapter's LoRA rank by weight.

        Weights for a named policy, or for a live base that one shares, are refused until `copy_base`.
        """
        adapter = self._stage_adapter(ranks) if ranks else None
        target = self.staged if staged and self.staged else self.live
        schema = with_adapter(self.schema, ranks or {})
        schema = msgspec.structs.replace(schema, may_round=may_round or self.schema.may_round)
        self.transaction = Transaction(self._ops, schema, target, adapter)
        self._policy = policy
        self._is_snapshot = False
        self._aim_transaction()
        return self.transaction

    def begin_snapshot(self, policy: int) -> None:
        """Opens a sync that gives a named policy a copy of the live adapter, or no adapter."""
        source = self.adapters.get(LIVE)
        transaction = self.begin(staged=True, ranks=source.lora_ranks if source else None, policy=policy)
        if source and transaction.adapter:
            transaction.adapter.arena.bytes.copy_(source.arena.bytes)
        self._is_snapshot = True

    def copy_base(self, policy: int) -> None:
        """Copies a policy's base for the sync that is open or about to begin, as `CopyBase` describes."""
        self.named_bases.make_copy(self.base_of(policy))
        self._aim_transaction()

    def drop_copy(self) -> None:
        """Undoes `copy_base`."""
        self.named_bases.drop_copy()
        self._aim_transaction()

    def _aim_transaction(self) -> None:
        if self.transaction is None:
            return
        copy = self.named_bases.copy
        is_named = self._policy != LIVE
        self.transaction.may_write_target = copy is not None or not (is_named or self.named_bases.shares_live_base)
        if is_named:
            self.transaction.target = copy or self.base_of(self._policy)

    def layout_of(self, names: Iterable[str]) -> Layout:
        """Returns the layout of only the parameters that hold these tensors. It skips unknown names."""
        places = self._layout.places
        parts = {self.schema.canonical(part) for name in names for part in self.schema.part_names(name)}
        wanted = {places[part].parameter for part in parts & places.keys()}
        parameters = {name: shape for name, shape in self._layout.parameters.items() if name in wanted}
        return dataclasses.replace(self._layout, parameters=parameters)

    def commit(self, bases: Bases | None = None) -> None:
        """Makes what the open sync has written its policy's weights. `bases` are the named policies' from now on."""
        transaction = self.transaction
        self.transaction = None
        assert transaction
        weight_names = self._layout.places.keys()
        written = transaction.validator.written
        if self._is_snapshot or not keeps_adapter(written, weight_names):
            self._replace_adapter(transaction.adapter)
        if self._policy == LIVE and transaction.target is not self.live:
            self._make_live(transaction.target, written & weight_names)
        self.keep_policies(bases or {})

    def keep_policies(self, bases: Bases) -> None:
        """Gives the named policies these bases, and frees all else that named policies have had."""
        self.named_bases.assign(bases)
        for policy in self.adapters.keys() - bases.keys() - {LIVE}:
            _release(self.adapters.pop(policy))

    def measure_change(self) -> WeightChange | None:
        """Returns how much the live adapter, or without one the live weights, have changed since the last call."""
        of_base = self._base_meter.measure(self.live.arena)
        adapter = self.adapters.get(LIVE)
        return self._adapter_meter.measure(adapter.arena) if adapter else of_base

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
            self._staged_adapter = None  # in case there is no room for the next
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
        old = self.adapters.get(self._policy)
        if self._policy == LIVE and old and new and old.lora_ranks == new.lora_ranks:
            old.arena.bytes.copy_(new.arena.bytes)  # so the next sync finds its memory and its planned copies
            return
        _release(self.adapters.pop(self._policy, None))
        if new:
            self.adapters[self._policy] = new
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
