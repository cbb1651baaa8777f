"""Outside agents play the episodes of runs. The agents are in cases.py."""

import itertools
import json
from pathlib import Path

import httpx
import psutil
import pytest
from tests.servers.agents.conftest import CASES
from tests.support import eventually, refusal, running

from forkgym import GymError
from forkgym.analysis.report import Report
from forkgym.engines.scripted import byte_tokenizer

decode = byte_tokenizer().decode


def trained(rollout):
    masked = [itertools.compress(s["token_ids"], s["loss_mask"]) for s in rollout["sequences"]]
    return [decode(list(ids)).replace("<|im_end|>", "|") for ids in masked]


def outcome(rollout):
    assert not rollout["failure"], rollout["failure"]
    return rollout["stop_reason"], rollout["rewards"]["reward/total"], trained(rollout)


def noted_processes(gym, count=1):
    """The processes whose ids the agents have noted, and which still exist."""
    eventually(lambda: len(list(gym.notes.glob("*.pid"))) >= count, 120)
    pids = [int(file.read_text()) for file in gym.notes.glob("*.pid")]
    return running([process for process in psutil.process_iter() if process.pid in pids])


@pytest.fixture(autouse=True)
def no_old_notes(gym):
    for file in gym.notes.iterdir():
        file.unlink()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_turns": 2},
        {"max_response_tokens": 30},
        {"max_tokens": 1, "history": "template", "routed_experts": True},
        {"stop": ["2"], "advantage": "std"},
    ],
)
def test_an_agent_gives_the_group_that_the_built_in_loop_gives(gym, settings):
    settings = {"group_size": 4, "max_turns": 5} | settings
    ours, theirs = (
        gym.rollouts("plain", agent="builtin", **settings),
        gym.rollouts("plain", **settings),
    )
    for key in ("sequences", "reward", "rewards", "advantage", "stop_reason", "incidents"):
        assert [rollout[key] for rollout in theirs] == [rollout[key] for rollout in ours]
    assert len({str(rollout["sequences"]) for rollout in theirs}) > 1
    assert all("agent" in rollout["timings"] for rollout in theirs)


def test_members_differ_although_the_agent_fixes_its_seed_and_a_run_repeats(gym):
    first, again = ([*map(trained, gym.rollouts("seeded", group_size=4))] for _ in range(2))
    assert first == again
    assert len({text for (text,) in first}) == 4
    assert all(text.endswith(" at 1.0|") for (text,) in first)


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [
        ("answers", {}, ("done", 10, ["10|"])),
        ("answers", {"agent": "async"}, ("done", 10, ["4|"])),
        ("looks_around", {}, ("done", 10, ["10|"])),
        ("uses_the_whole_episode", {}, ("done", 10, ["4|"])),
        ("talks_after_the_end", {}, ("done", 10, ["10|"])),
        ("talks_for_ever", {"max_turns": 3}, ("max_turns", 0, ["1|1|1|"])),
        ("talks_for_ever", {"max_response_tokens": 30}, ("max_tokens", 0, ["1|1|"])),
        ("steps_for_ever", {"max_turns": 3}, ("max_turns", 3, [])),
        ("retries_for_ever", {"max_turns": 2}, ("max_turns", 2, ["1|", "1|"])),
        ("answers_when_refused", {"max_turns": 2}, ("done", 10, ["1|1|"])),
        ("streams", {"max_response_tokens": 12}, ("max_tokens", 0, ["abcdefgh|", "abc"])),
        ("is_refused_while_it_waits", {"max_turns": 2}, ("max_turns", 0, ["4|"])),
        ("overflows", {}, ("context_length", 4, ["4|"])),
        ("answers", {"agent": "harness"}, ("done", 10, ["4|", "6|"])),
        ("plain", {"agent": "harness"}, ("closed", 4, ["4|"])),  # No reply is played twice.
        ("answers", {"agent": "harness", "max_turns": 1}, ("max_turns", 4, ["4|"])),
        ("plain", {"agent": "printer"}, ("done", 10, ["4|"])),
    ],
)
def test_these_endings_are_scored(gym, task, settings, expected):
    (rollout,) = gym.rollouts(task, **settings)
    assert outcome(rollout) == expected
    assert not gym.service.live_episodes


