"""`gym report`, and the sources that it shares with export and rescore."""

import gzip
import json
import re
from pathlib import Path
from statistics import stdev

import pytest
from tests.analysis.groups import group, rollout, save
from tests.support import COUNTER, ENVS, read_groups, shared

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def gsm8k(*models):
    def attempt(solution):
        found = re.findall(r"^A: (.*)", solution["solution"], re.M)
        info = {"answer": found[-1].replace(",", "")} if found else {}
        return rollout(solution["is_correct"], info=info)

    rows = read_groups(shared("data", "gsm8k", "example_model_solutions.jsonl"))
    return [group(str(n), [attempt(row[m]) for m in models]) for n, row in enumerate(rows)]


def values(at):
    return {k: each["value"] for k, each in at.items()}


def test_gsm8ks_real_groups_give_the_figures_that_its_labels_imply(gym):
    found = gym.summary(save(gsm8k(*MODELS)))
    pairs = (290 * 3 + 236 * 5 + (205 + 156) * 6) / 6
    expected = {"1": 2001 / 5276, "2": pairs / 1319, "4": (1319 - 432) / 1319}
    assert values(found["pass_at"]) == pytest.approx(expected)
    assert (len(found["never_solved"]), len(found["always_solved"])) == (432, 156)
    assert found["groups_without_variance"] == 588
    shares = [n / 4 for n, count in enumerate([432, 290, 236, 205, 156]) for _ in range(count)]
    low, high = found["reward_interval"]
    assert (high - low) / 2 == pytest.approx(1.962 * stdev(shares) / 1319**0.5, rel=0.01)
    majority = values(found["majority_at"])
    assert majority["1"] == pytest.approx(found["reward"])
    assert majority["1"] < majority["4"] < expected["4"]


def test_two_of_gsm8ks_models_are_compared_on_the_same_problems(gym):
    old, new = save(gsm8k(MODELS[2]), "old.jsonl"), save(gsm8k(MODELS[1]), "new.jsonl")
    (found,) = gym.report(new, "--baseline", old)["comparisons"]
    assert found["better"] - found["worse"] == 515 - 458
    assert found["change"] == pytest.approx(57 / 1319)
    assert 0 < found["change_interval"][0] < found["change"]
    assert found["sign_test_p"] < 0.01
    assert gym.summary(old)["reward_interval"][1] > gym.summary(new)["reward_interval"][0]


def test_failed_rollouts_are_counted_and_reach_no_mean(gym):
    slow = rollout(None, timings={"model": 99}, info={"answer": "x"})
    timed = rollout(0, timings={"model": 2, "environment": 1})
    groups = [group("a", [1, None, None]), group("b", [timed, 0, 0]), group("c", [slow])]
    found = gym.summary(save(groups))
    assert (found["tasks"], found["rollouts"], found["failed"]) == (3, 7, 3)
    assert found["reward"] == found["rewards"]["reward/success"] == 0.5
    assert found["pass_at"]["1"] == {"value": 0.5, "tasks": 2}
    assert found["pass_at"]["3"] == {"value": 0.0, "tasks": 1}
    lists = [found[key] for key in ("always_solved", "never_solved", "never_scored")]
    assert lists == [["a"], ["b"], ["c"]]
    assert (found["timings"]["model"]["max"], found["majority_at"]) == (2, {})
    assert found["failure_kinds"] == {"engine_error": 3}
    table = gym("report", "groups.jsonl").stdout
    assert re.search(r"pass@3 +0.000  \(of the 1 tasks", table)
    assert re.search(r"failed 3 times +The engine is down", table)


def test_a_run_of_nothing_but_failures_has_no_figures(gym):
    found = gym.summary(save([group("a", [None, rollout(1, stop_reason="failed")])]))
    assert (found["reward"], found["reward_interval"], found["pass_at"]) == (None, None, {})
    assert "mean reward" not in gym("report", "groups.jsonl").stdout


def test_rollouts_of_other_seeds_are_not_tries_at_the_same_problem(gym):
    file = save([group("a", [1, 1], seed=0), group("a", [0, 0], seed=1)])
    found = gym.summary(file, "--k", 2, "--k", 4)
    assert values(found["pass_at"]) == {"2": 0.5, "4": None}
    assert found["reward_interval"] is None


def test_solved_follows_success_unless_a_threshold_is_given(gym):
    weighted = [rollout(1) | {"reward": 0.9}, rollout(0) | {"reward": 1.2}]
    file = save([group("a", weighted[:1]), group("b", weighted[1:])])
    assert gym.summary(file)["always_solved"] == ["a"]
    assert gym.summary(file, "--min-reward", 1)["always_solved"] == ["b"]


def test_a_comparison_leaves_out_and_names_the_tasks_that_one_side_lacks(gym):
    old = save([group("a", [0, 1]), group("b", [1]), group("c", [0]), group("d", [None])], "old")
    new = save([group("b", [0]), group("a", [1, None]), group("d", [1])], "new")
    (found,) = gym.report(new, "--baseline", old)["comparisons"]
    assert [(row["task_id"], row["change"]) for row in found["by_task"]] == [("b", -1), ("a", 0.5)]
    assert (found["only_in_baseline"], found["not_in_baseline"]) == (["c"], ["d"])
    assert re.search(r"worse +1.000 -> 0.000  b", gym("report", new, "--baseline", old).stdout)
    other = save([group("z", [1])], "other")
    assert "share no scored task" in gym.refusal("report", new, "--baseline", other)


