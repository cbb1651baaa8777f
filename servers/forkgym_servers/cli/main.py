"""The entry point of `gym`. It imports late, so that an early Ctrl-C is quiet too."""

import gc
import os
import sys

from forkgym.errors import GymError


def main() -> None:
    if sys.platform != "linux":
        sys.exit("forkgym's service needs Linux. Elsewhere, run it in a Linux container or VM.")
    # We tokenize one text at a time, and would only get an idle thread for each core.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    gc.set_threshold(50_000)  # A pass walks through every new list of tokens, so make fewer.
    try:
        from forkgym_servers.cli.app import app
        from forkgym_servers.cli.terminal import show_logs

        show_logs()
        app()
    except GymError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
