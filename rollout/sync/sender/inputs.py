"""Turns what a caller passes as weights into checked (name, tensor) pairs, and finds the trainer ranks that hold it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollout.distributed.trainer_group import TrainerGroup
from rollout.kernels.checked_copy import is_wrapper
from rollout.protocol.errors import SyncError
from rollout.protocol.sync_commands import Schema
from rollout.sync.sources.adapter import Adapter, check_adapter
from rollout.sync.sources.fsdp import Sharded, from_dtensor, is_dtensor, mesh_ranks, model_ranks
from rollout.sync.sources.parts import in_parts, refuse_rounded_adapter
from rollout.sync.sources.peft_updates import Merged, Source, TrainedTokens, Update, convert_tensors
from rollout.sync.sources.unwrap import checkpoint_name, module_tensors, unwrapped
from rollout.weights.integers import WORDS, to_words
from rollout.weights.layout import dtype_name, parse_dtype
from rollout.weights.model_config import check_same_config, config_fields
from rollout.weights.validator import check_names

Weights = nn.Module | Adapter | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Pairs = list[tuple[str, Source]] | Iterator[tuple[str, Source]]  # a list if all are known at once


def with_trainer_ranks(weights: Weights) -> tuple[Weights, list[int]]:
    """Returns the weights, still unread, and the trainer ranks that must all send them.

    A mapping comes back as a list of pairs. An iterator is judged by its first pair.
    """
    if isinstance(weights, nn.Module):
        return weights, model_ranks(weights)
    if isinstance(weights, Adapter):
        return weights, mesh_ranks(weights.tensors.values())
    pairs: Any = list(weights.items()) if isinstance(weights, Mapping) else weights
    if not isinstance(pairs, Iterable) or isinstance(pairs, str):
        raise SyncError(f"Weights must be a module, a mapping or (name, tensor) pairs, not {weights!r:.80}")
    if isinstance(pairs, Sequence):
        seen = pairs
    else:
        rest = iter(pairs)
        seen = list(itertools.islice(rest, 1))
        pairs = itertools.chain(seen, rest)
    return pairs, mesh_ranks(pair[-1] for pair in seen if isinstance(pair, tuple | list) and pair)


def checked_pairs(weights: Weights, trainer_group: TrainerGroup) -> Pairs:
    """Returns the tensors of what `with_trainer_ranks` gave, under their checkpoint names. DTensors become shards."""
    pairs: Iterable[object] = weights  # type: ignore[assignment]
    if isinstance(weights, nn.Module):
        pairs = module_tensors(weights)
    elif isinstance(weights, Adapter):
        pairs = weights.pairs()
    is_known_at_once = isinstance(pairs, Sequence)
    checker = _PairChecker(trainer_group, is_known_at_once, is_adapter=isinstance(weights, Adapter))
    checked = map(checker.check, pairs)
    return list(checked) if is_known_at_once else checked


class _PairChecker:
    """Checks the pairs of one call. It owns the shards that it has made, so a DTensor under two names stays one."""

    def __init__(self, trainer_group: TrainerGroup, is_known_at_once: bool, is_adapter: bool) -> None:
        self._trainer_group = trainer_group
        self._is_known_at_once = is_known_at_once
        self._is_adapter = is_adapter
        self._shards: dict[int, Sharded] = {}  # by the id of the DTensor

    def check(self, pair: object) -> tuple[str, Source]:
        name, source = pair if isinstance(pair, Sequence) and len(pair) == 2 else (None, None)
        if not isinstance(name, str) or not isinstance(source, Source):
            raise SyncError(f"Weights must be (name, torch.Tensor) pairs, not {pair!r:.80}")
        if not isinstance(source, Merged):
            return checkpoint_name(name), self._local_values(name, source)
        is_base_left_out = self._is_adapter and source.is_bare
        base = source.base if is_base_left_out else self._local_values(name, source.base)
        updates = convert_tensors(source.updates, partial(self._local_values, name))
        return checkpoint_name(name), Merged(base, updates)

    def _local_values(self, name: str, tensor: Tensor | Sharded) -> Tensor | Sharded:
        """Returns what this rank holds of a tensor, and checks that it can be read."""
        if is_dtensor(tensor):
            tensor = self._shard_of(name, tensor)
        values = tensor.part if isinstance(tensor, Sharded) else tensor
        if values.is_floating_point():  # integers are checked once the schema is known, as towers have some
            parse_dtype(name, dtype_name(values.dtype))
        if values.is_meta or values.layout != torch.strided:
            raise SyncError(f"{name} holds no dense values: it is a {values.layout} tensor on {values.device}")
        # The data of a storage that has been freed starts at address 0.
        if not is_wrapper(values) and values.numel() and values.data_ptr() == values.storage_offset() * values.itemsize:
            raise SyncError(f"{name} has no memory of its own. It may have been freed, as FSDP does outside a step")
        return tensor

    def _shard_of(self, name: str, dtensor: Any) -> Sharded:
        if dtensor.device_mesh.size() > self._trainer_group.size:
            raise SyncError(f"{name} is a DTensor, so every rank must send it. Pass `group` to sync() on all")
        shard = from_dtensor(name, dtensor, self._trainer_group.lead_global_rank)
        if not self._is_known_at_once:  # an iterator's tensors may be freed, and their ids used again
            return shard
        return self._shards.setdefault(id(dtensor), shard)


def check_model(weights: Weights, pairs: Pairs, schema: Schema) -> None:
    """Refuses weights whose names and shapes may fit, but with which the engine would compute something else."""
    if isinstance(weights, nn.Module):
        config = getattr(unwrapped(weights), "config", None)
        check_same_config(schema.model_config, config_fields(config), "The trainer's model")
    if isinstance(weights, Adapter):
        check_adapter(list(_as_engines(pairs, schema)), schema)


@torch.no_grad()
def checked_parts(pairs: Pairs, schema: Schema, complete: bool) -> Pairs:
    """Returns the pairs as the schema's tensors. If all are known, it checks their names and shapes at once."""
    if not isinstance(pairs, list):
        return _parts(pairs, schema)
    parts = _without_tied_repeats(list(_parts(pairs, schema)), schema.aliases)
    check_names(schema, ((name, source.shape) for name, source in parts), complete)
    return parts


