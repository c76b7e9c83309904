"""A LoRA adapter in the engine. It stays unmerged, since merging into bfloat16 rounds small updates away.

The weight NAME gets the update NAME.lora_B @ NAME.lora_A. The sender folds any scale into the first.
Packed experts have one such pair for all experts, which `sync.sources.expert_factors` arranges.
"""

import math
import re
from collections import Counter
from collections.abc import Set
from typing import NamedTuple

import msgspec

from rollout.kernels.lora import LoraFactors, UpFactor
from rollout.kernels.ops import Ops
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.sync_commands import ExpertStack, Schema
from rollout.weights.layout import Layout, ShardSpec, WeightSet

DOWN = ".lora_A"  # [lora_rank, in_features]
UP = ".lora_B"  # [out_features, lora_rank]
FACTORS = (DOWN, UP)

_ALWAYS_ALLOWED_VALUES = 2**21  # an adapter this small is accepted however small the model is
_EXPERT_MATRIX = re.compile(r"(.+)\.(\d+)\.(gate|up|down)_proj\.weight")


class ExpertPlace(NamedTuple):
    """Says which matrices of a packed tensor a name stands for."""

    stack: str
    expert: int | None = None  # None for the whole tensor
    matrix: int = 0


def expert_place(schema: Schema, name: str) -> ExpertPlace | None:
    """Finds packed experts that can take an adapter by their own name, or by that of one expert's weight."""
    name = schema.own_name(name)
    if name in schema.adaptable_experts:
        return ExpertPlace(name)
    parts = schema.part_names(name)
    found = _EXPERT_MATRIX.fullmatch(parts[0])
    if not found or len(parts) > 1 or parts[0] not in schema.shapes:
        return None
    prefix, expert, projection = found.groups()
    stack = f"{prefix}.down_proj" if projection == "down" else f"{prefix}.gate_up_proj"
    if stack not in schema.adaptable_experts:
        return None
    return ExpertPlace(stack, int(expert), matrix=1 if projection == "up" else 0)


def accepted_lora_ranks(schema: Schema, proposed: dict[str, int]) -> dict[str, int]:
    """Returns the LoRA rank of each proposed weight that can take an adapter. The sender has to merge the others.

    Single experts count as their packed tensor, whose rank is the most that the matrices of one expert have together.
    """
    accepted: dict[str, int] = {}
    by_expert: Counter[tuple[str, int | None]] = Counter()
    for name, lora_rank in proposed.items():
        if place := expert_place(schema, name):
            by_expert[place.stack, place.expert] += lora_rank
            accepted[place.stack] = max(accepted.get(place.stack, 0), by_expert[place.stack, place.expert])
        else:
            accepted |= {part: lora_rank for part in schema.part_names(name) if part in schema.adaptable}
    return accepted


def _expert_factor_shapes(name: str, stack: ExpertStack, lora_rank: int) -> dict[str, tuple[int, ...]]:
    all_ranks = stack.num_experts * lora_rank
    return {
        name + DOWN: (all_ranks, stack.in_features),
        name + UP: (stack.out_features, all_ranks * stack.num_matrices),
    }


