from cachetools import Cache, LFUCache, LRUCache


def test_replacing_a_value_counts_the_difference():
    cache = Cache(20, getsizeof=len)
    for value in ("abc", "abcdef", "a"):
        cache["key"] = value
        assert cache.currsize == len(value)


def test_replacing_a_value_leaves_room_for_others():
    for kind in (LRUCache, LFUCache):
        cache = kind(2)
        for number in range(5):
            cache["a"] = number
        cache["b"] = 0
        assert (sorted(cache), cache.currsize) == (["a", "b"], 2)
