"""Gives the tests a way to run the policy's programs without the verifier's rights."""

import pathlib
import subprocess
import tempfile

import pytest

NOBODY = 65534


def has_other_users():
    """A container has only root if the service's user has no range of subordinate ids."""
    ranges = pathlib.Path("/proc/self/uid_map").read_text().splitlines()
    return sum(int(line.split()[2]) for line in ranges) > NOBODY


@pytest.fixture
def scratch():
    folder = pathlib.Path(tempfile.mkdtemp())
    folder.chmod(0o777)
    return folder


@pytest.fixture
def run(scratch):
    def run_untrusted(*command, stdin="", cwd=scratch):
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if has_other_users() else {}
        arguments = [str(each) for each in command]
        return subprocess.run(
            arguments, input=stdin, cwd=cwd, capture_output=True, text=True, **user
        )

    return run_untrusted
