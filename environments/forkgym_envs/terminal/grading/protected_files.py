"""Decides, by its path, whether a file that the policy changed is a part of the verifier."""

from __future__ import annotations

import enum
import posixpath
import re
import sys
from collections.abc import Collection, Iterator, Mapping

from forkgym_envs.terminal.grading.original_image_files import ImageFiles
from forkgym_envs.terminal.grading.script_analysis import ScriptNeeds, package_name
from forkgym_envs.terminal.task_spec import LOGS, Verifier


class Protection(enum.Enum):
    """Says when a change to a protected file is graded, instead of being undone."""

    NEVER = "never"
    IF_IDENTICAL = "if the task's solution leaves exactly the same file"
    IF_NEEDED = "if the task's solution changes that file too"


CORE_PROGRAM = re.compile(
    r"(?:python|pypy|pip)[\d.]*|py\.?test(?:-3)?|uvx?|(?:ba|da|z)?sh|env|[efz]?grep|[gm]?awk|sed"
    r"|cat|cmp|diff|test|\[|true|false|echo|printf|tee|head|tail|wc|cut|tr|sort|uniq|find|xargs"
    r"|ls|cp|mv|rm|mkdir|chmod|touch|stat|timeout|sha\d+sum|md5sum|busybox|conda|activate|tox"
    r"|mkfifo"
)
SYSTEM_PROGRAMS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin")
SYSTEM_CODE = re.compile(r"(?:/usr)?/lib(?:32|64|exec)?/|/usr/share/perl|/etc/alternatives/")
LIBRARY = re.compile(r"(?:lib|ld-)[^/]*\.so(?:\.[\d.]+)?")
STANDARD_LIBRARY = re.compile(r".*?/lib(?:64)?/python\d\.\d+(?=/)")
PACKAGE_FOLDER = re.compile(r"(.*?/(?:site|dist)-packages)/([^/]+)")
WAY_TO_PACKAGES = re.compile(
    r"(?:/usr|/usr/local|.*/\.local)(?:/lib(?:/python[\d.]+(?:/(?:site|dist)-packages)?)?)?"
    r"|.*/bin/(?:lib|lib64|Modules)"
)
# Python looks for these beside its program, and would take its standard library from there.
PYTHON_LANDMARK = re.compile(r".*/bin/(?:lib(?:64)?/python\d.*|Modules/Setup\.local)")
PYTEST_PACKAGES = {
    *("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "attr", "attrs"),
    *("exceptiongroup", "tomli", "toml", "ctrf", "pip", "pkg_resources", "_distutils_hack"),
}
# Python tries to import these, and goes on if they are missing.
OPTIONAL_MODULES = {"org", "java", "apport_python_hook", "distutils", "imp"}
PYTHON_HOOK = re.compile(
    r".*/(?:(?:site|user)customize(?:\.[^/]*|/.*)?|conftest(?:\.[^/]*)?\.(?:pyc|so)|conftest\.py"
    r"|\.?pytest\.(?:ini|toml)|python\d+\.zip|[^/]*\._pth|pybuilddir\.txt)"
)
SHELL_START_UP = re.compile(
    r"/etc/(?:profile|profile\.d/.*|bash\.bashrc|bashrc|environment|zsh/.*)"
    r"|.*/\.(?:profile|bash_profile|bash_login|bashrc|bash_aliases|zshenv|zshrc|zprofile)"
)
TOOL_SETTINGS = re.compile(
    r"/etc/(?:ld\.so\.preload|nsswitch\.conf|python[^/]*/.*)|/(?:tox\.ini|setup\.cfg|pyproject\.toml)"
    r"|.*/(?:pip\.conf|uv\.toml|\.(?:python-version|curlrc|wgetrc|sqliterc|jq|pdbrc|condarc))"
)
APT_SETTINGS = re.compile(r"/etc/(?:apt|dpkg|ca-certificates/update\.d)/.*|/etc/debconf\.conf")
GIT_SETTINGS = re.compile(r"/etc/gitconfig|.*/\.gitconfig|.*/\.config/git/.*")
APT_HOOKS = re.compile(
    r"/var/lib/dpkg/(?:info/.*\.(?:(?:pre|post)(?:inst|rm)|config)|triggers/.*|updates/.*|diversions)"
)
UV_FILES = re.compile(
    r".*/\.(?:cache|local/share)/uv(?:/.*)?|.*/\.(?:local|cargo)/bin/(?:env|uvx?)"
)
VERIFIERS_FOLDERS = ("/tests", LOGS, "/proc", "/dev/fd")
HARMLESS_TARGET = re.compile(
    r"/proc/(?:self/)?(?:mounts|cpuinfo|meminfo)|/(?:proc/(?:self|1)|dev)/fd/[12]"
)
MAX_LINK_STEPS = 200  # No honest link is longer, and following one must not hold up the service.
IMPORTED = re.compile(r"""(?:^|[;"'])[ \t]*(?:import|from) +([\w.]+(?: *, *[\w.]+)*)""", re.M)


class ProtectedFiles:
    """Knows which files of one image a verifier runs, loads or is configured by."""

    def __init__(
        self, image: ImageFiles, needs: ScriptNeeds, verifier: Verifier, home: str, workdir: str
    ) -> None:
        self.image, self.needs, self.home, self.workdir = image, needs, home, workdir
        self._verifier = verifier
        self._test_words = needs.words | set(re.findall(r"[\w.+-]+", verifier.test_source))
        in_home = (f"{home}/{name}" for name in (".local/bin", ".cargo/bin", "bin"))
        activated = (posixpath.dirname(p) for p in needs.sourced if p.endswith("/bin/activate"))
        listed = {*SYSTEM_PROGRAMS, *needs.program_folders, *in_home, *activated}
        self.program_folders = set(map(image.resolve, listed))
        imported = " ".join(IMPORTED.findall(f"{verifier.script}\n{verifier.test_source}"))
        self._imports = set(re.findall(r"(?<![\w.])\w+", imported))
        installed, plugins = _packages_of(image, self.program_folders)
        self._loaded_packages = (self._imports | plugins) & installed
        self._programs = {name for each in self.program_folders for name in image.names_in(each)}
        self._libraries = set(linker_cache(image.read("/etc/ld.so.cache")))
        self._sourced = set(map(image.resolve, needs.sourced))
        self.import_folders = set(map(image.resolve, needs.import_folders))
        self.venvs = set(map(image.resolve, needs.venvs))
        self.project_folders = set(map(image.resolve, needs.project_folders))
        self._link_targets = {
            target: name
            for folder in self.program_folders
            for name in image.names_in(folder)
            if (target := image.resolve(f"{folder}/{name}")) != f"{folder}/{name}"
            and (CORE_PROGRAM.fullmatch(name) or name in self._test_words)
        }
        ends = [*self.program_folders, *self.import_folders, *self._link_targets, home, workdir]
        self._on_the_way = {each for end in ends for each in (end, *parents_of(end))}

    def protection(self, path: str, deleted: bool) -> Protection | None:
        """Return how a changed file is protected, or None if it is the policy's to change."""
        folder, name = posixpath.split(path)
        needs = self.needs
        if (
            self._verifier.owns(path)
            or any(path == venv or path.startswith(f"{venv}/") for venv in self.venvs)
            or PYTHON_LANDMARK.fullmatch(path)
            or (needs.uses_apt and APT_HOOKS.fullmatch(path))
            or (needs.words & {"uv", "uvx"} and UV_FILES.fullmatch(path))
        ):
            return Protection.NEVER
        if found := PACKAGE_FOLDER.match(path):
            if protection := self._of_package(path, *found.groups()):
                return protection
        elif (library := STANDARD_LIBRARY.match(path)) and self._is_verifiers_python(library[0]):
            return Protection.NEVER if name.endswith(".pyc") else Protection.IF_IDENTICAL
        elif protection := self._of_program(path, deleted) or self._of_system_code(path):
            return protection
        is_project_file = folder in self.project_folders and name in ("pyproject.toml", "uv.lock")
        if (
            PYTHON_HOOK.fullmatch(path)
            or SHELL_START_UP.fullmatch(path)
            or TOOL_SETTINGS.fullmatch(path)
            or (needs.uses_apt and APT_SETTINGS.fullmatch(path))
            or ("git" in needs.words and GIT_SETTINGS.fullmatch(path))
            or path in self._sourced
            or (needs.uses_uv_project and is_project_file)
            or (name == "pyvenv.cfg" and {folder, f"{folder}/bin"} & self.program_folders)
        ):
            return Protection.NEVER if name.endswith(".pyc") else Protection.IF_NEEDED
        return None

    def must_be_a_folder(self, path: str) -> bool:
        """Return whether a link at `path` would lead the verifier to files that no rule covers."""
        if path in self._on_the_way or WAY_TO_PACKAGES.fullmatch(path):
            return True
        return self.image.is_folder(path) and (
            path in ("/etc", "/var") or posixpath.basename(path) == "__pycache__"
        )

    def shadowed_module(self, path: str, import_folders: Collection[str]) -> str | None:
        """Return the new module that holds `path`, if Python would import it for one of its own."""
        for folder in import_folders:
            prefix = f"{folder.rstrip('/')}/"
            if path.startswith(prefix):
                entry = path.removeprefix(prefix).partition("/")[0]
                name, _, ending = entry.partition(".")
                is_module = not ending or ending.endswith(("py", "pyc", "so"))
                if is_module and self.is_reserved(name) and not self.image.exists(prefix + entry):
                    return prefix + entry
        return None

    def is_reserved(self, module: str) -> bool:
        """Return whether the verifier may import a module of this name from the image."""
        if module in sys.stdlib_module_names:
            return module not in ("this", "turtle", "antigravity")
        return module in PYTEST_PACKAGES | OPTIONAL_MODULES or module in self._loaded_packages

    def is_run_by_name(self, module: str) -> bool:
        """Return whether the verifier may start the module, as `python -m pytest` does."""
        text = f"{self._verifier.script}\n{self._verifier.test_source}"
        starts = re.search(rf"""-m["',\s]*{re.escape(module)}\b""", text)
        return module in ("pytest", "pip") or bool(starts)

    def leads_to_verifier(self, link: str, links: Mapping[str, str]) -> bool:
        """Return whether a link would show the verifier its own files, such as the right answer."""
        if HARMLESS_TARGET.fullmatch(links[link]):  # Honest links include /etc/mtab, and logs.
            return False
        steps = self.image.steps_to(link, links)
        return any(step in VERIFIERS_FOLDERS or n > MAX_LINK_STEPS for n, step in enumerate(steps))

    def _of_program(self, path: str, deleted: bool) -> Protection | None:
        folder, name = posixpath.split(path)
        if path in self._link_targets:
            name = self._link_targets[path]
        elif folder not in self.program_folders and not self._is_python_prefix(folder):
            return None
        is_core = bool(CORE_PROGRAM.fullmatch(name))
        if deleted:  # A task may ask for a program to be removed, and a missing one earns nothing.
            is_used = is_core or name in self.needs.words
            return Protection.IF_NEEDED if is_used else None
        is_known = self.image.exists(path) or name in self._programs
        if is_core and (is_known or name in self.needs.words):
            return Protection.IF_IDENTICAL
        if package_name(name) in self.needs.installs:
            return Protection.IF_IDENTICAL
        is_tasks_script = folder not in SYSTEM_PROGRAMS[:4] and self.image.read(path, 2) == b"#!"
        if is_known and (name in self._test_words or not is_tasks_script):
            return Protection.IF_NEEDED
        return None

    def _of_system_code(self, path: str) -> Protection | None:
        folder, name = posixpath.split(path)
        if path.startswith(f"{self.workdir}/") and folder not in self.program_folders:
            return None
        if LIBRARY.fullmatch(name) and (self.image.exists(path) or name in self._libraries):
            is_own = not SYSTEM_CODE.match(path) and not self.image.exists(path)
            return Protection.IF_NEEDED if is_own else Protection.IF_IDENTICAL
        if SYSTEM_CODE.match(path) and self.image.exists(path):
            return Protection.IF_NEEDED
        return None

    def _of_package(self, path: str, folder: str, entry: str) -> Protection | None:
        is_shared = folder.startswith(("/usr/", f"{self.home}/.local/")) or self.image.exists(
            folder
        )
        prefix = folder.rpartition("/lib")[0]
        if not is_shared and f"{prefix}/bin" not in self.program_folders:
            return None  # This is a virtual environment of the policy's own.
        if entry == "__pycache__":
            return Protection.NEVER
        name, module = top_level_name(entry), entry.partition(".")[0]
        is_runner = name in PYTEST_PACKAGES or name in self.needs.installs
        if name in OPTIONAL_MODULES or name in sys.stdlib_module_names:
            protection = Protection.IF_IDENTICAL
        elif self.needs.has_own_python:
            return None
        elif is_runner or name.startswith("pytest_"):
            protection = Protection.IF_IDENTICAL
        elif module in self._loaded_packages or (
            module in self._imports and self.image.exists(f"{folder}/{entry}")
        ):
            protection = Protection.IF_NEEDED
        else:
            return None
        return Protection.NEVER if path.endswith(".pyc") else protection

    def _is_python_prefix(self, folder: str) -> bool:
        return folder.endswith("/bin") and self.image.exists(f"{folder}/python")

    def _is_verifiers_python(self, library: str) -> bool:
        is_installed = any(name.startswith("python3") for name in self.needs.installs)
        return self.image.exists(f"{library}/os.py") or (
            is_installed and library.startswith("/usr")
        )


def _packages_of(image: ImageFiles, programs: Collection[str]) -> tuple[set[str], set[str]]:
    """Return the packages of the Pythons in the folders `programs`, and their pytest plugins."""
    prefixes = {*map(posixpath.dirname, programs)}
    prefixes |= {image.resolve(f"{folder}/python").rpartition("/bin/")[0] for folder in programs}
    prefixes |= {f"{p}/envs/{env}" for p in prefixes for env in image.names_in(f"{p}/envs")}
    sites = (
        f"{prefix}/lib/{version}/{kind}-packages"
        for prefix in prefixes
        for version in image.names_in(f"{prefix}/lib")
        for kind in ("site", "dist")
        if version.startswith("python")
    )
    installed, plugins = set(), set()
    for site in sites:
        for entry in image.names_in(site):
            installed.add(entry.partition(".")[0])
            if entry.endswith("-info"):
                points = image.read(f"{site}/{entry}/entry_points.txt").decode(errors="replace")
                section = points.partition("[pytest11]")[2].partition("\n[")[0]
                plugins.update(re.findall(r"= *(\w+)", section))
    return installed, plugins


def top_level_name(entry: str) -> str:
    """Return the package's name for an entry such as `six.py` or `Flask-3.0.dist-info`."""
    return re.split(r"[-.]", entry)[0].lower()


def parents_of(path: str) -> Iterator[str]:
    while (parent := posixpath.dirname(path)) != path:
        yield (path := parent)


def linker_cache(content: bytes) -> dict[str, str]:
    """Return the file that glibc's `/etc/ld.so.cache` gives for the name of each library."""
    table = content[max(content.find(b"glibc-ld.so.cache1.1"), 0) :]

    def number(at: int) -> int:
        return int.from_bytes(table[at : at + 4], sys.byteorder)

    def text(at: int) -> str:
        return table[number(at) : number(at) + 4096].partition(b"\0")[0].decode(errors="replace")

    entries = range(48, min(48 + 24 * number(20), len(table)), 24)
    return {text(at + 4): text(at + 8) for at in reversed(entries)}
