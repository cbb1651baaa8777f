"""Skips work that stock AppWorld's shell repeats at every step or call, with the same result.

Less work also means fewer of the zygote's memory pages that an episode has to copy.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
from types import SimpleNamespace
from typing import Any

import appworld.collections.apis
import appworld.requester
from IPython.core import compilerop

from forkgym_envs.appworld.shell.indented_json import indent_json_in_one_pass

ATOMS = frozenset({str, int, float, bool, type(None)})


def apply() -> None:
    indent_json_in_one_pass()
    # Each API call would freeze the clock again, at the time at which it already stands.
    appworld.collections.apis.freeze_time = contextlib.nullcontext
    _skip_parsing_paths()
    appworld.requester.copy = SimpleNamespace(deepcopy=_copy_arguments)
    # IPython names a cell by its SHA-1. Python's own code for that touches less than OpenSSL's.
    with contextlib.suppress(ImportError):
        vars(compilerop)["hashlib"] = importlib.import_module("_sha1")


def _copy_arguments(data: Any) -> Any:
    """Copy a call's arguments deeply. The requester does so twice, and most are flat."""
    if type(data) is dict and ATOMS.issuperset(map(type, (*data, *data.values()))):
        return data.copy()
    return copy.deepcopy(data)


def _skip_parsing_paths() -> None:
    """Tell a path from a whole URL by its first character, which the requester does by parsing."""
    general = appworld.requester.is_url

    def is_url(url: object) -> bool:
        return not (type(url) is str and url.startswith("/")) and general(url)

    appworld.requester.is_url = is_url
