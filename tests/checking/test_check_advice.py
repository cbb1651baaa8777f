"""`gym check`: the advice follows the cause, and a model's randomness hides no check."""

import http.server
import json
import random
import re
import threading

import pytest
from tests.checking.checking import having
from tests.support import free_port

slow = pytest.mark.slow

# The check that fails, what its advice must say, and what it must not say.
ADVICE = {
    "ReadsFile": ("reset", r"cannot write any file.* warm\(\) or load\(\)", "tasks()"),
    "WritesFile": ("reset", "cannot write any file", "tasks()"),
    "OpensSocket": ("reset", "has no network", "tasks()"),
    "RunsProgram": ("reset", "cannot start a program", "tasks()"),
    "ImportsNeighbour": ("reset", "Import your own modules at the top", "tasks()"),
    "ReadsFileInStep": ("step", "cannot write any file", "forkgym.Step"),
    "ReadsFileInGrade": ("rewards", "cannot write any file", "reward_defaults"),
    "CatchesTheBan": ("solution", "cannot write any file", "solution()"),
    "ReadsPrivate": ("reset", "Task.private is empty in a sandboxed", "tasks()"),
    "ReadsPrivateInStep": ("step", "Task.private is empty in a sandboxed", "forkgym.Step"),
    "OutOfMemory": ("solution", "--code-memory", "solution()"),
    "SetAsEvidence": ("reset", r"JSON values from evidence\(\)", "reset()"),
    "LoadRaises": ("reset", r"which load\(\) raised", "reset()"),
    "ResetRaises": ("reset", r"which reset\(\) raised", "tasks()"),
    "LacksPackage": ("reset", "Install the missing package", "tasks()"),
    "Exits": ("step", "process ended", "forkgym.Step"),
    "SetAsInfo": ("step", "JSON values in Step.info", "forkgym.Step"),
    "RewardTooEarly": ("rewards", "even before the first action", "reward_defaults"),
    "PaysByDefault": ("doing-nothing", "gets reward_defaults", "drop tasks"),
    "ScoresTen": ("solution", "1 is its maximum", "seed"),
    "OnlySeedZero": ("solution", "work with every seed", "reward"),
    "GivesUp": ("solution", "refuses to grade", "seed"),
    "AcceptsNearMiss": ("solution", "tell this attempt from the solution", "seed"),
    "SharesFileBetweenProcesses": ("episodes", "share something outside", "isolation"),
    "ShowsProcessId": ("forks", "always forked by copying", "branching"),
    "ReplayedGlobal": ("forks", "replays the actions", "branching"),
}
ADVICE_IN_BROKEN = {
    "NoTasks": ("reset", r"at least one Task from tasks\(\)", "reset()"),
    "ResetReturnsNothing": ("reset", r"reset\(\)'s observation as text", "tasks()"),
    "Undeclared": ("rewards", "in reward_defaults", "finite"),
    "NotFinite": ("rewards", "finite numbers", "reward_defaults"),
    "SolutionRaises": ("solution", r"which solution\(\) raised", "seed"),
    "Formats": ("malformed-actions", r"In reward\(\)", "ToolError"),
    "DividesByZero": ("malformed-actions", "ToolError.*left out of training", "sandbox"),
    "SandboxedDividesByZero": ("malformed-actions", "undoes the step", "left out of training"),
    "CloseRaises": ("resource-leaks", r"which close\(\) raised", "release"),
    "Leaky": ("resource-leaks", "in a global", "close()"),
}
QUICK = ("ReadsFile", "ResetRaises", "AcceptsNearMiss")


def advice(output):
    (fix,) = re.findall(r"^ +Fix: (.*)", output, re.M)
    return fix


@pytest.mark.parametrize(
    "env", [e if e in QUICK else pytest.param(e, marks=slow) for e in ADVICE | ADVICE_IN_BROKEN]
)
def test_the_advice_follows_the_cause(check, env):
    name, true, untrue = (ADVICE | ADVICE_IN_BROKEN)[env]
    code, output = check(env, "--tasks", 1, file="misadvised.py" if env in ADVICE else "broken.py")
    assert (code, having("FAIL|warn", output)) == (1, [name]), output
    assert re.search(true, advice(output)) and untrue not in advice(output), output


