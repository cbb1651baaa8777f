"""Starts a worker process, as `python -P boot.py FD NAME=FOLDER...`.

Each named package is imported from its own folder. Putting that folder's parent on the path would
also expose the service's site-packages, which the environment's virtual environment exists to keep
out.
"""

import importlib.machinery
import importlib.util
import os
import sys


class PackageFinder:
    """This import finder finds only the named packages, each in its given folder."""

    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self.folders:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(self.folders[name])])


def _make_fork_handlers_skippable() -> None:
    """Run that module ahead of its package, whose imports would register the handlers."""
    name = "forkgym.runtimes.forkserver.worker.skip_idle_fork_handlers"
    file = os.path.join(os.path.dirname(__file__), "skip_idle_fork_handlers.py")
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.make_skippable()


if __name__ == "__main__":
    _make_fork_handlers_skippable()
    sys.meta_path.insert(0, PackageFinder(dict(mount.split("=", 1) for mount in sys.argv[2:])))
    # Every fork keeps the channel's number, which must be below a sandbox's limit on open files.
    channel = os.dup(inherited := int(sys.argv[1]))
    os.close(inherited)
    del sys.argv[1:]

    from forkgym.runtimes.forkserver.worker.sandboxed_calls_for_graders import main

    main(channel)
