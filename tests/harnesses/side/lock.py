"""An environment with a real shell, in which half of the reward is for the closing answer."""

import subprocess
import tempfile
from pathlib import Path

from forkgym import Environment, Step, Task


class Lock(Environment):
    branching = "replay"

    def bash(self, command: str) -> str:
        """Run a shell command."""
        return subprocess.check_output(command, shell=True, cwd=self.folder.name, text=True)

    tools = [bash]

    def tasks(self, split):
        return [Task("lock")]

    def reset(self, task, seed):
        self.folder, self.answer = tempfile.TemporaryDirectory(), ""
        return "Open the lock."

    def step(self, action):
        if action.tool_calls:
            return self.call_tools(action)
        self.answer = action.text
        return Step("", done=True)

    def reward(self):
        lock = Path(self.folder.name, "lock")
        is_open = lock.exists() and lock.read_text() == "open\n"
        return {"reward/success": (is_open + (self.answer.strip() == "Finished.")) / 2}

    def close(self):
        self.folder.cleanup()
