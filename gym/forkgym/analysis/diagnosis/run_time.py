"""Says whether a run's wall time went to sampling or to waiting, and if its engines were idle."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

ACTIVITIES = ("sampling", "trainer", "evaluations", "teacher", "other")
OFTEN = 0.25  # Idle engines, or a wait for the teacher, get advice above this share of the time.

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
    share, findings = f"{seconds[slowest] / total:.0%}", []
    if slowest == "trainer":
        findings.append(f"The run waited for the trainer {share} of the time. {_overlap(settings)}")
    elif slowest == "evaluations":
        findings.append(
            f"New weights waited for evaluations {share} of the time. Raise eval_every, or "
            "evaluate fewer tasks."
        )
    elif slowest == "sampling":
        findings.append(f"The run sampled {share} of the time, so its rollouts set the pace.")
    elif slowest == "other":
        findings.append(
            f"The run neither sampled nor waited for the trainer {share} of the time. It may have "
            "waited for room on the disk."
        )
    if (taught := parts.get("teacher", 0) / total) > OFTEN or slowest == "teacher":
        findings.append(
            f"The run waited for its teacher {taught:.0%} of the time. Unless the teacher was "
            "down, raise its concurrency or request_rate in second_models, or give it more GPUs."
        )
    if (idle := seconds["engines_idle"]) is None:
        findings.append("Idle time is not known, because the run used no engine of the service.")
    else:
        idle = min(idle, total)
        seconds = seconds | {"engines_idle": idle}
        findings.append(f"The engines stood idle {idle / total:.0%} of the time.")
        if idle - (total - seconds["sampling"]) > OFTEN * total:
            findings[-1] += f" Much of that was during sampling. {_more_calls(settings)}"
    if not seconds["complete"]:
        findings.append("This leaves out the run's start, which an older forkgym sampled.")
    return found | {"seconds": seconds, "slowest": slowest, "findings": findings}


def _overlap(settings: Mapping[str, Any]) -> str:
    limits = [name for name in ("max_unacked",) if settings.get(name)]
    limits += ["max_staleness"] * bool(settings.get("groups_per_version"))
    if not limits:
        return "The weights were being changed, or the trainer had paused the engines."
    return (
        f"A higher {' or '.join(limits)} lets it sample during a training step. If that is "
        "already allowed, the trainer is the slower side, and needs more of the GPUs."
    )


def _more_calls(settings: Mapping[str, Any]) -> str:
    if settings.get("request_rate"):
        return "Raise request_rate, which spaces out the calls."
    staleness = " and max_staleness" * bool(settings.get("groups_per_version"))
    return f"Raise concurrency{staleness}, so that other rollouts call the model meanwhile."
