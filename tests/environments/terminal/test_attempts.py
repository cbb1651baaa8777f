"""Fresh containers share no state, so a test that is flaky between them has to be scripted."""

import pytest

from forkgym_envs.terminal.grading.attempts import settled_verdict
from forkgym_envs.terminal.task_spec import Verdict

PASS, FAIL = (Verdict(rewards={"reward": reward}) for reward in (1, 0))
FLAKY = Verdict(rewards={"reward": 0}, needed_retry=True)
LOUD = Verdict(rewards=None, printed_too_much=True, output="Much.")


@pytest.mark.parametrize(
    ("verdicts", "rewards", "silences"),
    [
        ([FAIL, PASS], FAIL.rewards, [False]),
        ([FLAKY, FLAKY, PASS], PASS.rewards, [False] * 3),
        ([FLAKY, FLAKY, FLAKY, PASS], None, [False] * 3),
        ([LOUD, FLAKY, PASS], PASS.rewards, [False, True, True]),
    ],
)
async def test_only_a_flaky_or_loud_verifier_runs_again(verdicts, rewards, silences):
    asked = []

    async def attempt(silent):
        asked.append(silent)
        return verdicts[len(asked) - 1]

    verdict = await settled_verdict(attempt)
    assert (verdict.rewards, asked) == (rewards, silences)
    assert verdict.output == verdicts[0].output
