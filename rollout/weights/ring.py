"""The `ipc` transport: a few buckets that an engine rank owns and a trainer maps once.

On CPU they are an anonymous memory file, so nothing is left behind by a crash, the size of /dev/shm does not
matter, and only the same user can open it. On a GPU they come from the driver, not from torch's allocator.
"""

import functools
import mmap
import os
import secrets

import torch
from torch import Tensor

from rollout.protocol.commands import CudaRing, HostRing, Ring
from rollout.protocol.errors import SyncError
from rollout.weights.groups import device_id

SLOTS = 3
_REMEDY = "Use transport='broadcast' or 'http'"


def _map(fd: int) -> Tensor:
    mapping = mmap.mmap(fd, 0, flags=mmap.MAP_SHARED)
    return torch.frombuffer(mapping, dtype=torch.uint8).view(SLOTS, -1)


@functools.cache
def _cuda_ring(bucket_bytes: int, device: torch.device) -> tuple[Tensor, Ring]:
    """It cannot be freed under a trainer, so all share it. A late write by one fails the next one's checksums."""
    from rollout.kernels.cuda.driver import export_memory

    memory, handle = export_memory(SLOTS * bucket_bytes, device)
    return memory.view(SLOTS, -1), CudaRing(str(device_id(device)), handle, len(memory))


class OwnedRing:
    def __init__(self, bucket_bytes: int, device: torch.device) -> None:
        if device.type == "cuda":
            self.buckets, self.address = _cuda_ring(bucket_bytes, device)
            return
        name = f"rollout-ring-{secrets.token_hex(8)}"
        fd = os.memfd_create(name)
        os.ftruncate(fd, SLOTS * bucket_bytes)
        self.buckets, self.address = _map(fd), HostRing(os.getpid(), fd, name)

    def close(self) -> None:
        if isinstance(self.address, HostRing):
            os.close(self.address.fd)


def _map_cuda_ring(ring: CudaRing) -> Tensor:
    visible = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    if not (device := next((device for device in visible if device_id(device) == ring.device_id), None)):
        raise SyncError(f"transport='ipc' needs the engine's GPU {ring.device_id} to be visible here. {_REMEDY}")
    from rollout.kernels.cuda.driver import import_memory

    try:
        return import_memory(ring.handle, ring.size, device).view(SLOTS, -1)
    except RuntimeError as error:
        raise SyncError(f"The engine's GPU memory cannot be mapped: {error}. {_REMEDY}") from error


def map_ring(ring: Ring) -> Tensor:
    """The buckets, as uint8 [SLOTS, bytes]."""
    if isinstance(ring, CudaRing):
        return _map_cuda_ring(ring)
    path = f"/proc/{ring.pid}/fd/{ring.fd}"
    try:
        # On another host that path, if it exists, is somebody else's file.
        if not os.readlink(path).startswith(f"/memfd:{ring.name}"):
            raise FileNotFoundError(path)
        with open(path, "r+b") as file:
            return _map(file.fileno())
    except OSError as error:
        raise SyncError(
            f"transport='ipc' needs the engine on this host, under this user and in this PID namespace ({error}). "
            + _REMEDY
        ) from error
