"""Builds a Dockerfile, with one cached layer for each instruction that changes files."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import posixpath
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from forkgym.errors import BadRequest, GymError, suggest
from forkgym.runtimes.oci.build_steps import (
    SCRIPT,
    Command,
    Placement,
    Sources,
    add_command,
    add_files,
    host_sources,
    image_sources,
)
from forkgym.runtimes.oci.dockerfile.parser import (
    HEREDOC,
    Instruction,
    Stage,
    assignments,
    heredoc_words,
    mount_options,
    read_dockerfile,
)
from forkgym.runtimes.oci.dockerfile.variables import expand
from forkgym.runtimes.oci.importing import ARCHITECTURE
from forkgym.runtimes.oci.layer_cache import LayerCache
from forkgym.runtimes.oci.stored_image import StoredImage
from forkgym.runtimes.oci.worker.source_files import (
    FROM_FOLDER,
    NAMED_FILE,
    IgnoreRules,
    find_sources,
)
from forkgym.runtimes.oci.worker.tar_writing import write_tar

PLATFORM_ARGUMENTS = {
    f"{side}{name}": value
    for side in ("BUILD", "TARGET")
    for name, value in {
        "PLATFORM": f"linux/{ARCHITECTURE}",
        "OS": "linux",
        "ARCH": ARCHITECTURE,
        "VARIANT": "",
    }.items()
}


@dataclass(frozen=True)
class _State:
    """Holds a stage so far: its image, the values of its ARGs, and whether it has set CMD."""

    image: StoredImage
    arguments: Mapping[str, str]
    has_cmd: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return {**self.arguments, **self.image.env}


class DockerfileBuild:
    """Builds the stages that the wanted one needs. `find_image` gives the image for a name."""

    def __init__(
        self,
        cache: LayerCache,
        find_image: Callable[[str], Awaitable[StoredImage]],
        context: Path,
        path: Path,
        build_args: Mapping[str, str],
        timeout: float,
    ) -> None:
        self._cache, self._find_image, self._context, self._path = cache, find_image, context, path
        self._build_args, self._timeout = build_args, timeout
        self._file = read_dockerfile(path)
        self._globals = dict(PLATFORM_ARGUMENTS)
        self._built: dict[int, _State] = {}

    async def image(self, target: str | None) -> StoredImage:
        """Return the stage named `target`, or else the last one."""
        for instruction in self._file.arguments:
            with _explained(instruction):
                self._globals |= self._argument_values(instruction, self._globals)
        names = [stage.name for stage in self._file.stages]
        if target and target.lower() not in names:
            known = suggest(target, filter(None, names))
            raise BadRequest(f"{self._path} has no stage named {target}. {known}")
        return (await self._stage(names.index(target.lower()) if target else len(names) - 1)).image

    async def _stage(self, number: int) -> _State:
        if number not in self._built:
            stage = self._file.stages[number]
            with _explained(stage.start):
                state = await self._start(stage, number)
            for step in stage.steps:
                with _explained(step):
                    state = await self._apply(step, state, number)
                state = replace(state, image=await self._cache.within_depth(state.image))
            self._built[number] = state
        return self._built[number]

    async def _start(self, stage: Stage, number: int) -> _State:
        wanted = self._expand(stage.start.flag("platform"), self._globals)
        if wanted and ARCHITECTURE not in wanted.replace("x86_64", "amd64").split("/"):
            raise ValueError(f"it asks for {wanted}, and this machine is linux/{ARCHITECTURE}")
        state = await self._stage_or_image(self._expand(stage.base, self._globals), number)
        if state.image.has_onbuild:
            raise ValueError(f"{stage.base} has ONBUILD instructions, which are not supported")
        return replace(state, has_cmd=False)

    async def _stage_or_image(self, name: str, asking: int) -> _State:
        for number, stage in enumerate(self._file.stages[:asking]):
            if name and name.lower() in (stage.name, str(number)):
                return await self._stage(number)
        if name and name.lower() in (stage.name for stage in self._file.stages[asking + 1 :]):
            raise ValueError(f"the stage {name} must come before the one that uses it")
        try:
            return _State(StoredImage() if name == "scratch" else await self._find_image(name), {})
        except BadRequest as error:
            raise ValueError(str(error).removesuffix(".")) from None

    async def _apply(self, step: Instruction, state: _State, stage: int) -> _State:
        image = state.image
        match step.name:
            case "ARG":
                values = self._argument_values(step, state.variables)
                return replace(state, arguments={**state.arguments, **values})
            case "ENV":
                found = assignments(step, state.variables, self._file.escape)
                image = replace(image, env={**image.env, **{k: v or "" for k, v in found.items()}})
            case "USER":
                image = replace(image, user=self._expand(step.text, state.variables))
            case "SHELL":
                image = replace(image, shell=tuple(step.json_list() or ()))
            case "CMD":
                return replace(state, image=replace(image, cmd=_argv(step, image)), has_cmd=True)
            case "ENTRYPOINT":
                cmd = image.cmd if state.has_cmd else ()
                image = replace(image, entrypoint=_argv(step, image), cmd=cmd)
            case "WORKDIR":
                image = await self._workdir(step, state)
            case "RUN":
                image = await self._run(step, state)
            case "COPY" | "ADD":
                image = await self._copy(step, state, stage)
        return replace(state, image=image)

    def _expand(self, word: str, variables: Mapping[str, str]) -> str:
        return expand(word, variables, self._file.escape)

    def _argument_values(self, step: Instruction, variables: dict[str, str]) -> dict[str, str]:
        values = {}
        for name, default in assignments(step, variables, self._file.escape).items():
            value = self._build_args.get(
                name, self._globals.get(name) if default is None else default
            )
            if value is not None:
                values[name] = value
        return values

    async def _workdir(self, step: Instruction, state: _State) -> StoredImage:
        folder = _absolute(self._expand(step.text, state.variables), state.image)

        async def write(archive: Path) -> None:
            write_tar(archive, [(FROM_FOLDER, None)])

        placement = Placement(folder, chown=state.image.user)
        image = await add_files(self._cache, state.image, Sources("", write), placement, step.place)
        return replace(image, workdir=folder)

    async def _run(self, step: Instruction, state: _State) -> StoredImage:
        image, argv, script = state.image, _argv(step, state.image), ""
        if len(step.heredocs) == 1 and len(heredoc_words(step.text)) == 1:
            script = step.heredocs[0].content
            argv = (SCRIPT,) if script.startswith("#!") else (*image.shell, script)
        targets = [
            _absolute(self._expand(mount_options(value)["target"], state.variables), image)
            for flag, value in step.flags
            if flag == "mount"
        ]
        with tempfile.TemporaryDirectory() as empty:
            command = Command(
                argv,
                f"{step.place}: RUN {' '.join(step.text.split())[:60]}",
                env=state.variables,
                timeout=self._timeout,
                network=step.flag("network") != "none",
                script=script,
                copies=dict.fromkeys(targets, Path(empty)),
            )
            return await add_command(self._cache, image, command)

    async def _copy(self, step: Instruction, state: _State, stage: int) -> StoredImage:
        variables, image = state.variables, state.image
        written = step.json_list() or heredoc_words(step.text)
        *names, destination = (
            expand(word, variables, self._file.escape, quotes=not step.json_list())
            for word in written
            if not (step.heredocs and HEREDOC.fullmatch(word))
        )
        is_folder = destination.endswith(("/", "/.")) or destination == "."
        mode = self._expand(step.flag("chmod"), variables)
        if not re.fullmatch("[0-7]{0,5}", mode):
            raise ValueError(f"--chmod={mode} is not supported, so write the mode in octal digits")
        placement = Placement(
            _absolute(destination, image).rstrip("/") + "/" * is_folder or "/",
            chown=self._expand(step.flag("chown"), variables),
            mode=int(mode, 8) if mode else None,
        )
        urls = [name for name in names if step.name == "ADD" and re.match("https?://", name)]
        for url in urls:
            download = _url_sources(url, self._expand(step.flag("checksum"), variables))
            image = await add_files(self._cache, image, download, placement, step.place)
        if not (names := [name for name in names if name not in urls]) and not step.heredocs:
            return image
        with tempfile.TemporaryDirectory() as inline:
            if origin := self._expand(step.flag("from"), self._globals | variables):
                source = (await self._stage_or_image(origin, stage)).image
                sources = image_sources(self._cache, source, names, step.place)
            else:
                files = await asyncio.to_thread(find_sources, self._context, names, self._ignored())
                for number, heredoc in enumerate(step.heredocs):
                    text = heredoc.content
                    text = expand(text, variables, quotes=False) if heredoc.expands else text
                    (path := Path(inline, str(number))).write_text(text, "utf-8", "surrogateescape")
                    path.chmod(0o644)
                    files.append((f"{NAMED_FILE}/{heredoc.name}", path))
                sources = await host_sources(files)
            placement = replace(placement, unpack=step.name == "ADD")
            return await add_files(self._cache, image, sources, placement, step.place)

    def _ignored(self) -> IgnoreRules:
        own = self._path.with_name(self._path.name + ".dockerignore")
        for path in (own, self._context / ".dockerignore"):
            if path.exists():
                return IgnoreRules(path.read_text("utf-8-sig", "surrogateescape"))
        return IgnoreRules()


@contextlib.contextmanager
def _explained(instruction: Instruction) -> Iterator[None]:
    """Report a problem with the instruction's own text or files as a mistake in its line."""
    try:
        yield
    except (ValueError, PermissionError) as error:
        raise instruction.refuse(f"{error}.") from None