@slow
def test_a_sandbox_that_follows_the_advice_passes(check):
    code, output = check("SandboxedAsAdvised", file="misadvised.py")
    assert (code, having("FAIL|warn|skip", output)) == (0, []), output


@slow
def test_a_database_that_all_episodes_inherit_is_named_by_each_check_that_it_spoils(check):
    code, output = check("WarmDatabase", "--json", file="stores.py")
    results = {each["name"]: each for each in json.loads(output)["checks"]}
    failed = [name for name, each in results.items() if each["verdict"] == "failed"]
    assert (code, failed) == (1, ["solution", "same-seed", "episodes"]), output
    assert all("own state in reset()" in results[name]["fix"] for name in failed), output
    assert "scored 1 in another play" in results["solution"]["fix"]
    assert results["forks"]["verdict"] == "skipped"


@slow
def test_a_scoring_that_hangs_is_told_of_its_limit(check):
    skipped = ("doing-nothing", "same-seed", "resource-leaks")
    flags = [word for name in skipped for word in ("--skip", name)]
    _, output = check("Hangs", "--tasks", 1, "--env-timeout", 3, *flags, file="misadvised.py")
    assert re.search(r"reward\(\) computes or waits for.*--env-timeout", advice(output)), output


class Model(http.server.BaseHTTPRequestHandler):
    """Some words are in nearly every reply, as with a real model, and so look fixed at first."""

    def do_GET(self):
        words = random.choices(
            ["the", "a", "please", "order"], [8, 4, 2, 1], k=random.randint(3, 9)
        )
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join(words).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def with_model(check):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        env = {"MODEL_URL": f"http://127.0.0.1:{server.server_port}"}
        yield lambda name, *flags: check(
            name, "--tasks", 1, *flags, file="simulated_user.py", env=env
        )
        server.shutdown()


@pytest.mark.parametrize(
    "env",
    ["Asks", *(pytest.param(e, marks=slow) for e in ("AsksAsync", "ForkedAsks", "JudgedAtRandom"))],
)
def test_an_environment_that_asks_a_model_gets_every_check_and_passes(with_model, env):
    code, output = with_model(env)
    assert (code, having("FAIL|warn|skip", output)) == (0, ["same-seed"]), output
    assert "It calls the server at 127.0.0.1:" in advice(output)


@slow
@pytest.mark.parametrize("flags", [(), ("--skip", "same-seed")])
def test_state_that_forks_share_is_found_beside_a_models_words(with_model, flags):
    code, output = with_model("SharesItsCount", *flags)
    assert (code, having("FAIL", output)) == (1, ["forks"]), output
    assert "closures" in output


@slow
def test_a_replay_that_would_ask_the_model_again_fails(with_model):
    code, output = with_model("Replays")
    assert (code, having("FAIL", output)) == (1, ["forks"]), output
    assert "asks the model again" in output


@slow
def test_a_model_does_not_excuse_a_reset_that_never_asks_it(with_model):
    code, output = with_model("AlsoUnseeded")
    assert (code, having("FAIL|warn", output)) == (1, ["same-seed"]), output
    assert "random.Random(seed)" in advice(output)


@slow
def test_a_model_that_is_not_on_the_network_can_be_declared(check):
    code, output = check("Unseeded", "--tasks", 1)
    assert code == 1 and "--calls-model" in advice(output) and "forks" in having("ok", output)
    for name in ("Unseeded", "SandboxedUnseeded"):
        code, output = check(name, "--tasks", 1, "--calls-model")
        assert (code, having("FAIL|warn|skip", output)) == (0, ["same-seed"]), output


@slow
def test_a_model_that_is_down_is_named_as_the_cause(check):
    env = {"MODEL_URL": f"http://127.0.0.1:{free_port()}"}
    code, output = check("AsksAsync", file="simulated_user.py", env=env)
    assert (code, having("FAIL", output)) == (1, ["step"]), output
    assert "Check that the server is running" in advice(output)
