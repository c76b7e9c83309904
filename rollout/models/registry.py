"""Reads a folder's `ModelConfig`: that of a native family, or one traced from transformers' code."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from rollout.models.config import ModelConfig
from rollout.models.families import FAMILIES
from rollout.models.families.common import Fields, NotNative
from rollout.models.families.multimodal import WRAPPERS
from rollout.models.native import native_fields
from rollout.protocol.errors import StartupError
from rollout.sync.checkpoint.folders import model_folders
from rollout.sync.checkpoint.saved_files import CONFIG, GENERATION_CONFIG

SUPPORTED = "Supported: unquantised models that generate text from left to right"


def _why_unsupported(config: Any) -> str | None:
    """Returns what rules a model out for the native and the transformers implementation alike, if anything does."""
    quantization = getattr(config, "quantization_config", None)
    if quantization and (config.model_type, quantization.get("quant_method")) != ("gpt_oss", "mxfp4"):
        return "is quantised (quantization_config)"
    if getattr(config, "is_encoder_decoder", False):
        return "has an encoder (is_encoder_decoder)"
    if not getattr(config, "is_causal", True):
        return "is an encoder (is_causal is false)"
    if not hasattr(config.get_text_config(decoder=True), "hidden_size"):
        return "is not one stack of layers (it has no hidden_size)"
    return None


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


def _traced_fields(config: Any, text_config: Any, has_own_code: bool) -> Fields:
    # Imported late, as transformers' models take seconds to import.
    from rollout.models.hf_backend.self_check import trace_model

    if not has_own_code:
        config.auto_map = {}
    trace_for = functools.cache(functools.partial(trace_model, config, _max_positions(text_config, is_native=False)))
    try:
        trace = trace_for(1)
    except Exception as error:
        raise StartupError(f"This {config.model_type!r} model cannot run: {error}. {SUPPORTED}") from error
    return trace.config_fields() | {"implementation": "transformers", "trace": trace_for}


def _eos_ids(folder: Path, config: Any, text_config: Any) -> list[int]:
    file = folder / GENERATION_CONFIG
    generation_config = json.loads(file.read_bytes()) if file.exists() else {}
    stated = [generation_config.get("eos_token_id")]
    stated += [getattr(part, "eos_token_id", None) for part in (config, text_config)]
    eos: int | list[int] = next((ids for ids in stated if ids is not None), [])
    return [eos] if isinstance(eos, int) else list(eos)


def _transformers_config(folder: Path, trust_remote_code: bool) -> tuple[Any, bool]:
    """Returns transformers' config, and whether the folder's own modelling code is to run."""
    model_type = json.loads((folder / CONFIG).read_bytes()).get("model_type")
    family = FAMILIES.get(model_type)
    known = family or WRAPPERS.get(model_type)
    if known and model_type not in CONFIG_MAPPING:
        if not trust_remote_code:
            installed = transformers.__version__
            raise ValueError(f"{model_type!r} needs transformers {known.since} or newer, and this is {installed}")
    elif family and family.ships_stock_code:
        trust_remote_code = False
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    return config, trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def read_config(folder: Path, trust_remote_code: bool, **changes: Any) -> ModelConfig:
    """Reads the config of a model, or of an adapter's base. `changes` replace fields of it and of its text config."""
    folders = model_folders(folder)
    folder = folders.holding(CONFIG)
    try:
        config, has_own_code = _transformers_config(folder, trust_remote_code)
        text_config = config.get_text_config(decoder=True)
        config.update(changes)
        text_config.update(changes)
    except Exception as error:  # validators raise errors of their own
        raise StartupError(f"The config in {folder} cannot be read: {error}") from error
    if problem := _why_unsupported(config) or _why_unsupported(text_config):
        raise StartupError(f"This {config.model_type!r} model {problem}. {SUPPORTED}")
    if config is not text_config:  # the head belongs to the whole model
        text_config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)

    fields: Fields = {
        "vocab_size": text_config.vocab_size,
        "max_positions": _max_positions(text_config, is_native=True),
    }
    try:
        if has_own_code:
            raise NotNative("the maths of a model's own code")
        fields |= native_fields(config)
    except NotNative as lack:
        fields["native_code_lacks"] = str(lack)
    if "native_code_lacks" in fields:
        fields |= _traced_fields(config, text_config, has_own_code)
    # gpt-oss's config names no dtype, and its MXFP4 experts are read as bfloat16.
    default_dtype = torch.bfloat16 if getattr(config, "quantization_config", None) else torch.float32
    return ModelConfig(
        transformers_config=config,
        hidden_size=text_config.hidden_size,
        dtype=config.dtype or text_config.dtype or default_dtype,
        has_master_weights=getattr(config, "has_master_weights", False),
        eos_ids=_eos_ids(folders.holding(GENERATION_CONFIG), config, text_config),
        **fields,
    )
