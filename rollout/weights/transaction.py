"""The one way in for a rank's weights: it checks what arrives, and stores this rank's slices of it."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.backends import checked_copy
from rollout.kernels.checked_copy import PlannedCopy
from rollout.kernels.ops import Ops
from rollout.kernels.specs import Weight
from rollout.protocol.errors import SyncError
from rollout.protocol.sync_commands import Piece, Schema
from rollout.weights.buckets import Bucket
from rollout.weights.fused import split_tensor
from rollout.weights.layout import ShardSpec, WeightSet, dtype_name, parse_dtype, slice_of
from rollout.weights.lora import FACTORS, AdapterCopy
from rollout.weights.validator import SyncValidator


class _TransposedCopy(NamedTuple):
    """A checked copy of rows that are a parameter's columns."""

    weight: Weight
    spec: ShardSpec
    first_row: int  # of the whole tensor

    def run(self, ops: Ops, part: Tensor, copy_stats: Tensor, scratch: Tensor) -> None:
        """Casts and checks `part` into `scratch`, which is bytes, and transposes it from there."""
        spec = self.spec
        cast = scratch.view(self.weight.data.dtype)[: part.numel()].view(part.shape)
        checked_copy(part, cast, spec.index(self.first_row), spec.width, lambda _: copy_stats)
        ops.write_columns(self.weight, spec.parameter_row, self.first_row - spec.rows.start, cast)


_Copy = PlannedCopy | _TransposedCopy | None


class _Plan(NamedTuple):
    """How one piece gets from its bucket into a set of weights, whose addresses never change."""

    copy: _Copy
    part: Tensor  # what this rank keeps of the piece
    row_bytes: int  # of a whole row


def _not_staged(name: str) -> SyncError:
    return SyncError(f"{name} has no room: a sync that begins with `stages_later` must first name it in /sync/stage")