def _argv(step: Instruction, image: StoredImage) -> tuple[str, ...]:
    if (listed := step.json_list()) is not None:
        return tuple(listed)
    return (*image.shell, step.text + "".join(heredoc.source for heredoc in step.heredocs))


def _absolute(path: str, image: StoredImage) -> str:
    return posixpath.normpath(posixpath.join(image.workdir, path))


def _url_sources(url: str, checksum: str) -> Sources:
    """Return the file that ADD downloads. Like a RUN, the download is not repeated once cached."""

    async def write(archive: Path) -> None:
        file, digest = archive.with_name("download"), hashlib.sha256()
        try:
            async with (
                httpx.AsyncClient(follow_redirects=True, timeout=60) as client,
                client.stream("GET", url) as response,
            ):
                response.raise_for_status()
                with file.open("wb") as content:
                    async for data in response.aiter_bytes():
                        content.write(data)
                        digest.update(data)
        except httpx.HTTPError as error:
            raise GymError(f"Could not download {url} for ADD: {error}") from None
        if checksum not in ("", found := f"sha256:{digest.hexdigest()}"):
            raise ValueError(f"{url} has the checksum {found}")
        file.chmod(0o600)
        name = posixpath.basename(unquote(urlsplit(url).path)) or "download"
        await (await host_sources([(f"{NAMED_FILE}/{name}", file)])).write(archive)

    return Sources((url, checksum), write)
