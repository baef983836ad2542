"""Maps stored linears to the modules of TensorRT-LLM's decoder layer, and unquantized ones to `exclude_modules`."""

from collections.abc import Collection
from dataclasses import dataclass

from djl_neo.errors import InputError
from djl_neo.formats.quant_algo import FP8_PER_TOKEN, INT8_PER_TOKEN
from djl_neo.model.config import ModelConfig
from djl_neo.model.families import layer_prefix
from djl_neo.runtimes.trtllm.config import engine_family, inner_size

# What the loader skips by itself, until a list replaces its defaults.
_DEFAULTS = ["*lm_head", "*router", "*vocab_embedding"]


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


def engine_exclusions(
    config: ModelConfig, excluded: Collection[str], algorithm: str | None, pipeline_parallel: int
) -> list[str] | None:
    """The value of `exclude_modules`, given the full names of the stored linears that are not quantized."""
    if not excluded or algorithm is None:
        return None
    if algorithm == INT8_PER_TOKEN:
        raise InputError(
            f"{min(excluded)} is left unquantized, but TensorRT-LLM's per-token INT8 quantizes every linear; "
            "remove option.exclude_modules, or quantize with option.smoothquant_per_token=false."
        )
    units, left_out = _units(config, algorithm), set(excluded)
    stages: list[list[str]] = [[] for _ in range(pipeline_parallel)]
    for layer in range(config.layers):
        stage, local = divmod(layer, config.layers // pipeline_parallel)
        for modules, linears in units.items():
            names = [layer_prefix(layer) + linear for linear in linears]
            quantized = [name for name in names if name not in left_out]
            if not quantized:
                stages[stage] += [engine_layer_prefix(local) + module for module in modules]
            elif len(quantized) < len(names):
                raise InputError(
                    f"{min(left_out.intersection(names))} is left unquantized and {quantized[0]} is not, but "
                    f"TensorRT-LLM's {algorithm} treats them as one; name both in option.exclude_modules or neither, "
                    "or set option.runtime=vllm."
                )
    if any(stage != stages[0] for stage in stages):
        raise InputError(
            f"The unquantized linears, such as {min(excluded)}, differ between pipeline stages, but TensorRT-LLM has "
            "one list for all stages; exclude the same linears in every layer, or set "
            "option.pipeline_parallel_degree=1."
        )
    return _DEFAULTS + stages[0]


def _units(config: ModelConfig, algorithm: str) -> dict[tuple[str, ...], list[str]]:
    """The groups of engine modules that can only be excluded together, each with its stored linears."""
    linears = {module.name: module.linears for module in layer_modules(config)}

    def of(*prefixes: str) -> list[str]:
        return [linear for module in linears if module.startswith(prefixes) for linear in linears[module]]

    if algorithm == FP8_PER_TOKEN:
        # Its plugins replace a whole block, together with the norm that quantizes the block's input.
        return {("input_layernorm", "attention"): of("attention"), ("post_layernorm", "mlp"): of("mlp")}
    units: dict[tuple[str, ...], list[str]] = {(name,): linears[name] for name in ("attention.qkv", "attention.dense")}
    if config.experts:
        return units | {("mlp",): of("mlp")}
    # The build fuses these two, and looks for the exact name of `fc` in the list when it does.
    fused = tuple(name for name in ("mlp.fc", "mlp.gate") if name in linears)
    return units | {fused: of(*fused), ("mlp.proj",): linears["mlp.proj"]}
