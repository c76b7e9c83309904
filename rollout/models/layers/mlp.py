"""The dense MLP."""

from torch import Tensor

from rollout.models.base import ForwardContext, Model
from rollout.protocol.sync_commands import Whole


class DenseMlp:
    """Computes down_proj(act(gate_proj(x)) * up_proj(x)). The intermediate dimension is split over the ranks."""

    def __init__(self, model: Model, prefix: str, intermediate_size: int) -> None:
        config = model.config
        hidden_size = config.hidden_size
        rows = model.shard.part(intermediate_size)
        self._prefix = prefix
        self._width = len(rows)
        self._activation = config.activation
        self._adds_output_bias = model.shard.rank == 0  # or the all-reduce would count it once for each rank

        if config.has_fused_projections:
            fused_name = f"{prefix}.gate_up_proj.weight"
            names = [f"{fused_name}[gate]", f"{fused_name}[up]"]
            model.layout.wholes[fused_name] = Whole((2 * intermediate_size, hidden_size), names)
        else:
            names = [f"{prefix}.gate_proj.weight", f"{prefix}.up_proj.weight"]
        up_shape = (intermediate_size, hidden_size)
        for name in names:
            model.add_linear(f"{prefix}.gate_up_proj", name, up_shape, rows, bias=config.mlp_bias)
        down_proj = f"{prefix}.down_proj"
        down_shape = (hidden_size, intermediate_size)
        model.add_linear(down_proj, f"{down_proj}.weight", down_shape, columns=rows, bias=config.mlp_bias)
        model.add_buffers(gate_up=2 * self._width, activated=self._width)

    def forward(self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor) -> None:
        prefix = self._prefix
        gate_up = ctx.linear(f"{prefix}.gate_up_proj", hidden_states, ctx.buffers["gate_up"])  # [tokens, 2 * width]
        gate, up = gate_up.chunk(2, dim=1)
        activated = ctx.buffers["activated"][:, : self._width]  # [tokens, width]
        ctx.ops.gated_activation(ctx.batch.rows, self._activation, gate, up, activated)
        ctx.linear(f"{prefix}.down_proj", activated, out, add_bias=self._adds_output_bias)
