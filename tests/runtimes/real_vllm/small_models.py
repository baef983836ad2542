"""Makes a small random model of any text architecture of transformers, by shrinking its default configuration."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.tiny_models import edit_config, edit_weights, write_tokenizer

ARCHITECTURES = dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)  # the class, by model type
MOST_PARAMETERS = 60_000_000
# Each value replaces those of these settings that a configuration has.
_SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": 320,
    "hidden_size n_embd d_model word_embed_proj_dim intermediate_size ffn_dim n_inner ffn_hidden_size": 256,
    "intermediate_size_mlp dense_intermediate_size mamba_d_ssm block_ff_dim prefix_dense_intermediate_size": 256,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 128,
    "moe_shared_expert_intermediate_size hidden_size_per_layer_input q_lora_rank index_head_dim": 128,
    "num_attention_heads n_head n_heads num_key_value_heads linear_num_key_heads linear_num_value_heads": 4,
    "head_dim global_head_dim rotary_dim mamba_head_dim linear_key_head_dim linear_value_head_dim": 64,
    "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads num_heads": 8,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
    "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id": 1,
    "pad_token_id num_kv_shared_layers num_nextn_predict_layers": 0,
    "eos_token_id": 2,
    "mamba_chunk_size chunk_size mamba_d_state ssm_state_size state_size": 16,
}
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_ONE_DENSE_LAYER = {"first_k_dense_replace": 1, "num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
# What the rule above gets wrong, or what the published models have and the defaults lack.
_SETTINGS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 128},
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 64},
    "falcon_h1": {"mamba_d_head": 32},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_d_head": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "conv_dim": 256, "block_dim": 256}
    | {"block_auto_adjust_ff_dim": False, "block_ff_dim": 256},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v32": _ONE_DENSE_LAYER | _SIGMOID,
    "glm_moe_dsa": _ONE_DENSE_LAYER | _SIGMOID,
    "glm4_moe_lite": _ONE_DENSE_LAYER,
    "hy_v3": _ONE_DENSE_LAYER | {"expert_hidden_dim": 128},
    "glm4_moe": {"head_dim": 64},
    "gemma4_text": {"enable_moe_block": True},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 1024},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "deepseek_v3": _SIGMOID,
}


def small_config(model_type):
    default = transformers.AutoConfig.for_model(model_type).to_dict()
    settings = {name: size for names, size in _SIZES.items() for name in names.split() if name in default}
    if default.get("kv_lora_rank"):  # vLLM has latent attention in the published sizes alone
        settings = {name: size for name, size in settings.items() if name != "head_dim"}
    # Lists with an entry for each layer keep one layer of each kind.
    count = next((default[name] for name in _LAYERS if name in default), 0)
    lists = {name: value for name, value in default.items() if isinstance(value, list) and len(value) == count > 2}
    kinds = [repr([each[layer] for each in lists.values()]) for layer in range(count)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:4]
    settings |= {name: [value[layer] for layer in kept] for name, value in lists.items()}
    settings |= {name: len(kept) for name in _LAYERS if name in default}
    own = _SETTINGS.get(model_type, {})
    settings |= {name: settings[name][: own.get("num_hidden_layers")] for name in lists}
    return transformers.AutoConfig.for_model(model_type, **settings | own)


def save_small(folder, model_type):
    config = small_config(model_type)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    if model_type in PREDICTING:
        edit_weights(folder, lambda tensors: PREDICTING[model_type](tensors, config.num_hidden_layers))
        edit_config(folder, num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    return folder


def _last_layer(tensors, layers, prefix):
    last = f"model.layers.{layers - 1}."
    return {name.replace(last, prefix): tensor.clone() for name, tensor in tensors.items() if name.startswith(last)}


def _block(prefix, norms, projection):
    ones = {f"{prefix}{norm}.weight": torch.ones(256) for norm in norms}
    return ones | {f"{prefix}{projection}.weight": torch.ones(256, 512)}


def _add_further_layer(tensors, layers):
    """DeepSeek's prediction block."""
    prefix = f"model.layers.{layers}."
    tensors |= _last_layer(tensors, layers, prefix) | _block(prefix, ("enorm", "hnorm", "shared_head.norm"), "eh_proj")
    tensors |= {f"{prefix}{table}.weight": torch.ones(320, 256) for table in ("embed_tokens", "shared_head.head")}


def _add_mtp(tensors, layers):
    """Qwen's."""
    tensors |= _last_layer(tensors, layers, "mtp.layers.0.")
    tensors |= _block("mtp.", ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), "fc")


def _add_stacked_mtp(tensors, layers):
    """Qwen3.6's, whose experts are two stacks."""
    _add_mtp(tensors, layers)
    path = "mtp.layers.0.mlp.experts."
    for name in [name for name in tensors if name.startswith(path)]:
        del tensors[name]
    tensors |= {f"{path}gate_up_proj": torch.ones(8, 256, 256), f"{path}down_proj": torch.ones(8, 256, 128)}


PREDICTING = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), _add_further_layer),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text"), _add_mtp),
    "qwen3_5_moe_text": _add_stacked_mtp,
}
