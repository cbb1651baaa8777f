"""Build the `starter` split as an ordinary AppWorld data root.

python -m forkgym_envs.appworld.starter.build ROOT [--seed N]
"""

import argparse
import gc
import multiprocessing
import os
import warnings
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from appworld.apps import get_all_apps
from appworld.apps.api_lib import set_local_dbs
from appworld.collections.apis import ApiCollection
from appworld.common.constants import DB_VERSION
from freezegun import freeze_time

from forkgym_envs.appworld.starter.base import Base, restore_base, write_base
from forkgym_envs.appworld.starter.scenario import Scenario
from forkgym_envs.appworld.starter.scenarios import SCENARIOS
from forkgym_envs.appworld.starter.stage import VARIANTS, Stage
from forkgym_envs.appworld.starter.task import write_task

DATABASES = ":memory:starter"
ACCOUNTS_OPENED = datetime(2021, 1, 4, 9)
MAX_WORKERS = 4  # Each has to warm AppWorld's caches for itself, so more would gain little.


def build(root: Path, seed: int = 0) -> None:
    """Write `root/data`, which appears only once it is complete. A seed always gives the same.

    This takes over AppWorld's process-wide state, so give it a process of its own.
    """
    if (root / "data").exists():
        raise FileExistsError(f"{root / 'data'} already exists. Remove it, or pick another root.")
    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=root) as scratch:
        data = Path(scratch) / "data"
        _write_data(data, seed)
        data.rename(root / "data")


def _write_data(data: Path, seed: int) -> None:
    set_local_dbs(DATABASES, DATABASES, get_all_apps(), create=True)
    with freeze_time(ACCOUNTS_OPENED):
        base = write_base(data, Random(seed))
    _write_tasks_in_parallel(data, base, seed)
    ids = [f"{scenario.name}_{variant}\n" for scenario in SCENARIOS for variant in VARIANTS]
    (data / "datasets").mkdir()
    (data / "datasets" / "starter.txt").write_text("".join(ids))
    (data / "version.txt").write_text(DB_VERSION)


def _write_tasks_in_parallel(data: Path, base: Base, seed: int) -> None:
    """Share the scenarios out among forks, which inherit the imports and the open databases.

    These are plain processes because a pool's idle workers would outlive a killed parent.
    """
    count = min(MAX_WORKERS, len(os.sched_getaffinity(0)))
    fork = multiprocessing.get_context("fork").Process
    workers = [
        fork(target=_write_tasks, args=(data, base, seed, SCENARIOS[index::count]), daemon=True)
        for index in range(count)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if codes := [worker.exitcode for worker in workers if worker.exitcode]:
        raise RuntimeError(f"A process writing the starter tasks exited with status {codes[0]}.")


def _write_tasks(data: Path, base: Base, seed: int, scenarios: Sequence[Scenario]) -> None:
    warnings.filterwarnings("ignore", module="jwt")  # AppWorld signs its tokens with a toy key.
    apis, _ = ApiCollection.load(DATABASES, DATABASES)  # Starts a thread, so not before the fork.
    with closing(apis), freeze_time(ACCOUNTS_OPENED) as clock:
        for scenario, variant in product(scenarios, VARIANTS):
            stage = Stage(base, seed, scenario.name, variant)
            clock.move_to(stage.now)
            restore_base(data)
            write_task(data / "tasks" / f"{scenario.name}_{variant}", scenario, stage, apis)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the starter split of AppWorld tasks.")
    parser.add_argument("root", type=Path, help="the folder in which to create data/")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    gc.disable()  # Collecting would spend seconds walking AppWorld's models, to free little.
    try:
        build(arguments.root, arguments.seed)
    except FileExistsError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
