"""What a model's generation_config.json says about sampling and stopping."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from djl_neo.errors import InputError
from djl_neo.model.files import read_json


class SamplingFields(BaseModel):
    """The fields that vLLM takes from the model where a request leaves them out."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class GenerationConfig(SamplingFields):
    eos_token_id: int | list[int] | None = None

    @property
    def eos_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


def read_defaults(folder: Path) -> GenerationConfig:
    """An older model has these fields in its config.json."""
    path = folder / "generation_config.json"
    path = path if path.is_file() else folder / "config.json"
    try:
        return GenerationConfig.model_validate(read_json(path))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{path} gives {fault['loc'][0]} as {fault['input']!r:.80} ({fault['msg']}); correct it, or remove it."
        ) from None
