"""Serves the routes that update weights, and forwards vLLM's routes for trainers."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from forkgym.errors import BadRequest
from forkgym.runs.pending_weight_changes import Change
from forkgym_servers.api.client_disconnect import while_connected
from forkgym_servers.api.request_schemas import Body, Text
from forkgym_servers.api.route_helpers import JsonReply, service_of
from forkgym_servers.model.served_model import Model
from forkgym_servers.model.weights import updates
from forkgym_servers.model.weights.trainer_route_forwarding import ROUTES, TRANSFER

router = APIRouter(tags=["weights"])

T = TypeVar("T")
STOP_THE_ENGINES = ("pause", "sleep", *TRANSFER)


class Update(Body):
    """This body names the next weight version."""

    version: int = Field(
        ge=0,
        lt=2**53,
        strict=True,
        description="Number the new weights. The number must be higher than the last one.",
    )
    path: Text | None = Field(
        default=None,
        max_length=4000,
        description="Load this folder of weights or this LoRA adapter. Leave it out if you have "
        "loaded the weights yourself.",
    )


@router.get("/v1/weights")
async def current(request: Request) -> Response:
    """Return the current weight version, where it came from, and which replicas serve it."""
    return JsonReply(await _model(request).describe())


@router.post("/v1/weights")
async def update(request: Request, body: Update) -> Response:
    """Switch every replica to new weights.

    Turns in flight wait for the update, and then go on under the new weights. The update
    itself first waits for any evaluation, and any run with `hold_weights`.
    """
    model, service = _model(request), service_of(request)
    weights = await model.weights()
    waits = body.version > model.version  # Any other version is a repeat, or will be refused.
    if waits and weights.remote and body.path is None and not model.paused:
        service.weight_holds.note_weights_sent_without_pause()
        waits = False
    if waits and body.path is not None and service.runs.weight_holders():
        await updates.check_folder(weights, body.path)  # A bad folder is refused at once.
    await _carry_out(
        request, "update", lambda: updates.update(weights, body.version, body.path), waits=waits
    )
    return JsonReply(await model.describe())


async def forward(request: Request, replica: Annotated[int | None, Query(ge=0)] = None) -> Response:
    """Call vLLM's route of this name on every replica, or with `?replica=N` on that one alone."""
    passthrough = await _model(request).passthrough()
    query = [pair for pair in request.query_params.multi_items() if pair[0] != "replica"]
    route, body = request.url.path.rpartition("/")[2], await request.body()
    stops = route in STOP_THE_ENGINES
    reply = await _carry_out(
        request,
        "stop" if stops else "other",
        lambda: passthrough.forward(request.method, route, query, body, replica),
        waits=stops,
    )
    if isinstance(reply.body, str):
        return Response(reply.body, reply.status)
    return JsonReply(reply.body, reply.status)


async def _carry_out(
    request: Request, change: Change, work: Callable[[], Awaitable[T]], *, waits: bool
) -> T:
    """Do a trainer's request. With `waits`, first let the runs that hold the weights end.

    A trainer that hangs up meanwhile changes nothing. With the header `Prefer: wait=SECONDS`, it
    gets a 429 after that long, and can repeat the request.
    """
    holds = service_of(request).weight_holds
    if waits:
        preference = re.search(r"\bwait=([0-9]{1,9})\b", request.headers.get("Prefer", ""))
        patience = int(preference[1]) if preference else None
        await while_connected(request.receive, [holds.wait(change, patience)])
    return await holds.apply(change, work)


def _model(request: Request) -> Model:
    if (model := service_of(request).model) is None:
        raise BadRequest("This service has no model. Start it without --no-model.", code="no_model")
    return model


for method, routes in ROUTES.items():
    for name in routes:
        router.add_api_route(f"/{name}", forward, methods=[method], name=name)
