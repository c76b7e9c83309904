"""Weights from a folder of safetensors, or from a seed."""

import itertools
import json
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from rollout.protocol.commands import HostRing, Piece, Schema
from rollout.protocol.errors import SyncError
from rollout.protocol.ranks import SLOTS
from rollout.weights.buckets import Cursor
from rollout.weights.layout import DTYPES, parse_dtype
from rollout.weights.ledger import check_names
from rollout.weights.parts import parts_of
from rollout.weights.ring import OwnedRing
from rollout.weights.store import Transaction

_BUCKET_BYTES = 16 << 20
_RANDOM_VALUES = 8 << 20
_STORED_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_INDEX = "model.safetensors.index.json"


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or failing those every safetensors file."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (folder / _INDEX).is_file():
        return [
            folder / name for name in sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        ]
    return sorted(folder.glob("*.safetensors"))


class _Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path
    start: int


def _stored_in(file: Path) -> Iterator[_Stored]:
    with safe_open(file, "pt") as opened, file.open("rb", buffering=0) as raw:  # the first checks the header
        header_bytes = int.from_bytes(raw.read(8), "little")
        header = json.loads(raw.read(header_bytes))
        for name in opened.offset_keys():
            entry = header[name]
            dtype = _STORED_DTYPES.get(entry["dtype"], entry["dtype"])
            yield _Stored(name, tuple(entry["shape"]), dtype, file, 8 + header_bytes + entry["data_offsets"][0])


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        try:
            self.tensors = [stored for file in checkpoint_files(folder) for stored in _stored_in(file)]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise SyncError(f"The checkpoint in {folder} cannot be read: {error}") from error
        if not self.tensors:
            raise SyncError(f"{folder} has no safetensors files" if folder.is_dir() else f"{folder} is not a folder")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of most values. A config often names another."""
        values: Counter[str] = Counter()
        for stored in self.tensors:
            values[stored.dtype] += math.prod(stored.shape)
        return parse_dtype("The checkpoint", values.most_common(1)[0][0])

    def in_parts(self, schema: Schema) -> list[_Stored]:
        """Raises unless they are a complete set."""
        parts = [
            _Stored(part, part_shape, dtype, file, start + before * parse_dtype(name, dtype).itemsize)
            for name, shape, dtype, file, start in self.tensors
            for part, part_shape, before in parts_of(schema, name, shape)
        ]
        check_names(schema, ((stored.name, stored.shape) for stored in parts), complete=True)
        return parts


class Reader:
    """Reads a checkpoint in the order of its files, a bucket at a time, into a ring that a host's ranks share."""

    def __init__(self, checkpoint: Checkpoint, schema: Schema) -> None:
        tensors = checkpoint.in_parts(schema)
        self._ring, cursor = OwnedRing(_BUCKET_BYTES, torch.device("cpu")), Cursor(_BUCKET_BYTES)
        assert isinstance(self._ring.address, HostRing)
        self.ring, self._identities = self._ring.address, {file: _identity(file) for file in {s.file for s in tensors}}
        self._reads: list[list[tuple[Piece, Path, int, int]]] = [[]]  # each piece's file, start and size
        for name, shape, dtype, file, start in tensors:
            row_bytes = math.prod(shape[1:]) * DTYPES[dtype].itemsize
            for run in cursor.place(range(shape[0]), row_bytes):
                if run is None:
                    self._reads.append([])
                    continue
                rows, offset = run
                piece = Piece(name, dtype, shape, rows.start, len(rows), offset)
                self._reads[-1].append((piece, file, start + rows.start * row_bytes, len(rows) * row_bytes))
        self.buckets = [([read[0] for read in reads], reads[-1][0].offset + reads[-1][3]) for reads in self._reads]

    def read(self, bucket: int) -> None:
        memory = self._ring.buckets[bucket % SLOTS].bytes.numpy()
        for file, reads in itertools.groupby(self._reads[bucket], lambda read: read[1]):
            try:
                with file.open("rb") as opened:
                    for piece, _, start, size in reads:
                        opened.seek(start)
                        opened.readinto(memory[piece.offset : piece.offset + size])
                changed = _identity(file) != self._identities[file]
            except OSError as error:
                raise SyncError(f"{file} cannot be read: {error}") from error
            if changed:
                raise SyncError(f"{file} was changed while it was being read. Load it once it has been saved")

    def close(self) -> None:
        self._ring.close()


def _identity(file: Path) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def load_random(transaction: Transaction, device: torch.device) -> Iterator[None]:
    """Weights of a sensible scale that depend only on their names, so every rank makes the same."""
    shapes = transaction.ledger.schema.shapes
    transaction.ledger.admit((name, shape, 0, None) for name, shape in shapes.items())
    for name, shape in shapes.items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        step = max(64, _RANDOM_VALUES // math.prod(shape[1:]) // 64 * 64)
        for start in range(0, shape[0], step):
            values = torch.empty(min(step, shape[0] - start), *shape[1:], device=device)
            values.uniform_(-0.035, 0.035, generator=generator)
            transaction.write(name, start, values + 1 if name.endswith("norm.weight") else values)
            yield
