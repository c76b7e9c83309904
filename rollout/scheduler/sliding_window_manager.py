"""The KV cache manager of a model whose sliding-window layers give back the pages that they can no longer see.

Group 0 keeps every position, and finds prefixes as it does for any model. The other groups' pages are indexed by the
ids of those prefixes. A prefix can be used if they still have the pages of its last window.
"""

from array import array
from collections.abc import Hashable

from rollout.scheduler.config import SchedulerConfig
from rollout.scheduler.kv_cache_manager import CachedPrefix, KVCacheManager, PageTable, PrefixMatch, WindowTable
from rollout.scheduler.page_pool import PagePool, PrefixId


class SlidingWindowManager(KVCacheManager):
    """Also owns every running sequence's pages in the groups with a window. It runs in the engine core's thread.

    A sequence that decodes has pages up to the same position in all groups. One that is being prefilled has window
    pages only for its next chunk, so that a long prompt never needs them all at once.
    """

    def __init__(self, limits: SchedulerConfig) -> None:
        super().__init__(limits.pages, limits.page_tokens)
        self._limits = limits
        if limits.index_pages:
            self._prefix_pool = PagePool(limits.index_pages, first=limits.pages)

    @property
    def num_used_tokens(self) -> int:
        return super().num_used_tokens // self._limits.pages_per_position

    @property
    def num_unshared_tokens(self) -> int:
        num_tokens = sum(len(each.pages) for table in self._tables for each in table.windows) * self._page_tokens
        if not self._limits.index_pages:
            num_tokens += super().num_unshared_tokens
        return num_tokens // self._limits.pages_per_position

    def match_prefix(self, tokens: "array[int]", max_tokens: int, cache_salt: Hashable) -> PrefixMatch:
        prefix = self.find_prefix(tokens, max_tokens, cache_salt)
        page_starts = range(len(prefix.pages) * self._page_tokens, -1, -self._page_tokens)
        matches = (self.match_exactly(prefix, tokens, length) for length in (max_tokens, *page_starts))
        return next(match for match in matches if match)

    def match_exactly(self, prefix: CachedPrefix, tokens: "array[int]", length: int) -> PrefixMatch | None:
        match = super().match_exactly(prefix, tokens, length)
        if match is None:
            return None
        windows = []
        for group, window in enumerate(self._limits.windows, 1):
            first = self._first_visible_page(length, window)
            end_ids = prefix.ids[first + 1 : len(match.full_pages) + 1]
            if match.partial_page is not None:
                end_ids.append(match.end_id)
            pages = self._find_window_pages(group, end_ids)
            if pages is None:
                return None
            windows.append(WindowTable(window, first, pages))
        return match._replace(windows=tuple(windows))

    def num_pages_needed(self, match: PrefixMatch, num_tokens: int) -> int:
        num_new_pages = self._chunk_pages(match.num_tokens, self._whole_pages(num_tokens)) - len(match.full_pages)
        needed = sum(num_new_pages + self._pool.count_free(matched.pages) for matched in match.windows)
        if not self._limits.index_pages:
            needed += super().num_pages_needed(match, num_tokens)
        return needed

    def allocate(self, match: PrefixMatch, num_tokens: int, headroom: int = 0) -> PageTable | None:
        if super().num_pages_needed(match, num_tokens) > self._prefix_pool.num_free_pages:
            return None
        return super().allocate(match, num_tokens, headroom)

    def can_append_page(self, headroom: int = 0) -> bool:
        has_memory = self.num_free_pages >= (1 + headroom) * self._limits.pages_per_position
        return has_memory and self._prefix_pool.num_free_pages > headroom

    def append_page(self, table: PageTable) -> None:
        super().append_page(table)
        for each in table.windows:
            each.pages.append(self._pool.allocate())

    def num_pages_to_extend(self, table: PageTable, position: int) -> int:
        """Returns how many free pages `extend` would take."""
        num_pages = self._chunk_pages(position, len(table.pages))
        return sum(num_pages - each.stop for each in table.windows)

    def extend(self, table: PageTable, position: int) -> None:
        """Gives the windows pages for the largest chunk of prefill that can start at this position."""
        num_pages = self._chunk_pages(position, len(table.pages))
        for each in table.windows:
            each.pages += [self._pool.allocate() for _ in range(each.stop, num_pages)]

    def slide(self, table: PageTable, position: int, prompt_length: int) -> None:
        """Releases the pages that no token from this position on can see. Call it before a step has any rows.

        Other prompts may share any part of this one. A later turn needs only the last window of the output, so the
        output's earlier pages are the first to be evicted.
        """
        for each in table.windows:
            count = self._first_visible_page(position, each.window) - each.first
            if count > 0:
                is_output = each.first * self._page_tokens >= prompt_length
                self._pool.release(each.pages[:count], evict_first=is_output)
                del each.pages[:count]
                each.first += count

    def free(self, table: PageTable) -> None:
        for each in table.windows:
            self._pool.release(reversed(each.pages))
        table.windows = []
        super().free(table)

    def use_pages(self, usable: range) -> dict[int, int]:
        moves = super().use_pages(usable)
        if moves:
            for table in self._tables:
                for each in table.windows:
                    each.pages = [moves.get(page, page) for page in each.pages]
        return moves

    def reset_prefix_cache(self) -> None:
        self._pool.clear_index()
        super().reset_prefix_cache()

    def _new_table(self, match: PrefixMatch, num_tokens: int) -> PageTable:
        for matched in match.windows:
            self._pool.retain(matched.pages)  # first, or allocating could evict them
        table = super()._new_table(match, num_tokens)
        for matched in match.windows:
            pages = matched.pages[:]
            if match.partial_page is not None:
                pages[-1] = self._fork(self._pool, pages[-1], match)
            table.windows.append(WindowTable(matched.window, matched.first, pages))
        self.extend(table, match.num_tokens)
        return table

    def _publish_page(self, table: PageTable, tokens: "array[int]", stop: int) -> int:
        prefix_id = super()._publish_page(table, tokens, stop)
        index = table.num_published_tokens // self._page_tokens
        for group, each in enumerate(table.windows, 1):
            self._pool.publish((prefix_id, group), each.pages[index - each.first])
        return prefix_id

    def _find_window_pages(self, group: int, end_ids: list[PrefixId]) -> list[int] | None:
        """Returns the group's page that ends each of these prefixes, or None if one is missing."""
        pages = []
        for prefix_id in reversed(end_ids):
            cached = self._pool.get((prefix_id, group))
            if cached is None:
                return None
            page, _ = cached
            pages.append(page)
        return pages[::-1]

    def _first_visible_page(self, position: int, window: int) -> int:
        return max(0, position + 1 - window) // self._page_tokens

    def _chunk_pages(self, position: int, num_pages: int) -> int:
        """Returns how many of a sequence's first pages hold the rows that a step can have from here."""
        return min(num_pages, self._whole_pages(position + self._limits.step_tokens))
