"""Which kernels serve which device. Triton is imported only where it is used."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from rollout.kernels.build_tools import BUILD_TOOLS_REMEDY, missing_build_tools
from rollout.kernels.checked_copy import PlannedCopy, reference_copy, unwrap
from rollout.kernels.cpu import packing
from rollout.kernels.cpu.ops import CpuOps
from rollout.kernels.ops import Ops
from rollout.kernels.reference import ReferenceOps

log = logging.getLogger("rollout")


def ops_for(
    kernels: str,
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    deterministic: bool,
    compute_dtype: torch.dtype = torch.float32,
) -> Ops:
    """Returns the backend that the option `kernels` selects on a device. Only the CPU's takes `compute_dtype`."""
    if kernels == "reference":
        activation_dtype = dtype if device.type == "cuda" else torch.float32
        return ReferenceOps(device, dtype, activation_dtype)
    if kernels == "auto" and device.type == "cpu":
        return CpuOps(dtype, threads, compute_dtype)
    from rollout.kernels.cuda.ops import TritonOps

    return TritonOps(device, dtype, deterministic, flashinfer=kernels == "flashinfer")


class GpuCopier:
    """Makes checked copies with Triton, or with plain torch on a machine where Triton cannot build its launcher."""

    def __init__(self) -> None:
        self._uses_triton = True

    def plan(
        self, like: Tensor, target: Tensor, first_index: int, index_stride: int, device: torch.device
    ) -> PlannedCopy:
        from rollout.kernels.cuda.copying import TritonCopy

        with_triton = TritonCopy(like, target, first_index, index_stride, device)
        return functools.partial(self._copy, with_triton, target, first_index, index_stride)

    def _copy(
        self,
        with_triton: PlannedCopy,
        target: Tensor,
        first_index: int,
        index_stride: int,
        source: Tensor,
        copy_stats: Tensor,
    ) -> None:
        if self._uses_triton:
            try:
                with_triton(source, copy_stats)
                return
            except Exception:  # the tools are looked for only now, since a filled cache can do without them
                missing = missing_build_tools()
                if not missing:
                    raise
                log.warning("Weight syncs will be slower, because Triton lacks %s. %s", missing, BUILD_TOOLS_REMEDY)
                self._uses_triton = False
        reference_copy(source, target, first_index, index_stride, copy_stats)


_gpu_copier = GpuCopier()


def plan_checked_copy(
    like: Tensor, target: Tensor, first_index: int, index_stride: int
) -> tuple[PlannedCopy, torch.device]:
    """Plans a copy of a plain vector, or of rows of a matrix, into a contiguous `target`.

    It also returns the device on which the copy runs and wants its `copy_stats`: a GPU if either tensor is on one.
    """
    if like.is_cpu and target.is_cpu:
        return packing.plan_copy(like, target, first_index, index_stride), like.device
    gpu = like.device if like.is_cuda else target.device
    return _gpu_copier.plan(like, target, first_index, index_stride, gpu), gpu


def checked_copy(
    source: Tensor, target: Tensor, first_index: int, index_stride: int, copy_stats_on: Callable[[torch.device], Tensor]
) -> None:
    """Makes the copy of `plan_checked_copy` once. `copy_stats_on` returns the `copy_stats` on a device."""
    source = unwrap(source)
    copy, device = plan_checked_copy(source, target, first_index, index_stride)
    copy(source, copy_stats_on(device))
