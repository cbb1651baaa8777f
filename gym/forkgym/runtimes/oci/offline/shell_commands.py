"""Splits a shell script into its simple commands, without running it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\$\{[^}]*\}|\$\([^()]*\)|`[^`]*`|\\.|[^\s;&|()<>`])+"""
TOKEN = re.compile(
    rf"""\\\n | \#[^\n]* | \$?\(\(.*?\)\)
    | <<<
    | <<-?[ \t]*(?P<heredoc>{WORD})
    | (?P<redirection>\d*(?:&?>>?|<)&?)[ \t]*(?P<file>{WORD})
    | (?P<separator>[\n;&|()])
    | (?P<word>{WORD})""",
    re.VERBOSE | re.DOTALL,
)
SUBSTITUTION = re.compile(r"\$\(([^()]*)\)|`([^`]*)`")


@dataclass
class ShellCommand:
    """Holds a command's words with their quotes, the file that it writes, and its heredoc."""

    words: list[str] = field(default_factory=list)
    output: str = ""
    heredoc: str = ""


def shell_commands(script: str) -> Iterator[ShellCommand]:
    """Yield the commands in order, whichever branch, loop or function they stand in.

    >>> [command.words for command in shell_commands("a 'b c' >x && d # e")]
    [['a', "'b c'"], ['d']]
    """
    script, at = script + "\n", 0
    line, heredocs = [ShellCommand()], []
    while token := TOKEN.search(script, at):
        at = token.end()
        if word := token["word"]:
            line[-1].words.append(word.replace("\\\n", ""))
            for inner in SUBSTITUTION.finditer("" if word.startswith("'") else word):
                yield from shell_commands(inner[1] or inner[2] or "")
        elif token["heredoc"]:
            heredocs.append((line[-1], re.sub(r"""["'\\]""", "", token["heredoc"])))
        elif token["redirection"] in (">", ">>"):
            line[-1].output = token["file"]
        elif token["separator"] == "\n":
            for command, name in heredocs:
                ending = re.compile(rf"^\t*{re.escape(name)}$|\Z", re.MULTILINE)
                end = next(ending.finditer(script, at))
                command.heredoc, at = script[at : end.start()], end.end()
            yield from (command for command in line if command.words)
            line, heredocs = [ShellCommand()], []
        elif token["separator"]:
            line.append(ShellCommand())
    yield from (command for command in line if command.words)