def _factor_shapes(schema: Schema, lora_ranks: dict[str, int]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, lora_rank in lora_ranks.items():
        if stack := schema.adaptable_experts.get(name):
            shapes |= _expert_factor_shapes(name, stack, lora_rank)
        else:
            out_features, in_features = schema.adaptable[name]
            shapes[name + DOWN] = (lora_rank, in_features)
            shapes[name + UP] = (out_features, lora_rank)
    return shapes


def check_adapter_size(schema: Schema, lora_ranks: dict[str, int]) -> None:
    """Refuses an outsized adapter. Workers allocate it before its bytes come."""
    num_values = sum(map(math.prod, _factor_shapes(schema, accepted_lora_ranks(schema, lora_ranks)).values()))
    if num_values > _ALWAYS_ALLOWED_VALUES and num_values > 2 * sum(map(math.prod, schema.shapes.values())):
        raise InvalidRequest(
            f"adapter would have {num_values} values, over twice the model's. Merge it, or lower its rank"
        )


def with_adapter(schema: Schema, lora_ranks: dict[str, int]) -> Schema:
    """Returns the schema with both factors of each adapted weight added to its tensors."""
    shapes = _factor_shapes(schema, lora_ranks)
    dtypes = schema.dtypes | dict.fromkeys(shapes, schema.adapter_dtype)
    return msgspec.structs.replace(schema, shapes=schema.shapes | shapes, dtypes=dtypes)


def keeps_adapter(written: Set[str], weights: Set[str]) -> bool:
    """Returns whether the engine's adapter outlasts a sync: one that brings no adapter and only some of the weights."""
    return written < weights


def checksums_after(old: dict[str, int], written: dict[str, int]) -> dict[str, int]:
    """Returns the checksums of what the engine serves once a sync has been committed."""
    weights = {name: checksum for name, checksum in old.items() if not name.endswith(FACTORS)}
    kept = old if keeps_adapter(written.keys(), weights.keys()) else weights
    return kept | written


def _dense_specs(base: Layout, lora_ranks: dict[str, int]) -> dict[str, ShardSpec]:
    # Sorted, so that equal ranks give an equal layout. A tied head has the place of the embedding.
    dense = sorted(lora_ranks.keys() - base.adaptable_experts.keys())
    return {name: base.places[base.aliases.get(name, name)] for name in dense}


def adapter_layout(base: Layout, lora_ranks: dict[str, int]) -> Layout:
    """Returns the layout of an adapter's factors on this rank."""
    specs = _dense_specs(base, lora_ranks)
    layout = Layout()
    for name, spec in specs.items():
        out_features, in_features = base.adaptable[name]
        kept_outputs = spec.columns if spec.transposed else spec.rows
        kept_inputs = spec.rows if spec.transposed else spec.columns
        layout.add(spec.parameter + DOWN, name + DOWN, (lora_ranks[name], in_features), columns=kept_inputs)
        layout.add(name + UP, name + UP, (out_features, lora_ranks[name]), rows=kept_outputs)
    for name in sorted(lora_ranks.keys() - specs.keys()):
        shard = base.adaptable_experts[name]
        shapes = _expert_factor_shapes(name, shard.stack, lora_ranks[name])
        layout.add(name + DOWN, name + DOWN, shapes[name + DOWN], columns=shard.inputs)
        layout.add(name + UP, name + UP, shapes[name + UP], rows=shard.outputs)
    layout.precisions = dict.fromkeys(layout.parameters, "activation")
    return layout


class AdapterCopy(WeightSet):
    """Owns the memory of one adapter's factors, each sharded as its weight is.

    Weights that are fused into one parameter have their down factors fused too.
    """

    def __init__(self, base: Layout, lora_ranks: dict[str, int], ops: Ops) -> None:
        super().__init__(adapter_layout(base, lora_ranks), ops)
        self.lora_ranks = lora_ranks
        self.factors: dict[str, LoraFactors] = {}  # by parameter
        for name, spec in _dense_specs(base, lora_ranks).items():
            first_input = self.layout.places[name + DOWN].parameter_row
            inputs = slice(first_input, first_input + lora_ranks[name])
            outputs = slice(spec.parameter_row, spec.parameter_row + spec.parameter_rows)
            self._add(spec.parameter, UpFactor(inputs, self.weights[name + UP], outputs))
        for name in lora_ranks.keys() & base.adaptable_experts.keys():
            outputs = slice(0, len(base.adaptable_experts[name].outputs))
            self._add(name, UpFactor(slice(0, lora_ranks[name]), self.weights[name + UP], outputs))

    def _add(self, parameter: str, up: UpFactor) -> None:
        self.factors.setdefault(parameter, LoraFactors(self.weights[parameter + DOWN], [])).ups.append(up)
