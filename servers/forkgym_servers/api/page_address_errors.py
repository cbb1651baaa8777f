"""Words the errors of the web page's routes for a person who has edited the page's address."""

from collections.abc import Mapping
from typing import Any

PAGE_ROUTES = "/page/"
MEANINGS = {
    "number": "the number of one of the run's groups",
    "member": "the number of one of the group's rollouts",
    "turns": "a number of turns",
}


def describe_bad_address(problem: Mapping[str, Any], query: Mapping[str, str]) -> str:
    """Describe one of pydantic's errors about a value in the query."""
    name = str(problem["loc"][-1])
    found = f"has {name}={query[name]:.40}" if query.get(name) else f"has no {name}"
    if name not in MEANINGS:
        return f"The address {found}, which is not valid. Leave it out."
    return f"The address {found}. Set {name} to {MEANINGS[name]}, such as 0."
