"""Prints the results of `gym check`, as text while it works or as JSON at the end."""

from __future__ import annotations

import dataclasses
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from rich.text import Text

from forkgym.checking.all_checks import AUDIT, Verdict
from forkgym.checking.dataset_grading_audit import Audit, AuditedRow
from forkgym.checking.environment_under_test import EnvironmentUnderTest
from forkgym.checking.runner import Result
from forkgym_servers.cli.output_and_signals import results

STYLES = {"ok": "green", "FAIL": "bold red", "warn": "yellow", "skip": "dim"}
VERDICT_WORDS = {"ok": "passed", "FAIL": "failed", "warn": "warned", "skip": "skipped"}
AUDIT_CLAIM = "Each row's solution scores 1, and its wrong solutions and an empty reply do not."
MAX_LISTED = 200
MAX_EXAMPLES = 3
NO_SOLUTION = (
    "Nothing shows that these rows can be won. Give each a reference answer or program, and have "
    "the environment's solution(task) return it."
)


def tally(verdicts: Iterable[str]) -> str:
    """Return a sentence that says how many checks had each verdict."""
    counts = Counter(verdicts)
    return ", ".join(f"{counts[v]} {VERDICT_WORDS[v]}" for v in VERDICT_WORDS if v in counts) + "."


class CheckReport:
    """This report collects the checks' results, and prints each at once unless it is quiet."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._results: list[Result] = []
        self._audit: Audit | None = None

    @property
    def passed(self) -> bool:
        return all(result.verdict != "FAIL" for result in self._results)

    def begin(self, subject: EnvironmentUnderTest) -> None:
        self._subject = subject
        tried = f"{len(subject.tasks)} of {len(subject.listed):,} tasks of {subject.split}"
        self._print(f"Checking {subject.env.name} on {tried}.")

    def add(self, result: Result) -> None:
        self._add_heading(result)
        if result.verdict in ("FAIL", "warn"):
            self._print_indented(f"{result.detail}\nFix: {result.fix}")
        elif result.verdict == "ok" and result.detail:
            self._print_indented(result.detail)

    def skip_audit(self, reason: str) -> None:
        self.add(Result(AUDIT, AUDIT_CLAIM, "skip", reason))

    def add_audit(self, audit: Audit) -> None:
        """Add the audit's verdict, and list the untrusted rows under the fix that they need."""
        self._audit = audit
        verdict: Verdict = "FAIL" if audit.untrusted else "warn" if audit.without_solution else "ok"
        summary = self._summary(audit)
        self._add_heading(Result(AUDIT, AUDIT_CLAIM, verdict, summary))
        self._print_indented(summary)
        by_fix: dict[str, list[str]] = defaultdict(list)
        for row in audit.untrusted[:MAX_LISTED]:
            # One cause often spoils all of a row's episodes, so each is shown once.
            for fix, detail in {f.fix: f.detail for f in reversed(row.findings)}.items():
                by_fix[fix].append(f"{self._row_name(row)}: {detail}")
        for fix, lines in by_fix.items():
            self._print_indented("\n".join([*lines, f"Fix: {fix}"]))
        if (more := len(audit.untrusted) - MAX_LISTED) > 0:
            self._print_indented(f"{more:,} more cannot be trusted. --json lists them all.")
        if examples := audit.without_solution[:MAX_EXAMPLES]:
            names = "; ".join(map(self._row_name, examples))
            self._print_indented(f"Rows without a solution include: {names}.\nFix: {NO_SOLUTION}")

    def finish(self) -> None:
        """Print how many checks had each verdict."""
        self._print(tally(result.verdict for result in self._results))

    def as_json(self) -> dict[str, Any]:
        checks = [
            dataclasses.asdict(r) | {"verdict": VERDICT_WORDS[r.verdict]} for r in self._results
        ]
        return {
            "env": self._subject.env.name,
            "split": self._subject.split,
            "passed": self.passed,
            "checks": checks,
            "rows": self._audit and self._audit_as_json(self._audit),
        }

    def _audit_as_json(self, audit: Audit) -> dict[str, Any]:
        def entry(row: AuditedRow) -> dict[str, Any]:
            file, place = self._subject.places.get(row.task_id, (None, None))
            return {"id": row.task_id, "file": file, "place": place}

        return {
            "loaded": len(self._subject.listed),
            "left_out": [
                {"file": bad.file, "place": bad.place, "problem": bad.problem}
                for bad in self._subject.left_out
            ],
            "audited": len(audit.rows),
            "trusted": len(audit.trusted),
            "without_wrong_solutions": audit.without_wrong_solutions,
            "without_solution": list(map(entry, audit.without_solution)),
            "untrusted": [
                entry(row) | {"findings": list(map(dataclasses.asdict, row.findings))}
                for row in audit.untrusted
            ],
        }

    def _summary(self, audit: Audit) -> str:
        subject = self._subject
        sentences = [
            f"Played {len(audit.rows):,} of {len(subject.listed):,} rows: {len(audit.trusted):,} "
            f"passed, {len(audit.untrusted):,} cannot be trusted, and "
            f"{len(audit.without_solution):,} could be audited only in part, for lack of a "
            "solution."
        ]
        if untested := audit.without_wrong_solutions:
            sentences.append(
                f"wrong_solutions() gave nothing for {untested:,} of those that passed, so a "
                "grader that accepts too much would go unnoticed there."
            )
        if subject.left_out:
            sentences.append(f"Bad rows that were left out at loading: {len(subject.left_out):,}.")
        if others := [name for name in subject.env.splits if name != subject.split]:
            sentences.append(f"Audit the other splits ({', '.join(others)}) with --split.")
        return "\n".join(sentences)

    def _row_name(self, row: AuditedRow) -> str:
        """Name a row by its file and place if it has them, and by its id."""
        place = self._subject.places.get(row.task_id)
        return f"{', '.join(place)}, id {row.task_id!r}" if place else f"Task {row.task_id!r}"

    def _add_heading(self, result: Result) -> None:
        self._results.append(result)
        verdict = result.verdict
        line = f"  {result.name:<18} {result.detail if verdict == 'skip' else result.claim}"
        self._print(Text.assemble((f"{verdict:<4}", STYLES[verdict]), line))

    def _print_indented(self, text: str) -> None:
        self._print(textwrap.indent(text.encode(errors="replace").decode(), " " * 6))

    def _print(self, text: str | Text) -> None:
        if not self._quiet:
            results.print(text, soft_wrap=True)
