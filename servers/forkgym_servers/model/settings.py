"""Declares the settings that choose a model and the engine that runs it."""

from typing import Any, Literal

from pydantic import Field

from forkgym.composed_settings import SettingsPart
from forkgym.errors import GymError
from forkgym.formats.registry import find_format
from forkgym_servers.model.engine_commands import check_vllm_args
from forkgym_servers.model.parallelism import gpus_used
from forkgym_servers.secret_setting_types import ApiKey, Urls


class ModelSettings(SettingsPart):
    """These settings choose the model and the engine that runs it."""

    model: str | None = Field(
        default=None,
        description="Use this model, given as a Hugging Face name or a folder. By default, that "
        "is Qwen3-8B on a GPU and SmolLM2-135M on a CPU.",
    )
    no_model: bool = Field(
        default=False, description="Serve only the environments, and load no model."
    )
    engine: Literal["auto", "vllm", "transformers", "sglang", "openai"] = Field(
        default="auto",
        description="Choose the engine that runs the model. With auto, that is vLLM where it can "
        "run, and otherwise transformers. Use openai for a hosted API.",
    )
    model_url: Urls | None = Field(
        default=None,
        description="Use the engine that is already running at this URL. Separate several "
        "replicas with commas. The option --model then names the tokenizer.",
    )
    model_api_key: ApiKey = Field(
        default=None, description="Send this key to the server at --model-url."
    )
    replicas: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="Start this many engines. Two or more share this machine's GPUs equally, "
        "and vLLM splits each over its share.",
    )
    engine_start_timeout: float = Field(
        default=1800,
        gt=0,
        description="Give an embedded engine this many seconds to load the model and compile its "
        "kernels.",
    )
    engine_timeout: float = Field(
        default=60,
        gt=0,
        description="Let calls to the model wait until every server at --model-url has been down "
        "for this many seconds. They then fail, and later calls fail at once until one answers.",
    )
    max_model_len: int | None = Field(
        default=None,
        ge=2,
        description="Allow this many tokens in a prompt and its reply together. By default, the "
        "model's own limit applies.",
    )
    model_format: str | None = Field(
        default=None,
        description="Read the model's thinking and tool calls in this format, given as a name or "
        "as FILE.py:Class. By default, the format is found from the chat template.",
    )
    vllm_args: dict[str, Any] = Field(
        default_factory=dict,
        description="Pass these further arguments to the embedded vLLM, as a mapping from names "
        "to values. They replace forkgym's defaults, and null drops one.",
    )

    def model_urls(self) -> list[str]:
        """Return the URL of each replica that `model_url` lists."""
        return [url.strip() for url in self.model_url.split(",")] if self.model_url else []


def check_settings(settings: ModelSettings) -> None:
    """Refuse settings that cannot work together."""
    check_vllm_args(settings.vllm_args)
    gpus_used(settings.vllm_args)
    if settings.model_format:
        find_format(settings.model_format)
    if settings.engine == "openai" and not (len(settings.model_urls()) == 1 and settings.model):
        raise GymError(
            "--engine openai needs one --model-url and --model, as the provider names it."
        )
    if settings.engine == "openai" and settings.max_model_len:
        raise GymError("forkgym cannot count a hosted model's tokens. Drop --max-model-len.")
    if not (urls := settings.model_urls()):
        if settings.engine == "sglang":
            raise GymError("forkgym does not start SGLang. Name a running one with --model-url.")
        return
    for url in urls:
        if not url.startswith(("http://", "https://")):
            raise GymError(f"--model-url must start with http:// or https://, and is {url!r}.")
    if len({url.rstrip("/").removesuffix("/v1") for url in urls}) < len(urls):
        raise GymError("--model-url names a server twice. Give each replica once.")
    if settings.engine == "transformers":
        raise GymError("--model-url names a running server. Drop it or --engine transformers.")
    if settings.vllm_args:
        raise GymError("vllm_args cannot change a running vLLM. Drop them or --model-url.")
    if settings.replicas > 1:
        raise GymError(
            "--replicas is for engines that forkgym starts. List running ones in --model-url."
        )
