"""A sync as the engine core sees it: when generation stops, and what becomes of running samples."""

import enum
import time
from collections.abc import Callable

from rollout.protocol.errors import InvalidState, SyncError
from rollout.protocol.executor import AbortWrite, BeginWrite, CommitWrite, CopyBase
from rollout.protocol.outputs import SampleDelta, WeightChange
from rollout.protocol.sync_commands import InFlight
from rollout.protocol.worker import BeginSync, CommitSync, Committed, Outputs, PrepareSync, StageWeights
from rollout.scheduler.scheduler import Scheduler
from rollout.worker.cache_sizer import CacheSizer
from rollout.worker.executor import Executor
from rollout.worker.frontend_link import FrontendLink
from rollout.worker.policy_registry import PolicyRegistry
from rollout.worker.step_timer import StepTimer

_NO_WEIGHTS_AFTER_FAILURE = "A sync has failed and left the engine without weights. Send a complete sync"


class State(enum.Enum):
    """Where a sync stands on rank 0."""

    IDLE = enum.auto()
    BEGINNING = enum.auto()  # a sync in place deals with samples here, before it overwrites their weights
    RECEIVING = enum.auto()  # the receivers write. Steps go on only if the sync is staged
    PREPARING = enum.auto()  # a staged sync waits for samples to finish
    PREPARED = enum.auto()  # they have, and no step runs until the sync ends
    COMMITTING = enum.auto()  # a staged sync that was not prepared deals with samples here
    RESUMING = enum.auto()  # committed. The reply waits until each interrupted sample has its next token
    REFUSED = enum.auto()  # the frontend has been given an error, and will abort
    FAILED = enum.auto()  # aborted, and there are no weights. Until the next sync, no sample can expect any


_ABORTED = {State.IDLE, State.FAILED}
_TRANSITIONS = {
    State.IDLE: {State.BEGINNING, *_ABORTED},
    State.BEGINNING: {State.RECEIVING, State.REFUSED, *_ABORTED},
    State.RECEIVING: {State.PREPARING, State.PREPARED, State.COMMITTING, State.RESUMING, *_ABORTED},
    State.PREPARING: {State.PREPARED, State.REFUSED, *_ABORTED},
    State.PREPARED: {State.RESUMING, *_ABORTED},
    State.COMMITTING: {State.RESUMING, State.REFUSED, *_ABORTED},
    State.RESUMING: {State.IDLE},
    State.REFUSED: _ABORTED,
    State.FAILED: {State.BEGINNING, State.FAILED},
}


