"""Is the program that calls verifiers: `python runner.py FOLDER`.

It runs in the Python that has verifiers, so it imports nothing of forkgym. A job with a `task`
plays one episode, and any other job lists the seats and the tasks. A seat is one of the
environment's agents, and a trace is one run of a seat.
"""

from __future__ import annotations

import asyncio
import hashlib
import importlib.metadata
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

Json = dict[str, Any]

SUPPORTED = "0.4."
INFINITE_TASKS = 1000
SCRIPT_METADATA = re.compile(r"(?ms)^# /// script$(.*?)^# ///$")


class Refusal(Exception):
    """Its message is shown to the user as it is."""


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    try:
        _require_verifiers()
        _run_scripts_in_this_python(folder)
        _end_runs_at_a_budget()
        result = asyncio.run(_play(job) if "task" in job else _describe(job))
    except Refusal as error:
        result = {"error": str(error)}
    (folder / "result.json").write_text(json.dumps(result))


async def _describe(job: Json) -> Json:
    import verifiers.v1 as vf
    from verifiers.v1.configs.agent import agent_config_fields

    env = _load(job)
    specs = agent_config_fields(env.config)
    agents = vf.Agents(env.config, lambda _, spec: SimpleNamespace(config=spec, trainable=True))
    await env.setup(agents)
    seats = [name for name, spec in specs.items() if spec.client is None]
    for name in seats:
        if specs[name].model or not getattr(agents, name).trainable:
            raise Refusal(
                f"The seat {name} is played by another model than the policy. Say where that is, "
                f"as config.{name}.client.base_url and config.{name}.model."
            )
    if not seats:
        raise Refusal("Every seat has a client of its own, so the policy has none to play.")
    tasks = env.taskset.select(vf.SelectConfig.model_validate(job["select"]))
    if not tasks.bounded:
        tasks = tasks.take(INFINITE_TASKS)
    return {"seats": seats, "tasks": [_saved(env, task) for task in tasks]}


def _saved(env: Any, task: Any) -> Json:
    """Return a task's data as JSON. Refuse a task that an episode would get back changed."""
    fields, task_type = type(task.data).model_fields, type(env.taskset).task_type()
    lost = [f"field {name}" for name, field in fields.items() if field.exclude]
    lost += [f"field {name}" for name in fields if name not in task_type.data_type().model_fields]
    if type(task) is not task_type:
        lost.append("class")
    if task.config != env.config.taskset.task and task.config.model_fields_set:
        lost.append("config")
    if lost:
        raise Refusal(
            f"Task {task.data.idx} would lose its {lost[0]}, and could get a wrong reward. An "
            "episode builds the taskset's one task class from the JSON of the task's data, and "
            "from config.taskset.task. Keep what differs between tasks in that JSON."
        )
    return dict(task.data.model_dump(mode="json"))


async def _play(job: Json) -> Json:
    import verifiers.v1 as vf

    env = _load(job)
    task_type = type(env.taskset).task_type()
    task = task_type(task_type.data_type().model_validate(job["task"]), env.config.taskset.task)
    policy = vf.EvalClientConfig(
        base_url=os.environ["FORKGYM_BASE_URL"], api_key_var="FORKGYM_API_KEY"
    )
    async with env.serving():
        episode = await env.run_episode(task, vf.ModelContext(job["seats"][0], policy))
    traces = [trace for trace in episode.traces if trace.agent.name in job["seats"]]
    # verifiers scores a failed trace as zero, and forkgym must not.
    if not (traces and env.complete(episode) and all(trace.ok for trace in traces)):
        errors = [*(e for trace in episode.traces for e in trace.errors), *episode.errors]
        cause = f"{errors[0].type}: {errors[0].message}" if errors else "The policy never played."
        raise Refusal(f"The episode failed in verifiers. {cause[-1500:]}")
    if frozen := [trace.agent.name for trace in traces if not trace.agent.trainable]:
        raise Refusal(f"The seat {frozen[0]} must not be trained. Give it a client in config.")
    return {"traces": [*map(_scores, traces)]}


def _scores(trace: Any) -> Json:
    return {
        "seat": trace.agent.name,
        "reward": trace.reward,
        "rewards": {name: each.score for name, each in trace.rewards.items() if each is not None},
        "metrics": json.loads(json.dumps(trace.metrics), parse_constant=lambda _: None),
        "stop_condition": trace.stop_condition,
    }


