"""Keeps code out of the CUDA IPC handles that a trainer sends, which vLLM unpickles."""

from __future__ import annotations

import base64
import io
import pickle
import re
from typing import Any

from forkgym.errors import BadRequest

FIELD = "ipc_handles_pickled"
# These are the classes and dtypes that torch's `reduce_tensor` names in a handle.
HANDLE_PARTS = re.compile(
    r"torch:(Tensor|Size|bool|(b?float|u?int|complex)\d+(_e\dm\d\w*)?)"
    r"|torch\.nn\.parameter:Parameter|torch\.storage:(Typed|Untyped)Storage"
)


class _DryRun(pickle.Unpickler):
    """This reads a pickle without importing or running anything that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if not HANDLE_PARTS.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return tuple if name == "Size" else object()


def checked(update_info: Any) -> Any:
    """Return the `update_info` of a transfer, or refuse it if its pickle holds more than handles.

    The pickle is encoded anew, so that vLLM reads exactly the bytes that were checked.
    """
    if isinstance(update_info, list):
        return [checked(entry) for entry in update_info]
    if not isinstance(update_info, dict) or update_info.get(FIELD) is None:
        return update_info
    try:
        pickled = base64.b64decode(update_info[FIELD])
        _DryRun(io.BytesIO(pickled)).load()
    except Exception as error:  # A broken pickle can raise nearly any error.
        raise BadRequest(
            f"{FIELD} must hold only CUDA IPC handles, as vLLM's client sends them: {error!s:.200}."
        ) from None
    return update_info | {FIELD: base64.b64encode(pickled).decode()}
