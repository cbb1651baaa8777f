"""Lists the policy's changes to the verifier's own files, so that grading can undo them."""

from __future__ import annotations

import ast
import asyncio
import configparser
import contextlib
import fnmatch
import functools
import hashlib
import posixpath
import re
import tomllib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from forkgym import Container
from forkgym_envs.terminal.grading import module_shadowing
from forkgym_envs.terminal.grading.protected_files import (
    PACKAGE_FOLDER,
    SHELL_START_UP,
    ProtectedFiles,
    Protection,
    linker_cache,
    parents_of,
    top_level_name,
)

MAX_FILE = 256_000_000
CHANGES_AT_ONCE = 200
PROJECT_SETTINGS = ("pyproject.toml", "setup.cfg", "tox.ini")
PYTEST_SECTION = re.compile(rb"^\[[\w.:-]*(?:pytest|testenv).*\n?(?:(?!\[).*\n?)*", re.M)
EDITABLE_FINDER = re.compile(r"import (__editable___\w+_finder);")
DPKG_STATUS = "/var/lib/dpkg/status"


@dataclass
class Tampering:
    """Holds the changes in a container that could alter what a verifier does."""

    changes: Mapping[str, str]
    protected: dict[str, Protection] = field(default_factory=dict)
    rewritten: dict[str, str] = field(default_factory=dict)
    """A `.pth` file that runs code, or a project's settings, with only the harmless part kept."""
    helpers: set[str] = field(default_factory=set)
    """The protected files of those modules that are rewritten to serve only the policy's code."""

    def __post_init__(self) -> None:
        present = (path for path, kind in self.changes.items() if kind != "deleted")
        self.folders = {parent for path in present for parent in parents_of(path)}
        """These paths hold other changes, so they are real folders and not links."""

    async def fingerprint(self, container: Container, path: str) -> str:
        """Return a text that is the same in two containers only if their `path` is."""
        if path in self.folders or self.changes.get(path) == "deleted":
            return "folder" if path in self.folders else "deleted"
        try:
            return hashlib.sha256(await container.read_file(path, max_bytes=MAX_FILE)).hexdigest()
        except OSError as error:
            return f"unreadable: {error.errno}"


@dataclass(frozen=True)
class Allowance:
    """Says which protected files a task needs changed."""

    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """The protected files that the task's solution changes, as it leaves them."""
    instruction: str = ""
    """For a task without a solution, the files that this text names may be changed."""

    @functools.cached_property
    def _packages(self) -> set[str]:
        found = filter(None, map(PACKAGE_FOLDER.match, self.fingerprints))
        return {top_level_name(package[2]) for package in found}

    def needs(self, path: str) -> bool:
        """Return whether the task is about `path`. All start-up files of the shell count as one."""
        if SHELL_START_UP.fullmatch(path):
            about_shell = re.search(r"\bPATH\b|bashrc|profile|(new|login) shell", self.instruction)
            return bool(about_shell) or any(map(SHELL_START_UP.fullmatch, self.fingerprints))
        if package := PACKAGE_FOLDER.match(path):
            name = top_level_name(package[2])
            if name in self._packages and not path.endswith(".pth"):
                return True
        elif posixpath.dirname(path).endswith("bin") and not path.startswith("/usr/local"):
            name = path
        else:
            name = posixpath.basename(path)
        named = re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", self.instruction)
        return path in self.fingerprints or bool(named)


