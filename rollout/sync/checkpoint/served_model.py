"""The engine's model as checkpoints and trainers know it, which for a multimodal one is under other names."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rollout.protocol.sync_commands import Schema, with_own_prefix
from rollout.sync.checkpoint.multimodal import OtherNames, is_multimodal


@dataclass(frozen=True)
class ServedModel:
    """What a checkpoint needs to know of the engine's model, beside its schema."""

    config: Any  # transformers', and of the whole model
    embedding_name: str
    head_name: str
    is_native: bool = True

    @property
    def has_own_code(self) -> bool:
        return not self.is_native and "AutoModelForCausalLM" in getattr(self.config, "auto_map", {})

    @cached_property
    def other_names(self) -> OtherNames:
        if self.has_own_code or not is_multimodal(self.config):
            return OtherNames({}, [])
        # Imported late, as transformers' models take seconds to import.
        from rollout.sync.checkpoint.other_names import other_names

        return other_names(self.config, self.embedding_name, self.head_name)

    def own_name(self, name: str) -> str | None:
        """Returns the engine's name for a tensor, or None if it is a tower's."""
        if any(re.search(pattern, name) for pattern in self.other_names.towers):
            return None
        return with_own_prefix(name, self.other_names.prefixes)

    def add_other_names(self, schema: Schema) -> None:
        """Lets a sync come from the whole of a multimodal model, or from its language model alone."""
        schema.prefixes = self.other_names.prefixes
        schema.ignored += self.other_names.towers
