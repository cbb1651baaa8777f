import pytest
from tests.support import COUNTER, served


@pytest.fixture(scope="session")
def counter():
    with served(COUNTER, "--no-model") as service:
        yield service
