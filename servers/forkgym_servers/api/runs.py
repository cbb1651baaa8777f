"""Runs: start, watch, stream, acknowledge, cancel."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from forkgym.runs.settings import RunRequest
from forkgym_servers.api import bodies
from forkgym_servers.api.idempotency import Key, once
from forkgym_servers.api.replies import JsonReply, service_of

router = APIRouter(prefix="/v1/runs", tags=["runs"])


@router.post("")
async def start(request: Request, body: RunRequest, key: Key = None) -> Response:
    """Start a run. What the body leaves out comes from the service's own settings."""

    async def work() -> dict[str, str]:
        return {"run_id": await service_of(request).start_run(body.model_dump(exclude_unset=True))}

    return await once(request, key, work)


@router.get("/{run_id}")
async def status(request: Request, run_id: str) -> Response:
    service = service_of(request)
    status = service.runs.get(run_id).status
    waits = service.model and service.model.paused and status["settings"]["policy"] == "model"
    return JsonReply(
        status | {"status": "paused"} if waits and status["status"] == "running" else status
    )


@router.get("/{run_id}/stream")
async def stream(
    request: Request,
    run_id: str,
    consumer: bodies.Consumer | None = None,
    after: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    """NDJSON: the groups after `after` or the consumer's last ack, heartbeats, then an end line."""
    lines = await service_of(request).runs.get(run_id).stream(consumer, after)
    return StreamingResponse(lines, media_type="application/x-ndjson")


@router.post("/{run_id}/ack")
async def ack(request: Request, run_id: str, body: bodies.Ack) -> Response:
    """Acknowledge every group up to `seq`."""
    await service_of(request).runs.get(run_id).acknowledge(body.consumer, body.seq)
    return JsonReply({})


@router.post("/{run_id}/cancel")
async def cancel(request: Request, run_id: str) -> Response:
    """Stop sampling. Finished groups stay readable."""
    runs = service_of(request).runs
    await runs.cancel(run_id)
    return JsonReply(runs.get(run_id).status)
