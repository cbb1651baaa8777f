"""Forks an episode by copying it if that shares nothing, and otherwise by replay.

An episode is replayed if it holds one of these:

- In the service, something that `deepcopy` refuses, or a tool that is a closure.
- In a process, a socket, a pipe, a child process, a Python thread, a shared memory map or a deleted
  temporary file. A file for reading, a log for appending and a datagram socket allow a copy.
- An open file or a path that has changed since `reset` began or does not exist yet, unless a
  `__deepcopy__` in the service handles it. A path that all episodes use allows a copy, once one
  replay has shown that it is shared.

The inspection covers 1,000 values, up to four levels below `self`.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from forkgym.endings import FailureKind
from forkgym.environment import Action, Message, Step
from forkgym.runtimes.env_adapter.referenced_paths import Holdings
from forkgym.runtimes.forking.replay import (
    ADVICE,
    Diverged,
    ReplayLog,
    compare,
    outcome_of,
    ungradable_after_timeout,
)
from forkgym.runtimes.forking.replay_overwrite_check import ParentFiles
from forkgym.runtimes.forking.shared_file_guard import (
    OWN_PATH,
    ForkFamily,
    RewardGuard,
    SharingHistory,
    list_some,
)
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.protocol import EnvInstance, EnvironmentFailure
from forkgym.runtimes.time_limits.fair_timeout import StepTimedOut

log = logging.getLogger("forkgym")


class CopyableInstance(EnvInstance, Protocol):
    """Stands for an instance whose `fork` is a plain copy, which may share files with it."""

    async def fork(self) -> CopyableInstance: ...

    async def holdings(self, began_ns: int) -> Holdings:
        """Return what the instance holds outside its memory. It was reset at `began_ns`."""
        ...


class Start(Protocol):
    async def __call__(self) -> tuple[CopyableInstance, list[Message]]:
        """Open a new episode with the same task and seed."""
        ...


class Uncopyable(Exception):
    """An instance's `fork` raises this to have the episode forked by replay instead."""


class SharedState(Diverged):
    """No fork of the episode would be independent of it."""

    code = FailureKind.SHARED_STATE.value


@dataclass(frozen=True)
class ForkRules:
    """Says how the episodes of one environment are forked and scored."""

    always_replay: bool
    volatile: VolatileText
    sharing: SharingHistory
    keeps_evidence: bool = False
    """If true, an episode is graded on the evidence that its last finished step reported."""


