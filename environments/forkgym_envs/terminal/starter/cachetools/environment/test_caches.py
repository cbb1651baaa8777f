import pytest
from cachetools import Cache, FIFOCache, LRUCache, TTLCache, cached, keys


def test_a_cache_keeps_its_maximum_size():
    cache = Cache(2)
    cache.update(a=1, b=2, c=3)
    assert len(cache) == cache.currsize == 2


def test_a_value_that_is_too_large_is_refused():
    with pytest.raises(ValueError):
        Cache(3, getsizeof=len)["key"] = "four"


def test_unread_items_leave_in_order():
    for kind in (FIFOCache, LRUCache):
        cache = kind(2)
        cache.update(a=1, b=2, c=3)
        assert sorted(cache) == ["b", "c"]


def test_items_expire():
    now = [0]
    cache = TTLCache(5, ttl=10, timer=lambda: now[0])
    cache["key"] = 1
    now[0] = 10
    assert "key" not in cache


def test_a_cached_function_runs_once():
    calls = []
    remember = cached({})(calls.append)
    remember(1)
    remember(1)
    assert calls == [1]


def test_keys_tell_calls_apart():
    assert keys.hashkey(1, a=2) != keys.hashkey(1, a=3)
    assert keys.hashkey(1) == keys.hashkey(1.0)
    assert keys.typedkey(1) != keys.typedkey(1.0)
