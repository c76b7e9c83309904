"""What an engine must know in order to serve a model that is being trained: its config, dtype and tokenizer."""

import contextlib
import copy
import functools
import json
import logging
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from rollout.frontend.tokenizer import has_tokenizer
from rollout.protocol.errors import InvalidRequest
from rollout.sync.sender.inputs import are_tied
from rollout.sync.sources.fsdp import compute_dtype_of
from rollout.sync.sources.peft_updates import Merged, Source
from rollout.sync.sources.unwrap import checkpoint_name, module_tensors, unwrapped

log = logging.getLogger("rollout")


def describe_model(model: nn.Module, folder: Path) -> dict[str, Any]:
    """Saves a live model's config in `folder`, and returns the options of an engine that waits for its weights."""
    inner = unwrapped(model)
    if not hasattr(inner, "config"):
        raise InvalidRequest(f"launch needs a hub id, a folder or a Hugging Face model, not a {type(inner).__name__}")
    tensors = dict(module_tensors(model))
    config = copy.deepcopy(inner.config)
    if _has_own_head(inner, tensors):
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
    device = next(inner.parameters()).device
    if merged := next((name for name, source in tensors.items() if _needs_float32(name, source)), None):
        log.info("The adapter on %s has to be merged, so the engine's default dtype is float32", merged)
        config.dtype = torch.float32
    elif compute_dtype := _compute_dtype(model, device):
        config.dtype = compute_dtype
        config.has_master_weights = True  # an explicit `dtype` would also let the engine round adapters away
    else:
        config.dtype = _widest_dtype(tensors)
    (folder / "config.json").write_text(config.to_json_string())
    if generation_config := getattr(inner, "generation_config", None):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": generation_config.eos_token_id}))
    return {"device": device, "initial_weights": "none"}


def _has_own_head(model: Any, tensors: dict[str, Source]) -> bool:
    """Whether the head can be trained apart from the embedding, whatever the config says."""
    paths = {module: checkpoint_name(path) for path, module in model.named_modules()}
    embedding = tensors.get(f"{paths.get(model.get_input_embeddings())}.weight")
    head = tensors.get(f"{paths.get(model.get_output_embeddings())}.weight")
    return head is not None and not are_tied(head, embedding)


def _needs_float32(name: str, source: Source) -> bool:
    """Whether the engine has to merge an update that PEFT keeps apart from its weight."""
    if not isinstance(source, Merged):
        return False
    if source.plain_lora and not source.plain_lora.transposed and "kv_b_proj" not in name:
        return False
    return source.needs_float32


def _widest_dtype(tensors: dict[str, Source]) -> torch.dtype:
    # A router that is wider than its model is so in the engine too.
    sources = [source for name, source in tensors.items() if ".mlp.gate." not in name]
    dtypes = {source.base.dtype if isinstance(source, Merged) else source.dtype for source in sources}
    widest: torch.dtype = functools.reduce(torch.promote_types, dtypes)
    return torch.float32 if widest == torch.float64 else widest


def _compute_dtype(model: nn.Module, device: torch.device) -> torch.dtype | None:
    """What the trainer casts its weights to, if it does. Only such a trainer has accepted rounding."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return compute_dtype_of(model)


def find_tokenizer(model: nn.Module, trust_remote_code: bool) -> str | None:
    """Returns where the model was loaded from, if a tokenizer that still fits it may be there too."""
    config = unwrapped(model).config
    source: str = config.name_or_path
    folder = _local_folder(source)
    if not folder or (Path(source).is_dir() and not has_tokenizer(folder)):
        return None
    vocab_size = config.get_text_config().vocab_size
    if vocab_size == _saved_vocab_size(folder, config):  # any rows beyond the tokenizer are its makers' padding
        return source

    from transformers import AutoTokenizer  # late, as it takes seconds to import

    tokens = len(AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code))
    if vocab_size <= tokens:
        return source
    log.warning(
        "The model has been resized to %d tokens, but the tokenizer of %s has %d. The engine will take and give "
        "only token ids, unless you pass your own: launch(model, tokenizer=tokenizer)",
        vocab_size,
        source,
        tokens,
    )
    return None


def _local_folder(source: str) -> Path | None:
    """The folder itself, or where the hub's cache has that model."""
    if source and Path(source).is_dir():
        return Path(source)
    with contextlib.suppress(ValueError):  # not a hub id either
        if isinstance(cached := try_to_load_from_cache(source, "config.json"), str):
            return Path(cached).parent
    return None


def _saved_vocab_size(folder: Path, config: Any) -> int | None:
    if not (folder / "config.json").is_file():
        return None
    saved = json.loads((folder / "config.json").read_bytes())
    default = getattr(type(config.get_text_config()), "vocab_size", None)  # which a text config may leave out
    vocab_size: int | None = (saved.get("text_config") or saved).get("vocab_size", default)
    return vocab_size
