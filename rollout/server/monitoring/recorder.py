"""What a server remembers of its work, for its log, its metrics and its status page."""

import asyncio
import functools
import logging
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from msgspec.structs import asdict, replace
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from rollout.frontend.observer import EndedSample, Observer
from rollout.protocol.commands import GetStatus
from rollout.protocol.errors import Failure, RolloutError
from rollout.protocol.outputs import FinishReason, Status, SyncReport
from rollout.protocol.worker import TokenTotals
from rollout.server.admission import AdmissionController
from rollout.server.monitoring.versions import VersionHistory

log = logging.getLogger("rollout")

Point = dict[str, float]  # the load at one time, and the output tokens until then

_POINT_SECONDS = 1
_MAX_POINTS = 1800
_RETRY_SECONDS = 0.02  # between polls that have found no running sample
_LOG_SECONDS = 10
_MAX_SYNCS = 200
_TIME_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_PLOTTED = ("running", "waiting", "kv_tokens_used", "kv_tokens_unshared")
_COUNTED = {
    "prompt_tokens": "Tokens in the prompts of all samples",
    "computed_tokens": "Tokens that went through the model: prefill, decode and rebuilds",
    "generated_tokens": "Output tokens",
    "preemptions": "Samples put back in the queue for want of KV",
    "drafted_tokens": "Draft tokens that were checked",
    "accepted_tokens": "Draft tokens that were accepted",
    "self_drafts": "Drafts that the model made for itself",
    "self_drafted_tokens": "Tokens in those drafts",
    "self_accepted_tokens": "Tokens in those drafts that were accepted",
}


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text[:500])


@dataclass
class _Sync:
    """What the replicas have reported of one sync. It was committed if any of them committed it."""

    time: float = 0
    report: SyncReport | None = None
    cause: str = ""
    num_replies: int = 0
    is_counted: bool = False


def _slowest(first: SyncReport, second: SyncReport) -> SyncReport:
    return replace(
        first,
        seconds=max(first.seconds, second.seconds),
        stall_seconds=max(first.stall_seconds, second.stall_seconds),
    )


def _load_of(point: Point) -> tuple[float, float]:
    return point["running"], point["waiting"]


