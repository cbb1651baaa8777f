"""Skips work that stock AppWorld's shell repeats at every step or call, with the same result.

Less work also means fewer of the zygote's memory pages that an episode has to copy.
"""

from __future__ import annotations

import contextlib

import appworld.collections.apis

from forkgym_envs.appworld.shell.indented_json import indent_json_in_one_pass


def apply() -> None:
    indent_json_in_one_pass()
    # Each API call would freeze the clock again, at the time at which it already stands.
    appworld.collections.apis.freeze_time = contextlib.nullcontext
