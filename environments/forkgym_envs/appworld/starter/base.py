"""The base databases and the API documents: all that tasks have in common."""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from appworld.apps import get_all_apps
from appworld.apps.api_lib import CompanyNotifier
from appworld.collections.api_docs import ApiDocCollection
from appworld.common.constants import CANARY_STRING
from appworld.common.utils import import_models_module

from forkgym_envs.appworld.starter.catalog import Product, Song, add_products, add_songs
from forkgym_envs.appworld.starter.people import APPS, Person, add_people
from forkgym_envs.appworld.starter.rows import add


@dataclass(frozen=True)
class Base:
    """The facts in the base databases that scenarios build on."""

    people: list[Person]
    songs: list[Song]
    products: list[Product]


def database(app: str) -> Any:
    """The open database of an app, with its `connection` and its `tracker` of SQL changes."""
    return import_models_module(app).SQLModel.db


def write_base(data: Path, rng: Random) -> Base:
    """Fill the open, empty databases and save them under `data`."""
    base = Base(add_people(rng), add_songs(rng), add_products(rng))
    for app in APPS:
        # An app that sends mail, as Amazon does for an order, fails without its own account.
        CompanyNotifier(app.replace("_", " ")).create_accounts()
    _write_api_docs(data / "api_docs" / "standard")
    (data / "base_dbs").mkdir()
    for app in get_all_apps():
        with closing(sqlite3.connect(data / "base_dbs" / f"{app}.db")) as file:
            database(app).connection.backup(file)
    return base


def restore_base(data: Path) -> None:
    """Put the open databases back as `write_base` saved them, with no changes on record."""
    for app in get_all_apps():
        if database(app).tracker.changes:
            with closing(sqlite3.connect(data / "base_dbs" / f"{app}.db")) as file:
                file.backup(database(app).connection)
            database(app).tracker.reset()


def _write_api_docs(folder: Path) -> None:
    """AppWorld reads its documents from two places: these files and the `api_docs` app."""
    folder.mkdir(parents=True)
    for app, docs in ApiDocCollection.build(tuple(get_all_apps(skip_admin=True))).items():
        marked = {name: {**doc, "canary_string": CANARY_STRING} for name, doc in docs.items()}
        (folder / f"{app}.json").write_text(json.dumps(marked), encoding="utf-8")
        for doc in docs.values():
            columns = {key: value for key, value in doc.items() if key != "app_name"}
            add("api_docs.ApiDoc", app_name_=app, **columns)
