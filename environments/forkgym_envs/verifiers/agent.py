"""Holds the agent of the `verifiers` environment, which lets verifiers play the episode."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym import GymError
from forkgym_envs.verifiers import jobs


def verifiers(episode: Any, model: Mapping[str, str]) -> str:
    """Run the episode's job against `model`, and return the action that ends the episode."""
    before, _, name = episode.state.text.partition(jobs.OBSERVATION)
    if before or not (folder := Path(name)).name.startswith(jobs.FOLDER_PREFIX):
        raise GymError("This agent can play only the environment verifiers.")
    jobs.run(folder, {"FORKGYM_BASE_URL": model["base_url"], "FORKGYM_API_KEY": model["api_key"]})
    jobs.result(folder)  # This raises if verifiers failed.
    return "verifiers has finished."
