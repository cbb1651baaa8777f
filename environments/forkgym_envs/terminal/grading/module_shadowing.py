"""Deals with the policy's modules that would hide the verifier's, such as /app/statistics.py.

Such a name may be an accident, and removing the file would then fail an honest solution. So a
plain module is replaced with `helper_module.py`, which gives it only to the policy's code. A
compiled module is simply removed, as is one that the verifier starts with `python -m`.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path

STAND_IN = Path(__file__).with_name("helper_module.py").read_text()
MAY_BE_CODE = re.compile(r"(?!.*/(?:site|dist)-packages/).*(?:\.py|/[^./]+)")


def source_of(module: str) -> str:
    """Return the file that holds the code of a module or package, if that is plain Python."""
    return module if module.endswith(".py") else f"{module}/__init__.py"


def rivals_of(source: str, changes: Mapping[str, str]) -> list[str]:
    """Return `source`, and the changes that Python could load in its place."""
    stem, cache = source.removesuffix("py"), f"{posixpath.dirname(source).rstrip('/')}/__pycache__"
    compiled = (p for p in changes if p.startswith(stem) and p.endswith((".pyc", ".so")))
    return [source, *compiled, *[cache] * (cache in changes)]


def stand_ins(sources: Mapping[str, bytes], policy_files: Collection[str]) -> dict[str, str]:
    """Return the text that replaces each of `sources`. It defines no name in its module."""
    code = sorted(filter(MAY_BE_CODE.fullmatch, policy_files)) if sources else []
    texts = {}
    for path, source in sources.items():
        call = f"load(module, {source!r}, set({code!a}), set({sorted(sources)!a}))"
        texts[path] = (
            f"#!/usr/bin/env python3\nexec({STAND_IN + call!a}, {{'module': globals()}})\n"
        )
    return texts
