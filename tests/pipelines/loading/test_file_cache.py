"""The cache of loaded files evicts the least recently used, by size."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pipelines.loading.file_cache import FileCache
from pipelines.tasks import NamedFile
from pipelines.warning_log import collect_warnings, warn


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


def test_no_file_waits_for_another_to_load():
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
        assert cache.get("cold") == "cold"
        finish.set()
        assert slow.result() == "slow"


def test_a_value_that_is_held_is_not_loaded_again_whatever_its_size():
    cache = FileCache(lambda name: [name] * 9, 4, len)
    held = cache.start("large")
    assert cache.get("large") is held.result()[0]


def test_a_failure_is_not_kept_and_warnings_are_repeated():
    errors = [OSError("not now")]

    def load(file):
        if errors:
            raise errors.pop()
        warn("a layer is skipped")

    cache = FileCache(load, 1)
    file = NamedFile("ink", Path())
    failed = cache.start(file)
    with pytest.raises(OSError, match="not now"):
        failed.result()
    for _ in range(2):
        with collect_warnings() as warnings:
            cache.get(file)
        assert warnings == ["'ink': a layer is skipped"]
