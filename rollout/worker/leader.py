"""Rank 0's loop: receive, plan, run, report."""

import dataclasses
import time
from typing import Any

import msgspec
import zmq

from rollout.protocol.errors import InvalidState
from rollout.protocol.plan import Change
from rollout.protocol.ranks import Cancel, CommitSync, Control, LoopMessage, OpenSync, Outputs, Submit
from rollout.protocol.results import ModelInfo, Status
from rollout.scheduler.scheduler import Limits, Scheduler
from rollout.worker.pulse import Pulse
from rollout.worker.swap import Swap
from rollout.worker.team import Team


class Leader:
    def __init__(self, info: ModelInfo, limits: Limits, team: Team, pulse: Pulse) -> None:
        self._info, self._team, self._pulse = info, team, pulse
        self._scheduler = Scheduler(limits)
        self._swap = Swap(self._scheduler, team, pulse, info.staging)
        self._paused = self._asleep = False

    def run(self, inbox: zmq.Socket) -> None:
        decoder = msgspec.msgpack.Decoder(LoopMessage)
        while True:
            while not self._can_step or inbox.poll(0):
                self._handle(decoder.decode(inbox.recv()))
                self._swap.advance(self._is_stopped)
            self._step()
            self._swap.advance(self._is_stopped)

    def _is_stopped(self) -> bool:
        return self._paused or self._asleep or not self._team.has_weights

    @property
    def _can_step(self) -> bool:
        return self._scheduler.has_work and not self._is_stopped() and not self._swap.halts_generation

    def _step(self) -> None:
        started = time.perf_counter()
        step = self._scheduler.plan()
        if deltas := self._scheduler.accept(self._team.run(step), self._swap.version):
            self._pulse.send(Outputs(deltas))
        self._swap.note_step(time.perf_counter() - started, len(step.tokens) == len(step.output_sources))

    def _handle(self, message: LoopMessage) -> None:
        try:
            match message:
                case Submit():
                    self._submit(message)
                    self._pulse.reply(message.call)
                case Cancel():
                    self._pulse.send(Outputs(self._scheduler.end(message.sample_ids, "abort")))
                    self._pulse.reply(message.call)
                case Control():
                    self._pulse.reply(message.call, self._control(message))
                case OpenSync():
                    self._swap.begin(message)
                case CommitSync():
                    self._swap.commit(message)
        except InvalidState as error:
            self._pulse.reply(message.call, error)

    def _submit(self, message: Submit) -> None:
        if self._asleep and message.refuse_if_asleep:
            raise InvalidState("The engine is asleep, so this call could never return. Call wake() first")
        if not self._asleep and not self._team.has_weights:
            raise InvalidState(
                "The engine has no weights: they were discarded, never loaded, or left half written by a failed sync. "
                "Send a complete sync"
            )
        for request in message.requests:
            self._scheduler.add(request)

    def _control(self, message: Control) -> Any:
        match message.action:
            case "pause" | "resume":
                self._paused = message.action == "pause"
            case "sleep" | "sleep_discarding":
                if self._swap.open:
                    raise InvalidState("The engine cannot sleep during a sync. Commit or abort it first")
                self._scheduler.drop_kv()
                self._team.run(Change(message.action))
                self._asleep = True
            case "wake":
                self._team.run(Change("wake"))
                self._asleep = False
            case "flush":
                self._scheduler.forget_cache()
            case "abort_sync":
                self._swap.abort()
            case "status":
                return self._status()
        return None

    def _status(self) -> Status:
        scheduler = self._scheduler
        return Status(
            **msgspec.structs.asdict(self._info),
            **dataclasses.asdict(scheduler.counters),
            version=self._swap.version,
            paused=self._paused,
            asleep=self._asleep,
            has_weights=self._team.has_weights,
            halted_for_sync=self._swap.halts_generation,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_tokens_used=(scheduler.pool.size - scheduler.pool.available) * scheduler.limits.page_tokens,
        )
