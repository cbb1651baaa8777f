"""Stands in for a module of the policy's that has the name of one which the verifier may import.

The policy's own code gets the policy's module, and everything else gets the one that it hides.
This file is sent into the container as text, followed by a call of `load`. It keeps to the syntax
of Python 3.5, and imports nothing that a file of the policy's could hide.
"""

import sys


def load(module: "dict[str, object]", source: bytes, own: "set[str]", helpers: "set[str]") -> None:
    """Fill `module` from `source`, or put the module that it hides in its place.

    `own` has the policy's other files, and `helpers` all those that are replaced like this one.
    """
    name, file = str(module["__name__"]), str(module["__file__"])
    is_script = module.get("__spec__") is None
    if is_script or is_called_by_policy(file, own, helpers):
        exec(compile(source, file, "exec", dont_inherit=True), module)
        return
    finder, path = sys.modules["_frozen_importlib_external"].PathFinder, sys.path
    origin = getattr(module["__spec__"], "origin", file)
    sys.path = [p for p in path if getattr(finder.find_spec(name, [p]), "origin", None) != origin]
    try:
        if name == "__main__":
            raise ImportError("The verifier does not run " + file + " in place of its own module.")
        del sys.modules[name]
        __import__(name)
    finally:
        sys.path = path


def is_called_by_policy(stand_in: str, own: "set[str]", helpers: "set[str]") -> bool:
    paths = getattr(sys.modules.get("os"), "path", None)  # Python loads this before any program.
    frame = sys._getframe().f_back
    while frame and paths:
        code, frame = frame.f_code, frame.f_back
        if code.co_filename.startswith("<") or code.co_names == ("exec", "globals"):
            continue  # This is Python's own code, or that of a stand-in.
        file = paths.realpath(code.co_filename)
        # A file that is newer than the stand-in was written by the verifier, over the policy's.
        if file in helpers or (file in own and paths.getctime(file) <= paths.getctime(stand_in)):
            return True
    return False
