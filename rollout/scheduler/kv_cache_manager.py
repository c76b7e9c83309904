"""Gives each sequence its KV pages, and shares them between sequences through the prefix cache.

A page is published as soon as a step is planned to fill it, so sequences with one prompt find each other's pages even
within a step. A prompt's last, partly filled page is published too. It cannot be shared, because each sequence goes on
writing to it, so it is forked (copied). A second sample of a prompt then computes only the prompt's last token.
"""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from rollout.protocol.step import NO_STATE
from rollout.scheduler.page_pool import PagePool, PrefixId


@dataclass(slots=True)
class WindowTable:
    """The pages of one sequence in a cache group with a sliding window."""

    window: int
    first: int  # the index of the first of them in the sequence
    pages: list[int]

    @property
    def stop(self) -> int:
        return self.first + len(self.pages)


class CachedPrefix(NamedTuple):
    """The full pages that group 0 holds of a sequence, whether or not the model's other layers could go on there."""

    pages: list[int]
    ids: list[PrefixId]  # of what precedes each of those pages, and then of them all


class PrefixMatch(NamedTuple):
    """What the prefix cache holds of a sequence. It is valid until the manager next allocates or is reset."""

    num_tokens: int
    full_pages: list[int]  # to be shared
    prefix_id: PrefixId  # of those pages
    partial_page: int | None  # to be forked: it holds the remaining tokens
    # Whether the sequence can have rows in the step that is being planned. It cannot if that step may compute what it
    # forks, or the state that it starts from.
    is_ready: bool = True
    end_id: PrefixId = -1  # of all the matched tokens, by which windows and states are found
    windows: tuple[WindowTable, ...] = ()  # each ends with a page to be forked if `partial_page` is set
    # For a model with recurrent state:
    state: int = NO_STATE
    num_shared_tokens: int = 0  # how far an earlier sequence had the same tokens, with or without a saved state

    @property
    def pages(self) -> list[int]:
        return self.full_pages if self.partial_page is None else [*self.full_pages, self.partial_page]


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages. The scheduler reads it, and only the `KVCacheManager` writes it."""

    pages: list[int] = field(default_factory=list)
    capacity: int = 0  # the number of tokens that the pages have room for
    num_published_tokens: int = 0  # those of the full pages that are in the prefix cache
    prefix_id: PrefixId | None = None  # of those pages, or None if this KV must not be shared
    windows: list[WindowTable] = field(default_factory=list)  # its pages in cache groups 1, 2 and so on


class KVCacheManager:
    """Owns the page pool and the page table of every running sequence. It runs in the engine core's thread.

    Two sequences share KV only if they have the same tokens and the same cache salt. The salt is any hashable value
    that stands for whatever else their KV depends on.
    """

    def __init__(self, num_pages: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._pool = PagePool(num_pages)
        self._prefix_pool = self._pool  # of cache group 0, which has its own only if its pages have no memory
        self._tables: set[PageTable] = set()
        # Of the step that is being planned:
        self._early_page_copies: list[tuple[int, int]] = []
        self._page_copies: list[tuple[int, int]] = []
        self._forked_pages: list[tuple[PagePool, int]] = []

    @property
    def num_free_pages(self) -> int:
        """The number of pages that no sequence uses. Some may still be in the prefix cache."""
        return self._pool.num_free_pages

    @property
    def num_used_pages(self) -> int:
        return len(self._pool.usable) - self.num_free_pages

    @property
    def num_used_tokens(self) -> int:
        """The size of the pages in use, in tokens."""
        return self.num_used_pages * self._page_tokens

    @property
    def num_unshared_tokens(self) -> int:
        """What `num_used_tokens` would be if sequences shared no pages."""
        return sum(table.capacity for table in self._tables)

    def match_prefix(self, tokens: "array[int]", max_tokens: int, cache_salt: Hashable) -> PrefixMatch:
        """Returns the cached pages for the longest prefix of `tokens[:max_tokens]`. It changes nothing."""
        data = tokens[:max_tokens].tobytes()
        page_bytes = self._page_tokens * tokens.itemsize
        num_full_pages = max_tokens // self._page_tokens
        full_bytes = num_full_pages * page_bytes
        contents = (data[start : start + page_bytes] for start in range(0, full_bytes, page_bytes))
        full_pages, prefix_id = self._prefix_pool.find((cache_salt,), contents)
        if len(full_pages) == num_full_pages and (cached := self._prefix_pool.get((prefix_id, data[full_bytes:]))):
            partial_page, _ = cached
            return PrefixMatch(max_tokens, full_pages, prefix_id, partial_page, is_ready=False)
        return PrefixMatch(len(full_pages) * self._page_tokens, full_pages, prefix_id, None)

    def find_prefix(self, tokens: "array[int]", max_tokens: int, cache_salt: Hashable) -> CachedPrefix:
        """Returns the full pages at the start of `tokens[:max_tokens]`, for a model that cannot go on from each."""
        prefix = CachedPrefix([], [(cache_salt,)])
        for stop in range(self._page_tokens, max_tokens + 1, self._page_tokens):
            cached = self._prefix_pool.get((prefix.ids[-1], tokens[stop - self._page_tokens : stop].tobytes()))
            if cached is None:
                break
            page, prefix_id = cached
            prefix.pages.append(page)
            prefix.ids.append(prefix_id)
        return prefix

    def match_exactly(self, prefix: CachedPrefix, tokens: "array[int]", length: int) -> PrefixMatch | None:
        """Returns the pages that a sequence needs to go on behind `tokens[:length]`, if all are cached."""
        index, tail_length = divmod(length, self._page_tokens)
        if index >= len(prefix.ids):
            return None
        if not tail_length:
            return PrefixMatch(length, prefix.pages[:index], prefix.ids[index], None, end_id=prefix.ids[index])
        cached = self._prefix_pool.get((prefix.ids[index], tokens[length - tail_length : length].tobytes()))
        if cached is None:
            return None
        partial_page, end_id = cached
        return PrefixMatch(length, prefix.pages[:index], prefix.ids[index], partial_page, False, end_id)

    def num_pages_needed(self, match: PrefixMatch, num_tokens: int) -> int:
        """Returns how many free pages `allocate` would take: new ones, and matched ones that are idle."""
        num_new_pages = self._whole_pages(num_tokens) - len(match.full_pages)
        return num_new_pages + self._prefix_pool.count_free(match.pages)

    def allocate(self, match: PrefixMatch, num_tokens: int, headroom: int = 0) -> PageTable | None:
        """Returns a table for `num_tokens` tokens that starts with the matched pages, and forks the partial one.

        Returns None, and changes nothing, if that would leave fewer than `headroom` pages free.
        """
        if self.num_pages_needed(match, num_tokens) + headroom > self.num_free_pages:
            return None
        table = self._new_table(match, num_tokens)
        self._tables.add(table)
        return table

    def take_page_copies(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Returns the (source, target) of the forks before the pass and of those after it, and releases the sources.

        Call it once a step is fully planned. Until then a source must not be given out, or that same step would
        overwrite it before it is copied.
        """
        copies = (self._early_page_copies, self._page_copies)
        self._early_page_copies = []
        self._page_copies = []
        for pool, page in self._forked_pages:
            pool.release([page])
        self._forked_pages.clear()
        return copies

    def can_append_page(self, headroom: int = 0) -> bool:
        """Returns whether a sequence can have another page, and leave one for each of `headroom` others."""
        return self._pool.num_free_pages > headroom

    def append_page(self, table: PageTable) -> None:
        """Adds a page to the table of a sequence that decodes. There must be a free one."""
        table.pages.append(self._prefix_pool.allocate())
        table.capacity += self._page_tokens

    def publish(self, table: PageTable, tokens: "array[int]", prompt_length: int, start: int, stop: int) -> None:
        """Enters the full pages of `tokens[:stop]` in the prefix cache, given that a step computes `start:stop`.

        If that step completes the prompt but for its last token, the partial page at that point is entered as well.
        """
        fork_length = prompt_length - 1  # every sample computes the last token itself, to get its logits
        if start < fork_length <= stop:
            self.publish_prefix(table, tokens, fork_length)
        self.publish_full_pages(table, tokens, stop)

    def publish_full_pages(self, table: PageTable, tokens: "array[int]", stop: int) -> None:
        """Enters the full pages of `tokens[:stop]` in the prefix cache."""
        while table.prefix_id is not None and (page_stop := table.num_published_tokens + self._page_tokens) <= stop:
            table.prefix_id = self._publish_page(table, tokens, page_stop)
            table.num_published_tokens = page_stop

    def publish_prefix(self, table: PageTable, tokens: "array[int]", length: int) -> PrefixId | None:
        """Enters `tokens[:length]` in the prefix cache with its partial page. No later page may be there yet.

        Returns the id of those tokens, or None if this KV must not be shared.
        """
        self.publish_full_pages(table, tokens, length)
        if table.prefix_id is None or length == table.num_published_tokens:
            return table.prefix_id
        return self._publish_page(table, tokens, length)

    def free(self, table: PageTable) -> None:
        """Releases a table's pages. Published ones stay in the prefix cache until their memory is needed."""
        self._tables.remove(table)
        self._prefix_pool.release(reversed(table.pages))  # so that a prefix's end is evicted before its start
        table.pages = []
        table.capacity = 0

    def use_pages(self, usable: range) -> dict[int, int]:
        """Keeps all KV within these pages from now on. They must be at least `num_used_pages`.

        Returns the new number of each page that has to move, by its old one. The tables have the new numbers already.
        """
        assert not self._forked_pages
        moves = self._pool.use_pages(usable)
        if moves:
            for table in self._tables:
                table.pages = [moves.get(page, page) for page in table.pages]
        return moves

    def reset_prefix_cache(self) -> None:
        """Hides from later sequences all KV that exists now, and all that is computed from it. Tables keep theirs."""
        self._prefix_pool.clear_index()
        for table in self._tables:
            table.prefix_id = None

    def _new_table(self, match: PrefixMatch, num_tokens: int) -> PageTable:
        pool = self._prefix_pool
        pool.retain(match.pages)  # first, or allocating could evict them
        num_pages = self._whole_pages(num_tokens)
        pages = match.full_pages[:]
        if match.partial_page is not None:
            pages.append(self._fork(pool, match.partial_page, match))
        pages += [pool.allocate() for _ in range(len(pages), num_pages)]
        return PageTable(
            pages=pages,
            capacity=num_pages * self._page_tokens,
            num_published_tokens=len(match.full_pages) * self._page_tokens,
            prefix_id=match.prefix_id,
        )

    def _fork(self, pool: PagePool, page: int, match: PrefixMatch) -> int:
        """Returns a new page that gets the contents of a retained one, in time for the sequence's first row."""
        target = pool.allocate()
        copies = self._early_page_copies if match.is_ready else self._page_copies
        copies.append((page, target))
        self._forked_pages.append((pool, page))
        return target

    def _publish_page(self, table: PageTable, tokens: "array[int]", stop: int) -> int:
        """Indexes a table's next page with its tokens up to `stop`. Returns the id of the prefix that they end."""
        assert table.prefix_id is not None
        start = table.num_published_tokens
        key = (table.prefix_id, tokens[start:stop].tobytes())
        return self._prefix_pool.publish(key, table.pages[start // self._page_tokens])

    def _whole_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_tokens)
