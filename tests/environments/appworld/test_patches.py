import re
from pathlib import Path

import pytest

WITH_PATCHES = Path(__file__).with_name("side") / "with_patches.py"


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("tests", "expected"),
    [(["apps"], 1553), (["test_sqlmodel.py", "test_sqlite_fts.py"], 50)],
    ids=["apps", "models"],
)
def test_appworlds_own_tests_pass_through_our_patches(side_python, tests, expected):
    output = side_python(WITH_PATCHES, *(f"tests/package/{name}" for name in tests))
    assert int(re.search(r"(\d+) passed", output)[1]) == expected, output[-300:]


@pytest.mark.slow
def test_a_database_that_switches_between_worlds_equals_a_fresh_replay(side_python, starter_root):
    output = side_python(WITH_PATCHES.with_name("switch_worlds.py"), root=starter_root)
    assert int(output.split()[0]) > 20


@pytest.mark.slow
def test_every_model_becomes_the_same_dict_or_error_as_in_stock(side_python, starter_root):
    assert int(side_python(WITH_PATCHES.with_name("describe_records.py"), root=starter_root)) > 20