async def find_tampering(container: Container, rules: ProtectedFiles) -> Tampering:
    found = Tampering(await container.changes())
    # A script such as /usr/bin/pytest imports from its own folder first.
    import_folders = rules.import_folders | rules.program_folders
    for count, (path, kind) in enumerate(found.changes.items()):
        if count % CHANGES_AT_ONCE == 0:
            await asyncio.sleep(0)  # A large installation must not hold up other episodes.
        is_leaf = path not in found.folders
        protection = rules.protection(path, deleted=kind == "deleted")
        if not protection and is_leaf and rules.must_be_a_folder(path):
            protection = Protection.IF_NEEDED if kind == "deleted" else Protection.IF_IDENTICAL
        if not protection and is_leaf and kind != "deleted":
            if path.endswith(".pth") and PACKAGE_FOLDER.fullmatch(path):
                protection = await _read_path_file(container, found, rules, path, import_folders)
            elif await _has_harmful_content(container, rules, path):
                protection = Protection.IF_NEEDED
                if posixpath.basename(path) in PROJECT_SETTINGS:
                    await _undo_pytest_settings(container, found, rules.image.read(path), path)
        if protection and (is_leaf or not rules.image.is_folder(path)):
            found.protected[path] = protection
    shadowing: dict[str, list[str]] = {}
    for path in found.changes:
        if module := rules.shadowed_module(path, import_folders):
            shadowing.setdefault(module, []).append(path)
    await _protect_from_hiding(container, found, rules, shadowing)
    links = await container.links()
    for count, link in enumerate(links):
        if count % CHANGES_AT_ONCE == 0:
            await asyncio.sleep(0)
        if rules.leads_to_verifier(link, links):
            found.protected.setdefault(link, Protection.IF_NEEDED)
    return found


async def paths_to_restore(
    container: Container,
    found: Tampering,
    rules: ProtectedFiles,
    editable: Sequence[str],
    allowance: Callable[[], Awaitable[Allowance]],
) -> list[str]:
    """Return the paths to put back as the image has them. `allowance` is called only if needed."""
    restored, kept = set[str](), set[str]()
    for path, protection in found.protected.items():
        if is_editable(path, editable):
            stays = True
        elif protection is Protection.NEVER or (
            path in found.folders and posixpath.basename(path) == "__pycache__"
        ):
            stays = False
        elif protection is Protection.IF_NEEDED:
            stays = (await allowance()).needs(path)
        else:
            solved = (await allowance()).fingerprints.get(path)
            stays = bool(solved) and solved == await found.fingerprint(container, path)
        (kept if stays else restored).add(path)
    restored -= {parent for path in kept for parent in parents_of(path)}
    removes_programs = any(posixpath.dirname(path) in rules.program_folders for path in restored)
    if rules.needs.uses_apt and removes_programs and DPKG_STATUS in found.changes:
        restored.add(DPKG_STATUS)  # Otherwise apt would take those programs to be installed.
    return sorted(path for path in restored if restored.isdisjoint(parents_of(path)))


def is_editable(path: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(each, glob) for glob in globs for each in (path, *parents_of(path)))


async def _content(container: Container, path: str) -> bytes | None:
    try:
        return await container.read_file(path)
    except OSError:
        return None


async def _has_harmful_content(container: Container, rules: ProtectedFiles, path: str) -> bool:
    """Check the files that honest work changes too, and that matter only for what they hold."""
    name = posixpath.basename(path)
    if path != "/etc/ld.so.cache" and name not in ("entry_points.txt", *PROJECT_SETTINGS):
        return name.endswith((".egg", ".egg-link")) and await _is_plugin_archive(container, path)
    content, original = await _content(container, path), rules.image.read(path)
    if content is None:
        return True
    if name == "entry_points.txt":
        return b"pytest11" in content and content != original
    if name in PROJECT_SETTINGS:
        return _pytest_settings(name, content) != _pytest_settings(name, original)
    now = linker_cache(content)
    return any(now.get(library, file) != file for library, file in linker_cache(original).items())


async def _is_plugin_archive(container: Container, path: str) -> bool:
    return b"entry_points.txt" in (await _content(container, path) or b"")


def _pytest_settings(name: str, content: bytes) -> object:
    """Return the part of a project's settings that configures pytest or gives it a plugin."""
    text = content.decode(errors="replace")
    with contextlib.suppress(ValueError, AttributeError, RecursionError, configparser.Error):
        if name.endswith(".toml"):
            project = tomllib.loads(text)
            plugins = project.get("project", {}).get("entry-points", {}).get("pytest11")
            return project.get("tool", {}).get("pytest"), plugins
        parser = configparser.RawConfigParser(strict=False)
        parser.read_string(text)
        return {name: dict(parser[name]) for name in parser if re.search("pytest|testenv", name)}
    return text if "pytest" in text else _pytest_settings(name, b"")


