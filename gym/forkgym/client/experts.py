"""A sequence's routed experts as an array."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Any

from forkgym.errors import GymError
from forkgym.records import TokenSequence

if TYPE_CHECKING:
    from numpy.typing import NDArray


def routed_experts(sequence: TokenSequence) -> NDArray[Any]:
    """A numpy array of shape `[tokens - 1, layers, top_k]`: row `i` is for input token `i`."""
    routes = sequence["routed_experts"]
    if routes is None:
        raise GymError(
            "This sequence has no routed experts. Serve the model with --routed-experts.",
            code="no_routed_experts",
        )
    import numpy

    if isinstance(routes["data"], numpy.ndarray):  # As in the groups of a batch.
        return routes["data"].copy()
    dtype = numpy.dtype(routes["dtype"]).newbyteorder("<")
    data = bytearray(base64.b64decode(routes["data"]))  # torch wants a writable buffer.
    return numpy.frombuffer(data, dtype).reshape(routes["shape"])
