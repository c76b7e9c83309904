"""Continuous batching: calls in order of arrival, with chunked prefill, prefix caching, preemption and draft tokens.

Each sample is a sequence of its own, and nothing here groups them. Sequences with one prompt share its KV through the
prefix cache, whether they came as siblings or as separate requests.
"""

import itertools
import math
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from rollout.protocol.outputs import FinishReason, SampleDelta
from rollout.protocol.step import DRAW, StepOutput, StepPlan
from rollout.protocol.worker import Outputs, Request
from rollout.scheduler.config import SchedulerConfig as SchedulerConfig
from rollout.scheduler.kv_cache_manager import KVCacheManager, PrefixMatch
from rollout.scheduler.output_processor import OutputProcessor
from rollout.scheduler.running_batch import DecodeRows, RunningBatch
from rollout.scheduler.sequence import NO_SLOT, Sequence
from rollout.scheduler.sliding_window_manager import SlidingWindowManager
from rollout.scheduler.speculation import Drafter
from rollout.scheduler.state_manager import StateManager
from rollout.scheduler.step_builder import StepBuilder
from rollout.utils.length_predictor import LengthPredictor, prompt_hash_of

_FRACTION_BESIDE_SCORING = 0.75  # of `max_running`; the other rows of logits are for the scores
_LOOKAHEAD = 1024  # waiting sequences that a step looks through, so that planning stays cheap with any queue


