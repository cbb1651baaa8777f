"""Asks a service which model it serves, so that the example trainers load the same one."""

import os
import time

import httpx

from forkgym import GymError


def served_model(url: str) -> str:
    """Return the name or folder of the model that the service was started with."""
    key = os.environ.get("GYM_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as http:
        while "still loading" in (reply := http.get("/v1/models")).text:
            time.sleep(1)
    if reply.is_error:
        raise GymError(f"The service has no model to train: {reply.text}")
    return str(reply.json()["data"][0]["id"])
