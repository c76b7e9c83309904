"""Shows every policy's adapter to the kernels."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rollout.kernels.lora import Lora, LoraBounds, LoraFactors
from rollout.kernels.ops import Ops
from rollout.weights.layout import Layout
from rollout.weights.lora import AdapterCopy
from rollout.worker.lora_check import check_lora_kernels

_MOST_FUSED_WEIGHTS = 4  # in one parameter, as in a gated delta net's input projection


class LoraTables:
    """Owns the table of each adapted parameter, and the buffer between LoRA's two factors. The model runner has one."""

    def __init__(self, layout: Layout, ops: Ops, step_tokens: int) -> None:
        self.by_parameter: dict[str, Lora] = {}
        self.buffers: dict[str, Tensor] = {}
        self._layout = layout
        self._ops = ops
        self._step_tokens = step_tokens
        self._are_kernels_checked = False

    def load(self, adapters: Mapping[int, AdapterCopy], highest_policy: int) -> bool:
        """Enters these adapters, by policy. Returns whether that took new tables, which recorded graphs do not know."""
        factors: dict[str, dict[int, LoraFactors]] = {}
        for policy, adapter in adapters.items():
            for parameter, own in adapter.factors.items():
                factors.setdefault(parameter, {})[policy] = own
        num_policies = 1 << highest_policy.bit_length()  # with room to spare, so that most new policies fit
        bounds = {parameter: LoraBounds.of(each, num_policies) for parameter, each in factors.items()}
        is_new = bounds != {parameter: lora.bounds for parameter, lora in self.by_parameter.items()}
        if bounds and not self._are_kernels_checked:
            check_lora_kernels(self._ops, has_experts=bool(self._layout.adaptable_experts))
            self._are_kernels_checked = True
        if is_new:
            self._allocate(bounds)
        for parameter, lora in self.by_parameter.items():
            lora.load(factors[parameter])
        return is_new

    def most_buffer_bytes(self, lora_ranks: Mapping[str, int]) -> int:
        """Returns a bound on the buffer that an adapter calls for, which is allocated only after its commit."""
        values_per_rank = max(
            [self._ops.lora_splits, *(shard.top_k for shard in self._layout.adaptable_experts.values())]
        )
        width = _MOST_FUSED_WEIGHTS * max(lora_ranks.values()) * values_per_rank
        return self._step_tokens * width * torch.float32.itemsize

    def _allocate(self, bounds: dict[str, LoraBounds]) -> None:
        ops = self._ops
        self.by_parameter = {parameter: Lora.empty(each, ops.device) for parameter, each in bounds.items()}
        self.buffers = {}
        experts = self._layout.adaptable_experts
        widths = [
            each.total_rank * (experts[parameter].top_k if parameter in experts else ops.lora_splits)
            for parameter, each in bounds.items()
        ]
        if widths:
            self.buffers["low_rank"] = torch.zeros(self._step_tokens, ops.row_stride(max(widths)), device=ops.device)
