"""A small runtime for trusted, blocking environments: it runs them on the loop, and copies them.

It sets no deadlines, so a method that hangs stops the whole service.
"""

import contextlib
import copy
import inspect

from forkgym.environment import Environment
from forkgym.errors import BadRequest
from forkgym.runtimes import return_value_checks as checks
from forkgym.runtimes.env_adapter.plain_results import plain_error, plain_rewards, plain_step
from forkgym.runtimes.inprocess.task_source import InProcessTaskSource
from forkgym.runtimes.protocol import EnvironmentFailure, Runtime


@contextlib.contextmanager
def reported_errors():
    try:
        yield
    except (Exception, SystemExit) as error:
        raise EnvironmentFailure.reported(plain_error(error)) from None


class CopyingRuntime(Runtime):
    def __init__(self, env_spec, sample, settings):
        methods = (sample.reset, sample.step, sample.reward, sample.close)
        unsupported = {
            'branching = "replay"': sample.branching == "replay",
            "async methods": any(map(inspect.iscoroutinefunction, methods)),
            "grade()": type(sample).grade is not Environment.grade,
            "requirements": sample.requirements,
            "python_executable": sample.python_executable,
            "second_models": sample.second_models or sample.grader_models,
        }
        for feature, is_used in unsupported.items():
            if is_used:
                raise BadRequest(
                    f"{env_spec.name}: this runtime does not support {feature}. "
                    "Choose another isolation."
                )
        self.env_spec = env_spec
        self.task_source = InProcessTaskSource(env_spec, settings)

    async def open(self, split, task, seed):
        with reported_errors():
            environment = self.env_spec.build()
            opening = environment.reset(copy.deepcopy(task), seed)
            return CopyingInstance(environment), checks.opening(opening)


class CopyingInstance:
    def __init__(self, environment):
        self.environment = environment

    async def step(self, action):
        with reported_errors():
            return checks.step_from(plain_step(self.environment.step(action)), action)

    async def score(self):
        with reported_errors():
            return plain_rewards(self.environment.reward())

    async def fork(self):
        with reported_errors():
            return copy.deepcopy(self)

    def digest(self):
        return ""

    async def close(self):
        with reported_errors():
            self.environment.close()
