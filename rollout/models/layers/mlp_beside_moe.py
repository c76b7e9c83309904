"""Gemma 4's dense MLP and routed experts, which run side by side."""

from torch import Tensor

from rollout.kernels.specs import Norm
from rollout.models.base import ForwardContext, Model
from rollout.models.layers.mlp import DenseMlp
from rollout.models.layers.moe import MoEBlock

_NORMS = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")


class MlpBesideMoE:
    """Adds up the normalised outputs of a dense MLP and of a MoE block.

    A norm needs whole values, so this block all-reduces both outputs itself, and its own is the same on every rank.
    The router and the experts each have a norm of their own on the residual. `hidden_states` is for the MLP alone.
    """

    def __init__(self, model: Model, prefix: str, mlp: DenseMlp, moe: MoEBlock) -> None:
        hidden_size = model.config.hidden_size
        self._prefix = prefix
        self._config = model.config
        self._mlp = mlp
        self._moe = moe
        for norm in _NORMS:
            model.layout.add(f"{prefix}.{norm}", f"{prefix}.{norm}.weight", (hidden_size,))
        model.layout.add(f"{prefix}.router.scale", f"{prefix}.router.scale", (hidden_size,))
        model.add_buffers(router_input=hidden_size, moe_output=hidden_size)

    def forward(self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor) -> None:
        rows = ctx.batch.rows
        eps = self._config.rms_norm_eps
        before_moe, after_mlp, after_moe = (Norm(ctx.weights[f"{self._prefix}.{norm}"], eps) for norm in _NORMS)
        router_norm = Norm(ctx.weights[f"{self._prefix}.router.scale"], eps, scale=self._config.hidden_size**-0.5)
        residual = ctx.buffers["residual"]  # [tokens, hidden_size], as are the next two
        router_input = ctx.buffers["router_input"]
        moe_output = ctx.buffers["moe_output"]

        self._mlp.forward(ctx, hidden_states, out)
        ctx.all_reduce(out)
        ctx.ops.rms_norm(rows, out, after_mlp, out)

        ctx.ops.rms_norm(rows, residual, router_norm, router_input)
        ctx.ops.rms_norm(rows, residual, before_moe, hidden_states)
        self._moe.forward(ctx, hidden_states, moe_output, router_input)
        ctx.all_reduce(moe_output)
        ctx.ops.rms_norm(rows, out, None, None, moe_output, after_moe)