class Transaction:
    """One sync on one rank. It is the only way in for weights: the first load, a reload and every transport use it.

    It owns the sync's validator, and writes into `target` and `adapter`. One thread at a time runs it.
    """

    def __init__(self, ops: Ops, schema: Schema, target: WeightSet, adapter: AdapterCopy | None) -> None:
        self.validator = SyncValidator(schema)
        self.target = target
        self.adapter = adapter
        self.may_write_target = True  # false while a named policy still depends on what it holds
        self.has_written_target = False
        self.used_ring = False
        self.is_prepared = False  # after which nothing may be written
        self.bytes = 0  # of the whole rows that have come, whatever part of them this rank keeps
        self._ops = ops
        self._scratch: Tensor | None = None

    def write_bucket(self, pieces: list[Piece], bucket: Bucket, size: int, sliced: bool) -> None:
        """Checks and stores the pieces in the first `size` bytes of a bucket.

        If `sliced`, the bucket holds only this rank's slice of each piece, but all of an adapter's.
        """
        self.used_ring |= sliced
        self.validator.admit((piece.name, piece.shape, piece.first_row, piece.rows) for piece in pieces)
        plans = [self._plan_of(piece, bucket, size, sliced) for piece in pieces]
        for piece, plan in zip(pieces, plans, strict=True):
            self.bytes += plan.row_bytes * piece.rows
            self._store(piece.name, plan.copy, plan.part)
        self.validator.check_values()  # after this wait the bucket may be filled again

    def write_whole(self, name: str, values: Tensor) -> None:
        """Checks and stores a whole tensor, which may be a fused one."""
        parse_dtype(name, dtype_name(values.dtype))
        for part_name, part in split_tensor(self.validator.schema, name, values):
            self.validator.admit([(part_name, tuple(part.shape), 0, None)])
            self.write(part_name, 0, part)
        self.bytes += values.nbytes
        self.validator.check_values()

    def write(self, name: str, first_row: int, values: Tensor) -> None:
        """Stores this rank's slice of whole rows that the validator has admitted."""
        first_kept_row, part = slice_of(values, first_row, self._shard_spec(name).kept)
        self._store(name, self._plan_copy(name, first_kept_row, part), part)

    def prepare(self, partial: bool) -> dict[str, tuple[int, int]]:
        """Checks that the sync is complete.

        Returns, by name, the logical index at which this rank's shard starts (-1 if it is empty) and its checksum.
        """
        self.is_prepared = True
        self.validator.close(partial)
        shards = {}
        for name, checksum in self.validator.checksums.items():
            spec = self._shard_spec(name)
            first_index = spec.index(spec.rows.start) if spec.rows else -1
            shards[name] = (first_index, checksum)
        return shards

    def _plan_of(self, piece: Piece, bucket: Bucket, size: int, sliced: bool) -> _Plan:
        """Returns the plan for a piece that has been admitted, which the bucket may have from an earlier sync."""
        make_plan = functools.partial(self._make_plan, piece, bucket, size, sliced)
        return bucket.plan(self._weight_set(piece.name), (piece, size, sliced), make_plan)

    def _make_plan(self, piece: Piece, bucket: Bucket, size: int, sliced: bool) -> _Plan:
        first_row, part = self._own_part(piece, bucket, size, sliced)
        row_bytes = math.prod(piece.shape[1:]) * part.itemsize
        return _Plan(self._plan_copy(piece.name, first_row, part), part, row_bytes)

    def _own_part(self, piece: Piece, bucket: Bucket, size: int, sliced: bool) -> tuple[int, Tensor]:
        """Returns the first row that this rank keeps of a piece, and a view of the values that it keeps."""
        dtype = parse_dtype(piece.name, piece.dtype)
        spec = self._shard_spec(piece.name)
        rows = spec.kept.rows_among(piece.first_row, piece.rows)
        is_sliced = sliced and not piece.name.endswith(FACTORS)
        shape = (len(rows), len(spec.columns)) if is_sliced else (piece.rows, spec.width)
        stop = piece.offset + math.prod(shape) * dtype.itemsize
        if stop > size or piece.offset % dtype.itemsize:
            raise SyncError(
                f"{piece.name} is placed at bytes {piece.offset} to {stop}, "
                f"which is misaligned or outside its bucket of {size} bytes"
            )
        values = bucket.values(piece.offset, dtype, shape[: len(piece.shape)])
        if is_sliced:
            return rows.start, values
        return slice_of(values, piece.first_row, spec.kept)

    def _plan_copy(self, name: str, first_row: int, part: Tensor) -> _Copy:
        """Plans the copy of part of this rank's shard into its parameter. An empty part needs none."""
        if not part.numel():
            return None
        spec = self._shard_spec(name)
        weight = self._weight_set(name).weights.get(spec.parameter)
        if weight is None:
            raise _not_staged(name)
        if spec.transposed:
            return _TransposedCopy(weight, spec, first_row)
        parameter_row = spec.parameter_row + first_row - spec.rows.start
        return self._ops.plan_write(weight, parameter_row, part, spec.index(first_row), spec.width)

    def _store(self, name: str, copy: _Copy, part: Tensor) -> None:
        """Runs a planned copy, which also sums and checks the values."""
        if copy is None:
            return
        weight_set = self._weight_set(name)
        if not weight_set.has_memory:  # its addresses are the KV cache's
            raise _not_staged(name)
        if weight_set is self.target:
            if not self.may_write_target:
                raise _not_staged(name)
            self.has_written_target = True
        copy_stats = self.validator.copy_stats(name, self._ops.device)
        if isinstance(copy, _TransposedCopy):
            copy.run(self._ops, part, copy_stats, self._scratch_for(part.numel() * copy.weight.data.itemsize))
        else:
            copy(part, copy_stats)

    def _scratch_for(self, num_bytes: int) -> Tensor:
        """Returns memory that the whole sync reuses, since on a CPU new pages cost far more than the copy does."""
        if self._scratch is None or len(self._scratch) < num_bytes:
            self._scratch = torch.empty(num_bytes, dtype=torch.uint8, device=self._ops.device)
        return self._scratch[:num_bytes]

    def _weight_set(self, name: str) -> WeightSet:
        if self.adapter and name.endswith(FACTORS):
            return self.adapter
        return self.target

    def _shard_spec(self, name: str) -> ShardSpec:
        return self._weight_set(name).layout.places[self.validator.schema.canonical(name)]
