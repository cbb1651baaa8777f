import pytest
from tests.sampling.conftest import searching
from tests.servers.model.reference import SMOL
from tests.support import served
from tests.trainers import sglang as stand_in
from tests.trainers.sides import HERE

from forkgym import Tokenizer
from forkgym.tokens.model_files import TOKENIZER_FILES, model_folder

__all__ = ["searching"]


@pytest.fixture(scope="session")
def gym():
    with served("game", HERE / "side/flaky.py", "--no-model") as service:
        yield service


@pytest.fixture(scope="session")
def smol_folder():
    return model_folder(SMOL, [*TOKENIZER_FILES, "config.json"])


@pytest.fixture(scope="session")
def smol(smol_folder):
    return Tokenizer.load(smol_folder)


@pytest.fixture
def sglang(smol):
    with stand_in.serving(smol) as server:
        yield server
