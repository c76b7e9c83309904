"""The frontend under load: streams wait for a busy event loop, and no backlog keeps the loop from other tasks."""

import asyncio
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import uvloop
import zmq

from rollout.frontend import stream_pacer, worker_client
from rollout.frontend.launcher import WHOLE_HOST
from rollout.frontend.observer import Observer
from rollout.protocol.options import EngineOptions
from rollout.protocol.worker import Outputs
from rollout.server.compat import sse


class Clock:
    """Stands for the time and asyncio modules. While the pacer sleeps, the loop is busy for `load` of the time."""

    def __init__(self, load):
        self.load = load
        self.now = 0.0
        self.busy = 0.0

    def monotonic(self):
        return self.now

    def thread_time(self):
        return self.busy

    def spend(self, seconds, load):
        self.now += seconds
        self.busy += seconds * load

    async def sleep(self, seconds):
        self.spend(seconds, self.load)


@pytest.mark.parametrize(
    ("busy", "idle", "load", "wait"),
    [(0.0009, 0, 0, 0), (0.002, 0.018, 0, 0), (0.02, 0, 0, 0.18), (0.02, 0.02, 0, 0.16), (0.02, 0, 1, 0.48)],
)
def test_a_round_waits_until_the_loop_has_been_mostly_idle_but_not_for_long(monkeypatch, busy, idle, load, wait):
    clock = Clock(load)
    monkeypatch.setattr(stream_pacer, "time", clock)
    monkeypatch.setattr(stream_pacer, "asyncio", clock)
    pacer = stream_pacer.StreamPacer()
    for _ in range(3):
        clock.spend(busy, load=1)
        clock.spend(idle, load=0)
        asked = clock.now
        asyncio.run(pacer.next_round())
        assert clock.now - asked == pytest.approx(wait)


def test_a_backlog_from_the_workers_is_read_in_order_while_other_tasks_run(monkeypatch, tmp_path):
    processes = mock.Mock(return_value=SimpleNamespace(exited=list, kill=list, close=mock.AsyncMock()))
    monkeypatch.setattr(worker_client, "WorkerProcesses", processes)

    async def scenario():
        workers = worker_client.WorkerClient(EngineOptions.parse(tmp_path), tmp_path, WHOLE_HOST, Observer())
        *_, endpoints, address, _ = processes.call_args.args
        versions = []
        counts_seen = []

        def handle_slowly(outputs):
            versions.append(outputs.version)
            time.sleep(0.0005)

        workers.on_outputs = handle_slowly
        with zmq.Context() as context, endpoints.outbox(context, address) as outbox:
            for version in range(200):
                outbox.send(msgspec.msgpack.encode(Outputs([], version=version)))
            async with asyncio.timeout(20):
                while len(versions) < 200:
                    counts_seen.append(len(versions))
                    await asyncio.sleep(0)
        await workers.close()
        shutil.rmtree(endpoints.folder)
        assert versions == list(range(200))
        assert len(set(counts_seen)) >= 200 / 6

    uvloop.run(scenario())


@pytest.mark.parametrize(("length", "num_writes"), [(10, 1), (300_000, 8)])
def test_small_events_share_a_write_and_large_ones_leave_turns_to_others(length, num_writes):
    writes = []
    counts_seen = set()

    async def write(data):
        writes.append(bytes(data))

    async def scenario():
        writing = asyncio.create_task(sse._write(SimpleNamespace(write=write), ["a" * length] * 8, sse._frame))
        while not writing.done():
            counts_seen.add(len(writes))
            await asyncio.sleep(0)

    asyncio.run(scenario())
    assert b"".join(writes) == b'data: "%b"\n\n' % (b"a" * length) * 8
    assert len(writes) == len(counts_seen) == num_writes
