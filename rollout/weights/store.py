"""A rank's weights: the live copy, the staged one, and the transaction that fills either."""

import math

import msgspec
from torch import Tensor

from rollout.kernels.interface import Ops, Weight
from rollout.kernels.memory import Arena, Block
from rollout.protocol.commands import Piece, Schema
from rollout.protocol.errors import SyncError
from rollout.weights.layout import Layout, Place, dtype_name, parse_dtype, slice_of
from rollout.weights.ledger import Ledger


def weight_blocks(layout: Layout, ops: Ops) -> list[Block]:
    return [((ops.weight_values(shape),), ops.weight_dtype) for shape in layout.parameters.values()]


class Copy:
    """One full set of a rank's parameters."""

    def __init__(self, layout: Layout, ops: Ops) -> None:
        self.arena = Arena(weight_blocks(layout, ops), ops.device)
        stored = zip(layout.parameters.items(), self.arena.tensors, strict=True)
        self.weights = {name: Weight(data, shape) for (name, shape), data in stored}


class Transaction:
    """The one way in for weights: the first load, a reload from disk and every transport."""

    def __init__(self, layout: Layout, ops: Ops, schema: Schema, target: Copy) -> None:
        self.ledger, self.target = Ledger(schema), target
        self.touched = False
        self.bytes = 0
        self._layout, self._ops = layout, ops

    def write_bucket(self, pieces: list[Piece], bucket: Tensor, sliced: bool) -> None:
        """If `sliced`, the bucket holds only this rank's part of each piece."""
        self.ledger.admit((piece.name, piece.shape, piece.first_row, piece.rows) for piece in pieces)
        parts = []
        for piece in pieces:
            dtype, place = parse_dtype(piece.name, piece.dtype), self._place(piece.name)
            rows = place.kept.rows_among(piece.first_row, piece.rows)
            shape = (len(rows), len(place.columns)) if sliced else (piece.rows, place.width)
            stop = piece.offset + math.prod(shape) * dtype.itemsize
            if stop > len(bucket) or piece.offset % dtype.itemsize:
                raise SyncError(
                    f"{piece.name} is placed at bytes {piece.offset} to {stop}, "
                    f"which is misaligned or outside its bucket of {len(bucket)} bytes"
                )
            values = bucket[piece.offset : stop].view(dtype).view(shape[: len(piece.shape)])
            parts.append((rows.start, values) if sliced else slice_of(values, piece.first_row, place.kept))
            self.bytes += piece.rows * place.width * dtype.itemsize
        for piece, part in zip(pieces, parts, strict=True):
            self._store(piece.name, *part)
        self.ledger.check_values()  # after this wait the bucket may be filled again

    def write_whole(self, name: str, values: Tensor) -> None:
        parse_dtype(name, dtype_name(values.dtype))
        self.ledger.admit([(name, tuple(values.shape), 0, None)])
        self.write(name, 0, values)
        self.bytes += values.nbytes
        self.ledger.check_values()

    def write(self, name: str, first_row: int, values: Tensor) -> None:
        """Stores this rank's part of whole rows that the ledger has admitted."""
        self._store(name, *slice_of(values, first_row, self._place(name).kept))

    def _store(self, name: str, first_row: int, part: Tensor) -> None:
        if len(part):
            self.touched, place = True, self._place(name)
            weight, row = self.target.weights[place.parameter], place.parameter_row + first_row - place.rows.start
            tally = self.ledger.tally(name, self._ops.device)
            self._ops.write_rows(weight, row, part, place.index(first_row), place.width, tally)

    def _place(self, name: str) -> Place:
        return self._layout.places[self.ledger.canonical(name)]

    def finish(self, partial: bool) -> dict[str, tuple[int, int]]:
        """Checks that the sync is whole. Returns, by name, where this rank's shard starts and its checksum."""
        self.ledger.close(partial)
        places = {name: self._place(name) for name in self.ledger.checksums}
        return {name: (place.index(place.rows.start), self.ledger.checksums[name]) for name, place in places.items()}


class WeightStore:
    def __init__(self, layout: Layout, ops: Ops, may_round: bool, staging: bool) -> None:
        shapes = {name: place.shape for name, place in layout.places.items()}
        self.schema = Schema(shapes, layout.aliases, dtype_name(ops.weight_dtype), may_round)
        self.live = Copy(layout, ops)
        self.staged = Copy(layout, ops) if staging else None
        self.swaps = staging and not ops.is_cuda  # on a GPU the live weights keep their addresses, for the graphs
        self.transaction: Transaction | None = None
        self._layout, self._ops = layout, ops

    def open(self, staged: bool, may_round: bool = False) -> Transaction:
        target = self.staged if staged and self.staged else self.live
        schema = msgspec.structs.replace(self.schema, may_round=True) if may_round else self.schema
        self.transaction = Transaction(self._layout, self._ops, schema, target)
        return self.transaction

    def commit(self) -> None:
        assert self.transaction
        source, written, self.transaction = self.transaction.target, self.transaction.ledger.written, None
        if source is self.live:
            return
        if len(written) < len(self._layout.places):
            for name in written:
                place = self._layout.places[name]
                new, old = source.weights[place.parameter], self.live.weights[place.parameter]
                self._ops.copy_rows(new, old, place.parameter_row, len(place.rows))
        elif self.swaps:
            self.live, self.staged = source, self.live
        else:
            self.live.arena.bytes.copy_(source.arena.bytes)

    def abort(self) -> bool:
        """Returns whether the live weights were left half written."""
        transaction, self.transaction = self.transaction, None
        return bool(transaction and transaction.touched and transaction.target is self.live)
