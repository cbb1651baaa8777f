"""`gym check`: each check finds its own fault, and no other check blames it."""

import asyncio
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from tests.checking.checking import having
from tests.support import ROOT, refusal, run_gym

from forkgym.checking.all_checks import CHECKS

slow = pytest.mark.slow
FAULTS = {
    "NoTasks": ("reset", "has no tasks"),
    "ResetReturnsNothing": ("reset", "must be text or a list"),
    "StepReturnsTuple": ("step", "must return a forkgym.Step"),
    "Undeclared": ("rewards", "'reward/length' is not declared"),
    "NotFinite": ("rewards", "before its first action: The reward 'reward/mean' is nan"),
    "WrongSolution": ("solution", "task 't3', with seed 0: The solution scores 0"),
    "SolutionRaises": ("solution", r"KeyError: 'solution' \(.*broken.py, line \d+\)"),
    "SolvedByNothing": ("doing-nothing", "scores 1 for no action"),
    "Shuffled": ("same-tasks", "other data"),
    "DrawnAtImport": ("same-tasks", "other data"),
    "Unseeded": ("same-seed", "differs in turn 2"),
    "RewardDraws": ("pure-reward", "scored at every turn, differs"),
    "GlobalRandom": ("episodes", "beside other episodes, differs in turn"),
    "GlobalTask": ("episodes", "differs in its rewards"),
    "Closure": ("forks", "whose sibling has played"),
    "InFile": ("forks", "forked at turn 0"),
    "FirstWord": ("empty-actions", "'': IndexError"),
    "Recursive": ("huge-actions", r"100,000 characters\): RecursionError"),
    "Formats": ("malformed-actions", "'{': ValueError"),
    "DividesByZero": ("malformed-actions", "the call share with .*: ZeroDivisionError"),
    "ReadsNumbers": ("long-numbers", "5,000 characters"),
    "TellsAtOnce": ("answer-leaks", r"private\['password'\]: 'sesame1'"),
    "TellsShortAnswer": ("answer-leaks", "'z3'"),
    "Leaky": ("resource-leaks", "3.0 MB of memory"),
    "LeaksThread": ("resource-leaks", "10 threads"),
    "LeaksSocket": ("resource-leaks", "10 open files, such as socket"),
    "LeaksFolder": ("resource-leaks", "10 temporary files"),
    "CloseRaises": ("resource-leaks", r"close\(\) failed: AttributeError"),
    "LeaksProcess": ("resource-leaks", "10 processes, such as sleep"),
    "RanksBackwards": ("solution", "In one group, the solution scores 0 and"),
    "NeedsRivals": ("rewards", "a group of one: ZeroDivisionError"),
    "PassesToNobody": ("step", "Step.player must be one of the players"),
    "RandomTurnRewards": ("same-seed", "differs in the reward and the next player"),
}
FAULTS |= {
    "SandboxedUnseeded": FAULTS["Unseeded"],
    "SandboxedDividesByZero": FAULTS["DividesByZero"],
    "ForkedInFile": FAULTS["InFile"],
    "ForkedTellsAtOnce": FAULTS["TellsAtOnce"],
    "ForkedLeaksFolder": FAULTS["LeaksFolder"],
}
FIRST_OF_EACH_CHECK = {name: env for env, (name, _) in reversed(FAULTS.items())}.values()


def test_every_check_has_an_environment_that_it_must_catch():
    assert {name for name, _ in FAULTS.values()} == {each.name for each in CHECKS}


def test_the_manual_lists_every_check():
    listed = re.findall(
        r"^\| `(\w[\w-]*)` \|", (ROOT / "docs/reference/check.md").read_text(), re.M
    )
    assert listed == [each.name for each in CHECKS]


