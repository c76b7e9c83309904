"""The mixture-of-experts (MoE) block."""

import torch
from torch import Tensor

from rollout.models.base import Buffer, ForwardContext, Model
from rollout.models.config import MoEConfig, MoENames
from rollout.models.layers.experts import Experts
from rollout.models.layers.mlp import DenseMlp
from rollout.protocol.sync_commands import Whole
from rollout.weights.layout import Layout

_LOGITS_ALIGNMENT = 16  # cuBLAS has its fast kernels only for rows that start on aligned addresses


def _add_names_on_disk(layout: Layout, prefix: str, num_experts: int, on_disk: MoENames) -> None:
    """Lets the router's and the experts' weights also arrive under the names that checkpoints have for them."""
    disk_prefix = f"{prefix.rpartition('.')[0]}.{on_disk.mlp}"
    modules = {"gate": "gate"}
    for expert in range(num_experts):
        modules[f"experts.{expert}.gate_proj"] = f"experts.{expert}.{on_disk.gate_proj}"
        modules[f"experts.{expert}.up_proj"] = f"experts.{expert}.{on_disk.up_proj}"
    for expert in range(num_experts):
        modules[f"experts.{expert}.down_proj"] = f"experts.{expert}.{on_disk.down_proj}"
    for module, disk_module in modules.items():
        name = f"{prefix}.{module}.weight"
        layout.wholes[f"{disk_prefix}.{disk_module}.weight"] = Whole(layout.places[name].shape, [name])


class MoEBlock:
    """Routes each token to its `top_k` experts, and sends it through the shared expert if there is one."""

    def __init__(self, model: Model, prefix: str, moe: MoEConfig, layer_index: int) -> None:
        self._router = f"{prefix}.router"
        self._moe = moe
        self._moe_index = moe.layers.index(layer_index)
        num_experts = moe.routing.num_experts
        top_k = moe.routing.top_k
        self._add_router(model, prefix)
        self._experts = Experts(model, f"{prefix}.experts", moe)
        if moe.names_on_disk:
            _add_names_on_disk(model.layout, prefix, num_experts, moe.names_on_disk)
        self._shared_expert = None
        if moe.shared_intermediate_size:
            self._shared_expert = DenseMlp(model, f"{prefix}.{moe.shared_name}", moe.shared_intermediate_size)

        num_logits = num_experts + 1  # the last is the shared expert's gate
        model.add_buffers(
            router_logits=Buffer(num_logits + -num_logits % _LOGITS_ALIGNMENT, dtype=torch.float32),
            routes=Buffer(len(moe.layers) * top_k, dtype=torch.int32),  # every layer's topk_ids, for routing replay
            topk_weights=Buffer(top_k, dtype=torch.float32),
        )

    def _add_router(self, model: Model, prefix: str) -> None:
        moe = self._moe
        router = self._router
        layout = model.layout
        num_experts = moe.routing.num_experts
        hidden_size = model.config.hidden_size
        module = f"{prefix}.{moe.router_name}"
        model.add_linear(router, f"{module}.weight", (num_experts, hidden_size))
        if moe.has_shared_gate:
            model.add_linear(router, f"{prefix}.shared_expert_gate.weight", (1, hidden_size))
        if moe.has_float32_router or moe.routing.has_score_bias:
            layout.precisions[router] = "float32"
        vectors = [  # which `select_experts` takes
            ("score_bias", f"{module}.e_score_correction_bias", moe.routing.has_score_bias),
            ("logit_bias", f"{module}.bias", moe.routing.has_logit_bias),
            ("expert_scales", f"{prefix}.router.per_expert_scale", moe.routing.has_expert_scales),
        ]
        for vector, name, is_used in vectors:
            if is_used:
                layout.add(f"{router}.{vector}", name, (num_experts,))
                layout.precisions[f"{router}.{vector}"] = "float32"

    def forward(
        self, ctx: ForwardContext, hidden_states: Tensor, out: Tensor, router_input: Tensor | None = None
    ) -> None:
        """The router reads `router_input` if that is given, and otherwise what the experts read."""
        spec = self._moe.routing
        if router_input is None:
            router_input = hidden_states
        logits = ctx.linear(self._router, router_input, ctx.buffers["router_logits"])
        router_logits = logits[:, : spec.num_experts]  # [tokens, num_experts]
        score_bias = ctx.weights.get(f"{self._router}.score_bias")  # [num_experts], as are the next two
        logit_bias = ctx.weights.get(f"{self._router}.logit_bias")
        expert_scales = ctx.weights.get(f"{self._router}.expert_scales")
        topk_ids = ctx.buffers["routes"].split(spec.top_k, dim=1)[self._moe_index]  # [tokens, top_k]
        topk_weights = ctx.buffers["topk_weights"]  # [tokens, top_k]
        ctx.ops.select_experts(
            ctx.batch.rows, spec, router_logits, score_bias, topk_ids, topk_weights, logit_bias, expert_scales
        )

        if self._shared_expert:
            self._shared_expert.forward(ctx, hidden_states, out)
        has_shared = self._shared_expert is not None
        shared_gate = logits[:, spec.num_experts :] if self._moe.has_shared_gate else None  # [tokens, 1]
        self._experts.forward(ctx, hidden_states, topk_ids, topk_weights, out, has_shared, shared_gate)
