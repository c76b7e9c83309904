"""What this machine, or the container in it, has to give."""

import math
import os
from pathlib import Path

import psutil
import torch

from rollout.protocol.errors import StartupError

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(name: str) -> list[int]:
    file = _CGROUP / name
    words = file.read_text().split() if file.exists() else []
    return [int(word) for word in words if word.isdigit()] if "max" not in words else []


def usable_cores() -> int:
    """Physical cores: a second thread on one adds nothing to kernels that fill its vector units."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    if quota := _cgroup_numbers("cpu.max"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return int(cores)


def free_bytes(device: torch.device, ranks: int) -> int:
    """For one rank."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(min([psutil.virtual_memory().available, *_cgroup_numbers("memory.max")])) // ranks


def rank_device(wanted: str, rank: int, ranks: int) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    first, visible = int(wanted.partition(":")[2] or 0), torch.cuda.device_count()
    if first + ranks > visible:
        raise StartupError(
            f"device={wanted!r} with tp_size={ranks} needs {first + ranks} GPUs, but torch sees {visible}"
        )
    return torch.device("cuda", first + rank)
