"""The routed experts of a mixture-of-experts (MoE) block."""

import torch
from torch import Tensor

from rollout.kernels.lora import LowRank
from rollout.models.base import Buffer, ForwardContext, Model
from rollout.models.config import MoEConfig
from rollout.protocol.sync_commands import ExpertStack, Whole
from rollout.weights.layout import ExpertShard, Layout


def packed_experts(prefix: str, num_experts: int, intermediate_size: int, hidden_size: int) -> dict[str, Whole]:
    """Describes the two tensors into which transformers packs experts, by the single weights that checkpoints have."""

    def names(*projections: str) -> list[str]:
        return [f"{prefix}.{expert}.{projection}.weight" for expert in range(num_experts) for projection in projections]

    gate_up_shape = (num_experts, 2 * intermediate_size, hidden_size)
    down_shape = (num_experts, hidden_size, intermediate_size)
    return {
        f"{prefix}.gate_up_proj": Whole(gate_up_shape, names("gate_proj", "up_proj")),
        f"{prefix}.down_proj": Whole(down_shape, names("down_proj")),
    }


def _add_stack(layout: Layout, name: str, packed: Whole, shard: ExpertShard) -> None:
    """Declares the matrices of a packed tensor, each of which is [out_features, in_features]."""
    shape = (shard.stack.out_features, shard.stack.in_features)
    layout.wholes[name] = packed
    for part in packed.parts:
        layout.add(name, part, shape, shard.outputs, shard.inputs)
        layout.end_group(name)


def _add_interleaved_stack(layout: Layout, name: str, shard: ExpertShard) -> None:
    """Declares a packed tensor as gpt-oss has it, and its bias. Each expert is transposed on the way in."""
    stack = shard.stack
    num_outputs = stack.num_matrices * stack.out_features
    outputs = range(stack.num_matrices * shard.outputs.start, stack.num_matrices * shard.outputs.stop)
    bias = f"{name}_bias"
    matrices = [f"{name}[{expert}]" for expert in range(stack.num_experts)]
    biases = [f"{bias}[{expert}]" for expert in range(stack.num_experts)]
    layout.wholes[name] = Whole((stack.num_experts, stack.in_features, num_outputs), matrices)
    layout.wholes[bias] = Whole((stack.num_experts, num_outputs), biases)
    for part in matrices:
        layout.add(name, part, (stack.in_features, num_outputs), shard.inputs, outputs, transposed=True)
        layout.end_group(name)
    for part in biases:
        layout.add(bias, part, (num_outputs,), outputs)


class Experts:
    """Sends each token through the experts that it is routed to, and sums their weighted results.

    Every rank has a slice of every expert, so all have the same work whatever the routing. In the shapes below,
    `pairs` is tokens * top_k, and `width` is this rank's part of an expert's intermediate size.
    """

    def __init__(self, model: Model, prefix: str, moe: MoEConfig) -> None:
        num_experts = moe.routing.num_experts
        top_k = moe.routing.top_k
        hidden_size = model.config.hidden_size
        kept = model.shard.part(moe.intermediate_size)
        self._spec = moe.experts
        self._width = len(kept)
        self._gate_up_proj = f"{prefix}.gate_up_proj"
        self._down_proj = f"{prefix}.down_proj"
        self._adds_output_bias = model.shard.rank == 0  # or the all-reduce would count it once for each rank

        gate_up = ExpertStack(num_experts, 2, moe.intermediate_size, hidden_size, self._spec.is_interleaved)
        down = ExpertStack(num_experts, 1, hidden_size, moe.intermediate_size, self._spec.is_interleaved)
        shards = {
            self._gate_up_proj: ExpertShard(gate_up, kept, range(hidden_size), top_k),
            self._down_proj: ExpertShard(down, range(hidden_size), kept, top_k),
        }
        layout = model.layout
        packed = packed_experts(prefix, num_experts, moe.intermediate_size, hidden_size)
        for name, shard in shards.items():
            if self._spec.is_interleaved:
                _add_interleaved_stack(layout, name, shard)
            else:
                _add_stack(layout, name, packed[name], shard)
            layout.adaptable_experts[name] = shard
            layout.routed_experts.update(layout.wholes[name].parts)

        model.add_buffers(
            expert_offsets=Buffer(num_experts + 1, rows_per_token=0, dtype=torch.int32),
            source_rows=Buffer(top_k, dtype=torch.int32),
            sorted_rows=Buffer(top_k, dtype=torch.int32),
            expert_outputs=Buffer(hidden_size, rows_per_token=top_k),
            expert_activated=Buffer(self._width, rows_per_token=top_k),
        )

    def forward(
        self,
        ctx: ForwardContext,
        hidden_states: Tensor,  # [tokens, hidden_size]
        topk_ids: Tensor,  # [tokens, top_k], int32
        topk_weights: Tensor,  # [tokens, top_k], float32
        out: Tensor,  # [tokens, hidden_size]
        add: bool = False,
        shared_gate: Tensor | None = None,  # [tokens, 1]
    ) -> None:
        """Writes this rank's term of the result. `add` adds what `out` holds, times the sigmoid of `shared_gate`."""
        ops = ctx.ops
        num_pairs = ctx.batch.pairs
        offsets = ctx.buffers["expert_offsets"].view(-1)  # [num_experts + 1]
        source_rows = ctx.buffers["source_rows"].view(-1)  # [pairs]
        sorted_rows = ctx.buffers["sorted_rows"].view(-1)  # [pairs]
        activated = ctx.buffers["expert_activated"][:, : self._width]  # [pairs, width]
        outputs = ctx.buffers["expert_outputs"]  # [pairs, hidden_size]
        ops.sort_by_expert(ctx.batch.rows, topk_ids, offsets, source_rows, sorted_rows)

        weight = ctx.weights[self._gate_up_proj]
        bias = ctx.weights.get(f"{self._gate_up_proj}_bias")
        update = _low_rank_update(ctx, self._gate_up_proj, hidden_states, offsets, source_rows)
        ops.grouped_gate_up(num_pairs, hidden_states, source_rows, weight, offsets, activated, self._spec, bias, update)

        weight = ctx.weights[self._down_proj]
        bias = ctx.weights.get(f"{self._down_proj}_bias") if self._adds_output_bias else None
        update = _low_rank_update(ctx, self._down_proj, activated, offsets, source_rows=None)
        ops.grouped_linear(num_pairs, activated, weight, offsets, outputs, bias=bias, update=update)
        ops.combine(ctx.batch.rows, outputs, sorted_rows, topk_weights, shared_gate, out, add=add)


def _low_rank_update(
    ctx: ForwardContext, parameter: str, x: Tensor, offsets: Tensor, source_rows: Tensor | None
) -> LowRank | None:
    """Applies LoRA's down factors, if the parameter has them. The product that follows applies the up factors."""
    lora = ctx.loras.get(parameter)
    if lora is None:
        return None
    shape = (len(ctx.buffers["expert_outputs"]), lora.bounds.total_rank)
    values = ctx.buffers["low_rank"].view(-1)[: shape[0] * shape[1]].view(shape)
    update = LowRank(lora, ctx.batch.policies, ctx.buffers["source_rows"].view(-1), values)
    ctx.ops.grouped_lora_down(ctx.batch.pairs, x, offsets, source_rows, update)
    return update
