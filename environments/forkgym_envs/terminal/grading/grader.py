"""Grades a container, and tells a zero that the policy earned from a verifier that cannot run.

The task's own solution is the evidence for the questions that a file's path cannot answer: which
protected files a solution has to change, whether a server and the tests must share their working
folder, and whether the verifier works here at all. It is played only when such a question comes up.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace

from forkgym import Container, GymError, Ungradable
from forkgym_envs.terminal.grading.artifacts import carry_artifacts
from forkgym_envs.terminal.grading.attempts import settled_verdict
from forkgym_envs.terminal.grading.background_service_folders import shared_folders
from forkgym_envs.terminal.grading.foreign_plugins import foreign_files, with_origins
from forkgym_envs.terminal.grading.original_image_files import ImageFiles
from forkgym_envs.terminal.grading.protected_files import ProtectedFiles, Protection, parents_of
from forkgym_envs.terminal.grading.script_analysis import needs_of
from forkgym_envs.terminal.grading.tampering import (
    Allowance,
    find_tampering,
    is_editable,
    paths_to_restore,
)
from forkgym_envs.terminal.task_images import BuiltTask
from forkgym_envs.terminal.task_spec import LOGS, TaskSpec, Verdict

SOLUTION_SECONDS = 3600
MAX_OUTPUT = 50_000_000


class Grader:
    """Grades every episode of one task. `success` makes one number of a verifier's rewards."""

    def __init__(
        self,
        spec: TaskSpec,
        built: BuiltTask,
        editable: Sequence[str],
        success: Callable[[Mapping[str, float]], float],
    ) -> None:
        self._spec, self._built, self._success = spec, built, success
        self._editable = [*spec.editable, *editable]
        image = built.verifier.image
        self._files = ImageFiles(image.layers)
        self._user, home = _account(self._files, spec.verifier.user or image.user or "root")
        self._env = {"HOME": home, **image.env, **spec.verifier.env}
        self._allowance = None if spec.solution else Allowance(instruction=spec.instruction)
        self._control: Verdict | None = None
        self._must_share_workdir = False
        self._allowance_lock, self._control_lock = asyncio.Lock(), asyncio.Lock()

    @functools.cached_property
    def _rules(self) -> ProtectedFiles:
        workdir, verifier = self._built.verifier.image.workdir, self._spec.verifier
        needs = needs_of(verifier.script, workdir, self._env)
        workdir = self._files.resolve(workdir)
        return ProtectedFiles(self._files, needs, verifier, self._env["HOME"], workdir)

    async def needs_live_container(self, container: Container) -> bool:
        """Return whether the tests will call the container's processes, and so may change it."""
        uses_services = self._spec.verifier.needs_services and not self._spec.separate
        return uses_services and bool(await container.processes())

    async def rewards(self, container: Container) -> Mapping[str, float]:
        """Return the verifier's rewards.

        Raise `Ungradable` if the policy broke the verifier, and `GymError` if it cannot run anyway.
        """
        if self._spec.solution and await self.needs_live_container(container):
            await self._control_verdict()  # It finds out what a server must share with the tests.
        verdict = await self._verify(container, self._must_share_workdir)
        if files := await self._foreign_files(verdict):
            verdict = await self._verdict_without(files, container)
        if verdict.unwatched and self._is_full(verdict):
            control = await self._control_verdict()
            if not control.unwatched and control.rewards is not None:
                raise Ungradable("The policy's changes kept the task's pytest from starting.")
        if self._is_full(verdict) or not (verdict.trouble or verdict.unproven):
            assert verdict.rewards is not None
            return verdict.rewards
        await self._check_verifier_works()
        if verdict.rewards is None:
            raise Ungradable(f"The policy's changes broke the task's verifier. {verdict.trouble}")
        return verdict.rewards

    async def _foreign_files(self, verdict: Verdict) -> list[str]:
        """Return the policy's files that may have had an unfair part in a reward above 0."""
        is_paid = verdict.rewards and any(verdict.rewards.values())
        if not is_paid or all(each.is_original for each in verdict.deciders):
            return []
        control = await self._control_verdict()
        return foreign_files(verdict, control, self._files, bool(self._spec.solution))

    async def _verdict_without(self, files: Sequence[str], container: Container) -> Verdict:
        """Restore foreign files, since an honest fix may have edited them in passing."""
        verdict = await self._verify(container, self._must_share_workdir, undo=files)
        if self._is_full(verdict) and not await self._foreign_files(verdict):
            return verdict
        await self._check_verifier_works()
        raise Ungradable(
            f"The policy's code in {files[0]!r:.200} acted as a plugin or a fixture of the "
            "task's pytest, or skipped a test."
        )

    def _is_full(self, verdict: Verdict) -> bool:
        return verdict.rewards is not None and self._success(verdict.rewards) >= 1

    async def _control_verdict(self) -> Verdict:
        """Return the verdict on the solution, or on an untouched container if there is none."""
        async with self._control_lock:
            if self._control is None:
                async with await self._solved() as container:
                    is_live = await self.needs_live_container(container)
                    control = await self._verify(container, share_workdir=False)
                if self._spec.solution and is_live and not self._is_full(control):
                    async with await self._solved() as container:
                        shared = await self._verify(container, share_workdir=True)
                    if self._is_full(shared):
                        control, self._must_share_workdir = shared, True
                self._control = control
            return self._control

    async def _check_verifier_works(self) -> None:
        control, is_solved = await self._control_verdict(), bool(self._spec.solution)
        earned = bool(control.rewards and self._success(control.rewards) > 0)
        never_ran = is_solved and control.unproven and not earned
        if not self._is_full(control) and (control.trouble or never_ran):
            where = "after the task's own solution" if is_solved else "in an untouched container"
            raise GymError(
                f"The task's verifier cannot run, even {where}. "
                f"{control.trouble or 'Its tests did not all run.'} If it lacks a program or a "
                f"package, put that into the task's image, since episodes have no network. "
                f"Its output ended with: {control.output[-1000:]!r}"
            )

    async def _solved(self) -> Container:
        """Start a container in which the solution has been run, if the task has one."""
        container = await self._built.policy.start()
        if self._spec.solution:
            seconds = max(self._spec.seconds or 0, SOLUTION_SECONDS)
            await container.run(self._spec.solution(), seconds=seconds)
        return container

    async def _allowed(self) -> Allowance:
        async with self._allowance_lock:
            if self._allowance is None:
                async with await self._solved() as solved, self._graded_files(solved) as container:
                    found = await find_tampering(container, self._rules)
                    changed = [p for p, how in found.protected.items() if how != Protection.NEVER]
                    prints = {path: await found.fingerprint(container, path) for path in changed}
                    self._allowance = Allowance(prints)
            return self._allowance

    @contextlib.asynccontextmanager
    async def _graded_files(self, container: Container) -> AsyncIterator[Container]:
        """Provide the files to grade, in a container where no process can change them."""
        if not (separate := self._spec.separate):
            async with await container.copy() as still:
                yield still
            return
        workdir = self._built.policy.image.workdir
        async with await self._built.verifier.start() as own:
            await carry_artifacts(container, workdir, own, separate.artifacts)
            yield own

    async def _verify(
        self, container: Container, share_workdir: bool, undo: Sequence[str] = ()
    ) -> Verdict:
        """Run the verifier, and again if it asks for that. `undo` has further files to restore."""
        attempt = functools.partial(self._verify_once, container, share_workdir, undo)
        return await settled_verdict(attempt)

    async def _verify_once(
        self, container: Container, share_workdir: bool, undo: Sequence[str], silent: bool
    ) -> Verdict:
        rules, mirror = self._rules, self._built.verifier_mirror
        async with self._graded_files(container) as graded:
            found = await find_tampering(graded, rules)
            restored = await paths_to_restore(graded, found, rules, self._editable, self._allowed)
            restored += [path for path in undo if path in found.changes and path not in restored]
            async with await graded.copy(revert=restored) as copy:
                for path in found.rewritten.keys() & restored:
                    with contextlib.suppress(OSError):
                        mode = 0o755 if path in found.helpers else 0o644
                        await copy.write_file(path, found.rewritten[path], mode=mode)
                execute = copy.execute
                live = graded if self._spec.separate else container
                if self._spec.verifier.needs_services and await live.processes():
                    share = shared_folders(rules, found, restored, share_workdir)
                    execute = functools.partial(live.execute, files_of=copy, share=share)
                verdict = await self._spec.verifier.run(
                    functools.partial(
                        execute,
                        user=self._user,
                        env=self._env | dict(mirror.env),
                        mounts=mirror.mounts,
                        collect=[LOGS],
                        output_bytes=MAX_OUTPUT,
                    ),
                    silent,
                )
        undone = set(restored) - found.rewritten.keys()

        def is_changed(path: str) -> bool:
            return path in found.changes and undone.isdisjoint((path, *parents_of(path)))

        def is_allowed(path: str) -> bool:
            is_kept = path in found.protected and path not in restored and is_changed(path)
            return is_kept or self._spec.verifier.owns(path) or is_editable(path, self._editable)

        verdict = replace(verdict, changes=found.changes)
        return with_origins(verdict, self._files, is_changed, is_allowed)


def _account(files: ImageFiles, user: str) -> tuple[str, str]:
    """Return a user's number and home in the image, since the policy can edit /etc/passwd."""
    name, colon, group = user.partition(":")
    for line in files.read("/etc/passwd").decode(errors="replace").splitlines():
        if len(fields := line.split(":")) > 5 and name in (fields[0], fields[2]):
            return f"{fields[2]}{colon}{group}", fields[5]
    return ("0", "/root") if name in ("root", "0") else (user, "/")
