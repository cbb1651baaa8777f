"""Episodes with `isolation = "container"`, through a service."""

import itertools
import os
import signal

import httpx
import psutil
import pytest
from tests.containers import sleeping
from tests.sample_envs.bash_session import SERVE
from tests.sampling.conftest import searching  # noqa: F401
from tests.support import CACHE, ENVS, eventually, running, served

from forkgym import GymError
from forkgym.client import Client

FILE = ENVS / "bash_session.py"
NAMES = ("Bash", "Restarting", "Replayed", "Swallowing", "WithClosure")
CLOCK = "date +%N"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("containers")


@pytest.fixture(scope="module")
def service(folder):
    envs = (f"{FILE}:{name}" for name in NAMES)
    with served(*envs, "--no-model", "--container-dir", folder) as service:
        yield service
    assert not list(folder.glob("*/*"))


@pytest.fixture
def gym(service, folder):
    with Client(service.url) as client:
        yield client
    eventually(lambda: not inits(service) and not list(folder.glob("*/*/[0-9]*")))


def inits(service):
    return [each for each in service.descendants() if name_of(each) == "init"]


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


def test_a_fork_is_a_copy_where_a_replay_would_differ(gym):
    with gym.reset("bash", "only") as parent:
        secret = parent.step(f"x=$({CLOCK}); head -c 9M /dev/zero > /large; echo $x").text
        for fork in parent.fork(2):
            assert fork.step("echo $x; x=0; rm /large").text == secret
            fork.close()
        assert parent.step("echo $x; ls /large").text == f"{secret}/large\n"


@pytest.mark.parametrize(
    ("env", "earlier"), [("bash", "true"), ("restarting", CLOCK), ("replayed", "true")]
)
def test_a_branch_earns_what_its_parent_would_with_its_server(gym, env, earlier):
    with gym.reset(env, "only") as parent:
        parent.step(earlier)
        parent.step(SERVE)
        (fork,) = parent.fork()
        for each in (fork, parent):
            each.step("touch /done")
            assert each.step("finish").reward == 1


@pytest.mark.parametrize("env", ["bash", "restarting"])
def test_a_fork_that_cannot_get_its_processes_back_is_refused(gym, env):
    with gym.reset(env, "only") as parent:
        parent.step(f"{CLOCK}; touch /done; {SERVE.replace('600', '700')}")
        with pytest.raises(GymError, match=r"a copy would lose what .* \(sleep 700\)") as error:
            parent.fork()
        assert error.value.code == "replay_diverged"
        assert parent.reward().reward == 1
        parent.step("kill %1; wait")
        parent.fork()[0].close()


def test_a_step_waits_for_a_server_that_is_still_starting(gym):
    with gym.reset("bash", "only") as episode:
        episode.step("(for i in {1..20000}; do :; done; touch /done; exec sleep 600) &")
        assert episode.step("ls /done").text == "/done\n"


def test_a_replay_gives_a_server_the_time_that_it_had_between_turns(gym, service):
    with gym.reset("bash", "only") as parent:
        parent.step("(sleep 0.5; touch /up; exec sleep 600) &")
        eventually(lambda: sleeping(service, "sleep", "600"))
        parent.step("[ -e /up ] && x=called")
        (fork,) = parent.fork()
        with fork:
            assert fork.step("echo $x").text == "called\n"


def test_a_replay_whose_processes_differ_is_refused(gym, service):
    with gym.reset("bash", "only") as parent:
        parent.step(f"{SERVE}; sleep 700 | cat -u &")
        eventually(lambda: sleeping(service, "cat", "-u") and sleeping(service, "sleep", "700"))
        (doomed := sleeping(service, "cat", "-u")).kill()
        eventually(lambda: not doomed.is_running())
        with pytest.raises(GymError, match=r"now runs cat, sleep .* and ran sleep"):
            parent.fork()


@pytest.mark.parametrize(
    ("work", "path"), [("echo tick >> /log", "/log"), ("rm /queue/job", "/queue")]
)
def test_a_replay_that_lacks_the_work_of_a_timer_is_refused(gym, service, work, path):
    with gym.reset("bash", "only") as parent:
        parent.step(f"mkdir /queue; touch /queue/job; (sleep 600; {work}; sleep 700; :) &")
        eventually(lambda: sleeping(service, "sleep", "600"))
        sleeping(service, "sleep", "600").send_signal(signal.SIGPIPE)  # The time is up, silently.
        eventually(lambda: sleeping(service, "sleep", "700"))
        parent.step("touch /log")
        with pytest.raises(GymError, match=f"background processes left {path} different") as error:
            parent.fork()
        assert error.value.code == "replay_diverged"


