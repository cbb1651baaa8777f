"""Prints a report's summaries and comparisons as tables on the terminal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.table import Table

from forkgym_servers.cli.diagnosis_rows import Row, run_time_rows, time_rows, zero_reward_rows
from forkgym_servers.cli.output_and_signals import results

SHOWN_TASKS = 5
SHOWN_VERSIONS = 12
# A shorter model time means that the reference played. Its row would show only zeros.
MIN_MODEL_SECONDS = 0.005

ALL_REWARDED = (
    "Every scored rollout earned a reward. The tasks may be too easy, or the rollouts of a group "
    "too much alike. Try harder tasks, or raise temperature or group_size."
)


def show_summaries(summaries: list[dict[str, Any]], *, brief: bool = False) -> None:
    """Print each summary. With `brief`, say where the time went in only its first row."""
    for summary in summaries:
        env, split = summary["env"], f"split {summary['split']}"
        if summary["groups"]:
            _show_summary(env, split, summary)
        if middle := summary["from_middle"]:
            _show_summary(env, f"{split}, begun in the middle of an episode", middle)
        if "time" in summary:
            rows = [*time_rows(summary["time"])][: 1 if brief else None]
            _print_table(env, f"{split}: where the rollouts' time went", rows)


def _show_summary(env: str, subtitle: str, summary: dict[str, Any]) -> None:
    _print_table(env, subtitle, _summary_rows(summary))
    _show_zero_rewards(env, subtitle, summary)


def _show_zero_rewards(env: str, subtitle: str, summary: dict[str, Any]) -> None:
    if rows := [*zero_reward_rows(summary)]:
        _print_table(env, f"{subtitle}: why rollouts earned nothing", rows)


def show_dropped(dropped: dict[str, Any], *, with_time: bool) -> None:
    """Print the diagnosis of a run's latest dropped groups."""
    for summary in dropped["summaries"]:
        env, subtitle = summary["env"], f"split {summary['split']}, in dropped groups"
        _show_zero_rewards(env, subtitle, summary)
        if middle := summary["from_middle"]:
            _show_zero_rewards(env, f"{subtitle} that began in the middle", middle)
        zeros = [part["zero_rewards"] for part in (summary, middle) if part]
        if sum(each["scored"] for each in zeros) and not any(each["rollouts"] for each in zeros):
            _print_table(env, subtitle, [("finding", ALL_REWARDED)])
        if with_time:
            rows = time_rows(summary["time"])
            _print_table(env, f"{subtitle}: where the rollouts' time went", rows)


def show_run_time(run: dict[str, Any], *, brief: bool = False) -> None:
    rows = [*run_time_rows(run)][: 1 if brief else None]
    _print_table("run", f"{run['run_id']}: where its time went", rows)


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        results.print(printable(note), style="yellow", soft_wrap=True)


def show_comparisons(comparisons: list[dict[str, Any]], summaries: list[dict[str, Any]]) -> None:
    prompts = {(each["env"], each["split"]): each["prompts"] for each in summaries}
    for comparison in comparisons:
        env, split = comparison["env"], comparison["split"]
        rows = _comparison_rows(comparison, prompts[env, split])
        _print_table(env, f"split {split}, against the baseline", rows)


def _summary_rows(summary: dict[str, Any]) -> Iterator[Row]:
    yield from ((key, summary[key]) for key in ("tasks", "rollouts", "failed"))
    if skipped := summary["skipped_rows"]:
        yield "skipped rows", f"{skipped} left out of the data by --skip-bad-rows"
    if given := summary.get("prefix_turns"):
        yield "given turns", _format_spread(given, "{:.0f}", mean="{:.1f}")
    if summary["reward"] is not None:
        mixed = "  of several weight versions together" * summary["mixes_versions"]
        mean = _with_interval(summary["reward"], summary["reward_interval"])
        if not summary["reward_interval"] and summary["tasks"] - len(summary["never_scored"]) > 1:
            mean += "  (for an interval, give `gym report` the --reward-range)"
        yield "mean reward", mean + mixed
    if summary["mixes_versions"]:
        yield from _version_rows("version", summary["versions"], _reward_of_version)
    yield from summary["rewards"].items()
    yield "turn rewards per rollout", summary["turn_rewards"]
    for role, of in summary["roles"].items():
        reward = "" if of["reward"] is None else f", mean reward {of['reward']:.3f}"
        yield f"role {role}", f"{of['agents']} agents{reward}"
    for name in ("pass", "majority"):
        for k, at in summary[f"{name}_at"].items():
            if at["value"] is None:
                yield f"{name}@{k}", f"no group has {k} scored rollouts"
            else:
                only = f"  (of the {at['tasks']} tasks with enough scored rollouts)"
                yield f"{name}@{k}", f"{at['value']:.3f}{only * (at['tasks'] < summary['tasks'])}"
    for key in ("always_solved", "never_solved", "never_scored"):
        yield key.replace("_", " "), _count_with_examples(summary[key], summary["prompts"])
    if flat := summary["groups_without_variance"]:
        yield "no variance", f"{flat} of {summary['groups']} groups"
    if masked := summary["masked"]:
        yield "masked", f"{masked} truncated rollouts are scored, but not trained on"
    yield "total sampled tokens", summary["total_sampled_tokens"] or None
    for name, spread in summary["lengths"].items():
        yield name.replace("_", " "), _format_spread(spread, "{:.0f}", mean="{:.1f}")
    for name, spread in summary["timings"].items():
        label = "env time" if name == "environment" else f"{name} time"
        if name != "model" or spread["max"] >= MIN_MODEL_SECONDS:
            yield label, _format_spread(spread, "{:.2f} s")
    yield "stop reasons", _format_counts(summary["stop_reasons"])
    if cut_off := summary["cut_off"]:
        yield "cut off", f"{cut_off} replies reached a limit of tokens"
    yield "incidents", _format_counts(summary["incidents"])
    yield "failure kinds", _format_counts(summary["failure_kinds"])
    for cause, count in () if "failure_causes" in summary else summary["failures"].items():
        yield f"failed {count} times", cause
    yield from summary["metrics"].items()
    if search := summary["search"]:
        yield "searches", f"{search['searches']}, of which {search['solved']} found a solution"
        yield "searches stopped", _format_counts(search["stopped"])
        yield "model calls", search["calls"]
        yield "preference pairs", search["pairs"]
        if lost := search["lost_nodes"]:
            cause = f" The first: {search['lost_reason']}" if "lost_reason" in search else ""
            yield "lost nodes", f"{lost} could not be restored.{cause}"
        yield "note", search["note"]


