"""Rank 0's loop: receive, schedule, launch, collect."""

import dataclasses

import msgspec
import zmq

from rollout.protocol import worker as messages
from rollout.protocol.errors import InvalidRequest, InvalidState, asleep_error, sleep_during_sync_error
from rollout.protocol.executor import FreePolicy, ReleaseMemory, RestoreMemory
from rollout.protocol.outputs import ModelInfo, Status
from rollout.protocol.versions import restarted_error
from rollout.scheduler.scheduler import Scheduler
from rollout.worker.cache_sizer import CacheSizer
from rollout.worker.executor import Executor
from rollout.worker.frontend_link import FrontendLink
from rollout.worker.policy_registry import PolicyRegistry
from rollout.worker.step_timer import StepTimer
from rollout.worker.weight_updater import WeightUpdater


class EngineCore:
    """The engine's main loop, on rank 0's main thread. It owns whether the engine is paused, asleep or halted."""

    def __init__(self, info: ModelInfo, scheduler: Scheduler, executor: Executor, frontend_link: FrontendLink) -> None:
        self._info = info
        self._scheduler = scheduler
        self._executor = executor
        self._frontend_link = frontend_link
        self._policies = PolicyRegistry(batches_adapters=info.implementation != "transformers")
        self._weights = self._policies.live
        self._timer = StepTimer()
        self._cache = CacheSizer(scheduler, executor, info.staging)
        self._updater = WeightUpdater(scheduler, executor, frontend_link, self._policies, self._timer, self._cache)
        self._paused = False
        self._asleep = False
        self._num_halts = 0  # `HaltSteps` that have not been released

    def run(self, inbox: zmq.Socket) -> None:
        """Serves for ever. Messages come before steps, and an idle engine blocks on its inbox."""
        decoder = msgspec.msgpack.Decoder(messages.CoreMessage)
        while True:
            if inbox.get(zmq.EVENTS) or not (self._can_step or self._scheduler.pending_steps):
                self._handle(decoder.decode(inbox.recv()))
            elif self._can_step:
                self._step()
            else:
                self._collect_all()
            self._updater.advance(self._is_suspended, self._collect_all)

    def _step(self) -> None:
        """Schedules and launches the next step while the last one runs, and then collects that one."""
        has_pending_step = self._scheduler.pending_steps > 0
        if not has_pending_step:
            self._timer.start()
        if step := self._scheduler.plan():
            self._executor.launch(step)
        if has_pending_step:
            self._collect()
        elif not step:
            self._scheduler.constraints.wait()
        if step and step.awaits_masks:
            self._executor.draw_with(self._scheduler.token_masks())

    def _collect(self) -> None:
        """Waits for the oldest pending step, and sends its tokens to the frontend."""
        output = self._executor.collect()
        seconds = self._timer.end_step()
        step, outputs = self._scheduler.accept(output, self._weights.version, seconds)
        if outputs.deltas or outputs.sample_ids:
            self._frontend_link.send(outputs)
        if len(step.tokens) == len(step.output_sources) and not step.is_draft:
            self._timer.note_decode_step(seconds)

    def _collect_all(self) -> None:
        while self._scheduler.pending_steps:
            self._collect()

    @property
    def _can_step(self) -> bool:
        return self._scheduler.has_work and self._weights.has_weights and not (self._is_suspended or self._is_halted)

    @property
    def _is_suspended(self) -> bool:
        return self._paused or self._asleep

    @property
    def _is_halted(self) -> bool:
        """Whether a sync keeps steps from running."""
        return self._num_halts > 0 or self._updater.halts_generation

    def _handle(self, message: messages.CoreMessage) -> None:
        if not isinstance(message, messages.Submit | messages.Cancel | messages.GetStatus):
            self._collect_all()
        try:
            match message:
                # The updater answers these three itself, since they may have to wait for samples.
                case messages.BeginSync():
                    self._updater.begin(message)
                case messages.PrepareSync():
                    self._updater.prepare(message)
                case messages.CommitSync():
                    self._updater.commit(message)
                case messages.GetStatus():
                    self._frontend_link.reply(message.call, self._status())
                case _:
                    self._carry_out(message)
                    self._frontend_link.reply(message.call)
        except (InvalidRequest, InvalidState) as error:
            self._frontend_link.reply(message.call, error)

    def _carry_out(self, message: messages.CoreMessage) -> None:
        match message:
            case messages.Submit():
                self._submit(message)
            case messages.Cancel():
                deltas = self._scheduler.end(message.sample_ids, message.reason)
                self._frontend_link.send(messages.Outputs(deltas))
            case messages.Pause():
                self._paused = True
            case messages.Resume():
                self._paused = False
            case messages.Sleep():
                self._sleep(message.discard_weights)
            case messages.Wake():
                self._wake(message.weights_only)
            case messages.FlushCache():
                self._scheduler.reset_prefix_cache()
            case messages.HaltSteps():
                self._num_halts += 1
            case messages.ReleaseSteps():
                self._num_halts -= 1
            case messages.StageWeights():
                self._updater.stage(message)
            case messages.AbortSync():
                self._updater.abort()
            case messages.DropPolicy():
                self._drop_policy(message.policy)

    def _submit(self, message: messages.Submit) -> None:
        if message.vocabulary:
            self._scheduler.constraints.vocabulary = message.vocabulary
        if self._weights.epoch < message.least_epoch:
            raise restarted_error()
        if self._asleep and message.refuse_if_asleep:
            raise asleep_error()
        may_get_weights = self._is_suspended or self._updater.is_syncing
        if not (self._weights.has_weights or may_get_weights):
            raise InvalidState(
                "The engine has no weights: they were discarded, never loaded, or left half written by a failed sync. "
                "Send a complete sync"
            )
        for request in message.requests:
            self._policies.check(request.params.policy)
        self._cache.note_use()
        self._scheduler.add(message.requests)

    def _drop_policy(self, name: str) -> None:
        if self._updater.is_syncing:
            raise InvalidState("A policy cannot be dropped during a sync. Commit or abort it first")
        self._policies.drop(name)
        if deltas := self._scheduler.drop_policy(name):
            self._frontend_link.send(messages.Outputs(deltas))
        self._scheduler.set_step_groups(self._policies.step_groups())
        self._executor.apply_between_steps(FreePolicy(self._policies.bases()))

    def _sleep(self, discard_weights: bool) -> None:
        if self._updater.is_syncing:
            raise sleep_during_sync_error()
        self._scheduler.drop_kv()
        if discard_weights:
            self._weights.discard()
        keeps_weights = self._weights.has_weights or self._policies.shares_live_base
        self._executor.apply_between_steps(ReleaseMemory(keeps_weights))
        self._cache.note_resize()
        self._asleep = True

    def _wake(self, weights_only: bool) -> None:
        self._executor.apply_between_steps(RestoreMemory(weights_only))
        if self._asleep and not weights_only:
            self._cache.note_resize()
            self._asleep = False

    def _status(self) -> Status:
        scheduler = self._scheduler
        info = msgspec.structs.replace(
            self._info, kv_cache_tokens=self._cache.num_tokens, staging=self._cache.can_stage
        )
        return Status(
            **msgspec.structs.asdict(info),
            **dataclasses.asdict(scheduler.counters),
            version=self._weights.version,
            epoch=self._weights.epoch,
            fingerprint=self._weights.fingerprint,
            policies=self._policies.statuses(),
            paused=self._paused,
            asleep=self._asleep,
            has_weights=self._weights.has_weights,
            halted_for_sync=self._is_halted,
            syncing=self._updater.is_syncing,
            running=scheduler.num_running,
            waiting=scheduler.num_waiting,
            kv_tokens_used=scheduler.kv_tokens_used,
            kv_tokens_unshared=scheduler.kv_tokens_unshared,
            recurrent_states=self._cache.num_states,
            recurrent_states_used=scheduler.num_used_states,
        )
