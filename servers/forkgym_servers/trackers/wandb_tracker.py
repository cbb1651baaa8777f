"""Writes a run to Weights & Biases, online or as an offline run."""

from __future__ import annotations

import html
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from forkgym.run_data.tracker_tally import SECTIONS, Point
from forkgym_servers.trackers.protocol import TrackedRun

# Other WANDB_ variables, such as a run's id or a sweep, are meant for the user's trainer.
USER_VARIABLES = (
    *("API_KEY", "BASE_URL", "ENTITY", "MODE", "RUN_GROUP", "TAGS", "INSECURE_DISABLE_SSL"),
    *("CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "CREDENTIALS_FILE", "IDENTITY_TOKEN_FILE"),
)
# By default W&B uploads the host's name, hardware and load, the command line, the installed
# packages, the git state and the console, and asks the cloud's metadata address about the machine.
NOTHING_BUT_THE_RUN = {
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_disable_viewer": True,
    "x_stats_coreweave_metadata_base_url": "http://127.0.0.1:0",  # It must be some URL.
    "x_save_requirements": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "save_code": False,
    "console": "off",
    "host": "forkgym",
    "program": "forkgym",
}
DELIVERY = {
    "x_transaction_log_flush_interval": 1,
    "finish_timeout": 120,
    "finish_timeout_raises": True,
}


class WandbTracker:
    """Logs each point at the W&B step of its position, by which a resumed run finds its place.

    W&B's step can only rise, so the axes are metrics of their own.
    """

    library: ClassVar[str] = "wandb"

    def __init__(self, target: str, run: TrackedRun) -> None:
        import wandb

        _turn_off_usage_record(wandb.Run)
        entity, _, project = target.rpartition("/")
        folder = Path(os.environ["WANDB_DIR"])
        folder.mkdir(parents=True, exist_ok=True)
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        if is_offline:  # W&B cannot append to an offline run, so it is written again.
            for old in folder.glob(f"wandb/offline-run-*-{run.id}*"):
                shutil.rmtree(old)
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=run.id,
            name=run.name,
            job_type="rollouts",
            config=dict(run.settings),
            resume=None if is_offline else "allow",
            reinit="create_new",
            settings=wandb.Settings(**NOTHING_BUT_THE_RUN, **DELIVERY),
        )
        self._run.log({}, commit=False)  # Until its first row, a resumed run reports step 0.
        self.held: int = self._run.step
        for axis, section in SECTIONS.items():
            self._run.define_metric(axis, hidden=True)
            self._run.define_metric(f"{section}/*", step_metric=axis)

    @staticmethod
    def checked_target(target: str) -> str:
        if not re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}", target):
            raise ValueError(
                "W&B takes PROJECT or ENTITY/PROJECT, as in wandb=my-team/sums. Name a server of "
                "your own in WANDB_BASE_URL"
            )
        return target

    @staticmethod
    def local_folder(target: str) -> Path | None:
        return None

    @staticmethod
    def environment(variables: Mapping[str, str]) -> dict[str, str]:
        kept = {
            name: value
            for name, value in variables.items()
            if not name.startswith("WANDB_") or name.removeprefix("WANDB_") in USER_VARIABLES
        }
        folder = str(Path(variables.get("WANDB_DIR", ".")).absolute())
        off = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
        return kept | off | {"WANDB_DIR": folder}

    def write(self, position: int, point: Point) -> None:
        import wandb

        pages = {
            name: wandb.Html(f"<pre>{html.escape(text)}</pre>", inject=False, data_is_not_path=True)
            for name, text in point.get("texts", {}).items()
        }
        row = {point["axis"]: point["step"], **point["values"], **pages}
        self._run.log(row, step=position, commit=True)

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


def _turn_off_usage_record(run_class: Any) -> None:
    """Patch W&B, which has no setting for this, and otherwise adds a record to a run's config.

    The record has the platform, the imported libraries and the features of W&B that were used.
    """
    if hasattr(run_class, "_telemetry_callback"):  # It is there in wandb 0.32.
        run_class._telemetry_callback = lambda run, record: None
