"""Gemma 4's per-layer embeddings (PLE): a small input of its own for each layer, and the block that reads it."""

from torch import Tensor

from rollout.kernels.specs import Norm
from rollout.models.base import ForwardContext, Model
from rollout.models.config import PerLayerEmbeddingConfig
from rollout.models.layers.embedding import Embedding

_TABLE = "model.embed_tokens_per_layer.weight"
_PROJECTION = "model.per_layer_model_projection"
_NORM = "model.per_layer_projection_norm"
_HALF_VARIANCE = 2**-0.5  # the scale of each of the two terms of an input


class PerLayerEmbedding:
    """Fills the buffer "per_layer_inputs", which is [tokens, num_layers * size].

    An input is the sum of a row of a second table, which is split over the ranks, and of a normalised projection of
    the token's embedding, which every rank computes.
    """

    def __init__(self, model: Model, sizes: PerLayerEmbeddingConfig) -> None:
        config = model.config
        width = config.num_layers * sizes.size
        self._eps = config.rms_norm_eps * config.hidden_size  # as if the projection were divided by sqrt(hidden_size)
        self._table = Embedding(model, "per_layer_embedding", _TABLE, (sizes.vocab_size, width), sizes.size**0.5)
        model.add_linear(_PROJECTION, f"{_PROJECTION}.weight", (width, config.hidden_size))
        model.layout.add(_NORM, f"{_NORM}.weight", (sizes.size,))
        model.add_buffers(per_layer_inputs=width, per_layer_projection=width)

    def forward(self, ctx: ForwardContext, embeddings: Tensor) -> None:
        inputs = ctx.buffers["per_layer_inputs"]
        self._table.forward(ctx, inputs, _HALF_VARIANCE)
        projected = ctx.linear(_PROJECTION, embeddings, ctx.buffers["per_layer_projection"])
        norm = Norm(ctx.weights[_NORM], self._eps, scale=_HALF_VARIANCE)  # of each layer's columns by themselves
        ctx.ops.rms_norm(ctx.batch.rows, inputs, None, None, projected, norm)


class PerLayerInputBlock:
    """Gates one layer's input by the residual, and projects it. It is small, so every rank computes all of it."""

    def __init__(self, model: Model, prefix: str, size: int, layer_index: int) -> None:
        hidden_size = model.config.hidden_size
        self._activation = model.config.activation
        self._gate = f"{prefix}.per_layer_input_gate"
        self._projection = f"{prefix}.per_layer_projection"
        self._columns = slice(layer_index * size, (layer_index + 1) * size)
        model.add_linear(self._gate, f"{self._gate}.weight", (size, hidden_size))
        model.add_linear(self._projection, f"{self._projection}.weight", (hidden_size, size))
        model.add_buffers(per_layer_gate=size, per_layer_gated=size)

    def forward(self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor) -> None:
        gate = ctx.linear(self._gate, hidden_states, ctx.buffers["per_layer_gate"])  # [tokens, size]
        layer_input = ctx.buffers["per_layer_inputs"][:, self._columns]
        gated = ctx.buffers["per_layer_gated"]
        ctx.ops.gated_activation(ctx.batch.rows, self._activation, gate, layer_input, gated)
        ctx.linear(self._projection, gated, out)
