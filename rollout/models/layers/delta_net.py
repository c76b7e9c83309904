"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next."""

from torch import Tensor

from rollout.kernels.delta_net import DeltaNetSpec, DeltaNetWeights
from rollout.models.base import ForwardContext, Model
from rollout.protocol.sync_commands import Whole

_SMALL_WEIGHTS = ("conv1d", "A_log", "dt_bias", "norm")  # in the order of `DeltaNetWeights`


class GatedDeltaNet:
    """Mixes tokens through a short convolution and a recurrent state. Its key heads are split over the ranks.

    All its input projections are one parameter. They keep the checkpoint's order of rows, which the op is told of.
    """

    def __init__(self, model: Model, prefix: str, spec: DeltaNetSpec) -> None:
        self._prefix = prefix
        self._eps = model.config.rms_norm_eps
        self._spec = model.shard.delta_net(spec)
        self._add_projections(model, spec)
        self._add_small_weights(model, spec)

        model.add_state(f"{prefix}.conv_state", self._spec.conv_state_shape)
        model.add_state(f"{prefix}.recurrent_state", self._spec.recurrent_state_shape)
        model.add_buffers(
            qkv=self._spec.projected_width,
            attn_output=self._spec.value_dim,
            delta_net_workspace=self._spec.workspace_width,
        )

    def _add_projections(self, model: Model, spec: DeltaNetSpec) -> None:
        prefix = self._prefix
        hidden_size = model.config.hidden_size
        if spec.interleaved:
            sizes = {"qkvz.weight": spec.conv_dim + spec.value_dim, "ba.weight": 2 * spec.num_value_heads}
        else:
            sizes = {f"qkv.weight[{part}]": size for part, size in _qkv_sizes(spec).items()}
            parts = [f"{prefix}.in_proj_{name}" for name in sizes]
            model.layout.wholes[f"{prefix}.in_proj_qkv.weight"] = Whole((spec.conv_dim, hidden_size), parts)
            sizes |= {"z.weight": spec.value_dim, "b.weight": spec.num_value_heads, "a.weight": spec.num_value_heads}
        for name, size in sizes.items():
            rows = model.shard.part(size)
            model.add_linear(f"{prefix}.in_proj", f"{prefix}.in_proj_{name}", (size, hidden_size), rows)
        out_proj = f"{prefix}.out_proj"
        columns = model.shard.part(spec.value_dim)
        model.add_linear(out_proj, f"{out_proj}.weight", (hidden_size, spec.value_dim), columns=columns)

    def _add_small_weights(self, model: Model, spec: DeltaNetSpec) -> None:
        """Declares them in float32, which checkpoints keep some of them in whatever the model's dtype is."""
        prefix = self._prefix
        layout = model.layout
        conv = f"{prefix}.conv1d"
        sizes = {f"{conv}.weight[{part}]": size * spec.conv_kernel_size for part, size in _qkv_sizes(spec).items()}
        layout.wholes[f"{conv}.weight"] = Whole((spec.conv_dim, 1, spec.conv_kernel_size), list(sizes))
        for name, size in sizes.items():
            layout.add(conv, name, (size,), model.shard.part(size))
        for name in (f"{prefix}.A_log", f"{prefix}.dt_bias"):
            layout.add(name, name, (spec.num_value_heads,), model.shard.part(spec.num_value_heads))
        layout.add(f"{prefix}.norm", f"{prefix}.norm.weight", (spec.value_head_dim,))
        for name in _SMALL_WEIGHTS:
            layout.precisions[f"{prefix}.{name}"] = "float32"

    def forward(self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor) -> None:
        prefix = self._prefix
        spec = self._spec
        projected = ctx.linear(f"{prefix}.in_proj", hidden_states, ctx.buffers["qkv"])  # [tokens, projected_width]
        weights = DeltaNetWeights(*(ctx.weights[f"{prefix}.{name}"] for name in _SMALL_WEIGHTS))
        states = (ctx.states[f"{prefix}.conv_state"], ctx.states[f"{prefix}.recurrent_state"])
        workspace = ctx.buffers["delta_net_workspace"]
        mixed = ctx.buffers["attn_output"][:, : spec.value_dim]  # [tokens, num_value_heads * value_head_dim]
        ctx.ops.gated_delta_net(ctx.batch, spec, projected, weights, self._eps, *states, workspace, mixed)
        ctx.linear(f"{prefix}.out_proj", mixed, out)


def _qkv_sizes(spec: DeltaNetSpec) -> dict[str, int]:
    return {"q": spec.key_dim, "k": spec.key_dim, "v": spec.value_dim}
