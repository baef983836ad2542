"""Tells which architectures TensorRT-LLM's PyTorch backend implements, without importing it."""

from functools import cache
from importlib import metadata
from pathlib import Path

from djl_neo.host.packages import Version
from djl_neo.model.config import ModelConfig

# The language models of `_torch/models/_arch_index.py`. No release up to LISTED_THROUGH has any other.
LISTED_THROUGH = (1, 3)
_CAUSAL = """Afmoe Cohere2 DeciLM DeepseekV3 DeepseekV32 DeepseekV4 Exaone4 ExaoneMoE Gemma3 Gemma4 Glm4Moe GlmMoeDsa
    GptOss HCXVision HunYuanDenseV1 HunYuanMoEV1 KimiLinear Laguna Llama MiniMaxM2 MiniMaxM3Sparse Mistral
    MistralLarge3 Mixtral Nemotron NemotronH NemotronHPuzzle Phi3 Phi4MM Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3Next
    Qwen3_5 Qwen3_5Moe Qwen4Exp SeedOss Starcoder2 Step3p5 Step3p7"""
_WITH_TOWERS = """Cosmos3 Exaone4_5_ Gemma3 Gemma4 Gemma4Unified KimiK25 KimiK3 Llama4 LlavaNext MiniCPMV4_6
    MiniMaxM3Sparse Mistral3 Mllama Pixtral Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4Exp Step3p7"""
LISTED = frozenset(
    [f"{name}ForCausalLM" for name in _CAUSAL.split()]
    + [f"{name}ForConditionalGeneration" for name in _WITH_TOWERS.split()]
    + ["LlavaLlamaModel", "NemotronH_Nano_VL_V2", "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Omni_Reasoning_V3"]
)


def lacks(config: ModelConfig, version: Version, is_installed: bool) -> bool:
    """By the library's own source if that version is installed, and otherwise by the list.

    A model that is new even to transformers may be newer than the list, and is left to the library.
    """
    if is_installed and (folder := _models_folder()):
        return not _names(folder, config.architecture_name)
    return version <= LISTED_THROUGH and config.shape.known and config.architecture_name not in LISTED


def _models_folder() -> Path | None:
    try:
        folder = Path(str(metadata.distribution("tensorrt_llm").locate_file("tensorrt_llm/_torch/models")))
    except metadata.PackageNotFoundError:
        return None
    return folder if folder.is_dir() else None


@cache
def _names(folder: Path, architecture: str) -> bool:
    """A model's file registers it as `@register_auto_model("LlamaForCausalLM")`."""
    quoted = [f"{quote}{architecture}{quote}".encode() for quote in "\"'"]
    return any(name in source for source in map(Path.read_bytes, folder.glob("*.py")) for name in quoted)
