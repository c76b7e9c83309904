"""A LoRA adapter without its model."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from rollout.protocol.errors import SyncError
from rollout.weights.modules import Merged, Source, Update, checkpoint_name

_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")
_OTHER_MATHS = ("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "layer_replication")
_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


class Adapter:
    """For `update_weights`: it replaces the engine's adapter, and leaves the base as it is.

    `tensors` has PEFT's names, as `get_peft_model_state_dict` gives them. `config` is a `LoraConfig` or its dict.
    """

    def __init__(self, tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]], config: Any) -> None:
        self.tensors = dict(tensors)
        self._config = dict(config) if isinstance(config, Mapping) else vars(config)
        kind = self._config.get("peft_type") or "LORA"
        if other := [name for name in _OTHER_MATHS if self._config.get(name)] or [kind] * (kind != "LORA"):
            raise SyncError(f"Only plain LoRA can be sent without its model, and this config has {other[0]}")
        if (start := self._config.get("init_lora_weights", True)) not in _LEAVE_THE_BASE:
            raise SyncError(f"init_lora_weights={start!r} changes the base weights, so send the PEFT model itself")
        if "lora_alpha" not in self._config:
            raise SyncError("The adapter's config has no lora_alpha")

    def pairs(self) -> list[tuple[str, Source]]:
        pairs: list[tuple[str, Source]] = []
        factors: dict[str, dict[str, Tensor]] = {}
        for name, tensor in self.tensors.items():
            name = checkpoint_name(name).removeprefix("base_model.model.")
            if not (found := _FACTOR.fullmatch(name)):
                pairs.append((name.replace(".base_layer.", "."), tensor))
            elif factors.setdefault(found[1], {}).setdefault(found[2], tensor) is not tensor:
                raise SyncError(f"{found[1]} has the factors of more than one adapter")
        for module, own in factors.items():
            if len(own) < 2 or {own["A"].dim(), own["B"].dim()} != {2}:
                raise SyncError(f"{module} needs both a lora_A and a lora_B, as matrices")
            base = torch.empty(own["B"].shape[0], own["A"].shape[1], device="meta")
            update = Update(own["B"], own["A"], self._scale(module, own["A"].shape[0]))
            pairs.append((f"{module}.weight", Merged(base, [update])))
        return pairs

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(
            next(own, self._config["lora_alpha"]) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        )


def refuse_half_of_a_tie(names: list[str], aliases: dict[str, str]) -> None:
    """PEFT trains its copy of a tied module apart, while the engine would change both."""
    for alias, name in aliases.items():
        if (alias in names) != (name in names):
            raise SyncError(f"{alias} and {name} are tied in this model, but the adapter changes only one of them")
