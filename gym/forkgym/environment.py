"""Defines the contract that an environment implements.

This module uses only the standard library, because an environment's virtual environment imports it
without forkgym's dependencies.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from forkgym.action_and_step import MAIN_AGENT as MAIN_AGENT
from forkgym.action_and_step import Action as Action
from forkgym.action_and_step import Message as Message
from forkgym.action_and_step import Observation as Observation
from forkgym.action_and_step import Step as Step
from forkgym.action_and_step import ToolCall as ToolCall
from forkgym.errors import BadRequest, GymError, ModelError
from forkgym.service_calls import call_service, call_service_async
from forkgym.tools.call_runner import run_calls, run_calls_async

Rewards = Mapping[str, float]


@dataclass(frozen=True)
class Task:
    """Describes one problem. `private` is for grading, and never reaches a sandboxed episode."""

    id: str
    data: Mapping[str, Any] = field(default_factory=dict)
    private: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class ModelReply:
    """Holds what a second model said and called. `text` is what follows any thinking."""

    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """This is true if the model ran out of tokens."""
    _provider_fields: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def message(self) -> Message:
        """Return the reply as an assistant message, for the next request to the same model."""
        return assistant_message(self.text, self.tool_calls, self._provider_fields)


class Environment:
    """Provides tasks, and holds the state of one episode. Each episode gets its own instance.

    Write `tasks`, `reset`, `step` and `reward`. The rest is optional. Any method may be `async`,
    except `summarize`, `report_labels` and `former_tasks`.
    """

    reward_defaults: ClassVar[Rewards] = {"reward/success": 0.0}
    """Declare every reward key here, with the value that it has until the episode is scored."""

    players: ClassVar[Mapping[str, str]] = {}
    """If several agents take turns, map each one's name to its reward key. The first one starts.

    Names that are equal up to a colon, such as `solver:1` and `solver:2`, share a baseline.
    """

    subagent_worlds: Sequence[str] = ()
    """To allow sub-agents, list the values that `Subagent.world` may have."""

    played_by: ClassVar[str] = ""
    """If only one outside agent can play the episodes, name it here as `module:function`."""

    splits: Sequence[str] = ("train",)
    """Name the splits here. The first one is the default."""

    tools: Sequence[Any] = ()
    """The model is offered these typed functions or methods, or these OpenAI function schemas."""

    notice: str = ""
    """The user is shown this line when the service starts."""

    isolation: ClassVar[Literal["none", "process", "sandbox", "container"]] = "none"
    """Choose whether an episode runs in the service, in a forked process or in a confined one.

    With `container` it runs in the service, and is forked and closed with each `Container` in it.
    """

    branching: ClassVar[Literal["copy", "replay"]] = "copy"
    """Choose how an episode is forked. Use `replay` if it keeps state in files or on a server."""

    backend: Any = None
    """Name a subclass of `Backend` that holds and grades the state of each sandboxed episode."""

    volatile_patterns: Sequence[str] = ()
    """List regular expressions for text that may differ in a replay, such as timings.

    Matches are ignored when a replay is compared with its original. The policy still sees them.
    """

    shared_paths: Sequence[str | Path] = ()
    """List the files, folders or glob patterns that episodes share on purpose, such as a cache.

    Forks share them with no check or warning, so no episode may keep its state there.
    """

    second_models: Sequence[str] | Mapping[str, Mapping[str, Any]] = ()
    """Name the models that `ask_model` may ask. A dict also gives each one's default settings."""

    grader_models: Sequence[str] | Mapping[str, Mapping[str, Any]] = ()
    """Name more such models, which only `grade` and `score_group` may ask, and so no sandbox."""

    step_timeout_is_failure: ClassVar[bool] = False
    """Set it if `step` waits for another service: a timeout is then not the policy's doing."""

    step_stop: Sequence[str] = ()
    """List the texts that end a reasoning step, so that a search can also branch within a reply."""

    requirements: ClassVar[Sequence[str]] = ()
    """List packages for the environment's virtual environment. Import them inside methods.

    With `"--no-deps"` among them, only the listed packages are installed.
    """

    python_executable: str | Path | None = None
    """Name a Python that already has the environment's packages, in place of `requirements`."""

    assemble_prompts: ClassVar[bool] = False
    """Set it to get each row of `--data` with the whole question in its `prompt`.

    A passage and options from other columns are then in the prompt. A multiple-choice row has
    `choices`, the options' texts, and its `answer` is the right option's capital letter. An answer
    that the file gives as a list stays a list. If `prompt` replaces a column of that name, such as
    LeetCode's imports, its value is kept as `original_prompt`. If a system prompt turns a text into
    a chat, the text is kept as `prompt_without_system`.

    A subclass that defines its own `task_from` must set this again.
    """

    task_markers: ClassVar[Sequence[str]] = ()
    """Name the files that mark a folder as one task, if `--data` may be a tree of such folders.

    `task_from` then gets the folder's name as the id, and its absolute path as `row["folder"]`.
    """

    submission_format: ClassVar[Any] = None
    """Set it to let `gym export --format NAME` write a run for a benchmark's own tools.

    It needs a backend. `forkgym.analysis.export.submission_format` says what it must have.
    """

    options: Any
    """The service sets this to the nested dataclass `Options`, if any, filled from the config."""

    cache_dir: Path
    """The service sets this to the environment's own folder for downloads and generated data."""

    def tasks(self, split: str) -> Sequence[Task] | Awaitable[Sequence[Task]]:
        """Return the tasks of `split`."""
        raise GymError(f"{type(self).__name__} needs a tasks(split) method.")

    def reset(self, task: Task, seed: int) -> Observation | Awaitable[Observation]:
        """Start an episode of `task`, and return its first observation."""
        raise GymError(f"{type(self).__name__} needs a reset(task, seed) method.")

    def step(self, action: Action) -> Step | Awaitable[Step]:
        """Apply `action`, and return the next observation and whether the episode has ended."""
        raise GymError(f"{type(self).__name__} needs a step(action) method.")

    def reward(self) -> Rewards | Awaitable[Rewards]:
        """Return the episode's total so far. It is called at any turn, and must change nothing."""
        raise GymError(f"{type(self).__name__} needs reward(), or evidence and grade.")

    def close(self) -> Awaitable[None] | None:
        """Release what the episode holds outside its process. This also runs if `reset` failed."""
        return None

    def solution(self, task: Task) -> Sequence[Action | str] | None:
        """Return the actions that solve `task`, for `--policy reference`."""
        return None

    def wrong_solutions(self, task: Task) -> Sequence[Sequence[Action | str]]:
        """Return attempts at `task` that must earn less than its solution, for `gym check`.

        Each is a list of actions, like the result of `solution`. Make near misses, such as another
        number or a broken program, and do not choose them by asking the grader. Raise
        `Ungradable` with the reason if you know that the task's grading cannot be trusted.
        """
        return ()

    def tools_for(self, task: Task) -> Sequence[Mapping[str, Any] | Callable[..., Any]] | None:
        """Return the tools that `task` starts with, as in `Step.tools`, or None for `tools`.

        This runs in the service, on an instance that plays no episode.
        """
        return None

    # Call the next two methods from step() to run tools.

    def call_tools(self, action: Action) -> Step:
        """Run the action's calls in order, and answer each with its result or its mistake.

        A tool ends the episode by returning a `Step` that does; later calls are then not run.
        """
        return run_calls(self, action)

    async def call_tools_async(self, action: Action) -> Step:
        """Do `call_tools` for an async `step`. In the service, a blocking tool gets a thread."""
        return await run_calls_async(self, action, self.isolation not in ("process", "sandbox"))

    def call_backend(self, function: str, /, *arguments: Any, **named: Any) -> Any:
        """Call one of the backend's `functions` on this episode's world, from `reset` or `step`.

        The arguments and the result are JSON values or bytes. The function's `ToolError` or
        `Refused` is raised here, and the call has then changed nothing.
        """
        raise GymError(
            f"call_backend needs {type(self).__name__}.backend to be a subclass of "
            "forkgym.Backend, and works only during reset() and step()."
        )

    def restart_processes(self, lost: Sequence[str]) -> bool | Awaitable[bool]:
        """Start again, in a new fork, the background processes that its containers have lost.

        `lost` holds their command lines. Return true only if the fork now behaves as its parent
        does. Otherwise the episode is forked by replay.
        """
        return False

    def ask_model(
        self, name: str, messages: Sequence[Message], /, *, may_fail: bool = False, **request: Any
    ) -> ModelReply:
        """Ask one of `second_models`, from `reset`, `step`, `reward` or `grade`.

        `request` holds more fields of OpenAI's chat request, such as `tools` or `max_tokens`. If
        the model gives no reply, the episode fails, even if you catch the error. With `may_fail`,
        an error that this request may have caused only raises `ModelError`, for you to handle.
        """
        return _model_reply(call_service(self, _model_request(name, messages, request, may_fail)))

    async def ask_model_async(
        self, name: str, messages: Sequence[Message], /, *, may_fail: bool = False, **request: Any
    ) -> ModelReply:
        """Do `ask_model` in an async method. Several calls can be awaited at once."""
        encoded = _model_request(name, messages, request, may_fail)
        return _model_reply(await call_service_async(self, encoded))

    # To grade in a separate process, define the next two methods in place of reward().

    def evidence(self) -> Any:
        """Return what the episode has done so far, as JSON values. This runs after every step."""
        raise GymError(f"{type(self).__name__} has grade(), so it needs evidence().")

    def grade(self, task: Task, evidence: Any) -> Rewards | Awaitable[Rewards]:
        """Score `evidence` on an instance that played no episode. A sandbox may have forged it.

        Raise `Ungradable` for evidence that makes no sense. Any other exception is a failure.
        """
        raise NotImplementedError

    def score_group(
        self, task: Task, rollouts: Sequence[Mapping[str, Any]]
    ) -> Sequence[Mapping[str, Any]] | Awaitable[Sequence[Mapping[str, Any]]]:
        """Return rewards that compare a group's scored rollouts, with a dict for each, in order.

        They replace the same keys of each rollout's `rewards`. Under the key `agents`, a dict may
        also map names of the rollout's sub-agents to rewards of their own. This runs on an instance
        that played no episode, and an exception makes every rollout of the group a failure.
        """
        raise NotImplementedError

    # The next methods load data and add to reports.

    @classmethod
    def task_from(cls, task_id: str, row: Mapping[str, Any]) -> Task:
        """Return the task for a row of `--data`, whose `prompt` and `answer` have those names.

        Raise `GymError` for a row that this environment cannot use.
        """
        data = {name: value for name, value in row.items() if name != "answer"}
        return Task(task_id, data, {"answer": row["answer"]} if "answer" in row else {})

    def former_tasks(self, split: str) -> Iterable[Sequence[Task]]:
        """Return the split's tasks in each form that earlier versions of the environment had.

        A run that was started on one of those forms can go on. Give the forms in the same order
        for every split. This runs in the service.
        """
        return ()

    def install(self) -> Awaitable[None] | None:
        """Create what episodes need, if missing. This runs at each start, on its own instance."""
        return None

    def prepare(self, source: str | None) -> Awaitable[None] | None:
        """Fetch the data, for `gym prepare`. `source` is the file or URL given with `--from`."""
        raise BadRequest(f"{type(self).__name__} has no data to prepare; serve it as it is.")

    def prepare_task(self, task: Task) -> Awaitable[None] | None:
        """Build what `task` needs, such as its image, so that its episodes need no network.

        If this is defined, `gym prepare` without `--from` calls it for each task, in the service.
        """
        return None

    @classmethod
    def summarize(
        cls, split: str, rewards: Mapping[str, Sequence[Rewards | None]]
    ) -> Mapping[str, float | str]:
        """Return extra rows for a report, given each task's rewards. A failed rollout is None.

        Add an optional parameter `labels` to get each task's `report_labels` too, by its id.
        """
        return {}

    @classmethod
    def report_labels(cls, task: Task) -> Mapping[str, str]:
        """Return what `summarize` must know of `task`, such as its difficulty. Groups record it.

        This runs in the service, so a task that holds objects of `requirements` gets no labels.
        """
        return {}

    # The fork server uses the remaining methods, unless isolation is "none". It forks a
    # task process from a zygote, and each episode from its task process.

    def zygote_for(self, split: str) -> str:
        """Name the zygote that serves `split`, if splits need differently warmed ones."""
        return ""

    def warm(self, zygote: str) -> Awaitable[None] | None:
        """Do the work that all tasks share. Episodes inherit the memory, so load no answers."""
        return None

    def load(self, task: Task) -> Awaitable[None] | None:
        """Do the work that all episodes and graders of `task` share."""
        return None

    def replayable(self, action: Action, step: Step) -> bool:
        """Return whether `action`, replayed from the same state, must lead to the same state.

        A lost sandbox is restored from a standby fork, taken after every step. A true answer
        saves that fork, since the step can be replayed. Defining this promises the same of `reset`.
        It has no bearing on `branching`, which is for episodes outside a sandbox.
        """
        return False


def assistant_message(
    text: str, calls: Sequence[ToolCall], provider_fields: Mapping[str, Any] | None = None
) -> Message:
    """Return an assistant's message in OpenAI's format, with any fields of its provider's own."""
    message: Message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in calls
        ]
    if not provider_fields:
        return message
    fields = dict(provider_fields)
    for call, own in zip(message.get("tool_calls", ()), fields.pop("tool_calls", ()), strict=False):
        call |= own | {"function": call["function"] | own["function"]}
    return message | fields


def _model_request(
    name: str, messages: Sequence[Message], fields: dict[str, Any], may_fail: bool
) -> list[Any]:
    return [name, fields | {"messages": messages}, bool(may_fail)]


def _model_reply(reply: dict[str, Any]) -> ModelReply:
    if "error" in reply:
        raise ModelError(*reply["error"])
    calls = tuple(ToolCall(*call) for call in reply["tool_calls"])
    return ModelReply(reply["text"], calls, reply["cut_off"], reply.get("provider_fields", {}))


def overrides(environment: type[Environment], method: str) -> bool:
    """Return whether `environment` replaces the default implementation of `method`."""
    return next(cls for cls in environment.__mro__ if method in vars(cls)) is not Environment
