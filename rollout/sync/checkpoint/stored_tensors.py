"""Tensors in safetensors files. They are read, never mapped: a mapped file that is overwritten ends the process."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rollout.protocol.errors import SyncError
from rollout.weights.fused import cut_tensor
from rollout.weights.integers import WORDS, to_words
from rollout.weights.layout import parse_dtype

_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_COMPARED_VALUES = 4 << 20


class StoredTensor(NamedTuple):
    """Where one tensor's bytes are: in `file`, from the offset `start`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path
    start: int

    @property
    def torch_dtype(self) -> torch.dtype:
        return parse_dtype(self.name, self.dtype)

    def read_into(self, memory: Tensor, first_row: int, opened: BinaryIO) -> None:
        """Fills `memory`, a tensor of bytes, with the rows from `first_row` on."""
        opened.seek(self.start + first_row * math.prod(self.shape[1:]) * self.torch_dtype.itemsize)
        opened.readinto(memory.numpy())  # type: ignore[attr-defined]

    def load(self, rows: range | None = None) -> Tensor:
        """Returns some rows, by default all."""
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        values = torch.empty(shape, dtype=self.torch_dtype)
        try:
            with self.file.open("rb") as opened:
                self.read_into(values.view(-1).view(torch.uint8), rows.start if rows else 0, opened)
        except OSError as error:
            raise SyncError(f"{self.file} cannot be read: {error}") from error
        return values

    def equals(self, other: "StoredTensor") -> bool:
        if self.shape != other.shape:
            return False
        rows = range(self.shape[0])
        step = max(1, _COMPARED_VALUES // math.prod(self.shape[1:]))
        runs = (rows[first : first + step] for first in rows[::step])
        return all(torch.equal(self.load(run).float(), other.load(run).float()) for run in runs)


class DerivedTensor(NamedTuple):
    """Values that are computed from a checkpoint's tensors: those of `values()`, from the byte offset `start`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    values: Callable[[], Tensor]
    start: int = 0

    @property
    def torch_dtype(self) -> torch.dtype:
        return parse_dtype(self.name, self.dtype)

    def load(self, rows: range | None = None) -> Tensor:
        """Returns some rows, by default all."""
        whole = cut_tensor(self.values(), self.shape, self.start // self.torch_dtype.itemsize)
        return whole if rows is None else whole[rows.start : rows.stop]


FileTensor = StoredTensor | DerivedTensor


def as_words(stored: StoredTensor) -> DerivedTensor:
    """Returns a table of int64 in the form in which it travels."""

    def values() -> Tensor:
        return to_words(stored._replace(dtype="float64").load().view(torch.int64))  # a dtype of the same size

    return DerivedTensor(stored.name, (*stored.shape, WORDS), "float32", functools.cache(values))


def stored_in(file: Path) -> list[StoredTensor]:
    """Lists a file's tensors in the order of their bytes."""
    try:
        with safe_open(file, "pt") as opened, file.open("rb", buffering=0) as raw:  # the first checks the header
            header_bytes = int.from_bytes(raw.read(8), "little")
            header = json.loads(raw.read(header_bytes))
            entries = {name: header[name] for name in opened.offset_keys()}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise SyncError(f"{file} cannot be read: {error}") from error
    return [
        StoredTensor(
            name=name,
            shape=tuple(entry["shape"]),
            dtype=_DTYPE_NAMES.get(entry["dtype"], entry["dtype"]),
            file=file,
            start=8 + header_bytes + entry["data_offsets"][0],
        )
        for name, entry in entries.items()
    ]
