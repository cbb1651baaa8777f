"""Defines the NeMo Gym dataset row that names a task, and exports a split as such rows."""

from __future__ import annotations

from itertools import islice
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, Json

from forkgym.agents.rollout_settings import Seed
from forkgym.environment import Task
from forkgym.episode import check_one_reward
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import BadRequest, GymError
from forkgym_servers.api.request_limits import Items
from forkgym_servers.api.request_schemas import Text
from forkgym_servers.api.route_helpers import service_of
from forkgym_servers.compat.nemo.response_items import flat_tools, input_items
from forkgym_servers.service import Service

router = APIRouter()


class Metadata(BaseModel):
    chat_template_kwargs: Json[dict[str, Any]] | None = None
    extra_body: Json[dict[str, Any]] | None = None


class Params(BaseModel):
    """These are the fields of a Responses request that we read.

    NeMo Gym sends all the other fields too, as null, so unknown keys are ignored.
    """

    input: str | Items[dict[str, Any]] = []
    tools: Items[dict[str, Any]] | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_output_tokens: int | None = None
    metadata: Metadata | None = None


class Row(BaseModel):
    model_config = ConfigDict(extra="allow")  # Callers add their own bookkeeping fields.

    responses_create_params: Params = Params()
    task_id: Text
    env: Text | None = Field(
        default=None, description="The environment, if the service has several."
    )
    split: Text | None = None
    seed: Seed | None = Field(default=None, description="The environment's seed. Default: 0.")

    async def task(self, service: Service) -> tuple[ServedEnvironment, str, Task, int]:
        """Return the environment, split, task and seed that the row names."""
        if self.env is None and len(service.envs) != 1:
            names = ", ".join(service.envs)
            raise BadRequest(f"Give the row an env, since this service has several: {names}.")
        env = service.env(next(iter(service.envs)) if self.env is None else self.env)
        check_one_reward(env.name, env.players, env.scores_groups)
        return env, *await env.task(self.task_id, self.split), self.seed or 0


@router.get("/nemo/{env}/rows")
async def rows(
    request: Request,
    env: str,
    split: str | None = None,
    limit: Annotated[int | None, Query(ge=1, le=2**53)] = None,
    seed: Annotated[int, Query(ge=0, lt=2**53)] = 0,
    agent: Annotated[str, Query(description="The agent's name in NeMo Gym's config.")] = "forkgym",
    prompts: Annotated[bool, Query(description="Reset each task, and add its prompt.")] = False,
) -> Response:
    """Return a split as a NeMo Gym dataset, with one row on each line."""
    service = service_of(request)
    served = service.env(env)
    split, lines = served.split(split), []
    for task in islice((await served.tasks(split)).values(), limit):
        params: dict[str, Any] = {"input": []}
        if prompts:
            async with service.pool.borrowed(served, split, task, seed) as episode:
                if failure := episode.state.failure:
                    raise GymError(f"Task {task.id} could not be reset: {failure['message']}")
                params["input"] = input_items(episode.state.observation)
        if (tools := served.first_tools(task)) or prompts:
            params["tools"] = flat_tools(tools)
        row = {
            "responses_create_params": params,
            "agent_ref": {"type": "responses_api_agents", "name": agent},
            "env": env,
            "split": split,
            "task_id": task.id,
            "seed": seed,
        }
        lines.append(orjson.dumps(row) + b"\n")
    return Response(b"".join(lines), media_type="application/x-ndjson")
