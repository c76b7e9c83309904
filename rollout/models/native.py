"""Decides whether a native family can run a config, and has that family read it."""

from typing import Any

import transformers
from packaging.version import Version

from rollout.models.families import FAMILIES
from rollout.models.families.common import Family, Fields, NotNative
from rollout.models.families.multimodal import WRAPPERS
from rollout.models.families.rope import read_rope
from rollout.protocol.errors import StartupError
from rollout.weights.model_config import family_of


def native_fields(config: Any) -> Fields:
    """Returns what a native family reads from a config. Raises NotNative if transformers' code has to run it."""
    text_config = config.get_text_config(decoder=True)
    name = family_of(text_config)
    if name not in FAMILIES or (config is not text_config and family_of(config) not in WRAPPERS):
        raise NotNative(f"model_type={config.model_type!r}")
    family = FAMILIES[name]
    if Version(transformers.__version__).release < Version(family.since).release:
        raise NotNative(f"{name} as transformers computes it before {family.since}")
    rotary_part = text_config.rope_parameters.get("partial_rotary_factor", 1)
    if rotary_part != 1 and not family.is_partly_rotary:
        raise StartupError(f"The config has partial_rotary_factor={rotary_part}. Supported: 1")
    _check_settings(text_config, family)

    fields = family.read(text_config)
    if config is not text_config:
        fields |= WRAPPERS[family_of(config)].read(config)
    if "ropes" not in fields:
        fields["ropes"] = (read_rope(text_config),)
    same_names = ("intermediate_size", "rms_norm_eps", "tie_word_embeddings")
    fields |= {field: getattr(text_config, field) for field in same_names if field not in fields}
    return fields | {"implementation": name}


def _check_settings(config: Any, family: Family) -> None:
    """Raises NotNative for an activation, a type of layer or a setting of single layers that the family lacks."""
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in family.activations:
        raise NotNative(f"the activation {activation!r}")
    if other_types := set(getattr(config, "layer_types", None) or ()) - set(family.layer_types):
        raise NotNative(f"{', '.join(sorted(other_types))} in layer_types")
    by_layer = config.to_dict().get("per_layer_config") or {}
    if others := {field for fields in by_layer.values() for field in fields} - set(family.per_layer_fields):
        raise NotNative(f"{', '.join(sorted(others))} in per_layer_config")
