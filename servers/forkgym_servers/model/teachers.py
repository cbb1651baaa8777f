"""Finds the servers of the second models that runs can name as teachers, or starts them."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from forkgym.engines.http_connection import (
    LISTING_TIMEOUT,
    Connection,
    ServedModel,
    TransientError,
)
from forkgym.engines.protocol import EngineError
from forkgym.engines.sglang import PROMPT_MARGIN, SglangConnection, SglangEngine
from forkgym.engines.vllm import VllmEngine
from forkgym.errors import BadRequest, GymError, Unavailable, suggest
from forkgym.second_models.settings import SecondModelSettings, with_checked_key
from forkgym.second_models.teacher import Teacher, TeacherConnection
from forkgym.tokens.model_files import TOKENIZER_FILES
from forkgym.tokens.tokenizer import Tokenizer, load_vocabulary
from forkgym_servers.model.download import download
from forkgym_servers.model.engine_process import private_folder
from forkgym_servers.model.served_model import Model
from forkgym_servers.model.settings import ModelSettings

TOKENS_PER_REQUEST = 4096


@contextlib.asynccontextmanager
async def serving_teachers(
    configured: Mapping[str, SecondModelSettings], state_dir: Path, cache_dir: Path | None
) -> AsyncIterator[dict[str, Teacher]]:
    """Yield the teachers by name. None is asked or started until a run names it."""
    async with contextlib.AsyncExitStack() as stack:
        teachers = {}
        for name, settings in configured.items():
            folder = state_dir / "teachers" / re.sub(r"[^\w-]", "-", name)[-200:]
            kind = ExternalTeacher if settings.url else EmbeddedTeacher
            server = kind(name, settings, folder / "logs", cache_dir)
            stack.push_async_callback(server.close)
            teachers[name] = Teacher(name, settings, server)
        yield teachers


class _Vocabularies:
    """Downloads and reads each tokenizer once."""

    def __init__(self, log_dir: Path, cache_dir: Path | None) -> None:
        self._log, self._cache_dir = log_dir / "download.log", cache_dir
        self._known: dict[str, Sequence[bytes]] = {}

    async def of(self, source: str) -> Sequence[bytes]:
        if source not in self._known:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with private_folder() as scratch:
                folder = await download(
                    source,
                    TOKENIZER_FILES,
                    scratch=Path(scratch),
                    log=self._log,
                    cache_dir=self._cache_dir,
                )
            self._known[source] = await asyncio.to_thread(
                lambda: load_vocabulary(folder, source).spellings()
            )
        return self._known[source]


class EmbeddedTeacher:
    """Runs a teacher in an engine on the service's machine, which is restarted if it dies."""

    is_external = False

    def __init__(
        self, name: str, settings: SecondModelSettings, log_dir: Path, cache_dir: Path | None
    ) -> None:
        self._name, self._settings = name, settings
        self._log_dir, self._cache_dir = log_dir, cache_dir
        self._vocabularies = _Vocabularies(log_dir, cache_dir)
        self._model: Model | None = None

    async def identify(self) -> tuple[str, Sequence[bytes]]:
        model = str(self._settings.model)
        if self._settings.engine == "sglang":
            raise BadRequest(f"forkgym does not start SGLang. Set second_models.{self._name}.url.")
        try:
            return model, await self._vocabularies.of(model)
        except GymError as error:
            raise BadRequest(f"The teacher {self._name!r} cannot be loaded. {error}") from None

    async def connect(self, tokenizer: Tokenizer) -> TeacherConnection:
        if (model := self._model) is None:
            shared = {"model", "engine", "max_model_len", "vllm_args"}
            settings = ModelSettings(**self._settings.model_dump(include=shared))
            model = self._model = Model(settings, self._log_dir, cache_dir=self._cache_dir)
            await model.start()
        try:
            await model.wait_until_loaded()
        except Unavailable as error:
            await model.stop()
            if self._model is model:
                self._model = None  # The next run, or a resume, starts it again.
            raise GymError(f"The teacher {self._name!r} cannot be loaded. {error}") from None
        (replica,) = model.replica_pool.replicas
        if not replica.serving:
            raise TransientError(f"The teacher {self._name!r} is down. {replica.trouble}")
        return TeacherConnection(replica.backend, model.origin, replica.backend.max_model_len - 1)

    async def close(self) -> None:
        if self._model:
            await self._model.stop()


