"""Lets several micro-batches share one call of a module that works on each token by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.models.hf_backend.lockstep import Lockstep


def sharing(forward: Callable[..., Any], order: int, lockstep: Lockstep) -> Callable[..., Any]:
    """Returns a module's `forward`, which first waits for the other micro-batches. Its inputs are [..., width]."""

    def call_once(calls: list[tuple[Tensor, ...]]) -> Sequence[Any]:
        if len(calls) == 1:
            return [forward(*calls[0])]
        leading_shapes = [inputs[0].shape[:-1] for inputs in calls]
        is_sequence = len(leading_shapes[0]) > 1
        joined = [torch.cat([x.flatten(0, -2) for x in column]) for column in zip(*calls, strict=True)]
        output = forward(*(x[None] if is_sequence else x for x in joined))
        if isinstance(output, Tensor):
            return _split(output, leading_shapes)
        return list(zip(*(_split(each, leading_shapes) for each in output), strict=True))

    def shared_forward(*inputs: Tensor, **keywords: Any) -> Any:
        if keywords or not lockstep.can_wait:
            return forward(*inputs, **keywords)
        return lockstep.meet(order, call_once, inputs)

    return shared_forward


def _split(output: Tensor | None, leading_shapes: Sequence[torch.Size]) -> Sequence[Tensor | None]:
    """Gives each call its rows of an output, which is [1, rows, ...] or [rows, ...]."""
    if output is None:
        return [None] * len(leading_shapes)
    sizes = [shape.numel() for shape in leading_shapes]
    if output.shape[:2] != (1, sum(sizes)):
        return output.split(sizes)
    parts = output[0].split(sizes)
    return [part.unflatten(0, shape) for part, shape in zip(parts, leading_shapes, strict=True)]
