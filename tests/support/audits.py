"""Checks that the books of an engine's state add up."""

from collections import Counter

from pipit_server.engine.decoder.recurrent import RecurrentStore


def audit(pool, running=()):
    """`running` must be all the sequences that hold any of the pool's state."""
    for store in pool._stores:
        if isinstance(store, RecurrentStore):
            _audit_slots(store, running)
        else:
            held = (s.pages if store is pool.pages else s.window_pages for s in running)
            _audit_pages(store, Counter(page for pages in held for page in pages))


def _audit_pages(cache, holders):
    every, hashed = list(range(cache.size)), cache._hash_by_page.keys()
    assert [holders[page] for page in every] == cache._holders, "a count of holders is wrong"
    assert sorted([*holders, *cache._free, *cache._evictable]) == every, "a page is lost or doubled"
    by_hash = {digest: page for page, digest in cache._hash_by_page.items()}
    assert by_hash == cache._page_by_hash, "the two hash tables differ"
    assert hashed.isdisjoint(cache._free), "a free page has a hash"
    assert hashed >= cache._evictable.keys(), "an evictable page has no hash"


def _audit_slots(store, running):
    working = [store._running[sequence].slot for sequence in running]
    slots = [*working, *store._snapshots.values(), *store._fallbacks.values(), *store._free]
    assert sorted(slots) == list(range(store._size)), "a slot is lost or doubled"
