"""Passes a job to `runner.py` through a folder, and reads the result from that folder."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym import GymError

FOLDER_PREFIX = "forkgym-verifiers-"
OBSERVATION = "The library verifiers plays this episode. Its job is in "
RUNNER = Path(__file__).with_name("runner.py")
VARIABLES = {
    # A judge that is made in code would otherwise call Prime's service. No client can open this.
    "PRIME_INFERENCE_URL": "unset://give-the-judge-a-base-url",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


def write(folder: Path, job: Mapping[str, Any]) -> None:
    (folder / "job.json").write_text(json.dumps(job))


def run(folder: Path, variables: Mapping[str, str]) -> None:
    """Run the folder's job with the Python that it names, and keep the output in the folder."""
    python = json.loads((folder / "job.json").read_text())["python"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GYM_")}
    direct = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1"]))
    env = VARIABLES | env | {"no_proxy": direct, "NO_PROXY": direct, **variables}
    with (folder / "log").open("wb") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.run([python, "-P", RUNNER, folder], env=env, check=False, **streams)


def has_started(folder: Path) -> bool:
    return (folder / "log").exists()


def result(folder: Path) -> dict[str, Any]:
    """Return the result of a job that has run, or raise its error."""
    try:
        found: dict[str, Any] = json.loads((folder / "result.json").read_text())
    except (OSError, ValueError):
        output = (folder / "log").read_text(errors="replace")[-1500:]
        raise GymError(f"verifiers did not finish. Its last output:\n{output}") from None
    if "error" in found:
        raise GymError(found["error"])
    return found
