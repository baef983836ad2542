"""A model's config.json, read without importing torch or transformers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.model.architectures import ARCHITECTURES, Architecture, Site
from djl_neo.model.files import read_json

# The names that older families use. They are served through TensorRT-LLM's own quantizer, but still need a plan.
_OTHER_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "intermediate_size": ("n_inner", "ffn_hidden_size", "ffn_dim"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
}
_LARGEST = {"num_hidden_layers": 1024, "num_local_experts": 256}


@dataclass(frozen=True)
class ModelConfig:
    raw: dict[str, Any] = field(repr=False)
    architecture_name: str
    architecture: Architecture | None
    dtype: str
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    experts: int  # 0 for a dense model
    tied_embeddings: bool
    sliding_window: int | None
    quantization: dict[str, Any] | None

    @property
    def layout(self) -> Architecture:
        """The architecture, for code that cannot work without it."""
        if self.architecture is None:
            raise InputError(
                f"The architecture {self.architecture_name} is not one of {', '.join(ARCHITECTURES)}; on TensorRT-LLM, "
                "option.quantizer=tensorrt_llm can quantize it."
            )
        return self.architecture

    @property
    def sites(self) -> list[Site]:
        return self.layout.sites(self.experts)

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """The [outputs, inputs] of each quantizable linear of one layer. An unknown family is estimated as Llama."""
        layout = self.architecture or ARCHITECTURES["LlamaForCausalLM"]
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size

        def split(names: tuple[str, ...], *rows: int) -> dict[str, tuple[int, int]]:
            sizes = rows if len(names) > 1 else (sum(rows),)
            return {name: (size, hidden) for name, size in zip(names, sizes, strict=True)}

        attention = split(layout.qkv, queries, keys, keys) | {layout.attention_output: (hidden, queries)}
        mlp = split(layout.gate_up, inner, inner) | {layout.down: (hidden, inner)}
        return attention | {name.format(e): shape for e in range(max(self.experts, 1)) for name, shape in mlp.items()}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    if path.is_file():
        return parse_config(read_json(path), str(path))
    if (adapter := folder / "adapter_config.json").is_file():
        base = read_json(adapter).get("base_model_name_or_path") or "its base model"
        raise InputError(
            f"{folder} holds a LoRA adapter without its base ({base}); merge it into the base with PEFT's "
            "merge_and_unload, or set option.model_id to the base."
        )
    raise InputError(
        f"{folder} has no config.json; copy the model there, or set option.model_id to a folder or Hub id."
    )


def parse_config(raw: dict[str, Any], origin: str = "config.json") -> ModelConfig:
    text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw

    def size(key: str, default: int | None = None) -> int:
        values = (text.get(spelling) for spelling in (key, *_OTHER_SPELLINGS.get(key, ())))
        value = next((value for value in values if value is not None), default)
        if type(value) is not int or value <= 0:
            raise InputError(
                f"{origin} gives {key} as {value!r}; a language model needs a positive whole number there."
            )
        if value > _LARGEST.get(key, value):
            raise InputError(f"{origin} gives {key} as {value}; at most {_LARGEST[key]} are supported.")
        return value

    names = raw.get("architectures")
    by_family = {architecture.family: name for name, architecture in ARCHITECTURES.items()}
    model_type = str(raw.get("model_type", "unknown"))
    name = str(names[0]) if names and isinstance(names, list) else by_family.get(model_type, model_type)
    architecture = ARCHITECTURES.get(name)
    family = architecture.family if architecture else None
    gemma = family in ("gemma", "gemma2")
    hidden, heads = size("hidden_size"), size("num_attention_heads")
    slides = text.get("sliding_window") and text.get("use_sliding_window", family not in ("qwen2", "qwen3"))
    dtype = raw.get("dtype") or raw.get("torch_dtype") or "float16"
    if dtype not in ("float16", "bfloat16", "float32"):
        raise InputError(f"{origin} gives the dtype {dtype!r}; the model must be float16, bfloat16 or float32.")
    quantization = raw.get("quantization_config") or raw.get("compression_config") or None
    if quantization is not None and not isinstance(quantization, dict):
        raise InputError(f"{origin} gives quantization_config as {quantization!r}; it must be an object, or absent.")
    return ModelConfig(
        raw=raw,
        architecture_name=name,
        architecture=architecture,
        dtype=dtype,
        hidden_size=hidden,
        intermediate_size=size("intermediate_size", None if architecture else 4 * hidden),
        layers=size("num_hidden_layers"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_size=size("head_dim", 256 if gemma else 128 if family == "qwen3" else hidden // heads),
        vocab_size=size("vocab_size"),
        max_positions=size("max_position_embeddings", 2048),
        experts=size("num_local_experts", 8) if architecture and architecture.router else 0,
        tied_embeddings=bool(raw.get("tie_word_embeddings", gemma)),
        sliding_window=size("sliding_window") if slides else None,
        quantization=quantization,
    )
