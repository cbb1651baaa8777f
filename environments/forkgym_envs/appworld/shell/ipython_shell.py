"""Runs agent code with stock AppWorld's `execute`, minus its files, alarm and unbounded output."""

from __future__ import annotations

import random
import sys
import traceback
from types import SimpleNamespace
from typing import Any

import appworld.environment
from appworld.apps import get_all_apps
from appworld.common.utils import GCThreshold
from appworld.environment import AppWorld, AppWorldInitDefaults
from IPython.terminal.embed import InteractiveShellEmbed
from traitlets.config.loader import Config

from forkgym_envs.appworld.clock import Clock
from forkgym_envs.appworld.shell.captured_output import CapturedOutput
from forkgym_envs.appworld.shell.fast_safety_guard_switch import RecordedGuard
from forkgym_envs.appworld.shell.ipython_fast_path import CellRunner
from forkgym_envs.appworld.shell.replay_safety_hints import Code

CUT = "\n[The output was cut after {} characters.]"
STOCK_SEED = 100


class Shell(AppWorld):  # type: ignore[misc]
    """Executes an episode's code in IPython.

    Stock AppWorld's constructor loads a task and writes folders. This one does only the rest.
    """

    def __init__(self, max_output_chars: int) -> None:
        GCThreshold.set()
        for name in AppWorldInitDefaults.__annotations__:
            setattr(self, name, getattr(AppWorldInitDefaults, name))
        # Agent code can swallow an alarm, so the service kills the process instead.
        self.timeout_seconds = None
        self.task = SimpleNamespace(datetime=None, allowed_apps=get_all_apps(skip_admin=True))
        self.models_to_db_home_path = self.models_from_db_home_path = None
        self.output_db_home_path_on_disk = None
        self.environment_io: list[Any] = []
        self.num_interactions = 0
        self.max_output_chars = max_output_chars
        self.shell = _ipython()
        self._execute_preamble()
        self._cells = CellRunner(self.shell)
        self.safety_guard = RecordedGuard()
        self._clock = Clock()
        self.repeatable = True
        appworld.environment.capture_output = CapturedOutput(max_output_chars)
        appworld.environment.ast = SimpleNamespace(parse=self._cells.check_syntax)

    def start(self, iso_time: str, seed: int) -> None:
        self._clock.set(iso_time)
        random.seed(STOCK_SEED + seed)

    def run(self, source: str) -> str:
        """Return what stock `execute` returns, or an error observation where it would raise."""
        code = Code(source)
        self.raise_on_unsafe_syntax = code.needs_safety_scan
        try:
            output: str = self.execute(source)
        except MemoryError:
            raise
        except BaseException as error:
            self.safety_guard.disable()
            summary = "".join(traceback.format_exception_only(error)).strip()
            output = f"Execution failed. Traceback:\n{summary}"
        self.environment_io.clear()
        self.requester.reset_requests()
        # The flag never turns true again, since a later step may call what this one defined.
        self.repeatable &= code.repeatable and " at 0x" not in output
        if len(output) > self.max_output_chars:
            return output[: self.max_output_chars] + CUT.format(self.max_output_chars)
        return output

    def _shell_run_cell(self, code: str) -> Any:
        result = self._cells.run(code)
        if isinstance(result.error_in_exec, MemoryError):
            raise MemoryError  # The runtime undoes the step, which also frees its memory.
        return result

    def _save_state(self, directory: str) -> None:
        pass

    def save_logs(self) -> None:
        pass


def _ipython() -> Any:
    excepthook = sys.excepthook
    shell = InteractiveShellEmbed(config=Config({"HistoryManager": {"enabled": False}}))
    sys.excepthook = excepthook
    shell.ast_node_interactivity = "none"
    # IPython's traceback is slow to make, and `execute` writes another anyway.
    shell.showtraceback = lambda *_, **__: None
    # This pass looks for IPython's special syntax, but `execute` lets only valid Python through.
    shell.input_transformer_manager.do_token_transforms = lambda lines: lines
    return shell
