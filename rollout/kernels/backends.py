"""Which kernels serve which device. Triton is imported only where it is used."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.kernels.checked_copy import is_wrapper
from rollout.kernels.cpu import packing
from rollout.kernels.cpu.ops import CpuOps
from rollout.kernels.interface import Ops
from rollout.kernels.reference import ReferenceOps


def ops_for(kernels: str, device: torch.device, dtype: torch.dtype, threads: int, deterministic: bool) -> Ops:
    if kernels == "reference":
        return ReferenceOps(device, dtype, dtype if device.type == "cuda" else torch.float32)
    if kernels == "auto" and device.type == "cpu":
        return CpuOps(dtype, threads)
    from rollout.kernels.cuda.ops import TritonOps

    return TritonOps(device, dtype, deterministic, flashinfer=kernels == "flashinfer")


def checked_copy(
    source: Tensor, target: Tensor, first_index: int, index_stride: int, tally_on: Callable[[torch.device], Tensor]
) -> None:
    """Copies a vector, or rows of a matrix, into a contiguous `target`. It runs on a GPU if either is on one."""
    if is_wrapper(source):
        source = torch.empty(source.shape, dtype=source.dtype, device=source.device).copy_(source)
    if source.is_cpu and target.is_cpu:
        packing.copy(source, target, first_index, index_stride, tally_on(source.device))
    else:
        from rollout.kernels.cuda import copying

        copying.copy(source, target, first_index, index_stride, tally_on((source if source.is_cuda else target).device))
