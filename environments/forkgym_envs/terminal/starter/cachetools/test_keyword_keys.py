from cachetools import cached, keys


def test_the_order_of_keywords_does_not_matter():
    calls = []
    remember = cached({})(lambda **named: calls.append(named))
    remember(width=1, height=2)
    remember(height=2, width=1)
    assert len(calls) == 1


def test_typed_keys_cover_keywords():
    assert keys.typedkey(size=1) != keys.typedkey(size=1.0)
    assert keys.typedkey(a=1, b="x") == keys.typedkey(b="x", a=1)
    assert keys.typedkey(a=1, b=1.0) != keys.typedkey(b=1, a=1.0)
