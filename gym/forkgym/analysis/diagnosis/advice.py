"""Holds what a report says about each cause of a zero reward or a failure, and what would help."""

from __future__ import annotations

import re
from typing import NamedTuple

from forkgym.analysis.diagnosis.error_messages import NO_ACTION


class Advice(NamedTuple):
    """`what` continues "N rollouts". `setting` is the one that would help most, if one would."""

    what: str
    setting: str | None
    advice: str


# Among causes that are equally common, one that can lead to another comes first.
CAUSES = {
    "cut_off": Advice(
        "had a reply cut off at a token limit",
        "max_tokens",
        "Raise max_tokens, unless the reply only rambles. If the reply is shorter than that, "
        "max_response_tokens or the context's length cut it.",
    ),
    "unreadable_call": Advice(
        "wrote a tool call that could not be read",
        "model_format",
        "If the call looks right, set model_format to the syntax that it uses. If it is "
        "malformed, lower temperature or show a call in the prompt. If it was cut off, raise "
        "max_tokens.",
    ),
    "no_call": Advice(
        "never called a tool or ran code",
        None,
        "Show a call in the prompt, or use a model that was trained to call tools. If the "
        "replies hold calls in another syntax, set model_format.",
    ),
    "no_answer": Advice(
        "ended with a reply in which the grader found no answer",
        None,
        "Read the example. If it has an answer in another form, ask for the grader's form in the "
        "prompt, or see whether one of the environment's options accepts that form.",
    ),
    "no_action": Advice(
        "never got an action from their outside agent",
        "agent",
        "Check that the agent steps the episode or returns its answer.",
    ),
    "only_errors": Advice(
        "got an error for every reply, until a limit ended them",
        None,
        "A higher limit would hardly help. See the commonest errors.",
    ),
    "repeated_reply": Advice(
        "reached a limit while giving the same reply again and again",
        "temperature",
        "Raise temperature, or make the observation say what is wrong. More turns would not help.",
    ),
    "max_turns": Advice(
        "ran out of turns", "max_turns", "Raise max_turns if they were making progress."
    ),
    "max_tokens": Advice(
        "used up their tokens",
        "max_response_tokens",
        "Raise max_response_tokens, or shorten observations with max_observation_tokens.",
    ),
    "context_length": Advice(
        "filled the model's context",
        "compaction",
        "Set compaction or max_observation_tokens, or raise max_context_tokens or max_model_len.",
    ),
    "truncated": Advice(
        "reached a limit of the environment's own",
        None,
        "See whether one of the environment's options raises that limit.",
    ),
    "step_timeout": Advice(
        "took an action that ran out of time", "step_timeout", "Raise step_timeout."
    ),
    "rollout_timeout": Advice(
        "used up the time for all their actions", "rollout_timeout", "Raise rollout_timeout."
    ),
    "timeout": Advice(
        "ran code that was stopped at its time limit",
        "code_timeout",
        "Raise code_timeout or, in a container, the environment's limit for a command.",
    ),
    "memory": Advice(
        "ran code that ran out of memory",
        "code_memory",
        "Raise code_memory or, in a container, the environment's limit on memory.",
    ),
    "disk": Advice("filled their container's disk", None, "Raise the environment's disk limit."),
    "crash": Advice(
        "ran code that crashed its sandbox or made the step raise",
        None,
        "Read the example. If its action was fair, fix the environment's step.",
    ),
    "grade_timeout": Advice(
        "made the grader run out of time",
        "grade_timeout",
        "Raise grade_timeout, or the environment's own option for that, such as grade_seconds.",
    ),
    "grader_limit": Advice(
        "wrote code that reached a limit while it was graded",
        None,
        "If correct code needs more time or memory, raise the environment's limit.",
    ),
    "ungraded": Advice(
        "could not be graded, and got the default rewards",
        None,
        "Read the example, and run `gym check` on the environment.",
    ),
    "subagent_limit": Advice(
        "had a sub-agent that reached a limit",
        "max_subagent_tokens",
        "Raise max_subagent_tokens or max_turns.",
    ),
    "errors": Advice(
        "got an error from the environment",
        None,
        "The commonest errors follow. A prompt or a tool's description can often prevent them.",
    ),
    "unexplained": Advice(
        "show no such cause, so the grader judged them wrong",
        None,
        "Read the example. If its answer is right, test the grader with `gym check`.",
    ),
}

_FAILURES = {
    "engine_timeout": ("concurrency", "Lower concurrency, or raise the limits that it names."),
    "engine_error": (None, "Read the engine's log, and run `gym doctor`."),
    "prompt_too_long": ("max_prompt_tokens", "Raise max_prompt_tokens."),
    "context_length_exceeded": ("max_model_len", "Raise max_model_len, or shorten the task."),
    "step_timeout": ("step_timeout", "Raise step_timeout."),
    "agent_timeout": ("step_timeout", "Raise the limit that the message names."),
    "starved": ("concurrency", "Lower concurrency, because the machine is too busy."),
    "environment_error": (None, "Fix the environment. `gym check` may find the fault."),
}
_ERRORS = {
    NO_ACTION.pattern: "The reply held no action. Show one in the prompt.",
    r"no tool '": "The model made up a tool. Show a call of a real one in the prompt.",
}


def for_failure(kind: str) -> dict[str, str | None]:
    """Return no advice for the kinds whose messages give their own."""
    setting, advice = _FAILURES.get(kind, (None, None))
    return {"setting": setting, "advice": advice}


def for_error(message: str) -> str | None:
    return next((text for pattern, text in _ERRORS.items() if re.search(pattern, message)), None)
