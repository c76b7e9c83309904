"""Writes the scheduler's decisions into a `StepPlan`."""

import itertools
from collections.abc import Callable

import numpy as np

from rollout.protocol.outputs import SampleDelta
from rollout.protocol.step import DRAW, NewSequence, StepPlan
from rollout.scheduler.running_batch import DecodeRows
from rollout.scheduler.self_drafts import DraftRound
from rollout.scheduler.sequence import Sequence
from rollout.scheduler.step_cost import StepSize


def _last_token(sequence: Sequence) -> int:
    return sequence.tokens[-1]


class StepBuilder:
    """One step's plan, and what the scheduler must remember to accept its output. It only reads sequences.

    The rows are the decodes, each followed by its draft tokens, and then the prefills. The outputs are one for each
    decode, then those of the draft tokens, and then those of the prefills.
    """

    def __init__(self, max_running: int) -> None:
        self.plan = StepPlan()  # complete after `finish`
        self.output_owners: list[Sequence] = []  # the sequence of each output
        self.prefilled: list[Sequence] = []  # those that have a chunk of prefill
        self.num_rows = 0
        self.num_decodes = 0
        self.verifies_drafts = False
        self.verifies_self_drafts = False
        self.draft_round: DraftRound | None = None  # if it is a draft step, whose outputs are only guesses
        self.size: StepSize | None = None  # if the cost model learns from it
        self.wanted_policies: np.ndarray | None = None  # by number: whether one may have rows. By default all may
        self.lacks_memory = False  # a sequence has stayed in the queue for want of pages or states
        self.has_void_outputs = False  # some had no mask, and their sequences have left the batch
        self.deltas: list[SampleDelta] = []  # of the sequences that failed for that reason
        self.max_outputs_with_scores = max_running  # scores are added only until the step has this many outputs
        # By slot: what stands for the token that this step draws, in the next step's rows. It is 0 if there is none.
        self.placeholders = np.zeros(max_running, np.int32)
        self._max_running = max_running

        # What follows the decodes, until `finish` joins it:
        self._prefill_chunks: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # tokens, positions and slots
        self._prefill_sources: list[int] = []
        self._prefill_forced: list[int] = []
        self._appended_pages: list[tuple[int, int, int]] = []
        self._new_tables: list[np.ndarray] = []  # each [pages, 3]

    def takes(self, sequence: Sequence) -> bool:
        """Returns whether a sequence's policy may have rows in this step."""
        return self.wanted_policies is None or bool(self.wanted_policies[sequence.policy.number])

    def add_new_sequence(self, sequence: Sequence) -> None:
        """Announces a sequence that has just been given a slot and pages."""
        num_known_tokens = sequence.first_output_position + 1
        new_sequence = NewSequence(
            slot=sequence.slot,
            params=sequence.params,
            seed=sequence.seed,
            history=sequence.tokens[:num_known_tokens].tolist() if sequence.params.has_penalties else [],
            prompt_length=sequence.prompt_length,
            length=len(sequence.tokens),
            max_length=sequence.max_length,
        )
        self.plan.new_sequences.append(new_sequence)
        self.add_page_table(sequence)

    def add_page_table(self, sequence: Sequence) -> None:
        """Announces all of a sequence's pages."""
        self._add_pages(sequence.slot, 0, sequence.page_table.pages)
        self.add_window_tables(sequence)

    def add_window_tables(self, sequence: Sequence) -> None:
        """Announces the pages that a sequence has in the cache groups with a window."""
        for group, window in enumerate(sequence.page_table.windows, 1):
            self._add_pages(group * self._max_running + sequence.slot, window.first, window.pages)

    def add_last_page(self, sequence: Sequence) -> None:
        """Announces the page that has just been appended to each of a sequence's tables."""
        pages = sequence.page_table.pages
        index = len(pages) - 1
        table = sequence.slot
        self._appended_pages.append((table, index, pages[-1]))
        for window in sequence.page_table.windows:
            table += self._max_running
            self._appended_pages.append((table, index, window.pages[-1]))

    def add_decode_rows(
        self, rows: DecodeRows, previous: "StepBuilder | None", last_token: Callable[[Sequence], int] = _last_token
    ) -> None:
        """Makes the step a row and an output for each sequence. `previous` is the step before, if it is pending."""
        count = len(rows.sequences)
        tokens = previous.placeholders[rows.slots] if previous else np.zeros(count, np.int32)
        if np.count_nonzero(tokens) < count:
            known_rows = (tokens == 0).nonzero()[0]
            tokens[known_rows] = [last_token(rows.sequences[row]) for row in known_rows.tolist()]

        plan = self.plan
        plan.tokens = tokens
        plan.positions = rows.positions
        plan.slots = rows.slots.astype(np.int32)
        plan.output_sources = np.arange(count, dtype=np.int32)
        self.placeholders[:] = 0
        self.placeholders[rows.slots] = ~plan.output_sources  # -1 - i
        self.output_owners = rows.sequences[:]
        self.num_rows = count
        self.num_decodes = count

    def add_draft_rows(self, drafts: list[list[int]]) -> None:
        """Puts each decode's draft tokens behind its row, each with an output."""
        plan = self.plan
        heights = np.array([1 + len(draft) for draft in drafts])
        decode_rows = heights.cumsum() - heights
        self.num_rows = int(heights.sum())
        depths = np.arange(self.num_rows) - decode_rows.repeat(heights)  # 0 for a decode's own row
        draft_rows = depths.nonzero()[0]

        plan.tokens = plan.tokens.repeat(heights)
        plan.tokens[draft_rows] = list(itertools.chain.from_iterable(drafts))
        plan.positions = plan.positions.repeat(heights) + depths.astype(np.int32)
        plan.slots = plan.slots.repeat(heights)
        plan.output_sources = np.concatenate([decode_rows, draft_rows], dtype=np.int32)
        self.output_owners += [owner for owner, draft in zip(self.output_owners, drafts, strict=True) for _ in draft]
        self.verifies_drafts = True

    def add_prefill_rows(self, sequence: Sequence, start: int, stop: int, forced: list[int]) -> None:
        """Adds rows for `sequence.tokens[start:stop]`. The last `len(forced)` of them are outputs."""
        tokens = np.array(sequence.tokens[start:stop], np.int32)
        positions = np.arange(start, stop, dtype=np.int32)
        self._prefill_chunks.append((tokens, positions, np.full(stop - start, sequence.slot, np.int32)))
        self.prefilled.append(sequence)
        self.num_rows += stop - start
        self._prefill_sources += range(self.num_rows - len(forced), self.num_rows)
        self._prefill_forced += forced
        self.output_owners += [sequence] * len(forced)
        if forced[-1:] == [DRAW]:
            self.placeholders[sequence.slot] = -len(self.output_owners)

    def finish(self, early_page_copies: list[tuple[int, int]], page_copies: list[tuple[int, int]]) -> StepPlan:
        """Completes the plan and returns it."""
        plan = self.plan
        plan.early_page_copies = early_page_copies
        plan.page_copies = page_copies
        plan.forced = np.full(len(self.output_owners), DRAW, np.int32)
        if self._prefill_chunks:
            decodes = (plan.tokens, plan.positions, plan.slots)
            plan.tokens, plan.positions, plan.slots = np.concatenate([decodes, *self._prefill_chunks], axis=1)
            plan.forced[len(plan.output_sources) :] = self._prefill_forced
            plan.output_sources = np.append(plan.output_sources, np.array(self._prefill_sources, np.int32))
        if self._appended_pages or self._new_tables:
            appended_pages = np.array(self._appended_pages, np.int32).reshape(-1, 3)
            plan.new_pages = np.concatenate([appended_pages, *self._new_tables])
        return plan

    def _add_pages(self, table: int, first_index: int, pages: list[int]) -> None:
        entries = np.empty((len(pages), 3), np.int32)
        entries[:, 0] = table
        entries[:, 1] = np.arange(first_index, first_index + len(pages))
        entries[:, 2] = pages
        self._new_tables.append(entries)
