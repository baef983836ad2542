"""Small random models of current architectures, as transformers itself saves them."""

import copy
from pathlib import Path

from tests.tiny_models import write_tokenizer

TEXT = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEADS = TEXT | {"head_dim": 64}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 56, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e6}}
LLAMA_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 24, "long_factor": [2.0] * 24}


def _vision(text, tower):
    return {"text_config": text, "vision_config": tower}


# By a name of its own: the model type, and its settings.
CURRENT = {
    "llama-3.1": ("llama", HEADS | {"max_position_embeddings": 131072, "rope_parameters": LLAMA_ROPE}),
    "llama-4": (
        "llama4",
        _vision(
            HEADS | {"num_local_experts": 4, "intermediate_size": 128, "intermediate_size_mlp": 512},
            PATCHES
            | {"intermediate_size": 256}
            | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64),
        ),
    ),
    "qwen3": ("qwen3", HEADS),
    "qwen3-moe": ("qwen3_moe", HEADS | ROUTED | {"num_experts": 4}),
    "qwen3-next": (
        "qwen3_next",
        HEADS | ROUTED | LINEAR_ATTENTION | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    ),
    "qwen3.5": ("qwen3_5", _vision(HEADS | LINEAR_ATTENTION, QWEN_TOWER)),
    "qwen2.5-vl": ("qwen2_5_vl", _vision(TEXT | MROPE, QWEN_TOWER | {"fullatt_block_indexes": [0]})),
    "qwen3-vl": ("qwen3_vl", _vision(HEADS | MROPE, QWEN_TOWER | {"deepstack_visual_indexes": [0]})),
    "gemma-3-text": ("gemma3_text", HEADS | SLIDING),
    "gemma-3": ("gemma3", _vision(HEADS | SLIDING, PATCHES) | {"mm_tokens_per_image": 4}),
    "mistral-small-3": ("mistral", TEXT | {"head_dim": 128, "sliding_window": None}),
    "mistral-small-3.2": (
        "mistral3",
        _vision(
            HEADS | {"model_type": "mistral", "sliding_window": None},
            PATCHES | {"model_type": "pixtral", "head_dim": 32},
        ),
    ),
    "ministral": ("ministral", HEADS | SLIDING),
    "ministral-3": ("ministral3", HEADS),
    "mixtral": ("mixtral", HEADS | LOCAL_EXPERTS),
    "gpt-oss": ("gpt_oss", HEADS | LOCAL_EXPERTS | SLIDING),
    "deepseek-v3": (
        "deepseek_v3",
        TEXT
        | ROUTED
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"q_lora_rank": 128, "kv_lora_rank": 128},
    ),
    "glm-4.5": ("glm4_moe", HEADS | ROUTED | {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    "granite": (
        "granite",
        TEXT
        | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / 64}
        | {"logits_scaling": 8.0},
    ),
    "olmo-2": ("olmo2", TEXT),
    "olmo-3": ("olmo3", TEXT | SLIDING),
    "phi-4": ("phi3", TEXT),
    "phi-4-mini": (
        "phi3",
        TEXT | {"max_position_embeddings": 131072, "partial_rotary_factor": 0.75, "rope_parameters": LONG_ROPE},
    ),
    "smollm3": ("smollm3", TEXT | {"no_rope_layers": [1, 0]}),
}
# Each does something that none of the above does.
UNUSUAL = {
    "conv1d": ("gpt2", {key: value for key, value in TEXT.items() if key != "num_key_value_heads"}),
    "parallel-blocks": ("gpt_neox", TEXT | {"num_key_value_heads": 4}),
    "own-attention": ("bloom", TEXT | {"num_key_value_heads": 4}),
    "no-attention": ("mamba2", TEXT | {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16}),
    "stacked-on-disk": ("granitemoe", TEXT | LOCAL_EXPERTS | {"intermediate_size": 128}),
    "clipped": ("olmo", TEXT | {"clip_qkv": 1.0}),
    "shared-kv": (
        "gemma4_text",
        HEADS
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64, "sliding_window": 24}
        | {"layer_types": SLIDING["layer_types"] * 2}
        | {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 320},
    ),
}
ARCHITECTURES = CURRENT | UNUSUAL
# Its decoder is a Llama, so only the tests with images take it.
_SMOLVLM = {"smolvlm": ("idefics3", _vision(HEADS | {"model_type": "llama"}, PATCHES) | {"scale_factor": 2})}


def auto_class(settings):
    import transformers

    return (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )


def save_architecture(folder, name, dtype="bfloat16", **changes):
    """Norms and biases are far from their initial values, so that a mistake with them shows."""
    import torch
    import transformers

    model_type, settings = (ARCHITECTURES | _SMOLVLM)[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    model = auto_class(settings).from_config(config).requires_grad_(False)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias") or (parameter.dim() == 1 and parameter_name.endswith("weight")):
            parameter += torch.randn_like(parameter) / 8
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(Path(folder))
    return Path(folder)
