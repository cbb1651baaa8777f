"""Describes the two kinds of outside agent: what each is given, and how its ending is read."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from forkgym.agents.outside_agent_rollout import AgentExit, OutsideRollout
from forkgym.environment import Action
from forkgym.episode import action_from
from forkgym.errors import BadRequest
from forkgym.images.parts import image_urls
from forkgym_servers.agents.fork_server import MAX_OUTPUT_BYTES
from forkgym_servers.agents.settings import AgentSettings
from forkgym_servers.api.route_helpers import encoded

Json = Mapping[str, Any]
PLACEHOLDER = re.compile(r"\{(base_url|root_url|api_key|mcp_url|prompt|task_file|folder)\}")
COMMAND_VARIABLES = {
    "OPENAI_BASE_URL": "{base_url}",
    "OPENAI_API_BASE": "{base_url}",  # LiteLLM and LangChain prefer this older name.
    "OPENAI_API_KEY": "{api_key}",
    "ANTHROPIC_BASE_URL": "{root_url}",
    "ANTHROPIC_API_KEY": "{api_key}",
    "ANTHROPIC_AUTH_TOKEN": "{api_key}",
    "FORKGYM_MCP_URL": "{mcp_url}",
    "FORKGYM_API_KEY": "{api_key}",
    "FORKGYM_TASK_FILE": "{task_file}",
    "PWD": "{folder}",
}
TOO_LONG = f"Its answer has more than {MAX_OUTPUT_BYTES >> 20} MiB."


class Access(NamedTuple):
    """Says where the agent of one episode finds its model and its tools."""

    root_url: str
    api_key: str

    @property
    def base_url(self) -> str:
        return f"{self.root_url}/v1"

    @property
    def mcp_url(self) -> str:
        return f"{self.root_url}/mcp"


class Kind(Protocol):
    """Writes the job that a fork server runs for an episode, and reads the report on it."""

    @property
    def shared_variables(self) -> Mapping[str, str]:
        """The environment variables that are the same for all episodes."""
        ...

    def job(self, rollout: OutsideRollout, access: Access) -> Json: ...

    def exit(self, rollout: OutsideRollout, report: Json) -> AgentExit: ...


class Function:
    """Is called with the episode and the model, and may return the last action."""

    def __init__(self, settings: AgentSettings) -> None:
        self.shared_variables = settings.env

    def job(self, rollout: OutsideRollout, access: Access) -> Json:
        return {
            "url": access.root_url,
            "model": {"base_url": access.base_url, "api_key": access.api_key},
            "state": rollout.episode.state,
            "tools": rollout.episode.tools,
            "env": {"FORKGYM_MCP_URL": access.mcp_url, "FORKGYM_API_KEY": access.api_key},
        }

    def exit(self, rollout: OutsideRollout, report: Json) -> AgentExit:
        if report.get("code") != 0 or report.get("output") == "":
            raised = report.get("code") == 1 and report["tail"]
            return AgentExit(crash=f"It raised an error.\n{raised}" if raised else _crash(report))
        if "output" not in report:
            return AgentExit(crash=TOO_LONG)
        returned = json.loads(report["output"])
        if "unplayable" in returned and not rollout.episode.state.done:
            return AgentExit(
                crash=f"It returned a value of the type {returned['unplayable']} before the "
                "episode had ended. Return the answer as text, or return None."
            )
        if "action" not in returned:
            return AgentExit()
        # A lone surrogate could not be stored.
        text = json.dumps(returned["action"], ensure_ascii=False).encode(errors="replace")
        return AgentExit(answer=action_from(json.loads(text)))


class Command:
    """Runs in a new folder under `folders`, and learns all that it needs from placeholders."""

    def __init__(self, name: str, settings: AgentSettings, folders: Path) -> None:
        self.shared_variables: Mapping[str, str] = {}
        self._settings, self._folders = settings, folders
        program, *arguments = settings.command
        if not (found := shutil.which(os.path.expanduser(program), path=settings.env.get("PATH"))):
            raise BadRequest(
                f"The agent {name} cannot start, because {program} is not a program that can be "
                "run. Install it, or give its full path."
            )
        self._argv = [os.path.abspath(found), *map(_anchored, arguments)]
        texts = "".join([*arguments, *settings.env.values(), *settings.files.values()])
        gets_prompt = settings.stdin == "prompt" or "{prompt}" in texts
        self._gets_only_text = gets_prompt and "{task_file}" not in texts

    def job(self, rollout: OutsideRollout, access: Access) -> Json:
        settings, state = self._settings, rollout.episode.state
        if self._gets_only_text and any(map(image_urls, state.observation)):
            raise BadRequest(
                "The task has an image, which the prompt of a command cannot hold. Let the command "
                "read {task_file}."
            )
        folder = self._folders / state.episode_id
        work, task_file, prompt_file = (f"{folder}/{n}" for n in ("work", "task.json", "prompt"))
        values = {"prompt": state.text, "task_file": task_file, "folder": work}
        task = {"episode_id": state.episode_id, "messages": state.observation}
        files = {task_file: encoded(task | {"tools": rollout.episode.tools}).decode()}
        files[prompt_file] = state.text if settings.stdin == "prompt" else ""

        def filled(text: str) -> str:
            return PLACEHOLDER.sub(lambda m: values.get(m[1], getattr(access, m[1], "")), text)

        return {
            "argv": [*map(filled, self._argv)],
            "env": {k: filled(v) for k, v in (COMMAND_VARIABLES | settings.env).items()},
            "files": files | {f"{work}/{k}": filled(v) for k, v in settings.files.items()},
            "stdin": prompt_file,
            "folder": str(folder),
            "cwd": work,
            "wants_output": settings.answer == "stdout",
        }

    def exit(self, rollout: OutsideRollout, report: Json) -> AgentExit:
        source = self._settings.answer
        last_reply = rollout.unplayed_reply() if source == "last_reply" else None
        if report.get("code") not in self._settings.exit_codes:
            return AgentExit(last_reply, crash=_crash(report))
        # Without a reply of the model, the output is more likely an error message than an answer.
        if source != "stdout" or not rollout.recording.exchanges.in_order:
            return AgentExit(last_reply)
        if "output" not in report:
            return AgentExit(crash=TOO_LONG)
        return AgentExit(Action(report["output"].strip()))


def _anchored(word: str) -> str:
    """Make a word absolute if it names a file here, since the command runs in another folder."""
    is_file = ("." in word or "/" in word) and os.path.isfile(word)
    return os.path.abspath(word) if is_file else word


def _crash(report: Json) -> str:
    """Say how a job ended, and quote the end of its output."""
    if (code := report.get("code")) is None:
        how = "The process that watched it was killed."
    elif code < 0:
        how = f"It was ended by signal {-code} ({signal.strsignal(-code)})."
    else:
        how = f"It exited with the code {code}."
    return f"{how} Its last output:\n{report['tail']}" if report.get("tail") else how
