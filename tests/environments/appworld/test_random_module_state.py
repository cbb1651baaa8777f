import random

import pytest

from forkgym_envs.appworld.random_module_state import (
    STATE,
    RandomStream,
    RandomStreamInMemory,
    is_valid,
)


@pytest.fixture(autouse=True)
def _restore_random():
    state = random.getstate()
    yield
    random.setstate(state)


@pytest.mark.parametrize("reader", [RandomStream, RandomStreamInMemory])
@pytest.mark.parametrize("writer", [RandomStream, RandomStreamInMemory])
@pytest.mark.parametrize("draws", [0, 1, 700])
def test_a_state_that_is_written_back_repeats_its_draws(reader, writer, draws):
    random.seed(3)
    random.randbytes(4 * draws)
    state, expected = reader().read(), random.randbytes(4000)
    writer().write(state)
    assert random.randbytes(4000) == expected


@pytest.mark.parametrize(
    "state",
    [b"", bytes(STATE.size - 1), *(STATE.pack(n, *[1] * 624) for n in (625, 2**32 - 1))],
    ids=["empty", "short", "past the end", "negative"],
)
def test_a_state_that_would_lead_outside_the_generator_is_refused(state):
    assert not is_valid(state)
    with pytest.raises(ValueError, match="not a state"):
        RandomStreamInMemory().write(state)
