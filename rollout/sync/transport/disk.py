"""The `disk` transport, for weights that no trainer sends: those of a checkpoint, or random ones.

On each host one rank reads the checkpoint into a ring, and every rank of that host takes its slices from there.
"""

import asyncio
import contextlib
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import torch

from rollout.protocol.errors import SyncError
from rollout.protocol.receiver import NUM_BUCKETS, OpenedFolder, Put
from rollout.protocol.sync_commands import HostRing, Piece
from rollout.sync.checkpoint.checkpoint import Checkpoint, Part, ServedModel
from rollout.sync.checkpoint.folders import has_adapter
from rollout.sync.checkpoint.lone_adapter import LoneAdapter, lone_lora_ranks
from rollout.sync.checkpoint.saved_files import FileWatch
from rollout.sync.checkpoint.stored_tensors import StoredTensor
from rollout.sync.sources.parts import lora_ranks_of
from rollout.sync.transport.base import ReceiverContext, TransportReceiver
from rollout.sync.transport.ipc import OwnedRing, map_ring
from rollout.weights.buckets import ALIGNMENT, Bucket, Cursor
from rollout.weights.layout import DTYPES
from rollout.weights.lora import accepted_lora_ranks
from rollout.weights.store import WeightStore
from rollout.weights.transaction import Transaction

_BUCKET_BYTES = 16 << 20
_RANDOM_CHUNK_VALUES = 8 << 20


class DiskReceiver(TransportReceiver[Put]):
    """Owns the rings that this rank has mapped and, on the rank that reads for its host, the open checkpoint."""

    def __init__(self, context: ReceiverContext, model_folder: str, model: ServedModel, store: WeightStore) -> None:
        super().__init__(context)
        self._model_folder = model_folder
        self._model = model
        self._store = store
        self._reader: Reader | None = None
        self._rings: dict[str, list[Bucket]] = {}

    async def find_adapter(self, folder: str | None, alone: bool) -> dict[str, int]:
        """Returns the LoRA rank, by weight, of a folder's adapter. The folder is by default the model's own."""
        path = Path(folder or self._model_folder)
        if alone:
            return await asyncio.to_thread(lone_lora_ranks, path, self._model, self._store.schema)
        return await asyncio.to_thread(_lora_ranks_in, path)

    async def open_folder(self, folder: str | None, adapter_alone: bool) -> OpenedFolder:
        """Checks a checkpoint against the open sync, and plans its buckets."""
        transaction = self._store.transaction
        assert transaction
        path = Path(folder or self._model_folder)
        checkpoint: Checkpoint | LoneAdapter
        if adapter_alone:
            checkpoint = await asyncio.to_thread(LoneAdapter, path, self._model)
        else:
            checkpoint = await asyncio.to_thread(Checkpoint, path)
        planned_ranks = transaction.adapter.lora_ranks if transaction.adapter else {}
        if accepted_lora_ranks(self._store.schema, lora_ranks_of(checkpoint.adapter_pairs)) != planned_ranks:
            raise SyncError(f"The adapter in {path} changed while being read, or is not the same on every host")
        parts = await asyncio.to_thread(checkpoint.parts, transaction.validator.schema, self._model)
        self._reader = Reader(parts, checkpoint.watch)
        return OpenedFolder(self._reader.ring, self._reader.buckets, checkpoint.warnings)

    async def read(self, bucket_number: int) -> None:
        """Reads one bucket of the open checkpoint into the ring."""
        assert self._reader
        await asyncio.to_thread(self._reader.read, bucket_number)

    async def receive(self, message: Put, body: memoryview | None) -> None:
        ring = message.ring
        assert ring
        if ring.name not in self._rings:
            self._rings[ring.name] = map_ring(ring)
        await self._write_bucket(message, self._rings[ring.name][message.slot], message.size)

    async def load_random(self) -> None:
        """Fills the sync with random weights. Each chunk is a job of its own, which the watchdog sees as progress."""
        write = self._context.write
        chunks = await write(lambda transaction: _write_random(transaction, self._context.device))
        while await write(lambda _: next(chunks, False)):
            pass

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None
        self._rings = {}


