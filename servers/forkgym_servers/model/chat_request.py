"""Moved to forkgym_servers.api.openai.chat_request: import it from there."""

from forkgym_servers.api.openai.chat_request import ChatRequest

__all__ = ["ChatRequest"]
