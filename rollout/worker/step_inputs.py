"""Turns a step's plan into what the kernels read: the page tables of the cache groups, and the table of runs."""

from collections.abc import Sequence

import numpy as np

from rollout.kernels.batch import PAGE_TOKENS, Batch, HostBatch, Run, to_device
from rollout.protocol.step import StepPlan


def skipped_tokens(step: StepPlan) -> np.ndarray:
    """Returns by how much each row of a draft step is nearer to its sequence's start, as the kernels see it."""
    return step.skipped_pages[:, 1] * PAGE_TOKENS


def _run_table(step: StepPlan) -> np.ndarray:
    edges = np.concatenate([[0], (step.slots[1:] != step.slots[:-1]).nonzero()[0] + 1, [len(step.slots)]])
    first_rows = edges[:-1]
    end_rows = edges[1:]
    table = np.empty((len(first_rows), len(Run)), np.int32)
    table[:, Run.FIRST_ROW] = first_rows
    table[:, Run.NUM_ROWS] = end_rows - first_rows
    table[:, Run.SOURCE] = step.state_sources[first_rows]
    table[:, Run.TARGET] = step.state_targets[end_rows - 1]
    return table


class PageTables:
    """Owns the host's copy of a batch's page tables, and keeps the two equal. The model runner's thread runs it."""

    def __init__(self, batch: Batch, page_factors: Sequence[int]) -> None:
        """The tables hold each group's pages times its factor, as `PageLayout` explains."""
        self.on_host = np.zeros(batch.page_tables.shape, np.int32)  # [groups, max_running, max_pages]
        self._on_device = batch.page_tables
        self._factors = np.array(page_factors, np.int32).repeat(self.on_host.shape[1])  # by table
        self._has_factors = max(page_factors) > 1
        self._overwritten: tuple[np.ndarray, np.ndarray] | None = None  # by a draft step: its slots, and their entries

    def update(self, step: StepPlan) -> None:
        """Makes the tables those of a step, on the device in stream order."""
        if self._overwritten:
            self._write_first_entries(*self._overwritten)
            self._overwritten = None
        if len(step.new_pages):
            self._enter(step.new_pages)
        if step.is_draft:
            self._skip_pages(step)

    def _enter(self, new_pages: np.ndarray) -> None:
        changes = new_pages.T.copy()  # [3, new pages]
        if self._has_factors:
            changes[2] *= self._factors[changes[0]]
        self.on_host.reshape(len(self._factors), -1)[changes[0], changes[1]] = changes[2]
        tables, columns, pages = to_device(changes, self._on_device.device)
        self._on_device.flatten(0, 1)[tables, columns] = pages

    def _skip_pages(self, step: StepPlan) -> None:
        """Closes the gap that each row of a draft step skips, so that the kernels see a shorter sequence."""
        first_skipped, num_skipped = step.skipped_pages.T[:, :, None]
        indices = np.arange((step.positions - skipped_tokens(step)).max() // PAGE_TOKENS + 1)
        sources = np.where(indices < first_skipped, indices, indices + num_skipped)  # [rows, indices]
        entries = self.on_host[:, step.slots[:, None], sources.clip(max=self.on_host.shape[2] - 1)]
        self._overwritten = (step.slots, self.on_host[:, step.slots, : len(indices)])
        self._write_first_entries(step.slots, entries)

    def _write_first_entries(self, slots: np.ndarray, entries: np.ndarray) -> None:
        """Writes `entries` [groups, slots, count] over the start of these slots' tables."""
        count = entries.shape[2]
        device = self._on_device.device
        self.on_host[:, slots, :count] = entries
        self._on_device[:, to_device(slots, device), :count] = to_device(np.ascontiguousarray(entries), device)

    def clear(self) -> None:
        """Points every entry at page 0."""
        self.on_host = np.zeros(self.on_host.shape, np.int32)
        self._on_device.zero_()
        self._overwritten = None

    def host_batch(self, step: StepPlan) -> HostBatch:
        """Returns what a step with rows is planned from."""
        positions = step.positions - skipped_tokens(step) if step.is_draft else step.positions
        fields = (positions, step.slots, self.on_host[0], self.on_host[1:])
        if len(step.state_targets):
            return HostBatch(*fields, _run_table(step), step.state_targets, step.output_sources)
        return HostBatch(*fields, output_sources=step.output_sources)