class Reader:
    """Reads a checkpoint's parts in order, a bucket at a time, into a ring that it owns and its host's ranks map."""

    def __init__(self, parts: list[Part], watch: FileWatch) -> None:
        self._parts = {part.name: part for part in parts}
        self._watch = watch
        self.buckets = [(pieces, _end_of(pieces[-1])) for pieces in _plan_buckets(parts)]  # each with its size
        self._ring = OwnedRing(_BUCKET_BYTES, torch.device("cpu"))
        assert isinstance(self._ring.address, HostRing)
        self.ring = self._ring.address

    def read(self, bucket_number: int) -> None:
        """Fills one bucket, and raises if a file that it read has changed. With the last, every file is checked."""
        pieces, _ = self.buckets[bucket_number]
        memory = self._ring.buckets[bucket_number % NUM_BUCKETS].bytes
        files: dict[Path, BinaryIO] = {}
        try:
            with contextlib.ExitStack() as stack:
                for piece in pieces:
                    part = self._parts[piece.name]
                    target = memory[piece.offset : _end_of(piece)]
                    if isinstance(part, StoredTensor):
                        if part.file not in files:
                            files[part.file] = stack.enter_context(part.file.open("rb"))
                        part.read_into(target, piece.first_row, files[part.file])
                    else:
                        values = part.load(range(piece.first_row, piece.first_row + piece.rows))
                        target.view(values.dtype).copy_(values.flatten())
        except OSError as error:
            raise SyncError(f"The checkpoint cannot be read: {error}") from error
        is_last = bucket_number == len(self.buckets) - 1
        self._watch.check(None if is_last else files)

    def close(self) -> None:
        self._ring.close()


def _plan_buckets(parts: list[Part]) -> list[list[Piece]]:
    """Returns the pieces of each bucket."""
    buckets: list[list[Piece]] = [[]]
    cursor = Cursor(_BUCKET_BYTES)
    for part in parts:
        for run in cursor.place(range(part.shape[0]), _row_bytes(part)):
            if run is None:
                buckets.append([])
                continue
            rows, offset = run
            buckets[-1].append(Piece(part.name, part.dtype, part.shape, rows.start, len(rows), offset))
    return buckets


def _row_bytes(tensor: Part | Piece) -> int:
    return int(math.prod(tensor.shape[1:]) * DTYPES[tensor.dtype].itemsize)


def _end_of(piece: Piece) -> int:
    return piece.offset + piece.rows * _row_bytes(piece)


def _lora_ranks_in(folder: Path) -> dict[str, int]:
    try:
        return lora_ranks_of(Checkpoint(folder).adapter_pairs) if has_adapter(folder) else {}
    except SyncError:  # `open_folder` raises it again within the sync, which is then logged as refused
        return {}


def _write_random(transaction: Transaction, device: torch.device) -> Iterator[bool]:
    """Writes weights of a sensible scale, and yields True after each chunk.

    The values depend only on their tensor's name, so every rank makes the same.
    """
    shapes = transaction.validator.schema.shapes
    transaction.validator.admit((name, shape, 0, None) for name, shape in shapes.items())
    for name, shape in shapes.items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        rows_that_fit = _RANDOM_CHUNK_VALUES // math.prod(shape[1:])
        chunk_rows = max(ALIGNMENT, rows_that_fit // ALIGNMENT * ALIGNMENT)
        for first_row in range(0, shape[0], chunk_rows):
            values = torch.empty(min(chunk_rows, shape[0] - first_row), *shape[1:], device=device)
            values.uniform_(-0.035, 0.035, generator=generator)
            if name.endswith("norm.weight"):
                values = values + 1
            transaction.write(name, first_row, values)
            yield True
