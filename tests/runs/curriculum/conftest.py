import pytest

from forkgym.sampling import retries


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0.001, 0.001))
