"""Implements `gym tasks`, which writes the Parquet that verl, slime and AReaL read."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer

from forkgym.analysis.export.atomic_files import replacing
from forkgym.analysis.export.image_column import seen_images, with_image_tags
from forkgym.client import AsyncClient
from forkgym.client.rest_calls import DEFAULT_URL
from forkgym.errors import BadRequest, GymError
from forkgym.images.parts import file_of
from forkgym.tokens.tokenizer import with_text_content
from forkgym.trainers.shared_rollout_runner import TaskRef, reset, task_refs

CONCURRENCY = 8
ROOM_WAIT_SECONDS = 600.0  # A reset waits this long for room in a full service.


def tasks(
    env: Annotated[
        str, typer.Argument(metavar="ENV", help="Name an environment that the service serves.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Write to this .parquet file.")],
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Take the tasks from this split. By default, the environment's first split is "
            "used.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Write only this many tasks, from the start of the split."
        ),
    ] = None,
    repeats: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="N",
            help="Write this many rows for each task, each with a seed of its own.",
        ),
    ] = 1,
    url: Annotated[
        str,
        typer.Option(
            metavar="URL",
            help="Ask the `gym serve` that is running at this URL. Its key is read from "
            "GYM_API_KEY.",
        ),
    ] = DEFAULT_URL,
) -> None:
    """Write a split's tasks as a dataset for verl, slime or AReaL."""
    if out.suffix != ".parquet":
        raise BadRequest(f"Trainers tell the format by the file's name. End {out} with .parquet.")
    try:
        import pyarrow.parquet
    except ImportError:
        raise GymError(
            "Parquet needs pyarrow. In forkgym's folder, run: pip install '.[data]'"
        ) from None
    with replacing(out) as file:
        rows = asyncio.run(_rows(url, env, split, limit, repeats))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    print(f"Wrote {len(rows)} rows to {out}.")


async def _rows(
    url: str, env: str, split: str | None, limit: int | None, repeats: int
) -> list[dict[str, Any]]:
    async with AsyncClient(url) as client:
        task_ids = (await client.tasks(env, split))[:limit]
        # Rows name the split, since the service used in training may have another default.
        split = split or next(e["splits"][0] for e in await client.envs() if e["name"] == env)
        chosen = task_refs(env, split, task_ids, repeats)
        waiting = iter(enumerate(chosen))
        rows: list[dict[str, Any]] = [{}] * len(chosen)
        errors: list[str] = []

        async def work() -> None:
            for index, task in waiting:
                try:
                    rows[index] = await _row(client, index, task)
                except GymError as error:
                    errors.append(f"Cannot export the task {task.task_id!r}: {error}")
                if errors:
                    return

        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))
    if errors:
        raise GymError(errors[0])
    if not any(row["images"] for row in rows):
        for row in rows:
            del row["images"]
    return rows


async def _row(client: AsyncClient, index: int, task: TaskRef) -> dict[str, Any]:
    """Return a task's row.

    Its prompt is the real first observation, so that a trainer's length filter measures that.
    """
    episode = await reset(client, task, ROOM_WAIT_SECONDS)
    async with episode:
        if failure := episode.state.failure:
            raise GymError(failure["message"])
        opening = episode.state.observation
    images = [{"bytes": file_of(url)} for url in seen_images(opening)]
    messages = [with_image_tags(m) if images else with_text_content(m) for m in opening]
    return {
        "prompt": [{"role": m["role"], "content": m["content"]} for m in messages],
        "images": images,
        "data_source": task.env,
        "agent_name": "forkgym",
        "reward_model": {"style": "rule", "ground_truth": ""},  # verl reads it when it validates.
        "extra_info": {"index": index, **task.model_dump()},
    }
