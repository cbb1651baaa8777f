"""Defines a run's progress, which is all that the run needs to continue after a restart.

A group is *running* once it starts, *held* once it is stored, and *released* once it has a `seq`,
its position in the run's stream. Until then a group is known by its index in the run's task plan.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import orjson

from forkgym.records import Attempt, RunSeconds
from forkgym.run_data.evaluation_figures import EvaluationFigures
from forkgym.run_data.seq_ranges import SeqRanges
from forkgym.run_data.tracker_tally import Tally


@dataclass
class Progress:
    """Records how far a run has come. Its field names are the keys of the stored JSON.

    Only `RunState` changes a live run's progress. All other code gets a `ProgressView`.
    """

    status: str = "running"
    error: str | None = None
    model: str | None = None
    tokenizer: str | None = None
    """This is a fingerprint of the model's tokenizer and chat template."""
    origin: str | None = None
    """This is the name or folder that the model's initial weights came from."""
    version: int = 0
    tasks: str | None = None
    """This fingerprint replaces the metadata's if the run started on an older form of its tasks."""

    started: int = 0
    running: dict[int, int] = field(default_factory=dict)
    """This maps each running group's index to the weight version under which it started."""
    held: dict[int, int] = field(default_factory=dict)
    """This maps each held group's index to the weight version of its oldest token."""
    released: int = 0
    released_in_version: int = 0
    judged: int = 0
    """This is the last seq that a reader was given or denied under `max_staleness`."""
    exhausted: bool = False
    """This is true once the run has sampled every group that it will ever sample."""
    dropped: dict[str, int] = field(default_factory=dict)
    damaged: SeqRanges = field(default_factory=list)
    replaced: int = 0
    """This counts the damaged groups that no trainer had read, and that new groups replace."""

    attempts: int = 0
    rollouts_done: int = 0
    rollouts_failed: int = 0
    retries: int = 0
    interrupted: int = 0
    failures: list[Attempt] = field(default_factory=list)
    seconds: RunSeconds | None = None

    last_batch_version: int = 0
    """This was the weight version when the latest group was released."""
    evaluated_version: int | None = None
    """This is the version of the latest evaluation that was started for this run."""
    evaluations_ended: bool = False
    """This is true if the run was cancelled after it was done, which only ends its evaluations."""
    figures: EvaluationFigures | None = None
    """If this run is an evaluation, these are its results."""
    warning: str | None = None
    """If this run is an evaluation, this says why it may not be of one version alone."""
    trainer_waited: float = 0.0
    """Changes of the weights have waited this many seconds for the run."""
    ended: float | None = None

    consumers: dict[str, int] = field(default_factory=dict)
    pruned: int = 0
    tally: Tally | None = None
    """This is None unless the run has been sent to a tracker."""
    revision: int = 0
    """This numbers the writes, because damage can leave an older row beside the current one."""

    @property
    def pending(self) -> int:
        """Return the number of groups that have started and are not released yet."""
        return len(self.running) + len(self.held)

    @property
    def acknowledged(self) -> int:
        """Return the last seq that every consumer has acknowledged."""
        return min(self.consumers.values(), default=self.pruned)

    @property
    def kept_seqs(self) -> range:
        """Return the seqs that are released and not pruned."""
        return range(self.pruned + 1, self.released + 1)

    def snapshot(self, revision: int) -> Progress:
        """Return a copy that later changes do not reach. Only two fields ever change in place."""
        return replace(self, running=dict(self.running), held=dict(self.held), revision=revision)

    def dump(self) -> bytes:
        return orjson.dumps(self, option=orjson.OPT_NON_STR_KEYS)

    @classmethod
    def load(cls, dumped: bytes) -> Progress:
        values = orjson.loads(dumped)
        for name in ("running", "held"):
            values[name] = {int(index): version for index, version in values[name].items()}
        return cls(**values)
