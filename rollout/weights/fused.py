"""Splits fused tensors, such as a `qkv_proj` or packed experts, into the tensors that the schema names."""

import math
import re
from collections.abc import Iterator

from torch import Tensor

from rollout.protocol.errors import SyncError
from rollout.protocol.sync_commands import Schema


def parts_of(schema: Schema, name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...], int]]:
    """Yields the name and shape of each part of a tensor, and how many values come before that part.

    A tensor that is not fused is its own only part, even if its name is unknown. One that the schema ignores has none.
    """
    name = schema.own_name(name)
    fused = schema.wholes.get(name)
    if fused is None:
        if name in schema.shapes or not any(re.search(pattern, name) for pattern in schema.ignored):
            yield name, shape, 0
        return
    if shape != fused.shape:
        raise SyncError(f"Misshapen tensors: {name} (got {list(shape)}, expected {list(fused.shape)})")
    start = 0
    for part in fused.parts:
        yield part, schema.shapes[part], start
        start += math.prod(schema.shapes[part])


def cut_tensor(tensor: Tensor, shape: tuple[int, ...], start: int) -> Tensor:
    """Returns the vector or matrix of `shape` that begins `start` values into `tensor`."""
    if shape == tensor.shape:
        return tensor
    tensor = tensor.contiguous()
    # This makes a single view, which matters because packed experts have thousands of parts.
    return tensor.as_strided(shape, (*shape[1:], 1), int(tensor.storage_offset()) + start)


def split_tensor(schema: Schema, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and values of each part of a plain tensor."""
    if name in schema.wholes:
        tensor = tensor.contiguous()  # once, and not for each part
    for part, shape, start in parts_of(schema, name, tuple(tensor.shape)):
        yield part, cut_tensor(tensor, shape, start)
