"""Declares a transformers model's tensors in a rank's layout, under all the names that they may arrive with."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from rollout.models.hf_backend.meta_model import (
    ParamRef,
    experts_on_disk,
    param_refs,
    renamed_on_disk,
    stays_float32,
)
from rollout.models.hf_backend.tensor_parallel import Split
from rollout.protocol.sync_commands import Whole
from rollout.sync.checkpoint.skeleton import head_of
from rollout.weights import integers
from rollout.weights.layout import Layout


class WeightDeclarer:
    """Fills a layout from a model without values."""

    def __init__(self, model: Any, plain_weights: Collection[str], splits: Mapping[str, Split], layout: Layout) -> None:
        self._model = model
        self._plain_weights = plain_weights
        self._splits = splits
        self._layout = layout
        self._packed: dict[str, list[str]] = {}  # tensors of experts, each with its parts

    def declare(self) -> None:
        """Adds a parameter for each tensor, which has the first of that tensor's names."""
        first_names: dict[int, str] = {}  # by the tensor's id, as a tied tensor has several names
        for ref in param_refs(self._model):
            first_name = first_names.setdefault(id(ref.tensor), ref.name)
            if ref.name != first_name:
                self._add_alias(ref, first_name)
            elif not ref.is_matrix or ref.name in self._plain_weights:
                self._add_plain_tensor(ref)
            elif ref.is_experts:
                self._add_experts(ref)
            else:
                self._add_matrix(ref)
        self._add_names_on_disk()
        self._add_ignored_names()

    def _add_alias(self, ref: ParamRef, first_name: str) -> None:
        self._layout.aliases[ref.name] = first_name
        self._layout.adaptable.pop(first_name, None)
        if ref.is_matrix and ref.name not in self._plain_weights and ref.module is head_of(self._model):
            # An adapter acts on products, and not on lookups, so a tied head can have its own.
            self._layout.adaptable[ref.name] = ref.linear_shape

    def _add_rows(self, ref: ParamRef, name: str, shape: tuple[int, ...]) -> None:
        """Appends this rank's part of the matrix `name` to the parameter of `ref`."""
        split = self._splits.get(ref.name)
        outputs = split.part if split and split.is_by_outputs else None
        inputs = split.part if split and not split.is_by_outputs else None
        rows, columns = (inputs, outputs) if ref.is_transposed else (outputs, inputs)
        self._layout.add(ref.name, name, shape, rows, columns, transposed=ref.is_transposed)

    def _add_matrix(self, ref: ParamRef) -> None:
        self._add_rows(ref, ref.name, tuple(ref.tensor.shape))
        is_embedding = "embed" in type(ref.module).__name__.lower()
        if not is_embedding:
            self._layout.adaptable[ref.name] = ref.linear_shape

    def _add_experts(self, ref: ParamRef) -> None:
        """Declares a stack for `Ops.grouped_linear`. Its experts may also arrive one weight at a time."""
        num_experts, rows, columns = ref.tensor.shape
        has_halves = ref.attribute == "gate_up_proj" and not ref.is_transposed and rows % 2 == 0
        projections = ["gate_proj", "up_proj"] if has_halves else [ref.attribute]
        parts = []
        for expert in range(num_experts):
            for projection in projections:
                parts.append(f"{ref.name.rpartition('.')[0]}.{expert}.{projection}.weight")
                self._add_rows(ref, parts[-1], (rows // len(projections), columns))
            self._layout.end_group(ref.name)
        self._layout.wholes[ref.name] = Whole((num_experts, rows, columns), parts)
        if not ref.is_transposed:
            self._packed[ref.name] = parts

    def _add_plain_tensor(self, ref: ParamRef) -> None:
        """Declares a tensor that the model's code reads itself. It is stored as a vector, which stays in order."""
        shape = tuple(ref.tensor.shape)
        is_integer = not ref.tensor.is_floating_point()
        if is_integer:
            shape = (*shape, integers.WORDS)
        is_float32 = is_integer or stays_float32(self._model, ref.name)
        self._layout.precisions[ref.name] = "float32" if is_float32 else "activation"
        kept = None
        if split := self._splits.get(ref.name):
            row_values = math.prod(shape[1:])
            kept = range(split.part.start * row_values, split.part.stop * row_values)
        self._layout.add(ref.name, ref.name, (math.prod(shape),), kept)
        if len(shape) != 1:
            self._layout.wholes[ref.name] = Whole(shape, [ref.name])

    def _add_names_on_disk(self) -> None:
        model = self._model
        layout = self._layout
        # GPT-2's checkpoints lack the base model's prefix.
        unprefixed = {name.removeprefix(f"{model.base_model_prefix}."): name for name in layout.places}
        names = unprefixed | renamed_on_disk(model) | experts_on_disk(model, self._packed)
        for name_on_disk, name in names.items():
            if name_on_disk not in layout.places and name not in layout.aliases:
                layout.wholes[name_on_disk] = layout.wholes.get(name) or Whole(layout.places[name].shape, [name])

    def _add_ignored_names(self) -> None:
        # Sorted, because replicas compare their schemas.
        self._layout.ignored += sorted(self._model._keys_to_ignore_on_load_unexpected or ())
        computed = {name for module in self._model.modules() for name in module._non_persistent_buffers_set}
        self._layout.ignored += [rf"\.{re.escape(name)}$" for name in sorted(computed)]
