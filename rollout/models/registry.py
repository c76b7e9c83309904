"""Reads a folder's `ModelConfig`: that of a native family, or one traced from transformers' code."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from rollout.models.config import ModelConfig
from rollout.models.families import FAMILIES
from rollout.models.families.common import ATTENTION_LAYER_TYPES, Fields, NotNative
from rollout.models.families.rope import read_rope
from rollout.protocol.errors import StartupError
from rollout.sync.checkpoint.folders import model_folders
from rollout.sync.checkpoint.saved_files import CONFIG, GENERATION_CONFIG
from rollout.weights.model_config import family_of

_OTHER_INPUTS = ("vision_config", "audio_config", "text_config")
SUPPORTED = (
    f"Supported: unquantised text decoders, natively of the types {', '.join(FAMILIES)}, and others with ordinary "
    "attention through transformers"
)


def _why_unsupported(config: Any) -> str | None:
    """Returns what rules a model out for the native and the transformers implementation alike, if anything does."""
    if getattr(config, "quantization_config", None):
        return "is quantised (quantization_config)"
    if getattr(config, "is_encoder_decoder", False):
        return "has an encoder (is_encoder_decoder)"
    if not getattr(config, "is_causal", True):
        return "is an encoder (is_causal is false)"
    return None


def _other_layer_types(config: Any, known: tuple[str, ...]) -> str:
    return ", ".join(sorted(set(getattr(config, "layer_types", None) or ()) - set(known)))


def _max_positions(config: Any, is_native: bool) -> int:
    """Returns the length of the context, which RoPE scaling can stretch beyond `max_position_embeddings`."""
    positions: int = getattr(config, "max_position_embeddings", 0)
    rope = getattr(config, "rope_parameters", None) or {}
    rope_type = rope.get("rope_type")
    if rope_type == "yarn":
        unscaled = rope["original_max_position_embeddings"]
    elif rope_type == "linear" or (rope_type == "dynamic" and is_native):  # transformers scales by a whole batch
        unscaled = positions
    else:
        return positions
    return max(positions, int(unscaled * (rope.get("factor") or 1)))


def _native_fields(config: Any) -> Fields | None:
    """Returns what a native family reads from a text config, or None if transformers' code has to run it."""
    name = family_of(config)
    if name not in FAMILIES:
        return None
    family = FAMILIES[name]
    rotary_part = config.rope_parameters.get("partial_rotary_factor", 1)
    if rotary_part != 1 and not family.is_partly_rotary:
        raise StartupError(f"The config has partial_rotary_factor={rotary_part}. Supported: 1")
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in family.activations or _other_layer_types(config, family.layer_types):
        return None
    try:
        fields = family.read(config)
        if "ropes" not in fields:
            fields["ropes"] = (read_rope(config),)
    except NotNative:
        return None
    same_names = ("intermediate_size", "rms_norm_eps", "tie_word_embeddings")
    fields |= {field: getattr(config, field) for field in same_names if field not in fields}
    return fields | {"implementation": name}


def _traced_fields(config: Any, has_own_code: bool) -> Fields:
    # Imported late, as transformers' models take seconds to import.
    from rollout.models.hf_backend.probe import trace_layers

    try:
        if other_inputs := [name for name in _OTHER_INPUTS if getattr(config, name, None)]:
            raise ValueError(f"it takes more than text ({', '.join(other_inputs)})")
        if other_layers := _other_layer_types(config, ATTENTION_LAYER_TYPES):
            raise ValueError(f"it has layers that are not ordinary attention (layer_types has {other_layers})")
        if not has_own_code:
            config.auto_map = {}
        layers = trace_layers(config, _max_positions(config, is_native=False))
    except Exception as error:
        raise StartupError(f"This {config.model_type!r} model cannot run: {error}. {SUPPORTED}") from error
    return {"implementation": "transformers", "layers": layers}


def _eos_ids(folder: Path, config: Any) -> list[int]:
    file = folder / GENERATION_CONFIG
    eos = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
    if eos is None:
        eos = getattr(config, "eos_token_id", None)
    return [eos] if isinstance(eos, int) else list(eos or ())


def read_config(folder: Path, trust_remote_code: bool, **changes: Any) -> ModelConfig:
    """Reads the config of a model, or of an adapter's base. `changes` replace fields of it."""
    folders = model_folders(folder)
    folder = folders.holding(CONFIG)
    try:
        family = FAMILIES.get(json.loads((folder / CONFIG).read_bytes()).get("model_type"))
        trusted = trust_remote_code and not (family and family.ships_stock_code)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        config.update(changes)
    except Exception as error:  # validators raise errors of their own
        raise StartupError(f"The config in {folder} cannot be read: {error}") from error
    if problem := _why_unsupported(config):
        raise StartupError(f"This {config.model_type!r} model {problem}. {SUPPORTED}")

    has_own_code = trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    native_fields = None if has_own_code else _native_fields(config)
    fields = native_fields or _traced_fields(config, has_own_code)
    return ModelConfig(
        transformers_config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=_max_positions(config, is_native=native_fields is not None),
        dtype=config.dtype or torch.float32,
        has_master_weights=getattr(config, "has_master_weights", False),
        eos_ids=_eos_ids(folders.holding(GENERATION_CONFIG), config),
        **fields,
    )
