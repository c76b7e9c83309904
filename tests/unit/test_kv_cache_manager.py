"""The KV cache manager by itself: sharing, forking, eviction and the cache salt."""

from array import array

import pytest

from rollout.scheduler.kv_cache_manager import KVCacheManager

PAGE = 4
PROMPT = list(range(11))  # two full pages, two tokens to fork, and the token that every sample computes


def match(manager, tokens=PROMPT, salt=None):
    return manager.match_prefix(array("i", tokens), len(tokens) - 1, salt)


def prefill(manager, tokens=PROMPT, salt=None):
    table = manager.allocate(match(manager, tokens, salt), len(tokens))
    manager.publish(table, array("i", tokens), len(tokens), table.num_published_tokens, len(tokens))
    return table


def test_an_equal_prompt_shares_the_full_pages_and_forks_the_partial_one():
    manager = KVCacheManager(8, PAGE)
    first = prefill(manager)
    second = prefill(manager)
    assert second.pages[:2] == first.pages[:2]
    assert second.pages[2] not in first.pages
    assert manager.take_page_copies() == ([], [(first.pages[2], second.pages[2])])
    assert manager.take_page_copies() == ([], [])
    assert manager.num_used_tokens == 4 * PAGE
    assert manager.num_unshared_tokens == 6 * PAGE


def test_a_page_matches_only_behind_the_same_prefix():
    manager = KVCacheManager(8, PAGE)
    table = prefill(manager)
    assert match(manager, [*PROMPT[:5], 99, *PROMPT[6:]]).full_pages == table.pages[:1]
    assert match(manager, PROMPT[PAGE:]).full_pages == []


@pytest.mark.parametrize("other_salt", [None, 0, 1, 2, -1, "policy", ("policy", 2)])
def test_only_an_equal_salt_finds_a_page(other_salt):
    manager = KVCacheManager(8, PAGE)
    repetitive = [7] * 11  # a salt that was taken for a prefix's id would find the later pages
    table = prefill(manager, repetitive, ("policy", 1))
    found = match(manager, repetitive, other_salt)
    assert found.full_pages == [] and found.partial_page is None

    other_table = prefill(manager, repetitive, other_salt)
    assert match(manager, repetitive, other_salt).full_pages == other_table.pages[:2]
    assert match(manager, repetitive, ("policy", 1)).full_pages == table.pages[:2]


def test_the_salt_also_guards_a_prompt_shorter_than_a_page():
    manager = KVCacheManager(2, PAGE)
    table = prefill(manager, [1, 2, 3], "a")
    assert match(manager, [1, 2, 3], "a").partial_page == table.pages[0]
    assert match(manager, [1, 2, 3], "b").partial_page is None


def test_freed_pages_stay_cached_and_are_evicted_from_the_end():
    manager = KVCacheManager(4, PAGE)
    table = prefill(manager)
    pages = table.pages
    manager.free(table)
    assert manager.num_free_pages == 4
    assert match(manager).partial_page == pages[2]
    prefill(manager, [99] * 12)
    assert match(manager).full_pages == pages[:1]


def test_an_allocation_counts_revived_pages_and_headroom_and_fails_without_a_trace():
    manager = KVCacheManager(4, PAGE)
    manager.free(prefill(manager))
    assert manager.allocate(match(manager), len(PROMPT), headroom=1) is None
    assert manager.num_free_pages == 4
    assert manager.take_page_copies() == ([], [])
    assert manager.allocate(match(manager), len(PROMPT)) is not None


def test_the_source_of_a_fork_is_not_given_out_until_the_step_is_planned():
    manager = KVCacheManager(4, PAGE)
    manager.free(prefill(manager))
    prefill(manager)
    assert manager.num_free_pages == 0
    manager.take_page_copies()
    assert manager.num_free_pages == 1


def test_a_reset_hides_existing_kv_and_all_that_is_computed_from_it():
    manager = KVCacheManager(8, PAGE)
    table = manager.allocate(match(manager), len(PROMPT))
    manager.free(prefill(manager, [99] * 9))
    manager.reset_prefix_cache()
    manager.append_page(table)
    manager.publish(table, array("i", PROMPT), len(PROMPT), 0, len(PROMPT))
    assert table.capacity == manager.num_used_tokens == 4 * PAGE
    assert match(manager).full_pages == match(manager, [99] * 9).full_pages == []


def test_pages_that_are_given_up_are_moved_if_in_use_and_evicted_if_not():
    manager = KVCacheManager(8, PAGE)
    manager.free(prefill(manager, [99] * 4))  # page 0
    first = prefill(manager)  # pages 1 to 3
    second = prefill(manager)  # pages 1, 2 and 4
    manager.take_page_copies()
    assert manager.use_pages(range(3, 8)) == {1: 5, 2: 6}
    assert (first.pages, second.pages, match(manager).full_pages) == ([5, 6, 3], [5, 6, 4], [5, 6])
    assert match(manager, [99] * 5).full_pages == []
    assert (manager.num_used_pages, manager.num_free_pages) == (4, 1)

    assert manager.use_pages(range(8)) == {}
    manager.free(first)
    assert (manager.num_used_pages, manager.num_free_pages) == (3, 5)
