"""Process groups of our own. torch.distributed's registry never hears of them, so a trainer's are left alone."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def interface_towards(host: str) -> str:
    """The local address from which `host` is reached. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def device_id(device: torch.device) -> str | None:
    """Names a GPU in the same way for all processes, whichever GPUs they see."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def join_group(store: dist.Store, rank: int, size: int, device: torch.device, address: str, timeout: float) -> Any:
    """A gloo group bound to `address`, or for a GPU an NCCL group."""
    backend: Any = dist.ProcessGroupGloo if device.type == "cpu" else dist.ProcessGroupNCCL
    options = backend._Options() if device.type == "cpu" else backend.Options()
    options._timeout = timedelta(seconds=timeout)
    if device.type == "cpu":
        options._devices, options._threads = [backend.create_device(hostname=address)], 1
        return backend(store, rank, size, options)
    # By default NCCL's watchdog ends the process on an error. Mode 2 aborts only the communicator. It is read here.
    setting = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    users_value, os.environ[setting] = os.environ.get(setting), "2"
    try:
        return backend(store, rank, size, options)
    finally:
        del os.environ[setting]
        if users_value is not None:
            os.environ[setting] = users_value
