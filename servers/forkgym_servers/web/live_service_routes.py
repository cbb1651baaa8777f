"""Serves the routes that the page needs from a live service, beyond the public ones."""

from fastapi import APIRouter, Request, Response

from forkgym.errors import GymError
from forkgym_servers.api.request_limits import Items
from forkgym_servers.api.request_schemas import Body
from forkgym_servers.api.route_helpers import JsonReply, service_of
from forkgym_servers.web import replay_route

router = APIRouter(prefix="/page", include_in_schema=False)
router.include_router(replay_route.router)

SAMPLING = {"max_tokens", "temperature", "top_p", "stop", "chat_template_kwargs"}


class Discard(Body):
    episodes: Items[str]


@router.get("/service")
async def about(request: Request) -> Response:
    """Describe the service's environments, its model and its default sampling settings."""
    service, sent = service_of(request), SAMPLING
    if service.hosted:  # As in a run, it gets no default but the limit on a reply.
        sent = SAMPLING & service.settings.sampling.rollout.model_fields_set | {"max_tokens"}
    return JsonReply(
        {
            "envs": [env.describe() for env in service.envs.values()],
            "has_model": bool(service.model or service.hosted),
            "agents": list(service.settings.outside_agents()),
            "is_hosted": bool(service.hosted),
            "sampling": service.settings.sampling.rollout.model_dump(include=sent),
        }
    )


@router.get("/resumable")
async def resumable(request: Request, run: str) -> Response:
    """Say whether resuming a run would sample more. If it would be refused, give the reason."""
    try:
        return JsonReply({"resumable": await service_of(request).runs.can_resume(run)})
    except GymError as error:
        return JsonReply({"resumable": False, "refusal": str(error)})


@router.post("/discard")
async def discard(request: Request, body: Discard) -> Response:
    """Free episodes without grading them. Deleting would run the grader, which can be costly."""
    await service_of(request).pool.discard(body.episodes)
    return JsonReply({})