def test_example_answers_in_a_prompt_are_not_counted_as_turns(gym, sample):
    groups = sample(ENVS / "few_shot.py", ["7"])
    assert gym.summary(save(groups))["lengths"]["turns"]["max"] == 2


def test_a_stored_run_is_listed_and_reads_as_its_file_does(gym, sample):
    assert "no stored runs" in gym.refusal("report")
    groups = sample(COUNTER, ["5"], group_size=2)
    run_id = groups[0]["run_id"]
    for command in ("report", "export", "rescore"):
        assert re.search(rf"{run_id} +counter +done +3 +6 +0", gym(command).stdout)
    found = gym.summary(run_id)
    assert found == gym.summary(save(groups)) == gym.summary(run_id, "groups.jsonl")
    assert found["lengths"]["turns"] == pytest.approx(
        {"mean": 4 / 3, "median": 1, "p95": 2, "max": 2}
    )
    assert found["lengths"]["sampled_tokens"]["max"] == 4
    assert f"Did you mean '{run_id}'" in gym.refusal("report", run_id[:-1])


def test_pruned_and_dropped_groups_are_mentioned(gym, sample):
    def solves_only_five(prompt, sampling):
        return "5" if "Reach 5" in prompt and sampling.seed % 2 else "99"

    assert gym.report(sample(COUNTER, ["5"])[0]["run_id"])["notes"] == []
    run = {"group_size": 16, "epochs": 2, "drop_zero_variance": True}
    run_id = sample(COUNTER, solves_only_five, prune=1, **run)[0]["run_id"]
    assert gym.summary(run_id)["groups"] == 1
    for said in (
        gym("report", run_id).stdout,
        " ".join(gym.report(run_id)["notes"]),
        gym("export", run_id, "--out", "out.jsonl").stderr,
        gym("rescore", COUNTER, run_id).stderr,
    ):
        assert "up to seq 1 are gone" in said
        assert "variance 4)" in said


def test_a_saved_stream_tells_what_it_lacks(gym):
    dropped = {"type": "dropped", "seq": 2, "reason": "stale"}
    end = {"type": "end", "status": "failed", "error": "No model."}
    said = gym("report", save([group("a", [1]), {"type": "heartbeat"}, dropped, end])).stdout
    assert "No model." in said
    assert "(stale 1)" in said


def test_two_versions_of_a_group_are_not_taken_for_one(gym):
    old, new = (save([group("a", [n], group_id="g")], f"{n}.jsonl") for n in (0, 1))
    assert "--baseline" in gym.refusal("report", old, new)


def test_a_gzipped_file_is_read_unless_it_was_cut(gym):
    packed = gzip.compress(Path(save([group("a", [1, 0])])).read_bytes())
    Path("whole.gz").write_bytes(packed)
    Path("cut.gz").write_bytes(packed[:-9])
    assert gym.summary("whole.gz")["reward"] == 0.5
    assert "damaged gzip" in gym.refusal("report", "cut.gz")


UNEVEN = {"token_ids": [1, 2], "loss_mask": [1], "logprobs": [0, 0]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"env": "toy", "spl', "writer was killed"),
        ('{"reward": NaN}\n', "NaN"),
        (json.dumps(group("a", [rollout(1, messages=[{"role": "Assistant"}])])), "0.role"),
        ("[]\n", "valid dictionary"),
        ('{"type": "group"}\n', "'rollouts' is required"),
        (json.dumps(group("a", [rollout(1) | {"reward": "NaN"}])), "finite number"),
        (json.dumps(group("a", [rollout(1, sequences=[UNEVEN])])), "differ in length"),
    ],
)
def test_a_bad_line_is_named(gym, text, said):
    Path("bad.jsonl").write_text(json.dumps(group("a", [1])) + "\n" + text)
    message = gym.refusal("report", "bad.jsonl")
    assert "bad.jsonl, line 2," in message
    assert said in message


def asked(prompt, reward=0):
    return rollout(reward, messages=[{"role": "user", "content": prompt}, {"role": "assistant"}])


def test_replies_that_were_cut_off_have_a_row_of_their_own(gym):
    found = gym.summary(save([group("a", [rollout(0, incidents={"cut_off": 2, "ungraded": 1})])]))
    assert (found["cut_off"], found["incidents"]) == (2, {"ungraded": 1})
    assert not found.keys() & found["lengths"].keys()
    table = gym("report", "groups.jsonl").stdout
    assert re.search(r"^cut off +2 replies.*\nincidents +ungraded 1", table, re.M)


def test_a_hashed_id_is_shown_with_what_sets_its_prompt_apart(gym):
    lead = "Think step by step, and then put your answer in a box. " * 2
    save([group(digit * 16, [asked(f"{lead}{digit} squared?")]) for digit in "23"])
    assert f"{'3' * 16}  ...3 squared?" in gym("report", "groups.jsonl").stdout


def test_a_comparison_says_when_an_id_stands_for_another_problem(gym):
    old = save([group(task, [asked("4 dials")], seed=0) for task in "abc"], "old")
    cases = (("a", "6 dials", 0), ("b", "4 dials", 0), ("c", "6 dials", 1))
    new = save([group(task, [asked(text)], seed=seed) for task, text, seed in cases], "new")
    assert gym.report(new, "--baseline", old)["comparisons"][0]["began_differently"] == ["a"]
    assert "compares different problems" in gym("report", new, "--baseline", old).stdout
    assert gym.report(old, "--baseline", old)["notes"] == []
