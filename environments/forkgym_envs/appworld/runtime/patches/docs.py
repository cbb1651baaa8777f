"""The API docs, which agents ask for more than anything else, and which no API changes."""

from typing import Any

from appworld.apps.api_docs.models import ApiDoc
from appworld.apps.api_lib import get_local_show_api_response_schemas
from starlette.testclient import TestClient

MAX_REPLIES = 1024


class WhileUnchanged:
    """A memory that is emptied when the docs' database is changed or exchanged."""

    def __init__(self) -> None:
        self._state: tuple[Any, ...] = ()
        self._kept: dict[Any, Any] = {}

    def get(self) -> dict[Any, Any]:
        connection = ApiDoc.db.connection
        # The schema version also moves when a whole database is copied in.
        (version,) = connection.execute("PRAGMA schema_version").fetchone()
        shown = get_local_show_api_response_schemas()
        if (state := (connection, connection.total_changes, version, shown)) != self._state:
            self._state, self._kept = state, {}
        return self._kept


def read_docs_once() -> None:
    """Each docs call builds all 457 docs, to pick one or a few."""
    read, memory = ApiDoc.all, WhileUnchanged()

    def every_doc(_: Any) -> list[Any]:
        if not (kept := memory.get()):
            kept["all"] = read()
        return list(kept["all"])

    ApiDoc.all = classmethod(every_doc)


def answer_each_docs_question_once() -> None:
    """The zygote asks them all, so an episode gets a finished reply and touches no doc."""
    ask, memory = TestClient.get, WhileUnchanged()

    def get(client: Any, url: Any, **options: Any) -> Any:
        asked = options.get("params")
        if not (
            url in ("api_docs/app_descriptions", "api_docs/api_descriptions", "api_docs/api_doc")
            and type(asked) is dict
            and all(type(text) is str for pair in asked.items() for text in pair)
            and not options.get("headers")
            and ApiDoc.db.engine
        ):
            return ask(client, url, **options)
        kept, question = memory.get(), (client, url, *sorted(asked.items()))
        reply = kept.get(question) or ask(client, url, **options)
        if len(kept) < MAX_REPLIES:
            kept[question] = reply
        return reply

    TestClient.get = get
