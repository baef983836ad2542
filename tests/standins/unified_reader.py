"""A stand-in for TensorRT-LLM's loader of unified checkpoints. It shares no code with ours.

`make test-modelopt` proves it on NVIDIA's own exports. It refuses what the real loader is known to refuse.
"""

import json
from fnmatch import fnmatchcase

import torch
from safetensors.torch import load_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
LATENT = ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj")
SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "input_scale", "pre_quant_scale", "k_scale", "v_scale")


def read_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def read_weights(folder, ranks=1):
    """The float32 tensors that the checkpoint stands for."""
    tensors, path = read_tensors(folder), folder / "hf_quant_config.json"
    stated = json.loads(path.read_text())["quantization"] if path.exists() else None
    config = json.loads((folder / "config.json").read_text())
    weights = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] not in SCALES}
    for name, tensor in weights.items():
        module = name.removesuffix(".weight")
        if tensor.dim() == 2 and (algorithm := stated and _algorithm(stated, module)):
            _require_readable(algorithm.upper(), module, tensors, config, ranks)
            weights[name] = _decode(algorithm.upper(), module, tensors)
        else:
            assert tensor.element_size() > 1, f"{name} is quantized, and the configuration leaves it out"
    return {name: tensor.float() for name, tensor in weights.items()}


def _algorithm(stated, module):
    if "embed_tokens" in module or any(fnmatchcase(module, glob) for glob in stated["exclude_modules"]):
        return None
    mixed = stated["quant_algo"] == "MIXED_PRECISION"
    return (stated["quantized_layers"].get(module, {}) if mixed else stated).get("quant_algo")


def _require_readable(algorithm, module, tensors, config, ranks):
    """What the loaders of single models and of experts do not read, or would read wrongly in silence."""
    own, in_blocks = module.rpartition(".")[2], algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES")
    deepseeks = (
        in_blocks and f"{module}.weight_scale_inv" in tensors and tensors[f"{module}.weight_scale_inv"].dim() == 2
    )
    assert deepseeks or not (in_blocks and ".experts." in module), f"the scales of {module} would stay uninitialized"
    assert deepseeks or own not in LATENT, f"the codes of {module} would be taken for weights"
    if own == "kv_b_proj":
        assert config["qk_nope_head_dim"] % 128 == config["v_head_dim"] % 128 == 0, "its scales are cut by heads"
    if own in ("qkv_proj", "gate_up_proj"):
        assert algorithm in ("FP8", "NVFP4"), f"{module} would be cut wrongly"
    if own in ("k_proj", "v_proj") and ranks > config.get("text_config", config)["num_key_value_heads"]:
        copied = algorithm in ("FP8", "NVFP4") or (deepseeks and config["model_type"] in ("qwen3_moe", "qwen3_next"))
        assert copied, f"the scales of {module} would not be copied with its heads"


def _decode(algorithm, module, tensors):
    codes = tensors[f"{module}.weight"]
    scale = tensors.get(f"{module}.weight_scale_inv", tensors.get(f"{module}.weight_scale")).float()
    if algorithm in ("FP8", "NVFP4", "W4A8_AWQ"):
        _require_shared(module, "input_scale", tensors)
    if algorithm in ("NVFP4", "W4A8_AWQ"):
        _require_shared(module, "weight_scale_2", tensors)
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return codes.float() * scale.reshape(-1, 1)
    if algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
        by_row = scale.view(len(scale), -1).repeat_interleave(128, 0)[: len(codes)]  # the last block may be short
        return codes.float() * by_row.repeat_interleave(128, 1)
    low, high = (codes % 16).long(), (codes // 16).long()
    if algorithm == "NVFP4":
        values = FP4[torch.stack([low, high], 2).flatten(1)]
        return values * scale.repeat_interleave(16, 1) * tensors[f"{module}.weight_scale_2"]
    assert algorithm in ("W4A16_AWQ", "W4A8_AWQ"), algorithm
    values = (torch.stack([low, high], 1).flatten(0, 1) + 8) % 16 - 8
    weight = values * scale.repeat_interleave(values.shape[1] // scale.shape[1], 1)
    if algorithm == "W4A8_AWQ":
        assert weight.abs().max() <= 1.15 * 448 * tensors[f"{module}.weight_scale_2"], "it would overflow FP8"
    return weight if len(_parts(module, tensors)) > 1 else weight * tensors[f"{module}.pre_quant_scale"]


def _parts(module, tensors):
    """The linears that are loaded as one with this one."""
    parent, _, own = module.rpartition(".")
    parts = [f"{parent}.{part}" for part in next((group for group in FUSED if own in group), (own,))]
    return parts if all(f"{part}.weight" in tensors for part in parts) else [module]


def _require_shared(module, leaf, tensors):
    values = {float(tensors[f"{part}.{leaf}"]) for part in _parts(module, tensors)}
    assert len(values) == 1, f"{module}.{leaf} is not shared"


def load_model(folder, ranks=1):
    """transformers' own model, with those weights. Activations are not rounded."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(
        None, config=config, state_dict=read_weights(folder, ranks), torch_dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.requires_grad_(False).eval()
