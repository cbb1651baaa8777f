"""Implements `gym export` for a format that an environment defines, by replaying the rollouts."""

from __future__ import annotations

import json
from pathlib import Path

from forkgym.analysis.export.atomic_files import new_folder
from forkgym.analysis.export.one_attempt_per_task import SingleAttempts
from forkgym.analysis.export.submission import Submission
from forkgym.analysis.export.submission_format import SubmissionFormat
from forkgym.analysis.saved_groups import SavedGroups
from forkgym.backend import backend_of
from forkgym.episodes.environment_discovery import find
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.errors import BadRequest
from forkgym_servers.cli.output_and_signals import messages, results, run_to_end
from forkgym_servers.cli.replay_support import ProgressLines, running_environment
from forkgym_servers.settings import Settings
from forkgym_servers.setup_from_settings import load_environments


def export_submission(
    spec: str, groups: SavedGroups, out: Path, keep_failed: bool, settings: Settings
) -> None:
    """Write the folder `out` in the format of the environment `spec`, and print its scores."""
    found = find(spec)
    form = found.cls.submission_format
    if form is None:
        raise BadRequest(
            f"The environment {found.name} has no format of its own. `gym export --help` lists the "
            "formats."
        )
    if not isinstance(form, SubmissionFormat):
        raise BadRequest(
            f"The submission_format of {found.name} must be an object with options, ranked_splits, "
            "check_folder and files."
        )
    if not backend_of(found.cls):
        raise BadRequest(
            f"The environment {found.name} has no backend, which its submission_format needs. Set "
            "`backend` on its class."
        )
    attempts = SingleAttempts(groups)
    if attempts.env != found.name:
        raise BadRequest(
            f"These groups are of {attempts.env}, not of {found.name}. Give --format the "
            f"environment as the run was given it: a name, a file, or {attempts.env}=NAME."
        )
    notes = form.check_folder(out, attempts.split)
    options = [f"{name}={json.dumps(value)}" for name, value in form.options.items()]
    settings = settings.replace(option=[*settings.runtime.option, *options])
    (env,) = load_environments([spec], settings).values()
    submission = Submission(
        env=env,
        form=form,
        pool=EpisodeRegistry(settings.runtime),
        attempts=attempts,
        concurrency=settings.plan.concurrency,
        keep_failed=keep_failed,
    )
    with new_folder(out) as draft:
        run_to_end(_write(submission, draft))
    (summary,) = submission.report.summaries()
    messages.print(f"Wrote {summary['tasks']} tasks of {attempts.split} to {out}.")
    for name, value in summary["metrics"].items():
        results.print(f"{name}: {value}", soft_wrap=True)
    for note in (*submission.notes(), *notes):
        messages.print(note, style="yellow")


async def _write(submission: Submission, folder: Path) -> None:
    async with running_environment(submission.env, submission.attempts.split):
        await submission.write(folder, ProgressLines("tasks").show)
