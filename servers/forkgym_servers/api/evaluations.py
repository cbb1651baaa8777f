"""Serves the routes that read and start the evaluations of a training run."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from forkgym_servers.api.route_helpers import JsonReply, service_of

router = APIRouter(prefix="/v1/runs/{run_id}/evaluations", tags=["runs"])


@router.get("")
async def listing(
    request: Request, run_id: str, wait: Annotated[float, Query(ge=0, le=60)] = 0
) -> Response:
    """Return a training run's evaluations, by rising weight version.

    `pending` says whether one is running or about to start. The reply waits up to `wait` seconds
    for that to end.
    """
    service = service_of(request)
    have_ended = await service.evaluation_requests.wait_for(run_id, wait)
    evaluations = service.runs.evaluations.of(run_id)
    return JsonReply({"evaluations": evaluations, "pending": not have_ended})


@router.get("/{version}")
async def of_version(request: Request, run_id: str, version: int) -> Response:
    """Return the evaluation of one weight version."""
    runs = service_of(request).runs
    return JsonReply(runs.evaluations.at(runs.get(run_id).id, version))


@router.post("")
async def start(request: Request, run_id: str) -> Response:
    """Start evaluating the current weight version, unless its evaluation is running or done."""
    return JsonReply(await service_of(request).evaluation_requests.start_now(run_id))
