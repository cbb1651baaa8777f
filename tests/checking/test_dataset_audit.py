"""`gym check --data`: every row is played, and those whose grading is wrong are listed."""

import json

import pytest
from tests.checking.checking import having
from tests.support import ENVS, run_gym

slow = pytest.mark.slow
ANSWERS = {
    "first": "paris",
    "capital": "Rome",
    "signed": "-12",
    "dash": "-",
    "crash": "crash",
    "unsolvable": "unsolvable",
    "unknown": "unknown",
    "last": "oslo",
}
UNTRUSTED = {
    "capital": ("line 2", {"false_zero"}),
    "signed": ("line 3", {"false_one"}),
    "dash": ("line 4", {"empty_reply"}),
    "crash": ("line 5", {"failure"}),
    "unsolvable": ("line 6", {"failure"}),
}


@pytest.fixture
def audit(check, tmp_path):
    """The other checks try only the first row, so whatever is found is the audit's finding."""

    def run(answers, *flags, env="Quiz"):
        rows = ({"id": name, "prompt": "Name it.", "answer": a} for name, a in answers.items())
        (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        return check(env, "--data", data, "--tasks", 1, *flags, file="quiz.py")

    return run


@pytest.mark.parametrize("env", ["Quiz", pytest.param("ForkedQuiz", marks=slow)])
def test_each_untrusted_row_is_listed_with_its_place_and_cause(audit, env, tmp_path):
    code, output = audit(ANSWERS, "--json", env=env)
    report = json.loads(output)
    rows = report["rows"]
    found = {r["id"]: (r["place"], {f["cause"] for f in r["findings"]}) for r in rows["untrusted"]}
    assert (code, report["passed"], found) == (1, False, UNTRUSTED)
    assert [c["name"] for c in report["checks"] if c["verdict"] == "failed"] == ["rows"]
    assert (rows["loaded"], rows["audited"], rows["trusted"]) == (8, 8, 2)
    file = str(tmp_path / "rows.jsonl")
    assert rows["without_solution"] == [{"id": "unknown", "file": file, "place": "line 7"}]


def test_the_text_names_each_row_and_counts_those_without_a_solution(audit):
    code, output = audit(ANSWERS)
    assert (code, having("FAIL|warn", output)) == (1, ["rows"]), output
    assert "2 passed, 5 cannot be trusted, and 1 could be audited only in part" in output
    assert "rows.jsonl, line 2, id 'capital': The solution scores 0" in output
    assert "rows.jsonl, line 3, id 'signed': The wrong solution '12' scores 1" in output
    assert "id 'crash': The solution failed: ValueError: This row breaks the grader." in output
    assert "id 'unsolvable': solution() failed: ValueError" in output


@slow
@pytest.mark.parametrize(("answer", "verdict"), [("oslo", "ok"), ("unknown", "warn")])
def test_a_file_without_a_wrong_grade_passes(audit, answer, verdict):
    code, output = audit({"first": "paris", "second": answer})
    assert code == 0 and "rows" in having(verdict, output), output


@slow
def test_a_sample_is_spread_from_the_first_row_to_the_last(audit):
    code, output = audit(ANSWERS | {"last": "Oslo"}, "--rows", 2, "--json")
    rows = json.loads(output)["rows"]
    assert (code, rows["loaded"], rows["audited"]) == (1, 8, 2)
    assert [row["id"] for row in rows["untrusted"]] == ["last"]


@slow
def test_the_audit_can_be_left_out(audit):
    code, output = audit(ANSWERS, "--skip", "rows")
    assert code == 0 and "rows" in having("skip", output), output


@slow
def test_bad_rows_that_were_left_out_are_listed_and_move_no_place(audit):
    answers = {"first": "paris", "bad": "refused", "capital": "Rome"}
    rows = json.loads(audit(answers, "--skip-bad-rows", "--json")[1])["rows"]
    assert [(r["place"], r["problem"]) for r in rows["left_out"]] == [
        ("line 2", "This answer cannot be graded.")
    ]
    assert [(row["id"], row["place"]) for row in rows["untrusted"]] == [("capital", "line 3")]


@slow
def test_an_environments_own_tasks_are_audited_on_request_with_progress():
    done = run_gym("check", f"{ENVS / 'broken.py'}:WrongSolution", "--tasks", 1, "--rows", 100)
    assert done.returncode == 1 and "Task 't3': The solution scores 0" in done.stdout
    assert "3/3 rows, 1 not to be trusted" in done.stderr
