"""The shipped scripts' own arguments, through verl's real classes."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import yaml
from tests.support import ROOT, served
from tests.trainers import sglang as stand_in
from tests.trainers import sides

from forkgym import GymError
from forkgym.trainers.verl import AgentLoop

CONFIGS = ROOT / "configs/verl"
SCRIPTS = ("appworld_grpo.sh", "appworld_grpo_40k.sh")
ROLLOUT = "actor_rollout_ref.rollout"


def run_script(name, folder, **env):
    """With a python3 that only prints its arguments."""
    (folder / "python3").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "python3").chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}"} | {k: str(v) for k, v in env.items()}
    return subprocess.run([CONFIGS / name], env=env, cwd=folder, capture_output=True, text=True)


def say(prompt):
    if "apis.supervisor" not in prompt:
        return "try 5"
    code = "apis.supervisor.complete_task()" if "4242" in prompt else "print(4200 + 42)"
    return f"```python\n{code}\n```"


@pytest.fixture(scope="module")
def run(smol, smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl data")
    with (
        served("appworld", sides.HERE / "side/flaky.py", "--no-model") as gym,
        stand_in.serving(smol) as sglang,
    ):
        sglang.say = say
        done = sides.export(gym.url, "appworld", "--limit", 2, "--out", folder / "train.parquet")
        assert done.returncode == 0, done.stderr
        (folder / "dev.parquet").symlink_to("train.parquet")
        scripts = {}
        for name in SCRIPTS:
            done = run_script(name, folder, MODEL=smol_folder, DATA=folder, FORKGYM_URL=gym.url)
            assert done.stdout.startswith("-m\nverl.trainer.main_ppo\n"), done.stderr
            scripts[name] = done.stdout.splitlines()[2:]
        (loop,) = yaml.safe_load((CONFIGS / "agent_loop.yaml").read_text())
        anew = folder / "anew.yaml"
        anew.write_text(yaml.safe_dump([loop | {"settings": {"history": "template"}}]))
        shaped = folder / "shaped.yaml"
        shaping = {"reward_weights": {"reward/success": 2}, "length_penalty": 0.25}
        shaped.write_text(yaml.safe_dump([loop | {"settings": shaping}]))

        def case(*overrides, tasks=(), seed=0, n=4):
            named = {"tasks": [sides.task(task, seed) for task in tasks]} if tasks else {}
            always = [f"{ROLLOUT}.n={n}", "data.filter_overlong_prompts_workers=null"]
            return named | {"overrides": [*always, *overrides]}

        cases = {
            "appworld": case(n=2),
            "filtered": case("data.max_prompt_length=100"),
            "failures": case(tasks=["one-fails", "one-is-left", "all-fail", "fails-once"], seed=1),
            "budget": case("data.max_response_length=25", tasks=["none-fails"], seed=2),
            "routes": case(
                f"{ROLLOUT}.enable_rollout_routing_replay=True", tasks=["none-fails"], seed=3
            ),
            "anew": case(
                f"{ROLLOUT}.agent.agent_loop_config_path='{anew}'", tasks=["one-fails"], seed=4
            ),
            "shaped": case(
                f"{ROLLOUT}.agent.agent_loop_config_path='{shaped}'", tasks=["one-fails"], seed=8
            ),
            "long prompt": case(f"{ROLLOUT}.prompt_length=5", tasks=["none-fails"], seed=5),
            "old trainer": case("trainer.use_v1=False", tasks=["none-fails"], seed=6),
        }
        fixed = case(f"{ROLLOUT}.full_determinism=True", tasks=["none-fails"], seed=7)
        cases |= {"fixed": fixed, "fixed again": fixed}
        job = {"scripts": scripts, "cases": cases, "routes": [stand_in.LAYERS, stand_in.TOP_K]}
        job["sglang"] = f"http://127.0.0.1:{sglang.port}/generate"
        report = sides.start("verl", folder / "side", job, FORKGYM_URL=gym.url)()
        assert sides.live_episodes(gym) == 0
        yield report | {"url": gym.url, "log": (folder / "side/log").read_text()}, sglang


def turns_in(row, sglang):
    prompt = [0] * row["prompt_len"]
    return sglang.turns_in(
        row["input_ids"], prompt + row["response_mask"], prompt + row["rollout_log_probs"]
    )


def gains(rows, group):
    """For each row of a group: its reward, and the advantages of its trained tokens."""
    return sorted(
        (sum(row["rm_scores"]), *{a for a, m in zip(row["advantages"], mask, strict=True) if m})
        for key, row in rows.items()
        if key.startswith(f"g{group}_") and (mask := row["response_mask"])
    )


@pytest.mark.integration
@pytest.mark.parametrize(("script", "response"), [(SCRIPTS[0], 8192), (SCRIPTS[1], 31744)])
def test_verl_accepts_the_scripts(run, script, response):
    report, _ = run
    assert report[script] == {
        "batches": [128, 512, 8],
        "lengths": [9216, response, 9216 + response],
        "fits": 9216 + response,
        "filtered": True,
        "env": {"FORKGYM_URL": report["url"]},
    }


@pytest.mark.integration
def test_each_call_has_its_own_seed_which_only_full_determinism_repeats(run):
    seeds = run[0]["seeds"]
    usual, fixed, again = (sorted(seeds[name]) for name in ("routes", "fixed", "fixed again"))
    assert len(set(usual + fixed)) == len(usual + fixed) >= 8 and fixed == again


@pytest.mark.integration
def test_exported_appworld_tasks_are_played_token_for_token(run):
    report, sglang = run
    rows = report["appworld"]["rows"]
    assert sorted(rows) == ["g0_0_0", "g0_1_0", "g1_0_0", "g1_1_0"]
    for row in rows.values():
        assert turns_in(row, sglang) == 2
        assert row["info"].keys() == {"reward/success", "reward/progress", "cut_short"}
        assert row["info"]["cut_short"] == 0
    assert report["filtered"] == {"status": {}}


@pytest.mark.integration
def test_a_failure_is_in_neither_the_baseline_nor_the_loss(run):
    report, sglang = run
    status, rows = report["failures"]["status"], report["failures"]["rows"]
    assert status == {"g0": "finished", "g1": "finished", "g2": "failure", "g3": "finished"}
    assert gains(rows, 0) == [(11, -1), (12, 0), (13, 1)]
    assert gains(rows, 1) == [(11,)]  # Trained on, it would have had the advantage 11.
    assert gains(rows, 2) == []
    assert gains(rows, 3) == [(10, -1.5), (11, -0.5), (12, 0.5), (13, 1.5)]
    for key, row in rows.items():
        assert (row["min_global_steps"], row["max_global_steps"]) == (3, 4)
        assert key.startswith("g1") or turns_in(row, sglang) == 3


@pytest.mark.integration
def test_lengths_are_verls(run):
    report, sglang = run
    rows = report["budget"]["rows"].values()
    assert len(rows) == 4
    for row in rows:
        assert turns_in(row, sglang) >= 1 and row["response_len"] <= 25
        assert row["info"]["cut_short"] == 1 and row["rm_scores"][-1] >= 10
    assert report["long prompt"] == {"status": {"g0": "failure"}, "rows": {}}


@pytest.mark.integration
def test_routes_line_up_with_the_tokens(run):
    row = run[0]["routes"]["rows"]["g0_0_0"]
    assert row["routed_experts"][:-1] == stand_in.routes(row["seq_len"] - 1).tolist()


@pytest.mark.integration
def test_an_episode_of_several_sequences_counts_once(run):
    report, sglang = run
    rows = report["anew"]["rows"]
    assert gains(rows, 0) == sorted([(11, -1), (12, 0), (13, 1)] * 3)
    assert [turns_in(row, sglang) for row in rows.values()] == [1] * 9


@pytest.mark.integration
def test_verl_trains_on_the_shaped_reward_and_keeps_the_environments_scores(run):
    rows = run[0]["shaped"]["rows"]
    (tokens,) = {sum(row["response_mask"]) for row in rows.values()}
    assert gains(rows, 0) == [(2 * n - tokens / 4, 2 * (n - 12)) for n in (11, 12, 13)]
    assert sorted(row["info"]["reward/success"] for row in rows.values()) == [11, 12, 13]


@pytest.mark.integration
def test_the_trainer_that_cannot_drop_a_failure_is_refused(run):
    report, _ = run
    assert report["old trainer"] == {"status": {"g0": "failure"}, "rows": {}}
    assert "Set trainer.use_v1=True" in report["log"]


@pytest.mark.parametrize("name", ["max_turns", "length_penalty", "reward_weights", "teacher"])
def test_a_setting_beside_settings_is_refused_rather_than_ignored(name):
    config = SimpleNamespace(trainer=SimpleNamespace(use_v1=True))
    with pytest.raises(GymError, match=f"Move {name} under `settings:`"):
        AgentLoop(SimpleNamespace(config=config), None, None, **{name: 1})


def test_a_script_without_its_data_says_how_to_write_it(tmp_path):
    done = run_script(SCRIPTS[1], tmp_path)
    assert done.returncode == 1 and not done.stdout
    assert "--split train --repeats 10 --out data/appworld/train.parquet" in done.stderr
