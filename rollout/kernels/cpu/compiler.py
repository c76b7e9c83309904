"""Compiles kernels to C functions on first use, and keeps the machine code on disk."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numba
import torch
from numba import types
from numba.core.ccallback import CFunc

from rollout.kernels.cpu.simd import Pointer
from rollout.kernels.numba_cache import KernelCache

_POINTERS = {
    "Floats": "float32",
    "Doubles": "float64",
    "Bytes": "uint8",
    "Shorts": "int16",
    "Ints": "int32",
    "Longs": "int64",
}
_OPTIONS = {"error_model": "numpy", "_nrt": False}

_Decorator = Callable[[Callable[..., Any]], Any]

# Both mark a function that only kernels call. A helper is compiled by itself, and LLVM may or may not inline it.
# An inlined function is pasted into its caller before compilation, so it costs no call.
helper: _Decorator = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
inlined: _Decorator = numba.njit(inline="always", **_OPTIONS)


@functools.cache
def compiled(
    kernel: Callable[..., None], stored: torch.dtype | None = None, incoming: torch.dtype | None = None
) -> CFunc:
    """Returns `kernel` as a C function whose arguments are 64-bit integers and pointers, typed by its annotations.

    `stored` is the dtype behind the annotation `Stored`, and `incoming` that behind `Incoming` or `Computed`.
    """
    variant = {"Stored": str(stored).removeprefix("torch."), "Incoming": str(incoming).removeprefix("torch.")}
    formats = _POINTERS | variant | {"Computed": variant["Incoming"]}
    annotations = [parameter.annotation for parameter in inspect.signature(kernel).parameters.values()]
    arguments = tuple(types.int64 if name == "int" else Pointer(formats[name]) for name in annotations)
    function: Any = CFunc(kernel, (arguments, types.void), locals={}, options=dict(_OPTIONS))
    function._cache = KernelCache("-".join([kernel.__module__, kernel.__qualname__, *variant.values()]))
    function.compile()
    return function
