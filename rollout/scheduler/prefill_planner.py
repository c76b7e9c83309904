"""The part of a step that follows its decodes: chunks of prefill and of scores, and the admission of new sequences."""

from rollout.protocol.step import DRAW
from rollout.scheduler.cache_coordinator import CacheCoordinator
from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.constraint_manager import ConstraintManager
from rollout.scheduler.running_batch import RunningBatch
from rollout.scheduler.sequence import Sequence
from rollout.scheduler.step_builder import StepBuilder
from rollout.scheduler.waiting_queue import WaitingQueue

_FRACTION_BESIDE_SCORING = 0.75  # of `max_running`; the other rows of logits are for the scores


class PrefillPlanner:
    """Moves sequences from the queue into the batch, and computes their known tokens. The scheduler calls it."""

    def __init__(
        self,
        limits: SchedulerConfig,
        cache: CacheCoordinator,
        running: RunningBatch,
        waiting: WaitingQueue,
        constraints: ConstraintManager,
    ) -> None:
        self._limits = limits
        self._cache = cache
        self._running = running
        self._waiting = waiting
        self._constraints = constraints

    def candidates(self) -> list[Sequence]:
        """Returns the waiting sequences that may be the next to start."""
        scores = [sequence for sequence in self._running.prefilling if sequence.is_scoring]
        candidates = [self._waiting.head(), self._next_beside_scoring(scores) if scores else None]
        return [sequence for sequence in candidates if sequence]

    def has_work(self, step: StepBuilder) -> bool:
        """Returns whether `schedule` may have something to do. If not, it notes in `step` whether memory is why."""
        if self._running.prefilling:
            return True
        head = self._waiting.head()
        if head is None or not self._running.has_free_slot:
            return False
        step.lacks_memory = self._cache.is_still_blocked(head, self._headroom)
        return not step.lacks_memory

    def schedule(self, step: StepBuilder, may_admit: bool) -> None:
        """Goes on with unfinished prefills, and then admits sequences from the queue.

        Nothing is admitted behind an unfinished prefill, which is what lets equal prompts always merge. The exception
        is a score: each of its tokens needs a row of logits, so it takes many more steps. Samples may pass it, and it
        then leaves them half of those rows.
        """
        scores = [sequence for sequence in self._running.prefilling if sequence.is_scoring]
        others = [sequence for sequence in self._running.prefilling if not sequence.is_scoring and step.takes(sequence)]
        if scores and (others or self._next_beside_scoring(scores)):
            step.max_outputs_with_scores -= (self._limits.max_running - step.num_decodes) // 2
        scores = [each for each in scores if not (step.takes(each) and self._schedule_score_chunk(step, each))]
        for sequence in others:
            if not self._schedule_chunk(step, sequence):
                return
        while may_admit:
            candidate = self._next_beside_scoring(scores) if scores else self._waiting.head()
            if candidate is None or not step.takes(candidate) or not self._admit(step, candidate):
                return

    def _schedule_chunk(self, step: StepBuilder, sequence: Sequence) -> bool:
        """Adds as many of a sequence's uncomputed tokens as the step has room for. Returns whether that was all."""
        length = len(sequence.tokens)
        start = self._running.num_computed_tokens(sequence)
        max_stop = self._max_chunk_stop(sequence)
        if not self._constraints.prepare_mask(sequence):
            max_stop = min(max_stop, length - 1)
        stop = min(max_stop, start + self._limits.step_tokens - step.num_rows)
        if len(step.output_owners) == self._limits.max_running:
            stop = min(stop, length - 1)
        self._add_chunk(step, sequence, start, stop, [DRAW] if stop == length else [])
        return stop == max_stop >= length - 1  # a last token that is left over joins the next step's decodes

    def _schedule_score_chunk(self, step: StepBuilder, sequence: Sequence) -> bool:
        """Adds as many of a score's rows as the step has room for. Returns whether that was all that it could take."""
        start = self._running.num_computed_tokens(sequence)
        first_output = max(start, sequence.first_output_position)
        wanted_stop = len(sequence.tokens) - 1  # its last token leads to no other
        if sequence.params.has_penalties:  # the sampler must have seen each token before it scores the next
            wanted_stop = first_output + 1
        free_rows = self._limits.step_tokens - step.num_rows
        free_outputs = max(0, step.max_outputs_with_scores - len(step.output_owners))
        stop = min(wanted_stop, self._max_chunk_stop(sequence), start + free_rows, first_output + free_outputs)
        if stop > start:
            self._add_chunk(step, sequence, start, stop, sequence.tokens[first_output + 1 : stop + 1].tolist())
        return stop == wanted_stop

    def _max_chunk_stop(self, sequence: Sequence) -> int:
        return self._cache.states.max_chunk_stop(sequence) if self._cache.states else len(sequence.tokens)

    def _add_chunk(self, step: StepBuilder, sequence: Sequence, start: int, stop: int, forced: list[int]) -> None:
        step.add_prefill_rows(sequence, start, stop, forced)
        self._cache.publish_chunk(sequence, start, stop)
        self._running.advance_prefill(sequence, stop)

    @property
    def _headroom(self) -> int:
        """The pages that an admission leaves free, or the new sequence would soon be preempted."""
        return min(len(self._running) * self._limits.num_groups, self._limits.pages // 16)

    def _admit(self, step: StepBuilder, sequence: Sequence) -> bool:
        """Starts a waiting sequence if there is room. Returns whether another may follow it in this step."""
        if not self._running.has_free_slot:
            return False
        headroom = self._headroom
        if self._cache.is_still_blocked(sequence, headroom):
            step.lacks_memory = True
            return False
        match = self._cache.match_prefix(sequence)
        has_whole_prompt = match.num_tokens >= sequence.prompt_length - 1
        if not (match.is_ready or has_whole_prompt or match.num_tokens == sequence.first_output_position):
            return False  # its siblings would not find the rest of its prompt, so it starts when its state is there
        page_table = self._cache.allocate(sequence, match, headroom)
        if page_table is None:
            step.lacks_memory = True
            return False

        del self._waiting.by_id[sequence.id]
        sequence.start(page_table, self._limits.restart_length)
        self._running.add(sequence, match.num_tokens)
        self._constraints.add(sequence)
        step.add_new_sequence(sequence)
        if self._cache.states:
            self._cache.states.start(sequence, match, self._waiting)
        if not match.is_ready:  # it joins the next step
            self._running.advance_prefill(sequence, match.num_tokens)
            return has_whole_prompt
        if sequence.is_scoring:
            return self._schedule_score_chunk(step, sequence)
        return self._schedule_chunk(step, sequence)

    def _next_beside_scoring(self, scores: list[Sequence]) -> Sequence | None:
        """Returns the first waiting sample that may start while these scores are unfinished."""
        if len(self._running) - len(scores) >= _FRACTION_BESIDE_SCORING * self._limits.max_running:
            return None
        return self._waiting.first_beside_scoring(scores)
