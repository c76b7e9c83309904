"""Turns tensors as trainers and checkpoints have them (fused, sharded or with adapters) into those of the schema."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from rollout.protocol.errors import SyncError
from rollout.protocol.sync_commands import Schema
from rollout.sync.sources.expert_factors import ExpertFactors, is_unmerged_on_experts
from rollout.sync.sources.fsdp import Sharded
from rollout.sync.sources.peft_updates import Merged, Source
from rollout.weights.fused import cut_tensor, parts_of, split_tensor
from rollout.weights.lora import DOWN, UP


def in_parts(pairs: Iterable[tuple[str, Source]], schema: Schema) -> Iterator[tuple[str, Source]]:
    """Splits fused tensors, and takes a LoRA apart from its weight wherever the schema has room for its factors."""
    expert_factors = ExpertFactors(schema)
    for name, source in pairs:
        if not isinstance(source, Merged):
            yield from _plain_parts(name, source, schema)
        elif is_unmerged_on_experts(name, source, schema):
            expert_factors.add(name, source)
            if not source.is_bare:
                yield from _plain_parts(name, source.base, schema)
        else:
            yield from _adapted_parts(name, source, schema)
    yield from expert_factors.stacked()


def stays_unmerged(name: str, source: Merged, schema: Schema) -> bool:
    """Returns whether the schema has room for the factors of this weight's update."""
    return schema.part_names(name)[0] + DOWN in schema.shapes or is_unmerged_on_experts(name, source, schema)


def _plain_parts(name: str, source: Tensor | Sharded, schema: Schema) -> Iterator[tuple[str, Source]]:
    if name in schema.shapes and name not in schema.wholes:  # as nearly all are
        yield name, source
    elif isinstance(source, Tensor):
        yield from split_tensor(schema, name, source)
    else:
        for part, shape, start in parts_of(schema, name, tuple(source.shape)):
            yield part, _cut_sharded(name, source, shape, start)


def _adapted_parts(name: str, source: Merged, schema: Schema) -> Iterator[tuple[str, Source]]:
    for part, shape, start in parts_of(schema, name, tuple(source.shape)):
        merged = _cut_merged(name, source, shape, start)
        if part + DOWN in schema.shapes:
            yield from _base_and_factors(part, merged)
        elif merged.is_bare:
            raise SyncError(
                f"The adapter for {name} cannot be applied: the model has no such weight, or this is not "
                "update_weights, or it can only be merged, like DoRA (use_dora) and LoRA on embeddings. "
                "Send the PEFT model itself"
            )
        else:
            yield part, merged


def lora_ranks_of(pairs: Iterable[tuple[str, Source]]) -> dict[str, int]:
    """Returns the LoRA rank of each weight whose update could stay unmerged."""
    loras = {name: source.plain_lora for name, source in pairs if isinstance(source, Merged)}
    return {name: lora.lora_rank for name, lora in loras.items() if lora}


def refuse_rounded_adapter(name: str, source: Source, schema: Schema) -> None:
    """Keeps an engine that rounds master weights from also rounding an update that PEFT keeps apart from them."""
    if not isinstance(source, Merged) or not source.needs_float32:
        return
    if not schema.may_round or schema.may_round_adapters:
        return
    if schema.dtypes.get(schema.canonical(name), schema.dtype) != "float32":
        raise SyncError(
            f"The adapter on {name} has to be merged and would be rounded to {schema.dtype}, the engine's dtype, "
            "which erases most of a small update. A single LoRA that is sent with update_weights stays unmerged. "
            f"Otherwise start the engine with dtype='float32', or with dtype='{schema.dtype}' to accept rounding"
        )


def _cut(name: str, source: Tensor | Sharded, shape: tuple[int, ...], start: int) -> Tensor | Sharded:
    """Returns the part of `shape` that begins `start` values into the whole tensor."""
    if isinstance(source, Tensor):
        return cut_tensor(source, shape, start)
    return _cut_sharded(name, source, shape, start)


def _cut_merged(name: str, source: Merged, shape: tuple[int, ...], start: int) -> Merged:
    if shape == source.shape:
        return source
    return Merged(_cut(name, source.base, shape, start), source.updates, start)


def _cut_sharded(name: str, source: Sharded, shape: tuple[int, ...], start: int) -> Sharded:
    """Returns what this trainer rank holds of a part, which may be nothing."""
    if shape == source.shape:
        return source
    width = source.shape[1:].numel()
    has_whole_rows = source.part.shape[1:] == source.shape[1:]
    if source.flat or has_whole_rows or not source.part.numel():
        first_value = source.first_row if source.flat else source.first_row * width
        offset = first_value - start
        values = _clipped(source.part.reshape(-1), offset, math.prod(shape))
        return Sharded(torch.Size(shape), values, max(0, offset), flat=True)
    if source.shape[1:] != shape[1:]:
        raise SyncError(f"{name} is sharded along a dimension other than its first, which is not supported for it")
    offset = source.first_row - start // width
    rows = _clipped(source.part, offset, shape[0])
    return Sharded(torch.Size(shape), rows, max(0, offset), source.first_column)


def _clipped(values: Tensor, offset: int, length: int) -> Tensor:
    """Returns what falls inside range(length) of `values`, whose first entry is at `offset`."""
    return values[max(0, -offset) : max(0, length - offset)]


def _base_and_factors(name: str, source: Merged) -> Iterator[tuple[str, Source]]:
    """Yields a weight, if it is at hand, and its LoRA's two factors. The scale is folded into lora_B."""
    lora = source.plain_lora
    assert lora
    up = lora.up
    if not lora.transposed:  # each part of a fused weight has its own rows of lora_B
        lora_rank = up.shape[1]
        first_row = source.start // lora.width
        up = _cut(name, up, (source.shape[0], lora_rank), first_row * lora_rank)
    if not source.is_bare:
        yield name, source.base
    yield name + DOWN, lora.down
    if isinstance(up, Sharded):
        yield name + UP, dataclasses.replace(up, part=up.part.float() * lora.scale)
    else:
        yield name + UP, up.float() * lora.scale