@dataclass
class Counters:
    """Totals since the engine started, under the names that `Status` gives them."""

    prompt_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """Owns the waiting and the running sequences. It runs in the engine core's thread.

    `plan` chooses a step's work, and `accept` takes that step's output. The next step may be planned before the last
    one is accepted. A placeholder then stands for each token that is still being drawn.
    """

    def __init__(self, limits: SchedulerConfig, drafter: Drafter | None = None) -> None:
        self.limits = limits
        self.counters = Counters()
        self._drafter = drafter if limits.saves_within_runs or not limits.states else None
        self._length_predictor = LengthPredictor()
        self._windows = SlidingWindowManager(limits) if limits.windows else None
        self._kv_cache = self._windows or KVCacheManager(limits.pages, limits.page_tokens)
        self._states = StateManager(limits, self._kv_cache) if limits.states else None
        self._running = RunningBatch(limits.max_running)
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._pending: deque[StepBuilder] = deque()  # planned and not yet accepted, oldest first
        self._admit_below: int | None = None  # sequences with this id or higher stay in the queue
        self._out_of_pages = False  # the last plan left a sequence in the queue for want of pages or states
        self._blocked: tuple[Sequence, int, int] | None = None  # the last that was, and how many of each it needs
        self._prefilled: list[Sequence] = []  # by the last plan
        self._weight_version = 0  # of the last step that was accepted

    # What the engine core asks.

    @property
    def has_work(self) -> bool:
        return bool(self._running) or self._next_in_queue() is not None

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
        return self._kv_cache.num_used_tokens

    @property
    def kv_tokens_unshared(self) -> int:
        return self._kv_cache.num_unshared_tokens

    def any_has_output(self) -> bool:
        """Returns whether any sample, running or waiting, has generated a token."""
        return any(sequence.has_output for sequence in (*self._running.by_id.values(), *self._waiting.values()))

    def lengths_of_running(self, only_with_output: bool) -> dict[int, int]:
        """Returns the number of tokens, prompt included, of each running sample by its id."""
        return {s.id: len(s.tokens) for s in self._running.by_id.values() if s.has_output or not only_with_output}

    def is_waiting_for_next_token(self, sample_id: int, length: int) -> bool:
        """Returns whether a sample still has `length` tokens. It is false if it has ended, or waits for pages."""
        sequence = self._running.by_id.get(sample_id)
        if sequence is None and not self._out_of_pages:
            sequence = self._waiting.get(sample_id)
        return sequence is not None and len(sequence.tokens) == length

    # What the engine core changes between steps.

    def add(self, requests: list[Request]) -> None:
        """Queues one call's requests behind those of earlier calls, with the longest predicted samples first."""
        hashed_requests = [(prompt_hash_of(request.prompt_ids), request) for request in requests]
        for prompt_hash, request in self._length_predictor.longest_first(hashed_requests):
            prompt = array("i", request.prompt_ids)
            for sibling in range(len(request.seeds)):
                sequence = Sequence(request, sibling, prompt, prompt_hash, self.limits.max_model_len)
                self._waiting[sequence.id] = sequence
                self.counters.prompt_tokens += sequence.prompt_length

    def end(self, ids: Iterable[int], reason: FinishReason, error: str | None = None) -> list[SampleDelta]:
        """Finishes samples with the tokens that they have. Ids that are already gone are skipped."""
        deltas = []
        for sample_id in ids:
            if sequence := self._running.by_id.get(sample_id):
                self._stop_running(sequence)
            elif sample_id in self._waiting:
                sequence = self._waiting.pop(sample_id)
            else:
                continue
            if reason == "stop":
                self._length_predictor.note(sequence.prompt_hash, sequence.num_output_tokens)
            delta = sequence.take_delta(self._weight_version)
            delta.finish_reason = reason
            delta.error = error
            deltas.append(delta)
        return deltas

    def end_all(self, reason: FinishReason, error: str | None = None) -> list[SampleDelta]:
        """Finishes every sample, running or waiting, with the tokens that it has."""
        return self.end([*self._running.by_id, *self._waiting], reason, error)

    def close_admission(self) -> None:
        """Keeps samples that are added from now on in the queue, until `open_admission`."""
        self._admit_below = max((*self._running.by_id, *self._waiting), default=-1) + 1

    def open_admission(self) -> None:
        self._admit_below = None

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache. Running sequences keep their KV and states, but no longer share them."""
        self._kv_cache.reset_prefix_cache()
        if self._states:
            self._states.reset_prefix_cache()

    def drop_kv(self) -> None:
        """Drops all KV and states. Running sequences go back to the head of the queue, to compute theirs again."""
        assert not self._pending
        for sequence in reversed(list(self._running.by_id.values())):
            self._requeue(sequence)
        self.reset_prefix_cache()
        self._out_of_pages = False

    def use_pages(self, usable: range) -> StepPlan:
        """Keeps all KV within these pages from now on, preempting the newest sequences if it does not fit.

        The states follow: they grow with the pages, and their first ones are lent along with the first pages.
        Returns a step without rows that moves the others in use. The caller runs it, and does not `accept` it.
        """
        assert not self._pending
        while self._kv_cache.num_used_pages > len(usable):
            self._preempt_newest()
        state_moves = self._use_states(self._states, usable) if self._states else {}
        moves = self._kv_cache.use_pages(usable)
        self._blocked = None
        step = StepBuilder(self.limits.max_running)
        if moves:
            self._running.sort_rows()
            for sequence in self._running.by_id.values():
                step.add_page_table(sequence)
        step.plan.state_copies = list(state_moves.items())
        return step.finish([], list(moves.items()))

    def _use_states(self, states: StateManager, pages: range) -> dict[int, int]:
        usable = range(self.limits.staging_states if pages.start else 0, self.limits.states_at(pages.stop))
        while states.num_used_states > len(usable):
            self._preempt_newest()
        return states.use_states(usable)

    # Planning a step.

    def plan(self) -> StepPlan | None:
        """Returns the next step, or None if there is nothing to do yet. One earlier step may still be pending."""
        assert len(self._pending) <= 1
        previous = self._pending[0] if self._pending else None
        if previous and previous.verifies_drafts:
            return None  # no sequence's length is known until that step has ended
        step = StepBuilder(self.limits.max_running)
        self._out_of_pages = False

        if self._windows:
            self._slide_prefill_windows(step, self._windows)
        rows = self._running.decode_rows()
        self._turn_pages(step, rows)
        if self._out_of_pages:  # some were preempted
            rows = self._running.decode_rows()
        step.add_decode_rows(rows, previous)  # a step always has room for these
        self._running.advance_decodes(rows)
        if self._states:
            self._states.add_decode_rows(rows.slots)
        if self._running.prefilling or self._next_in_queue():
            self._schedule_prefills(step)
        elif self._drafter and (drafts := self._drafter.propose(rows.sequences, step.plan.tokens)):
            self._schedule_drafts(step, rows, drafts)
        self.counters.computed_tokens += step.num_decodes
        plan = step.finish(*self._kv_cache.take_page_copies())
        if self._states:
            self._states.finish(plan)
        self._prefilled = step.prefilled

        if not step.num_rows and not len(plan.new_pages):
            return None
        self._pending.append(step)
        return plan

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
            position = int(rows.positions[row])
            self._leave_page(sequence, position)
            if position < sequence.page_table.capacity:
                continue
            while sequence.slot != NO_SLOT and not self._kv_cache.can_append_page():
                self._preempt_newest()
                self._out_of_pages = True
            if sequence.slot != NO_SLOT:
                self._kv_cache.append_page(sequence.page_table)
                step.add_last_page(sequence)

    def _leave_page(self, sequence: Sequence, position: int) -> None:
        """Publishes what a sequence has decoded up to the start of a page, and lets go of what it no longer needs."""
        table = sequence.page_table
        self._kv_cache.publish(table, sequence.tokens, sequence.prompt_length, position, position)
        # The frontend finds a stop string a few steps late, so the next turn may go on from the page before.
        if self._windows:
            margin = self.limits.page_tokens if sequence.params.stop else 0
            self._windows.slide(table, position - margin, sequence.prompt_length)
        if self._states and sequence.params.stop:
            self._states.checkpoint(sequence, position)

    def _schedule_drafts(self, step: StepBuilder, rows: DecodeRows, drafts: list[list[int]]) -> None:
        """Adds the draft tokens that there is memory for. They count as computed only once they are accepted."""
        if self._states:
            self._states.trim_drafts(drafts)
        for sequence, position, draft in zip(rows.sequences, rows.positions.tolist(), drafts, strict=True):
            table = sequence.page_table
            start = position + 1
            # Drafts leave a free page for each running sequence, so that they cause no preemption.
            while start + len(draft) > table.capacity and self._kv_cache.can_append_page(len(self._running)):
                self._kv_cache.append_page(table)
                step.add_last_page(sequence)
            del draft[table.capacity - start :]
            self.counters.drafted_tokens += len(draft)
        step.add_draft_rows(drafts)
        if self._states:
            self._states.add_draft_rows(rows.slots, drafts)

    def _schedule_prefills(self, step: StepBuilder) -> None:
        """Goes on with unfinished prefills, and then admits sequences from the queue.

        Nothing is admitted behind an unfinished prefill, which is what lets equal prompts always merge. The exception
        is a prompt that is being scored: each of its tokens needs a row of logits, so it takes many more steps.
        """
        prefilling = self._running.prefilling
        scoring = next((sequence for sequence in prefilling if sequence.scores_prompt), None)
        others = [sequence for sequence in prefilling if sequence is not scoring]
        if scoring:
            has_company = bool(others or self._next_beside_scoring(scoring))
            is_complete = self._schedule_prefill_chunk(step, scoring, takes_half=has_company)
            if is_complete:
                scoring = None
        for sequence in others:
            if not self._schedule_prefill_chunk(step, sequence):
                return
        if self._out_of_pages:
            return
        while True:
            candidate = self._next_beside_scoring(scoring) if scoring else self._next_in_queue()
            if candidate is None or not self._admit(step, candidate):
                return

    def _schedule_prefill_chunk(self, step: StepBuilder, sequence: Sequence, takes_half: bool = False) -> bool:
        """Adds as many of a sequence's uncomputed tokens as the step has room for. Returns whether that was all.

        With `takes_half`, it leaves half of the free rows of logits to the sequences that follow it.
        """
        tokens = sequence.tokens
        free_rows = self.limits.step_tokens - step.num_rows
        free_outputs = self.limits.max_running - len(step.output_owners)
        if takes_half:
            free_outputs = math.ceil(free_outputs / 2)

        start = self._running.num_computed_tokens(sequence)
        max_stop = self._states.max_chunk_stop(sequence) if self._states else len(tokens)
        stop = min(max_stop, start + free_rows)
        forced: list[int] = []
        if sequence.scores_prompt:
            stop = min(stop, start + free_outputs)
            forced = tokens[start + 1 : stop + 1].tolist()  # each row scores the token after it
        elif free_outputs == 0:
            stop = min(stop, len(tokens) - 1)
        if stop == len(tokens):
            forced.append(DRAW)

        step.add_prefill_rows(sequence, start, stop, forced)
        if self._states:
            self._states.add_prefill_rows(sequence, start, stop)
        self._publish(sequence, start, stop)
        self._running.advance_prefill(sequence, stop)
        self.counters.computed_tokens += stop - start
        return stop == max_stop >= len(tokens) - 1  # a last token that is left over joins the next step's decodes

    def _admit(self, step: StepBuilder, sequence: Sequence) -> bool:
        """Starts a waiting sequence if there is room. Returns whether another may follow it in this step."""
        if not self._running.has_free_slot:
            return False
        limits = self.limits
        headroom = min(len(self._running) * limits.num_groups, limits.pages // 16)  # or it would soon be preempted
        if self._is_still_blocked(sequence, headroom):
            self._out_of_pages = True
            return False
        length = len(sequence.tokens)
        match = self._match_prefix(sequence)
        if not match.is_ready and match.num_tokens < sequence.prompt_length - 1:
            return False  # its siblings would not find the rest of its prompt, so it starts when its state is there
        num_states = self._states.num_states_needed(sequence, match) if self._states else 0
        page_table = None if self._lacks_states(num_states) else self._kv_cache.allocate(match, length, headroom)
        if page_table is None:
            self._blocked = (sequence, self._kv_cache.num_pages_needed(match, length), num_states)
            self._out_of_pages = True
            return False

        self._blocked = None
        del self._waiting[sequence.id]
        sequence.start(page_table, limits.restart_length)
        self._running.add(sequence, match.num_tokens)
        step.add_new_sequence(sequence)
        if self._states:
            has_pages_to_share = match.num_tokens + limits.page_tokens < sequence.prompt_length
            self._states.start(sequence, match, self._next_other_prompt(sequence) if has_pages_to_share else None)
        if not match.is_ready:  # it joins the next step
            self._running.advance_prefill(sequence, match.num_tokens)
            return True
        return self._schedule_prefill_chunk(step, sequence)

    def _match_prefix(self, sequence: Sequence) -> PrefixMatch:
        length = len(sequence.tokens)
        cache_salt = self.limits.cache_salt(length, sequence.max_length) if self.limits.cache_salt else None
        # A token whose logits are needed has to be computed, even if its KV is cached.
        num_reusable_tokens = 0 if sequence.scores_prompt else length - 1
        return (self._states or self._kv_cache).match_prefix(sequence.tokens, num_reusable_tokens, cache_salt)

    def _lacks_states(self, count: int) -> bool:
        return self._states is not None and count > self._states.num_free_states

    def _is_still_blocked(self, sequence: Sequence, headroom: int) -> bool:
        """Returns whether a sequence still lacks the memory that it lacked, which saves looking its prefix up again.

        Every admission clears the record. It may come to need less in other ways, and then starts a little late.
        """
        if self._blocked is None:
            return False
        blocked, num_pages, num_states = self._blocked
        lacks_pages = num_pages + headroom > self._kv_cache.num_free_pages
        return sequence is blocked and (lacks_pages or self._lacks_states(num_states))

    def _may_admit(self, sequence: Sequence) -> bool:
        return self._admit_below is None or sequence.id < self._admit_below

    def _next_in_queue(self) -> Sequence | None:
        """Returns the head of the queue, unless admission is closed to it."""
        first = next(iter(self._waiting.values()), None)
        return first if first and self._may_admit(first) else None

    def _next_beside_scoring(self, scoring: Sequence) -> Sequence | None:
        """Returns the first waiting sequence that may start while this one's prompt is being scored."""
        if len(self._running) > _FRACTION_BESIDE_SCORING * self.limits.max_running:
            return None
        for sequence in itertools.islice(self._waiting.values(), _LOOKAHEAD):
            if not self._may_admit(sequence):
                return None
            if not sequence.scores_prompt and sequence.prompt_hash != scoring.prompt_hash:
                return sequence
        return None

    def _next_other_prompt(self, sequence: Sequence) -> "array[int] | None":
        """Returns the tokens of the first waiting sequence whose prompt is not this one's."""
        waiting = itertools.islice(self._waiting.values(), _LOOKAHEAD)
        return next((other.tokens for other in waiting if other.prompt_hash != sequence.prompt_hash), None)

    def _publish(self, sequence: Sequence, start: int, stop: int) -> None:
        self._kv_cache.publish(sequence.page_table, sequence.tokens, sequence.prompt_length, start, stop)

    # Taking a step's output.

    def accept(self, output: StepOutput, version: int, seconds: float) -> tuple[StepPlan, Outputs]:
        """Takes the output of the oldest pending step. Returns that step's plan, and what there is to report."""
        step = self._pending.popleft()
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

        self.counters.generated_tokens += processor.num_generated_tokens
        self.counters.accepted_tokens += len(processor.draft_owners)
        self.counters.computed_tokens += len(processor.draft_owners)
        if self._drafter:
            self._drafter.note_tokens(step.output_owners, list(processor.stopped))
            is_decode_step = processor.num_generated_tokens > 0 and step.num_rows == len(step.output_owners)
            if is_decode_step:
                self._drafter.cost.note(step.num_rows, seconds)
        return step.plan, processor.report

    def _accept_drafts(self, owners: list[Sequence]) -> None:
        """Counts the row of each accepted draft token as computed. No later step has been planned."""
        for sequence in owners:
            position = self._running.num_computed_tokens(sequence)
            if position % self.limits.page_tokens == 0:
                self._leave_page(sequence, position)
            self._running.advance_by_draft_token(sequence)
            if self._states:
                self._states.accept_draft_token(sequence.slot)
        if self._states:
            self._states.drop_draft_states()

    def _finish_or_restart(self, sequence: Sequence, error: str | None) -> list[SampleDelta]:
        """Takes a sequence that cannot go on out of the batch. Returns its delta, if one is due."""
        if error:
            return self.end([sequence.id], "error", error)
        if sequence.tokens[-1] in sequence.stop_ids:
            return self.end([sequence.id], "stop")
        if len(sequence.tokens) == sequence.max_length:
            self._length_predictor.note(sequence.prompt_hash, sequence.num_output_tokens)
            return self.end([sequence.id], "length")
        self._requeue(sequence)  # it has outgrown the restart length
        return [sequence.take_delta(self._weight_version)] if sequence.streamed else []

    def _stop_running(self, sequence: Sequence) -> None:
        """Takes back a sequence's slot, pages and state. Its full pages and its state stay in the prefix cache."""
        num_computed_tokens = self._running.num_computed_tokens(sequence)
        if self._states:
            self._states.free(sequence, num_computed_tokens)
        num_stored_tokens = min(num_computed_tokens, len(sequence.tokens))
        self._publish(sequence, num_stored_tokens, num_stored_tokens)
        self._running.remove(sequence)
        self._kv_cache.free(sequence.page_table)
        sequence.note_version(self._weight_version)

    def _preempt_newest(self) -> None:
        self._requeue(next(reversed(self._running.by_id.values())))
        self.counters.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        """Puts a running sequence back at the head of the queue."""
        self._stop_running(sequence)
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=False)
