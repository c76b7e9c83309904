"""A table of token embeddings."""

import functools

import torch
from torch import Tensor

from rollout.models.base import ForwardContext, Model


@functools.cache
def _rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=dtype).item()


class Embedding:
    """Looks the step's tokens up in the checkpoint's table `name`, whose rows are split over the ranks."""

    def __init__(self, model: Model, parameter: str, name: str, shape: tuple[int, int], scale: float) -> None:
        self.rows = model.shard.part(shape[0])
        self._parameter = parameter
        self._scale = scale
        self._placeholders = model.config.placeholders
        model.layout.add(parameter, name, shape, self.rows)

    def forward(self, ctx: ForwardContext, out: Tensor, factor: float = 1.0) -> None:
        """Writes the whole embeddings, times the table's scale and `factor`, to `out`: [tokens, width]."""
        scale = _rounded(self._scale, out.dtype)  # transformers rounds it too, in bfloat16 by 0.2%
        table = ctx.weights[self._parameter]
        ctx.ops.embed(ctx.batch, table, self.rows.start, out, scale * factor, self._placeholders)
        ctx.all_reduce(out)
