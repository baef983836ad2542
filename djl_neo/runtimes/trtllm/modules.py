"""TensorRT-LLM's decoder layer, as a table of which stored rows make up each of its modules."""

from dataclasses import dataclass

from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.trtllm.family import engine_family, inner_size


@dataclass(frozen=True)
class Part:
    """A run of rows of one stored linear, such as the keys in Phi-3's `qkv_proj`."""

    linear: str
    start: int
    rows: int
    kv_heads: int | None = None  # of keys and values, whose heads are repeated when there are more ranks than heads

    def share(self, rank: int, ranks: int) -> slice:
        """The rows of the stored linear that one tensor-parallel rank holds."""
        pieces = min(ranks, self.kv_heads or ranks)
        size = self.rows // pieces
        first = self.start + rank * pieces // ranks * size
        return slice(first, first + size)


@dataclass(frozen=True)
class Module:
    """One linear of the engine: its parts stacked, for each expert. A dense module counts as a single expert."""

    name: str
    experts: tuple[tuple[Part, ...], ...]
    splits_input: bool = False  # each rank holds some columns of every row; otherwise some rows of every part
    mixture: bool = False  # its tensors have a leading axis of experts

    @property
    def linears(self) -> list[str]:
        return list(dict.fromkeys(part.linear for parts in self.experts for part in parts))


def layer_modules(config: ModelConfig) -> list[Module]:
    layout, hidden, inner = engine_family(config), config.shape.hidden_size, inner_size(config)
    queries, keys = config.shape.heads * config.shape.head_size, config.shape.kv_heads * config.shape.head_size

    def parts(linears: tuple[str, ...], *sizes: tuple[int, int | None]) -> tuple[Part, ...]:
        if len(linears) > 1:
            return tuple(Part(linear, 0, *size) for linear, size in zip(linears, sizes, strict=True))
        return tuple(Part(linears[0], sum(rows for rows, _ in sizes[:at]), *size) for at, size in enumerate(sizes))

    qkv = parts(layout.qkv, (queries, None), (keys, config.shape.kv_heads), (keys, config.shape.kv_heads))
    experts = range(max(config.experts, 1))
    gate_up = [parts(tuple(name.format(e) for name in layout.gate_up), (inner, None), (inner, None)) for e in experts]
    down = tuple((Part(layout.down.format(expert), 0, hidden),) for expert in experts)
    mixture = config.experts > 0
    if mixture or len(layout.gate_up) == 1:
        # TensorRT-LLM's swiglu activates the second half, so "up" comes first.
        mlp = [Module("mlp.fc", tuple((up, gate) for gate, up in gate_up), mixture=mixture)]
    else:
        # The names mislead: `fc` is the branch with the activation, which Hugging Face calls the gate.
        [(gate, up)] = gate_up
        mlp = [Module("mlp.fc", ((gate,),)), Module("mlp.gate", ((up,),))]
    return [
        Module("attention.qkv", (qkv,)),
        Module("attention.dense", ((Part(layout.attention_output, 0, hidden),),), splits_input=True),
        *mlp,
        Module("mlp.proj", down, splits_input=True, mixture=mixture),
    ]


def layer_norms(config: ModelConfig) -> dict[str, str]:
    """TensorRT-LLM's name of each norm in a layer, and the stored name."""
    norms = {"input_layernorm": "input_layernorm", "post_layernorm": "post_attention_layernorm"}
    if engine_family(config).model_type == "gemma2":
        norms |= {name: name for name in ("pre_feedforward_layernorm", "post_feedforward_layernorm")}
    if engine_family(config).model_type == "qwen3":
        norms |= {"attention.q_layernorm": "self_attn.q_norm", "attention.k_layernorm": "self_attn.k_norm"}
    return norms


def engine_layer_prefix(layer: int) -> str:
    """Layers are numbered from 0 again in each pipeline stage."""
    return f"transformer.layers.{layer}."
