"""An engine rank in a group that a trainer has made with plain torch, and that broadcasts whole tensors."""

import asyncio
import math
from collections.abc import AsyncIterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.kernels.streams import wait_for_stream
from rollout.protocol.commands import Announced, Rendezvous
from rollout.protocol.errors import SyncError
from rollout.weights.broadcast import broken_group, way_to_trainer
from rollout.weights.groups import GroupThread

_MOST_BYTES = 64 << 30  # in one broadcast


def _bytes_of(tensor: Announced) -> int:
    if not isinstance(dtype := vars(torch).get(tensor.dtype), torch.dtype):
        raise SyncError(f"{tensor.name} has dtype {tensor.dtype!r:.40}, which torch does not know")
    return math.prod(tensor.shape) * dtype.itemsize


class NamedGroup:
    def __init__(self, name: str, rendezvous: Rendezvous, rank: int, device: torch.device, timeout: float) -> None:
        prefixes = (name, f"{name}/", "cuda/" if rendezvous.backend == "nccl" else "cpu/")  # as torch nests its stores
        join, self._device = way_to_trainer(rendezvous, rank, device, timeout, prefixes)
        self._thread = GroupThread(join, self._device, timeout, partial(broken_group, f"Engine rank {rank}"))
        self.joined = self._thread.joined

    async def receive(self, tensors: list[Announced], flattened: bool) -> AsyncIterator[tuple[str, Tensor]]:
        """Each lands in memory of its own, which a transfer that is abandoned can then do no harm to."""
        sized = [(tensor, _bytes_of(tensor)) for tensor in tensors]
        for together in [sized] if flattened else ([each] for each in sized):
            sizes = [size for _, size in together]
            if sum(sizes) > _MOST_BYTES:
                raise SyncError(f"One broadcast may hold at most {_MOST_BYTES} bytes, not {sum(sizes)}")
            for (tensor, _), data in zip(together, (await self._bytes(sum(sizes))).split(sizes), strict=False):
                dtype = getattr(torch, tensor.dtype)
                aligned = data.clone() if data.storage_offset() % dtype.itemsize else data
                wait_for_stream(self._device)  # another stream reads it
                yield tensor.name, aligned.view(dtype).view(tensor.shape)

    async def _bytes(self, size: int) -> Tensor:
        try:
            data = torch.empty(size, dtype=torch.uint8, device=self._device)
        except RuntimeError as error:
            raise SyncError(f"The engine has no room for a broadcast of {size} bytes") from error
        wait_for_stream(self._device)  # another stream receives into it
        await asyncio.wrap_future(self._thread.run(lambda group: group.broadcast([data], dist.BroadcastOptions())))
        return data

    def close(self) -> None:
        self._thread.close()
