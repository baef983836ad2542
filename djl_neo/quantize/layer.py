"""One decoder layer, from its tensors and its statistics to what a checkpoint stores."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from djl_neo.formats.numbers import FORMATS, StoredLinear, covering_scale
from djl_neo.model.architectures import Site
from djl_neo.model.config import ModelConfig
from djl_neo.quantize import folding, scales, smoothing
from djl_neo.quantize.compensation import round_compensated
from djl_neo.quantize.ranks import ONE_RANK, Ranks
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.statistics import InputSummary

_SOLVE_ELEMENTS = 1 << 24  # of the weights in one solve on a CPU, which needs about five float32 copies of them
_CUDA_SOLVE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class LayerSummary:
    inputs: Mapping[Site, InputSummary]
    key_maximum: Tensor  # [1], after RoPE
    value_maximum: Tensor  # [heads x head_size]: of the V channel behind each channel of the attention output
    output_maximum: float


@dataclass
class QuantizedLayer:
    """Names are relative to the layer, such as `mlp.up_proj` and `input_layernorm.weight`."""

    linears: dict[str, StoredLinear] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the rest: norms, a router, KV scales


def quantize_layer(
    tensors: Mapping[str, Tensor],
    summary: LayerSummary,
    recipe: Recipe,
    config: ModelConfig,
    excluded: Collection[str] = (),
    ranks: Ranks = ONE_RANK,
) -> QuantizedLayer:
    """Smooths and rounds the layer whose original `tensors` are given, and leaves those as they are."""
    dtype = getattr(torch, recipe.dtype)
    owned = {f"{name}.{part}" for name in config.linears for part in ("weight", "bias")}
    layer = QuantizedLayer(tensors={name: tensor.to(dtype) for name, tensor in tensors.items() if name not in owned})
    divisors: dict[str, Tensor] = {}  # by linear: the smoothing of the site that it feeds, folded into its rows
    for site in config.sites:
        inputs = summary.inputs[site]
        readers = _Readers(site, tensors, divisors, torch.ones_like(inputs.maximum))
        if site.readers[0] in excluded:
            layer.linears |= {name: StoredLinear(readers.weight(name).to(dtype)) for name in site.readers}
        else:
            if recipe.smoothing is not None:
                readers = _smooth(readers, inputs, layer, recipe, config, ranks)
            layer.linears |= _round(readers, inputs, recipe, ranks)
        if site.kind == "value" and recipe.scheme.kv_cache:
            layer.tensors |= _kv_scales(summary, readers.factors, recipe)
    for name, linear in layer.linears.items():
        if (bias := tensors.get(f"{name}.bias")) is not None:
            layer.linears[name] = replace(linear, bias=(bias.float() / divisors.get(name, 1.0)).to(dtype))
    _share_expert_input_scales(layer, config)
    return layer


@dataclass(frozen=True)
class _Readers:
    """A site's weights with smoothing applied. They are made on demand, so no float32 copy of a layer ever exists."""

    site: Site
    tensors: Mapping[str, Tensor]
    divisors: dict[str, Tensor]
    factors: Tensor

    def rows(self, name: str) -> int:
        return len(self.tensors[f"{name}.weight"])

    def weight(self, name: str, rows: slice = slice(None)) -> Tensor:
        weight = self.tensors[f"{name}.weight"][rows].to(torch.float32, copy=True).mul_(self.factors)
        return weight.div_(self.divisors[name][rows, None]) if name in self.divisors else weight

    def blocks(self, names: tuple[str, ...], ranks: Ranks = ONE_RANK) -> Iterator[Tensor]:
        """This process's share of the named weights' stacked rows, in blocks of bounded size."""
        total = sum(map(self.rows, names))
        first, last = (total * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        height = (_CUDA_SOLVE_ELEMENTS if self.factors.is_cuda else _SOLVE_ELEMENTS) // len(self.factors)
        for start in range(first, last, height):
            parts, end = [], min(start + height, last)
            for name in names:
                parts.append(self.weight(name, slice(max(start, 0), max(end, 0))))
                start, end = start - self.rows(name), end - self.rows(name)
            yield parts[0] if len(parts) == 1 else torch.cat(parts)

    def column_maximum(self, names: tuple[str, ...]) -> Tensor:
        return torch.stack([block.abs_().amax(0) for block in self.blocks(names)]).amax(0)


def _sensitivity(inputs: InputSummary, recipe: Recipe) -> Tensor:
    """[K]: what a squared error in each weight column costs the output, once rounding has done what it can."""
    if recipe.rounding == "compensated" and inputs.compensation:
        return inputs.energy * inputs.compensation.uncompensated
    return inputs.energy


def _smooth(
    readers: _Readers, inputs: InputSummary, layer: QuantizedLayer, recipe: Recipe, config: ModelConfig, ranks: Ranks
) -> _Readers:
    site, dtype = readers.site, getattr(torch, recipe.dtype)
    shared = folding.sharing(site, config)
    maximum = smoothing.tie(inputs.maximum, shared, torch.amax)
    if recipe.smoothing == "search":
        stride = -(-sum(map(readers.rows, site.readers)) // smoothing.SEARCH_ROWS)
        rows = torch.cat([readers.tensors[f"{name}.weight"][::stride].float() for name in site.readers])
        factors = smoothing.search(rows, inputs, _sensitivity(inputs, recipe), recipe.scheme, shared)
    else:
        weight_maximum = smoothing.tie(readers.column_maximum(site.readers), shared, torch.amax)
        factors = smoothing.smoothquant(maximum, weight_maximum, float(recipe.smoothing or 0))
    factors = ranks.agree_(folding.within_range(factors, maximum, dtype))

    if site.kind == "norm":
        name = f"{site.producer}.weight"
        layer.tensors[name], factors = folding.fold_into_norm(
            readers.tensors[name], factors, config.layout.norm_offset, dtype
        )
    else:
        readers.divisors[site.producer] = folding.row_divisors(factors, shared, readers.rows(site.producer))
    if site.router:
        layer.tensors[f"{site.router}.weight"] = (readers.tensors[f"{site.router}.weight"] * factors).to(dtype)
    return replace(readers, factors=factors)


def _round(readers: _Readers, inputs: InputSummary, recipe: Recipe, ranks: Ranks) -> dict[str, StoredLinear]:
    scheme, dtype, factors = recipe.scheme, getattr(torch, recipe.dtype), readers.factors
    number_format = FORMATS[scheme.weights]
    sensitivity = _sensitivity(inputs, recipe) / factors.square()
    input_scale = None
    if scheme.activations and not scheme.per_token:
        every_eighth_row = (readers.weight(name, slice(None, None, 8)) for name in readers.site.readers)
        columns = torch.stack([rows.square_().sum(0) for rows in every_eighth_row]).sum(0)
        input_scale = ranks.agree_(
            scales.input_scale(
                inputs.maximum / factors, inputs.sample / factors, columns, FORMATS[scheme.activations], dtype
            )
        )
    linears = {}
    for names in readers.site.fused_readers:
        tensor_scale = None
        if scheme.granularity == "tensor":
            tensor_scale = covering_scale(readers.column_maximum(names).max().view(1, 1), number_format, dtype)
        code_blocks, scale_blocks = [], []
        for weight in readers.blocks(names, ranks):
            if tensor_scale is None:
                scale = scales.weight_scale(weight, sensitivity, scheme, dtype)
            else:
                scale = tensor_scale.expand(len(weight), 1)
            if recipe.rounding == "compensated" and inputs.compensation:
                spread = inputs.energy.sqrt() / factors
                codes = round_compensated(weight, scale, spread, inputs.compensation, number_format)
            else:
                groups = weight.unflatten(1, (scale.shape[1], -1))
                codes = number_format.round_(groups.div_(scale[..., None])).flatten(1)
            code_blocks.append(codes.to(number_format.storage).contiguous())
            scale_blocks.append(scale)
        sizes = [readers.rows(name) for name in names]
        all_codes, all_scales = (ranks.join(torch.cat(blocks)).split(sizes) for blocks in (code_blocks, scale_blocks))
        for name, codes, scale in zip(names, all_codes, all_scales, strict=True):
            linears[name] = StoredLinear(codes, scale if tensor_scale is None else tensor_scale, input_scale)
    return linears


def _kv_scales(summary: LayerSummary, value_factors: Tensor, recipe: Recipe) -> dict[str, Tensor]:
    """One scale for both K and V, which is all that TensorRT-LLM can hold."""
    assert recipe.scheme.kv_cache
    dtype = getattr(torch, recipe.dtype)
    peak = torch.maximum(summary.key_maximum, (summary.value_maximum / value_factors).max())
    scale = covering_scale(peak, FORMATS[recipe.scheme.kv_cache], dtype).to(dtype)
    return {"self_attn.k_scale": scale, "self_attn.v_scale": scale}


def _share_expert_input_scales(layer: QuantizedLayer, config: ModelConfig) -> None:
    """Runtimes scale the inputs of all experts' down projections alike, by the largest scale."""
    downs = (site.readers[0] for site in config.sites if site.kind == "up")
    input_scales = {name: scale for name in downs if (scale := layer.linears[name].input_scale) is not None}
    if len(input_scales) > 1:
        largest = torch.stack(list(input_scales.values())).amax(0)
        layer.linears |= {name: replace(layer.linears[name], input_scale=largest) for name in input_scales}
