"""Defines the figures that an evaluation stores with its progress."""

from typing import Any, TypedDict


class EvaluationFigures(TypedDict):
    """Holds what is computed from an evaluation's groups. Both are empty until it is done."""

    sampled_versions: list[int]
    """These are the weight versions with which the stored tokens are labelled."""
    summaries: list[dict[str, Any]]
    """There is one for each environment and split, with fields of `gym report --json`."""
