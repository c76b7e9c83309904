"""gpt-oss's MXFP4 experts in a checkpoint, read as the bfloat16 matrices that a trainer has."""

import functools

import torch
from torch import Tensor

from rollout.kernels.cpu.mxfp4 import BLOCK_VALUES, dequantize_transposed
from rollout.protocol.errors import SyncError
from rollout.sync.checkpoint.stored_tensors import DerivedTensor, FileTensor, StoredTensor


class _StoredBytes(StoredTensor):
    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.uint8


class _Dequantizer:
    """Owns the values of the expert that was read last, which the next one overwrites. One thread at a time runs it."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.bfloat16)  # reused, since new pages cost more than dequantising
        self._held: tuple[str, int] | None = None

    def values(self, blocks: StoredTensor, scales: StoredTensor, expert: int) -> Tensor:
        """Returns one expert's matrix, which is [in_features, out_features]."""
        _, out_features, num_blocks = scales.shape
        values = self._memory.resize_(num_blocks * BLOCK_VALUES, out_features)
        if self._held != (blocks.name, expert):
            rows = range(expert, expert + 1)
            dequantize_transposed(_StoredBytes(*blocks).load(rows)[0], _StoredBytes(*scales).load(rows)[0], values)
            self._held = (blocks.name, expert)
        return values


def with_mxfp4_dequantized(tensors: list[StoredTensor]) -> list[FileTensor]:
    """Replaces the blocks and the scales of each MXFP4 tensor by its experts, under the names of the schema's parts.

    An expert is dequantised when it is read, and its values are valid until the next one is.
    """
    by_name = {stored.name: stored for stored in tensors}
    packed = [name.removesuffix("_blocks") for name in by_name if name.endswith("_proj_blocks")]
    dequantizer = _Dequantizer()
    experts = []
    for name in packed:
        blocks = by_name[f"{name}_blocks"]  # [experts, out_features, num_blocks, 16]
        scales = _checked_scales(blocks, by_name.get(f"{name}_scales"))  # [experts, out_features, num_blocks]
        num_experts, out_features, num_blocks = scales.shape
        for expert in range(num_experts):
            values = functools.partial(dequantizer.values, blocks, scales, expert)
            shape = (num_blocks * BLOCK_VALUES, out_features)
            experts.append(DerivedTensor(f"{name}[{expert}]", shape, "bfloat16", values))
    replaced = {f"{name}_{kind}" for name in packed for kind in ("blocks", "scales")}
    return [*(stored for stored in tensors if stored.name not in replaced), *experts]


def _checked_scales(blocks: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
    if scales is None:
        raise SyncError(f"The checkpoint has {blocks.name} without its scales")
    are_bytes = blocks.dtype == scales.dtype == "U8"
    if not are_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, BLOCK_VALUES // 2):
        raise SyncError(
            f"{blocks.name} is not MXFP4 as gpt-oss has it: it is {blocks.dtype} {list(blocks.shape)}, "
            f"and its scales are {scales.dtype} {list(scales.shape)}"
        )
    return scales
