"""Build the `starter` split as an ordinary AppWorld data root.

python -m forkgym_envs.appworld.starter.build ROOT [--seed N]
"""

import argparse
import warnings
from datetime import datetime
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from appworld.apps import get_all_apps
from appworld.apps.api_lib import set_local_dbs
from appworld.collections.apis import ApiCollection
from appworld.common.constants import DB_VERSION
from freezegun import freeze_time

from forkgym_envs.appworld.starter.base import restore_base, write_base
from forkgym_envs.appworld.starter.scenarios import SCENARIOS
from forkgym_envs.appworld.starter.stage import VARIANTS, Stage
from forkgym_envs.appworld.starter.task import write_task

DATABASES = ":memory:starter"
ACCOUNTS_OPENED = datetime(2021, 1, 4, 9)


def build(root: Path, seed: int = 0) -> None:
    """Write `root/data`, which appears only once it is complete. A seed always gives the same.

    This takes over AppWorld's process-wide state, so give it a process of its own.
    """
    if (root / "data").exists():
        raise FileExistsError(f"{root / 'data'} already exists. Remove it, or pick another root.")
    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=root) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="jwt")  # AppWorld signs its tokens with a toy key.
        data = Path(scratch) / "data"
        _write_data(data, seed)
        data.rename(root / "data")


def _write_data(data: Path, seed: int) -> None:
    set_local_dbs(DATABASES, DATABASES, get_all_apps(), create=True)
    apis, _ = ApiCollection.load(DATABASES, DATABASES)
    ids = []
    with freeze_time(ACCOUNTS_OPENED) as clock:
        base = write_base(data, Random(seed))
        for scenario in SCENARIOS:
            for variant in VARIANTS:
                ids.append(f"{scenario.name}_{variant}")
                stage = Stage(base, seed, scenario.name, variant)
                clock.move_to(stage.now)
                restore_base(data)
                write_task(data / "tasks" / ids[-1], scenario, stage, apis)
    apis.close()
    (data / "datasets").mkdir()
    (data / "datasets" / "starter.txt").write_text("\n".join(ids) + "\n")
    (data / "version.txt").write_text(DB_VERSION)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the starter split of AppWorld tasks.")
    parser.add_argument("root", type=Path, help="the folder in which to create data/")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        build(arguments.root, arguments.seed)
    except FileExistsError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
