"""From a model as a trainer holds it to tensors under their checkpoint names. The model is never changed."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollout.protocol.errors import SyncError
from rollout.weights.shards import Sharded, flat_shards

# Inserted into names by torch.compile, FSDP and activation checkpointing.
_WRAPPER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class Update(NamedTuple):
    left: Any  # [rows, rank]
    right: Any  # [rank, columns]
    scale: float
    magnitudes: Any = None  # DoRA's, one a row
    transposed: bool = False  # as the factors of an embedding or a Conv1D are


def checkpoint_name(name: str) -> str:
    parts = [part for part in name.split(".") if part not in _WRAPPER_NAMES]
    return ".".join(parts).removeprefix("module.")


class Merged:
    """A weight plus its low-rank updates, worked out in float32 a few rows at a time."""

    def __init__(self, base: Any, updates: list[Update]) -> None:
        self.base, self.shape, self.device = base, base.shape, base.device
        self.updates = updates

    @property
    def is_separable(self) -> bool:
        return len(self.updates) == 1 and self.updates[0].magnitudes is None

    @property
    def is_bare(self) -> bool:
        """Whether it stands for an update to a base that is not at hand."""
        return bool(self.device.type == "meta")

    @property
    def factors(self) -> tuple[Any, Any, float]:
        """Of a separable one: LoRA's A, its B and its scale."""
        left, right, scale, _, transposed = self.updates[0]
        return (left, right, scale) if transposed else (right, left, scale)

    def with_factors(self, convert: Callable[[Any], Any]) -> "Merged":
        updates = [
            u._replace(
                left=convert(u.left),
                right=convert(u.right),
                magnitudes=None if u.magnitudes is None else convert(u.magnitudes),
            )
            for u in self.updates
        ]
        return Merged(self.base, updates)

    def of_rows(self, base: Tensor, rows: range | slice) -> "Merged":
        """Given those rows of the base."""
        updates, part = [], slice(rows.start, rows.stop)
        for left, right, scale, magnitudes, transposed in self.updates:
            left, right = (left.T, right.T) if transposed else (left, right)
            updates.append(Update(left[part], right, scale, None if magnitudes is None else magnitudes[part]))
        return Merged(base, updates)

    def __getitem__(self, rows: slice) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            merged: Tensor = self.base[rows].float()
            for left, right, scale, magnitudes, _ in self.of_rows(merged, rows).updates:
                merged = torch.addmm(merged, left.float(), right.float(), alpha=scale)
                if magnitudes is not None:
                    merged *= (magnitudes.float() / merged.norm(dim=1))[:, None]
            return merged


Source = Tensor | Sharded | Merged
_Own = Callable[[Any], dict[str, Any]]  # a module's own tensors


def unwrapped(model: nn.Module) -> Any:
    """The Hugging Face model inside DDP, torch.compile and PEFT."""
    for name in ("module", *_WRAPPER_NAMES):
        if (inner := model._modules.get(name)) is not None:
            return unwrapped(inner)
    peft = sys.modules.get("peft")
    if peft and isinstance(model, peft.PeftModel):
        config = model.active_peft_config
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise SyncError(f"PEFT's {config.peft_type.value} cannot be merged into weights. LoRA and DoRA can")
        return unwrapped(model.get_base_model())
    return unwrapped(model.model) if peft and isinstance(model, peft.tuners.tuners_utils.BaseTuner) else model


def _lora_tensors(layer: Any, prefix: str, own: _Own) -> Iterator[tuple[str, Source]]:
    from peft.tuners import lora

    if type(layer) not in (lora.Linear, lora.Embedding):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise SyncError(f"{prefix[:-1]} is a {kind}, which cannot be merged on the way. LoRA and DoRA layers can")
    base = own(layer.base_layer)
    updates: list[Update] = []
    bias = base.get("bias")
    is_transposed = isinstance(layer, lora.Embedding) or layer.fan_in_fan_out
    active = [name for name in layer.active_adapters if name in layer.r]
    if layer.disable_adapters and layer.merged:
        raise SyncError(f"{prefix[:-1]} has adapters that are both merged and disabled. Unmerge them first")
    for name in () if layer.disable_adapters or layer.merged else active:
        scale, variant = layer.scaling[name], type(layer.lora_variant.get(name)).__name__
        if variant != "NoneType" and (variant != "DoraLinearVariant" or len(active) > 1 or is_transposed):
            raise SyncError(f"{prefix[:-1]} uses {variant}, which cannot be merged on the way")
        if isinstance(layer, lora.Embedding):
            factors = (own(each)[name] for each in (layer.lora_embedding_A, layer.lora_embedding_B))
            updates.append(Update(next(factors), next(factors), scale, transposed=True))
            continue
        magnitudes = own(layer.lora_magnitude_vector[name])["weight"] if variant != "NoneType" else None
        down, up = own(layer.lora_A[name])["weight"], own(layer.lora_B[name])["weight"]
        updates.append(
            Update(down, up, scale, transposed=True) if is_transposed else Update(up, down, scale, magnitudes)
        )
        if isinstance(extra := own(layer.lora_B[name]).get("bias"), Sharded):
            raise SyncError(f"{prefix[:-1]} has a lora_bias, which cannot be merged under FSDP. It can under FSDP2")
        if extra is not None:
            bias = extra.float() * scale + (0 if bias is None else bias.float())
    yield f"{prefix}weight", Merged(base["weight"], updates) if updates else base["weight"]
    if bias is not None:
        yield f"{prefix}bias", bias


def _walk(module: Any, prefix: str, own: _Own) -> Iterator[tuple[str, Source]]:
    if peft := sys.modules.get("peft"):
        if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
            yield from _lora_tensors(module, prefix, own)
            return
        if isinstance(module, peft.utils.ModulesToSaveWrapper):
            trained = [
                module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save
            ]
            active = trained[0] if trained and not module.disable_adapters else module.original_module
            yield from _walk(active, prefix, own)
            return
    if _inside_wrappers(module) is module:
        yield from ((prefix + name, tensor) for name, tensor in own(module).items())
    for name, child in module._modules.items():  # unlike named_children, this lists a shared module under each name
        if child is not None:
            yield from _walk(child, prefix if name in _WRAPPER_NAMES else f"{prefix}{name}.", own)


def _inside_wrappers(module: Any) -> Any:
    return next((_inside_wrappers(child) for name, child in module._modules.items() if name in _WRAPPER_NAMES), module)


def module_tensors(model: nn.Module) -> list[tuple[str, Source]]:
    flat = flat_shards(model)

    def own(module: Any) -> dict[str, Any]:
        module = _inside_wrappers(module)
        tensors = module._parameters | module._buffers | flat.get(id(module), {})
        left_out = {"_flat_param", *module._non_persistent_buffers_set}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None and name not in left_out}

    return list(_walk(unwrapped(model), "", own))
