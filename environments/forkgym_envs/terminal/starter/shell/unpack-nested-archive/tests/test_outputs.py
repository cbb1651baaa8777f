import hashlib
from pathlib import Path


def test_message():
    key = hashlib.sha256(b"parcel\n").hexdigest()[:16]
    assert Path("/app/message.txt").read_text().strip() == f"The key is {key}."
