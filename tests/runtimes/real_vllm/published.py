"""The config.json of published models, with their real widths, a few layers, and eight experts."""


def _model(architecture, model_type, hidden, inner, heads, kv_heads, vocabulary, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 8192}
    return {"architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16"} | sizes | more


def _experts(width, key="num_experts"):
    return {key: 8, "moe_intermediate_size": width, "num_experts_per_tok": 2}


_ONE_DENSE_LAYER = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
}
_GEMMA = _model("Gemma3ForCausalLM", "gemma3_text", 5376, 21504, 32, 16, 262208, head_dim=128, sliding_window=1024)
_TOWER = {"model_type": "siglip_vision_model", "hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 1}

DENSE = {
    "llama-3.3-70b": _model("LlamaForCausalLM", "llama", 8192, 28672, 64, 8, 128256),
    "qwen3-32b": _model("Qwen3ForCausalLM", "qwen3", 5120, 25600, 64, 8, 151936, head_dim=128),
    "qwen2.5-3b": _model("Qwen2ForCausalLM", "qwen2", 2048, 11008, 16, 2, 151936),
    "smollm2-135m": _model("LlamaForCausalLM", "llama", 576, 1536, 9, 3, 49152),
    "phi-3-mini": _model("Phi3ForCausalLM", "phi3", 3072, 8192, 32, 32, 32064, max_position_embeddings=4096),
    "gemma-3-27b": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        "text_config": _GEMMA,
        "vision_config": _TOWER | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
}
SPARSE = {
    "qwen3-30b-a3b": _model("Qwen3MoeForCausalLM", "qwen3_moe", 2048, 6144, 32, 4, 151936, head_dim=128)
    | _experts(768),
    "qwen3-235b-a22b": _model("Qwen3MoeForCausalLM", "qwen3_moe", 4096, 12288, 64, 4, 151936, head_dim=128)
    | _experts(1536),
    "glm-4.5-air": _model("Glm4MoeForCausalLM", "glm4_moe", 4096, 10944, 96, 8, 151552, head_dim=128)
    | _experts(1408, key="n_routed_experts")
    | _ONE_DENSE_LAYER,
    "deepseek-v3": _model("DeepseekV3ForCausalLM", "deepseek_v3", 7168, 18432, 128, 128, 129280)
    | _experts(2048, key="n_routed_experts")
    | _ONE_DENSE_LAYER
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gpt-oss-120b": _model("GptOssForCausalLM", "gpt_oss", 2880, 2880, 64, 8, 201088, head_dim=64)
    | {"num_local_experts": 8, "num_experts_per_tok": 4, "sliding_window": 128, "num_hidden_layers": 2},
    "llama-4-scout": _model("Llama4ForCausalLM", "llama4_text", 5120, 8192, 40, 8, 202048, head_dim=128)
    | {"num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size_mlp": 16384, "num_hidden_layers": 2},
}


def _quantized(model, **stored):
    return (DENSE | SPARSE)[model] | {"quantization_config": stored}


def _compressed(weights, **more):
    group = {"targets": ["Linear"], "weights": {"type": "int", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]} | more


_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_BLOCKS["modules_to_not_convert"] = ["lm_head", "model.layers.0.mlp.gate"]
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
_TWO_OF_FOUR = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4", "targets": ["Linear"]}
# By other tools, and handed on.
QUANTIZED = {
    "gpt-oss-120b-mxfp4": _quantized(
        "gpt-oss-120b", quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"]
    ),
    "qwen3-235b-fp8": _quantized("qwen3-235b-a22b", **_BLOCKS),
    "qwen3-30b-fp8": _quantized("qwen3-30b-a3b", **_BLOCKS),
    "deepseek-v3-fp8": _quantized("deepseek-v3", **_BLOCKS),
    "qwen3-32b-awq": _quantized("qwen3-32b", quant_method="awq", bits=4, group_size=128, zero_point=True),
    "llama-gptq": _quantized("llama-3.3-70b", **_GPTQ, desc_act=False),
    "llama-gptq-reordered": _quantized("llama-3.3-70b", **_GPTQ, desc_act=True),
    "llama-reordered": _quantized(
        "llama-3.3-70b", **_compressed(_INT4 | {"actorder": "group"}, format="pack-quantized")
    ),
    "llama-2-of-4": _quantized(
        "llama-3.3-70b", **_compressed(_INT4, format="pack-quantized", sparsity_config=_TWO_OF_FOUR)
    ),
    "llama-fbgemm": _quantized(
        "llama-3.3-70b", quant_method="fbgemm_fp8", activation_scale_ub=1200.0, modules_to_not_convert=["lm_head"]
    ),
}


def _deep(config, layers, **more):
    return config | {"num_hidden_layers": layers, "max_position_embeddings": 32768} | more


_QWEN3_NEXT = _model("Qwen3NextForCausalLM", "qwen3_next", 2048, 5120, 16, 2, 151936, head_dim=256) | _experts(512)
_QWEN3_NEXT |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_GRANITE = _model("GraniteMoeHybridForCausalLM", "granitemoehybrid", 2048, 8192, 32, 8, 100352, num_local_experts=0)
_GRANITE |= {"mamba_n_heads": 64, "mamba_d_state": 128, "shared_intermediate_size": 8192}
# One for each kind of KV cache, with enough layers for its pattern. Gemma's last group of sliding layers is not full.
CACHES = {
    "full": _deep(SPARSE["qwen3-235b-a22b"], 2),
    "latent": _deep(SPARSE["deepseek-v3"], 2),
    "sliding": _deep(_GEMMA, 13),
    "alternating": _deep(SPARSE["gpt-oss-120b"], 4),
    "all-sliding": _deep(_model("MistralForCausalLM", "mistral", 4096, 14336, 32, 8, 32000), 2, sliding_window=4096),
    "chunked": _deep(SPARSE["llama-4-scout"], 4, attention_chunk_size=8192),
    "linear": _deep(_QWEN3_NEXT, 4),
    "mamba": _deep(_GRANITE, 4, layer_types=["mamba", "mamba", "attention", "mamba"]),
}
