"""Describes a task and its verifier in the same terms, whichever format it was read from."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from forkgym import CommandResult

Execute = Callable[..., Awaitable[CommandResult]]
"""This is `Container.execute`, on the files that are to be graded."""

LOGS = "/logs/verifier"


@dataclass(frozen=True)
class HealthCheck:
    """Holds a command that succeeds once a container's services are ready."""

    command: str
    seconds: float
    """The time for all attempts together."""


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    """Says how to build and start a container."""

    image: str | Path
    """The name of an image, or a folder or archive on this machine."""
    setup: str = ""
    """A script that is run once, as root, to make one more layer."""
    setup_files: Mapping[str, Path] = field(default_factory=dict)
    build_seconds: float = 600
    user: str | None = None
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    preferred_programs: str = ""
    """A folder that goes first on the PATH, if the image has it."""
    limits: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `ContainerLimits` that the task sets."""
    health_check: HealthCheck | None = None


@dataclass(frozen=True)
class Artifact:
    """Names a file or folder that a separate verifier gets from the policy's container."""

    path: str
    exclude: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class SeparateVerifier:
    """Describes a verifier's own container, and what is carried over to it."""

    container: ContainerSpec
    artifacts: Sequence[Artifact]


@dataclass(frozen=True)
class Decider:
    """Names a function that had a say in the outcomes of pytest, and is no part of pytest.

    It is a plugin's hook, a fixture, or a function through which a test was skipped.
    """

    file: str
    digest: str
    """The hash of the function's source."""
    test_file: str
    """The file of the test that it served. A hook has none."""
    skip: str
    """The kind of exception and the name of the test, if a test was skipped through it."""
    is_original: bool = False
    """Whether its file is known to be the task's own. The grader fills this in."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Holds what one run of a verifier gave."""

    rewards: Mapping[str, float] | None
    """The rewards by the task's own names, or None if the verifier gave none."""
    trouble: str = ""
    """Why there are no rewards, or a sign that the verifier lacked something that it needs."""
    unproven: bool = False
    """Whether a low reward might also come from tests that never ran."""
    unwatched: bool = False
    """Whether the verifier mentions pytest, but no pytest loaded our plugin."""
    deciders: Collection[Decider] = ()
    owns_new_files: bool = False
    """Whether files that appear while it runs count as the verifier's, as what it installs does."""
    other_test_files: Collection[str] = ()
    """Files of tests that it ran but did not bring, so that they may be the policy's."""
    changes: Collection[str] = ()
    """The paths that had changed since the image, before it ran. The grader fills this in."""
    printed_too_much: bool = False
    """Whether it needs a run without its output, to give rewards."""
    needed_retry: bool = False
    """Whether its script retries tests, and a test passed after it had failed."""
    output: str = ""


class Verifier(Protocol):
    """Runs a task's hidden tests."""

    @property
    def script(self) -> str:
        """Return the shell script that starts the tests. It shows which programs they rely on."""
        ...

    @property
    def test_source(self) -> str:
        """Return the text of the tests themselves, as far as it is known."""
        ...

    @property
    def folder(self) -> Path | None:
        """Return the folder with `test.sh`, if there is one, whose downloads are fetched ahead."""
        ...

    @property
    def user(self) -> str | None: ...

    @property
    def env(self) -> Mapping[str, str]: ...

    @property
    def needs_services(self) -> bool:
        """Return whether the tests may call processes that the policy left running."""
        ...

    def owns(self, path: str) -> bool:
        """Return whether the file at `path` belongs to the tests, so that edits do not count."""
        ...

    async def run(self, execute: Execute, silent: bool) -> Verdict:
        """Run the tests. With `silent`, discard what they print."""
        ...


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """Holds all that is known of a task. Only `instruction` ever reaches the policy."""

    instruction: str
    container: ContainerSpec
    verifier: Verifier
    separate: SeparateVerifier | None = None
    seconds: float | None = None
    """The time for all of the policy's commands together."""
    solution: Callable[[], str] | None = None
    """Returns the shell command that solves the task."""
    solution_folder: Path | None = None
    editable: Sequence[str] = ()
    """Glob patterns of paths that are graded as the policy left them, whatever they are."""
