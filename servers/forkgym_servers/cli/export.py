"""Implements `gym export`, which converts saved groups for other tools."""

import contextlib
import enum
import itertools
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from forkgym.analysis.export.atomic_files import check_not_a_source, write_lines
from forkgym.analysis.export.image_column import all_in_one_form, in_trl_vision_form
from forkgym.analysis.export.parquet import write_parquet
from forkgym.analysis.export.preference_pairs import PreferenceRows, in_swift_vision_form
from forkgym.analysis.export.rollout_rows import RolloutRows
from forkgym.analysis.export.webdataset import INDEX, write_shards
from forkgym.analysis.saved_groups import SavedGroups
from forkgym.episodes.environment_discovery import FILE_SPEC, installed
from forkgym.errors import BadRequest
from forkgym_servers.cli.output_and_signals import messages
from forkgym_servers.cli.saved_group_inputs import Sources, check_finite, list_runs, mention_gaps
from forkgym_servers.cli.settings_flags import with_settings
from forkgym_servers.settings import Settings

SHARD_SIZE = 256


class ExportFormat(enum.StrEnum):
    JSONL = "jsonl"
    PARQUET = "parquet"
    WEBDATASET = "webdataset"
    SFT = "sft"
    DPO = "dpo"
    SWIFT = "swift"
    GROUPS = "groups"


PAIR_FORMATS = (ExportFormat.DPO, ExportFormat.SWIFT)
REPLAY_SETTINGS = ("option", "cache_dir", "code_timeout", "code_memory", "concurrency")


def _check_format(value: str | None) -> str | None:
    """Accept one of our formats in any case, or anything that names an environment."""
    if value is None or value in installed() or "=" in value or FILE_SPEC.fullmatch(value):
        return value
    if value.lower() not in (*ExportFormat, *installed()):
        names = ", ".join(ExportFormat)
        raise typer.BadParameter(f"{value!r:.60} is not one of {names}, nor an environment.")
    return value.lower()


