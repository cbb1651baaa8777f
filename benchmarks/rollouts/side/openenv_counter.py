"""OpenEnv's side: the counter, served as its own template serves an environment."""

from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State


class Add(Action):
    text: str


class Total(Observation):
    total: int


class Blocking(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    total = 0

    def reset(self, seed=None, episode_id=None, **_):
        self.total = 0
        return Total(total=0)

    def step(self, action, timeout_s=None, **_):
        self.total += int(action.text) if action.text.isdecimal() else 0
        return Total(total=self.total, reward=0.0)

    @property
    def state(self):
        return State()


class Async(Blocking):
    async def step_async(self, action, timeout_s=None, **_):
        return self.step(action)


def __getattr__(name):
    """Only the application that is asked for is built."""
    if name not in ("blocking", "quick"):
        raise AttributeError(name)
    return create_app(Blocking if name == "blocking" else Async, Add, Total, max_concurrent_envs=64)
