"""The `ipc` transport: a few buckets that an engine rank owns and a trainer maps once.

They are an anonymous memory file, so nothing is left behind by a crash and the size of /dev/shm does not matter.
Only processes of the same user can open it.
"""

import mmap
import os
import secrets

import torch
from torch import Tensor

from rollout.protocol.commands import Ring
from rollout.protocol.errors import SyncError

SLOTS = 3


def _map(fd: int) -> Tensor:
    mapping = mmap.mmap(fd, 0, flags=mmap.MAP_SHARED)
    return torch.frombuffer(mapping, dtype=torch.uint8).view(SLOTS, -1)


class OwnedRing:
    def __init__(self, bucket_bytes: int) -> None:
        name = f"rollout-ring-{secrets.token_hex(8)}"
        self.address = Ring(os.getpid(), os.memfd_create(name), name)
        os.ftruncate(self.address.fd, SLOTS * bucket_bytes)
        self.buckets = _map(self.address.fd)

    def close(self) -> None:
        os.close(self.address.fd)


def map_ring(ring: Ring) -> Tensor:
    """The buckets, as uint8 [SLOTS, bytes]."""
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
            "Use transport='broadcast' or 'http'"
        ) from error
