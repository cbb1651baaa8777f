"""Wraps one of tau2-bench's domains: its tasks, prompts, data and tools."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from tau2.agent.llm_agent import LLMAgent
from tau2.data_model.message import ToolCall
from tau2.data_model.tasks import Task
from tau2.orchestrator.orchestrator import DEFAULT_FIRST_AGENT_MESSAGE
from tau2.registry import registry
from tau2.runner.build import build_user

from forkgym_envs.tau2.conversation import Role, ToolsBroke

GREETING: str = DEFAULT_FIRST_AGENT_MESSAGE.content
CALCULATE_SECONDS = 2.0
NO_MODEL = "unused"  # The package's agent and user are built only for their prompts.


def tasks_of(domain: str, split: str) -> list[dict[str, Any]]:
    """Return the split's tasks as JSON values. A domain that lacks the split has none."""
    if split not in registry.get_task_splits_loader(domain)():
        return []
    return [task.model_dump(mode="json") for task in registry.get_tasks_loader(domain)(split)]


def parse_task(fields: dict[str, Any]) -> Any:
    return Task.model_validate(fields)


class Domain:
    """Implements `World`. Each episode and each grader changes its own fork of one instance."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.environment = registry.get_env_constructor(name)()

    def agent_tools(self) -> list[dict[str, Any]]:
        return [tool.openai_schema for tool in self.environment.get_tools()]

    def agent_prompt(self) -> str:
        return str(LLMAgent([], self.environment.get_policy(), NO_MODEL).system_prompt)

    def user_of(self, task: Any) -> tuple[str, list[dict[str, Any]]]:
        """Return the simulated user's system prompt and its tools."""
        user = build_user("user_simulator", self.environment, task, llm=NO_MODEL)
        return user.system_prompt, [tool.openai_schema for tool in user.tools or ()]

    def set_up(self, task: Any, messages: Sequence[Any] = ()) -> None:
        """Put the data in the task's first state, and then replay the writes in `messages`."""
        first = task.initial_state
        self.environment.set_state(
            initialization_data=first and first.initialization_data,
            initialization_actions=first and first.initialization_actions,
            message_history=list(messages),
            strict=False,  # A result that holds NaN would not equal itself.
        )

    def hashes(self) -> tuple[str | None, str | None]:
        return self.environment.get_db_hash(), self.environment.get_user_db_hash()

    def call(self, role: Role, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        with _blame_the_caller(), _limit_calculation(name):
            call = ToolCall(name=name, arguments=arguments, requestor=role)
            result = self.environment.get_response(call)
        return result.content, result.error

    def sync(self) -> None:
        with _blame_the_caller():
            self.environment.sync_tools()


@contextlib.contextmanager
def _blame_the_caller() -> Iterator[None]:
    """Report an error that the package does not catch. Its tools store arguments of any type."""
    try:
        yield
    except Exception as error:
        raise ToolsBroke from error


@contextlib.contextmanager
def _limit_calculation(tool: str) -> Iterator[None]:
    """Make an endless power in the tool `calculate`, such as 9**9**9, an error of that tool."""

    def give_up(*_: object) -> NoReturn:
        raise ValueError("The calculation takes too long")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, CALCULATE_SECONDS if tool == "calculate" else 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
