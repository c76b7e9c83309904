"""The draft tokens of a step without prefill, and the draft steps of a model that drafts for itself."""

from collections import Counter

import numpy as np

from rollout.scheduler.cache_coordinator import CacheCoordinator
from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.constraint_manager import ConstraintManager
from rollout.scheduler.output_processor import OutputProcessor
from rollout.scheduler.running_batch import DecodeRows, RunningBatch
from rollout.scheduler.self_drafts import DraftRound, skipped_pages
from rollout.scheduler.sequence import NO_SLOT, Sequence
from rollout.scheduler.speculation import Drafter, Proposal, SelfDraftOption
from rollout.scheduler.step_builder import StepBuilder
from rollout.scheduler.step_cost import StepSize


class DraftPlanner:
    """Finds memory for what the drafter proposes, and owns the round of self-drafts. The scheduler calls it."""

    def __init__(
        self,
        limits: SchedulerConfig,
        cache: CacheCoordinator,
        running: RunningBatch,
        constraints: ConstraintManager,
        drafter: Drafter,
    ) -> None:
        self.drafter = drafter
        self.round: DraftRound | None = None
        self._limits = limits
        self._cache = cache
        self._running = running
        self._constraints = constraints

    def propose(self, step: StepBuilder, rows: DecodeRows) -> Proposal:
        """Returns what the drafter would draft in a step that has its decode rows."""
        if not rows.sequences:
            return Proposal([])
        contexts = self._attended_tokens(rows.positions)
        size = self._size_of(contexts)
        return self.drafter.propose(rows.sequences, step.plan.tokens, size, contexts, self._option(step, rows))

    def add_drafts(self, step: StepBuilder, rows: DecodeRows, drafts: list[list[int]]) -> None:
        """Adds the draft tokens that there is memory for. They count as computed only once they are accepted."""
        if self._constraints:
            takes_drafts = map(self._constraints.takes_drafts, rows.sequences)
            drafts = [draft if takes else [] for draft, takes in zip(drafts, takes_drafts, strict=True)]
        states = self._cache.states
        if states:
            states.trim_drafts(drafts)
        for sequence, position, draft in zip(rows.sequences, rows.positions.tolist(), drafts, strict=True):
            del draft[self._make_room(step, sequence, position, len(draft)) :]
        if any(drafts):
            step.add_draft_rows(drafts)
            if states:
                states.add_draft_rows(rows.slots, drafts)

    def start_round(self, step: StepBuilder, rows: DecodeRows, depth: int, previous: StepBuilder | None) -> bool:
        """Makes `step` the first draft step of a new round. Returns False if no sequence has room for a draft."""
        depths = []
        for sequence, position in zip(rows.sequences, rows.positions.tolist(), strict=True):
            tokens_left = sequence.stop_length - position - 2  # beside the one that its own row draws
            depths.append(self._make_room(step, sequence, position, min(depth, tokens_left)))
        if not any(depths):
            return False
        self.round = DraftRound(rows, np.array(depths))
        return self.add_draft_step(step, previous)

    def add_draft_step(self, step: StepBuilder, previous: StepBuilder | None) -> bool:
        """Makes `step` the round's next draft step. Returns False, and leaves it alone, if the round has no more."""
        assert self.round
        rows = self.round.next_rows()
        if not rows.sequences:
            return False
        step.add_decode_rows(rows, previous, self.round.last_token)
        step.plan.skipped_pages = self._skipped_pages(rows)
        step.draft_round = self.round
        if self._cache.states:
            self._cache.states.add_scratch_rows(rows.slots)
        return True

    def stop_drafting(self) -> None:
        """Gives back the states of the round, if there is one, and makes its verification the next step."""
        if self.round:
            self.round.stop_drafting()
            if self._cache.states:
                self._cache.states.drop_scratch_states()

    def end_round(self, rows: DecodeRows) -> list[list[int]]:
        """Forgets the round, and returns its draft tokens for each of these rows."""
        assert self.round
        drafts = [self.round.drafts.get(sequence, []) for sequence in rows.sequences]
        self.stop_drafting()
        self.round = None
        return drafts

    def measure(self, step: StepBuilder) -> StepSize:
        """Returns the size of a step that is fully planned, and has no prefill."""
        plan = step.plan
        if step.draft_round:
            return self._draft_size(plan.positions, plan.skipped_pages)
        return self._size_of(self._attended_tokens(plan.positions))

    def note_output(self, step: StepBuilder, processor: OutputProcessor) -> None:
        """Tells the drafter what a step has drawn, and how many self-drafted tokens it has accepted."""
        self.drafter.note_tokens(step.output_owners, list(processor.stopped))
        if step.verifies_self_drafts:
            rejected = Counter(step.output_owners[step.num_decodes :]) - Counter(processor.draft_owners)
            num_rejections = sum(sequence.slot != NO_SLOT for sequence in rejected)  # the others have left the batch
            self.drafter.acceptance.note(len(processor.draft_owners), num_rejections)

    def _option(self, step: StepBuilder, rows: DecodeRows) -> SelfDraftOption | None:
        """Returns what self-drafting would take, if all can do it. One that could not would wait for the others."""
        limits = self._limits
        num_rows = len(rows.sequences)
        max_depth = limits.max_running // len(self._running) - 1
        if self._cache.states:
            max_depth = min(max_depth, self._cache.states.num_states_for_drafts // num_rows)
        if max_depth < 1 or step.wanted_policies is not None or not self.drafter.may_self_draft(rows.positions):
            return None
        if any(sequence.params.has_penalties for sequence in rows.sequences):
            return None
        if self._constraints and not all(map(self._constraints.takes_drafts, self._running.by_id.values())):
            return None
        return SelfDraftOption(self._draft_size(rows.positions, self._skipped_pages(rows)), max_depth)

    def _make_room(self, step: StepBuilder, sequence: Sequence, position: int, count: int) -> int:
        """Adds pages for up to `count` draft tokens behind a sequence's row. Returns how many fit."""
        table = sequence.page_table
        start = position + 1
        # Drafts leave a free page for each running sequence, so that they cause no preemption.
        while start + count > table.capacity and self._cache.kv.can_append_page(len(self._running)):
            self._cache.kv.append_page(table)
            step.add_last_page(sequence)
        return min(count, table.capacity - start)

    def _skipped_pages(self, rows: DecodeRows) -> np.ndarray:
        prompt_lengths = np.array([sequence.prompt_length for sequence in rows.sequences])
        return skipped_pages(
            rows.positions, prompt_lengths, self._limits.page_tokens, max(self._limits.windows, default=0)
        )

    def _attended_tokens(self, positions: np.ndarray) -> np.ndarray:
        """Returns how many tokens of KV a row at each position sees, over all cache groups that have layers."""
        counts = np.zeros_like(positions) if self._limits.index_pages else positions
        for window in self._limits.windows:
            counts = counts + np.minimum(positions, window)
        return counts

    def _size_of(self, contexts: np.ndarray) -> StepSize:
        """Returns the size of a step whose rows see this many tokens each."""
        attended_tokens = int(contexts.sum())
        kv_tokens = self._cache.kv.num_used_pages * self._limits.page_tokens
        return StepSize(len(contexts), min(kv_tokens, attended_tokens), attended_tokens)

    def _draft_size(self, positions: np.ndarray, skipped: np.ndarray) -> StepSize:
        return self._size_of(self._attended_tokens(positions - skipped[:, 1] * self._limits.page_tokens))
