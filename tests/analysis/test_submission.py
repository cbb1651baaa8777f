"""`gym export` into a format that an environment defines."""

import json
from pathlib import Path

import pytest
from tests.analysis.groups import FAILURE, group, rollout, save
from tests.support import COUNTER, ENVS
from typer.testing import CliRunner

from forkgym.sampling.search.delivered_tree import new_tree
from forkgym_servers.cli.app import app

CONTEST = ENVS / "contest.py"
UNTOUCHED = [[], []]


def command(*more, form=CONTEST):
    return ("export", "--format", form, "--out", "out", *(more or ["groups.jsonl"]))


def written():
    return {file.name: json.loads(file.read_text()) for file in Path("out/tasks").iterdir()}


def leftovers():
    return [*Path().glob("out"), *Path().glob(".*.partial")]


def attempt(task, *turns, reward=0, split="test", **more):
    """A group whose one rollout played these actions, or these pairs with their observations."""
    messages = [{"role": "user", "content": f"Go. This is {task}, in world 0."}]
    for turn in turns:
        action, seen = (turn, "Noted.") if isinstance(turn, str) else turn
        messages += [{"role": "assistant", "content": action}, {"role": "user", "content": seen}]
    ending = "done" if "pass" in turns else "max_turns"
    member = rollout(reward, messages=messages, stop_reason=ending, **more)
    return group(task, [member], env="contest", split=split, seed=0)


def failed(task, split="test"):
    return attempt(task, split=split, failure=FAILURE)


def tokens(*versions, **more):
    spans = [{"version": version, "start": 0, "end": 1} for version in versions]
    return [{"token_ids": [1], "loss_mask": [1], "logprobs": [0], "policy_versions": spans, **more}]


def test_a_stored_run_is_replayed_with_its_seeds_into_the_environments_files(gym, sample):
    run_id = sample(CONTEST, ["note(1); print(7)", "note(3)", "pass"], seed=5)[0]["run_id"]
    said = gym(*command(run_id, "--concurrency", 2)).stderr
    turns = [["note(1); print(7)", "7\n"], ["note(3)", "Noted."], ["pass", "Noted."]]
    assert written() == {task: [[1, 3], turns] for task in "abc"}
    assert said.splitlines()[-2:] == ["Wrote 3 tasks of test to out.", "Post out."]
    assert "is not an empty folder" in gym.refusal(*command(run_id))
    assert written().keys() == {*"abc"}


@pytest.mark.parametrize("sampler", ["mcts", "tree"])
def test_a_run_that_forked_is_refused_even_with_one_rollout_a_task(gym, sampler):
    root = {"parent": None, "kind": "root", "messages": [], "value": 0, "process_reward": 0}
    save([attempt("a") | {"tree": new_tree(sampler, [root | {"rollout": 0}], "done", 1, 1)}])
    assert "search forked" in gym.refusal(*command("groups.jsonl", "--keep-failed"))


@pytest.mark.parametrize(
    ("groups", "said"),
    [
        ([attempt("a", sequences=tokens(0, weights=[1]))], "search forked"),
        ([attempt("a"), attempt("a")], "'a' has several scored rollouts"),
        ([attempt("a") | {"rollouts": [rollout(0), rollout(1)]}], "several scored rollouts"),
        ([attempt("a"), attempt("b", split="dev")], "contest dev, contest test"),
        ([attempt("a"), attempt("b") | {"env": "other"}], "contest test, other test"),
        ([attempt("a") | {"env": "other"}], "of other, not of contest"),
        ([attempt("a", sequences=tokens(3, 4))], "2 versions of the weights, from 3 to 4"),
        ([attempt("a", sequences=tokens(1)), attempt("b", sequences=tokens(2))], "2 versions"),
        ([group("a", [1], env="contest")], "has no seed"),
        ([failed("a")], "No rollout was scored"),
        ([attempt("a"), attempt("z")], "lacks 1 task (z)"),
    ],
)
def test_groups_that_are_not_one_policys_single_attempts_are_refused(gym, groups, said):
    save(groups)
    assert said in gym.refusal(*command("groups.jsonl", "--keep-failed"))
    assert not leftovers()


