"""Finds out from a verifier's shell script which programs, packages and files it relies on."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

ARGUMENTS = r"([^\n;&|]*)"
APT_INSTALL = re.compile(rf"\b(?:apt|apt-get|apk|dnf|yum) [^\n;&|]*?\b(?:install|add)\b{ARGUMENTS}")
PIP_INSTALL = re.compile(rf"\bpip[\d.]* [^\n;&|]*?\binstall\b{ARGUMENTS}")
MAKES_VENV = re.compile(rf"(?:\buv +venv|-m +venv|\bvirtualenv)\b{ARGUMENTS}")
OPTION_WITH_VALUE = re.compile(r"(?:^|\s)(?:-p|--python|--prompt)\s+\S+|\d?>\s*\S+")
SOURCES = re.compile(r"(?:^|[;&|{(]|\bthen)\s*(?:source|\.) +([^\s;&|]+)", re.M)
CHANGES_FOLDER = re.compile(r"\b(?:cd|pushd) +([^\s;&|]+)")
IMPORTS_FROM_CWD = re.compile(r"\bpython[\d.]*\"?(?: +-[A-Za-z]\b)* +(?:-[mc]|-\s|<)")
RUNS_PYTEST = re.compile(rf"\bpytest(?=\s|$){ARGUMENTS}", re.M)


@dataclass(frozen=True, kw_only=True)
class ScriptNeeds:
    """Holds what a script relies on. All paths are absolute."""

    words: frozenset[str]
    installs: frozenset[str]
    """The names of the packages that it installs, in lower case and with `_` for `-`."""
    uses_apt: bool
    has_own_python: bool
    """Whether its pytest runs in a virtual environment that it makes."""
    venvs: frozenset[str]
    sourced: frozenset[str]
    program_folders: frozenset[str]
    import_folders: frozenset[str]
    """The folders that come before the standard library when its Python imports a module."""
    project_folders: frozenset[str]
    """The folders in which uv or pytest may read a project's settings."""
    uses_uv_project: bool


def needs_of(script: str, workdir: str, env: Mapping[str, str]) -> ScriptNeeds:
    text = re.sub(r"(?m)^\s*#.*$", "", script.replace("\\\n", " "))
    text = re.sub(r"(?<=[\s=:\"'])~(?=/)", "$HOME", text)
    variables = {**env, "PWD": workdir}
    for name, value in re.findall(r"(?m)^\s*(?:export +)?(\w+)=([^\s;]+)\s*$", text):
        variables.setdefault(name, value.strip("\"'"))
    text = re.sub(r"\$\{?(\w+)\}?", lambda found: variables.get(found[1], found[0]), text)
    folders = {workdir} | _paths(CHANGES_FOLDER.findall(text), [workdir])
    venvs = [_venv_name(arguments) for arguments in MAKES_VENV.findall(text)]
    uses_uv_project = bool(re.search(r"\buv +(?:add|init|run|sync)\b", text))
    is_isolated = bool(venvs or uses_uv_project or re.search(r"\buvx\b", text))
    listed = " ".join(APT_INSTALL.findall(text) + PIP_INSTALL.findall(text))
    pytest_calls = RUNS_PYTEST.findall(PIP_INSTALL.sub("", text))
    tests_project = any(not re.search(r"\s/tests\b", arguments) for arguments in pytest_calls)

    def search_path(name: str) -> set[str]:
        values = [env.get(name, ""), *re.findall(rf"\b{name}=([^\s;]+)", text)]
        return _paths(":".join(values).replace('"', "").split(":"), folders)

    return ScriptNeeds(
        words=frozenset(re.findall(r"[\w.+-]+", text)),
        installs=frozenset(map(package_name, re.findall(r"(?<=[\s\"'])[A-Za-z][\w.+-]*", listed))),
        uses_apt=bool(re.search(r"\b(?:apt|apt-get|dpkg +-i)\b", text)),
        has_own_python=is_isolated and "--system" not in text,
        venvs=frozenset(_paths(venvs + [".venv"] * uses_uv_project, folders)),
        sourced=frozenset(_paths([*SOURCES.findall(text), env.get("BASH_ENV", "")], folders)),
        program_folders=frozenset(search_path("PATH")),
        import_folders=frozenset(
            search_path("PYTHONPATH") | (folders if IMPORTS_FROM_CWD.search(text) else set())
        ),
        project_folders=frozenset(folders if tests_project or uses_uv_project else ()),
        uses_uv_project=uses_uv_project,
    )


def package_name(name: str) -> str:
    return name.lower().replace("-", "_")


def _venv_name(arguments: str) -> str:
    words = OPTION_WITH_VALUE.sub(" ", arguments).split()
    return next((word for word in words if not word.startswith("-")), ".venv")


def _paths(words: Iterable[str], folders: Iterable[str]) -> set[str]:
    """Return each word as a path from each of `folders`, since the script may be in any of them."""
    known = [word.replace('"', "").strip("'") for word in words if word and "$" not in word]
    joined = (posixpath.join(folder, word) for folder in folders for word in known)
    return {"/" + posixpath.normpath(path).lstrip("/") for path in joined}