def test_a_background_file_that_is_too_large_to_compare_is_not_called_different(gym, service):
    with gym.reset("bash", "only") as parent:
        parent.step("(sleep 600; head -c 17000000 /dev/zero > /big; sleep 700; :) &")
        eventually(lambda: sleeping(service, "sleep", "600"))
        sleeping(service, "sleep", "600").send_signal(signal.SIGPIPE)
        eventually(lambda: sleeping(service, "sleep", "700"))
        with pytest.raises(GymError, match=r"cannot be compared: /big \(.* more than") as error:
            parent.fork()
        assert error.value.code == "replay_diverged"
        assert "differ" not in str(error.value) and "restart_processes" in str(error.value)


def test_a_fork_cannot_reach_its_parents_container_through_a_closure(gym):
    with gym.reset("withclosure", "only") as parent:
        (fork,) = parent.fork()
        assert fork.step("touch /leak").failure["kind"] == "shared_state"
        assert parent.step("echo /leak*").text == "/leak*\n"


def test_a_step_that_times_out_is_scored_as_it_stands(gym, service):
    with gym.reset("bash", "only") as episode:
        episode.step(f"{CLOCK}; touch /done; {SERVE}")
        url = f"{service.url}/v1/episodes/{episode.state.episode_id}/step"
        state = httpx.post(
            url, json={"action": "sleep 700", "step_timeout": 0.1}, trust_env=False
        ).json()
        assert (state["stop_reason"], state["reward"]) == ("timeout", 1), state
        assert state["incidents"] == {"step_timeout": 1}


def test_a_lost_container_is_a_failure_even_if_the_environment_hides_it(gym, service):
    with gym.reset("swallowing", "only") as episode:
        (init,) = inits(service)
        init.kill()
        assert "killed from outside" in episode.step("true").failure["message"]


@pytest.mark.parametrize("killed", [["forkgym-zygote"], ["forkgym-cleaner", "forkgym-zygote"]])
def test_a_killed_launcher_is_replaced_and_its_files_are_removed(gym, service, folder, killed):
    with gym.reset("bash", "only") as episode:
        episode.step(SERVE)
        doomed = service.descendants()
        for name in killed:
            next(each for each in doomed if name_of(each) == name).kill()
        eventually(lambda: not running(doomed))
        assert bool(list(folder.glob("*/*"))) == ("forkgym-cleaner" in killed)
        assert episode.step("true").failure
    with gym.reset("bash", "only") as episode:
        assert episode.step("echo back").text == "back\n"


@pytest.mark.slow
def test_nothing_is_left_after_the_service_is_killed(tmp_path):
    with (
        served(f"{FILE}:Bash", "--no-model", "--container-dir", tmp_path) as service,
        Client(service.url) as gym,
    ):
        episode = gym.reset("bash", "only")
        episode.step("head -c 9M /dev/zero > /large")
        episode.fork()[0].step(f"({SERVE})")
        processes = service.descendants()
        assert "sleep" in map(name_of, processes)
        os.killpg(service.process.pid, signal.SIGKILL)
        eventually(lambda: not running(processes))
        assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("sampler", ["tree", pytest.param("mcts", marks=pytest.mark.slow)])
async def test_a_search_branches_the_shell(searching, sampler):  # noqa: F811
    def reply(prompt, sampling):
        return f"x=$x-{sampling.seed % 1000}.$({CLOCK}); echo $x"

    narrow = {"chains": 1, "group_size": 4} if sampler == "tree" else {"width": 2}
    async with searching(reply, f"{FILE}:Bash", cache_dir=CACHE) as gym:
        group = await gym.group(sampler, max_turns=3, **narrow)
    trails = set()
    for rollout in group["rollouts"]:
        assert not rollout["failure"]
        seen = [each["content"].strip() for each in rollout["messages"] if each["role"] == "user"]
        for earlier, later in itertools.pairwise(["", *seen[1:]]):
            assert later.rpartition("-")[0] == earlier
        trails.add(tuple(seen[1:]))
    assert len({trail[0] for trail in trails}) < len(trails)  # Some share a turn with its clock.
