"""Splits a model's weights over ranks as its own `base_model_tp_plan` says.

The embedding and the LM head stay whole. Each rank has a slice of every expert, as in the native families.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rollout.models.hf_backend.matrix import Product
from rollout.models.hf_backend.meta_model import ParamRef
from rollout.models.sharding import Shard

# For each of transformers' styles, whether it splits the outputs and whether the model's code sees the split.
_STYLES = {
    "colwise": (True, True),
    "rowwise": (False, True),
    "colwise_gather_output": (True, False),
    "rowwise_split_input": (False, False),
}


class Split(NamedTuple):
    """A rank's part of one tensor: of a matrix's outputs or inputs, or of a plain tensor's first dimension."""

    is_by_outputs: bool
    is_visible: bool  # otherwise the outputs are gathered after the product, or the inputs are cut before it
    size: int  # of the whole dimension
    part: range  # of each section of it
    num_sections: int = 1  # 2 for experts' gate and up matrices

    @property
    def kept(self) -> list[int]:
        """The indices of this rank's part."""
        return [start + index for start in range(0, self.size, self.size // self.num_sections) for index in self.part]


def _style_of(ref: ParamRef, plan: dict[str, str]) -> str | None:
    """Returns how a tensor is split, or None if every rank has all of it."""
    module = ref.module
    if ref.is_experts:
        if ref.is_transposed:  # a rank keeps one range of columns, which cannot hold a part of both gate and up
            return "rowwise_split_input" if ref.attribute == "down_proj" else "colwise_gather_output"
        if module.has_bias or not getattr(module, "is_concatenated", True):
            return None
        return "rowwise" if ref.attribute == "down_proj" else "colwise"
    pattern = re.sub(r"\.\d+\.", ".*.", ref.name)
    if not pattern.count("*"):
        return None
    if pattern in plan and ref.tensor.ndim == 1:  # such as attention sinks
        return None if "replicate" in plan[pattern] else "colwise"
    style = plan.get(pattern.rpartition(".")[0])
    if ref.attribute == "bias":
        return style if style == "colwise" else None  # any other is added to the whole output
    return style if ref.attribute == "weight" and style in _STYLES and not ref.is_transposed else None


def plan_splits(model: Any, refs: Iterable[ParamRef], plain_weights: Collection[str], shard: Shard) -> dict[str, Split]:
    """Returns a rank's part of each tensor that is split, or raises a ValueError that says why there can be none."""
    if shard.tp_size == 1:
        return {}
    if not model.config.get_text_config(decoder=True).base_model_tp_plan:
        raise ValueError("it has no base_model_tp_plan")
    splits = {}
    for ref in refs:
        style = _style_of(ref, model.tp_plan)
        is_matrix = ref.is_matrix and ref.name not in plain_weights
        if style is None or not (is_matrix or style == "colwise"):
            continue
        is_by_outputs, is_visible = _STYLES[style]
        size = ref.linear_shape[0 if is_by_outputs else 1] if is_matrix else len(ref.tensor)
        num_sections = 2 if ref.is_experts and ref.attribute == "gate_up_proj" and is_visible else 1
        if size % (num_sections * shard.tp_size):
            raise ValueError(
                f"{ref.name} has a dimension of {size // num_sections}, which the ranks cannot share evenly"
            )
        splits[ref.name] = Split(is_by_outputs, is_visible, size, shard.part(size // num_sections), num_sections)
    return splits


def split_product(project: Product, split: Split | None, all_reduce: Callable[[Tensor], Tensor]) -> Product:
    """Returns the product that the model's code expects, given that with this rank's part of a matrix."""
    if split is None or (split.is_by_outputs and split.is_visible):
        return project
    return partial(_gathered if split.is_by_outputs else _summed, project, split, all_reduce)


def _summed(project: Product, split: Split, all_reduce: Callable[[Tensor], Tensor], x: Tensor, *ids: Tensor) -> Tensor:
    part = x if split.is_visible else x[:, split.part.start : split.part.stop]
    return all_reduce(project(part, *ids))


def _gathered(
    project: Product, split: Split, all_reduce: Callable[[Tensor], Tensor], x: Tensor, *ids: Tensor
) -> Tensor:
    part = project(x, *ids)
    whole = part.new_zeros(len(x), split.size)
    whole[:, split.part.start : split.part.stop] = part
    return all_reduce(whole)
