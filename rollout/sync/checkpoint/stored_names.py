"""From the names in a checkpoint to the model's: wrappers' prefixes come off, and what is no part of it is skipped."""

import re
from collections.abc import Collection

from rollout.protocol.sync_commands import with_own_prefix
from rollout.sync.sources.unwrap import checkpoint_name

# The attributes under which PEFT, DDP and TRL's value-head and PPO wrappers keep the model.
_WRAPPERS = {"base_model", "model", "module", "pretrained_model", "policy"}
_COMPUTED = re.compile(r"rotary_emb\.|\.(inv_freq|(cos|sin)_cached|masked_bias|(attn|attention)\.bias|_extra_state)$")
_ADAPTER = re.compile(r"lora_|\.(modules_to_save|original_module|token_adapter|ia3_l)\b")
_NUMBER = re.compile(r"\.\d+\.")


class ModelNames:
    """The names under which a model takes tensors."""

    def __init__(self, names: Collection[str], prefixes: dict[str, str]) -> None:
        """`prefixes` are those of a multimodal model, as in `Schema`."""
        self._prefixes = prefixes
        self._names = set(names)
        self._roots = sorted({name.partition(".")[0] for name in names if name.count(".") > 1})
        self._modules = {name.rpartition(".")[0] for name in names}
        self._layer_lists = tuple({name[: found.start() + 1] for name in names if (found := _NUMBER.search(name))})

    def find(self, stored: str) -> str | None:
        """Returns the model's name for a stored tensor, if it has one."""
        if stored in self._names:
            return stored
        return next((name for name in self._spellings(stored) if name in self._names), None)

    def is_skippable(self, stored: str) -> bool:
        """Says whether a tensor that `find` does not know can be left out without changing what was saved.

        A value head or a cached table can. A quantisation scale, a LoRA factor or a further layer cannot.
        """
        if _COMPUTED.search(stored):
            return True
        if _ADAPTER.search(stored):
            return False
        for name in self._spellings(stored):
            if name.rpartition(".")[0] in self._modules:
                return False
            if name.startswith(self._layer_lists) and name.endswith((".weight", ".bias")):
                return False
        return True

    def _spellings(self, stored: str) -> list[str]:
        parts = checkpoint_name(stored).replace(".base_layer.", ".").split(".")
        names = [".".join(parts)]
        while len(parts) > 1 and parts[0] in _WRAPPERS:
            parts = parts[1:]
            names.append(".".join(parts))
        names += [f"{root}.{names[-1]}" for root in self._roots]  # a model that was saved without its head
        return [with_own_prefix(name, self._prefixes) for name in names]
