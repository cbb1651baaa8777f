"""Says whether a run's wall time went to sampling or to waiting, and if its engines were idle."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

ACTIVITIES = ("sampling", "trainer", "evaluations", "teacher", "other")
OFTEN = 0.25  # Idle engines and each wait get advice above this share of the time.

NOT_IN_FILES = (
    "How long the run waited for the trainer, and how long its engines stood idle, is not known, "
    "because a file does not hold that. To see it, report on the stored run by its id."
)
NOT_RECORDED = (
    "How long the run waited for the trainer, and how long its engines stood idle, is not known. "
    "The run has not begun to sample, or an older forkgym sampled it."
)


def run_time(status: Mapping[str, Any]) -> dict[str, Any]:
    """Explain the `seconds` of a run's status. A file has a status without `settings`."""
    found: dict[str, Any] = {"run_id": status["run_id"], "seconds": None, "slowest": None}
    seconds = status.get("seconds")
    parts = {name: seconds[name] for name in ACTIVITIES if name in seconds} if seconds else {}
    if not (seconds and (total := sum(parts.values()))):
        return found | {"findings": [NOT_RECORDED if "settings" in status else NOT_IN_FILES]}
    settings, slowest = status["settings"], max(parts, key=parts.__getitem__)
    # Sampling and waiting take turns, so a wait costs its time even if it is not the largest part.
    waits = (name for name in parts if name != "sampling" and parts[name] > OFTEN * total)
    findings = [
        _finding(name, f"{parts[name] / total:.0%}", settings)
        for name in sorted(dict.fromkeys((slowest, *waits)), key=lambda name: -parts[name])
    ]
    if (idle := seconds["engines_idle"]) is None:
        findings.append("Idle time is not known, because the run used no engine of the service.")
    else:
        idle = min(idle, total)
        seconds = seconds | {"engines_idle": idle}
        findings.append(f"The engines stood idle {idle / total:.0%} of the time.")
        if idle - (total - seconds["sampling"]) > OFTEN * total:
            findings[-1] += f" Much of that was during sampling. {_more_calls(status)}"
    if not seconds["complete"]:
        findings.append("This leaves out the run's start, which an older forkgym sampled.")
    return found | {"seconds": seconds, "slowest": slowest, "findings": findings}


def _finding(activity: str, share: str, settings: Mapping[str, Any]) -> str:
    if activity == "sampling":
        return f"The run sampled {share} of the time, which is the largest part."
    if activity == "trainer":
        return f"The run waited for the trainer {share} of the time. {_overlap(settings)}"
    if activity == "evaluations":
        return (
            f"New weights waited for evaluations {share} of the time. Raise eval_every, or "
            "evaluate fewer tasks."
        )
    if activity == "teacher":
        return (
            f"The run waited for its teacher {share} of the time. Unless the teacher was down, "
            "raise its concurrency or request_rate in second_models, or give it more GPUs."
        )
    return (
        f"The run neither sampled nor waited for the trainer {share} of the time. It may have "
        "waited for room on the disk."
    )


def _overlap(settings: Mapping[str, Any]) -> str:
    """Say what would let the run sample while its trainer works, unless it already may."""
    batch, unacked = settings.get("groups_per_version"), settings.get("max_unacked")
    if not batch and not unacked:
        return "The weights were being changed, or the trainer had paused the engines."
    if not batch:
        return (
            "Raise max_unacked if it is less than two of the trainer's batches. Otherwise the "
            "trainer is the slower side."
        )
    changes = ["max_staleness to 1"] * (not settings.get("max_staleness"))
    changes += [f"max_unacked to {2 * batch}"] * bool(unacked and unacked < 2 * batch)
    if changes:
        return f"Raise {' and '.join(changes)}, so that it samples during a training step."
    return (
        "It may already sample during a training step, so a higher max_staleness would hardly "
        "help. Make the step or the update of the weights faster, as with more of the GPUs."
    )


def _more_calls(status: Mapping[str, Any]) -> str:
    """Name the limit that allows the fewest groups at once, since raising another does nothing."""
    settings = status["settings"]
    if settings.get("request_rate"):
        return "Raise request_rate, which spaces out the calls."
    size = settings.get("width") or settings.get("group_size") or 1
    batches = (settings.get("max_staleness") or 0) + 1
    allowed = {
        None: status.get("groups_total"),
        "concurrency": settings.get("concurrency", 1) / size,
        "max_staleness": batches * (settings.get("groups_per_version") or 0),
        "max_unacked": settings.get("max_unacked"),
    }
    fewest = min(filter(None, allowed.values()))
    limits = [name for name, groups in allowed.items() if groups == fewest]
    if None in limits:
        return (
            "All of the run's groups could start at once, so only faster rollouts would shorten it."
        )
    names = " and ".join(filter(None, limits))
    return f"Raise {names}, so that other rollouts call the model meanwhile."
