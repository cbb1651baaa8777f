"""A sandbox on a machine that refuses forks for as long as a file says so."""

import errno
import os
import sys
from dataclasses import dataclass

from forkgym import Environment, Step, Task


class Crowded(Environment):
    isolation = "sandbox"
    reward_defaults = {"reward/steps": 0.0}
    refusals = 0

    @dataclass
    class Options:
        flag: str = ""

    def tasks(self, split):
        return [Task("one", {})]

    def warm(self, zygote):
        def fork():
            self.refusals -= 1
            if self.refusals >= 0 or os.path.exists(self.options.flag):
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            return os.fork()

        sys.modules["forkgym.runtimes.forkserver.worker.skip_idle_fork_handlers"].fork = fork

    def reset(self, task, seed):
        self.steps = 0
        return "Go."

    def step(self, action):
        self.steps, self.refusals = self.steps + 1, int(action.text or 0)
        return Step("Done.")

    def reward(self):
        return {"reward/steps": self.steps}
