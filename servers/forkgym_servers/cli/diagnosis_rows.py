"""Words a report's diagnosis as the rows of tables on the terminal."""

from collections.abc import Iterator
from typing import Any

Row = tuple[str, Any]

RUN_PARTS = {
    "sampling": "sampling",
    "trainer": "waiting for the trainer",
    "evaluations": "waiting for evaluations",
    "teacher": "waiting for the teacher",
    "other": "other",
}


def zero_reward_rows(summary: dict[str, Any]) -> Iterator[Row]:
    if not (zeros := summary.get("zero_rewards")):
        return
    rewarded = zeros["scored"] - zeros["rollouts"]

    def in_others(row: dict[str, Any]) -> str | None:
        if not rewarded or row.get("cause") == "unexplained":
            return None
        return f"This was so in {row['rewarded']} of the {rewarded} rollouts with a reward."

    if zeros["rollouts"]:
        yield "zero reward", f"{zeros['rollouts']} of {zeros['scored']} scored rollouts"
    for row in zeros["causes"]:
        yield row["cause"], _entry(f"{row['rollouts']} {row['what']}.", row, in_others(row))
    for row in zeros["errors"]:
        yield f"error in {row['rollouts']}", _entry(row["message"], row, in_others(row))
    for row in summary["failure_causes"]:
        yield f"failed {row['rollouts']} times", _entry(row["message"], row, None)


def time_rows(time: dict[str, Any] | None) -> Iterator[Row]:
    if not time:
        yield "not known", "These rollouts did not record their time."
        return
    yield "finding", f"{time['finding']} {time['advice']}"
    total = sum(time["seconds"].values())
    for part, seconds in time["seconds"].items():
        yield part, _share(seconds, total)
        if part != "environment":
            continue
        for tool in time["tools"]:
            steps = f"{tool['steps']} steps, of which the longest took {_duration(tool['max'])}"
            yield f"  {tool['label']}"[:40], f"{_share(tool['seconds'], total)} in {steps}"
        if time["scoring"]:
            yield "  closing and scoring", _share(time["scoring"], total)
    yield from (("not known", sentence) for sentence in time["unknown"])


def run_time_rows(run: dict[str, Any]) -> Iterator[Row]:
    seconds = run["seconds"]
    yield "finding" if seconds else "not known", " ".join(run["findings"])
    if seconds:
        parts = {label: seconds[part] for part, label in RUN_PARTS.items() if part in seconds}
        total = sum(parts.values())
        yield from ((label, _share(spent, total)) for label, spent in parts.items())
        idle = seconds["engines_idle"]
        yield "engines idle", "not known" if idle is None else _share(idle, total)


def _entry(head: str, row: dict[str, Any], contrast: str | None) -> str:
    example = row["example"]
    group = f" of group {example['group_id']}" if example["group_id"] else ""
    where = f"Example: member {example['member']}{group}, task {example['task_id']}."
    return "\n".join(filter(None, (head, contrast, row["advice"], where)))


def _share(seconds: float, total: float) -> str:
    return f"{_duration(seconds)} ({seconds / total:.0%})"


def _duration(seconds: float) -> str:
    for start, size, unit in ((7200, 3600, "h"), (120, 60, "min"), (1, 1, "s")):
        if seconds >= start:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.1f} ms"
