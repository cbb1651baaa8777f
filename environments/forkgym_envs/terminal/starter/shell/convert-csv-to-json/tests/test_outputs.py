import json

import pytest


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("a,b\n1,x\n-20,\n", [{"a": 1, "b": "x"}, {"a": -20, "b": None}]),
        (
            "id,price\n007,1.50\n0,1_000\n",
            [{"id": "007", "price": "1.50"}, {"id": 0, "price": "1_000"}],
        ),
        ('text\n"one, ""two""\nthree"\n', [{"text": 'one, "two"\nthree'}]),
        ("only,header\n", []),
    ],
)
def test_conversion(run, table, expected):
    assert json.loads(run("python3", "/app/convert.py", stdin=table).stdout) == expected