class CopyOrReplayInstance:
    """Wraps an instance so that its forks are independent of it.

    It records the episode's steps. A replay of them replaces a copy that would share something, and
    undoes a step that did not finish.
    """

    def __init__(
        self,
        instance: CopyableInstance,
        start: Start,
        replay_log: ReplayLog,
        rules: ForkRules,
        family: ForkFamily,
    ) -> None:
        self._instance, self._start, self._log = instance, start, replay_log
        self._rules, self._family = rules, family
        self._guard = RewardGuard(family, rules.sharing)
        self._replays = rules.always_replay
        self._step_was_interrupted = self._closed = False
        self.copy_obstacles: list[str] = []
        """This lists what a copy would have shared at the last fork, which was thus a replay."""

    @classmethod
    async def open(cls, start: Start, rules: ForkRules) -> tuple[EnvInstance, list[Message]]:
        family = ForkFamily()
        with rules.sharing.calls:
            instance, opening = await start()
        return cls(instance, start, ReplayLog(opening, rules.volatile), rules, family), opening

    @property
    def was_replayed(self) -> bool:
        """Return whether the last fork was made by replay."""
        return self._replays or bool(self.copy_obstacles)

    async def step(self, action: Action) -> Step:
        with self._rules.sharing.calls:
            await self._guard.check(self._own_rewards)
            self._guard.forget()
            try:
                step = await self._instance.step(action)
            except (asyncio.CancelledError, StepTimedOut):
                self._step_was_interrupted = True
                raise
            self._log.record(action, outcome_of(step))
            await self._guard.remember(self._own_rewards)
            return step

    async def score(self) -> dict[str, float]:
        with self._rules.sharing.calls:
            if self._step_was_interrupted and not self._rules.keeps_evidence:
                await self._undo_step()
            await self._guard.check(self._own_rewards)
            return await self._instance.score()

    def digest(self) -> str:
        return self._instance.digest()

    async def close(self) -> None:
        self._closed = True
        with self._rules.sharing.calls:
            await self._instance.close()

    async def fork(self) -> EnvInstance:
        with self._rules.sharing.calls:
            alone = self._rules.sharing.calls.watch()
            await self._guard.check(self._own_rewards)
            held = await self._instance.holdings(self._family.began_ns)
            obstacles = [] if self._replays else self._rules.sharing.obstacles_to_copy(held)
            replays = obstacles or self._replays
            twin = await self._fork_by_replay(held, obstacles, alone) if replays else None
            if twin is None:
                try:
                    twin = await self._instance.fork()
                    self._family.note_shared(held, None)
                except Uncopyable:
                    self._replays = True
                    twin = await self._fork_by_replay(held, [], alone)
            assert twin
            return await self._branch(twin)

    async def _branch(self, twin: CopyableInstance) -> CopyOrReplayInstance:
        branch = CopyOrReplayInstance(
            twin, self._start, self._log.copy(), self._rules, self._family
        )
        branch._replays = self._replays
        try:
            await self._guard.remember(self._own_rewards)
            await branch._guard.remember(branch._own_rewards)
        except BaseException:
            await _close_or_log(twin)
            raise
        return branch

    async def inherited(self) -> list[str]:
        """Return what `warm()` or `load()` left open for writing, outside `shared_paths`."""
        return (await self._instance.holdings(self._family.began_ns)).inherited

    async def can_be_copied(self) -> bool:
        """Try to make a copy, whatever it would share, and close it. This may ruin the episode."""
        try:
            await _close_or_log(await self._instance.fork())
        except Uncopyable:
            return False
        return True

    async def _replay_on(self, instance: EnvInstance, opening: list[Message]) -> None:
        async def play(action: Action) -> object:
            return outcome_of(await instance.step(action))

        await self._log.replay(opening, play)

    async def _own_rewards(self) -> str:
        return await rewards_as_text(self._instance)

    async def _fork_by_replay(
        self, held: Holdings, obstacles: list[str], alone: Callable[[], bool]
    ) -> CopyableInstance | None:
        """Return a new instance in the same state, or None if a copy may share the `obstacles`."""
        began_ns, sharing = self._family.began_ns, self._rules.sharing
        files = await ParentFiles.of(held, began_ns, self._own_rewards, alone)
        twin, twin_held, where = None, None, "at the reset"
        with contextlib.closing(files):
            try:
                twin, opening = await self._start()
                files.note_reset()
                where = "at a step"
                try:
                    await self._replay_on(twin, opening)
                    # State that no observation has shown yet may still show in the rewards.
                    scores = await rewards_as_text(self._instance), await rewards_as_text(twin)
                    compare("at its rewards: the score", *scores)
                except Diverged:
                    twin_held = await twin.holdings(began_ns)
                    raise
                has_paths = held.paths or held.absent or held.constants
                twin_held = await twin.holdings(began_ns) if has_paths else Holdings()
                self._check_unharmed(await files.damage(twin_held))
            except BaseException as error:
                if twin:
                    await _close_or_log(twin)
                if isinstance(error, SharedState):
                    raise
                if not isinstance(error, EnvironmentFailure | Diverged):
                    self._note_damage(files.lost_path())
                    raise
                self._check_unharmed(await files.damage(twin_held))
                if obstacles and self._may_share(obstacles, held, twin_held or Holdings()):
                    return None
                raise _fork_refusal(error, where, obstacles) from None
        self._family.note_shared(held, twin_held)
        # A common folder may hold each episode's own files, which only a replay makes anew.
        sharing.note_common(filter(os.path.isfile, set(held.written) & set(twin_held.paths)))
        sharing.note_common(set(held.absent) & set(twin_held.absent))
        self.copy_obstacles = [
            each for each in obstacles if each not in twin_held.paths + twin_held.absent
        ]
        if self.copy_obstacles:
            sharing.note_replay(f"a copy would share or lose {list_some(self.copy_obstacles)}")
        return twin

    def _may_share(self, obstacles: list[str], held: Holdings, twin_held: Holdings) -> bool:
        """Return whether an episode that cannot be replayed may be copied, with guarded rewards.

        A copy may share what all episodes use, a file that is only written, or a path not in use.
        """
        common = set(obstacles) & {*twin_held.paths, *twin_held.absent}
        if not set(obstacles) <= {*common, *held.outputs, *held.absent}:
            return False
        self._rules.sharing.note_common(common)
        self._rules.sharing.warn(set(obstacles) - set(held.absent))
        self._family.not_yet_created |= set(obstacles) & set(held.absent) - common
        return True

    def _check_unharmed(self, damage: str) -> None:
        self._note_damage(damage)
        if damage:
            raise SharedState(self._family.fault) from None

    def _note_damage(self, damage: str) -> None:
        """If a replay has harmed this episode's files, fail it and all its branches."""
        if damage:
            self._family.fault = (
                f"This episode was forked by replay, and the replay used the same path: {damage}. "
                f"So neither the episode nor its forks can be trusted. {OWN_PATH}"
            )

    async def _undo_step(self) -> None:
        """Replace the instance, whose state is half changed, with a replay of the finished steps.

        The policy's hang is to blame if the replay diverges. It is not if a new episode cannot
        even be reset, or loses its process.
        """
        await _close_or_log(self._instance)
        self._instance, opening = await self._start()
        if self._closed:
            await _close_or_log(self._instance)
            raise EnvironmentFailure("The episode was closed while it was being scored.")
        try:
            await self._replay_on(self._instance, opening)
        except Diverged as error:
            raise ungradable_after_timeout(error) from None
        self._step_was_interrupted = False


def _fork_refusal(error: Exception, where: str, obstacles: list[str]) -> Diverged:
    how = error if isinstance(error, Diverged) else f"{where}: it raised {error!s:.300}."
    since = f", since a copy would share or lose {list_some(obstacles)}" if obstacles else ""
    has_path = any(each.startswith("/") for each in obstacles)
    declare = " List a cache or a log that forks may share in shared_paths." if has_path else ""
    return Diverged(
        f"This episode is branched by replaying its actions{since}, and the replay "
        f"diverged {how} {ADVICE}{declare}"
    )


async def _close_or_log(instance: EnvInstance) -> None:
    try:
        await instance.close()
    except EnvironmentFailure as error:
        log.warning("close() failed in a copy or replay of an episode: %s", error.for_log())


async def rewards_as_text(instance: EnvInstance) -> str:
    """Return the rewards, or the error of scoring, as text that can be compared."""
    try:
        return str(dict(sorted((await instance.score()).items())))
    except EnvironmentFailure as error:
        return str(error)
