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
from rollout.weights.crew import crew_of
from rollout.weights.layout import dtype_name
from rollout.weights.modules import Merged, module_tensors, unwrapped
from rollout.weights.shards import compute_dtype_of, model_ranks
from trainer_bridge.http import HttpChannel, connect


def _stored_dtype(model: nn.Module) -> torch.dtype:
    dtypes = set()
    for name, tensor in module_tensors(model):
        if isinstance(tensor, Merged):  # a small low-rank update survives merging only in float32
            stays_apart = tensor.is_separable and not tensor.updates[0].transposed and "kv_b_proj" not in name
            dtypes.add(tensor.base.dtype if stays_apart else torch.float32)
        elif ".mlp.gate." not in name:  # a router that is wider than its model is so in the engine too
            dtypes.add(tensor.dtype)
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
    config = json.loads(inner.config.to_json_string()) | {"dtype": dtype_name(_stored_dtype(model))}
    (Path(folder) / "config.json").write_text(json.dumps(config))
    if getattr(inner, "generation_config", None):
        (Path(folder) / "generation_config.json").write_text(
            json.dumps({"eos_token_id": inner.generation_config.eos_token_id})
        )
    device = next(inner.parameters()).device
    # Only a trainer that computes in a narrower dtype than it stores has accepted rounding.
    narrower = (
        torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else compute_dtype_of(model)
    )
    return {
        "tokenizer": _tokenizer_source(inner.config.name_or_path),
        "device": device,
        "dtype": narrower,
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


def _start(model: Any, options: dict[str, Any]) -> tuple[Session, PrivateServer]:
    with tempfile.TemporaryDirectory(prefix="rollout-config-") as folder:
        if isinstance(model, nn.Module):
            parsed = EngineOptions.parse(folder, **_describe(model, folder) | options)
        else:
            parsed = EngineOptions.parse(model, **options)
        server = PrivateServer(parsed)
        session = Session(_connect(server, parsed.timeout), parsed.timeout)
        session.wait_until_open()
    return session, server


def launch(model: Any, options: dict[str, Any]) -> tuple[Session, str, str]:
    """Returns, with its URL and key, when the engine serves `model`. A live model's weights are version 0."""
    options = {name: value for name, value in options.items() if value not in (None, "auto")}
    group = options.pop("group", None)
    timeout, is_live = EngineOptions.parse("", **options).timeout, isinstance(model, nn.Module)
    ranks = torch.distributed.get_process_group_ranks(group) if group else model_ranks(model) if is_live else []
    crew, sessions = crew_of(ranks), list[Session]()

    def start() -> list[str]:
        session, server = _start(model, options)
        sessions.append(session)
        return [server.url, server.api_key]

    try:
        with crew.working(timeout):
            url, api_key = crew.by_lead(start, list[str])
        if not sessions:
            sessions.append(Session(connect([url], api_key, timeout), timeout))
        if is_live:
            sessions[0].sync("auto", group, version=0).update(model)
    except BaseException:
        for session in sessions:
            session.close()
        raise
    return sessions[0], url, api_key
