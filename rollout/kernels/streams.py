"""A thread's CUDA stream. On CPU these do nothing."""

import torch


def take_own_stream(device: torch.device) -> None:
    """From now on this thread's work does not queue behind that of the others."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))


def wait_for_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
