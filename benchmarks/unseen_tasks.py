"""The share solved of those held-out tasks whose question never came up in a training run.

It reads a state folder that holds one training run and its evaluations. See learning.sh.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from forkgym.analysis.saved_groups import SavedGroups
from forkgym.storage.offline_reading import stored_runs


def question(rollout: dict[str, Any]) -> str:
    roles = [message["role"] for message in rollout["messages"]]
    return json.dumps(rollout["messages"][: roles.index("assistant")])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.unseen_tasks", description=__doc__)
    parser.add_argument("state_dir", type=Path)
    state_dir = parser.parse_args().state_dir

    def scored(run_id: str) -> list[dict[str, Any]]:
        groups = SavedGroups([run_id], state_dir)
        return [each for group in groups for each in group["rollouts"] if not each["failure"]]

    runs = stored_runs(state_dir)
    (training,) = [run["run_id"] for run in runs if not run["evaluation_of"]]
    seen = set(map(question, scored(training)))
    evaluations = {
        run["policy_version"] or 0: run["run_id"] for run in runs if run["evaluation_of"]
    }
    print("step,unseen_tasks,unseen_held_out")
    for version, run_id in sorted(evaluations.items()):
        unseen = [each for each in scored(run_id) if question(each) not in seen]
        solved = fmean(each["rewards"]["reward/success"] for each in unseen)
        print(f"{version - min(evaluations)},{len(unseen)},{solved:.3f}")


if __name__ == "__main__":
    main()
