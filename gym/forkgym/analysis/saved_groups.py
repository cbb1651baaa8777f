"""Reads saved groups from JSONL files and from stored runs."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson
from pydantic import TypeAdapter, ValidationError

from forkgym.analysis.saved_group_schema import GroupSchema
from forkgym.endings import FailureKind, StopReason
from forkgym.errors import BadRequest, GymError, NotFound, suggest
from forkgym.records import RunStatus
from forkgym.run_data import damage_messages
from forkgym.storage import dropped_groups
from forkgym.storage.offline_reading import (
    StoredGroups,
    latest_dropped_groups,
    stored_runs,
    stored_token_bytes,
)
from forkgym.storage.schema import FILE
from forkgym.tokens import stored_vocabulary
from forkgym.user_input_validation import describe

Saved = dict[str, Any]
"""This is a group or rollout as in `forkgym.records`. Other versions write other fields."""

DROPPED = "@dropped"
"""After a run's id, this names the latest groups that `drop_zero_variance` dropped."""

MAX_NOTES = 20
# In a stored run, groups with these drop reasons are still there, were sampled again, or get
# a note of their own.
_HARMLESS_DROPS = ("stale", "routes_lost", "damaged")
_FILE_ADVICE = "Give a file that `gym rollout --out` wrote, one group a line."


def source_name(run: RunStatus) -> str:
    """Return the name by which users know a stored run. An evaluation's is RUN@VERSION."""
    training, version = run.get("evaluation_of"), run["policy_version"]
    return f"{training}@{version}" if training and version is not None else run["run_id"]


class SavedGroups:
    """Yields the validated groups of several sources one at a time, and skips repeats.

    After reading, `notes` says what the sources lack, and `repeats` counts the groups that came
    twice. Sources without any group are an error, unless `may_be_empty` is set. `dropped` lists the
    sources that name a run's dropped groups, and `runs` has those runs too.
    """

    def __init__(self, sources: Sequence[str], state_dir: Path) -> None:
        self._sources, self._state_dir = sources, state_dir
        self.files = [Path(source) for source in sources if _exists(Path(source))]
        self.runs: dict[str, Mapping[str, Any]] = {}
        self.dropped: list[str] = []
        self.notes: list[str] = []
        self.repeats = 0
        self.may_be_empty = False
        self._spellings: dict[str, list[bytes]] = {}
        self._validate_schema = TypeAdapter(GroupSchema).validate_python
        if ids := [source for source in sources if Path(source) not in self.files]:
            stored = {run["run_id"]: run for run in stored_runs(state_dir)}
            stored |= {source_name(run): run for run in stored.values()}
            if unknown := [name for name in ids if name.removesuffix(DROPPED) not in stored]:
                raise NotFound(
                    f"Cannot read {unknown[0]}: it is neither a file nor a run in {state_dir}. "
                    + (suggest(unknown[0], stored) if stored else "Check the path, or --state-dir.")
                )
            named = {name: stored[name.removesuffix(DROPPED)] for name in ids}
            self.runs = {run["run_id"]: run for run in named.values()}
            exact = {n: run["run_id"] + DROPPED * n.endswith(DROPPED) for n, run in named.items()}
            self.dropped = [name for name in exact.values() if name.endswith(DROPPED)]
            self._sources = [exact.get(name, name) for name in sources]

    def __iter__(self) -> Iterator[Saved]:
        count = 0
        # This database spills to a temporary file.
        with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as seen:
            seen.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, scores INTEGER) WITHOUT ROWID")
            for source in self._sources:
                for where, line in self._read_source(source):
                    try:
                        group = self._validate(line, where)
                    except BadRequest:
                        if source not in self.runs:
                            raise
                        # Format 1 has no checksums, so damage can get this far.
                        path, seqs = self._state_dir / FILE, [[line["seq"]] * 2]
                        self.notes.append(damage_messages.of_groups(path, source, seqs))
                        continue
                    if _is_new(group, where, seen):
                        count += 1
                        yield group
                    else:
                        self.repeats += 1
        if not (count or self.may_be_empty):
            empty = f"There are no groups in {', '.join(self._sources)}."
            raise BadRequest(" ".join([empty, *self.notes]))

    def sampled_text(self, group: Saved) -> str:
        """Return the text of a group's tokens, or nothing unless it comes from a stored run."""
        if (run_id := group.get("run_id")) not in self.runs:
            return ""
        if run_id not in self._spellings:
            dumped = stored_token_bytes(self._state_dir, run_id)
            self._spellings[run_id] = stored_vocabulary.load(dumped) if dumped else []
        ids = (s["token_ids"] for rollout in group["rollouts"] for s in rollout["sequences"])
        return "".join(
            "".join(stored_vocabulary.texts(each, self._spellings[run_id])) for each in ids
        )

    def _read_source(self, source: str) -> Iterator[tuple[str, Any]]:
        """Yield each unvalidated group of a source, after its location for error messages."""
        if source in self.dropped:
            yield from self._read_dropped(source.removesuffix(DROPPED))
            return
        if source in self.runs:
            run: dict[str, Any] = dict(self.runs[source])
            run["dropped"] = run["dropped"] | dict.fromkeys(_HARMLESS_DROPS, 0)
            for group in (groups := StoredGroups(self._state_dir, source)):
                yield f"Run {source}, seq {group['seq']},", group
            run["pruned"] = groups.pruned  # A service may have pruned since we read the status.
            self.notes += [*groups.notes, *_gap_notes(f"Run {source}", run)]
            return
        dropped: Counter[str] = Counter()
        for number, text in _read_lines(Path(source)):
            where = f"{source}, line {number},"
            try:
                line = orjson.loads(text)
            except orjson.JSONDecodeError as error:
                near = text[max(0, error.pos - 15) : error.pos + 15].strip()
                problem = f"It is not one complete JSON value, near {near!r}."
                fix = (
                    _FILE_ADVICE
                    if text.endswith("\n")
                    else "If its writer was killed, delete the line."
                )
                raise _not_a_group(where, problem, fix) from None
            if not isinstance(line, dict) or "rollouts" in line or "type" not in line:
                yield where, line
            elif line["type"] == "group":
                raise _not_a_group(where, "The key 'rollouts' is required.")
            elif line["type"] == "end":
                self.notes += _gap_notes(f"The run in {source}", line)
            elif line["type"] == "dropped":
                dropped[str(line.get("reason"))] += 1
                if line.get("message") and len(self.notes) < MAX_NOTES:
                    self.notes.append(str(line["message"]))
        self.notes += _gap_notes(f"The run in {source}", {"dropped": dropped})

    def _read_dropped(self, run_id: str) -> Iterator[tuple[str, Any]]:
        kept, total = 0, dropped_groups.count(self.runs[run_id]["dropped"])
        for group in latest_dropped_groups(self._state_dir, run_id):
            kept += 1
            yield f"{run_id}{DROPPED}", group
        self.notes.append(
            f"{run_id}{DROPPED} has the latest {kept} of the {max(total, kept)} groups that "
            "drop_zero_variance dropped, which are no fair sample of the run's tasks."
        )

    def _validate(self, line: Any, where: str) -> Saved:
        try:
            group: Saved = dict(self._validate_schema(line))
        except ValidationError as error:
            raise _not_a_group(where, describe(error.errors())) from None
        leaves = {node["rollout"] for node in (group.get("tree") or {"nodes": ()})["nodes"]}
        if not leaves <= {None, *range(len(group["rollouts"]))}:
            raise _not_a_group(where, "Its tree names a rollout that it does not have.")
        for rollout in group["rollouts"]:
            if rollout["stop_reason"] == StopReason.FAILED and not rollout["failure"]:
                rollout["failure"] = {
                    "kind": FailureKind.UNKNOWN.value,
                    "message": "No cause was recorded.",
                }
            for sequence in rollout["sequences"]:
                arrays = sequence.keys() & {
                    "token_ids",
                    "loss_mask",
                    "logprobs",
                    "teacher_logprobs",
                }
                if len({len(sequence[key]) for key in arrays}) > 1:
                    problem = "A sequence's token_ids, loss_mask and logprobs differ in length."
                    raise _not_a_group(where, problem)
        return group


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError as error:
        raise GymError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _not_a_group(where: str, problem: str, fix: str = _FILE_ADVICE) -> BadRequest:
    return BadRequest(f"{where} is not a group of rollouts. {problem} {fix}")


