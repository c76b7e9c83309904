"""Continuous batching: calls in order of arrival, with chunked prefill, prefix caching, preemption and draft tokens.

Each sample is a sequence of its own, and nothing here groups them. Sequences with one prompt share its KV through the
prefix cache, whether they came as siblings or as separate requests.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from rollout.protocol.outputs import FinishReason, SampleDelta
from rollout.protocol.step import StepOutput, StepPlan, TokenMasks
from rollout.protocol.worker import Outputs, Request, TokenTotals
from rollout.scheduler.cache_coordinator import CacheCoordinator
from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.constraint_manager import ConstraintManager
from rollout.scheduler.draft_planner import DraftPlanner
from rollout.scheduler.output_processor import OutputProcessor
from rollout.scheduler.policy_table import PolicyTable
from rollout.scheduler.prefill_planner import PrefillPlanner
from rollout.scheduler.running_batch import DecodeRows, RunningBatch
from rollout.scheduler.scoring import ScoringSequence
from rollout.scheduler.sequence import NO_SLOT, Sequence
from rollout.scheduler.sliding_window_manager import SlidingWindowManager
from rollout.scheduler.speculation import Drafter
from rollout.scheduler.step_builder import StepBuilder
from rollout.scheduler.waiting_queue import WaitingQueue
from rollout.utils.length_predictor import LengthPredictor, prompt_hash_of


@dataclass
class Counters:
    """Totals since the engine started, under the names that `Status` gives them."""

    prompt_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    self_drafts: int = 0
    self_drafted_tokens: int = 0
    self_accepted_tokens: int = 0


class Scheduler:
    """Owns the waiting and the running sequences. It runs in the engine core's thread.

    `plan` chooses a step's work, and `accept` takes that step's output. The next step may be planned before the last
    one is accepted. A placeholder then stands for each token that is still being drawn.
    """

    def __init__(self, limits: SchedulerConfig, drafter: Drafter | None = None, vocab_size: int = 0) -> None:
        self.limits = limits
        self.counters = Counters()
        self.constraints = ConstraintManager(vocab_size)
        self._length_predictor = LengthPredictor()
        self._cache = CacheCoordinator(limits)
        self._running = RunningBatch(limits.max_running)
        self._waiting = WaitingQueue()
        self._prefills = PrefillPlanner(limits, self._cache, self._running, self._waiting, self.constraints)
        self._drafts: DraftPlanner | None = None
        if drafter and (limits.saves_within_runs or not limits.states):
            self._drafts = DraftPlanner(limits, self._cache, self._running, self.constraints, drafter)
        self._policies = PolicyTable()
        self._pending: deque[StepBuilder] = deque()  # planned and not yet accepted, oldest first
        self._out_of_pages = False  # the last plan left a sequence in the queue for want of pages or states
        self._prefilled: list[Sequence] = []  # by the last plan
        self._weight_version = 0  # of the last step that was accepted
        self._unsent_totals: list[TokenTotals] = []

    # What the engine core asks.

    @property
    def has_work(self) -> bool:
        return bool(self._running) or self._waiting.head() is not None

    @property
    def pending_steps(self) -> int:
        """The number of steps that were planned, and whose outputs have not been accepted yet."""
        return len(self._pending)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def kv_tokens_used(self) -> int:
        return self._cache.kv.num_used_tokens

    @property
    def kv_tokens_unshared(self) -> int:
        return self._cache.kv.num_unshared_tokens

    @property
    def num_used_states(self) -> int:
        return self._cache.states.num_running_states if self._cache.states else 0

    def has_work_for(self, policy: str | None) -> bool:
        """Returns whether `has_work` holds of one policy's sequences. None names the live policy, here and below."""
        is_running = any(sequence.params.policy == policy for sequence in self._running.by_id.values())
        return is_running or self._waiting.has_any_of(policy)

    def any_has_output(self, policy: str | None = None) -> bool:
        """Returns whether any of a policy's samples, running or waiting, has generated a token."""
        return any(sequence.has_output for sequence in self._all_of(policy))

    def lengths_of_running(self, only_with_output: bool, policy: str | None = None) -> dict[int, int]:
        """Returns the number of tokens, prompt included, of a policy's running samples and its oldest score, by id."""
        running = self._running_of(policy)
        samples = [s for s in running if s.has_output or not (only_with_output or s.is_scoring)]
        scores = [s for s in running if s.is_scoring]
        return {s.id: len(s.tokens) for s in samples + scores[:1]}

    def is_waiting_for_next_token(self, sample_id: int, length: int) -> bool:
        """Returns whether a sample still has `length` tokens. It is false if it has ended, or waits for pages."""
        sequence = self._running.by_id.get(sample_id)
        if sequence is None and not self._out_of_pages:
            sequence = self._waiting.by_id.get(sample_id)
        return sequence is not None and len(sequence.tokens) == length

    # What the engine core changes between steps.

    def add(self, requests: list[Request]) -> None:
        """Queues one call's requests behind those of earlier calls, with the longest predicted samples first."""
        hashed_requests = [(prompt_hash_of(request.prompt_ids, request.params.policy), request) for request in requests]
        ordered = self._length_predictor.longest_first(hashed_requests)
        policies = self._policies
        if policies.has_several_groups:  # a step admits only until it meets a sequence of another group
            ordered = sorted(ordered, key=lambda pair: policies.groups[policies.by_name[pair[1].params.policy].number])
        for prompt_hash, request in ordered:
            prompt = array("i", request.prompt_ids)
            if request.score_from:
                self._add_score(ScoringSequence(request, prompt, prompt_hash, self.limits.max_model_len))
                continue
            for sibling in range(len(request.seeds)):
                sequence = Sequence(request, sibling, prompt, prompt_hash, self.limits.max_model_len)
                self._enqueue(sequence)
                self.counters.prompt_tokens += sequence.prompt_length
                if sibling == 0:
                    self._cache.expect(sequence)

    def _add_score(self, sequence: ScoringSequence) -> None:
        self._enqueue(sequence)
        self.counters.prompt_tokens += len(sequence.tokens)
        self._cache.expect(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.policy = self._policies.by_name[sequence.params.policy]
        self._waiting.by_id[sequence.id] = sequence

    def end(self, ids: Iterable[int], reason: FinishReason, error: str | None = None) -> list[SampleDelta]:
        """Finishes samples with the tokens that they have. Ids that are already gone are skipped."""
        deltas = []
        for sample_id in ids:
            if sequence := self._running.by_id.get(sample_id):
                self._stop_running(sequence)
            elif sample_id in self._waiting.by_id:
                sequence = self._waiting.by_id.pop(sample_id)
                self._cache.forget(sequence)
            else:
                continue
            self.constraints.remove(sequence)
            if reason == "stop":
                self._length_predictor.note(sequence.prompt_hash, sequence.num_output_tokens)
            delta = sequence.take_delta(self._weight_version)
            delta.finish_reason = reason
            delta.error = error
            deltas.append(delta)
        return deltas

    def end_all(self, reason: FinishReason, error: str | None = None) -> list[SampleDelta]:
        """Finishes every sample, running or waiting, with the tokens that it has."""
        return self.end([*self._running.by_id, *self._waiting.by_id], reason, error)

    def abort_samples(self, policy: str | None = None) -> list[SampleDelta]:
        """Aborts a policy's samples. Its scores go on, since they have no partial result to return."""
        return self.end([sequence.id for sequence in self._all_of(policy) if not sequence.is_scoring], "abort")

    def note_commit(self, policy: str | None, number: int, version: int, keeps_kv: bool) -> None:
        """Hides a policy's KV from later sequences, now that it has new weights. Other policies keep theirs.

        Its running samples go back to the head of the queue unless `keeps_kv`. Its scores always do, so that none mixes
        two versions of the weights.
        """
        assert not self._pending
        self._stop_drafting()
        for sequence in reversed(self._running_of(policy)):
            sequence.note_version(self._weight_version)
            if sequence.is_scoring or not keeps_kv:
                self._requeue(sequence)
        self._policies.note_commit(policy, number, version)
        if not self._policies.has_named:
            self.reset_prefix_cache()
        self._out_of_pages = False

    def drop_policy(self, policy: str) -> list[SampleDelta]:
        """Forgets a named policy, and ends its sequences with an error."""
        ids = [sequence.id for sequence in self._all_of(policy)]
        del self._policies.by_name[policy]
        return self.end(ids, "error", f"policy {policy!r} was dropped")

    def set_step_groups(self, groups: Mapping[int, int]) -> None:
        """Takes a number for each named policy's own, which is equal for those that can share a step."""
        self._policies.set_groups(groups)

    def close_admission(self) -> None:
        """Keeps samples that are added from now on in the queue, until `open_admission`."""
        self._waiting.admit_below = max((*self._running.by_id, *self._waiting.by_id), default=-1) + 1

    def open_admission(self) -> None:
        self._waiting.admit_below = None

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache. Running sequences keep their KV and states, but no longer share them."""
        self._cache.reset_prefix_cache()

    def drop_kv(self) -> None:
        """Drops all KV and states. Running sequences go back to the head of the queue, to compute theirs again."""
        assert not self._pending
        self._stop_drafting()
        for sequence in reversed(list(self._running.by_id.values())):
            self._requeue(sequence)
        self.reset_prefix_cache()
        self._out_of_pages = False

    def use_pages(self, usable: range) -> StepPlan:
        """Keeps all KV within these pages from now on, preempting the newest sequences if it does not fit.

        Returns a step without rows that moves what is in use elsewhere. The caller runs it, and does not `accept` it.
        """
        assert not self._pending
        self._stop_drafting()
        while not self._cache.fits_in(usable):
            self._preempt_newest()
        moves, state_moves = self._cache.use_pages(usable)
        step = StepBuilder(self.limits.max_running)
        if moves:
            self._running.sort_rows()
            for sequence in self._running.by_id.values():
                step.add_page_table(sequence)
        step.plan.state_copies = list(state_moves.items())
        return step.finish([], list(moves.items()))

    # Planning a step.

    def plan(self) -> StepPlan | None:
        """Returns the next step, or None if there is nothing to do yet. One earlier step may still be pending."""
        assert len(self._pending) <= 1
        previous = self._pending[0] if self._pending else None
        if previous and previous.verifies_drafts:
            return None  # no sequence's length is known until that step has ended
        if previous and previous.has_void_outputs:
            return None  # a sequence that came back into the batch would be given its void output
        if self._drafts and self._drafts.round:
            step = StepBuilder(self.limits.max_running)
            if self._drafts.add_draft_step(step, previous):
                return self._finish(step)
            if previous:
                return None  # the verification takes the draft tokens from the host
        self._out_of_pages = False
        if not self._policies.has_several_groups:
            return self._plan_for(None, previous)
        for group in self._policies.in_turn(np.array(self._policies_with_work(), np.intp)):
            if plan := self._plan_for(self._policies.groups == group, previous):
                self._policies.note_turn(group)
                return plan
        return None

    def _policies_with_work(self) -> list[int]:
        """Returns the policy's number of each sequence that runs, and of those that may be the next to start."""
        return self._running.running_policies() + [sequence.policy.number for sequence in self._prefills.candidates()]

    def _plan_for(self, is_wanted: np.ndarray | None, previous: StepBuilder | None) -> StepPlan | None:
        """Plans a step of the policies that `is_wanted` marks by their numbers, or of all."""
        step = StepBuilder(self.limits.max_running)
        step.wanted_policies = is_wanted
        if self._cache.windows:
            self._slide_prefill_windows(step, self._cache.windows)
        idle_slots = self._slots_without_masks() if self.constraints else []
        rows = self._running.decode_rows(is_wanted, idle_slots)
        self._turn_pages(step, rows)
        if self._out_of_pages:  # some were preempted
            rows = self._running.decode_rows(is_wanted, idle_slots)
        step.add_decode_rows(rows, previous)  # a step always has room for these

        self_drafts = self._drafts.end_round(rows) if self._drafts and self._drafts.round else []
        if self_drafts:
            step.verifies_self_drafts = True
            self._add_decodes(step, rows, self_drafts)
        elif self._prefills.has_work(step):
            self._add_decodes(step, rows, [])
            self._prefills.schedule(step, may_admit=not self._out_of_pages)
            self.counters.computed_tokens += step.num_rows - step.num_decodes
        else:
            self._speculate(step, rows, previous)
        self._out_of_pages |= step.lacks_memory
        return self._finish(step)

    def _speculate(self, step: StepBuilder, rows: DecodeRows, previous: StepBuilder | None) -> None:
        """Turns a step without prefill into a draft step, or gives it draft tokens, if either pays."""
        if not self._drafts:
            self._add_decodes(step, rows, [])
            return
        drafts, depth = self._drafts.propose(step, rows)
        is_draft_step = depth > 0 and self._drafts.start_round(step, rows, depth, previous)
        if not is_draft_step:
            self._add_decodes(step, rows, drafts)

    def _add_decodes(self, step: StepBuilder, rows: DecodeRows, drafts: list[list[int]]) -> None:
        """Counts a step's decode rows as computed, and puts any draft tokens behind them."""
        self._running.advance_decodes(rows)
        self.counters.computed_tokens += len(rows.sequences)
        if self._cache.states:
            self._cache.states.add_decode_rows(rows.slots)
        if self._drafts and drafts:
            self._drafts.add_drafts(step, rows, drafts)
            self.counters.drafted_tokens += step.num_rows - step.num_decodes

    def _finish(self, step: StepBuilder) -> StepPlan | None:
        """Completes a step that has all its rows, and makes it pending unless it is empty."""
        plan = step.finish(*self._cache.kv.take_page_copies())
        if self._cache.states:
            self._cache.states.finish(plan)
        if self._policies.has_named:
            plan.policies = self._running.policies[plan.slots]
        self._prefilled = step.prefilled
        plan.awaits_masks = not plan.is_draft and self.constraints.constrains_any(step.output_owners)
        if self._drafts and step.num_decodes and not step.prefilled:
            step.size = self._drafts.measure(step)

        if not step.num_rows and not len(plan.new_pages):
            return None
        self._pending.append(step)
        return plan

    def token_masks(self) -> TokenMasks:
        """Returns the masks of the step that awaits them, which must be the only pending one."""
        (step,) = self._pending
        masks, postponed, failed = self.constraints.masks_for(step)
        for sequence in reversed(postponed):
            self._requeue(sequence)
        for sequence, error in failed.items():
            step.deltas += self.end([sequence.id], "error", error)
        step.has_void_outputs = bool(postponed)
        return masks

    def _slots_without_masks(self) -> list[int]:
        """Returns the slots of the sequences that sit out the next step, since their masks would hold it up."""
        return [
            sequence.slot
            for sequence in self.constraints.slow_sequences()
            if self._running.num_computed_tokens(sequence) >= len(sequence.tokens)  # its last token is still to come
            or not self.constraints.prepare_mask(sequence)
        ]

    def _slide_prefill_windows(self, step: StepBuilder, windows: SlidingWindowManager) -> None:
        """Trades the window pages that prefills have left behind for those of their next chunks."""
        for sequence in dict.fromkeys([*self._prefilled, *self._running.prefilling]):
            if sequence.slot == NO_SLOT:
                continue
            table = sequence.page_table
            position = self._running.num_computed_tokens(sequence)
            windows.slide(table, position, sequence.prompt_length)
            num_pages = windows.num_pages_to_extend(table, position)
            while sequence.slot != NO_SLOT and num_pages > windows.num_free_pages:
                self._preempt_newest()
                self._out_of_pages = True
            if sequence.slot != NO_SLOT and num_pages:
                windows.extend(table, position)
                step.add_window_tables(sequence)

    def _turn_pages(self, step: StepBuilder, rows: DecodeRows) -> None:
        """Publishes the page that a sequence has just filled and gives it another, preempting the newest if need be."""
        for row in (rows.positions % self.limits.page_tokens == 0).nonzero()[0].tolist():
            sequence = rows.sequences[row]
            if sequence.slot == NO_SLOT:
                continue
            position = rows.positions.item(row)
            self._cache.leave_page(sequence, position)
            if position < sequence.page_table.capacity:
                continue
            while sequence.slot != NO_SLOT and not self._cache.kv.can_append_page():
                self._preempt_newest()
                self._out_of_pages = True
            if sequence.slot != NO_SLOT:
                self._cache.kv.append_page(sequence.page_table)
                step.add_last_page(sequence)

    # Taking a step's output.

    def accept(self, output: StepOutput, version: int, seconds: float) -> tuple[StepPlan, Outputs]:
        """Takes the output of the oldest pending step. Returns that step's plan, and what there is to report."""
        step = self._pending.popleft()
        if self._drafts and step.size:
            self._drafts.drafter.cost.note(step.size, seconds)
        if step.draft_round:
            step.draft_round.add_tokens(step.output_owners, output.tokens)
            return step.plan, Outputs([])
        if version != self._weight_version:
            for sequence in self._running.by_id.values():
                sequence.note_version(self._weight_version)
            self._weight_version = version
        processor = OutputProcessor(step, output, version)
        processor.run()
        if step.verifies_drafts:
            self._accept_drafts(processor.draft_owners)
        for sequence, error in processor.stopped.items():
            processor.report.deltas += self._finish_or_restart(sequence, error)
        processor.report.deltas += step.deltas
        self._report_totals(processor)
        self.constraints.seconds_per_output = seconds / max(1, len(step.output_owners))

        self.counters.generated_tokens += processor.num_generated_tokens
        self.counters.accepted_tokens += len(processor.draft_owners)
        self.counters.computed_tokens += len(processor.draft_owners)
        if step.verifies_self_drafts:
            self.counters.self_drafts += len(set(step.output_owners[step.num_decodes :]))
            self.counters.self_drafted_tokens += step.num_rows - step.num_decodes
            self.counters.self_accepted_tokens += len(processor.draft_owners)
        if self._drafts:
            self._drafts.note_output(step, processor)
        return step.plan, processor.report

    def _report_totals(self, processor: OutputProcessor) -> None:
        """Adds up a step's tokens. The totals cost no message of their own, and wait for one that is sent anyway."""
        report = processor.report
        if not self._unsent_totals or self._unsent_totals[-1].version != report.version:
            self._unsent_totals.append(TokenTotals(report.version))
        processor.add_to(self._unsent_totals[-1])
        if report.deltas or report.sample_ids:
            report.totals = self._unsent_totals
            self._unsent_totals = []

    def _accept_drafts(self, owners: list[Sequence]) -> None:
        """Counts the row of each accepted draft token as computed. No later step has been planned."""
        for sequence in owners:
            position = self._running.num_computed_tokens(sequence)
            if position % self.limits.page_tokens == 0:
                self._cache.leave_page(sequence, position)
            self._running.advance_by_draft_token(sequence)
            if self._cache.states:
                self._cache.states.accept_draft_token(sequence.slot)
        if self._cache.states:
            self._cache.states.drop_draft_states()

    def _finish_or_restart(self, sequence: Sequence, error: str | None) -> list[SampleDelta]:
        """Takes a sequence that cannot go on out of the batch. Returns its delta, if one is due."""
        if error:
            return self.end([sequence.id], "error", error)
        if sequence.is_scoring:
            return self.end([sequence.id], "length")
        if sequence.tokens[-1] in sequence.stop_ids:
            return self.end([sequence.id], "stop")
        if len(sequence.tokens) == sequence.max_length:
            self._length_predictor.note(sequence.prompt_hash, sequence.num_output_tokens)
            return self.end([sequence.id], "length")
        self._requeue(sequence)  # it has outgrown the restart length
        return [sequence.take_delta(self._weight_version)] if sequence.streamed else []

    def _stop_running(self, sequence: Sequence) -> None:
        """Takes back a sequence's slot, pages and state. Its full pages and its state stay in the prefix cache."""
        self._cache.free(sequence, self._running.num_computed_tokens(sequence))
        self._running.remove(sequence)
        sequence.note_version(self._weight_version)

    def _stop_drafting(self) -> None:
        if self._drafts:
            self._drafts.stop_drafting()

    def _running_of(self, policy: str | None) -> list[Sequence]:
        return [sequence for sequence in self._running.by_id.values() if sequence.params.policy == policy]

    def _all_of(self, policy: str | None) -> list[Sequence]:
        waiting = [sequence for sequence in self._waiting.by_id.values() if sequence.params.policy == policy]
        return self._running_of(policy) + waiting

    def _preempt_newest(self) -> None:
        self._requeue(next(reversed(self._running.by_id.values())))
        self.counters.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        """Puts a running sequence back at the head of the queue."""
        self._stop_running(sequence)
        self._waiting.put_first(sequence)
