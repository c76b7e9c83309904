"""Keeps a sequence's KV pages and its recurrent state in step, whichever of them the model has."""

from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.kv_cache_manager import KVCacheManager, PageTable, PrefixMatch
from rollout.scheduler.sequence import Sequence
from rollout.scheduler.sliding_window_manager import SlidingWindowManager
from rollout.scheduler.state_manager import StateManager


class CacheCoordinator:
    """Owns the managers of the pages and of the states, and does what concerns both. The scheduler calls it."""

    def __init__(self, limits: SchedulerConfig) -> None:
        self._limits = limits
        self.windows = SlidingWindowManager(limits) if limits.windows else None
        self.kv = self.windows or KVCacheManager(limits.pages, limits.page_tokens)
        self.states = StateManager(limits, self.kv) if limits.states else None
        self._blocked: tuple[Sequence, int, int] | None = None  # the last that did not fit, its pages and its states

    def expect(self, sequence: Sequence) -> None:
        """Keeps the saved state that a waiting sequence will resume from, as long as there is room."""
        if self.states:
            self.states.reserve(sequence, self.match_prefix(sequence))

    def forget(self, sequence: Sequence) -> None:
        """Undoes `expect` for a sequence that has ended in the queue."""
        if self.states:
            self.states.cancel_reservation(sequence)

    def match_prefix(self, sequence: Sequence) -> PrefixMatch:
        """Returns the longest cached prefix that a waiting sequence can go on from. It changes nothing."""
        length = len(sequence.tokens)
        model_salt = self._limits.cache_salt(length, sequence.max_length) if self._limits.cache_salt else None
        cache_salt = (sequence.policy.cache_salt, model_salt)
        return (self.states or self.kv).match_prefix(sequence.tokens, sequence.first_output_position, cache_salt)

    def is_still_blocked(self, sequence: Sequence, headroom: int) -> bool:
        """Returns whether a sequence still lacks the memory that it lacked, which saves looking its prefix up again.

        Every admission clears the record. It may come to need less in other ways, and then starts a little late.
        """
        if self._blocked is None:
            return False
        blocked, num_pages, num_states = self._blocked
        lacks_pages = num_pages + headroom > self.kv.num_free_pages
        return sequence is blocked and (lacks_pages or self._lacks_states(num_states))

    def allocate(self, sequence: Sequence, match: PrefixMatch, headroom: int) -> PageTable | None:
        """Returns a waiting sequence's pages, or None if it lacks states or would leave fewer than `headroom` pages."""
        length = len(sequence.tokens)
        num_states = self.states.num_states_needed(sequence, match) if self.states else 0
        table = None if self._lacks_states(num_states) else self.kv.allocate(match, length, headroom)
        self._blocked = None if table else (sequence, self.kv.num_pages_needed(match, length), num_states)
        return table

    def publish_chunk(self, sequence: Sequence, start: int, stop: int) -> None:
        """Enters a chunk of prefill in the prefix cache, and chooses the states of its rows."""
        if self.states:
            self.states.add_prefill_rows(sequence, start, stop)
        self.kv.publish(sequence.page_table, sequence.tokens, sequence.prompt_length, start, stop)

    def leave_page(self, sequence: Sequence, position: int) -> None:
        """Publishes what a sequence has decoded up to the start of a page, and lets go of what it no longer needs."""
        table = sequence.page_table
        self.kv.publish_full_pages(table, sequence.tokens, position)
        # The frontend finds a stop string a few steps late, so the next turn may go on from the page before.
        if self.windows:
            margin = self._limits.page_tokens if sequence.params.stop else 0
            self.windows.slide(table, position - margin, sequence.prompt_length)
        if self.states and sequence.params.stop:
            self.states.checkpoint(sequence, position)

    def free(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Takes back the memory of a sequence that still has its slot. Its full pages and its state stay cached."""
        if self.states:
            self.states.free(sequence, num_computed_tokens)
        table = sequence.page_table
        self.kv.publish_full_pages(table, sequence.tokens, min(num_computed_tokens, len(sequence.tokens)))
        self.kv.free(table)

    def reset_prefix_cache(self) -> None:
        self.kv.reset_prefix_cache()
        if self.states:
            self.states.reset_prefix_cache()

    def fits_in(self, pages: range) -> bool:
        """Returns whether the running sequences fit in these pages, and in the states that go with them."""
        if self.states and self.states.num_running_states > len(self._states_with(pages)):
            return False
        return self.kv.num_used_pages <= len(pages)

    def use_pages(self, pages: range) -> tuple[dict[int, int], dict[int, int]]:
        """Keeps to memory that `fits_in` allows. Returns the new numbers of the pages and states that move."""
        self._blocked = None
        state_moves = self.states.use_states(self._states_with(pages)) if self.states else {}
        return self.kv.use_pages(pages), state_moves

    def _states_with(self, pages: range) -> range:
        """Returns the states that go with these pages. They grow with them, and are lent when the first pages are."""
        return range(self._limits.staging_states if pages.start else 0, self._limits.states_at(pages.stop))

    def _lacks_states(self, count: int) -> bool:
        return self.states is not None and count > self.states.num_free_states
