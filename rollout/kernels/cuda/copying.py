"""The checked copy, as one pass on the GPU."""

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.checked_copy import KEY_MULTIPLIER, KEY_PERIOD_BITS, MIX_MULTIPLIER
from rollout.kernels.cuda.cache import tolerant_cache

_KEY_MULTIPLIER = tl.constexpr(KEY_MULTIPLIER)
_MIX_MULTIPLIER = tl.constexpr(MIX_MULTIPLIER)
_KEY_PERIOD_BITS = tl.constexpr(KEY_PERIOD_BITS)
_ROWS = 16  # of the block that one program copies
_COLUMNS = 512


@triton.jit
def _checksum(bits: tl.tensor, first_indices: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Returns a block's part of the checksum that `kernels.checked_copy` defines, given each row's first index."""
    # A GPU has no 64-bit arithmetic of its own, so each index is split into a period and a place in it.
    mix_multiplier = tl.full((), _MIX_MULTIPLIER, tl.uint32)
    first_periods = (first_indices >> _KEY_PERIOD_BITS).to(tl.uint32)
    places = (first_indices & (2**_KEY_PERIOD_BITS - 1)).to(tl.uint32) + columns.to(tl.uint32)
    keys = (2 * places + 1) * tl.full((), _KEY_MULTIPLIER, tl.uint32)
    salts = (first_periods + (places >> _KEY_PERIOD_BITS)) * mix_multiplier
    mixed = bits ^ keys ^ salts
    mixed = (mixed ^ (mixed >> 16)) * mix_multiplier
    mixed = tl.where(inside, mixed ^ (mixed >> 15), 0)
    return tl.sum(mixed.to(tl.uint64) * keys.to(tl.uint64))


@triton.jit(do_not_specialize=["num_rows", "first_index", "index_stride"])
def checked_copy(
    source: tl.tensor,
    stride: tl.tensor,
    target: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    first_index: tl.tensor,
    index_stride: tl.tensor,
    copy_stats: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Casts `source` [num_rows, width] into the contiguous `target`, and adds to `copy_stats` [3].

    Those are the checksum, a flag for values that are not finite, and one for rounding. source[r, c] has the logical
    index first_index + r * index_stride + c.
    """
    # The grid has one axis, because CUDA's other two end at 65,535, which a long vector passes.
    column_blocks = tl.cdiv(width, COLUMNS)
    first_column = tl.program_id(0) % column_blocks * COLUMNS
    row = (tl.program_id(0) // column_blocks * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (columns < width - first_column)  # [ROWS, COLUMNS]
    values = tl.load(source + row * stride + first_column + columns, mask=inside, other=0.0)
    stored = values
    if values.dtype != target.dtype.element_ty:
        stored = values.to(tl.float32).to(target.dtype.element_ty)
        if tl.max((stored.to(tl.float32) != values).to(tl.int32)):
            tl.atomic_add(copy_stats + 2, 1, sem="relaxed")
    tl.store(target + row * width + first_column + columns, stored, mask=inside)

    if stored.dtype == tl.float32:
        bits = stored.to(tl.uint32, bitcast=True)
    else:
        bits = stored.to(tl.uint16, bitcast=True).to(tl.uint32)
    checksum = _checksum(bits, first_index + row * index_stride + first_column, columns, inside)
    tl.atomic_add(copy_stats, checksum.to(tl.int64, bitcast=True), sem="relaxed")
    if tl.sum(stored.to(tl.float32) * 0) != 0:  # only a finite value times 0 is 0
        tl.atomic_add(copy_stats + 1, 1, sem="relaxed")


class TritonCopy:
    """A `PlannedCopy` that is queued on the current stream of `device`. Either tensor may be elsewhere.

    It keeps its target, but not the source that it was planned for.
    """

    __slots__ = (
        "_arguments",
        "_device",
        "_has_run",
        "_is_source_ready",
        "_is_target_here",
        "_launch",
        "_stride",
        "_target",
    )

    def __init__(self, like: Tensor, target: Tensor, first_index: int, index_stride: int, device: torch.device) -> None:
        num_rows, width = (1, *like.shape)[-2:]  # a vector is one row
        self._device = device
        self._target = target
        self._is_target_here = target.device == device
        self._is_source_ready = like.device == device and like.stride(-1) == 1
        self._stride = like.stride(0) if self._is_source_ready and like.dim() > 1 else width
        self._arguments = (num_rows, width, first_index, index_stride)
        self._launch = checked_copy[(triton.cdiv(num_rows, _ROWS) * triton.cdiv(width, _COLUMNS),)]
        self._has_run = False

    def __call__(self, source: Tensor, copy_stats: Tensor) -> None:
        device = self._device
        if self._has_run and (device.type != "cuda" or device.index == torch.cuda.current_device()):
            self._queue(source, copy_stats)
            return
        on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with tolerant_cache(), on_device:  # a first launch may compile
            self._queue(source, copy_stats)
        self._has_run = True

    def _queue(self, source: Tensor, copy_stats: Tensor) -> None:
        if not self._is_source_ready:
            source = source.to(self._device).contiguous()
        stored = self._target if self._is_target_here else torch.empty_like(self._target, device=self._device)
        self._launch(source, self._stride, stored, *self._arguments, copy_stats, _ROWS, _COLUMNS, num_warps=8)
        if not self._is_target_here:
            self._target.copy_(stored)


def copy(source: Tensor, target: Tensor, first_index: int, index_stride: int, copy_stats: Tensor) -> None:
    """Queues a checked copy on the current stream of the device of `copy_stats`. Either tensor may be elsewhere."""
    TritonCopy(source, target, first_index, index_stride, copy_stats.device)(source, copy_stats)
