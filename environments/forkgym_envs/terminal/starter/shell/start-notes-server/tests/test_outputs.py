import json
import uuid
from pathlib import Path
from urllib.request import Request, urlopen


def test_settings():
    settings = json.loads(Path("/app/settings.json").read_text())
    assert (settings["port"], settings["log"]) == (8080, "/var/log/notes/access.log")


def test_a_note_is_stored_and_logged():
    path = f"/{uuid.uuid4()}"
    urlopen(Request(f"http://127.0.0.1:8080{path}", b"milk", method="PUT")).close()
    assert urlopen(f"http://127.0.0.1:8080{path}").read() == b"milk"
    assert f"PUT {path}" in Path("/var/log/notes/access.log").read_text()
