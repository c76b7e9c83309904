"""From a model as a trainer holds it to tensors under their checkpoint names. The model is never changed."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rollout.protocol.errors import SyncError

# Inserted into names by torch.compile, FSDP and activation checkpointing.
_WRAPPER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

Update = tuple[Tensor, Tensor, float, Tensor | None]  # [rows, rank], [rank, columns], scale, DoRA's row magnitudes


def checkpoint_name(name: str) -> str:
    parts = [part for part in name.split(".") if part not in _WRAPPER_NAMES]
    return ".".join(parts).removeprefix("module.")


class Merged:
    """A weight plus its low-rank updates, worked out in float32 a few rows at a time."""

    def __init__(self, base: Tensor, updates: list[Update]) -> None:
        self.base, self.shape, self.device = base, base.shape, base.device
        self._updates = updates

    def __getitem__(self, rows: slice) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            merged = self.base[rows].float()
            for left, right, scale, magnitudes in self._updates:
                merged = torch.addmm(merged, left[rows].float(), right.float(), alpha=scale)
                if magnitudes is not None:
                    merged *= (magnitudes[rows].float() / merged.norm(dim=1))[:, None]
            return merged


def unwrapped(model: nn.Module) -> Any:
    """The Hugging Face model inside DDP, torch.compile and PEFT."""
    for name in ("module", *_WRAPPER_NAMES):
        if inner := model._modules.get(name):
            return unwrapped(inner)
    peft = sys.modules.get("peft")
    if peft and isinstance(model, peft.PeftModel):
        config = model.active_peft_config
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise SyncError(f"PEFT's {config.peft_type.value} cannot be merged into weights. LoRA and DoRA can")
        return unwrapped(model.get_base_model())
    return unwrapped(model.model) if peft and isinstance(model, peft.tuners.tuners_utils.BaseTuner) else model


def _lora_tensors(layer: Any, prefix: str) -> Iterator[tuple[str, Tensor | Merged]]:
    from peft.tuners import lora

    if type(layer) not in (lora.Linear, lora.Embedding):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise SyncError(f"{prefix[:-1]} is a {kind}, which cannot be merged on the way. LoRA and DoRA layers can")
    base = layer.base_layer
    updates: list[Update] = []
    bias = getattr(base, "bias", None)
    active = [name for name in layer.active_adapters if name in layer.r]
    if layer.disable_adapters and layer.merged:
        raise SyncError(f"{prefix[:-1]} has adapters that are both merged and disabled. Unmerge them first")
    for name in () if layer.disable_adapters or layer.merged else active:
        scale, variant = layer.scaling[name], type(layer.lora_variant.get(name)).__name__
        if variant != "NoneType" and (variant != "DoraLinearVariant" or len(active) > 1):
            raise SyncError(f"{prefix[:-1]} uses {variant}, which cannot be merged on the way")
        if isinstance(layer, lora.Embedding):
            updates.append((layer.lora_embedding_A[name].T, layer.lora_embedding_B[name].T, scale, None))
            continue
        magnitudes = layer.lora_magnitude_vector[name].weight if variant != "NoneType" else None
        updates.append((layer.lora_B[name].weight, layer.lora_A[name].weight, scale, magnitudes))
        if (extra := layer.lora_B[name].bias) is not None:
            bias = extra.float() * scale + (0 if bias is None else bias.float())
    yield f"{prefix}weight", Merged(base.weight, updates) if updates else base.weight
    if bias is not None:
        yield f"{prefix}bias", bias


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, Tensor | Merged]]:
    if peft := sys.modules.get("peft"):
        if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
            yield from _lora_tensors(module, prefix)
            return
        if isinstance(module, peft.utils.ModulesToSaveWrapper):
            trained = [
                module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save
            ]
            yield from _walk(trained[0] if trained and not module.disable_adapters else module.original_module, prefix)
            return
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module._modules.items():  # unlike named_children, this lists a shared module under each name
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def module_tensors(model: nn.Module) -> list[tuple[str, Tensor | Merged]]:
    return list(_walk(unwrapped(model), ""))
