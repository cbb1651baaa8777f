from cachetools import LRUCache, func


def test_reading_protects_an_item():
    cache = LRUCache(3)
    cache.update(a=1, b=2, c=3)
    assert cache["a"] + cache.get("b") == 3
    cache["d"] = 4
    assert sorted(cache) == ["a", "b", "d"]


def test_the_decorator_keeps_a_popular_result():
    calls = []
    remember = func.lru_cache(maxsize=2)(calls.append)
    for number in (1, 2, 1, 3, 1):
        remember(number)
    assert calls == [1, 2, 3]
