"""Parses a Dockerfile into stages, and refuses what cannot be built before anything runs."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from forkgym.errors import BadRequest, suggest
from forkgym.runtimes.oci.dockerfile.variables import expand, split_words

FLAGS: dict[str, tuple[str, ...]] = {
    "FROM": ("platform",),
    "RUN": ("mount", "network"),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link", "checksum"),
    **dict.fromkeys(("ARG", "ENV", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"), ()),
}
"""These are the instructions that we build, each with the flags that it may have."""

WITHOUT_EFFECT = ("LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL", "HEALTHCHECK")
DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(.*?)\s*", re.IGNORECASE)
HEREDOC = re.compile(r"\d*<<(-?)([^<>|;&]+)(?:[>|;&].*)?")
GIT_SOURCE = re.compile(r"git@|git://|ssh://|https?://\S+\.git(#|$)")


@dataclass(frozen=True)
class Heredoc:
    """Holds the lines after `<<NAME`. `source` is all of them as written, with the closing one."""

    name: str
    content: str
    source: str
    expands: bool


@dataclass(frozen=True)
class Instruction:
    """Holds one instruction with its lines joined. `text` is what follows its flags."""

    name: str
    flags: tuple[tuple[str, str], ...]
    text: str
    heredocs: tuple[Heredoc, ...]
    place: str

    def flag(self, name: str) -> str:
        return dict(self.flags).get(name, "")

    def json_list(self) -> list[str] | None:
        """Return the arguments if they are written as a JSON list of strings."""
        with contextlib.suppress(ValueError):
            items = json.loads(self.text)
            if isinstance(items, list) and all(isinstance(item, str) for item in items):
                return items
        return None

    def refuse(self, problem: str) -> BadRequest:
        return BadRequest(f"{self.place}: {problem}")


@dataclass
class Stage:
    """Holds a FROM instruction and those that follow it."""

    start: Instruction
    base: str
    name: str
    steps: list[Instruction] = field(default_factory=list)


@dataclass
class Dockerfile:
    """Holds the stages, and the ARG instructions that come before the first one."""

    escape: str
    arguments: list[Instruction] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)


def read_dockerfile(path: Path) -> Dockerfile:
    """Parse the file, or raise `BadRequest` with the line that cannot be built."""
    try:
        lines = path.read_text("utf-8-sig", "surrogateescape").split("\n")
    except OSError as error:
        raise BadRequest(f"Cannot read the Dockerfile {path}: {error.strerror}.") from None
    if "\0" in "".join(lines):
        raise BadRequest(f"{path} is not UTF-8 text. Save it as UTF-8.")
    dockerfile = Dockerfile(_escape_character(lines))
    for instruction in instructions(lines, dockerfile.escape, str(path)):
        if instruction.name in WITHOUT_EFFECT:
            continue
        _check(instruction, dockerfile.escape)
        if instruction.name == "FROM":
            dockerfile.stages.append(_stage(instruction))
        elif dockerfile.stages:
            dockerfile.stages[-1].steps.append(instruction)
        elif instruction.name == "ARG":
            dockerfile.arguments.append(instruction)
        else:
            raise instruction.refuse(f"{instruction.name} must come after a FROM.")
    if not dockerfile.stages:
        raise BadRequest(f"{path} has no FROM instruction.")
    return dockerfile


def instructions(lines: list[str], escape: str, file: str) -> Iterator[Instruction]:
    """Yield each instruction, without checking it."""
    continuation = re.compile(re.escape(escape) + r"[ \t]*$")
    numbered = enumerate(lines, 1)
    code = (item for item in numbered if item[1].strip()[:1] not in ("", "#"))
    for number, line in code:
        joined = ""
        while continued := continuation.search(line):
            joined += line[: continued.start()]
            _, line = next(code, (0, ""))
        name, text = _first_word(joined + line)
        name, place, flags = name.upper(), f"{file}, line {number}", []
        while text.startswith("--"):
            word = split_words(text, escape)[0]
            flag, _, value = word[2:].partition("=")
            flags.append((flag, value))
            text = text[len(word) :].lstrip()
        heredocs = []
        if name in ("RUN", "COPY", "ADD") and not text.startswith('["'):
            for word in heredoc_words(text):
                if opening := HEREDOC.fullmatch(word):
                    heredocs.append(_heredoc(opening, numbered, place))
        yield Instruction(name, tuple(flags), text, tuple(heredocs), place)


def heredoc_words(text: str) -> list[str]:
    """Split `text` into words, of which `<< EOF` is one. A shift in `$((1 << 2))` is left out."""
    text = re.sub(r"\$\(\(.*?\)\)", "", text)
    return split_words(re.sub(r"(?<!\S)(\d*<<-?)\s+", r"\1", text))


def mount_options(text: str) -> dict[str, str]:
    """Return the options of `RUN --mount=TEXT`."""
    aliases = {"dst": "target", "destination": "target"}
    pairs = (option.partition("=") for option in text.split(","))
    return {"type": "bind"} | {aliases.get(key, key): value for key, _, value in pairs}


def _first_word(text: str) -> tuple[str, str]:
    first, rest, *_ = *text.strip().split(None, 1), "", ""
    return first, rest


def _escape_character(lines: list[str]) -> str:
    for line in lines:
        if not (directive := DIRECTIVE.fullmatch(line)):
            break
        if directive[1].lower() == "escape" and directive[2] == "`":
            return "`"
    return "\\"


def _heredoc(opening: re.Match[str], lines: Iterator[tuple[int, str]], place: str) -> Heredoc:
    name = re.sub(r"""["'\\]""", "", opening[2])
    content = source = ""
    for _, line in lines:
        source += "\n" + line
        line = line.lstrip("\t") if opening[1] else line
        if line == name:
            return Heredoc(name, content, source, expands=name == opening[2])
        content += line + "\n"
    raise BadRequest(f"{place}: no line ends the heredoc. Add a line that is just {name}.")


