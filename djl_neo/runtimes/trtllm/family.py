"""The families that TensorRT-LLM builds engines for, in the terms of its own configuration."""

from djl_neo.errors import InputError
from djl_neo.model.config import ModelConfig
from djl_neo.model.families import FAMILIES, Family, read_size


def engine_family(config: ModelConfig) -> Family:
    if config.family is None:
        raise InputError(
            f"djl_neo builds TensorRT-LLM engines for {', '.join(FAMILIES)}, and this model is a "
            f"{config.architecture_name}; set option.runtime=vllm, in the vLLM image, or "
            "option.runtime=trtllm_pytorch, if TensorRT-LLM knows the model. NVIDIA's own quantizer "
            "(option.quantizer=tensorrt_llm) takes a few older families."
        )
    return config.family


def model_type(config: ModelConfig) -> str | None:
    return config.family.model_type if config.family else None


def is_gemma(config: ModelConfig) -> bool:
    """Its embeddings are scaled, and its norms multiply by one plus their weight."""
    return model_type(config) in ("gemma", "gemma2")


def is_tied(config: ModelConfig) -> bool:
    return bool(config.raw.get("tie_word_embeddings", is_gemma(config)))


def inner_size(config: ModelConfig) -> int:
    return config.shape.split_widths[0]


def sliding_window(config: ModelConfig) -> int | None:
    raw = config.text
    slides = raw.get("sliding_window") and raw.get("use_sliding_window", model_type(config) not in ("qwen2", "qwen3"))
    return read_size(raw, str(config.path), "sliding_window") if slides else None
