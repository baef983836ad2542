"""Models of real shapes with random weights, written a block at a time under the names that `save_pretrained` gives."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.checkpoint.shards import TensorFileWriter
from djl_neo.model.origins import saved_tensors
from djl_neo.model.skeleton import empty_model

_BLOCK_ELEMENTS = 1 << 22
_SHIFTS = 1 << 20


def _shape(family: str, hidden: int, inner: int, heads: int, kv_heads: int, words: int, **more: Any) -> dict[str, Any]:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "torch_dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": words,
        "max_position_embeddings": 32768,
    } | more


_QWEN3 = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
SHAPES = {
    "tiny": _shape("Llama", 256, 768, 8, 4, 4096),
    "tiny Gemma 2": _shape("Gemma2", 256, 768, 8, 4, 4096, head_dim=32, sliding_window=4096),
    "small": _shape("Llama", 1024, 2816, 16, 16, 32000),  # 26 MB a layer
    # An expert's Gram matrix, 17 MB, is nearly three times its weights.
    "8 experts": _shape("Mixtral", 512, 2048, 8, 4, 4096, num_local_experts=8),
    "64 experts": _shape("Mixtral", 512, 2048, 8, 4, 4096, num_local_experts=64),
    "Gemma 2 2B": _shape("Gemma2", 2304, 9216, 8, 4, 256000, head_dim=256, sliding_window=4096),
    "Llama 3 8B": _shape("Llama", 4096, 14336, 32, 8, 128256),
    "layer of Llama 3 8B": _shape("Llama", 4096, 14336, 32, 8, 1024, model_type="llama"),
    "Llama 3 70B": _shape("Llama", 8192, 28672, 64, 8, 128256),
    "Mixtral 8x7B": _shape("Mixtral", 4096, 14336, 32, 8, 32000, num_local_experts=8),
    "Qwen3-30B-A3B": _shape("Qwen3Moe", 2048, 6144, 32, 4, 151936, **_QWEN3, moe_intermediate_size=768),
    # What a build keeps of each token depends on the hidden size and the routing alone. These have little else.
    "thin Mixtral": _shape("Mixtral", 4096, 128, 1, 1, 4096, head_dim=128, num_local_experts=8),
    "thin Qwen3": _shape("Qwen3Moe", 2048, 128, 1, 1, 4096, **_QWEN3, moe_intermediate_size=128),
}


def write_config(folder: Path, shape: str, layers: int) -> dict[str, Any]:
    config = SHAPES[shape] | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def write_random_model(folder: Path, shape: str, layers: int, pickled: bool = False) -> None:
    """With `pickled` the weights go into pytorch_model.bin, for which they must all fit in memory."""
    model = empty_model(write_config(folder, shape, layers), folder / "config.json")
    tensors = saved_tensors(model)
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    noise = torch.randn(_BLOCK_ELEMENTS + _SHIFTS, generator=torch.Generator().manual_seed(0))
    shifts = torch.Generator().manual_seed(1)

    def blocks(name: str, empty: Tensor) -> Iterator[Tensor]:
        """Drawing billions of numbers would take longer than a build, so blocks are shifted views of one draw."""
        if empty.dim() == 1:
            yield torch.ones(empty.shape, dtype=torch.bfloat16)
            return
        # Embeddings outweigh what layers add, so a token's experts follow from the token, and all get their share.
        size = 1.0 if "embed" in name and "lm_head.weight" in tensors else empty.shape[1] ** -0.5
        for rows in empty.split(_BLOCK_ELEMENTS // empty.shape[1]):
            start = int(torch.randint(_SHIFTS, (), generator=shifts))
            yield (noise[start : start + rows.numel()].view(rows.shape) * size).bfloat16()

    if pickled:
        weights = {name: torch.cat([*blocks(name, empty)]) for name, empty in tensors.items()}
        torch.save(weights, folder / "pytorch_model.bin")
        return
    with TensorFileWriter(folder / "model.safetensors", len(tensors)) as file:
        for name, empty in tensors.items():
            file.write_blocks(name, blocks(name, empty))
