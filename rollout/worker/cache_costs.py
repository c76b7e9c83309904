"""What a rank's cache costs, and how its memory is divided between KV pages and recurrent states.

States get as much memory as pages do. Short samples are then limited by the states and long ones by the pages, and at
any length at least half as many run as would with the best division for it. States get more where the pages could not
be used up, and less once every running sample has its own.
"""

import bisect
import math
from dataclasses import dataclass, replace

from rollout.kernels.batch import PAGE_TOKENS
from rollout.kernels.memory import arena_bytes
from rollout.kernels.ops import Ops
from rollout.kernels.paged_memory import slack_bytes
from rollout.models.base import Model
from rollout.scheduler.config import LEAST_STATES, SchedulerConfig
from rollout.worker.kv_cache import PageLayout, state_blocks

_STATES_PER_SAMPLE = 1.5  # its own, and its part of those that are saved for siblings and later turns
_LONG_SAMPLE_TOKENS = 4096  # however little KV a model has, its states are enough for samples of this length
_SPARE_STATES = 8
_WANTED_GROWING_STATES = 32  # a default `max_model_len` is lowered until this many fit
_MOST_PAGES_WITHOUT_KV = 1 << 18  # they take no memory on the device, but the scheduler keeps a record of each
_INDEX_PAGES_PER_PAGE = 4


@dataclass(frozen=True)
class CacheCosts:
    """The bytes of a page and of a state in all of a rank's layers, and the sizes that follow from them."""

    limits: SchedulerConfig  # with no pages or states yet
    page: int
    declared_state: int  # in the cache's own memory, which a sync can borrow
    own_state: int  # what the model allocates for a state, apart from its tokens
    own_state_per_token: int
    slack: int  # what a GPU may lose by mapping whole granules

    @classmethod
    def of(cls, model: Model, ops: Ops, limits: SchedulerConfig) -> "CacheCosts":
        windows = tuple(model.cache_groups.windows)
        is_all_windows = bool(windows) and all(spec.cache_group for spec in model.attention_specs)
        limits = replace(
            limits, windows=windows, index_pages=int(is_all_windows), saves_within_runs=not model.has_own_states
        )
        one_page = PageLayout(model, ops).blocks(1)
        one_state = state_blocks(model, 1)
        own = (model.own_state_bytes, model.own_state_bytes_per_token)
        return cls(limits, arena_bytes(one_page), arena_bytes(one_state), *own, slack_bytes(one_page + one_state))

    @property
    def state(self) -> int:
        """The most that a state takes. One that grows is not shared, so it counts at the greatest length."""
        return self.declared_state + self.own_state + self.own_state_per_token * self.limits.max_model_len

    @property
    def useful_pages(self) -> int:
        """The pages that a full batch of the longest samples takes."""
        limits = self.limits
        longest = limits.pages_for(limits.max_model_len)
        num_pages = min(self.pages_of(limits.max_running * limits.max_model_len), limits.max_running * longest)
        return num_pages if self.page else max(longest, min(num_pages, _MOST_PAGES_WITHOUT_KV))

    def up_to(self, length: int) -> "CacheCosts":
        """Returns the costs if no sample is longer than this."""
        return replace(self, limits=replace(self.limits, max_model_len=min(length, self.limits.max_model_len)))

    def length_for_states(self, num_bytes: int) -> int:
        """Returns a length at which a batch of states that grow with their samples fits in this much memory."""
        if not self.own_state_per_token:
            return self.limits.max_model_len
        num_states = min(_WANTED_GROWING_STATES, self._useful_states)
        return num_bytes // (num_states * self.own_state_per_token)

    def length_in(self, num_pages: int) -> int:
        """Returns the greatest length of a sample that fits in these pages."""
        return bisect.bisect_right(range(1, self.limits.max_model_len + 1), num_pages, key=self.limits.pages_for)

    def pages_of(self, num_tokens: int) -> int:
        """Returns the pages that hold this many tokens in every layer, and let a sample of them all fork a page."""
        return (-(-num_tokens // PAGE_TOKENS) + 1) * self.limits.pages_per_position

    def states_beside(self, num_pages: int) -> int:
        """Returns the number of states that go with this many pages."""
        if not self.state:
            return 0
        num_samples = num_pages / self.limits.pages_for(min(self.limits.max_model_len, _LONG_SAMPLE_TOKENS))
        wanted = max(num_pages * self.page // self.state, math.ceil(_STATES_PER_SAMPLE * num_samples), LEAST_STATES)
        return min(wanted, self._useful_states)

    def bytes_with(self, num_pages: int) -> int:
        """Returns the size of this many pages and of the states that go with them."""
        return num_pages * self.page + self.states_beside(num_pages) * self.state

    def pages_in(self, num_bytes: float, most: int) -> int:
        """Returns how many pages fit in this much memory with their states, up to `most`."""
        return bisect.bisect_right(range(1, most + 1), num_bytes, key=self.bytes_with)

    def loan(self, num_bytes: int, num_pages: int) -> tuple[int, int]:
        """Returns the pages and states to add to a GPU's cache of `num_pages`, so that it can lend this much."""
        if not self.page:
            return 0, 0

        def added_states(added_pages: int) -> int:
            added = self.states_beside(num_pages + added_pages) - self.states_beside(num_pages)
            return added if self.state == self.declared_state else 0  # a model's own cannot be lent

        def lendable(added_pages: int) -> int:
            return added_pages * self.page + added_states(added_pages) * self.declared_state - self.slack

        added_pages = bisect.bisect_left(range((num_bytes + self.slack) // self.page + 2), num_bytes, key=lendable)
        return added_pages, added_states(added_pages)

    def sized(self, num_pages: int, num_states: int) -> SchedulerConfig:
        """Returns the limits of a cache of this size."""
        limits = replace(self.limits, pages=num_pages, states=num_states)
        if limits.index_pages:
            of_longest = -(-limits.max_model_len // PAGE_TOKENS) + 1
            limits = replace(limits, index_pages=max(of_longest, _INDEX_PAGES_PER_PAGE * num_pages))
        return limits

    @property
    def _useful_states(self) -> int:
        return 2 * self.limits.max_running + _SPARE_STATES
