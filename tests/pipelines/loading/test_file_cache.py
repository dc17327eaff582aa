"""The cache of loaded files evicts the least recently used, by size."""

import threading
from concurrent.futures import ThreadPoolExecutor

from pipelines.loading.file_cache import FileCache


def loads_for(names, limit):
    """Return the names that had to be loaded. A value is as large as its name is long."""
    loaded = []

    def load(name):
        loaded.append(name)
        return name

    cache = FileCache(load, limit, len)
    assert [cache.get(name) for name in names] == names
    return loaded


def test_the_least_recently_used_file_is_evicted_first():
    assert loads_for(["aa", "bb", "aa", "cc", "aa", "bb"], limit=4) == ["aa", "bb", "cc", "bb"]


def test_a_value_over_the_limit_is_returned_and_evicts_nothing():
    assert loads_for(["aa", "large", "aa", "large"], limit=4) == ["aa", "large", "large"]


def test_a_cached_file_does_not_wait_for_another_to_load():
    started, finish = threading.Event(), threading.Event()

    def load(name):
        if name == "slow":
            started.set()
            assert finish.wait(30)
        return name

    cache = FileCache(load, 2)
    cache.get("cached")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(cache.get, "slow")
        assert started.wait(30)
        assert cache.get("cached") == "cached"
        finish.set()
        assert slow.result() == "slow"
