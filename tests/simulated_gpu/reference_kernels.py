"""Puts the reference ops in place of the interpreted kernels, to test all that is around them quickly, with no graphs.

This is the only file of the simulation that knows the product's modules.
"""

from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from rollout.kernels import reference
from rollout.kernels.checked_copy import reference_copy
from rollout.kernels.cuda import ops as triton_ops
from simulated_gpu import triton_launch
from simulated_gpu.devices import CPU, tensors_in
from simulated_gpu.streams import enqueue


class _ReferenceKernels(reference.PlainLayout):
    """Runs each reference op as one kernel, so the waits within it hide no missing wait of the product's."""

    write_rows = triton_ops.TritonOps.write_rows

    def __init__(self, device, dtype, deterministic, flashinfer=False):
        super().__init__(device, dtype, dtype)
        self.host_ops = reference.ReferenceOps(CPU, dtype, dtype)


def _as_kernel(name):
    def launch(ops, *arguments, **keywords):
        operands = tree_map_only(reference.Weight, lambda weight: weight.data, (arguments, keywords))
        enqueue(name, tensors_in(operands), lambda: getattr(ops.host_ops, name)(*arguments, **keywords))

    return launch


def _in_float64(function):
    """Widens a function, so that the size of the batch does not change the bits of its float32 result."""

    def widen(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    def call(x, *arguments, **keywords):
        return function(x.double(), *map(widen, arguments), **keywords).to(x.dtype)

    return call


def _checked_copy(source, stride, target, rows, width, first_index, index_stride, copy_stats, *block_shape):
    reference_copy(source, target, first_index, index_stride, copy_stats)


def install():
    kernels = {name: _as_kernel(name) for name in _ReferenceKernels.__abstractmethods__}
    triton_ops.TritonOps = type("ReferenceKernels", (_ReferenceKernels,), kernels)
    triton_launch.stand_ins["checked_copy"] = _checked_copy
    names = ("linear", "scaled_dot_product_attention", "rms_norm", "silu")
    reference.functional = SimpleNamespace(**{name: _in_float64(getattr(torch.nn.functional, name)) for name in names})
