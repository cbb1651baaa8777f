"""Checks that the patched `to_dict` gives what stock's gives, for a record of every model."""

import os
from pathlib import Path

from appworld.apps.model_lib import SQLModel
from appworld.common.utils import import_models_module

from forkgym_envs.appworld.clock import Clock
from forkgym_envs.appworld.dataset_reader import APPS
from forkgym_envs.appworld.simulator import patches
from forkgym_envs.appworld.simulator.databases import Databases

SKIPPED = (None, ["id"], ["user_id", "unknown"], ("id",), "id")


def outcome(to_dict, record, **options):
    try:
        return repr(to_dict(record, **options))  # The order of the keys counts.
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    stock, compared = SQLModel.to_dict, 0
    patches.apply()
    Clock().set("2023-05-18T12:00:00")
    Databases("end", Path(os.environ["APPWORLD_ROOT"], "data"), uncharged=None)
    for model in (m for app in APPS for m in import_models_module(app).SQLModel.models()):
        if record := model.by_id(1):
            compared += "id" in record.to_dict()
            for options in (
                {"keep_computed": keep, "skip_field_names": skipped}
                for keep in (False, True)
                for skipped in SKIPPED
            ):
                ours = outcome(SQLModel.to_dict, record, **options)
                assert ours == outcome(stock, record, **options), (model, options)
    print(compared)