def _is_new(group: Saved, where: str, seen: sqlite3.Connection) -> bool:
    """Return False for a repeated group, as when a stream was read twice.

    A repeat with other rewards is an error, because a rescored group must not pass for its
    original.
    """
    if not (name := group.get("group_id")):
        return True
    outcomes = [(r["reward"], bool(r["failure"]), *r["rewards"].items()) for r in group["rollouts"]]
    scores = hash((group["env"], group["split"], group["task_id"], *map(frozenset, outcomes)))
    if seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (name, scores)).rowcount:
        return True
    if seen.execute("SELECT scores FROM seen WHERE id = ?", (name,)).fetchone() != (scores,):
        raise BadRequest(
            f"{where} has group {name} again, with another task or other rewards. Give only one "
            "version of a run. To compare two, use `gym report NEW --baseline OLD`."
        )
    return False


def _gap_notes(name: str, run: Mapping[str, Any]) -> Iterator[str]:
    """Yield a note for each reason why the groups are not all that the run was meant to sample."""
    if (status := run.get("status", "done")) != "done":
        cause = f" Its error: {run['error']}" if run.get("error") else ""
        yield f"{name} is not complete: its status is {status}.{cause}"
    if run.get("settings", {}).get("curriculum"):
        yield f"{name} chose its tasks by their results, so they are no fair sample."
    if run.get("pruned"):
        yield f"{name} was pruned: its groups up to seq {run['pruned']} are gone, and not included."
    if dropped := {reason: n for reason, n in (run.get("dropped") or {}).items() if n}:
        reasons = ", ".join(f"{reason} {count}" for reason, count in dropped.items())
        yield f"{name} dropped groups ({reasons}), so the rest is no fair sample of its tasks."


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield a file's numbered lines, even if it is gzipped or was saved by a Windows program."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            with io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig") as text:
                yield from ((number, line) for number, line in enumerate(text, 1) if line.strip())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadRequest(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise GymError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise BadRequest(f"{path} is not UTF-8 text. {_FILE_ADVICE} Save it as UTF-8.") from None
