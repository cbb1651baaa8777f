"""Gets a score from the judge, and decides whether the answer or the judge is at fault if none
comes.

A failed rollout stays out of its group's baseline, so a policy would gain by breaking the judge
whenever it expects a zero. A judge that is simply broken must not hand out zeros either. So each
request that gets no score is followed by a control: the same task with a harmless answer.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

from forkgym import Environment, GymError, ModelError
from forkgym_envs.judge.prompt import Case, mark_for

ATTEMPTS = 3
# A judge that needs more than this share of its timeout for a control is slow on any answer.
MAX_CONTROL_SHARE = 0.25
HARMLESS = "I do not know the answer. "


@dataclass(frozen=True)
class Verdict:
    """Holds the judge's result. `score` is None if the answer itself prevents a score."""

    score: float | None
    review: str


class NoVerdict(Exception):
    """The judge gave no score. `error` is None if it replied, but not with a score."""

    def __init__(self, problem: str, error: ModelError | None = None) -> None:
        super().__init__(problem)
        self.error = error

    @property
    def may_be_overloaded(self) -> bool:
        return bool(self.error and self.error.fault != "rejected")


async def get_verdict(answer: str, case: Case, environment: Environment) -> Verdict:
    """Return the judge's verdict on `answer`, or raise GymError if the judge is at fault."""
    try:
        for attempt in range(ATTEMPTS):
            try:
                return await _ask(answer, attempt, case, environment)
            except NoVerdict as miss:
                problem, began = str(miss), time.monotonic()
                await _ask(_control_answer(answer, case, miss), attempt, case, environment)
                late = miss.error if miss.error and miss.error.fault == "timeout" else None
                if late and time.monotonic() - began > MAX_CONTROL_SHARE * late.timeout:
                    raise
    except NoVerdict as error:
        raise GymError(f"{error} Check it, and its url, model, request and timeout.") from None
    return Verdict(None, f"The judge grades other answers to this task, but not this. {problem}")


def _control_answer(answer: str, case: Case, miss: NoVerdict) -> str:
    """Return a harmless answer with which to test the judge.

    An overloaded judge still manages short requests, so after a timeout or a server error the
    control is as long as `answer`.
    """
    text = case.reference or HARMLESS
    return text + HARMLESS * (len(answer) // len(HARMLESS)) if miss.may_be_overloaded else text


async def _ask(answer: str, attempt: int, case: Case, environment: Environment) -> Verdict:
    mark = mark_for(answer, attempt)
    try:
        reply = await environment.ask_model_async(
            "judge", case.messages(answer, mark), may_fail=True
        )
    except ModelError as error:
        raise NoVerdict(str(error), error) from None
    if reply.cut_off:  # "1" may be the start of "10".
        raise NoVerdict("The judge ran out of tokens before its verdict.")
    if (score := case.score(reply.text, mark)) is None:
        raise NoVerdict(f"The judge gave no score from 0 to {case.scale} ({reply.text[-200:]!r}).")
    return Verdict(score, reply.text)
