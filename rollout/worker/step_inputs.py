"""Turns a step's plan into what the kernels read: the page tables of the cache groups, and the table of runs."""

from collections.abc import Sequence

import numpy as np

from rollout.kernels.batch import Batch, HostBatch, Run, to_device
from rollout.protocol.step import StepPlan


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

    def update(self, new_pages: np.ndarray) -> None:
        """Enters a step's new pages, on the device in stream order."""
        if not len(new_pages):
            return
        changes = new_pages.T.copy()  # [3, new pages]
        if self._has_factors:
            changes[2] *= self._factors[changes[0]]
        self.on_host.reshape(len(self._factors), -1)[changes[0], changes[1]] = changes[2]
        tables, columns, pages = to_device(changes, self._on_device.device)
        self._on_device.flatten(0, 1)[tables, columns] = pages

    def clear(self) -> None:
        """Points every entry at page 0."""
        self.on_host = np.zeros(self.on_host.shape, np.int32)
        self._on_device.zero_()

    def host_batch(self, step: StepPlan) -> HostBatch:
        """Returns what a step with rows is planned from."""
        fields = (step.positions, step.slots, self.on_host[0], self.on_host[1:])
        if len(step.state_targets):
            return HostBatch(*fields, _run_table(step), step.state_targets, step.output_sources)
        return HostBatch(*fields, output_sources=step.output_sources)
