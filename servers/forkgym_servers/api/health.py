"""Whether the service is alive, and whether it is ready."""

from fastapi import APIRouter, Request, Response

from forkgym_servers.api.replies import JsonReply, service_of

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def healthz(request: Request) -> Response:
    return JsonReply({"status": "ok", "live_episodes": len(service_of(request).pool)})


@router.get("/readyz")
async def readyz(request: Request) -> Response:
    """200 once every environment and the model are ready, and 503 until then."""
    service = service_of(request)
    envs = {name: "ready" if env.ready else "loading" for name, env in service.envs.items()}
    model = service.model.status if service.model else "ready" if service.hosted else None
    ready = {*envs.values(), model or "ready"} == {"ready"}
    return JsonReply({"ready": ready, "envs": envs, "model": model}, 200 if ready else 503)
