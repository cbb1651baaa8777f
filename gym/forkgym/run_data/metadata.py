"""Defines a run's metadata, which is the part of its record that never changes."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, model_validator

from forkgym.records import RunStatus
from forkgym.run_data import damage_messages
from forkgym.run_data.read_only_progress import ProgressView
from forkgym.run_data.seq_ranges import SeqRanges
from forkgym.run_data.settings import RunRequest
from forkgym.user_input_validation import STORED


class RunMetadata(BaseModel):
    """Holds what a run was asked to do. `fingerprint` is the hash of its tasks at the start."""

    run_id: str
    created: float
    request: RunRequest
    groups_total: int | None
    fingerprint: str
    idempotency_key: str | None
    left_out: list[str] = []
    """These rollout settings are defaults that nobody chose, so a hosted model is not sent them."""
    teacher_model: str | None = None
    """This is what the run's teacher had loaded at the start, and must have for the whole run."""
    evaluation: RunMetadata | None = None
    """With `eval_every`, each evaluation gets a copy of this, with its own id and time."""
    evaluation_of: str | None = None
    """If this run is an evaluation, this is the id of its training run."""
    evaluates_version: int = 0
    """An evaluation's version is also in its progress, which damage can lose."""

    @model_validator(mode="after")
    def _keep_left_out(self) -> RunMetadata:
        """A stored request has every setting, so all of them would seem chosen once it is read."""
        settings = self.request.sampling.rollout
        settings.model_fields_set.difference_update(self.left_out)
        self.left_out = sorted(type(settings).model_fields.keys() - settings.model_fields_set)
        return self

    @classmethod
    def load(cls, dumped: bytes) -> RunMetadata:
        return cls.model_validate_json(dumped, context=STORED)

    def status(
        self, progress: ProgressView, damaged: SeqRanges, store: Path, run_damage: str | None
    ) -> RunStatus:
        """Combine the metadata, a progress and any damage in the file `store` into a status."""
        notes = [run_damage] if run_damage else []
        if damaged:
            notes.append(damage_messages.of_groups(store, self.run_id, damaged))
        return {
            "run_id": self.run_id,
            "created": self.created,
            "status": progress.status,
            "error": progress.error,
            "pause_reason": None,
            "damage": " ".join(notes) or None,
            "model": progress.model,
            "policy_version": progress.version if progress.model else None,
            "evaluation_of": self.evaluation_of,
            "groups_total": self.groups_total,
            "groups_done": progress.released,
            "groups_running": len(progress.running) if progress.status == "running" else 0,
            "groups_held": len(progress.held),
            "dropped": dict(progress.dropped),
            "rollouts_done": progress.rollouts_done,
            "rollouts_failed": progress.rollouts_failed,
            "retries": progress.retries,
            "interrupted": progress.interrupted,
            "failures": list(progress.failures),
            "slowest": [],
            "consumers": dict(progress.consumers),
            "pruned": progress.pruned,
            "seconds": progress.seconds,
            "settings": self.request.flat(mode="json"),
        }