def _parts(pairs: Pairs, schema: Schema) -> Iterator[tuple[str, Source]]:
    for name, source in in_parts(_as_engines(pairs, schema), schema):
        if not isinstance(source, Merged):
            parse_dtype(name, dtype_name(source.dtype))
        refuse_rounded_adapter(name, source, schema)
        yield name, source


def _as_engines(pairs: Pairs, schema: Schema) -> Iterator[tuple[str, Source]]:
    """Gives a multimodal model's tensors the engine's names, and tables of integers the form in which they travel."""
    for name, source in pairs:
        name = schema.own_name(name)
        if isinstance(source, Tensor) and source.dtype == torch.int64:
            is_table = name in schema.wholes and schema.wholes[name].shape == (*source.shape, WORDS)
            source = to_words(source) if is_table else source
        yield name, source


def _without_tied_repeats(pairs: list[tuple[str, Source]], aliases: dict[str, str]) -> list[tuple[str, Source]]:
    """Drops a tied name whose tensor is the very one that goes under the other name."""
    by_name = dict(pairs)
    repeats = {alias for alias, name in aliases.items() if are_tied(by_name.get(alias), by_name.get(name))}
    return [(name, source) for name, source in pairs if name not in repeats]


def are_tied(a: Source | None, b: Source | None) -> bool:
    """Returns whether two sources are the very same values, so that training cannot part them."""
    if isinstance(a, Merged) and isinstance(b, Merged):
        same_updates = len(a.updates) == len(b.updates) and all(map(_are_shared_tokens, a.updates, b.updates))
        return same_updates and are_tied(a.base, b.base)
    if a is b:
        return True
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return False
    return a.dtype == b.dtype and a.device == b.device and not is_wrapper(a) and a.is_set_to(b)


def _are_shared_tokens(a: Update, b: Update) -> bool:
    """Recognises a tied head, to which PEFT gives the very tensor that holds the embedding's trained tokens."""
    return isinstance(a, TrainedTokens) and isinstance(b, TrainedTokens) and a.values is b.values
