"""Which kernels serve which device."""

import torch
from torch import Tensor

from rollout.kernels.checked_copy import reference_copy
from rollout.kernels.cpu import packing
from rollout.kernels.cpu.ops import CpuOps
from rollout.kernels.interface import Ops, Tally
from rollout.kernels.reference import ReferenceOps


def ops_for(device: torch.device, dtype: torch.dtype, threads: int) -> Ops:
    return CpuOps(dtype, threads) if device.type == "cpu" else ReferenceOps(device, dtype, dtype)


def checked_copy(source: Tensor, target: Tensor, first_index: int, index_stride: int) -> Tally:
    """Copies a vector, or rows of a matrix, into a contiguous `target` of any dtype on any device."""
    copy = packing.copy if source.is_cpu and target.is_cpu else reference_copy
    return copy(source, target, first_index, index_stride)
