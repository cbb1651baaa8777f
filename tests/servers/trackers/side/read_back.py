"""Prints what a tracker holds, as its own reader sees it: `read_back.py TRACKER TARGET`.

The output maps each run's name to its `series` of (step, value), texts included.
"""

import json
import subprocess
import sys
from pathlib import Path

from tests.servers.trackers.expected import series_of


def tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for run in Path(folder).iterdir():
        events = EventAccumulator(str(run), {"scalars": 0, "tensors": 0}).Reload()
        series = {
            tag: [(each.step, each.value) for each in events.Scalars(tag)]
            for tag in events.Tags()["scalars"]
        }
        for tag in events.PluginTagToContent("text"):
            series[tag] = [
                (each.step, each.tensor_proto.string_val[0].decode())
                for each in events.Tensors(tag)
            ]
        ((_, settings),) = series.pop("settings")
        yield run.name, {"series": series, "group_size": json.loads(settings)["group_size"]}


def mlflow(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    for run in client.search_runs([client.get_experiment_by_name("forkgym").experiment_id]):
        id = run.info.run_id
        series = {
            key: sorted((each.step, each.value) for each in client.get_metric_history(id, key))
            for key in run.data.metrics
        }
        files = Path(client.download_artifacts(id, ""))
        for file in sorted(files.rglob("*.txt")):
            name = str(file.parent.relative_to(files))
            series.setdefault(name, []).append((int(file.stem), file.read_text()))
        facts = {"status": run.info.status, "tags": sorted(run.data.tags)}
        size = int(run.data.params["group_size"])
        yield run.info.run_name, {"series": series, "group_size": size, **facts}


def wandb(folder):
    for run in Path(folder).glob("wandb/offline-run-*"):
        command = [Path(sys.executable).with_name("wandb"), "leet", "inspect", "--json", run]
        records = list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))
        rows = [record["history"]["item"] for record in records if record["type"] == "history"]
        series = series_of(rows)
        for name in [name for name in series if name.endswith("transcript.path")]:
            pages = [(step, (run / "files" / path).read_text()) for step, path in series[name]]
            series[name.removesuffix(".path")] = pages
        series = {name: each for name, each in series.items() if "transcript." not in name}
        facts = next(record["run"] for record in records if record["type"] == "run")
        size, kinds = facts["config"]["update"]["group_size"], {each["type"] for each in records}
        yield facts["display_name"], {"series": series, "group_size": size, "kinds": sorted(kinds)}


runs = list(globals()[sys.argv[1]](sys.argv[2]))
assert len(dict(runs)) == len(runs), "A run is there twice."
print(json.dumps(dict(runs)))
