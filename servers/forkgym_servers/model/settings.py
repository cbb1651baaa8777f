"""The settings that choose a model and the engine that runs it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr


class ModelSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model: str | None = Field(
        default=None,
        description="A Hugging Face name or a folder. Default: Qwen3-8B on a GPU, else SmolLM2.",
    )
    engine: Literal["auto", "vllm", "transformers"] = Field(
        default="auto",
        description="What runs the model. auto is vLLM where it can run, else transformers.",
    )
    model_url: str | None = Field(
        default=None,
        description="Use the vLLM running at this URL; --model then names its tokenizer.",
    )
    model_api_key: SecretStr | None = Field(
        default=None, description="The key that the server at --model-url asks for."
    )
    max_model_len: int | None = Field(
        default=None,
        ge=2,
        description="The most tokens in a prompt and its reply. Default: the model's own limit.",
    )
    vllm_args: dict[str, Any] = Field(
        default_factory=dict,
        description="More arguments for the embedded vLLM, by name. Config file only.",
    )
