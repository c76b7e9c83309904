"""What the scheduler knows of the model and of its memory."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

LEAST_STATES = 3  # a sample's own, the one that it resumes from, and the one that it saves for its siblings


@dataclass(frozen=True)
class SchedulerConfig:
    """The sizes that the scheduler plans within, and the model's rules for what its cache holds.

    Layers are divided into cache groups, and a sequence has a page table for each. All groups draw on the same `pages`,
    so a page has room for the layers of any one group. Group 0 keeps every position, and the others only a window.
    Recurrent states are numbered apart from pages. One state holds all that a sequence needs, in all such layers.
    """

    page_tokens: int
    pages: int  # a model without KV has them too, with no bytes: prefixes are found by their pages
    max_model_len: int
    max_running: int  # also the most rows of logits in a step
    step_tokens: int
    # A sequence that grows beyond this length goes back to the queue once, and its KV is computed again.
    restart_length: int = 2**31
    # Returns a sequence's cache salt, given its length when it is admitted and its `max_length`.
    cache_salt: Callable[[int, int], Hashable] | None = None
    least_pages: int | None = None  # if set, a GPU's cache starts at this size, and `pages` is the most it grows to
    staging_pages: int = 0  # a GPU's staged weights are in this many of the first pages, which a sync borrows

    windows: tuple[int, ...] = ()  # of groups 1, 2 and so on: how many positions a token sees, with its own
    # Set only if every layer has a window. Group 0 then has no layers, and takes its pages from this many further
    # numbers, which start at `pages` and have no memory. Prefixes and routed experts are still found by them.
    index_pages: int = 0

    states: int = 0  # 0 for a model without recurrent state, and otherwise at least `LEAST_STATES` beside lent ones
    least_states: int | None = None  # if set, the states of a cache of `least_pages`; they grow in step with the pages
    staging_states: int = 0  # a sync borrows this many of the first states along with the pages
    # Whether a state can be stored after any row. If not, only a run's last row stores one, and nothing is drafted.
    saves_within_runs: bool = True

    @property
    def first_pages(self) -> int:
        """The size that the cache starts with."""
        return self.least_pages or self.pages

    @property
    def num_groups(self) -> int:
        """The number of page tables that a sequence has."""
        return 1 + len(self.windows)

    @property
    def pages_per_position(self) -> int:
        """The number of pages with memory that hold one position in all layers."""
        return len(self.windows) if self.index_pages else self.num_groups

    def pages_for(self, num_tokens: int) -> int:
        """Returns the most of `pages` that a sample of this length holds at once, with the pages that it forks."""
        num_pages = self._whole_pages(num_tokens)
        total = 0 if self.index_pages else num_pages + 1
        for window in self.windows:
            # A step's rows and their window may start within a page, and one more page is kept for a late stop.
            total += min(num_pages, self._whole_pages(window + self.step_tokens) + 2) + 1
        return total

    def states_at(self, num_pages: int) -> int:
        """Returns the number of states that have memory when `num_pages` pages do, from `first_pages` up."""
        if self.least_states is None or num_pages >= self.pages:
            return self.states
        added = (self.states - self.least_states) * (num_pages - self.first_pages) // (self.pages - self.first_pages)
        return self.least_states + added

    def can_lend(self, num_pages: int) -> bool:
        """Returns whether a cache of this size holds the staged weights beside the longest sample."""
        if not 0 < self.staging_pages <= num_pages - self.pages_for(self.max_model_len):
            return False
        return not self.states or self.states_at(num_pages) - self.staging_states >= LEAST_STATES

    def _whole_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_tokens)
