"""A trainer that may be killed at any line. A step's file is its checkpoint."""

import json
import shutil
import sys
from pathlib import Path

from forkgym.client import Client

url, folder = sys.argv[1], Path(sys.argv[2])
gym = Client(url, retries=12)


def publish(version):
    if not (weights := folder / str(100 + version)).exists():
        shutil.copytree(folder / "base", folder / "draft", dirs_exist_ok=True).rename(weights)
    gym.update_weights(version, weights)


def plain(value):
    return (value.astype(int) if value.dtype == bool else value).tolist()


if runs := gym.runs():
    run = gym.run(runs[0]["run_id"])
else:
    run = gym.start_run("worker", **json.loads((folder / "run.json").read_text()))
steps = sorted(folder.glob("step-*.json"))
if version := len(steps):
    run.rewind("trainer", json.loads(steps[-1].read_text())[-1]["seq"])
    publish(version)
for batch in run.batches(consumer="trainer"):
    (draft := folder / "draft.json").write_text(json.dumps(batch.groups, default=plain))
    draft.rename(folder / f"step-{version:04}.json")
    publish(version := version + 1)
    run.ack("trainer", batch.seq)
