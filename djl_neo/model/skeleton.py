"""transformers' own model code, without weights, under the names that the weights are stored by."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from djl_neo.errors import InputError
from djl_neo.model.attention import WHOLE_WINDOWS
from djl_neo.model.config import read_config
from djl_neo.model.experts import SparseExperts


def empty_model(folder: Path, attention: str = WHOLE_WINDOWS) -> Any:
    """The causal language model on the meta device, but for its rotary tables. No code in the folder is run."""
    config = read_config(folder)
    router = config.layout.router
    model_class = getattr(transformers, config.architecture_name)
    settings = {key: value for key, value in config.raw.items() if key not in ("quantization_config", "auto_map")}
    if not hasattr(model_class.config_class(), "rope_parameters"):
        settings = with_legacy_rope(settings)
    try:
        native = model_class.config_class.from_dict(settings)
        native._attn_implementation = "eager"
        with torch.device("meta"):
            model = model_class(native).eval().requires_grad_(False)
    except Exception as error:  # its validation raises many kinds
        reason = " ".join(str(error).split())
        raise InputError(f"transformers rejects {folder / 'config.json'} ({reason}); correct that file.") from error
    model.config._attn_implementation = attention
    model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config)
    if router:
        for layer in model.model.layers:
            _replace_experts(layer, model.config)
    return model


def with_legacy_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """A config with RoPE also under its transformers 4 keys. That version takes a base of 10,000 without them."""
    rope = dict(raw.get("rope_parameters") or {})
    if not rope:
        return raw
    legacy = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "longrope":  # Phi-3's validation allows exactly these three keys
        legacy["rope_scaling"] = {
            "type": kind,
            "short_factor": rope["short_factor"],
            "long_factor": rope["long_factor"],
        }
    elif kind != "default":
        legacy["rope_scaling"] = rope
    return raw | {key: value for key, value in legacy.items() if raw.get(key) is None}


def _replace_experts(layer: nn.Module, config: Any) -> None:
    legacy = hasattr(layer, "block_sparse_moe")
    with torch.device("meta"):
        layer.block_sparse_moe = SparseExperts(config, returns_router_logits=legacy).requires_grad_(False)
    if not legacy:
        # transformers 5 calls the block `mlp`. Kept out of the module tree, the alias adds no second set of names.
        del layer.mlp
        vars(layer)["mlp"] = layer.block_sparse_moe


def run_layer(layer: nn.Module, hidden: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
    """One decoder layer over hidden [B, T, H], with the cosines and sines of its positions."""
    output = layer(hidden, attention_mask=None, position_embeddings=rotary)
    return output[0] if isinstance(output, tuple) else output
