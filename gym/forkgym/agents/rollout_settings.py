"""Declares the sampling values and the budgets of one rollout."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forkgym.composed_settings import SettingsPart
from forkgym.user_input_validation import at_most

MAX_STOPS = 64
SUMMARY_PROMPT = (
    "Your context is nearly full, and your turns so far will be removed. Write a summary from "
    "which you can go on: what you have done and found, with the exact names and values that you "
    "will need, and what is left to do. Take no action and call no tool."
)

Seed = Annotated[int, Field(ge=0, lt=2**53)]  # Every JSON reader holds these exactly.


# A rollout and a recorded agent share these five settings.
Temperature = Annotated[float, Field(ge=0, description="Sample at this temperature.")]
TopP = Annotated[
    float,
    Field(
        gt=0,
        le=1,
        description="Sample only from the likeliest tokens that have this total probability. 1 "
        "turns that off.",
    ),
]
TopK = Annotated[
    int,
    Field(
        ge=-1,
        lt=2**53,
        description="Sample only from this many of the likeliest tokens. -1 turns that off.",
    ),
]
History = Annotated[
    Literal["append", "template"],
    Field(
        description="Choose how earlier turns enter the prompt. With append, they keep their "
        "sampled tokens. With template, the chat template renders them again, which may split a "
        "rollout into several sequences."
    ),
]
RoutedExperts = Annotated[
    bool,
    Field(
        description="Record which experts a mixture-of-experts model routed each token to, so "
        "that a trainer can replay the routing."
    ),
]


class RecordingSettings(SettingsPart):
    """A trainer decides these settings even when an agent runs its own loop."""

    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    top_k: TopK = -1
    history: History = "append"
    routed_experts: RoutedExperts = False


class RolloutSettings(SettingsPart):
    """These settings say how one rollout samples its tokens, and how far it may go."""

    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    top_k: TopK = -1
    history: History = "append"
    routed_experts: RoutedExperts = False
    max_turns: int = Field(
        default=50, ge=1, lt=2**53, description="End an episode after this many turns."
    )
    max_tokens: int = Field(
        default=4096,
        ge=1,
        lt=2**53,
        description="Sample at most this many tokens in one turn. A reply that is cut off there "
        "still goes to the environment.",
    )
    max_prompt_tokens: int | None = Field(
        default=None,
        ge=1,
        lt=2**53,
        description="Allow this many tokens in the first prompt. A run drops the group of a task "
        "with a longer prompt.",
    )
    max_response_tokens: int | None = Field(
        default=None,
        ge=1,
        lt=2**53,
        description="Allow this many tokens after the first prompt, counting both replies and "
        "observations.",
    )
    max_observation_tokens: int | None = Field(
        default=None,
        ge=1,
        lt=2**53,
        description="Shorten an observation to this many tokens, by replacing its middle with a "
        "marker.",
    )
    max_context_tokens: int | None = Field(
        default=None,
        ge=1,
        lt=2**53,
        description="Use at most this much of the model's context, so that no sequence is longer.",
    )
    compaction: Literal["summarize", "drop"] | None = Field(
        default=None,
        description="When the context is nearly full, have the policy summarize its turns, or "
        "drop the oldest observations, and go on. By default, a full context ends the episode.",
    )
    max_summary_tokens: int = Field(
        default=2048,
        ge=1,
        lt=2**53,
        description="Sample at most this many tokens for a summary, including any thinking.",
    )
    summary_prompt: str = Field(
        default=SUMMARY_PROMPT, min_length=1, description="Ask for a summary with this text."
    )
    max_subagent_depth: int = Field(
        default=2,
        ge=0,
        le=16,
        description="Allow this many levels of sub-agents. With 1, a sub-agent can start none.",
    )
    max_subagents: int = Field(
        default=8, ge=1, le=256, description="Let an agent start this many sub-agents at once."
    )
    max_subagent_tokens: int = Field(
        default=65536,
        ge=1,
        lt=2**53,
        description="Sample at most this many tokens for all the sub-agents of a rollout.",
    )
    seed: Seed = Field(
        default=0, description="Use this number as the root of all environment and sampling seeds."
    )
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], at_most(MAX_STOPS)] = Field(
        default=[],
        description="End a turn when the model writes this text. Repeat it for several texts.",
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="Pass these variables to the chat template, as a JSON object."
    )
    step_timeout: float = Field(
        default=1800,
        gt=0,
        description="Allow the model this many seconds for one reply, and the environment the "
        "same time for the step that follows.",
    )
    rollout_timeout: float = Field(
        default=7200,
        gt=0,
        description="Allow the model this many seconds for all of an episode's replies, and the "
        "environment the same time for all of its steps.",
    )