def _comparison_rows(comparison: dict[str, Any], prompts: dict[str, str]) -> Iterator[Row]:
    yield "shared tasks", comparison["tasks"]
    yield "mean reward", f"{comparison['baseline']:.3f} -> {comparison['reward']:.3f}"
    yield "change", _with_interval(comparison["change"], comparison["change_interval"], "+.3f")
    counts = _format_counts({key: comparison[key] for key in ("better", "worse", "same")})
    yield "tasks", f"{counts}  (sign test: p = {comparison['sign_test_p']:.2g})"
    yield from _version_rows("version", comparison["versions"], _change_of_version)
    yield from _version_rows(
        "baseline's version", comparison["baseline_versions"], _change_of_version
    )
    yield "only in baseline", _count_with_examples(comparison["only_in_baseline"], prompts)
    yield "not in baseline", _count_with_examples(comparison["not_in_baseline"], prompts)
    yield "began differently", _count_with_examples(comparison["began_differently"], prompts)
    for name, tasks in (("worse", comparison["by_task"]), ("better", comparison["by_task"][::-1])):
        for task in tasks[: min(comparison[name], SHOWN_TASKS)]:
            change = f"{task['baseline']:.3f} -> {task['reward']:.3f}"
            yield name, f"{change}  {_task_with_prompt(task['task_id'], prompts)}"


def _version_rows(
    label: str, rows: list[dict[str, Any]], describe: Callable[[dict[str, Any]], str]
) -> Iterator[Row]:
    """Yield a row for each version, or for evenly spaced ones if there are many."""
    last = len(rows) - 1
    shown = {round(last * n / (SHOWN_VERSIONS - 1)) for n in range(SHOWN_VERSIONS if rows else 0)}
    for row in (rows[at] for at in sorted(shown)):
        yield f"{label} {'unknown' if row['version'] is None else row['version']}", describe(row)
    if len(shown) < len(rows):
        yield f"other {label}s", f"{len(rows) - len(shown)}, which `gym report --json` lists"


def _reward_of_version(row: dict[str, Any]) -> str:
    later = row["with_later_tokens"]
    return (
        f"{_with_interval(row['reward'], row['reward_interval'])}  {row['rollouts']} rollouts of "
        f"{row['tasks']} tasks{f', {later} with tokens of later versions too' * bool(later)}"
    )


def _change_of_version(row: dict[str, Any]) -> str:
    change = _with_interval(row["change"], row["change_interval"], "+.3f")
    return f"{row['baseline']:.3f} -> {row['reward']:.3f} on {row['tasks']} tasks, {change}"


def _print_table(env: str, subtitle: str, rows: Iterable[Row]) -> None:
    table = Table(printable(env), printable(subtitle), box=None, pad_edge=False)
    table.columns[1].overflow = "fold"
    for name, value in rows:
        if value is not None:
            text = f"{value:.3f}" if isinstance(value, float) else str(value)
            table.add_row(printable(name), printable(text))
    results.print(table)
    results.print()


def printable(text: str) -> str:
    """Replace control characters, since a failure's message may quote a model.

    Such text must not be able to steer the terminal.
    """
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def _with_interval(value: float, interval: Sequence[float] | None, form: str = ".3f") -> str:
    ends = f"  (95% interval {interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
    return f"{value:{form}}{ends}"


def _format_spread(spread: dict[str, float], form: str, **special: str) -> str:
    return ", ".join(f"{key} {special.get(key, form).format(n)}" for key, n in spread.items())


def _task_with_prompt(task: str, prompts: dict[str, str]) -> str:
    return f"{task}  {prompts[task]}" if task in prompts else task


def _count_with_examples(tasks: Sequence[str], prompts: dict[str, str]) -> str | None:
    """Return the number of tasks with the first few of them, or None if there are none."""
    if any(task in prompts for task in tasks[:SHOWN_TASKS]):
        lines = [
            str(len(tasks)),
            *(_task_with_prompt(task, prompts) for task in tasks[:SHOWN_TASKS]),
        ]
        return "\n".join(lines + ["..."] * (len(tasks) > SHOWN_TASKS))
    more = ", ..." * (len(tasks) > SHOWN_TASKS)
    return f"{len(tasks)}  ({', '.join(tasks[:SHOWN_TASKS])}{more})" if tasks else None


def _format_counts(counts: dict[str, int]) -> str | None:
    return ", ".join(f"{name} {count}" for name, count in counts.items()) or None