@pytest.mark.parametrize(
    ("task", "settings", "kind", "words"),
    [
        ("raises", {}, "agent_error", 'raise KeyError("my bug")'),
        ("raises_after_the_end", {}, "agent_error", "my bug"),
        ("compacts_and_crashes", {}, "agent_error", "my bug"),
        ("dies", {}, "agent_error", "signal 9"),
        ("exits_silently", {}, "agent_error", "exited with the code 0"),
        ("returns_a_number", {}, "agent_error", "the type int"),
        ("does_nothing", {}, "agent_error", "Check that it calls the base URL"),
        ("plain", {"agent": "crasher"}, "agent_error", "no such option"),
        ("plain", {"agent": "offline"}, "agent_error", "Check that it calls the base URL"),
        ("stops_waiting", {}, "engine_timeout", "stopped waiting"),
        ("is_never_started", {}, "environment_error", "the reset broke"),
        ("breaks_the_world", {}, "environment_error", "the world broke"),
        ("swallows_an_option", {}, "unsupported_parameter", "logit_bias"),
        ("swallows_a_bad_body", {}, "invalid_request", "messages"),
        ("swallows_a_route", {}, "unknown_route", "/moderations"),
        ("swallows_embeddings", {}, "unknown_route", "/embeddings"),
        ("swallows_a_key", {}, "invalid_api_key", "key"),
        ("swallows_a_large_body", {}, "message_too_large", "1 MiB"),
        ("swallows_an_outage", {}, "engine_error", "The engine is down"),
        ("swallows_a_fork", {}, "invalid_request", "count"),
        ("swallows_other_settings", {}, "conflict", "The run samples with"),
    ],
)
def test_these_endings_are_failures(gym, task, settings, kind, words):
    (rollout,) = gym.rollouts(task, **settings)
    assert (rollout["failure"]["kind"], rollout["stop_reason"]) == (kind, "failed")
    assert words in rollout["failure"]["message"]
    assert not any(trained(rollout))


@pytest.mark.parametrize(
    ("task", "settings"), [("swallows_a_first_overflow", {}), ("answers", {"max_prompt_tokens": 5})]
)
def test_a_first_prompt_that_is_too_long_drops_the_group(gym, task, settings):
    run = gym.start(task, **settings)
    with pytest.raises(GymError, match="Every group was dropped"):
        list(run.groups())
    assert run.status()["dropped"] == {"prompt_too_long": 1}


def test_an_agent_that_never_acts_is_visible(gym):
    (rollout,) = gym.rollouts("forgets_to_answer")
    assert (outcome(rollout), rollout["incidents"]) == (("closed", 0, ["10|"]), {"no_action": 1})


def test_the_tool_calls_of_one_reply_are_one_turn(gym):
    assert outcome(gym.rollouts("calls_tools_at_once", max_turns=1)[0])[:2] == ("done", 10)


def test_an_observation_is_shortened(gym):
    (rollout,) = gym.rollouts("reads_a_long_observation", max_observation_tokens=80)
    assert not rollout["failure"] and 40 < len(rollout["messages"][0]["content"]) <= 80


def test_concurrent_conversations_keep_their_exact_tokens(gym):
    (rollout,) = gym.rollouts("fans_out")
    assert sorted(trained(rollout)) == [f"task {n}|part {n}.0|" for n in range(8)]
    turn = "<|im_start|>user\n{0}<|im_end|>\n<|im_start|>assistant\n{0}<|im_end|>"
    assert sorted(decode(sequence["token_ids"]) for sequence in rollout["sequences"]) == [
        f"{turn.format(f'task {n}')}\n{turn.format(f'part {n}.0')}" for n in range(8)
    ]


def test_concurrent_calls_share_the_budgets_exactly(gym):
    (rollout,) = gym.rollouts("fans_out", max_turns=11)
    assert "".join(outcome(rollout)[2]).count("|") == 11
    (rollout,) = gym.rollouts("fans_out", max_response_tokens=24, max_tokens=8)
    assert sorted(map(len, outcome(rollout)[2])) == [3, 7, 7, 7]


def test_a_sub_agent_can_name_itself(gym):
    (rollout,) = gym.rollouts("names_a_subagent")
    assert [(a["name"], a["role"]) for a in rollout["agents"]][1:] == [("critic", "judge")]
    assert {s["agent"] for s in rollout["sequences"]} == {"main", "critic"}


@pytest.mark.parametrize(
    ("task", "others"),
    [("asks_a_critic_last", ["critic"]), ("names_every_agent", ["planner", "critic"])],
)
def test_the_answer_and_the_messages_are_the_main_agents(gym, task, others):
    (rollout,) = gym.rollouts(task, agent="harness")
    assert outcome(rollout)[:2] == ("done", 10)
    assert [message["content"] for message in rollout["messages"]] == ["10", "10"]
    parents = [(agent["name"], agent["parent"]) for agent in rollout["agents"]]
    assert parents == [("main", None), *((name, "main") for name in others)]


