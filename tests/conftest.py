import pytest
from tests.support import PROBES, served

from forkgym.client import Client

SECRETS = {"PROBE_SECRET": "the-answer-is-7f3a9c", "HF_TOKEN": "hf_do_not_leak"}


@pytest.fixture(scope="session")
def probes():
    """One service with every probe environment, for the tests that leave it unharmed."""
    flags = ("--code-timeout", 2, "--grade-timeout", 2, "--code-memory", 128, "--require-sandbox")
    with served(*PROBES.values(), "--no-model", *flags, env=SECRETS) as service:
        yield service


@pytest.fixture
def client(probes):
    with Client(probes.url) as client:
        yield client


@pytest.fixture(scope="session")
def appworld_service():
    """Also builds the side environment and the starter split, as a user's first start does."""
    with served("appworld", "--no-model", "--code-timeout", 8, env=SECRETS) as service:
        yield service