def _load(job: Json) -> Any:
    """Load the environment, with each default that would leave this machine replaced or refused."""
    import pydantic
    import verifiers.v1 as vf
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.runtimes import runtime_is_local
    from verifiers.v1.utils.loaders import default_harness_id

    def resolved() -> Any:
        try:  # Validation changes what it is given.
            return vf.resolve_env_config(json.loads(json.dumps(raw)))
        except (ModuleNotFoundError, pydantic.ValidationError) as error:
            raise Refusal(f"verifiers cannot load this in {sys.executable}: {error}") from None

    raw = json.loads(json.dumps(job["config"]))
    raw["taskset"] = {**raw.get("taskset", {}), "id": job["taskset"]}
    for name, spec in agent_config_fields(resolved()).items():
        seat = raw.setdefault(name, {})
        if "runtime" not in seat and not runtime_is_local(spec.runtime):
            seat["runtime"] = {"type": "subprocess"}
            # The default harness would give the model a shell on this machine.
            if spec.harness is None and default_harness_id(job["taskset"]) == "bash":
                seat["harness"] = {"id": "null"}
        if name in job.get("seats", ()):  # forkgym tells the seats' calls apart by this name.
            seat["model"] = name
        seat["retries"] = {"max_retries": 0, "rules": []}  # The failed attempt would be trained on.
    config = resolved()
    _refuse_unnamed_services(config, job["config"])
    env = vf.load_environment(config)
    for name, harness in config.agent_harnesses().items():
        on_host = getattr(config, name).runtime.type == "subprocess"
        is_chosen = "runtime" in job["config"].get(name, {})
        if on_host and not is_chosen and vf.load_harness(harness).EXECUTES_CODE:
            raise Refusal(
                f"The harness {harness.id} of the seat {name} runs the model's code. Choose where, "
                f"as config.{name}.runtime.type: docker, or subprocess for no isolation."
            )
    return env


def _refuse_unnamed_services(config: Any, given: Json) -> None:
    """Refuse a judge's URL or a tool's cloud runtime that the user has not asked for."""
    import verifiers.v1 as vf
    from verifiers.v1.runtimes import runtime_is_local

    named = {value for _, value in _walk(given, "") if isinstance(value, str)}
    for path, part in _walk(config, "config"):
        if isinstance(part, vf.BaseClientConfig) and part.base_url not in named:
            key = f"{path}.base_url"
        elif path.endswith(".runtime") and hasattr(part, "type") and not runtime_is_local(part):
            key = "" if part.type in named else f"{path}.type"
        else:
            continue
        if key:
            raise Refusal(f"By default, {key} would send data to another machine. Set it yourself.")


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield a config and everything within it, each with its dotted path."""
    import pydantic

    yield path, value
    if isinstance(value, pydantic.BaseModel | dict | list):
        for key, member in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _walk(member, f"{path}.{key}")


def _require_verifiers() -> None:
    try:
        version = importlib.metadata.version("verifiers")
    except importlib.metadata.PackageNotFoundError:
        version = "no"
    if not version.startswith(SUPPORTED):
        raise Refusal(
            f"{sys.executable} has {version} verifiers. Install verifiers=={SUPPORTED}* and your "
            "taskset in a virtual environment, and give its Python as the option python."
        )


def _run_scripts_in_this_python(folder: Path) -> None:
    """Patch verifiers to run a harness's script here, and not in an environment built by uv.

    It would otherwise ask a package index in every episode, and download uv if that is missing.
    """
    from packaging.requirements import Requirement
    from verifiers.v1.runtimes import SubprocessRuntime

    def is_installed(requirement: Any) -> bool:
        if requirement.marker and not requirement.marker.evaluate():
            return True
        found = importlib.metadata.distributions(name=requirement.name)
        return any(each.version in requirement.specifier for each in found)

    async def prepare_uv_script(self: Any, script: str | bytes, *_: Any, **__: Any) -> list[str]:
        text = script if isinstance(script, str) else script.decode()
        found = SCRIPT_METADATA.search(text)
        metadata = tomllib.loads(re.sub(r"(?m)^# ?", "", found[1])) if found else {}
        needed = metadata.get("dependencies", ())
        if missing := [line for line in needed if not is_installed(Requirement(line))]:
            raise RuntimeError(f"Install {' '.join(missing)} for {sys.executable}.")
        path = folder / f"{hashlib.sha256(text.encode()).hexdigest()}.py"
        if not path.exists():
            path.write_text(text, encoding="utf-8")
        return [sys.executable, str(path)]

    SubprocessRuntime.prepare_uv_script = prepare_uv_script


def _end_runs_at_a_budget() -> None:
    """Patch verifiers to take the end of a run's budget for a full context.

    Its harnesses stop at a full context, and the trace is scored. Any other error fails the trace,
    so a rollout that ran out of turns would not get the reward that it has earned.
    """
    from verifiers.v1.clients import eval as relay

    model_error = relay.model_error

    def with_overflow_marker(error: Any, **options: Any) -> Any:
        if '"budget_exhausted"' in str(error):
            error = f"{error} (treated as context_length_exceeded)"
        return model_error(error, **options)

    relay.model_error = with_overflow_marker


if __name__ == "__main__":
    main(Path(sys.argv[1]))
