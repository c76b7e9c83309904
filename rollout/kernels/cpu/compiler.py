"""Compiles kernels to C functions on first use, and keeps the machine code on disk."""

import functools
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types

from rollout.kernels.cpu.simd import Pointer
from rollout.kernels.cpu.target import FEATURES

_POINTERS = {"Floats": "float32", "Doubles": "float64", "Bytes": "uint8", "Ints": "int32", "Longs": "int64"}
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_compiling = threading.Lock()

helper: Callable[[Callable[..., Any]], Any] = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


@functools.cache
def _cache_folder() -> Path:
    """Named after every source, since Numba itself notices only changes to the file of the outermost function."""
    digest = hashlib.sha256(f"{FEATURES} {numba.config.CPU_NAME} {numba.__version__}".encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "rollout" / "kernels" / digest.hexdigest()[:16]


@functools.cache
def compiled(
    kernel: Callable[..., None], stored: torch.dtype | None = None, incoming: torch.dtype | None = None
) -> Any:
    """`kernel` as a C function whose arguments are 64-bit integers and pointers, typed by its annotations."""
    variant = {"Stored": str(stored).removeprefix("torch."), "Incoming": str(incoming).removeprefix("torch.")}
    formats = _POINTERS | variant
    annotations = [parameter.annotation for parameter in inspect.signature(kernel).parameters.values()]
    signature = types.void(*(types.int64 if name == "int" else Pointer(formats[name]) for name in annotations))
    with _compiling:
        # A folder for each variant: processes that add different variants to one Numba index can mix them up.
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_cache_folder() / "-".join(variant.values()))
        try:
            return numba.cfunc(signature, cache=True, **_OPTIONS)(kernel)
        finally:
            numba.config.CACHE_DIR = users_folder
