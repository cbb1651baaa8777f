"""Defines the tau2 environment. The service can import this module without tau2-bench."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from forkgym import (
    Action,
    Environment,
    GymError,
    Message,
    ModelReply,
    Rewards,
    Step,
    Task,
    Ungradable,
)
from forkgym_envs.tau2.checkout import Checkout
from forkgym_envs.tau2.conversation import Conversation, Limits
from forkgym_envs.tau2.judging import judge_agrees
from forkgym_envs.tau2.package_import import import_tau2
from forkgym_envs.tau2.report_rows import report_rows

AS_PUBLISHED = {"request": {"temperature": 0}}


class Tau2(Environment):
    """Serve a simulated customer of a shop, an airline or a phone company (tau2-bench)."""

    isolation = "process"
    second_models = {"user": AS_PUBLISHED}

    @dataclass
    class Options:
        checkout: Path | None = None
        python: Path | None = None
        domains: list[Literal["retail", "airline", "telecom"]] = field(
            default_factory=lambda: ["retail", "airline", "telecom"]
        )
        judge: bool = True
        max_steps: int = 200
        max_errors: int = 10

    options: Options

    def __init__(self) -> None:
        options = self.options
        self._domain_names: list[str] = [*dict.fromkeys(options.domains)]
        if not self._domain_names:
            raise GymError("The option domains is empty. Name retail, airline or telecom.")
        if options.max_steps < 2 or options.max_errors < 1:
            raise GymError("Set the option max_steps to at least 2, and max_errors to at least 1.")
        self._checkout = Checkout(options.checkout, options.python, self._domain_names)
        self.python_executable = self._checkout.python
        self.splits = ["train", "test", "base", *["full"] * ("telecom" in options.domains)]
        if options.judge and "retail" in options.domains:
            self.grader_models = {"judge": AS_PUBLISHED}

    def tasks(self, split: str) -> list[Task]:
        import_tau2(self._checkout.folder)
        from forkgym_envs.tau2.domain import Domain, tasks_of

        tasks = []
        for domain in self._domain_names:
            version = self._checkout.task_version(domain)
            if domain == "retail" and not self.options.judge:
                version += ", without the judge"
            tools = json.dumps(Domain(domain).agent_tools())
            data = {"domain": domain, "version": version}
            tasks += [
                Task(f"{domain}-{each['id']}", data, {"task": each, "tools": tools})
                for each in tasks_of(domain, split)
            ]
        return tasks

    @classmethod
    def task_from(cls, task_id: str, row: Mapping[str, Any]) -> Task:
        raise GymError("tau2 takes its tasks from the clone of tau2-bench. Drop --data.")

    def tools_for(self, task: Task) -> list[dict[str, Any]]:
        return list(json.loads(task.private["tools"]))

    def warm(self, zygote: str) -> None:
        import_tau2(self._checkout.folder)
        from forkgym_envs.tau2 import domain, grading  # noqa: F401

        self._domains = {name: domain.Domain(name) for name in self._domain_names}

    def load(self, task: Task) -> None:
        from forkgym_envs.tau2.domain import parse_task
        from forkgym_envs.tau2.grading import Grader

        self._domain = self._domains[task.data["domain"]]
        self._task = parse_task(task.private["task"])
        if self._task.initial_state and self._task.initial_state.message_history:
            raise GymError(f"The task {task.id} starts in mid-conversation, which is unsupported.")
        self._user_prompt, self._user_tools = self._domain.user_of(self._task)
        self._grader = Grader(self._domain.name, self._task)

    def reset(self, task: Task, seed: int) -> list[Message]:
        from forkgym_envs.tau2.domain import GREETING

        self._domain.set_up(self._task)
        limits = Limits(self.options.max_steps, self.options.max_errors)
        self._conversation = Conversation(self._domain, self._user_prompt, self._ask_user, limits)
        return [
            {"role": "system", "content": self._domain.agent_prompt()},
            {"role": "assistant", "content": GREETING},
            {"role": "user", "content": self._conversation.open(GREETING)},
        ]

    def step(self, action: Action) -> Step:
        observation = self._conversation.play(action)
        if not (ending := self._conversation.ending):
            return Step(observation)
        done = ending in ("user_stop", "agent_error")
        return Step(observation, done, truncated=not done, info={"ending": ending})

    def evidence(self) -> dict[str, Any]:
        ending = self._conversation.ending
        return {"ending": ending, "turns": self._conversation.turns if ending else []}

    def grade(self, task: Task, evidence: Any) -> Rewards:
        """Score a conversation. Only one that the user has ended can earn anything."""
        grader, ending, turns = self._grader, evidence["ending"], evidence["turns"]
        if ending == "rejected_by_user_model":
            raise Ungradable("The policy's words kept the simulated user's model from replying.")
        solved = ending == "user_stop" and grader.passes_checks(self._domain, turns)
        if solved and grader.statements and self.options.judge:
            solved = judge_agrees(self, grader.judge_request, turns, len(grader.statements))
        return {"reward/success": float(solved)}

    @classmethod
    def report_labels(cls, task: Task) -> dict[str, str]:
        return {"version": task.data["version"]}

    @classmethod
    def summarize(
        cls,
        split: str,
        rewards: Mapping[str, Sequence[Rewards | None]],
        labels: Mapping[str, Mapping[str, str]] | None = None,
    ) -> dict[str, float | str]:
        return report_rows(rewards, labels or {})

    def _ask_user(self, messages: list[Message], may_fail: bool) -> ModelReply:
        tools = {"tools": self._user_tools, "tool_choice": "auto"} if self._user_tools else {}
        return self.ask_model("user", messages, may_fail=may_fail, **tools)