def test_blocking_agents_run_at_once(gym):
    assert [r["reward"] for r in gym.rollouts("meets_the_others", group_size=8)] == [1] * 8


def test_a_spinning_agent_stalls_nothing_and_ends_with_a_cancelled_run(gym):
    run = gym.start("spins")
    spinning = noted_processes(gym)
    assert gym.rollouts("answers")[0]["reward"] == 1
    assert running(spinning)
    run.cancel()
    eventually(lambda: not running(spinning))


@pytest.mark.parametrize(("task", "agent"), [("leaves_a_daemon", "cases"), ("plain", "spawner")])
def test_a_daemon_is_gone_when_its_rollout_is_delivered(gym, task, agent):
    assert gym.rollouts(task, agent=agent)[0]["reward"] == 1
    assert not noted_processes(gym)
    for file in gym.notes.glob("folder"):
        assert not Path(file.read_text().strip()).exists()


def test_an_agent_whose_keeper_is_killed_fails_and_leaves_nothing(gym):
    assert "was killed" in gym.rollouts("kills_its_keeper")[0]["failure"]["message"]
    eventually(lambda: not noted_processes(gym))


@pytest.mark.slow
def test_a_fork_server_that_has_died_is_started_again(gym):
    ours = psutil.Process().children(recursive=True)
    (server,) = [
        p for p in running(ours) if "-P" in p.cmdline()[:2] and "play_async" in p.cmdline()[-1]
    ]
    server.kill()
    eventually(lambda: not running([server]))
    assert gym.rollouts("answers", agent="async")[0]["reward"] == 1


@pytest.mark.parametrize("limit", ["step_timeout", "rollout_timeout"])
def test_a_hang_is_a_failure_and_not_a_zero(gym, limit):
    failure = gym.rollouts("hangs", **{limit: 0.2})[0]["failure"]
    # On a very slow machine, the agent's call to the model may be what runs out of time.
    assert failure["kind"] in ("agent_timeout", "engine_timeout")
    assert limit in failure["message"]
    assert not noted_processes(gym, 0)


def test_a_stalled_engine_is_not_blamed_on_the_agent(gym):
    for seconds in (0.3, 3, 30):  # The agent must get as far as its call.
        kind = gym.rollouts("waits_for_the_model", step_timeout=seconds)[0]["failure"]["kind"]
        if kind != "agent_timeout":
            break
    assert kind == "engine_timeout"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"agent": "/etc/mine.py:play"}, "can only choose among"),
        ({"agent": "harnes"}, "Did you mean 'harness'"),
        ({"agents": {"x": {"command": ["true"]}}}, "agents"),
        ({"sampler": "mcts"}, "cannot play with the sampler mcts"),
        ({"sampler": "tree"}, "cannot play with the sampler tree"),
        ({"sampler": "threads"}, "cannot play with the sampler threads"),
        ({"advantage": "gigpo"}, "cannot play with gigpo"),
        ({"policy": "reference", "agent": "cases"}, "cannot play with the reference policy"),
    ],
)
def test_a_request_is_refused(gym, settings, words):
    with pytest.raises(GymError, match=words) as refusal:
        gym.start("plain", **settings)
    assert refusal.value.status == 400


@pytest.mark.slow
def test_reports_and_the_page_read_the_run_and_rescoring_refuses_it(gym, tmp_path):
    run = gym.start("plain", group_size=3)
    (group,) = run.groups()
    (report := Report(None)).add(group)
    (summary,) = report.summaries()
    assert summary["timings"].keys() == {"model", "environment", "agent", "reset"}
    page, asked = gym.url + "/page/", {"run": run.id, "number": 0}
    shown = httpx.get(page + "group", params=asked, trust_env=False).raise_for_status().json()
    assert [r["messages"] for r in shown["rollouts"]] == [r["messages"] for r in group["rollouts"]]
    (file := tmp_path / "groups.jsonl").write_text(json.dumps(group))
    assert "An outside agent played" in refusal("rescore", CASES, file, "--out", tmp_path / "new")


def test_a_run_stores_the_name_of_its_agent(gym):
    assert gym.start("answers").status()["settings"]["agent"] == "cases"
    assert gym.start("plain", agent="builtin").status()["settings"]["agent"] is None