class WeightUpdater:
    """Owns the state of a sync on rank 0, and applies its `in_flight` policy. It runs in the engine core's loop.

    `begin`, `prepare` and `commit` may have to wait for samples, so `advance` finishes them between steps and sends
    their replies. The core calls those three, `stage` and `abort` only when no step is pending.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        frontend_link: FrontendLink,
        policies: PolicyRegistry,
        timer: StepTimer,
        cache: CacheSizer,
    ) -> None:
        self.state = State.IDLE
        self._scheduler = scheduler
        self._executor = executor
        self._frontend_link = frontend_link
        self._policies = policies
        self._weights = policies.live
        self._timer = timer
        self._cache = cache
        # These describe the latest sync.
        self._policy = policies.draft(None, is_snapshot=False)
        self._staged = False
        self._stages_later = False  # `StageWeights` may still come
        self._default_version: int | None = None  # in place of the next
        self._in_flight: InFlight = "recompute"
        self._unanswered: BeginSync | PrepareSync | CommitSync | None = None
        self._interrupted: dict[int, int] = {}  # each sample's length at the commit, by id
        self._next_token_due = 0.0
        self._change: WeightChange | None = None

    @property
    def is_syncing(self) -> bool:
        """Whether a sync has begun, and has been neither committed nor aborted."""
        return self.state not in (State.IDLE, State.RESUMING, State.FAILED)

    @property
    def halts_generation(self) -> bool:
        return self.state is State.PREPARED or (self.state is State.RECEIVING and not self._staged)

    def begin(self, message: BeginSync) -> None:
        policy = self._policies.draft(message.policy, message.is_snapshot)
        if message.after_epoch is not None and policy.weights.epoch > message.after_epoch:
            raise InvalidState("Another sync was committed while this one waited for its turn. Try again")
        if (message.partial or policy.name) and not self._weights.has_weights:
            raise InvalidState("The engine has no whole set of weights to change. Send a complete sync")
        if not message.is_first:
            self._cache.note_use()
        self._policy = policy
        if not message.stages_later:
            self._copy_base()  # first, since it may shrink the cache, and a refusal should disturb no sample
        self._staged = bool(policy.name) or (self._cache.can_stage and self._weights.has_weights)
        self._stages_later = message.stages_later
        self._default_version = self._weights.version if message.is_snapshot else None
        self._in_flight = message.in_flight
        self._unanswered = message
        self._move_to(State.BEGINNING)
        if self._staged:
            self._proceed()
        else:
            self._apply_in_flight_policy()

    def stage(self, message: StageWeights) -> None:
        """Makes room for the tensors of a sync that did not know at its begin whether it would bring any."""
        if self.state is not State.RECEIVING or not self._stages_later:
            raise InvalidState("A sync can announce its tensors only once, before it sends any")
        self._stages_later = False
        if message.names != []:
            self._copy_base()
        if self._staged and not self._policy.name:
            self._cache.make_room(message.names)

    def _copy_base(self) -> None:
        """Keeps the weights that the sync brings away from those that any named policy has."""
        if self._policy.name or self._policies.shares_live_base:
            self._cache.allocate(CopyBase(self._policy.number))

    def prepare(self, message: PrepareSync) -> None:
        """Waits as a commit with in_flight="wait" does, so that the commit itself can no longer be refused."""
        self._in_flight = "wait"
        self._unanswered = message
        if self._staged:
            self._move_to(State.PREPARING)
            self._apply_in_flight_policy()
        else:
            self._finish_prepare()

    def commit(self, message: CommitSync) -> None:
        self._in_flight = message.in_flight or self._in_flight
        self._unanswered = message
        if self.halts_generation:  # its samples have been dealt with already
            self._finish_commit(message)
        else:
            self._move_to(State.COMMITTING)
            self._apply_in_flight_policy()

    def abort(self) -> None:
        """Ends the open sync. It is also called for one that was refused before it got here."""
        if self.state is State.RESUMING:  # too late, but the commit's reply need wait no longer
            self._interrupted = {}
            return
        if self._unanswered:
            self._answer(SyncError("The sync was aborted"))
        if self.is_syncing:
            is_intact = self._executor.apply_between_steps(AbortWrite(self._policies.own_bases()))
            self._cache.take_back()
            if not is_intact:
                self._policies.note_half_written()
                self._scheduler.set_step_groups(self._policies.step_groups())
            self._scheduler.open_admission()
        if self._weights.has_weights:
            self._move_to(State.IDLE)
        else:
            self._scheduler.drop_kv()
            self._move_to(State.FAILED)

    def advance(self, is_suspended: bool, finish_steps: Callable[[], None]) -> None:
        """Does what has been waiting for samples. `is_suspended` says whether the engine is paused or asleep."""
        if self.state is State.IDLE:
            return
        if self.state in (State.BEGINNING, State.PREPARING, State.COMMITTING):
            self._proceed_if_settled(is_suspended, finish_steps)
        if self.state is State.RESUMING:
            self._answer_if_resumed(is_suspended)
        if self.state is State.FAILED and not is_suspended:
            self._send(self._scheduler.end_all("error", _NO_WEIGHTS_AFTER_FAILURE))

    def _apply_in_flight_policy(self) -> None:
        if self._in_flight == "abort":
            self._send(self._scheduler.abort_samples(self._policy.name))
        elif self._in_flight == "wait":
            self._scheduler.close_admission()

    def _proceed_if_settled(self, is_suspended: bool, finish_steps: Callable[[], None]) -> None:
        if self._in_flight == "wait" and self._scheduler.has_work_for(self._policy.name):
            if self._weights.has_weights and not is_suspended:
                return
            if self._scheduler.any_has_output(self._policy.name):
                problem = "in_flight='wait' cannot finish while samples are paused or asleep"
                self._refuse(InvalidState(f"{problem}. Resume them first, or use another mode"))
                return
        finish_steps()  # while other policies have samples, one is always pending
        self._proceed()

    def _proceed(self) -> None:
        try:
            match self._unanswered:
                case BeginSync() as begin:
                    self._finish_begin(begin)
                case PrepareSync():
                    self._finish_prepare()
                case CommitSync() as commit:
                    self._finish_commit(commit)
        except InvalidState as error:
            self._refuse(error)

    def _finish_begin(self, message: BeginSync) -> None:
        policy = self._policy
        begin = BeginWrite(self._staged, message.is_first, message.lora_ranks, policy.number, message.is_snapshot)
        self._cache.allocate(begin)
        if self._staged and not self._stages_later and not policy.name:
            self._cache.make_room()
        self._move_to(State.RECEIVING)
        self._answer(policy.weights.base_checksums() if message.lora_ranks else {})

    def _finish_prepare(self) -> None:
        self._move_to(State.PREPARED)
        self._answer(None)

    def _finish_commit(self, message: CommitSync) -> None:
        policy = self._policy
        version = self._default_version if message.version is None else message.version
        self._policies.commit(policy, version, message.epoch, message.checksums)
        self._executor.apply_between_steps(CommitWrite(self._policies.bases()))
        self._change = None if policy.name else self._executor.measure_change()
        keeps_kv = self._in_flight == "keep"
        self._interrupted = self._scheduler.lengths_of_running(only_with_output=keeps_kv, policy=policy.name)
        self._next_token_due = self._timer.next_token_due
        self._scheduler.note_commit(policy.name, policy.number, policy.weights.version, keeps_kv)
        self._scheduler.set_step_groups(self._policies.step_groups())
        self._cache.take_back()
        self._scheduler.open_admission()
        self._move_to(State.RESUMING)

    def _answer_if_resumed(self, is_suspended: bool) -> None:
        """Answers the commit. The next sync cannot begin before that, so samples advance however fast syncs come."""
        stall_seconds = 0.0
        if self._interrupted and self._weights.has_weights and not is_suspended:
            self._interrupted = {
                sample_id: length
                for sample_id, length in self._interrupted.items()
                if self._scheduler.is_waiting_for_next_token(sample_id, length)
            }
            if self._interrupted:
                return
            stall_seconds = max(0.0, time.perf_counter() - self._next_token_due)
        self._move_to(State.IDLE)
        self._answer(Committed(self._policy.weights.version, self._staged, stall_seconds, self._change))

    def _send(self, deltas: list[SampleDelta]) -> None:
        if deltas:
            self._frontend_link.send(Outputs(deltas))

    def _refuse(self, error: InvalidState) -> None:
        self._move_to(State.REFUSED)
        self._answer(error)

    def _answer(self, value: object) -> None:
        assert self._unanswered
        self._frontend_link.reply(self._unanswered.call, value)
        self._unanswered = None

    def _move_to(self, state: State) -> None:
        assert state in _TRANSITIONS[self.state], f"a sync cannot go from {self.state.name} to {state.name}"
        self.state = state
