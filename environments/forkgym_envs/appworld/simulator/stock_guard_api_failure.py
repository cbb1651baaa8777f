"""Repeats the one effect that stock AppWorld's safety guard has on an API.

In stock AppWorld the apps run in the agent's process, where the guard makes `sqlite3.connect`
return None during each step. So `amazon.search_product_types`, which opens a scratch database,
raises AttributeError for any query. The workers have no guard, but a policy that learned to rely on
that search would fail when it is evaluated on stock.

This is not among the patches, since AppWorld's own tests run through those without the guard.
"""

import types

from appworld.apps.amazon import apis as amazon


def fail_as_under_the_guard() -> None:
    stock, sqlite3 = amazon.search_fts, types.SimpleNamespace(connect=lambda *_, **__: None)
    amazon.search_fts = types.FunctionType(stock.__code__, stock.__globals__ | {"sqlite3": sqlite3})
