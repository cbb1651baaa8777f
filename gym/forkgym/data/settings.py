"""The settings that bring a dataset, for a whole service or for one environment."""

from typing import Any

from pydantic import BaseModel, Field, field_validator


class DataSettings(BaseModel):
    data: list[str] = Field(
        default=[],
        description="Take the tasks from a JSONL, JSON, CSV or Parquet file, a dataset's folder, "
        "or hf:OWNER/NAME. Repeat as SPLIT=FILE for several splits.",
    )
    prompt_column: str | None = Field(
        default=None, description="The column of --data with the prompt, if its name is unusual."
    )
    answer_column: str | None = Field(
        default=None, description="The column of --data with the answer, if its name is unusual."
    )

    @field_validator("data", mode="before")
    @classmethod
    def _specs(cls, value: Any) -> Any:
        """A config may also give one source, or a mapping from splits to sources."""
        if isinstance(value, dict):
            return [
                f"{split}={source}" if isinstance(source, str) else source
                for split, sources in value.items()
                for source in (sources if isinstance(sources, list) else [sources])
            ]
        return [value] if isinstance(value, str) else value
