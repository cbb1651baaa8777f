"""The limit that examples/database.py puts on the policy's SQL."""

import json
import runpy

from tests.support import ROOT

from forkgym import Action, ToolCall


def test_each_run_of_a_statement_gets_the_whole_limit():
    env = runpy.run_path(str(ROOT / "examples/database.py"))["Orders"]()
    env.reset(env.tasks("train")[0], seed=0)

    def count_joined(tables):
        statement = f"SELECT count(*) FROM {', '.join(f'orders t{n}' for n in range(tables))}"
        call = ToolCall("sql", json.dumps({"statement": statement}))
        return str(env.step(Action(tool_calls=(call,))).observation)

    for _ in range(20):
        assert f"[({9**5},)]" in count_joined(5)
    assert "interrupted" in count_joined(7)
    env.close()
