"""Defines the math environment. The service can import this module without mpmath."""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkgym import Action, Environment, Message, Step, Task, Ungradable
from forkgym_envs.final_answer_options import AnswerOptions, limit_cpu
from forkgym_envs.math import (
    answer_extraction,
    answer_format_detection,
    choices,
    dataset_downloads,
    gold_answers,
    grading,
    solution_cross_check,
    suspicious_row_warnings,
    wrong_answer_generator,
)
from forkgym_envs.math.python_tool import Shell
from forkgym_envs.math.question_cues import Question
from forkgym_envs.prompts_and_replies import after_thinking, instructed, require, sandbox_prompt

STARTER = "starter"
INSTRUCTION = "Reason step by step, and put your final answer in one \\boxed{}."
CHOICE_INSTRUCTION = "Reason step by step, and put the letter of your answer in one \\boxed{}."


class Math(Environment):
    """Problems with one final answer: a number, a formula, a list or a choice among options."""

    reward_defaults = {"reward/success": 0.0, "reward/answered": 0.0}
    assemble_prompts = True
    isolation = "sandbox"
    step_stop = ("\n\n",)

    @dataclass
    class Options(AnswerOptions):
        python: bool = False

    options: Options

    def __init__(self) -> None:
        require("mpmath", "math")
        self.form = answer_extraction.form(self.options.answer_pattern, self.options.answer_format)
        self.tools = [self.python] if self.options.python else []

    @property
    def splits(self) -> Sequence[str]:  # type: ignore[override]
        return [STARTER, *(name for name in dataset_downloads.PRESETS if self._file(name).exists())]

    @property
    def notice(self) -> str:  # type: ignore[override]
        missing = ", ".join(name for name in dataset_downloads.PRESETS if name not in self.splits)
        return missing and f"`gym prepare math` adds the splits {missing}."

    def tasks(self, split: str) -> list[Task]:
        rows = map(json.loads, self._file(split).read_bytes().splitlines())
        return [self.task_from(f"{split}-{number}", row) for number, row in enumerate(rows)]

    @classmethod
    def task_from(cls, task_id: str, row: Mapping[str, Any]) -> Task:
        prompt, listed = sandbox_prompt(row.get("prompt")), row.get("choices")
        options = [str(option) for option in listed] if isinstance(listed, list) else []
        data = {"prompt": prompt} | ({"choices": options} if options else {})
        private = gold_answers.private_data(row.get("answer"), options, Question(prompt))
        return Task(task_id, data, solution_cross_check.with_answer_of(row, private))

    def solution(self, task: Task) -> list[str] | None:
        row_format = self._row_format(task)
        reply = (row_format or self.form).written(task.private["answer"])
        return [reply] if self._final_answer(reply, row_format, task.data["prompt"]) else None

    def wrong_solutions(self, task: Task) -> list[list[str]]:
        gold, question = task.private["answer"], Question(task.data["prompt"])
        if (own := solution_cross_check.answer(task)) and not self.grade(task, own)[
            "reward/success"
        ]:
            raise Ungradable(
                f"The row's worked solution ends in {own!r:.80}, which scores 0 against its "
                f"answer {gold!r:.80}."
            )
        options = task.data.get("choices") or choices.listed_options(question.text)
        right = choices.gold_options(gold, options)
        if doubt := suspicious_row_warnings.reason_to_doubt(task, question, is_choice=bool(right)):
            raise Ungradable(doubt)
        wrong = (
            wrong_answer_generator.wrong_options(right, options)
            if right
            else wrong_answer_generator.wrong_answers(gold)
        )
        if not right and "alternatives" not in task.private:
            wrong = list(
                dict.fromkeys([*wrong, *wrong_answer_generator.near_misses(gold, question)])
            )
        form = self._row_format(task) or self.form
        return [[form.written(answer)] for answer in wrong]

    def prepare(self, source: str | None) -> None:
        dataset_downloads.prepare(source, self.cache_dir)

    def warm(self, zygote: str) -> None:
        grading.warm()
        answer_format_detection.warm()
        answer_extraction.canonical("x + 1")
        if self.options.python:
            importlib.import_module("numpy")
            importlib.import_module("sympy")

    def reset(self, task: Task, seed: int) -> list[Message]:
        self.answer: str | None = None
        self.shell = Shell()
        self.row_format, self.prompt = self._row_format(task), task.data["prompt"]
        return instructed(task.data["prompt"], self._instruction(task))

    def step(self, action: Action) -> Step:
        if action.tool_calls and self.tools:
            return self.call_tools(action)
        self.answer = self._final_answer(action.text, self.row_format, self.prompt)
        if self.answer is None:
            return Step("No final answer was found.", done=True)
        return Step(
            "Answer recorded.", done=True, info={"answer": answer_extraction.canonical(self.answer)}
        )

    def python(self, code: str) -> str:
        """Run Python, and get what it prints. Variables are kept. sympy and numpy are installed.

        Args:
            code: The code to run.
        """
        return self.shell.run(code)

    def replayable(self, action: Action, step: Step) -> bool:
        return not action.tool_calls

    def evidence(self) -> str | None:
        return self.answer

    def grade(self, task: Task, evidence: Any) -> dict[str, float]:
        if (
            not isinstance(evidence, str | None)
            or len(evidence or "") > answer_extraction.MAX_LENGTH
        ):
            raise Ungradable("The evidence is not an answer.")
        question, options = Question(task.data["prompt"]), task.data.get("choices", ())
        accepted = (task.private["answer"], *task.private.get("alternatives", ()))
        with limit_cpu(self.options.grade_seconds):
            right = grading.grade(accepted, evidence, question, options)
        return {"reward/success": float(right), "reward/answered": float(evidence is not None)}

    def _instruction(self, task: Task) -> str:
        usual = CHOICE_INSTRUCTION if "choices" in task.data else INSTRUCTION
        if self.row_format or answer_format_detection.asks_for_a_box(
            Question(task.data["prompt"]).everything
        ):
            usual = ""
        return self.form.instruction(self.options.instruction, usual)

    def _row_format(self, task: Task) -> answer_format_detection.RowFormat | None:
        """Return the format that the prompt asks for, unless the options set one."""
        if self.options.answer_pattern or self.options.answer_format:
            return None
        return answer_format_detection.requested_format(Question(task.data["prompt"]).everything)

    def _final_answer(
        self, reply: str, row_format: answer_format_detection.RowFormat | None, prompt: Any
    ) -> str | None:
        options, question = self.options, Question(prompt)
        form = answer_extraction.form(options.answer_pattern, options.answer_format, question)
        found = row_format and row_format.read(after_thinking(reply))
        return (answer_extraction.unwrapped(found, question) if found else form.read(reply)) or None

    def _file(self, split: str) -> Path:
        return (Path(__file__).parent if split == STARTER else self.cache_dir) / f"{split}.jsonl"
