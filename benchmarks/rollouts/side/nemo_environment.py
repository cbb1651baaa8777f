"""NeMo Gym's side: passages for a row with a `length`, and a counter for any other."""

import json
import os
from pathlib import Path

from resources_servers.gymnasium.base import GymnasiumServer, extract_text

OBSERVATIONS = json.loads(Path(os.environ["BENCHMARK_WORKLOAD"]).read_text())["observations"]


def passage(number):
    return OBSERVATIONS[number % len(OBSERVATIONS)]["text"]


class Passages(GymnasiumServer):
    ray_enabled = False

    async def reset(self, metadata, session_id=None):
        self.session_state[session_id] = first = metadata.get("first", 0)
        return passage(first) if "length" in metadata else "Count.", {}

    async def step(self, action, metadata, session_id=None):
        self.session_state[session_id] += bool(extract_text(action))
        at = self.session_state[session_id]
        if "length" not in metadata:
            return str(at), 0.0, False, False, {}
        done = at == metadata["first"] + metadata["length"]
        return "Done." if done else passage(at), float(done), done, False, {}


if __name__ == "__main__":
    Passages.run_webserver()
