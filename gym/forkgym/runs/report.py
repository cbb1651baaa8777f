"""Summaries of groups, one for each environment and split."""

from __future__ import annotations

import codecs
import contextlib
import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError

from forkgym.errors import BadRequest, GymError
from forkgym.hosting.discovery import installed
from forkgym.validation import describe


class _Sequence(BaseModel):
    loss_mask: list[int]


class _Rollout(BaseModel):
    reward: float
    rewards: dict[str, float]
    stop_reason: str
    failure: dict[str, str] | None
    incidents: dict[str, int] = {}
    messages: list[dict[str, Any]]
    sequences: list[_Sequence]


class _Group(BaseModel):
    group_id: str | None = None
    env: str
    split: str
    task_id: str
    rollouts: list[_Rollout]


@dataclass
class _Tally:
    rewards: dict[str, list[dict[str, float] | None]] = field(default_factory=dict)
    totals: list[float] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)
    stop_reasons: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    incidents: Counter[str] = field(default_factory=Counter)
    sampled_tokens: int = 0


class Report:
    """Failed rollouts are counted, and stay out of every mean."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
        self._seen: set[str | None] = set()

    def add(self, line: Any) -> None:
        group = _Group.model_validate(line)
        if group.group_id and group.group_id in self._seen:  # As in a stream that was read twice.
            return
        self._seen.add(group.group_id)
        tally = self._tallies[group.env, group.split]
        for rollout in group.rollouts:
            rewards = None if rollout.failure else rollout.rewards
            tally.rewards.setdefault(group.task_id, []).append(rewards)
            tally.stop_reasons[rollout.stop_reason] += 1
            tally.incidents.update(rollout.incidents)
            if rollout.failure:
                tally.failures[rollout.failure.get("message", "")] += 1
                continue
            tally.totals.append(rollout.reward)
            tally.turns.append(sum(m.get("role") == "assistant" for m in rollout.messages))
            tally.sampled_tokens += sum(sum(sequence.loss_mask) for sequence in rollout.sequences)

    def add_file(self, path: Path) -> None:
        """Add the groups in what `gym rollout --out` wrote, or in a saved stream."""
        for number, text in _lines(path):
            try:
                line = orjson.loads(text)
                if not isinstance(line, dict) or line.get("type", "group") == "group":
                    self.add(line)
            except (orjson.JSONDecodeError, ValidationError) as error:
                problem = describe(error.errors()) if isinstance(error, ValidationError) else ""
                raise BadRequest(
                    f"{path}, line {number}, is not a group of rollouts. "
                    f"{problem or 'It is not one complete JSON value.'} "
                    "Give a file that `gym rollout --out` wrote, one group a line."
                ) from None

    def summaries(self) -> list[dict[str, Any]]:
        return [_summary(env, split, tally) for (env, split), tally in self._tallies.items()]


def _summary(env: str, split: str, tally: _Tally) -> dict[str, Any]:
    scored = [rewards for task in tally.rewards.values() for rewards in task if rewards is not None]
    keys = dict.fromkeys(key for rewards in scored for key in rewards)
    own = {}
    if entry_point := installed().get(env):
        with contextlib.suppress(ImportError):
            own = dict(entry_point.load().summarize(split, tally.rewards))
    return {
        "env": env,
        "split": split,
        "tasks": len(tally.rewards),
        "rollouts": tally.stop_reasons.total(),
        "failed": tally.failures.total(),
        "reward": fmean(tally.totals) if scored else None,
        "rewards": {key: fmean(r[key] for r in scored if key in r) for key in keys},
        "turns": fmean(tally.turns) if scored else None,
        "sampled_tokens": tally.sampled_tokens,
        "stop_reasons": dict(tally.stop_reasons.most_common()),
        "incidents": dict(tally.incidents.most_common()),
        "failures": dict(tally.failures.most_common(5)),
        "metrics": own,
    }


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, also of a file that a Windows shell or editor has saved."""
    try:
        with path.open("rb") as file:
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig")
            yield from ((number, line) for number, line in enumerate(text, 1) if line.strip())
    except OSError as error:
        raise GymError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise BadRequest(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
