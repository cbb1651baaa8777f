"""Tests that the fork server's processes are built, rebuilt, evicted and never left behind."""

import contextlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from tests.support import ENVS, PROBES, eventually, refusal, running, served

from forkgym import GymError
from forkgym.client import Client


def pids(episode):
    """Return the pids of the episode's process, its task process and its zygote."""
    state = episode.step("f'{os.getpid()} {self.template_pid} {self.zygote_pid}'")
    return [int(pid) for pid in state.text.split()]


def kill(*victims):
    processes = [psutil.Process(pid) for pid in victims]
    for process in processes:
        process.kill()
    eventually(lambda: not running(processes))


def test_episodes_of_a_task_share_a_task_process_and_all_share_a_zygote(client):
    first, second, other = (pids(client.reset("forked", task)) for task in "aab")
    assert len({first[0], second[0], other[0]}) == 3
    assert first[1] == second[1] != other[1]
    assert first[2] == second[2] == other[2]


async def test_a_sandbox_forks_although_its_zygote_started_in_a_busy_service(scripted):
    """The zygote then inherits a socket whose number is above a sandbox's limit on open files."""
    with contextlib.ExitStack() as files:
        for _ in range(300):
            files.enter_context(open(os.devnull))
        async with scripted(["unused"], env=PROBES["sandboxed"]) as client:
            episode = await client.reset("sandboxed", "a")
            await episode.step("self.drawn = os.urandom(8).hex()")
            (fork,) = await episode.fork()
            assert (await fork.step("self.drawn")).text == (await episode.step("self.drawn")).text


def test_an_environment_with_requirements_gets_them_and_none_of_the_services_packages():
    with served(f"{ENVS / 'probe.py'}:WithRequirement", "--no-model") as service:
        episode = Client(service.url).reset("withrequirement", "a")
        assert episode.step("import six; six.__version__").text == "1.16.0"
        assert episode.step("import sys; sys.prefix").text != sys.prefix
        assert episode.step("import importlib.util as u; u.find_spec('pydantic')").text == "None"


def test_a_requirement_that_cannot_be_installed_is_an_error_that_names_it(tmp_path):
    (file := tmp_path / "needy.py").write_text(
        "import forkgym\nclass Needy(forkgym.Environment): requirements = ['six==1', 'six==2']"
    )
    said = refusal("serve", file, "--no-model", "--port", 0, "--cache-dir", tmp_path)
    assert "Could not build the virtual environment" in said
    assert "six" in said


def test_a_killed_zygote_and_task_process_are_rebuilt_and_live_episodes_go_on():
    with served(PROBES["graded"], "--no-model") as service:
        client = Client(service.url)
        survivor = client.reset("graded", "a")
        survivor.step("self.x = 7")
        _, task_process, zygote = pids(survivor)

        kill(task_process)
        assert survivor.reward().reward == 1.0
        _, second_task_process, same_zygote = pids(client.reset("graded", "a"))
        assert (second_task_process != task_process, same_zygote) == (True, zygote)

        kill(second_task_process, zygote)
        with ThreadPoolExecutor(4) as pool:
            zygotes = set(pool.map(lambda task: pids(client.reset("graded", task))[2], "abab"))
        assert len(zygotes) == 1
        assert zygotes != {zygote}
        assert survivor.fork()[0].step("self.x").text == "7"
        assert survivor.close().reward == 1.0


@pytest.mark.parametrize("env", ["graded", "replayed"])
def test_a_sandbox_killed_while_idle_is_restored_and_the_policy_is_not_blamed(client, env):
    episode = client.reset(env, "a")
    episode.step("self.x = 7")
    task_process = psutil.Process(int(episode.step("self.template_pid").text))
    kill(max(running(task_process.children()), key=lambda p: (p.create_time(), p.pid)).pid)
    state = episode.step("self.x")
    assert (state.text, state.info) == ("7", {})


def test_idle_episodes_expire_and_their_task_processes_go_too():
    with served(PROBES["graded"], "--no-model", "--idle-timeout", 2) as service:
        idle = len(service.descendants())
        client = Client(service.url)
        used, unused = client.reset("graded", "a"), client.reset("graded", "b")
        eventually(lambda: used.step("1") and health(service)["live_episodes"] == 1)
        with pytest.raises(GymError, match=r"expired after 2 s idle.*--idle-timeout") as error:
            unused.step("1")
        assert (error.value.status, error.value.code) == (404, "episode_expired")
        used.close()
        eventually(lambda: len(service.descendants()) == idle)


def test_the_number_of_unused_task_processes_is_limited():
    with served(PROBES["forked"], "--no-model", "--max-templates", 1) as service:
        client, task_processes = Client(service.url), []
        for task in ("a", "b", "held-out"):
            with client.reset("forked", task) as episode:
                task_processes.append(psutil.Process(pids(episode)[1]))
        eventually(lambda: running(task_processes) == task_processes[-1:])


def test_a_full_service_answers_429_until_an_episode_ends():
    with served(PROBES["forked"], "--no-model", "--max-episodes", 3) as service:
        client = Client(service.url, retries=0)
        episode = client.reset("forked", "a")
        with pytest.raises(GymError, match="--max-episodes") as error:
            episode.fork(3)
        assert error.value.status == 429
        ending, _ = episode.fork(2)
        reply = httpx.post(f"{service.url}/v1/envs/forked/reset", json={"task_id": "a"})
        assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
        ending.step("Step('', True)")
        assert client.reset("forked", "a").state.failure is None


def test_no_process_is_admitted_without_free_memory():
    more_than_there_is = psutil.virtual_memory().total >> 20
    flags = ("--no-model", "--min-free-memory", more_than_there_is)
    with served(PROBES["forked"], PROBES["plain"], *flags) as service:
        client = Client(service.url, retries=0)
        with pytest.raises(GymError, match="MB of memory are free") as error:
            client.reset("forked", "a")
        assert error.value.status == 429
        assert client.reset("plain", "a").state.failure is None


def test_processes_and_descriptors_return_to_where_they_were():
    def cycle(task):
        with client.reset("graded", task) as episode:
            episode.step("os._exit(0)")
            episode.step("self.x = 7")
            assert episode.fork()[0].close().reward == 1.0

    with served(PROBES["graded"], "--no-model") as service, Client(service.url) as client:
        count = lambda: (len(service.descendants()), psutil.Process(service.process.pid).num_fds())  # noqa: E731
        cycle("a")
        eventually(lambda: count()[0] == 3)  # The subreaper, the zygote and the task process.
        before = count()
        for _ in range(40):
            cycle("a")
        eventually(lambda: count() == before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_service(number):
    with served(PROBES["graded"], PROBES["forked"], "--no-model", "--drain-timeout", 1) as service:
        client = Client(service.url, retries=0)
        client.reset("graded", "a").fork(3)
        client.reset("forked", "a").step(
            "import subprocess; self.x = subprocess.Popen(['sleep', '999'], start_new_session=True)"
        )
        spinner = client.reset("graded", "b")
        spinning = psutil.Process(pids(spinner)[0])
        with ThreadPoolExecutor(1) as pool:
            pool.submit(spinner.step, "while True: pass")
            eventually(lambda: spinning.cpu_times().user > 0.1)
            family = service.descendants()
            os.killpg(service.process.pid, number)  # As a terminal does for Ctrl-C.
            service.process.wait(30)
        if number == signal.SIGKILL:
            eventually(lambda: not running(family))
        else:
            assert (service.process.returncode, running(family)) == (0, [])
            assert "Traceback" not in service.output()


def health(service):
    return httpx.get(f"{service.url}/healthz").json()
