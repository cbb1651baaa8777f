"""Serves the advantage of each turn of a rollout, which is stored only with its tokens."""

from fastapi import APIRouter, Response

from forkgym.records import TokenSequence, Turn
from forkgym_servers.api.route_helpers import JsonReply
from forkgym_servers.web.run_routes import Number, Run, read_member

router = APIRouter(prefix="/page", include_in_schema=False)


@router.get("/advantages")
async def advantages(run: Run, number: Number, member: Number) -> Response:
    """Return each turn's lowest and highest advantage, or null if its tokens have none."""
    rollout = (await read_member(run, number, member))["rollouts"][member]
    return JsonReply([_bounds(turn, rollout["sequences"]) for turn in rollout.get("turns", ())])


def _bounds(turn: Turn, sequences: list[TokenSequence]) -> tuple[float, float] | None:
    values = [
        value
        for span in (turn["spans"] if sequences else ())
        for value in sequences[span["sequence"]].get("advantages", [])[span["start"] : span["end"]]
    ]
    return (min(values), max(values)) if values else None
