"""Decodes a sequence's routed experts into an array, or fetches them from Ray."""

from __future__ import annotations

import base64
import sys
from typing import TYPE_CHECKING, Any

from forkgym.errors import GymError
from forkgym.records import RoutedExperts, TokenSequence

if TYPE_CHECKING:
    from numpy.typing import NDArray

NAMESPACE = "forkgym"
FETCH_SECONDS = 600


def routed_experts(sequence: TokenSequence) -> NDArray[Any]:
    """Return an array of shape `[tokens - 1, layers, top_k]`. Row `i` is for input token `i`."""
    experts = sequence["routed_experts"]
    if experts is None:
        raise GymError(
            "This sequence has no routed experts. Serve the model with --routed-experts.",
            code="no_routed_experts",
        )
    import numpy

    if "ref" in experts:
        return numpy.concatenate(_fetch_slices_from_ray(experts), dtype=experts["dtype"])
    if isinstance(experts["data"], numpy.ndarray):  # The groups of a batch already hold arrays.
        return experts["data"].copy()
    dtype = numpy.dtype(experts["dtype"]).newbyteorder("<")
    data = bytearray(base64.b64decode(experts["data"]))  # torch wants a writable buffer.
    return numpy.frombuffer(data, dtype).reshape(experts["shape"])


def _fetch_slices_from_ray(experts: RoutedExperts) -> list[Any]:
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        raise GymError(
            "These routed experts are in Ray's object store. Call ray.init() on the service's "
            "cluster first, or start the run with routes_by_ref=False.",
            code="routes_in_ray",
        )
    experts_store, _, key = experts["ref"].partition("/")
    try:
        found = ray.get_actor(experts_store, namespace=NAMESPACE).find.remote(key)
        (slices,) = ray.get(ray.get(found, timeout=FETCH_SECONDS), timeout=FETCH_SECONDS)
    except (ValueError, ray.exceptions.RayError):
        raise GymError(
            "These routed experts are not in this cluster's object store: their group has been "
            "acknowledged, or the service has restarted. Read them before the ack. After a "
            "restart, resume the run and read on from the consumer's last ack. Only a run with a "
            "consumer samples such groups again, so read with consumer=NAME.",
            code="routes_lost",
        ) from None
    return [slices[piece["key"]] for piece in experts["slices"]]