class ExternalTeacher:
    """Uses a running vLLM or SGLang, and never calls a route that would change it."""

    is_external = True

    def __init__(
        self, name: str, settings: SecondModelSettings, log_dir: Path, cache_dir: Path | None
    ) -> None:
        self._name, self._settings = name, settings
        self._is_sglang = settings.engine == "sglang"
        self._vocabularies = _Vocabularies(log_dir, cache_dir)
        self._connection: Connection | None = None
        self._confirmed: set[str] = set()

    async def identify(self) -> tuple[str, Sequence[bytes]]:
        served = await self._served()
        source, fix = (
            self._settings.tokenizer or served.root,
            f"second_models.{self._name}.tokenizer",
        )
        try:
            spellings = await self._vocabularies.of(source)
        except GymError as error:
            raise BadRequest(
                f"The teacher's vocabulary is unknown. Name the tokenizer of {served.root} in "
                f"{fix}. {error}"
            ) from None
        if served.root not in self._confirmed:
            if not await self._spells_like(served, spellings):
                raise BadRequest(
                    f"{self._server().label} has another vocabulary than the tokenizer {source}. "
                    f"Name the tokenizer that it has loaded in {fix}.",
                    code="teacher_vocabulary",
                )
            self._confirmed.add(served.root)
        return served.root, spellings

    async def connect(self, tokenizer: Tokenizer) -> TeacherConnection:
        served = await self._served()
        if not (limits := [*filter(None, (served.max_model_len, self._settings.max_model_len))]):
            raise BadRequest(
                f"{self._server().label} does not state its context. Set "
                f"second_models.{self._name}.max_model_len."
            )
        client = (SglangEngine if self._is_sglang else VllmEngine)(
            self._server(), model=served.name, tokenizer=tokenizer, max_model_len=min(limits)
        )
        longest = min(limits) - 1 - PROMPT_MARGIN * self._is_sglang
        return TeacherConnection(client, served.root, longest)

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    def _server(self) -> Connection:
        if not self._connection:
            where = f"The teacher {self._name!r}"
            settings = self._settings = with_checked_key(self._name, self._settings, where)
            kind = SglangConnection if self._is_sglang else Connection
            self._connection = kind(str(settings.url), api_key=settings.key() or None)
            self._connection.label = self._connection.label.replace("The engine", where)
        return self._connection

    async def _served(self) -> ServedModel:
        server, wanted = self._server(), self._settings.model
        try:
            base, *adapters = await server.models()
        except EngineError as error:  # A proxy may answer anything while its server restarts.
            raise TransientError(str(error)) from None
        except GymError:
            variable = self._settings.api_key_variable
            raise BadRequest(f"{server.label} did not accept the key. Check {variable}.") from None
        # SGLang's route ignores the model's name, and would score without the adapter.
        models = {each.name: each for each in [base, *([] if self._is_sglang else adapters)]}
        if wanted and wanted not in models:
            raise BadRequest(f"{server.label} does not serve {wanted}. {suggest(wanted, models)}")
        served = models[wanted or base.name]
        return served._replace(max_model_len=served.max_model_len or base.max_model_len)

    async def _spells_like(self, served: ServedModel, spellings: Sequence[bytes]) -> bool:
        """Have the server decode every token that is a plain word, if it has a route for that.

        The files here can differ from those that it loaded. Other tokens and white space are left
        out, because tokenizers differ in how they clean those up.
        """
        words = [token for token, spelling in enumerate(spellings) if spelling.strip().isalnum()]
        for at in range(0, len(words), TOKENS_PER_REQUEST):
            tokens = words[at : at + TOKENS_PER_REQUEST]
            body = {"model": served.name, "tokens": tokens}
            reply = await self._server().send("POST", "/detokenize", body, timeout=LISTING_TIMEOUT)
            if reply.is_transient:
                raise TransientError(f"{self._server().label} answered {reply.status}.")
            answer = reply.body if reply.status == 200 and isinstance(reply.body, dict) else {}
            if not isinstance(text := answer.get("prompt", answer.get("text")), str):
                break
            if "".join(text.split()).encode() != b"".join(spellings[t].strip() for t in tokens):
                return False
        return True
