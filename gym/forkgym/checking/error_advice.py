"""Describes an environment's errors and gives advice for each cause, for all the checks."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from forkgym.runtimes.protocol import BackendFailure, EnvironmentFailure, InstanceLost

LIBRARY = str(Path(__file__).parents[1]) + "/"
CONFINED_METHODS = ("reset", "step", "evidence", "reward", "grade", "close")

SANDBOX_NETWORK = (
    "A sandbox has no network, in grade() as in its episodes. Fetch data in install() or load(), "
    "which run outside it. If episodes must call a server and run no code that the model wrote, "
    'set isolation = "process".'
)
SANDBOX_PROGRAMS = (
    "A sandbox cannot start a program or a process, or more than 32 threads. Do the work in its "
    "own process, and run the model's program from grade() with forkgym.run_apart. If no code "
    'that the model wrote is run, set isolation = "process".'
)
SANDBOX_FILES = (
    "A sandbox cannot write any file, and can read only the Python installation. Read files and "
    "import your own modules in warm() or load(), which run outside it, keep answers in "
    "Task.private, and keep the episode's state in memory. If no code that the model wrote is "
    'run, set isolation = "process".'
)
SANDBOX_BANS = (
    "A sandbox cannot write files, read your files, use the network or start programs. Do such "
    "work in warm() or load(), which run outside it, and keep the episode's state in memory. If "
    'no code that the model wrote is run, set isolation = "process".'
)
SANDBOX_IMPORT = (
    "A sandbox can import only from the Python installation. Import your own modules at the top "
    "of the file or in warm(). If a package is missing, install it or list it in requirements."
)
SANDBOX_PRIVATE = (
    "Task.private is empty in a sandboxed episode and in load(), so that the model's code cannot "
    "read the answers. Use it in grade(task, evidence), and put what episodes need in Task.data."
)
MISSING_PACKAGE = "Install the missing package beside forkgym, or list it in requirements."
SERVER_DOWN = (
    "The environment could not use a server that it calls. Check that the server is running, and "
    "the address, key and rate limit that the environment has for it."
)
CRASH = (
    "The process ended in {method}(). Look for os._exit(), a crash in an extension module, or a "
    "machine that is out of memory."
)
SANDBOX_CRASH = (
    "The sandbox's process ended, or sent a reply of over 32 MB. Look for os._exit(), a crash in "
    "an extension module, or a huge observation or evidence."
)
SANDBOX_MEMORY = "Use less memory, or raise --code-memory here and when you serve."
IN_BACKEND = (
    "Correct the error above, which arose in the backend. For a call that it cannot serve, raise "
    "forkgym.ToolError or forkgym.Refused. Any other error fails the episode, which a policy could "
    "learn to cause in order to avoid a zero."
)
CORRECT_IT = "Correct the error above, which {method}() raised."

# These are the errors with which forkgym refuses a method's return value.
CONTRACT = {
    r"\w+ (needs|has grade\(\), so it needs) ": "Define the method that the error names.",
    r"step\(\) must return": "Return forkgym.Step(observation, done) from step().",
    r"An observation must|Each message of|A part of a message": (
        "Give {method}()'s observation as text, or as a list of chat messages."
    ),
    r"A sandboxed episode's image": "Make each image with forkgym.image_part(), within the limits.",
    r"Step.info must": "Put only JSON values in Step.info.",
    r"Step.reward must": "Give Step a finite reward for every action, or leave it out.",
    r"Step.reward cannot": "Leave Step.reward out, and return the reward from grade().",
    r"Step.player must": "Declare the player in `players`, and give it a user message.",
    r"Rewards must be|The reward .* must be a number": (
        "Return a dict from each reward key to a number."
    ),
    r"The reward .* is not declared": "List every reward key in reward_defaults.",
    r"The reward .* not a finite": (
        "Return finite numbers from the reset on, also for an answer that makes no sense."
    ),
    r"run_apart needs": 'Set isolation = "sandbox".',
    r"An async step\(\) runs": "Call `await self.call_tools_async(action)` from an async step().",
    r"An episode .* which warm\(\) or load\(\) opened": (
        "Open in reset() whatever an episode changes or talks over."
    ),
}
NETWORK = (
    r"socket\.py|URLError|gaierror|Connect\w*Error|Name or service not known|name resolution"
    r"|Cannot connect"
)
PROGRAMS = r"subprocess\.py|multiprocessing/|os\.fork\(|can't start new thread"
FILES = (
    r"(Permission denied|Operation not permitted): ['\"]|No usable temporary directory"
    r"|unable to open database file|readonly database"
)
REFUSED = r"Permission denied|Operation not permitted"
UNREACHABLE = (
    r"Connect\w*Error|ConnectTimeout|URLError|gaierror|RateLimitError|AuthenticationError"
    r"|cannot be reached|Cannot connect|\b(401|429|502|503):? (Unauth|Too Many|Bad Gate|Service)"
)


@dataclass(frozen=True)
class Failure:
    """Describes the error that ended one of the environment's methods.

    `kind` is "timeout", "crash" or "memory" if the method met a limit, "backend" if the
    environment's backend failed, and empty if the method raised.
    """

    method: str
    message: str
    trace: str = ""
    kind: str = ""
    private_keys: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of(
        cls, method: str, error: EnvironmentFailure, private_keys: tuple[str, ...] = ()
    ) -> Failure:
        message, kind = str(error), ""
        if isinstance(error, BackendFailure):
            kind = "backend"
        elif re.match(r"\w+\(\) (did not return within|used up the CPU)", message):
            kind = "timeout"
        elif isinstance(error, InstanceLost) or message.startswith("The process "):
            kind = "crash"
        elif message.startswith("MemoryError"):
            kind = "memory"
        # The runtime calls load() for a reset, evidence() for a step, and grade() for a reward.
        commands = re.findall(r"environment\.(load|evidence|grade)\(", error.trace)
        return cls(commands[-1] if commands else method, message, error.trace, kind, private_keys)

    def __str__(self) -> str:
        """Return the error, and the last line of the environment's own code that led to it."""
        frames = re.findall(r'File "(.+)", line (\d+)', self.trace)
        own = [f for f in frames if not f[0].startswith((LIBRARY, "<"))]
        own = [f for f in own if "/lib/python" not in f[0]] or own
        return f"{self.message:.400}" + (f" ({own[-1][0]}, line {own[-1][1]})" if own else "")

    def advice(self, *, sandboxed: bool, otherwise: str = CORRECT_IT) -> str:
        """Return how to remove the cause. `otherwise` is for errors in the environment's logic."""
        if self.kind == "backend":
            return self._contract_advice().replace("{method}", self.method) or IN_BACKEND
        confined = sandboxed and self.method in CONFINED_METHODS
        fix = self._limit_advice(confined) or self._contract_advice()
        if not fix and sandboxed and self._reads_private():
            fix = SANDBOX_PRIVATE
        fix = fix or (sandbox_advice(f"{self.message}\n{self.trace}") if confined else "")
        if not fix and self.message.startswith("ModuleNotFoundError"):
            fix = MISSING_PACKAGE
        if not fix and re.search(UNREACHABLE, self.message):
            fix = SERVER_DOWN
        return (fix or otherwise).replace("{method}", self.method)

    def _limit_advice(self, confined: bool) -> str:
        if self.kind == "crash":
            return SANDBOX_CRASH if confined else CRASH
        if self.kind == "memory":
            return SANDBOX_MEMORY if confined else "Make {method}() use less memory."
        if self.kind != "timeout":
            return ""
        if "used up the CPU" in self.message:
            return "Make the grading cheaper, or raise the CPU limit that grade() sets for itself."
        flags = {"step": "--code-timeout", "reward": "--grade-timeout", "grade": "--grade-timeout"}
        flag = flags.get(self.method, "--env-timeout") if confined else "--env-timeout"
        return f"Bound what {{method}}() computes or waits for. If it needs longer, raise {flag}."

    def _contract_advice(self) -> str:
        if "JSON" in self.message and re.search("in _evidence|in _through_json", self.trace):
            return "Return only JSON values from evidence()."
        if "JSON" in self.message and "_encode_reply" in self.trace:
            return "Put only text and JSON values in observations and in Step.info."
        return next((fix for start, fix in CONTRACT.items() if re.match(start, self.message)), "")

    def _reads_private(self) -> bool:
        missing = re.search(r"KeyError: '([^']*)'", self.message)
        in_episode = self.method in ("load", "reset", "step", "evidence", "reward", "close")
        return bool(in_episode and missing and missing[1] in self.private_keys)


def sandbox_advice(text: str) -> str:
    """Return advice if the error or traceback `text` shows something that the sandbox forbids."""
    refused = re.search(REFUSED, text)
    if re.search(r"ModuleNotFoundError", text) or (refused and "importlib._bootstrap" in text):
        return SANDBOX_IMPORT
    if re.search(NETWORK, text):
        return SANDBOX_NETWORK
    if re.search(PROGRAMS, text) and (refused or "new thread" in text):
        return SANDBOX_PROGRAMS
    if re.search(FILES, text):
        return SANDBOX_FILES
    return SANDBOX_BANS if refused else ""
