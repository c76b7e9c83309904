"""Turns a checkpoint's tensors into those of the model in memory, by the rules that `from_pretrained` follows.

Most rules rename. Others fuse, split, transpose or interleave, and their results are computed when they are read.
Importing this module imports transformers' modelling code, which takes seconds.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from rollout.protocol.errors import SyncError
from rollout.sync.checkpoint.skeleton import build_whole_model
from rollout.sync.checkpoint.stored_tensors import DerivedTensor, FileTensor
from rollout.weights.layout import dtype_name


class _Input(NamedTuple):
    pattern: str  # the one of its converter's that it matches
    stored: FileTensor


class Conversion:
    """Converts one checkpoint. It owns the last converter's results, as buckets read them a few rows at a time."""

    def __init__(self, config: Any) -> None:
        self._model = build_whole_model(config)
        rules = get_model_conversion_mapping(self._model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converter_of = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        self._inputs: dict[str, list[_Input]] = {}  # by the name of their converter's first result
        self._results = functools.lru_cache(1)(lambda target: self._convert(target, lambda stored: stored.load()))

    def apply(self, tensors: Sequence[FileTensor], is_taken: Callable[[FileTensor], bool]) -> Iterator[FileTensor]:
        """Yields the converted tensors. One that no rule turns into a tensor of the model stays as it is.

        `is_taken` says whether the engine takes a tensor as it is, in which case experts need not be stacked first.
        """
        state_dict = self._model.state_dict()
        prefix = self._model.base_model_prefix
        converted = {}
        for stored in sorted(tensors, key=lambda stored: dot_natural_key(stored.name)):  # some rules need this order
            target, pattern = rename_source_key(stored.name, self._renamings, self._converters, prefix, state_dict)
            if target not in state_dict:
                converted[stored.name] = stored
            elif pattern is None:
                converted[stored.name] = stored._replace(name=target)
            else:
                self._inputs.setdefault(target, []).append(_Input(pattern, stored))
        derived: list[DerivedTensor] = []
        for target, inputs in self._inputs.items():
            operations = self._converter_of[inputs[0].pattern].operations
            only_stacks = all(isinstance(operation, MergeModulelist | Concatenate) for operation in operations)
            if only_stacks and all(is_taken(stored) for _, stored in inputs):
                converted |= {stored.name: stored for _, stored in inputs}
            else:
                derived += self._derived_tensors(target)
        yield from (converted[stored.name] for stored in tensors if stored.name in converted)  # in the files' order
        yield from derived

    def _derived_tensors(self, target: str) -> Iterator[DerivedTensor]:
        def without_values(stored: FileTensor) -> Tensor:
            return torch.empty(stored.shape, dtype=stored.torch_dtype, device="meta")

        for name, result in self._convert(target, without_values).items():
            values = functools.partial(self._values, target, name)
            yield DerivedTensor(name, tuple(result.shape), dtype_name(result.dtype), values)

    def _values(self, target: str, name: str) -> Tensor:
        return self._results(target)[name]

    def _convert(self, target: str, load: Callable[[FileTensor], Tensor]) -> dict[str, Tensor]:
        inputs = self._inputs[target]
        converter = copy.deepcopy(self._converter_of[inputs[0].pattern])
        for pattern, stored in inputs:
            converter.add_tensor(target, stored.name, pattern, functools.partial(load, stored))
        try:
            results = converter.convert(target, model=self._model, config=self._model.config)
        except SyncError:
            raise
        except Exception as error:  # the rules are code, and can raise anything
            source = inputs[0].stored.name
            raise SyncError(f"transformers cannot make {target} from {source} and its like: {error}") from error
        return {name: (value[0] if isinstance(value, list) else value).contiguous() for name, value in results.items()}
