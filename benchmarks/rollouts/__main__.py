"""forkgym beside NeMo Gym, OpenEnv and bare FastAPI, in one run.

See docs/reference/benchmarks.md.

One round warms up before the measured ones. The peers are installed from the pinned lists in
benchmarks/peers, and the exit status is 1 if a target is missed. The benchmark runs in a network
namespace with only loopback, because NeMo Gym starts Ray. That needs `unshare` and `ip`. NeMo Gym
also needs Python 3.13.14 or a later 3.13, which you name with `--nemo-python` or `NEMO_GYM_PYTHON`.
"""

import argparse
import os
import signal
import sys
import time

from benchmarks.peers import loopback, venvs
from benchmarks.rollouts import recorded_turns, scale, startup, steps, turns
from benchmarks.rollouts.figures import Targets
from forkgym.errors import GymError
from forkgym.tokens.model_files import TOKENIZER_FILES, model_folder

PARTS = {
    "startup": startup.measure,
    "steps": steps.measure,
    "turns": turns.measure,
    "recorded-turns": recorded_turns.measure,
    "in-flight": scale.measure_in_flight,
    "memory": scale.measure_memory,
}
PEERS = {"nemo-gym": {"startup", "steps", "turns"}, "openenv": {"startup", "steps"}}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.rollouts", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    add("--without", action="append", choices=PEERS, default=[], help="leave a peer out")
    add("--nemo-python", help=f"Python {venvs.NEMO_PYTHON}; default: NEMO_GYM_PYTHON, or PATH's")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--rounds", type=positive, default=5, help="in which the sides take turns")
    add("--steps", type=positive, default=3200, help="of each server in a round")
    add("--lengths", type=positive, nargs="+", default=[1, 40], help="turns in a rollout")
    add("--turns", type=positive, default=160, help="of each side and length in a round")
    add("--episodes", type=positive, default=4096, help="to have in flight at once")
    add("--rollouts", type=positive, default=100_000, help="to watch the memory over")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    options.parts = options.parts or list(PARTS)
    return options


def download(options: argparse.Namespace) -> None:
    """Add the folders `tokenizer`, `nemo_gym` and `openenv`. A peer that is not needed is None."""
    needed = {peer for peer, parts in PEERS.items() if parts & set(options.parts)}
    needed -= set(options.without)
    options.nemo_gym = venvs.nemo_gym(options.nemo_python) if "nemo-gym" in needed else None
    options.openenv = venvs.openenv() if "openenv" in needed else None
    options.tokenizer = model_folder(options.tokenizer, TOKENIZER_FILES)


def main() -> None:
    options = read_options()
    try:
        download(options)
    except (GymError, RuntimeError) as error:
        sys.exit(f"Error: {error}")
    if (options.nemo_gym or options.openenv) and not loopback.is_isolated():
        again = [sys.executable, "-m", __package__, *sys.argv[1:], "--tokenizer", options.tokenizer]
        os.execvp("unshare", loopback.isolated(again))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Python {sys.version.split()[0]}")
    targets = Targets()
    for part in options.parts:
        began = time.monotonic()
        print(f"\n{part}")
        PARTS[part](options, targets)
        print(f"  ({time.monotonic() - began:.0f} s)")
    sys.exit(f"\nMissed: {'; '.join(targets.missed)}" if targets.missed else 0)


if __name__ == "__main__":
    main()