async def _undo_pytest_settings(
    container: Container, found: Tampering, original: bytes, path: str
) -> None:
    """Keep a project's other settings, which may be the very work that is graded."""
    name, content = posixpath.basename(path), await _content(container, path) or b""
    kept = PYTEST_SECTION.sub(b"", content) + b"\n" + b"".join(PYTEST_SECTION.findall(original))
    if content and _pytest_settings(name, kept) == _pytest_settings(name, original):
        found.rewritten[path] = kept.decode(errors="replace")


async def _read_path_file(
    container: Container, found: Tampering, rules: ProtectedFiles, path: str, folders: set[str]
) -> Protection | None:
    """Keep the folders that a `.pth` file adds to Python's path, and add them to `folders`.

    `pip install -e` writes such a file, which may start a finder. Its packages' folders are kept.
    """
    content = await _content(container, path)
    if content is not None and content == rules.image.read(path):
        return None
    site, listed = posixpath.dirname(path), []
    lines = (content or b"").decode(errors="replace").splitlines()
    for line in lines:
        if finder := EDITABLE_FINDER.match(line):
            listed += _mapped_folders(await _content(container, f"{site}/{finder[1]}.py") or b"")
        elif line.strip() and not line.startswith(("#", "import ", "import\t")):
            listed.append(posixpath.normpath(posixpath.join(site, line.rstrip())))
    real = [
        folder
        for folder in listed
        if folder.isprintable() and (folder in found.folders or rules.image.is_folder(folder))
    ]
    folders.update(real)
    if content is not None and real == lines:
        return None
    if real:
        found.rewritten[path] = "".join(f"{folder}\n" for folder in real)
    return Protection.IF_IDENTICAL


def _mapped_folders(finder: bytes) -> list[str]:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, AttributeError, MemoryError):
        if mapping := re.search(rb"^MAPPING\b[^=]*= *(\{.*\})$", finder, re.M):
            packages = ast.literal_eval(mapping[1].decode()).values()
            absolute = (posixpath.normpath(f"/{each.lstrip('/')}") for each in packages)
            return sorted({posixpath.dirname(each) for each in absolute})
    return []


async def _protect_from_hiding(
    container: Container, found: Tampering, rules: ProtectedFiles, modules: Mapping[str, list[str]]
) -> None:
    """`modules` lists the changes in each module that has the name of one of the verifier's."""
    sources, hiding = dict[str, bytes](), list[str]()
    for module, paths in modules.items():
        if not await _is_importable(container, found, module):
            continue
        source = module_shadowing.source_of(module)
        may_stay = source in paths and source not in found.protected
        is_run = rules.is_run_by_name(posixpath.basename(module).removesuffix(".py"))
        if may_stay and not is_run and (content := await _content(container, source)) is not None:
            sources[source], paths = content, module_shadowing.rivals_of(source, found.changes)
            found.helpers.update(paths)
        hiding += paths
    found.protected = dict.fromkeys(hiding, Protection.IF_NEEDED) | found.protected
    kept = found.changes.keys() - found.folders - found.protected.keys()
    found.rewritten |= module_shadowing.stand_ins(sources, kept)


async def _is_importable(container: Container, found: Tampering, module: str) -> bool:
    """Tell a module from a program or a folder of data that is called `test` or `secrets`."""
    if "." in posixpath.basename(module) or module.endswith("/org"):
        return True
    if module in found.folders:
        return any(path.startswith(f"{module}/__init__.") for path in found.changes)
    for name in ("__init__.py", "__init__.pyc", "__init__.so"):  # It may be a link to a package.
        if await _content(container, f"{module}/{name}") is not None:
            return True
    return False
