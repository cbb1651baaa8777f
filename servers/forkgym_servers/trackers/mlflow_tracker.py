"""Writes a run to an MLflow server, or to MLflow's tables in a SQLite file."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

from forkgym.run_data.tracker_tally import Point
from forkgym_servers.trackers.protocol import TrackedRun

SQLITE = "sqlite:///"
RUN_TAG, POINTS_TAG = "forkgym.run_id", "forkgym.points"
STATUSES = {"done": "FINISHED", "failed": "FAILED"}
METRICS_IN_A_BATCH, PARAMS_IN_A_BATCH, PARAM_CHARACTERS = 900, 100, 6000


class MlflowTracker:
    """Counts the run's points in a tag, which is set once a point is complete.

    A point that is sent again has the same time, so MLflow keeps one copy. This uses only
    `MlflowClient`, because `mlflow.start_run` also records the user, the program and the git state.
    """

    library: ClassVar[str] = "mlflow"

    def __init__(self, target: str, run: TrackedRun) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        files = None
        if target.startswith(SQLITE):
            _create_database(path := Path(target.removeprefix(SQLITE)))
            files = path.with_name("mlruns").as_uri()
        client = self._client = MlflowClient(target)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "forkgym"
        if experiment := client.get_experiment_by_name(name):
            experiment_id = experiment.experiment_id
        else:
            experiment_id = client.create_experiment(name, artifact_location=files)
        found = client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{run.id}'")
        tags = {RUN_TAG: run.id}
        own = found[0] if found else client.create_run(experiment_id, tags=tags, run_name=run.name)
        self._id, self.held = own.info.run_id, int(own.data.tags.get(POINTS_TAG, 0))
        client.update_run(self._id, "RUNNING")
        params = [
            Param(key, (value if isinstance(value, str) else json.dumps(value))[:PARAM_CHARACTERS])
            for key, value in run.settings.items()
            if key not in own.data.params
        ]
        for at in range(0, len(params), PARAMS_IN_A_BATCH):
            client.log_batch(self._id, params=params[at : at + PARAMS_IN_A_BATCH])

    @staticmethod
    def checked_target(target: str) -> str:
        if target.startswith(SQLITE) and target != SQLITE:
            return f"{SQLITE}{Path(target.removeprefix(SQLITE)).expanduser().absolute()}"
        if "@" in target:
            raise ValueError(
                "Give MLflow's user and password in MLFLOW_TRACKING_USERNAME and "
                "MLFLOW_TRACKING_PASSWORD, because its URL appears in the log"
            )
        if (url := urlsplit(target)).scheme not in ("http", "https") or not url.hostname:
            raise ValueError(
                "MLflow takes a server's URL or a SQLite file, as in mlflow=http://HOST:5000 or "
                "mlflow=sqlite:///mlflow.db"
            )
        return target

    @staticmethod
    def local_folder(target: str) -> Path | None:
        return Path(target.removeprefix(SQLITE)).parent if target.startswith(SQLITE) else None

    @staticmethod
    def environment(variables: Mapping[str, str]) -> dict[str, str]:
        return dict(variables) | {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
            "MLFLOW_DISABLE_AGENT_HINT": "true",
            "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING": "false",
            "MLFLOW_ENABLE_ASYNC_LOGGING": "false",  # It would hide failed writes.
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The service retries, and says so in its log.
        }

    def write(self, position: int, point: Point) -> str | None:
        from mlflow.entities import Metric

        dropped, step = None, point["step"]
        for name, text in point.get("texts", {}).items():
            try:
                self._client.log_text(self._id, text, f"{name}/{step:09d}.txt")
            except Exception as error:  # A server's file store can be down while it takes metrics.
                dropped = f"the transcript at {step} groups, which it could not store: {error}"
        time = int(point["time"] * 1000)
        metrics = [Metric(name, value, time, step) for name, value in point["values"].items()]
        for at in range(0, len(metrics), METRICS_IN_A_BATCH):
            self._client.log_batch(self._id, metrics=metrics[at : at + METRICS_IN_A_BATCH])
        self._client.set_tag(self._id, POINTS_TAG, position + 1)
        return dropped

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, STATUSES.get(status, "KILLED"))


def _create_database(path: Path) -> None:
    """Build a new file under another name. MLflow takes seconds, and cannot open half of one."""
    from mlflow import MlflowClient

    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
            MlflowClient(f"{SQLITE}{folder}/new.db").search_experiments()
            if not path.exists():
                os.rename(f"{folder}/new.db", path)