@pytest.mark.slow
def test_a_real_search_is_refused_but_threads_fork_no_episode(gym, sample):
    searched = sample(CONTEST, ["note(4)", "pass"], sampler="tree", group_size=2, limit=1)
    assert "search forked" in gym.refusal(*command(searched[0]["run_id"]))
    save(sample(CONTEST, ["note(4)", "pass"], sampler="threads"))
    gym(*command())
    assert [numbers for numbers, _ in written().values()] == [[4]] * 3


@pytest.mark.slow
def test_runs_of_two_models_are_refused(gym, sample):
    runs = [
        sample(CONTEST, ["pass"], task_ids=[task], policy=policy)[0]["run_id"]
        for task, policy in (("a", "model"), ("b", "reference"))
    ]
    assert "several models" in gym.refusal(*command(*runs))


def test_a_ranked_split_needs_every_task_which_another_run_may_supply(gym):
    save([attempt("a", "note(4)", reward=1) | {"run_id": "first"}, failed("b")])
    said = gym.refusal(*command())
    assert "sources lack 1 task (c)" in said and "rollouts of 1 task (b) failed" in said
    assert not leftovers()
    save([attempt(task, "note(2)") | {"run_id": "second"} for task in "bc"], "more.jsonl")
    said = gym(*command("groups.jsonl", "more.jsonl")).stderr
    assert [written()[task][0] for task in "abc"] == [[4], [2], [2]]
    assert "2 runs (first, second)" in said and "failed" not in said


@pytest.mark.parametrize(("split", "flags"), [("test", ["--keep-failed"]), ("dev", [])])
def test_tasks_without_an_attempt_are_otherwise_written_untouched_and_named(gym, split, flags):
    save([attempt("a", "note(1)", split=split), failed("b", split)])
    said = gym(*command("groups.jsonl", *flags)).stderr
    assert written() == {"a": [[1], [["note(1)", "Noted."]]], "b": UNTOUCHED, "c": UNTOUCHED}
    assert "sources lack 1 task (c)" in said and "rollouts of 1 task (b) failed" in said


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        (attempt("c", ("note(4); print(1)", "2\n"), "note(0)", reward=1), "after turn 1 is now"),
        (attempt("c", "note(3)", reward=1), "rewards are now {'reward/success': 0.0}"),
    ],
)
def test_a_replay_that_differs_is_refused_or_written_untouched(gym, odd, said):
    save([attempt("a"), attempt("b"), odd])
    assert said in gym.refusal(*command())
    assert not leftovers()
    assert said in gym(*command("groups.jsonl", "--keep-failed")).stderr
    assert written()["c"] == UNTOUCHED


def test_wrong_options_never_give_a_folder_of_untouched_tasks(gym):
    save(map(attempt, "abc"))
    flags = ("--keep-failed", "--option", "greeting=Hi.")
    assert "No rollout can be replayed" in gym.refusal(*command("groups.jsonl", *flags))
    assert not leftovers()


@pytest.mark.slow
def test_what_a_reader_of_the_score_must_know_is_said(gym, sample):
    crashed = sample(
        CONTEST, ["note(1); import os; os._exit(1)", "note(4)", "pass"], task_ids=["c"]
    )
    save([attempt("a", "note(2 + 2)", "pass", reward=1), attempt("b", "note(13)"), *crashed])
    said = gym(*command()).stderr
    assert "reference solution was played in 1 task (a)" in said
    assert "cannot score what the policy did in 1 task (b)" in said
    assert "In 1 task (c), a step timed out, crashed" in said
    assert (written()["b"], written()["c"][0]) == (UNTOUCHED, [4])


@pytest.mark.parametrize(
    ("line", "fault"),
    [("backend = None", "has no backend"), ("submission_format = 'zip'", "must be an object")],
)
def test_a_format_that_cannot_be_used_is_refused_with_the_cause(gym, line, fault):
    save([attempt("a")])
    last = "submission_format = OneFileForEachTask()"
    Path("flawed.py").write_text(CONTEST.read_text().replace(last, f"{last}\n    {line}"))
    assert fault in gym.refusal(*command(form="flawed.py"))


def test_wrong_formats_and_flags_are_refused(gym):
    save([attempt("a")])
    assert "has no format of its own" in gym.refusal(*command(form=COUNTER))
    assert "Leave out --min-reward" in gym.refusal(*command("groups.jsonl", "--min-reward", 1))
    done = CliRunner().invoke(app, command(form="parket"))
    assert done.exit_code == 2 and "not one of jsonl, parquet" in done.output
