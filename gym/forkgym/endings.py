"""Names the ways in which an episode or a rollout can end.

Whatever reaches a user (`State`, `Rollout`, an error's `code`) holds a member's plain `value`, so
that it prints and pickles as a string. A member compares equal to its value.
"""

from enum import StrEnum


class StopReason(StrEnum):
    """Says why an episode ended. Every ending except `FAILED` is scored."""

    DONE = "done"
    """The environment reached a natural end."""
    TRUNCATED = "truncated"
    """The environment ended the episode at one of its own limits."""
    CLOSED = "closed"
    """The client or the agent stopped before the environment ended the episode."""
    MAX_TURNS = "max_turns"
    """The episode reached `max_turns`, or the reference solution ran out of actions."""
    MAX_TOKENS = "max_tokens"
    """The rollout used up `max_response_tokens`."""
    CONTEXT_LENGTH = "context_length"
    """The conversation filled the model's context after at least one reply."""
    TIMEOUT = "timeout"
    """One action used up `step_timeout`, or all actions together used up `rollout_timeout`."""
    FAILED = "failed"
    """Something other than the policy went wrong, and `failure` says what it was."""


class FailureKind(StrEnum):
    """Names the common causes of a failure, none of which is the policy's doing.

    The set is open: any `GymError` that ends a rollout gives its `code` as the kind, including an
    error from a user's environment or engine. Never convert a kind with `FailureKind(kind)`.
    """

    ENVIRONMENT_ERROR = "environment_error"
    """The environment or its grader raised an error or returned an invalid value."""
    REPLAY_DIVERGED = "replay_diverged"
    """A replay of the episode's actions led to a different state."""
    SHARED_STATE = "shared_state"
    """Episodes that must be independent share state, such as a file."""
    STEP_TIMEOUT = "step_timeout"
    """A step did not return in time, and nothing shows that the policy caused the delay."""
    STARVED = "starved"
    """The machine was too busy to run the policy's code."""
    OS_ERROR = "host_error"
    """The operating system refused something that the episode needed."""
    NODE_LOST = "node_lost"
    """The cluster lost the worker that ran the rollout."""
    ENGINE_ERROR = "engine_error"
    """The engine was down, or gave a reply that cannot be trusted."""
    ENGINE_TIMEOUT = "engine_timeout"
    """The engine did not reply in time."""
    INVALID_LOGPROBS = "invalid_logprobs"
    """The engine returned a logprob that is not a finite number at or below zero."""
    PROMPT_TOO_LONG = "prompt_too_long"
    """The first prompt is longer than `max_prompt_tokens`."""
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    """The first prompt does not fit in the model's context."""
    INVALID_REQUEST = "invalid_request"
    """The rollout's task or settings cannot work, so a retry would fail too."""
    PROCESS_REWARD_ERROR = "process_reward_error"
    """The process reward model of a search gave no score."""
    SECOND_MODEL_ERROR = "second_model_error"
    """A model that the environment asked, such as a simulated user or a judge, gave no reply."""
    AGENT_ERROR = "agent_error"
    """An outside agent crashed, could not start, or never called the model."""
    AGENT_TIMEOUT = "agent_timeout"
    """An outside agent spent too long without calling the model or the episode."""
    ABORTED = "aborted"
    """The trainer cancelled the rollout."""
    INTERNAL_ERROR = "internal_error"
    """An unexpected error occurred, or a `GymError` was raised without a code."""
    UNKNOWN = "unknown"
    """Saved data marks the rollout as failed, but records no cause."""
