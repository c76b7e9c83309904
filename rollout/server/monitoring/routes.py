"""Serves what the monitor has recorded, as Prometheus metrics and as a status page."""

import asyncio
import base64
import hashlib
import time
from pathlib import Path
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from rollout.frontend.observer import EndedSample
from rollout.frontend.tokenizer import Tokenizer
from rollout.protocol.commands import GetHealth
from rollout.server.monitoring.recorder import MONITOR
from rollout.server.monitoring.versions import VersionFigures
from rollout.server.route import Route, json_reply
from rollout.server.state import state_of

_PAGE = Path(__file__).with_name("status.html").read_text(encoding="utf-8")
_SCRIPT = _PAGE.split("<script>")[1].split("</script>")[0]
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest())
_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH.decode()}'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
)
_GAUGES = {
    "version": "The version being served",
    "running": "Samples in the batch",
    "waiting": "Samples in the queue",
    "kv_cache_tokens": "The size of the KV cache",
    "kv_tokens_used": "KV that running samples hold",
    "kv_tokens_unshared": "KV that they would hold if they shared no prefix",
    "recurrent_states": "The recurrent states that the cache holds",
    "recurrent_states_used": "Recurrent states that running samples hold",
    "paused": "1 while paused",
    "asleep": "1 while asleep",
    "syncing": "1 while a sync is open",
    "has_weights": "0 while generation waits for a complete sync",
}
_VERSION_GAUGES = {
    "samples": "Samples that have ended under the version",
    "entropy": "The mean entropy of their tokens",
    "logprob": "The mean logprob of their tokens",
    "equal_groups": "The share of groups whose samples are all equal",
    "cut_off": "The share of samples that a length limit has cut off",
    "changed_weights": "The share of weights that the version's sync has changed",
    "weight_change": "The norm of that change, over the norm of the weights",
}
_EXPORTED_VERSIONS = 16  # a scrape may be several syncs after the last one
_SHOWN_TOKENS = 4096  # of a prompt or a sample


async def _page(_: web.Request) -> web.Response:
    """Serves the status page. It holds no data, so it needs no key."""
    return web.Response(text=_PAGE, content_type="text/html", headers={"Content-Security-Policy": _POLICY})


async def _history(request: web.Request) -> web.Response:
    """Serves the data that the status page draws."""
    state = await state_of(request)
    monitor = request.app[MONITOR]
    point = await monitor.poll(state.engine)
    history = {
        "now": point,
        "status": monitor.status,
        "time": time.time(),
        "points": list(monitor.points),
        "syncs": monitor.syncs(),
        "samples": list(monitor.samples),
        "versions": monitor.versions.figures(),
    }
    replicas = await state.engine.call(GetHealth())
    return json_reply({"model": state.model_name, "replicas": replicas} | history)


def _text_of(token_ids: list[int], tokenizer: Tokenizer | None) -> str:
    """Returns the text of tokens, or their ids if there is no tokenizer. The middle of a long one is left out."""
    num_left_out = len(token_ids) - _SHOWN_TOKENS
    if num_left_out > 0:
        start = _text_of(token_ids[: _SHOWN_TOKENS // 2], tokenizer)
        end = _text_of(token_ids[-_SHOWN_TOKENS // 2 :], tokenizer)
        return f"{start}\n[{num_left_out} tokens are left out]\n{end}"
    if tokenizer is None:
        return " ".join(map(str, token_ids))
    return tokenizer.vocabulary.decode([token for token in token_ids if token < tokenizer.vocabulary.size])


def _readable(group: list[EndedSample], tokenizer: Tokenizer | None) -> dict[str, Any]:
    samples = [
        {"text": _text_of(sample.token_ids, tokenizer), "tokens": len(sample.token_ids), "reason": sample.finish_reason}
        for sample in group
    ]
    return {"version": group[0].version, "prompt": _text_of(group[0].prompt_ids, tokenizer), "samples": samples}


async def _recent_group(request: web.Request) -> web.Response:
    """Serves the text of a group that has ended lately, or null if there is none."""
    state = await state_of(request)
    group = request.app[MONITOR].versions.recent_group().copy()
    return json_reply(await asyncio.to_thread(_readable, group, state.tokenizer) if group else None)


def _add_version_gauges(versions: list[VersionFigures], registry: CollectorRegistry) -> None:
    for name, meaning in _VERSION_GAUGES.items():
        gauge = Gauge(f"rollout_version_{name}", meaning, ["version"], registry=registry)
        for figures in versions[-_EXPORTED_VERSIONS:]:
            if (value := getattr(figures, name)) is not None:
                gauge.labels(figures.version).set(value)


async def _metrics(request: web.Request) -> web.Response:
    """Serves gauges that are read for this request, and then the monitor's counters."""
    state = await state_of(request)
    monitor = request.app[MONITOR]
    await monitor.poll(state.engine)
    gauges = CollectorRegistry()
    for name, meaning in _GAUGES.items():
        Gauge(f"rollout_{name}", meaning, registry=gauges).set(getattr(monitor.status, name))
    _add_version_gauges(monitor.versions.figures(), gauges)
    serving = Gauge("rollout_replica_serving", "0 if it is down or waits for a sync", ["replica"], registry=gauges)
    still_seconds = Gauge(
        "rollout_rank_still_seconds", "Since it last answered and advanced", ["replica", "rank"], registry=gauges
    )
    for replica_index, replica in enumerate(await state.engine.call(GetHealth())):
        serving.labels(replica_index).set(replica.state == "serving")
        for rank, health in enumerate(replica.ranks):
            still_seconds.labels(replica_index, rank).set(health.still_seconds)
    body = generate_latest(gauges) + generate_latest(monitor.registry)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


MONITORING_ROUTES = [
    Route("GET", "/", _page, "open", reply=str),
    Route("GET", "/history", _history, "page"),
    Route("GET", "/recent_group", _recent_group, "page"),
    Route("GET", "/metrics", _metrics, "api", reply=str),
]