def _stage(start: Instruction) -> Stage:
    match start.text.split():
        case [base]:
            return Stage(start, base, "")
        case [base, keyword, name] if keyword.upper() == "AS":
            return Stage(start, base, name.lower())
    raise start.refuse("Write FROM IMAGE, or FROM IMAGE AS NAME.")


def _check(instruction: Instruction, escape: str) -> None:
    name, refuse = instruction.name, instruction.refuse
    if name == "ONBUILD":
        raise refuse(
            "ONBUILD is not supported. Put its instruction in the Dockerfile that needs it."
        )
    if name not in FLAGS:
        raise refuse(f"{name[:40]} is no instruction. {suggest(name, [*FLAGS, *WITHOUT_EFFECT])}")
    if not instruction.text:
        raise refuse(f"{name} needs an argument.")
    for flag, value in instruction.flags:
        if flag not in FLAGS[name]:
            raise refuse(f"{name} --{flag} is not supported.")
        if flag == "mount" and (kind := mount_options(value)["type"]) not in ("cache", "tmpfs"):
            raise refuse(f"RUN --mount=type={kind} is not supported. Use COPY for what it mounts.")
        if flag == "mount" and {"from", "target"} & mount_options(value).keys() != {"target"}:
            raise refuse("RUN --mount needs a target, and its option `from` is not supported.")
        if flag == "network" and value not in ("default", "host", "none"):
            raise refuse(f"RUN --network={value} is not supported.")
    if name == "SHELL" and not instruction.json_list():
        raise refuse('SHELL needs a JSON list, such as ["/bin/bash", "-c"].')
    if name in ("COPY", "ADD"):
        words = instruction.json_list() or split_words(instruction.text, escape)
        if len(words) < 2:
            raise refuse(f"{name} needs a source and a destination.")
        if name == "ADD" and any(map(GIT_SOURCE.match, words)):
            raise refuse("ADD of a git repository is not supported. Use RUN git clone.")


def assignments(
    instruction: Instruction, variables: dict[str, str], escape: str
) -> dict[str, str | None]:
    """Return what an ENV or ARG instruction sets. An ARG without a default has the value None."""
    first, rest = _first_word(instruction.text)
    if instruction.name == "ENV" and "=" not in first and rest:
        return {first: expand(rest, variables, escape)}
    found: dict[str, str | None] = {}
    for word in split_words(instruction.text, escape):
        name, equals, value = word.partition("=")
        if not name or (instruction.name == "ENV" and not equals):
            raise ValueError(f"{word} is not of the form NAME=VALUE")
        name = expand(name, variables, escape)
        found[name] = expand(value, variables, escape) if equals else None
    return found
