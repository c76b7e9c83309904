"""Adjusts Mamba-2 layers for generation. The self-check compares the result with the model as it was built."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# The scan gives the same results with any size of chunk, and pads even the shortest run to a whole one.
_MAX_CHUNK = 32
_NO_LIMIT = (0.0, math.inf)


def adjust_mamba2_layers(model: nn.Module, undo: ExitStack) -> None:
    """Shortens the scan's chunks, and limits the time step of single tokens too, until `undo` is closed."""
    layers: list[Any] = [each for each in model.modules() if hasattr(each, "A_log") and hasattr(each, "chunk_size")]
    for layer in layers:
        undo.callback(setattr, layer, "chunk_size", layer.chunk_size)
        layer.chunk_size = min(layer.chunk_size, _MAX_CHUNK)
        limit = tuple(getattr(layer, "time_step_limit", None) or _NO_LIMIT)
        if limit != _NO_LIMIT and not hasattr(layer, "mup_vector"):  # Falcon-H1 scales the projection afterwards
            bounds = torch.tensor(limit, dtype=torch.float64).expm1().log().tolist()  # the inverse of softplus
            undo.enter_context(layer.in_proj.register_forward_hook(partial(_limit_time_step, layer, *bounds)))


def _limit_time_step(layer: Any, low: float, high: float, _: nn.Module, __: Any, projected: Tensor) -> None:
    """Applies `time_step_limit` before the softplus. transformers applies it in the scan, but not to a lone token."""
    dt = projected[..., -len(layer.dt_bias) :]
    dt.clamp_((low - layer.dt_bias).to(dt.dtype), (high - layer.dt_bias).to(dt.dtype))
