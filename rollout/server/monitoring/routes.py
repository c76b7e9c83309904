"""Serves what the monitor has recorded, as Prometheus metrics and as a status page."""

import base64
import hashlib
import time
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from rollout.protocol.commands import GetHealth
from rollout.server.monitoring.recorder import MONITOR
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
    }
    replicas = await state.engine.call(GetHealth())
    return json_reply({"model": state.model_name, "replicas": replicas} | history)


async def _metrics(request: web.Request) -> web.Response:
    """Serves gauges that are read for this request, and then the monitor's counters."""
    state = await state_of(request)
    monitor = request.app[MONITOR]
    await monitor.poll(state.engine)
    gauges = CollectorRegistry()
    for name, meaning in _GAUGES.items():
        Gauge(f"rollout_{name}", meaning, registry=gauges).set(getattr(monitor.status, name))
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
    Route("GET", "/metrics", _metrics, "api", reply=str),
]
