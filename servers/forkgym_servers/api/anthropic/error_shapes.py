"""Writes an error as Anthropic's API does."""

from __future__ import annotations

import re
from typing import Any

from forkgym.engines.protocol import ContextOverflow

ANTHROPIC_PATHS = ("/v1/messages", "/v1/messages/count_tokens")
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# An overflow can come from another process, so only its text holds the numbers.
OVERFLOW_SIZES = re.compile(r"is (\d+) tokens\. However, your prompt has (\d+) tokens")


def anthropic_error(error: dict[str, str], status: int | None = None) -> dict[str, Any]:
    """Convert an error from OpenAI's shape. An error within a stream has no status."""
    message, kind = error["message"], error["type"].replace("server_error", "api_error")
    if error["code"] == ContextOverflow.code:
        # Claude Code compacts its conversation when it reads these words and numbers.
        sizes = OVERFLOW_SIZES.search(message)
        detail = f"{sizes[2]} tokens > {int(sizes[1]) - 1} maximum" if sizes else message
        message = f"prompt is too long: {detail}"
    body = {"type": TYPES.get(status or 0, kind), "message": message, "code": error["code"]}
    # Anthropic's client reads a code from the details.
    return {"type": "error", "error": body | {"details": {"error_code": error["code"]}}}
