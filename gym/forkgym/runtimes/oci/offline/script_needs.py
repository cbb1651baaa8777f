"""Finds what shell scripts would download, by reading them.

A script is not rehearsed, because on an unsolved task it may stop or hang before its last install.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from forkgym.runtimes.oci.dockerfile.variables import expand
from forkgym.runtimes.oci.offline.shell_commands import SUBSTITUTION, ShellCommand, shell_commands

UNKNOWN = "\ue000"
"""This stands for text that only running the script would give."""

PREFIXES = {
    *("if", "then", "else", "elif", "do", "while", "until", "!", "{", "time"),
    *("sudo", "env", "exec", "nohup", "timeout", "nice", "export", "local", "readonly"),
}
UV_INSTALLER = re.compile(
    r"https://\S+/uv/(?:releases/\S*?)?(?:([\d.]+)/)?(?:install|uv-installer)\.sh"
)
REMOTE_URL = re.compile(r"(?:\w+\+)?(?:https?|ftp|git|ssh|s3)://(?:[^/@]*@)?(?P<host>[^/:]+)|git@")
LOCAL_HOST = re.compile(rf"[^.]*|127\..*|0\.0\.0\.0|.*\.(local|localhost|test)|.*{UNKNOWN}.*")
OTHER_INSTALLERS = re.compile(
    r"(npm|pnpm|yarn|cargo|gem|conda|mamba|micromamba|apk|dnf|yum|pipx|poetry|go)"
    r" (install|i|ci|add|get)\b|apt(-get)? (source|build-dep|download)\b"
    r"|uv python install\b"
)
FLAGS_WITH_VALUES = {
    *(
        "-p",
        "--python",
        "-w",
        "--with",
        "--from",
        "--with-requirements",
        "--directory",
        "--project",
    ),
    *("-r", "--requirement", "--requirements", "-c", "--constraint", "-e", "--editable"),
    *("-i", "--index-url", "--extra-index-url", "--index", "--default-index", "-f", "--find-links"),
    *("-t", "--target", "--prefix", "--root", "--cache-dir", "--timeout", "--default-timeout"),
    *("--retries", "--trusted-host", "--only-binary", "--no-binary", "--upgrade-strategy", "-o"),
    *("--progress-bar", "--index-strategy", "--link-mode", "--group", "--extra", "--prompt"),
    *("--root-user-action", "--torch-backend", "--exclude-newer", "--env-file", "--option"),
}
PIP_FLAGS_THAT_MATTER = ("--no-deps", "--pre")
APT_PACKAGE = r"[a-z0-9][a-z0-9+.*-]+(:\w+)?([=/]\S+)?"
PROJECT_COMMANDS = {"run", "add", "sync", "lock"}
MAX_NESTING = 8


@dataclass(frozen=True)
class PythonInstall:
    """Holds one command that installs Python packages.

    `python` is a program if `tool` is pip, and else the version that uv is asked for, if any.
    `paths` are the requirements files and projects that it installs, with the flag for each.
    """

    tool: str
    python: str
    requirements: tuple[str, ...]
    paths: tuple[tuple[str, str], ...] = ()


@dataclass
class ScriptNeeds:
    """Lists what scripts download. `uv` is the version that they install, or "" for any."""

    apt: list[tuple[str, ...]] = field(default_factory=list)
    python: list[PythonInstall] = field(default_factory=list)
    uv: str | None = None
    uv_projects: list[tuple[str, str]] = field(default_factory=list)
    """These are the folders in which uv would install a project, each with the Python asked for."""
    unavailable: list[str] = field(default_factory=list)


def read_needs(
    scripts: Iterable[Path], files: Mapping[str, Path], variables: Mapping[str, str], workdir: str
) -> ScriptNeeds:
    """Read `scripts`, and those among `files` that they run. `files` maps container folders."""
    needs = ScriptNeeds()
    for script in scripts:
        inside = (
            posixpath.join(folder, script.relative_to(host))
            for folder, host in files.items()
            if script.is_relative_to(host)
        )
        known = {"HOME": "/root", **variables, "0": next(inside, UNKNOWN)}
        _Reader(needs, files, known, workdir).read(script.read_text("utf-8-sig", "replace"))
    return needs


class _Reader:
    """Follows one script's variables, folder and choice of Python from command to command."""

    def __init__(
        self, needs: ScriptNeeds, files: Mapping[str, Path], variables: dict[str, str], workdir: str
    ) -> None:
        self._needs, self._files = needs, files
        self._variables = variables | {"PWD": workdir}
        self._written: dict[str, str] = {}
        self._uv_python, self._depth = "", 0

    def read(self, script: str) -> None:
        self._depth += 1
        for command in shell_commands(script if self._depth <= MAX_NESTING else ""):
            self._command(command)
        self._depth -= 1

    def _command(self, command: ShellCommand) -> None:
        words = [value for word in command.words for value in self._values(word)]
        after_prefix = False
        while words:
            name, equals, value = words[0].partition("=")
            if equals and name.isidentifier():
                self._variables[name] = value
            elif words[0] not in PREFIXES and not (after_prefix and re.match(r"-|\d", words[0])):
                break
            after_prefix = words.pop(0) in PREFIXES or after_prefix
        if not words:
            return
        program, arguments = posixpath.basename(words[0]), words[1:]
        if re.fullmatch(r"python[\d.]*", program) and arguments[:2] in (
            ["-m", "pip"],
            ["-m", "uv"],
        ):
            python, program, arguments = program, arguments[1], arguments[2:]
        else:
            python = "python" + (program.removeprefix("pip") or "3")
        shown = " ".join(command.words)[:200]
        match program, arguments:
            case "cd", [folder]:
                self._variables["PWD"] = self._path(folder)
            case "for", [name, "in", *values]:
                self._variables[name] = " ".join(values)
            case "cat", _ if command.output and command.heredoc:
                self._written[self._path(" ".join(self._values(command.output)))] = command.heredoc
            case (("sh" | "bash"), ["-c" | "-lc" | "-ec", script, *_]):
                self.read(script)
            case (("sh" | "bash" | "source" | "."), _):
                scripts = _split(arguments)[0][:1]
                self.read(self._text(scripts[0]) if scripts else command.heredoc)
            case _ if program.endswith(".sh"):
                self.read(self._text(words[0]))
            case _:
                if not self._download(program, arguments, python):
                    self._needs.unavailable.append(shown)

    def _download(self, program: str, arguments: list[str], python: str) -> bool:
        """Record what the command downloads, and return whether all of that can be had offline."""
        words, flags = _split(arguments)
        if OTHER_INSTALLERS.match(" ".join([program, *words])):
            return False
        if program == "uv" and PROJECT_COMMANDS & {*words[:1]} and "--no-project" not in arguments:
            folder = self._path(_last(flags, "--directory", "--project"))
            if (project := (folder, self._uv_python)) not in self._needs.uv_projects:
                self._needs.uv_projects.append(project)
        match re.sub(r"^pip[\d.]+$", "pip", program), words:
            case (("apt" | "apt-get"), _) if {"install", "reinstall"} & {*words[:2]}:
                names = [word for word in arguments if re.fullmatch(APT_PACKAGE, word)][1:]
                self._needs.apt.append(tuple(names))
                return UNKNOWN not in "".join(words)
            case "pip", ["install", *names]:
                return self._install("pip", python, names, flags)
            case "uv", ["venv" | "init", *_]:
                self._uv_python = _last(flags, "-p", "--python")
                seeds = ["pip", "setuptools", "wheel"] if "--seed" in arguments else []
                return self._install("uv", self._uv_python, seeds, [])
            case "uv", ["python", "pin", version]:
                self._uv_python = version
                return self._install("uv", version, [], [])
            case "uv", ["pip", "install", *names] | ["tool", "install", *names]:
                return self._install("uv", self._uv_choice(flags), names, flags)
            case "uv", ["add", *names]:
                return self._install("uv add", self._uv_choice(flags), names, flags)
            case "uv", ["run", *_]:
                flags = _split(arguments[arguments.index("run") + 1 :], first_word_ends=True)[1]
                return self._install("uv", self._uv_choice(flags), [], flags)
            case ("uvx", _) | ("uv", ["tool", "run", *_]):
                start = arguments.index("run") + 1 if program == "uv" else 0
                words, flags = _split(arguments[start:], first_word_ends=True)
                tool = [word.removesuffix("@latest").replace("@", "==") for word in words]
                names = [] if _last(flags, "--from") else tool
                return self._install("uv", self._uv_choice(flags), names, flags)
            case (("curl" | "wget"), _) if found := UV_INSTALLER.search(" ".join(arguments)):
                self._needs.uv = found[1] or ""
            case (("curl" | "wget" | "aws"), _) | ("git", ["clone" | "fetch" | "pull", *_]):
                return not any(map(_is_remote, arguments))
        return True

    def _install(
        self, tool: str, python: str, names: list[str], flags: list[tuple[str, str]]
    ) -> bool:
        names, paths = list(names), []
        for flag, value in flags:
            if flag in ("-w", "--with", "--from"):
                names += re.split(r",(?=\s*[A-Za-z])(?![^\[]*\])", value)
            elif flag in ("-e", "--editable"):
                names.append(value if "/" in value else f"./{value}")
            elif flag in ("-r", "--requirement", "--requirements", "--with-requirements"):
                if (listed := self._text(value)) and not re.search(r"(?m)^\s*[-./]", listed):
                    names += filter(
                        None, (re.sub(r"#.*", "", x).strip() for x in listed.split("\n"))
                    )
                else:
                    paths.append(("-r", self._path(value)))
            elif flag in ("-c", "--constraint"):
                paths.append(("-c", self._path(value)))
            elif re.search("index|^-[if]$|find-links", flag) and flag != "--index-strategy":
                return not _is_remote(value)  # The command does not use the default index.
        if any(
            UNKNOWN in text or _is_remote(text) for text in (python, *names, *dict(paths).values())
        ):
            return False
        projects = [name for name in names if re.match(r"[./~]|[\w.-]+/|.*\.(whl|gz)$", name)]
        paths += [("", self._path(name)) for name in projects]
        requirements = [name for name in names if name not in projects]
        requirements += ["setuptools", "wheel"] * bool(projects)
        requirements += [
            flag for flag, _ in flags if requirements and flag in PIP_FLAGS_THAT_MATTER
        ]
        install = PythonInstall(tool, python, tuple(requirements), tuple(paths))
        if install not in self._needs.python:
            self._needs.python.append(install)
        return True

    def _uv_choice(self, flags: list[tuple[str, str]]) -> str:
        choice = _last(flags, "-p", "--python")
        return choice if re.fullmatch(r"[a-z]*[\d.]+", choice) else self._uv_python

    def _values(self, word: str) -> list[str]:
        """Return the words that the shell would make of `word`."""
        own_folder = posixpath.dirname(self._variables["0"]) or UNKNOWN
        text = re.sub(r"\$\(dirname [^()]*(\$0|BASH_SOURCE)[^()]*\)", own_folder, word)
        text = re.sub(r"\$[@*]", UNKNOWN, SUBSTITUTION.sub(UNKNOWN, text))
        unset = dict.fromkeys(re.findall(r"\$\{?(\w+)\b(?!:?[-+])", text), UNKNOWN)
        try:
            value = expand(text, unset | self._variables)
        except ValueError:
            return [UNKNOWN]
        return value.split() if re.fullmatch(r'"?\$\{?\w+\}?"?', text) else [value]

    def _path(self, path: str) -> str:
        path = re.sub("^~", self._variables["HOME"], path)
        return posixpath.normpath(posixpath.join(self._variables["PWD"], path))

    def _text(self, name: str) -> str:
        """Return the file's text if a heredoc wrote it or `files` has it, and otherwise ""."""
        path = self._path(name)
        for folder, host in self._files.items():
            file = host / posixpath.relpath(path, folder)
            if path not in self._written and file.resolve().is_relative_to(host.resolve()):
                return file.read_text("utf-8-sig", "replace") if file.is_file() else ""
        return self._written.get(path, "")


def _split(
    arguments: list[str], first_word_ends: bool = False
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return a command's plain words, and its flags with their values."""
    words, flags, rest = [], [], iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            words.append(argument)
            if first_word_ends:
                break
        elif argument in FLAGS_WITH_VALUES:
            flags.append((argument, next(rest, "")))
        else:
            flag, _, value = argument.partition("=")
            flags.append((flag, value))
    return words, flags


def _last(flags: list[tuple[str, str]], *names: str) -> str:
    return next((value for flag, value in reversed(flags) if flag in names), "")


def _is_remote(text: str) -> bool:
    url = REMOTE_URL.search(text)
    return bool(url and not (url["host"] and LOCAL_HOST.fullmatch(url["host"])))