@pytest.mark.parametrize(
    "env", [e if e in FIRST_OF_EACH_CHECK else pytest.param(e, marks=slow) for e in FAULTS]
)
def test_a_fault_is_found_by_its_own_check_and_by_no_other(check, env):
    name, finding = FAULTS[env]
    code, output = check(env)
    assert having("FAIL|warn", output) == [name], output
    assert re.search(finding, output) and output.count("Fix: ") == 1, output
    assert code == (0 if name == "long-numbers" else 1)


@pytest.mark.parametrize(
    "env",
    [
        *("Sound", "Replayed", "ListsChoices"),
        *(
            pytest.param(env, marks=slow)
            for env in (
                "TellsAtTheEnd",
                "Ranks",
                "KeepsTheLast",
                "HasNoEquality",
                "Sandboxed",
                "ForkedGlobalRandom",
                "ForkedReplayed",
            )
        ),
    ],
)
def test_a_sound_environment_passes_every_check(check, env):
    code, output = check(env)
    assert (code, having("ok", output)) == (0, [each.name for each in CHECKS]), output


@pytest.mark.parametrize(
    ("env", "finding"),
    [
        ("Database", r"a copy would share or lose /\S+/rows.db"),
        ("CopiedHiddenFolder", "FileNotFoundError|differs in its rewards"),
        pytest.param("HiddenFolder", "FileNotFoundError|differs in its rewards", marks=slow),
        pytest.param("CopiedFolder", r"a copy would share or lose /\S+/rows", marks=slow),
        pytest.param("Socket", "a copy would share or lose a socket", marks=slow),
        pytest.param("TimedDatabase", "volatile_patterns", marks=slow),
        pytest.param("WarmDatabase", r"wrote to the file /\S+/rows.db", marks=slow),
    ],
)
def test_state_that_forks_would_share_is_found(check, env, finding):
    code, output = check(env, file="stores.py")
    assert code == 1 and re.search(finding, output), output
    if env not in ("TimedDatabase", "WarmDatabase"):
        assert having("FAIL", output) == ["forks"], output


@pytest.mark.parametrize("env", ["MarkedReplay", pytest.param("ServiceDatabase", marks=slow)])
def test_an_environment_that_is_rightly_replayed_passes(check, env):
    code, output = check(env, file="stores.py")
    assert code == 0 and "forks" in having("ok", output), output


@slow
def test_a_step_that_hangs_is_reported_and_does_not_hold_up_the_exit(check):
    code, output = check("Stalls", "--env-timeout", 3)
    assert (code, having("FAIL", output)) == (1, ["huge-actions"])
    assert "did not return within 3 s" in output


@slow
def test_checks_and_tasks_can_be_left_out(check):
    code, output = check("Unseeded", "--tasks", 2, "--skip", "same-seed")
    assert "on 2 of 3 tasks of train" in output
    assert code == 0, output
    assert having("skip", output) == ["same-seed", "pure-reward", "episodes", "forks"]
    assert "Did you mean 'forks'?" in refusal("check", "game", "--skip", "fork")


def passes(*arguments):
    done = run_gym("check", *arguments, "--tasks", 1)
    assert done.returncode == 0 and not having("warn", done.stdout), done.stdout + done.stderr
    assert "solution" in having("ok", done.stdout)


@slow
@pytest.mark.parametrize(
    "env", ["appworld", "code", "game", "math", "math --option python=true", "reasoning_gym"]
)
def test_the_built_in_environments_pass(env):
    passes(*env.split())


@slow
async def test_the_judge_environment_passes_with_a_judge_that_knows_the_reference():
    async def complete(request):
        text = (await request.json())["messages"][-1]["content"]
        mark = re.search(r"SCORE-(\w+): N$", text)[1]
        response = re.search(rf"<response-{mark}>\n(.*?)\n</response-{mark}>", text, re.S)[1]
        score = 10 if len(response) > 20 and text.count(response) > 1 else 0
        choice = {"message": {"content": f"SCORE-{mark}: {score}"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with Server(app, host="127.0.0.1") as server:
        await asyncio.to_thread(passes, "judge", "--option", f"url={server.make_url('')}")
