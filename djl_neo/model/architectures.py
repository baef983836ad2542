"""The architectures that we quantize, as a table of what feeds what inside one decoder layer."""

from dataclasses import dataclass, replace
from typing import Literal

_ATTENTION_NORM = "input_layernorm"


@dataclass(frozen=True)
class Site:
    """Linears that read the same input. They share statistics, smoothing factors and one factorization.

    The input's channels are the last output channels of `producer`, which is where smoothing is folded:
    a `norm`'s weight, the `value` rows (one for all the heads that share a KV head) or the `up` rows.
    """

    readers: tuple[str, ...]
    producer: str
    kind: Literal["norm", "value", "up"]
    router: str | None = None  # reads the input too, and stays unquantized

    @property
    def feeds_attention(self) -> bool:
        return self.producer == _ATTENTION_NORM

    @property
    def fused_readers(self) -> list[tuple[str, ...]]:
        """The readers that runtimes fuse into one product, and that therefore share per-tensor scales."""
        parents = dict.fromkeys(name.rpartition(".")[0] for name in self.readers)
        return [tuple(name for name in self.readers if name.rpartition(".")[0] == parent) for parent in parents]


@dataclass(frozen=True)
class Architecture:
    family: str
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # "{}" stands for an expert's number
    down: str = "mlp.down_proj"
    router: str | None = None
    norm_offset: float = 0.0  # a norm multiplies by its weight plus this
    scaled_embedding: bool = False  # embeddings are multiplied by sqrt(hidden_size)

    def sites(self, experts: int = 0) -> list[Site]:
        """One layer's sites. Those that fold into another linear's rows come first, before those rows are scaled."""
        numbers = range(max(experts, 1))
        gate_up = tuple(name.format(expert) for expert in numbers for name in self.gate_up)
        return [
            *(Site((self.down.format(expert),), self.gate_up[-1].format(expert), "up") for expert in numbers),
            Site((self.attention_output,), self.qkv[-1], "value"),
            Site(gate_up, self.mlp_norm, "norm", self.router),
            Site(self.qkv, _ATTENTION_NORM, "norm"),
        ]


_GEMMA = Architecture("gemma", norm_offset=1.0, scaled_embedding=True)

ARCHITECTURES = {
    "LlamaForCausalLM": Architecture("llama"),
    "MistralForCausalLM": Architecture("mistral"),
    "Qwen2ForCausalLM": Architecture("qwen2"),
    "Qwen3ForCausalLM": Architecture("qwen3"),
    "Phi3ForCausalLM": Architecture("phi3", qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
    "GemmaForCausalLM": _GEMMA,
    "Gemma2ForCausalLM": replace(_GEMMA, family="gemma2", mlp_norm="pre_feedforward_layernorm"),
    "MixtralForCausalLM": Architecture(
        "mixtral",
        gate_up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        down="block_sparse_moe.experts.{}.w2",
        router="block_sparse_moe.gate",
    ),
}

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."
