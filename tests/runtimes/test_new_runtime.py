"""A runtime is one file and one line, and it can use recovery without the fork server."""

import dataclasses

import pytest
from tests.runtimes.copying_runtime import CopyingInstance, CopyingRuntime

from forkgym import Action, GymError
from forkgym.data.settings import DataSettings
from forkgym.episodes.environment_discovery import find
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.served_environment import EnvironmentSettings, ServedEnvironment
from forkgym.runtimes.protocol import InstanceLost
from forkgym.runtimes.recovery import Recovery, Unrestorable
from forkgym.runtimes.registry import RUNTIMES
from forkgym.runtimes.settings import RuntimeSettings

ADDER = """
from forkgym import Environment, Step, Task

class Adder(Environment):
    isolation = "copying"

    def tasks(self, split):
        return [Task("five", {"goal": 5})]

    def reset(self, task, seed):
        self.total, self.data = 0, task.data
        return "Add."

    def step(self, action):
        self.total += int(action.text)
        return Step(str(self.total))

    def reward(self):
        return {"reward/success": self.total == self.data["goal"]}
"""


@pytest.fixture
def load_adder(tmp_path):
    (tmp_path / "adder.py").write_text(ADDER)
    found, settings = find(str(tmp_path / "adder.py")), RuntimeSettings(cache_dir=tmp_path)
    return lambda: ServedEnvironment(found, EnvironmentSettings(), settings, DataSettings())


async def test_one_line_in_the_table_serves_episodes_from_a_new_runtime(load_adder, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "copying", CopyingRuntime)
    env = load_adder()
    await env.start()
    parent, fork = (LiveEpisode(env, lambda _: None) for _ in range(2))
    await parent.reset(*await env.task("five", None), seed=0)
    await parent.step(Action("2"))
    await parent.branch([fork])
    assert (await fork.step(Action("3"))).text == "5"
    assert [(await episode.close()).reward for episode in (parent, fork)] == [0, 1]
    assert isinstance(env.runtime, CopyingRuntime)
    await env.stop()


@pytest.fixture
async def episode(load_adder, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "copying", CopyingRuntime)
    env = load_adder()
    await env.start()
    episode = LiveEpisode(env, lambda _: None)
    await episode.reset(*await env.task("five", None), seed=0)
    yield episode
    await env.stop()


async def test_the_example_gives_each_episode_its_own_task(episode):
    split, task = await episode.env.task("five", None)
    instance, _ = await episode.env.runtime.open(split, task, 0)
    instance.environment.data["goal"] = 6
    assert task.data == {"goal": 5}


async def test_the_example_reports_a_crash_as_the_environments_failure(episode):
    await episode.step(Action("not a number"))
    state = await episode.close()
    assert (state.failure["kind"], state.scored) == ("environment_error", False)


@pytest.mark.parametrize("method", ["step", "score", "fork", "close"])
async def test_an_error_that_a_runtime_lets_through_fails_the_episode(episode, monkeypatch, method):
    async def crash(*_):
        raise ValueError("a bug")

    monkeypatch.setattr(CopyingInstance, method, crash)
    await episode.step(Action("5"))
    if method == "fork":
        with pytest.raises(ValueError, match="a bug"):
            await episode.branch([LiveEpisode(episode.env, lambda _: None)])
    state = await episode.close()
    assert (state.stop_reason, state.scored, state.reward) == ("failed", False, 0)
    assert state.failure == {"kind": "internal_error", "message": "ValueError: a bug"}


@pytest.mark.parametrize(
    ("line", "feature"),
    [
        ('branching = "replay"', "branching"),
        ("async def close(self): pass", "async methods"),
        ('python_executable = "python3"', "python_executable"),
        ('second_models = ["judge"]', "second_models"),
    ],
)
def test_the_example_refuses_what_it_cannot_honor(tmp_path, monkeypatch, line, feature):
    monkeypatch.setitem(RUNTIMES, "copying", CopyingRuntime)
    (tmp_path / "adder.py").write_text(f"{ADDER}\n    {line}\n")
    found, settings = find(str(tmp_path / "adder.py")), RuntimeSettings(cache_dir=tmp_path)
    with pytest.raises(GymError, match=f"does not support {feature}"):
        ServedEnvironment(found, EnvironmentSettings(), settings, DataSettings())


def test_an_unknown_isolation_is_refused_with_the_known_names(load_adder):
    with pytest.raises(GymError, match="isolation must be one of none, process, sandbox"):
        load_adder()


@dataclasses.dataclass
class Box:
    """Stands in for a container that holds a sum."""

    total: int = 0
    holders: int = 1

    async def fork(self):
        if not self.holders:
            raise InstanceLost("The box is gone.")
        return Box(self.total)

    def hold(self):
        self.holders += 1

    def release(self):
        self.holders -= 1


def recovery_of_boxes(played):
    async def start():
        return Box()

    async def play(box, action):
        played.append(action.text)
        box.total += int(action.text)
        return box.total

    return Recovery(start, play)


async def test_recovery_replays_from_the_standby_or_else_from_the_reset():
    recovery, standby = recovery_of_boxes(played := []), Box(2)
    recovery.record(Action("2"), 2, 0.0)
    recovery.keep_standby(standby)
    recovery.record(Action("3"), 5, 0.0)
    fork = recovery.fork()
    recovery.release()
    assert ((await fork.restore()).total, played) == (5, ["3"])
    standby.release()
    assert ((await fork.restore()).total, played) == (5, ["3", "2", "3"])


async def test_recovery_refuses_a_replay_that_diverges():
    recovery = recovery_of_boxes([])
    recovery.record(Action("2"), 7, 0.0)
    with pytest.raises(Unrestorable, match="diverged at turn 1: the step is now 2, and was 7"):
        await recovery.restore()