@with_settings("state_dir", "model_format", *REPLAY_SETTINGS)
def export(
    sources: Sources = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Write to this file, or to this folder for shards or a submission."
        ),
    ] = None,
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format",
            callback=_check_format,
            metavar="NAME",
            help="Write this format. By default, the ending of --out decides. "
            f"One of {', '.join(ExportFormat)}. Name an environment such as appworld to replay "
            "the rollouts and write a submission to its leaderboard.",
        ),
    ] = None,
    min_reward: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            callback=check_finite,
            help="Write only the rollouts that earned at least this reward. By default, sft "
            "writes the solved rollouts and other formats write all.",
        ),
    ] = None,
    keep_failed: Annotated[
        bool,
        typer.Option(
            "--keep-failed",
            help="Also write the rollouts that failed. In a submission, write a task that has no "
            "usable rollout as not attempted.",
        ),
    ] = False,
    shard_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"With webdataset, put this many groups in a shard. Default: {SHARD_SIZE}.",
        ),
    ] = None,
    value_gap: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="N",
            callback=check_finite,
            help="With dpo or swift, write a pair only if its gap, the better reply's lead in "
            "expected reward, is at least this. By default, the run's own value_gap applies.",
        ),
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Write rollouts as JSONL, Parquet, shards, conversations, pairs or a leaderboard's folder.

    The format swift writes a model's thinking in the way that --model-format names. A leaderboard's
    folder is made by replaying the episodes, so it takes the settings of their environment too.
    """
    if not sources:
        if out:
            raise BadRequest("Name a file or run to export. `gym report` lists the stored runs.")
        list_runs(settings.runtime.state_dir)
        return
    if out is None:
        raise BadRequest("Say where to write, as in --out rollouts.parquet.")
    if format_name and format_name not in [*ExportFormat]:
        if shard_size or min_reward is not None or value_gap is not None:
            raise BadRequest(
                "A submission has every task. Leave out --min-reward, --shard-size and --value-gap."
            )
        from forkgym_servers.cli.export_submission import export_submission

        groups = SavedGroups(sources, settings.runtime.state_dir)
        with _exiting_cleanly_on_sigterm():
            export_submission(format_name, groups, out, keep_failed, settings)
        mention_gaps(groups)
        return
    form = _choose_format(ExportFormat(format_name) if format_name else None, out)
    if keep_failed and (form is ExportFormat.SFT or min_reward is not None):
        raise BadRequest("A failed rollout has no reward to filter by. Leave out --keep-failed.")
    if form is ExportFormat.GROUPS and min_reward is not None:
        raise BadRequest("--format groups writes whole groups. Leave out --min-reward.")
    if shard_size and form is not ExportFormat.WEBDATASET:
        raise BadRequest("--shard-size is for --format webdataset. Leave it out.")
    if form in PAIR_FORMATS and (keep_failed or min_reward is not None):
        raise BadRequest(
            "Pairs are chosen by --value-gap. Leave out --keep-failed and --min-reward."
        )
    if value_gap is not None and form not in PAIR_FORMATS:
        raise BadRequest("--value-gap is for --format dpo and swift. Leave it out.")
    groups = SavedGroups(sources, settings.runtime.state_dir)
    check_not_a_source(out, groups.files)
    rows = RolloutRows(form is ExportFormat.SFT, min_reward, keep_failed)
    pairs = PreferenceRows(form is ExportFormat.SWIFT, value_gap, settings.inference.model_format)
    with _exiting_cleanly_on_sigterm():
        if form is ExportFormat.GROUPS:
            write_lines(groups, out)
        elif form in PAIR_FORMATS:
            vision_form = in_swift_vision_form if pairs.swift else in_trl_vision_form
            write_lines(all_in_one_form(pairs.rows(groups), vision_form, out), out)
        elif form is ExportFormat.WEBDATASET:
            write_shards(rows.by_group(groups), out, shard_size or SHARD_SIZE)
            out /= INDEX
        else:
            as_parquet = form is ExportFormat.PARQUET or out.suffix.lower() == ".parquet"
            write = write_parquet if as_parquet else write_lines
            flat = itertools.chain.from_iterable(rows.by_group(groups))
            write(all_in_one_form(flat, in_trl_vision_form, out) if rows.sft else flat, out)
    if form in PAIR_FORMATS:
        left_out = f" Left out: {pairs.without_tree} groups with no tree." * bool(
            pairs.without_tree
        )
        messages.print(f"Wrote {pairs.written} pairs to {out}.{left_out}")
    else:
        _print_what_was_written(rows, out)
    mention_gaps(groups)


@contextlib.contextmanager
def _exiting_cleanly_on_sigterm() -> Iterator[None]:
    """Exit cleanly on SIGTERM, so that no unfinished file of many gigabytes is left behind."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _choose_format(asked: ExportFormat | None, out: Path) -> ExportFormat:
    """Return the format to write, and refuse one that contradicts the ending of `out`."""
    ending = out.suffix.lower()
    implied = {".jsonl": ExportFormat.JSONL, ".parquet": ExportFormat.PARQUET}.get(ending)
    if not (form := asked or implied):
        raise BadRequest(
            f"The name {out} does not tell the format. Give --format {'|'.join(ExportFormat)}."
        )
    only_lines = form in (ExportFormat.GROUPS, *PAIR_FORMATS)
    fits = (
        implied in (None, form) or form is ExportFormat.SFT or (only_lines and ending == ".jsonl")
    )
    if not fits or ending in (".gz", ".zst", ".tar", ".csv"):
        what = "a folder" if form is ExportFormat.WEBDATASET else f"no {ending} file"
        raise BadRequest(f"--format {form} writes {what}. Give --out another ending.")
    return form


def _print_what_was_written(rows: RolloutRows, out: Path) -> None:
    left_out = f" Left out: {rows.omissions()}." if rows.left_out else ""
    what = f"{rows.written} rollouts" if rows.written else "the groups"
    messages.print(f"Wrote {what} to {out}.{left_out}")
    if rows.changed_tools:
        messages.print(
            f"In {rows.changed_tools} of them the tools changed, and `tools` holds the last list. "
            "Their earlier replies were written for other tools, so check them before you train.",
            style="yellow",
        )
    if rows.lack_tools:
        messages.print(
            f"{rows.lack_tools} of them call tools whose schemas were not recorded. Give your "
            "trainer the environment's `tools`, from GET /v1/envs.",
            style="yellow",
        )
