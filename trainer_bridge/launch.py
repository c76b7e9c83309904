"""A private engine beside the trainer."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from rollout.api.session import Session
from rollout.engine.text import has_tokenizer
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.options import EngineOptions
from rollout.server.private import PrivateServer
from rollout.weights.modules import Merged, module_tensors, unwrapped
from trainer_bridge.http import HttpChannel


def _compute_dtype(model: nn.Module, device: torch.device) -> torch.dtype:
    """What the trainer's forward pass runs in, which under autocast is not what its master weights are."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    # A small low-rank update survives merging only in float32.
    dtypes = {torch.float32 if isinstance(tensor, Merged) else tensor.dtype for _, tensor in module_tensors(model)}
    widest: torch.dtype = functools.reduce(torch.promote_types, dtypes)
    return torch.float32 if widest == torch.float64 else widest


def _tokenizer_source(name: str) -> str | None:
    """Where the model was loaded from, if a tokenizer may be there too."""
    if Path(name).is_dir():
        return name if name and has_tokenizer(Path(name)) else None
    with contextlib.suppress(ValueError):
        return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else None
    return None


def _describe(model: nn.Module, folder: str) -> dict[str, Any]:
    """Saves a live model's config, and returns the options of an engine that waits for its weights."""
    inner = unwrapped(model)
    if not hasattr(inner, "config"):
        raise InvalidRequest(f"launch needs a hub id, a folder or a Hugging Face model, not a {type(inner).__name__}")
    inner.config.to_json_file(Path(folder) / "config.json")
    if getattr(inner, "generation_config", None):
        (Path(folder) / "generation_config.json").write_text(
            json.dumps({"eos_token_id": inner.generation_config.eos_token_id})
        )
    device = next(inner.parameters()).device
    return {
        "tokenizer": _tokenizer_source(inner.config.name_or_path),
        "device": device,
        "dtype": _compute_dtype(model, device),
        "initial_weights": "none",
    }


class _LaunchedChannel(HttpChannel):
    def __init__(self, server: PrivateServer, timeout: float) -> None:
        super().__init__(server.url, server.api_key, timeout)
        self._server = server

    async def close(self) -> None:
        await super().close()
        await self._server.stop()


async def _connect(server: PrivateServer, timeout: float) -> HttpChannel:
    try:
        await server.wait_until_ready()
    except BaseException:
        await server.stop()
        raise
    return _LaunchedChannel(server, timeout)


def launch(model: Any, options: dict[str, Any]) -> tuple[Session, PrivateServer]:
    """Returns when the engine serves `model`: a hub id, a folder, or a live model, whose weights are version 0."""
    is_live = isinstance(model, nn.Module)
    with tempfile.TemporaryDirectory(prefix="rollout-config-") as folder:
        given = {name: value for name, value in options.items() if value not in (None, "auto")}
        parsed = (
            EngineOptions.parse(folder, **_describe(model, folder) | given)
            if is_live
            else EngineOptions.parse(model, **given)
        )
        server = PrivateServer(parsed)
        session = Session(_connect(server, parsed.timeout))
        session.wait_until_open()
    try:
        if is_live:
            with session.sync("auto", version=0) as sync:
                sync.put_all(model)
    except BaseException:
        session.close()
        raise
    return session, server
