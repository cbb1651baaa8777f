"""Finds rows that load, but whose reward `gym check` should not vouch for."""

from __future__ import annotations

import re

from forkgym import Task
from forkgym_envs.math import answer_extraction, gold_answers, solution_cross_check
from forkgym_envs.math.question_cues import Question


def reason_to_doubt(task: Task, question: Question, *, is_choice: bool) -> str | None:
    """Return why the row cannot be trusted. `is_choice` says that its gold names an option."""
    gold = task.private["answer"]
    if is_choice:
        return None
    if other := solution_cross_check.earlier_box(task):
        return (
            f"The answer is a worked solution that boxes {other!r:.80} and then {gold!r:.80}. "
            "Only the last box counts."
        )
    if gold_answers.is_a_sentence(gold, question):
        return f"The answer {gold!r:.80} is a sentence. Only these words score 1."
    if re.fullmatch(r"\(?[A-E]\)?", gold) and gold.strip("()") not in question.letters:
        return (
            f"The answer {gold!r} looks like an option's letter, but the prompt lists no options. "
            "If a column holds them, name it `choices`."
        )
    shown = [
        *answer_extraction.all_boxes(question.text),
        *re.findall(r"#### *(\S.*)", question.text),
    ]
    if set(map(answer_extraction.tidied, shown)) == {
        gold
    }:  # One of several examples may share it by chance.
        return f"The prompt shows the answer {gold!r:.80} as a final answer, so it can be copied."
    return None