class Monitor(Observer):
    """Owns the counters and the recent history of one server, and writes its log.

    It runs on the server's event loop. The frontend tells it of samples and syncs, and it polls for the rest.
    """

    def __init__(self) -> None:
        self.status: Status | None = None
        self.points: deque[Point] = deque(maxlen=_MAX_POINTS)
        self.samples: deque[tuple[int, FinishReason]] = deque(maxlen=4096)
        self.versions = VersionHistory()
        self._syncs: dict[str, _Sync] = {}  # the latest, by id
        self._has_uncounted_syncs = asyncio.Event()
        self._totals = dict.fromkeys(_COUNTED, 0)  # they never fall, as a restarted replica's do
        self._last_logged: Point | None = None  # where the next line of figures starts from
        self._quiet_until: dict[tuple[str, int], float] = {}  # by route and status
        self._following: asyncio.Task[None] | None = None
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "rollout", "registry": self.registry}
        self._counters = {name: Counter(name, meaning, **common) for name, meaning in _COUNTED.items()}
        requests = Counter("requests", "Requests answered", ["route", "status"], **common)
        self._requests_of = functools.cache(requests.labels)
        self._sync_outcomes = Counter("syncs", "Weight syncs", ["outcome"], **common)
        self._sync_bytes = Counter("sync_bytes", "Bytes in committed syncs", **common)
        self._sync_seconds = Histogram("sync_seconds", "From begin to commit", buckets=_TIME_BUCKETS, **common)
        self._stalls = Histogram("sync_stall_seconds", "Delay of running samples", buckets=_TIME_BUCKETS, **common)
        lengths = [2**power for power in range(2, 18)]
        by_reason = Histogram("output_tokens", "Lengths of samples", ["finish_reason"], buckets=lengths, **common)
        self._lengths_of = functools.cache(by_reason.labels)
        for outcome in ("committed", "aborted"):
            self._sync_outcomes.labels(outcome)

    def start(self, engine: AdmissionController, status: Status) -> None:
        """Starts to follow an engine that has just started, with this status."""
        self.status = status
        self._following = asyncio.create_task(self._follow(engine))

    def stop(self) -> None:
        if self._following:
            self._following.cancel()

    def sample_ended(self, sample: EndedSample) -> None:
        length = len(sample.token_ids)
        self.samples.append((length, sample.finish_reason))
        self._lengths_of(sample.finish_reason).observe(length)
        self.versions.add_sample(sample)

    def tokens_drawn(self, totals: TokenTotals) -> None:
        self.versions.add_tokens(totals)

    def sync_committed(self, sync_id: str, report: SyncReport) -> None:
        sync = self._sync_with(sync_id)
        if not sync.report and report.policy is None:
            self.versions.add_sync(report)
        sync.report = _slowest(sync.report, report) if sync.report else report
        self._note_reply(sync)

    def sync_aborted(self, sync_id: str, cause: str) -> None:
        sync = self._sync_with(sync_id)
        sync.cause = sync.cause or cause
        self._note_reply(sync)

    def syncs(self) -> list[dict[str, Any]]:
        """Lists the latest syncs, each as its report or as the cause of its abort."""
        records = []
        for sync in self._syncs.values():
            outcome = asdict(sync.report) if sync.report else {"error": _one_line(sync.cause)}
            records.append({"time": sync.time} | outcome)
        return records

    def answered(self, route: str, status: int, failure: Failure | None) -> None:
        """Counts an answer, and logs a failure unless one like it has just been logged."""
        self._requests_of(route, status).inc()
        if not failure or route == "/health":
            return
        last_sync = next(reversed(self._syncs.values()), _Sync())
        is_logged_already = last_sync.cause and last_sync.cause in failure.message
        if not is_logged_already and time.monotonic() >= self._quiet_until.get((route, status), 0):
            self._quiet_until[route, status] = time.monotonic() + _LOG_SECONDS
            log.info("%s answered %d: %s", route, status, _one_line(failure.message))

    async def poll(self, engine: AdmissionController) -> Point | None:
        """Returns the engine's figures now. One that is stuck or dead gives None, and leaves `status` as it was."""
        uncounted = [sync for sync in self._syncs.values() if not sync.is_counted]
        try:
            status = await asyncio.wait_for(engine.call(GetStatus()), 2 * _POINT_SECONDS)
        except (TimeoutError, RolloutError):
            return None
        for name, counter in self._counters.items():
            increase = max(0, getattr(status, name) - getattr(self.status, name, 0))
            counter.inc(increase)
            self._totals[name] += increase
        self.status = status
        if not status.syncing:  # so no replica has anything more to report
            for sync in uncounted:
                self._count(sync)
        return self._point({name: getattr(status, name) for name in _PLOTTED})

    async def _follow(self, engine: AdmissionController) -> None:
        """Polls the engine for as long as the server runs, but only while there is something to see."""
        await asyncio.gather(self._follow_generation(engine), self._follow_syncs(engine))

    async def _follow_generation(self, engine: AdmissionController) -> None:
        """Takes a point of zeros when work starts, and then one a second until a whole second has had no work."""
        while await engine.busy.wait():
            self._add_point(self._point(dict.fromkeys(_PLOTTED, 0)))
            had_work = True
            while had_work:
                had_work = await self._follow_one_second(engine)

    async def _follow_one_second(self, engine: AdmissionController) -> bool:
        """Adds the point of the next second, and returns whether there was work in it."""
        deadline = time.monotonic() + _POINT_SECONDS
        tokens_before = self.points[-1]["tokens"]
        early = await self._poll_for_work(engine, deadline)
        await asyncio.sleep(deadline - time.monotonic())
        if late := await self.poll(engine):
            busiest = early if early and not late["running"] else late
            self._add_point(busiest | {"time": late["time"], "tokens": late["tokens"]})
        return bool(early) or engine.busy.is_set() or self.points[-1]["tokens"] > tokens_before

    async def _poll_for_work(self, engine: AdmissionController, deadline: float) -> Point | None:
        """Polls until it finds running samples, since a short batch may be over at the next full second."""
        points = []
        while time.monotonic() < deadline:
            if engine.busy.is_set() and (point := await self.poll(engine)):
                points.append(point)
                if point["running"] or self._is_halted():
                    break
            await asyncio.sleep(_RETRY_SECONDS)
        return max(points, key=_load_of, default=None)

    async def _follow_syncs(self, engine: AdmissionController) -> None:
        """Sees to the end of a sync of which not every replica reports, as when one is down."""
        while await self._has_uncounted_syncs.wait():
            await asyncio.sleep(_POINT_SECONDS)
            await self.poll(engine)
            if all(sync.is_counted for sync in self._syncs.values()):
                self._has_uncounted_syncs.clear()

    def _is_halted(self) -> bool:
        status = self.status
        return bool(status and (status.paused or status.asleep or status.halted_for_sync or not status.has_weights))

    def _point(self, load: dict[str, int]) -> Point:
        return {**load, "time": time.time(), "tokens": self._totals["generated_tokens"]}

    def _add_point(self, point: Point) -> None:
        """Adds a point to the history, and logs a line of figures if one is due."""
        if not self._last_logged or point["time"] - self.points[-1]["time"] > _LOG_SECONDS:  # after a long idle time
            self._last_logged = point
        self.points.append(point)
        seconds = point["time"] - self._last_logged["time"]
        tokens = point["tokens"] - self._last_logged["tokens"]
        has_work = point["running"] or point["waiting"]
        if not self.status or seconds < _LOG_SECONDS or not has_work:
            return
        self._last_logged = point
        if tokens or not (self.status.paused or self.status.asleep):
            log.info(
                "%.0f tokens/s, %d running, %d waiting, KV %.0f%%, version %d",
                tokens / seconds,
                point["running"],
                point["waiting"],
                100 * point["kv_tokens_used"] / self.status.kv_cache_tokens,
                self.status.version,
            )

    def _sync_with(self, sync_id: str) -> _Sync:
        """Returns the record of a sync. A new one may push out the oldest."""
        if sync_id not in self._syncs and len(self._syncs) == _MAX_SYNCS:
            oldest_id = next(iter(self._syncs))
            self._count(self._syncs.pop(oldest_id))
        return self._syncs.setdefault(sync_id, _Sync())

    def _note_reply(self, sync: _Sync) -> None:
        sync.time = time.time()
        sync.num_replies += 1
        if not self.status or sync.num_replies >= len(self.status.replicas):
            self._count(sync)
        else:
            self._has_uncounted_syncs.set()

    def _count(self, sync: _Sync) -> None:
        """Adds a sync to the metrics and the log, once."""
        if sync.is_counted:
            return
        sync.is_counted = True
        report = sync.report
        if not report:
            self._sync_outcomes.labels("aborted").inc()
            log.info("A sync was aborted: %s", _one_line(sync.cause))
            return
        self._sync_outcomes.labels("committed").inc()
        self._sync_bytes.inc(report.bytes)
        self._sync_seconds.observe(report.seconds)
        self._stalls.observe(report.stall_seconds)
        log.info(
            "Version %d%s: %.1f MB by %s in %.2f s, stall %.1f ms%s",
            report.version,
            f" of {report.policy!r}" if report.policy else "",
            report.bytes / 1e6,
            report.transport,
            report.seconds,
            1000 * report.stall_seconds,
            "" if report.verified else ", unverified",
        )


MONITOR = web.AppKey("monitor", Monitor)
