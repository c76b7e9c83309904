"""Weights from a folder of safetensors, or from a seed."""

import itertools
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from rollout.protocol.errors import SyncError
from rollout.weights.layout import parse_dtype
from rollout.weights.store import Transaction

_CHUNK_VALUES = 8 << 20
_STORED_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_INDEX = "model.safetensors.index.json"


def _row_chunks(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    step = max(64, _CHUNK_VALUES // math.prod(shape[1:]) // 64 * 64)
    return ((start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or failing those every safetensors file."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (folder / _INDEX).is_file():
        return [
            folder / name for name in sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        ]
    return sorted(folder.glob("*.safetensors"))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._tensors: list[tuple[Path, str, tuple[int, ...], torch.dtype]] = []
        try:
            for file in checkpoint_files(folder):
                with safe_open(file, "pt") as opened:
                    for name in opened.offset_keys():
                        if not name.endswith("rotary_emb.inv_freq"):  # old checkpoints store it; the config decides
                            stored = opened.get_slice(name)
                            dtype = parse_dtype(name, _STORED_DTYPES.get(stored.get_dtype(), stored.get_dtype()))
                            self._tensors.append((file, name, tuple(stored.get_shape()), dtype))
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise SyncError(f"The checkpoint in {folder} cannot be read: {error}") from error
        if not self._tensors:
            raise SyncError(f"{folder} has no safetensors files" if folder.is_dir() else f"{folder} is not a folder")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of most values. A config often names another."""
        values: Counter[torch.dtype] = Counter()
        for _, _, shape, dtype in self._tensors:
            values[dtype] += math.prod(shape)
        return values.most_common(1)[0][0]

    def load(self, transaction: Transaction) -> Iterator[None]:
        """Writes the tensors in the order of the files, and yields after each chunk."""
        transaction.ledger.admit(((name, shape, 0, None) for _, name, shape, _ in self._tensors), complete=True)
        for file, tensors in itertools.groupby(self._tensors, lambda tensor: tensor[0]):
            with safe_open(file, "pt") as opened:
                for _, name, shape, _ in tensors:
                    for start, stop in _row_chunks(shape):
                        transaction.write(name, start, opened.get_slice(name)[start:stop])
                        yield


def load_random(transaction: Transaction, device: torch.device) -> Iterator[None]:
    """Weights of a sensible scale that depend only on their names, so every rank makes the same."""
    shapes = transaction.ledger.schema.shapes
    transaction.ledger.admit((name, shape, 0, None) for name, shape in shapes.items())
    for name, shape in shapes.items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        for start, stop in _row_chunks(shape):
            values = torch.empty(stop - start, *shape[1:], device=device).uniform_(-0.035, 0.035, generator=generator)
            transaction.write(name, start, values + 1 if name.endswith("norm.weight") else values)
            yield
