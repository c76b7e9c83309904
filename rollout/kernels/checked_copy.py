"""Copies that cast, check and checksum in one pass.

The checksum is the sum, modulo 2**64, of each value's stored bits times an odd 32-bit key made from its
logical index. It therefore adds across shards and does not depend on how the values are fused or packed.
"""

import torch
from torch import Tensor

KEY_MULTIPLIER = 0x9E3779B1
CHECKSUM_MODULUS = 2**64


def is_wrapper(values: Tensor) -> bool:
    """Such a subclass keeps its values in other tensors, so only torch's own ops can read them."""
    return hasattr(values, "__tensor_flatten__")


def as_rows(values: Tensor) -> Tensor:
    """A vector is copied as one row."""
    return values if values.dim() == 2 else values[None]


def reference_copy(source: Tensor, target: Tensor, first_index: int, index_stride: int, tally: Tensor) -> None:
    source = as_rows(source)
    stored = source.to(target.dtype)
    as_rows(target).copy_(stored)
    rows, columns = (torch.arange(size, device=source.device) for size in source.shape)
    index = first_index + rows[:, None] * index_stride + columns
    keys = (2 * index + 1) * KEY_MULTIPLIER & 0xFFFFFFFF
    bits = stored.view(torch.int32 if stored.itemsize == 4 else torch.int16).long() & (256**stored.itemsize - 1)
    tally += torch.stack([(bits * keys).sum(), ~stored.isfinite().all(), (stored.double() != source.double()).any()])
