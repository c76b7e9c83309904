"""The draft tokens of a step without prefill, and the draft steps of a model that drafts for itself."""

from collections import Counter

import numpy as np

from rollout.scheduler.cache_coordinator import CacheCoordinator
from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.constraint_manager import ConstraintManager
from rollout.scheduler.output_processor import OutputProcessor
from rollout.scheduler.running_batch import DecodeRows, RunningBatch
from rollout.scheduler.self_drafts import DraftRound, skipped_pages
from rollout.scheduler.sequence import Sequence
from rollout.scheduler.speculation import Drafter, SelfDraftOption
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

    def choose(self, step: StepBuilder, rows: DecodeRows) -> list[list[int]]:
        """Returns the draft tokens for a step that has its decode rows, if any. It may start a round instead."""
        if self.round:
            drafts = [self.round.drafts.get(sequence, []) for sequence in rows.sequences]
            step.verifies_self_drafts = True
            self.end_round()
            return drafts
        if not rows.sequences:
            return []
        contexts = self._attended_tokens(rows.positions)
        size = self._size_of(contexts)
        proposal = self.drafter.propose(rows.sequences, step.plan.tokens, size, contexts, self._option(step, rows))
        if proposal.self_draft_depth:
            self._start_round(step, rows, proposal.self_draft_depth)
        return proposal.drafts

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

    def end_round(self) -> None:
        """Forgets the round, if there is one. No step of it may be pending."""
        if self.round and self._cache.states:
            self._cache.states.drop_scratch_states()
        self.round = None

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
            self.drafter.acceptance.note(len(processor.draft_owners), len(rejected))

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

    def _start_round(self, step: StepBuilder, rows: DecodeRows, depth: int) -> None:
        depths = []
        for sequence, position in zip(rows.sequences, rows.positions.tolist(), strict=True):
            tokens_left = sequence.stop_length - position - 2  # beside the one that its own row draws
            depths.append(self._make_room(step, sequence, position, min(depth, tokens_left)))
        if any(depths):
            self.round = DraftRound(rows, np.array(depths))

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
        return skipped_pages(rows.positions, prompt_lengths, self._limits.page_tokens)

    def _attended_tokens(self, positions: np.ndarray) -> np.ndarray:
        """Returns how many tokens of KV a row at each position sees, over all cache groups that have layers."""
        counts = positions * 0 if self._limits.index_pages else positions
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
