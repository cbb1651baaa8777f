"""Tests what the environment `verifiers` says before the library is installed."""

import pytest
from tests.support import refusal


@pytest.mark.parametrize(
    ("python", "message"),
    [("absent/python", "not a program"), (None, "has no verifiers. Install verifiers==0.4.")],
)
def test_a_python_without_verifiers_is_refused(python, message):
    options = [
        "--option",
        "taskset=glossary",
        *(["--option", f"python={python}"] if python else []),
    ]
    assert message in refusal("serve", "verifiers", "--no-model", "--port", 0, *options)
