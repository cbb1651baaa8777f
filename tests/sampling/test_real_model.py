"""The samplers with SmolLM2, against a recomputation by stock transformers."""

import pytest
from tests.sample_envs.echoing import PLAN
from tests.sampling.searching import leaves, trained
from tests.servers.model.conftest import vllm_venv  # noqa: F401
from tests.servers.model.reference import SMOL, forced_logprobs
from tests.support import ENVS, GYM, read_groups, run_gym, served

pytestmark = pytest.mark.timeout(1200)
ENGINES = [
    pytest.param("transformers", marks=pytest.mark.slow),
    pytest.param("vllm", marks=pytest.mark.integration),
]


def sampled(service, out, env, flags, temperature):
    where = ["--url", service.url, "--out", out, "--temperature", temperature]
    done = run_gym("rollout", env, "--limit", 1, *where, *flags.split("|"))
    assert done.returncode == 0, done.stderr
    (group,) = read_groups(out)
    for rollout in group["rollouts"]:
        assert not rollout["failure"]
        for sequence in rollout["sequences"]:
            places = trained(sequence)
            expected = forced_logprobs(SMOL, sequence["token_ids"], places, temperature)
            assert [sequence["logprobs"][at] for at in places] == pytest.approx(expected, abs=1e-3)
    return group


@pytest.mark.parametrize("engine", ENGINES)
def test_steps_and_threads_keep_the_context_of_every_token(engine, request, tmp_path):
    gym = request.getfixturevalue("vllm_venv") / "bin/gym" if engine == "vllm" else GYM
    flags = ["--engine", engine, "--model", SMOL, "--max-model-len", 1024]
    with served("game", ENVS / "echoing.py", *flags, gym=gym) as service:
        steps = "--step-stop|,|--step-stop| you|--max-tokens|16|--max-turns|2|--width|2"
        flags = f"--sampler|mcts|--max-iterations|3|{steps}"
        searched = sampled(service, tmp_path / "mcts", "game", flags, 1.0)
        flags = "--sampler|threads|--max-tokens|64|--group-size|8"
        threaded = sampled(service, tmp_path / "threads", "echoing", flags, 0.3)
    assert any(node["kind"] == "step" for _, path in leaves(searched) for node in path)
    # The model misspells the second closing tag about half of the time.
    split = [r for r in threaded["rollouts"] if r["messages"][-2]["content"].startswith(PLAN)]
    assert split
    for rollout in split:
        assert len(rollout["sequences"]) == 3
        assert rollout["tokens"]["critical_path"] < rollout["tokens"]["total"]


@pytest.mark.integration
def test_subagents_and_summaries_keep_the_context_of_every_token(tmp_path):
    flags = ["--engine", "transformers", "--model", SMOL, "--max-model-len", 1024]
    with served(f"{ENVS / 'team.py'}:Chorus", *flags) as service:
        flags = "--compaction|summarize|--max-summary-tokens|24|--max-tokens|12|--max-turns|6"
        group = sampled(
            service, tmp_path / "out", "chorus", f"{flags}|--max-subagent-tokens|200", 1.0
        )
    (rollout,) = group["rollouts"]
    agents = [sequence["agent"] for sequence in rollout["sequences"]]
    assert agents.count("main") > 1 and {"main.1", "main.2"} <= set(agents)
    assert "Write a summary" in rollout["agents"][0]["earlier_conversations"][0][-2]["content"]
