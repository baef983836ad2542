"""The small models of `tests.architectures`, closer to the published ones where vLLM cannot run them as they are."""

from tests.architectures import ARCHITECTURES, save_architecture
from tests.tiny_models import edit_weights

_LINEAR_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
_SETTINGS = {
    "qwen3-next": _LINEAR_HEADS,
    "qwen3.5": {"text_config": ARCHITECTURES["qwen3.5"][1]["text_config"] | _LINEAR_HEADS},
    # With plain RoPE, the CPU build disagrees with transformers about the unquantized model.
    "deepseek-v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "kv_lora_rank": 512}
    | {"max_position_embeddings": 163840, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gemma-3": {"vision_config": ARCHITECTURES["gemma-3"][1]["vision_config"] | {"vision_use_head": False}},
}
# What the CPU build says to each of these without the change, even unquantized.
REFUSED_UNCHANGED = {
    "qwen3-next": "Unexpected head dim size",
    "qwen3.5": "Unexpected head dim size",
    "deepseek-v3": "e_score_correction_bias",
    "gemma-3": "no module or parameter named 'vision_tower.embeddings'",
}


def save_for_vllm(folder, name):
    folder = save_architecture(folder, name, **_SETTINGS.get(name, {}))
    if name == "gemma-3":
        edit_weights(folder, _nest_the_tower)
    return folder


def _nest_the_tower(tensors):
    """transformers 5 saves it without a level that the published files have."""
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
