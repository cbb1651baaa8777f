"""Defines an environment in which a second model scores one reply against a rubric."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from forkgym import Action, Environment, GymError, Observation, Step, Task, Ungradable
from forkgym_envs.judge.prompt import Case
from forkgym_envs.judge.scoring_and_blame import Verdict, get_verdict
from forkgym_envs.judge.starter_tasks import ROWS
from forkgym_envs.prompts_and_replies import after_thinking

RUBRIC = (
    "The response is correct, does all that the task asks, and is clear. If there is a reference, "
    "the response agrees with it in substance. Length earns nothing."
)


class Judge(Environment):
    """Answer any prompt, and be scored against a rubric by a second model."""

    assemble_prompts = True

    @dataclass
    class Options:
        url: str = ""
        model: str | None = None
        rubric: str = RUBRIC
        scale: int = 10
        max_answer_chars: int = 20_000
        timeout: float = 180
        request: dict[str, Any] = field(default_factory=dict)

    def __init__(self) -> None:
        options = self.options
        for name in ("scale", "max_answer_chars", "timeout"):
            if not getattr(options, name) > 0:
                raise GymError(f"Set the option {name} to a number above 0.")
        if not options.rubric.strip():
            raise GymError("The option rubric is empty. Say what a good answer does.")
        self.second_models = {
            "judge": {
                "url": options.url or None,
                "model": options.model,
                "request": {"temperature": 0} | options.request,
                "timeout": options.timeout,
                "retries": 2,  # An answer that gets no verdict is sent three times, with controls.
            }
        }

    async def tasks(self, split: str) -> list[Task]:
        return [self.task_from(task_id, row) for task_id, row in ROWS.items()]

    @classmethod
    def task_from(cls, task_id: str, row: Mapping[str, Any]) -> Task:
        if "prompt" not in row:
            raise GymError("judge needs a prompt in each row.")
        rubric = next((value for name, value in row.items() if name.lower() == "rubric"), None)
        if isinstance(rubric, list) and all(isinstance(point, str) for point in rubric):
            rubric = "\n".join(f"- {point}" for point in rubric)
        if not isinstance(rubric, str | None):
            raise GymError(f"A rubric must be text or a list of texts, not {rubric!r:.60}.")
        if isinstance(answer := row.get("answer"), list):
            answer = json.dumps(answer, ensure_ascii=False, default=str)
        private = {"answer": answer, "rubric": (rubric or "").strip()}
        return Task(task_id, {"prompt": row["prompt"]}, private)

    async def reset(self, task: Task, seed: int) -> Observation:
        rubric = task.private["rubric"] or self.options.rubric
        self._case = Case(task.data["prompt"], rubric, task.private["answer"], self.options.scale)
        self._verdict = Verdict(0, "There is no answer.")
        return self._case.prompt

    async def step(self, action: Action) -> Step:
        answer, limit = after_thinking(action.text), self.options.max_answer_chars
        # The answer is not cut to fit, since its unread end could say anything.
        if len(answer) > limit:
            self._verdict = Verdict(0, f"The answer is longer than max_answer_chars ({limit}).")
        elif answer.strip():
            self._verdict = await get_verdict(answer, self._case, self)
        info = {"score": self._verdict.score, "review": self._verdict.review}
        return Step("Your answer is recorded.", done=True, info=info)

    async def reward(self) -> dict[str, float]:
        if self._verdict.score is None:
            raise Ungradable(self._verdict.review)
        return {"reward/success": self._verdict.score / self._case.scale}

    def solution(self, task: Task) -> list[str] | None:
        return [task.private["answer"]] if task.private["answer"] else None
