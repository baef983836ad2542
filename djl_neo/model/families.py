"""Computes the shapes of a few common model families from config.json, so that planning them needs no torch.

Any other model is traced, and a test compares each family with its trace. Quantization never uses this table.
"""

from dataclasses import dataclass, field
from typing import Any

from djl_neo.errors import InputError
from djl_neo.model.shape import LayerShape, ModelShape, Role, Table

# The names that older families use. Without transformers' code for them, they are still planned for TensorRT-LLM.
_OTHER_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "intermediate_size": ("n_inner", "ffn_hidden_size", "ffn_dim"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
}
_LARGEST = {"num_hidden_layers": 1024} | dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4096)

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Family:
    model_type: str
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_output: str = "self_attn.o_proj"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # "{}" stands for an expert's number
    down: str = "mlp.down_proj"
    router: str | None = None
    layer_norms: int = 2
    defaults: dict[str, Any] = field(default_factory=dict)  # transformers' own, where they are not Llama's


_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "max_position_embeddings": 8192}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}

FAMILIES = {
    "LlamaForCausalLM": Family("llama"),
    "MistralForCausalLM": Family("mistral", defaults=_MISTRAL),
    "Qwen2ForCausalLM": Family("qwen2", defaults=_QWEN),
    "Qwen3ForCausalLM": Family("qwen3", defaults=_QWEN | {"head_dim": 128}),
    "Phi3ForCausalLM": Family(
        "phi3", qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",), defaults={"max_position_embeddings": 4096}
    ),
    "GemmaForCausalLM": Family("gemma", defaults=_GEMMA | {"num_key_value_heads": 16}),
    "Gemma2ForCausalLM": Family("gemma2", layer_norms=4, defaults=_GEMMA | {"num_key_value_heads": 4}),
    "MixtralForCausalLM": Family(
        "mixtral",
        gate_up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        down="block_sparse_moe.experts.{}.w2",
        router="block_sparse_moe.gate",
        defaults=_MISTRAL | {"num_local_experts": 8},
    ),
}


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def read_size(settings: dict[str, Any], origin: str, key: str, default: int | None = None) -> int:
    values = (settings.get(spelling) for spelling in (key, *_OTHER_SPELLINGS.get(key, ())))
    value = next((value for value in values if value is not None), default)
    if type(value) is not int or value <= 0:
        raise InputError(f"{origin} gives {key} as {value!r}; a language model needs a positive whole number there.")
    return value


def refuse_absurd_sizes(settings: dict[str, Any], origin: str) -> None:
    """Building even an empty model takes time and memory for each layer and expert."""
    for key, largest in _LARGEST.items():
        for spelling in (key, *_OTHER_SPELLINGS.get(key, ())):
            if isinstance(value := settings.get(spelling), int) and value > largest:
                raise InputError(f"{origin} gives {spelling} as {value}; at most {largest} are supported.")


def table_shape(family: Family | None, settings: dict[str, Any], origin: str) -> ModelShape:
    """Without a family, the model is guessed to be shaped like Llama. Biases are left out of the count."""
    row = family or FAMILIES["LlamaForCausalLM"]
    settings = row.defaults | settings

    def size(key: str, default: int | None = None) -> int:
        return read_size(settings, origin, key, default)

    hidden, heads, vocabulary = size("hidden_size"), size("num_attention_heads"), size("vocab_size")
    inner = size("intermediate_size", None if family else 4 * hidden)
    kv_heads, head_size = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    experts = size("num_local_experts") if row.router else 0
    queries, keys = heads * head_size, kv_heads * head_size

    def split(names: tuple[str, ...], *rows: int) -> dict[str, tuple[int, int]]:
        sizes = rows if len(names) > 1 else (sum(rows),)
        return {name: (size, hidden) for name, size in zip(names, sizes, strict=True)}

    shapes = split(row.qkv, queries, keys, keys) | {row.attention_output: (hidden, queries)}
    shapes |= split(row.gate_up, inner, inner) | {row.down: (hidden, inner)}
    groups = row.qkv, (row.attention_output,), row.gate_up, (row.down,)
    prefixes = map(layer_prefix, range(size("num_hidden_layers")))
    layers = tuple(LayerShape(prefix, shapes, groups, experts, 2 * keys) for prefix in prefixes)
    tables = 1 if settings.get("tie_word_embeddings") else 2
    vectors = tables * vocabulary + 1 + len(layers) * (row.layer_norms + experts)  # each as long as a hidden state
    names: dict[Role, str] = {"head": "lm_head", "embedding": "model.embed_tokens"}
    return ModelShape(
        layers=layers,
        parameters=sum(layer.parameters for layer in layers) + vectors * hidden,
        unquantized=(*names.values(), *(layer.prefix + row.router for layer in layers if row.router)),
        hidden_size=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=vocabulary,
        max_positions=size("max_position_embeddings", 2048),
        split_widths=(inner, queries),
        tables={role: Table(name, name, (vocabulary, hidden)) for role, name in names.items()},
        tied=tables == 1,
    )
