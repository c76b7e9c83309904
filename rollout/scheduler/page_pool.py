"""KV pages with their reference counts, and the index that finds a page by its contents."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable

# Stands for all that precedes a page: a number that the pool gave out, or `(cache_salt,)` before the first page.
PrefixId = int | tuple[Hashable]
# What precedes a page, and the tokens at its start. A window's page has the prefix that it ends instead, and the number
# of its cache group. So does a recurrent state, with the number 0.
PageKey = tuple[PrefixId, bytes | int]
# A page, and the id of the whole prefix up to the end of its key's tokens, which is never used again. The index holds
# only plain tuples, which the garbage collector need not walk.
CachedPage = tuple[int, int]


def _difference(pages: range, others: range) -> list[int]:
    """Returns the pages of one range that are not in another, in order."""
    return [*range(pages.start, min(pages.stop, others.start)), *range(max(pages.start, others.stop), pages.stop)]


class PagePool:
    """Owns the page numbers of the KV cache. Only their manager calls it.

    A page is in use (it has references), idle (it has none, but the index still finds it) or empty. Idle pages are
    evicted only when no empty one is left. Keys hold the tokens themselves, so two prefixes can never collide.
    Only `usable` pages are given out. On a GPU the others are lent to a sync, or have no memory yet.
    """

    def __init__(self, num_pages: int, first: int = 0) -> None:
        self.usable = range(first, first + num_pages)
        self._ref_counts = [0] * self.usable.stop
        self._empty = list(reversed(self.usable))  # a stack, so memory that was touched is used again first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._index: dict[PageKey, CachedPage] = {}
        self._keys_by_page: dict[int, tuple[PageKey, ...]] = {}
        self._prefix_ids = itertools.count()

    @property
    def num_free_pages(self) -> int:
        """The number of pages that are empty or idle."""
        return len(self._empty) + len(self._idle)

    def count_free(self, pages: list[int]) -> int:
        """Returns how many of these pages, which the index has found, are idle."""
        return len(self._idle.keys() & pages)

    def allocate(self) -> int:
        """Returns a page with one reference. There must be a free one."""
        if self._empty:
            page = self._empty.pop()
        else:
            page = next(iter(self._idle))
            self._evict(page)
        self._ref_counts[page] = 1
        return page

    def retain(self, pages: list[int]) -> None:
        """Adds a reference to each of these pages, which the index has found."""
        ref_counts = self._ref_counts
        for page in pages:
            if not ref_counts[page]:
                del self._idle[page]
            ref_counts[page] += 1

    def release(self, pages: Iterable[int], evict_first: bool = False) -> None:
        """Drops a reference to each of these pages. Those that become idle are evicted last, or else first."""
        ref_counts = self._ref_counts
        for page in pages:
            ref_counts[page] -= 1
            if ref_counts[page]:
                continue
            if page in self._keys_by_page:
                self._idle[page] = None
                if evict_first:
                    self._idle.move_to_end(page, last=False)
            else:
                self._empty.append(page)

    def get(self, key: PageKey) -> CachedPage | None:
        return self._index.get(key)

    def find(self, prefix_id: PrefixId, contents: Iterable[bytes]) -> tuple[list[int], PrefixId]:
        """Returns the pages that follow a prefix with these contents, up to the first miss, and the id of them all."""
        pages = []
        for content in contents:
            cached = self._index.get((prefix_id, content))
            if cached is None:
                break
            page, prefix_id = cached
            pages.append(page)
        return pages, prefix_id

    def publish(self, key: PageKey, page: int) -> int:
        """Indexes a page in use, unless another in use has the same contents. Returns the id of the longer prefix."""
        cached = self._index.get(key)
        if cached is None:
            prefix_id = next(self._prefix_ids)
        else:
            other, prefix_id = cached
            if self._ref_counts[other]:
                return prefix_id
            self._take_key(other, key)  # or its eviction would cut off all that follows this page
        self._index[key] = (page, prefix_id)
        self._keys_by_page[page] = (*self._keys_by_page.get(page, ()), key)
        return prefix_id

    def clear_index(self) -> None:
        """Makes every page unfindable. Those in use keep their contents."""
        self._empty.extend(self._idle)
        self._idle.clear()
        self._index.clear()
        self._keys_by_page.clear()

    def use_pages(self, usable: range) -> dict[int, int]:
        """Changes the usable pages, which must have room for all that are in use.

        Of the pages that are given up, idle ones are evicted and those in use are moved, with their references and
        keys. Returns the new number of each moved page, by its old one.
        """
        given_up = _difference(self.usable, usable)
        gained = _difference(usable, self.usable)
        self.usable = usable
        self._empty = gained[::-1] + [page for page in self._empty if page in usable]
        for page in self._idle.keys() & given_up:
            self._evict(page)
        return {page: self._move(page) for page in given_up if self._ref_counts[page]}

    def _move(self, page: int) -> int:
        target = self.allocate()
        self._ref_counts[target] = self._ref_counts[page]
        self._ref_counts[page] = 0
        if keys := self._keys_by_page.pop(page, None):
            self._keys_by_page[target] = keys
            for key in keys:
                _, prefix_id = self._index[key]
                self._index[key] = (target, prefix_id)
        return target

    def _take_key(self, page: int, key: PageKey) -> None:
        """Takes one of its keys from an idle page, which is empty if that was the last."""
        if keys := tuple(each for each in self._keys_by_page.pop(page) if each != key):
            self._keys_by_page[page] = keys
        else:
            del self._idle[page]
            self._empty.append(page)

    def _evict(self, page: int) -> None:
        del self._idle[page]
        for key in self._keys_by_page.pop(page):
            del self._index[key]
