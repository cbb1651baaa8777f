"""How a task is graded. This is copied into each task's `evaluation.py`."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from appworld.common.utils import answer_to_text

Row = dict[str, Any]


class Changes:
    """What an episode did to the databases, by model name. A new one is what doing nothing does."""

    def __init__(self) -> None:
        self.new: dict[str, list[Row]] = {}
        self.gone: dict[str, list[Row]] = {}
        self.edits: dict[str, list[Row]] = {}
        """Each holds a row's id and the new values of the columns that changed."""

    def added(self, model: str, *columns: str) -> list[list[Any]]:
        return [[row[column] for column in columns] for row in self.new.get(model, [])]

    def removed(self, model: str, *columns: str) -> list[list[Any]]:
        return [[row[column] for column in columns] for row in self.gone.get(model, [])]

    def updated(self, model: str, column: str) -> list[list[Any]]:
        """The id and the new value of each row in which this column changed."""
        return [[row["id"], row[column]] for row in self.edits.get(model, []) if column in row]

    def kinds(self) -> set[str]:
        """Name the changes: `+app.Model` was added, `-app.Model` removed, `app.Model.x` updated."""
        kinds = {f"+{model}" for model, rows in self.new.items() if rows}
        kinds |= {f"-{model}" for model, rows in self.gone.items() if rows}
        for model, rows in self.edits.items():
            kinds |= {f"{model}.{column}" for row in rows for column in row if column != "id"}
        return kinds


class Outcome(NamedTuple):
    """How an episode ended. The defaults are those of an agent that did nothing."""

    changes: Changes
    status: str | None = None
    answer: Any = None


class Check(NamedTuple):
    """One of a task's tests: two collections must hold the same items, in any order."""

    requirement: str
    found: Sequence[Any]
    wanted: Sequence[Any]

    def holds(self) -> bool:
        return Counter(map(json.dumps, self.found)) == Counter(map(json.dumps, self.wanted))


Judge = Callable[[Changes, dict[str, Any]], Iterable[Check]]


def no_checks(changes: Changes, expected: dict[str, Any]) -> Iterable[Check]:
    """The judge of a question, which asks for no change."""
    return []


def all_checks(judge: Judge, outcome: Outcome, private: dict[str, Any], answer: Any) -> list[Check]:
    """A scenario's own checks, then those that every task has."""
    checks = list(judge(outcome.changes, private["expected"]))
    if answer is None:
        # Tied to the work, or an agent would earn progress by calling complete_task at once.
        reported = outcome.status == "success" and all(check.holds() for check in checks)
        checks.append(Check("the work is done and reported as done", [reported], [True]))
    answers = [answer_to_text(outcome.answer)], [answer_to_text(answer)]
    checks.append(
        Check("no answer is given" if answer is None else "the answer is right", *answers)
    )
    collateral = sorted(outcome.changes.kinds() - set(private["may_change"]))
    return [*checks, Check("nothing else changed", collateral, [])]


def read_outcome(models: Any) -> Outcome:
    """Compare AppWorld's start and end databases."""
    changes = Changes()
    for model in sorted(models.changed_model_names()):
        added, updated, removed = models.changed_records(model)
        changes.new[model] = [record.to_dict() for record in added]
        changes.gone[model] = [record.to_dict() for record in removed]
        changes.edits[model] = []
        for record in updated:
            # A row's hash can differ after a change was undone, so its columns decide.
            columns = ["id", *models.changed_field_names(model, record.id)]
            changes.edits[model].append(record.to_dict(columns))
    # Read last: this also leaves the apps on the end databases, where the episode goes on.
    task = models.end.supervisor.Task.first()
    return Outcome(changes, task.status, json.loads(task.answer) if task.status else None)
