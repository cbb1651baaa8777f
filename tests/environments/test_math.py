import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tests.environments.searching import SEARCH
from tests.support import ENVS, ROOT, refusal, served

from forkgym import Action, ToolCall
from forkgym.client import Client
from forkgym_envs.math.environment import Math

GOLD = {
    "half": r"\frac{1}{2}",
    "aime": "025",
    "gsm": "She sold 600 + 600 = 1,200.\n#### 1,200",
    "zero": 0,
    "small": 1e-05,
    "pair": "(3, 5)",
    "poly": "2x^2 + 7x - 15",
    "secret": "9081726354",
    "faulty": r"\sqrt{2}",
}
NEVER_ENDS = r"\boxed{endless}"


@pytest.fixture(scope="module")
def math(tmp_path_factory):
    data = tmp_path_factory.mktemp("math") / "problems.jsonl"
    rows = ({"id": k, "problem": "Solve.", "answer": v, "solution": v} for k, v in GOLD.items())
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ("--option", "python=true", "--option", "grade_seconds=0.3", "--code-timeout", 2)
    env = f"{ENVS / 'faulty_math.py'}:Math"
    with (
        served(env, "--no-model", "--data", data, *options) as service,
        Client(service.url) as client,
    ):
        client.data = data
        yield client


def answered(client, task, reply):
    return client.reset("math", task).step(reply)


def python(code):
    return Action(tool_calls=(ToolCall("python", json.dumps({"code": code}), "call"),))


@pytest.mark.parametrize(
    ("task", "reply", "reward", "vote"),
    [
        ("half", r"So it is $\boxed{\dfrac{2}{4}}$.", 1, "1/2"),
        ("half", r"\boxed{1} or rather \boxed{0.5}", 1, "1/2"),
        ("half", r"\boxed{0.5} or rather \boxed{1}", 0, "1"),
        ("half", r"\boxed{0.5, 1}", 0, "0.5,1"),
        ("half", r"<think>\boxed{0.5}</think>I do not know.", 0, None),
        ("half", r"<think>Perhaps \boxed{0.5}", 0, None),
        ("half", r"\boxed{\frac{1}{2}", 0, None),
        ("half", "", 0, None),
        ("half", r"\boxed{9^{9^{9^{9^{9}}}} + x}", 0, "9^{9^{9^{9^{9}}}}+x"),
        ("aime", r"\boxed{25}", 1, "25"),
        ("aime", r"\boxed{\frac{50}{2}}", 1, "25"),
        ("gsm", r"\boxed{\$1{,}200.00}", 1, "1200"),
        ("zero", r"\boxed{0}", 1, "0"),
        ("zero", r"\boxed{1 000}", 0, "1000"),
        ("small", r"\boxed{1e-05}", 1, r"1\times 10^{-5}"),
        ("pair", r"\boxed{\left( 3, 5 \right)}", 1, "(3,5)"),
        ("pair", r"\boxed{(5, 3)}", 0, "(5,3)"),
        ("poly", r"\boxed{(2x-3)(x+5)}", 1, "(2x-3)(x+5)"),
    ],
)
def test_answers_are_graded_through_the_service(math, task, reply, reward, vote):
    state = answered(math, task, reply)
    assert (state.terminated, state.failure, state.incidents) == (True, None, {})
    assert (state.reward, state.info.get("answer")) == (reward, vote)
    assert state.rewards["reward/answered"] == (vote is not None)


def test_a_huge_reply_of_open_boxes_is_a_plain_zero(math):
    state = answered(math, "half", "\\boxed{" * 50_000)
    assert (state.terminated, state.reward, state.incidents) == (True, 0, {})


@pytest.mark.parametrize("reply", [r"\boxed{2^{1/2}}", "No answer."])
def test_a_graders_exception_is_a_failure(math, reply):
    assert "ZeroDivisionError" in answered(math, "faulty", reply).failure["message"]


def test_an_exception_that_only_one_answer_causes_is_a_scored_zero(math):
    state = answered(math, "half", r"\boxed{poison}")
    assert (state.scored, state.reward, state.incidents) == (True, 0, {"ungraded": 1})


def test_answers_that_hang_the_grader_are_scored_zeros_and_hold_up_no_other(math):
    """Each grading has a process of its own, so there is no pool for these to drain."""
    with ThreadPoolExecutor(4) as pool:
        hung = [pool.submit(answered, math, "half", NEVER_ENDS) for _ in range(4)]
        assert answered(math, "half", r"\boxed{0.5}").reward == 1
    for state in (each.result() for each in hung):
        assert (state.scored, state.reward, state.failure) == (True, 0, None)
        assert state.incidents == {"ungraded": 1, "grade_timeout": 1}
    assert answered(math, "half", r"\boxed{0.5}").reward == 1


def test_the_python_tool_keeps_its_variables_through_errors_and_hangs(math):
    assert [tool["function"]["name"] for tool in math.envs()[0]["tools"]] == ["python"]
    episode = math.reset("math", "half")
    assert episode.step(python("import sympy\nx = sympy.Rational(2, 4)\nprint(1)")).text == "1\n"
    assert episode.step(python("x\n1 / 0")).text == "Line 2: ZeroDivisionError: division by zero\n"
    assert "timed out" in episode.step(python("x = 0\nimport time; time.sleep(99)")).text
    assert "characters cut" in episode.step(python("print('a' * 10**6)")).text
    assert episode.step(python("x")).text == "1/2\n"
    assert episode.step(r"\boxed{1/2}").reward == 1


def test_the_python_tool_finds_the_answer_in_neither_memory_nor_files(math):
    search = f"{SEARCH}\nholds('.evloS'), holds({GOLD['secret'][::-1]!r})"
    episode = math.reset("math", "secret")
    assert episode.step(python(search)).text == "(True, False)\n"
    for path in (math.data, ROOT / "environments/forkgym_envs/math/starter.jsonl"):
        assert "PermissionError" in episode.step(python(f"open({str(path)!r}).read()")).text


def test_only_the_prompt_of_a_row_reaches_the_episode():
    task = Math.task_from("a", {"prompt": "Solve.", "answer": r"So $\boxed{7}$.", "solution": "7"})
    assert (task.data, task.private) == ({"prompt": "Solve."}, {"answer": "7"})


@pytest.mark.slow
def test_bad_rows_and_options_are_refused(tmp_path):
    (data := tmp_path / "rows.jsonl").write_text('{"problem": "Solve.", "result": 1}\n')
    assert "--answer-column" in refusal("rollout", "math", "--policy", "reference", "--data", data)
    assert "not a regular" in refusal("serve", "math", "--option", "answer_pattern=(")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [("math", "mpmath", "math"), ("reasoning_gym", "reasoning_gym", "reasoning-gym")],
)
def test_a_missing_extra_is_named(env, module, extra, tmp_path):
    code = f"import sys; sys.modules[{module!r}] = None; import forkgym_servers.cli.main as m"
    command = [sys.executable, "-c", f"{code}; m.main()", "serve", env, "--no-model", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert f"pip install '.[{extra}]'" in done.stderr
