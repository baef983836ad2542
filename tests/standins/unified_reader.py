"""A stand-in for TensorRT-LLM's loader of unified checkpoints. It shares no code with ours.

`make test-modelopt` proves it on NVIDIA's own exports. It refuses what the real loader is known to refuse.
"""

import json
import re
from fnmatch import fnmatchcase

import torch
from safetensors.torch import load_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
SCALES = ("weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", "k_scale", "v_scale")


def read_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def read_weights(folder):
    """The float32 tensors that the checkpoint stands for."""
    tensors, path = read_tensors(folder), folder / "hf_quant_config.json"
    stated = json.loads(path.read_text())["quantization"] if path.exists() else None
    weights = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] not in SCALES}
    for name, tensor in weights.items():
        module = name.removesuffix(".weight")
        if tensor.dim() == 2 and (algorithm := stated and _algorithm(stated, module)):
            weights[name] = _decode(algorithm.upper(), module, tensors)
        else:
            assert tensor.element_size() > 1, f"{name} is quantized, and the configuration leaves it out"
    return {name: tensor.float() for name, tensor in weights.items()}


def _algorithm(stated, module):
    if "embed_tokens" in module or any(fnmatchcase(module, glob) for glob in stated["exclude_modules"]):
        return None
    mixed = stated["quant_algo"] == "MIXED_PRECISION"
    return (stated["quantized_layers"].get(module, {}) if mixed else stated).get("quant_algo")


def _decode(algorithm, module, tensors):
    codes, scale = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"].float()
    if algorithm in ("FP8", "NVFP4", "W4A8_AWQ"):
        _require_shared(module, "input_scale", tensors)
    if algorithm in ("NVFP4", "W4A8_AWQ"):
        _require_shared(module, "weight_scale_2", tensors)
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return codes.float() * scale.reshape(-1, 1)
    if algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
        return (codes.float().view(len(scale), 128, -1, 128) * scale).view(codes.shape)
    low, high = (codes % 16).long(), (codes // 16).long()
    if algorithm == "NVFP4":
        values = FP4[torch.stack([low, high], 2).flatten(1)]
        return values * scale.repeat_interleave(16, 1) * tensors[f"{module}.weight_scale_2"]
    assert algorithm in ("W4A16_AWQ", "W4A8_AWQ"), algorithm
    values = (torch.stack([low, high], 1).flatten(0, 1) + 8) % 16 - 8
    weight = values * scale.repeat_interleave(values.shape[1] // scale.shape[1], 1)
    if algorithm == "W4A8_AWQ":
        assert weight.abs().max() <= 1.15 * 448 * tensors[f"{module}.weight_scale_2"], "it would overflow FP8"
    return weight * tensors[f"{module}.pre_quant_scale"] if re.search("(o|down)_proj$", module) else weight


def _require_shared(module, leaf, tensors):
    parent, _, own = module.rpartition(".")
    parts = next((group for group in FUSED if own in group), (own,))
    assert len({float(tensors[f"{parent}.{part}.{leaf}"]) for part in parts}) == 1, f"{module}.{leaf} is not shared"


def load_model(folder):
    """transformers' own model, with those weights. Activations are not rounded."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(
        None, config=config, state_dict=read_weights(folder), torch_dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.requires_grad_(False).eval()
