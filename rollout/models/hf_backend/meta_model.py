"""Builds a transformers model without values, and finds its tensors and the names that they have on disk."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from rollout.sync.checkpoint.skeleton import build_language_model

_MARKER_SHAPE = (2, 3)  # of the small tensors that stand for experts' weights in `experts_on_disk`
_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class ParamRef(NamedTuple):
    """Says where a model keeps one tensor of its state dict."""

    name: str
    tensor: Tensor
    module: Any
    table: dict[str, Any]  # the module's parameters or buffers

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_experts(self) -> bool:
        """Whether it is a stack of matrices, one for each expert."""
        return self.attribute in _EXPERT_WEIGHTS and self.tensor.ndim == 3

    @property
    def is_matrix(self) -> bool:
        """Whether it is the weight of a linear layer, of an embedding or of experts."""
        is_layer = isinstance(self.module, nn.Linear | nn.Embedding | Conv1D)
        return self.is_experts or (is_layer and self.attribute == "weight")

    @property
    def is_transposed(self) -> bool:
        """Whether a matrix is [in_features, out_features], as in GPT-2's Conv1D."""
        if self.is_experts:
            return getattr(self.module, "is_transposed", True)  # Llama 4's do not say
        return isinstance(self.module, Conv1D)

    @property
    def linear_shape(self) -> tuple[int, int]:
        """A matrix's (out_features, in_features)."""
        rows, columns = self.tensor.shape[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)

    def put(self, tensor: Tensor) -> None:
        """Replaces the tensor in its module."""
        self.table[self.attribute] = tensor


def has_experts(module: nn.Module) -> bool:
    """Says whether a module runs experts through transformers' experts interface."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def build_meta_model(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Builds a model with its parameters on the meta device. Buffers that are computed from the config are real."""
    model = build_language_model(
        config,
        trust_remote_code=bool(config.auto_map),
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="batched_mm",  # whose products a `Matrix` can take over
    )
    if hasattr(model.config, "rescale_every"):
        model.config.rescale_every = 0  # as in training; otherwise RWKV divides its weights in place
    return model


def stays_float32(model: Any, name: str) -> bool:
    """Says whether transformers keeps a tensor in float32, whatever dtype the model is loaded in."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in model._keep_in_fp32_modules_strict or ())


def param_refs(model: nn.Module) -> Iterator[ParamRef]:
    """Yields each entry of the state dict. A tied tensor comes once under each of its names."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    yield ParamRef(f"{prefix}.{name}".lstrip("."), tensor, module, table)


def renamed_on_disk(model: nn.Module) -> dict[str, str]:
    """Maps each name that checkpoints have for an otherwise equal tensor to its name in the model."""
    in_memory = {ref.name: torch.empty(ref.tensor.shape, device="meta") for ref in param_refs(model)}
    on_disk = revert_weight_conversion(model, in_memory)
    names = {id(tensor): name for name, tensor in in_memory.items()}
    return {
        name: names[id(tensor)] for name, tensor in on_disk.items() if id(tensor) in names and name not in in_memory
    }


def experts_on_disk(model: nn.Module, packed: dict[str, list[str]]) -> dict[str, str]:
    """Maps the names that checkpoints have for single experts' weights to the parts of the `packed` tensors.

    Small numbered tensors are sent through transformers' own conversion, to see where each part ends up.
    """
    shapes = {ref.name: ref.tensor.shape for ref in param_refs(model)}
    part_names = [part for parts in packed.values() for part in parts]
    rows, columns = _MARKER_SHAPE
    markers = torch.arange(len(part_names) * rows * columns).view(len(part_names), rows, columns)
    stacks = markers.split([len(parts) for parts in packed.values()])
    in_memory = {name: stack.view(shapes[name][0], -1, columns) for name, stack in zip(packed, stacks, strict=True)}
    found = {}
    for name, tensor in revert_weight_conversion(model, in_memory).items():
        index = int(tensor.min()) // (rows * columns)
        if torch.equal(tensor, markers[index]):
            found[name] = part_names[index]
    return found
