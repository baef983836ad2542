"""The notes that a report makes on a build, beyond its figures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from djl_neo.formats.compressed_config import transformers_stacks
from djl_neo.model.experts import RoutedExperts
from djl_neo.model.lazy import LazyModel
from djl_neo.model.leftovers import Leftovers, summarized
from djl_neo.model.sample import Sample
from djl_neo.quantize.moe import FEWEST_TOKENS
from djl_neo.quantize.recipe import Recipe

_LAYERS_NAMED = 6


def source_warnings(model: LazyModel, leftovers: Leftovers) -> Iterator[str]:
    """Where the checkpoint will not be simply the source with its linears quantized."""
    if model.untied:
        yield (
            f"config.json has tie_word_embeddings, but {summarized(model.untied)} has values of its own. They are "
            "kept, and the checkpoint is untied."
        )
    if leftovers.dropped:
        yield f"The model has no place for {summarized(leftovers.dropped)}, which the checkpoint leaves out."
    converted = [
        origin.parameter
        for layer in model.layers
        for origin in layer.origins.values()
        if origin.name is None and len(origin.shape) > 1 and min(origin.shape) >= 32
    ]
    if converted:
        yield f"{converted[0]} and {len(converted) - 1} more stay unquantized: transformers rearranges them on loading."


def media_notes(model: LazyModel, calibration: Sequence[Sample]) -> Iterator[str]:
    if model.graph.multimodal:
        yield (
            f"Calibrated on text {'and images' if any(sample.images for sample in calibration) else 'alone'}. The "
            "parts for other media, such as a vision tower and its projector, are copied unchanged. Audio and video "
            "are neither calibrated on nor scored."
        )


def source_notes(model: LazyModel, leftovers: Leftovers) -> Iterator[str]:
    if model.config.quantization:
        yield "The source is in FP8. The loss is measured against its FP8 weights, with unquantized activations."
    if leftovers.carried:
        yield f"Copied unquantized, and neither run nor scored: {summarized(leftovers.carried)}."


def transformers_notes(model: LazyModel, recipe: Recipe) -> Iterator[str]:
    """Where `transformers` loads the checkpoint wrongly or not at all. A test holds each case to that library."""
    overrides, of_experts, faults = recipe.assignment(model.graph.shape).overrides, set(), []
    for layer in model.layers:
        layer_graph, module = model.graph.layer_graphs[layer.number], model.graph.dummy.layer(layer.number)
        for name in model.graph.linears(layer):
            scheme, origin = overrides.get(layer.stored_name(name), recipe.scheme), layer.origins[f"{name}.weight"]
            if layer_graph.experts and name.startswith(f"{layer_graph.experts_path}."):
                of_experts.add(scheme)
                if origin.expert and isinstance(module.get_submodule(layer_graph.experts_path), RoutedExperts):
                    faults.append("experts that the source keeps stacked")
            elif scheme and origin.transposed:
                faults.append("quantized Conv1D layers")
            elif scheme and scheme.is_4_bit and "Mamba" in type(module.get_submodule(name.rpartition(".")[0])).__name__:
                faults.append("Mamba layers in 4 bits")
    if recipe.embedding and (recipe.embedding.is_4_bit or recipe.embedding.weight_format.is_integer):
        faults.append("a packed embedding")
    stacks = any(isinstance(module, RoutedExperts) for module in model.graph.dummy.model.modules())
    if stacks and of_experts != {recipe.scheme}:
        faults.append("experts that are not all in the checkpoint's main format")
    elif stacks and not transformers_stacks(recipe.scheme):
        faults.append(f"experts with {recipe.scheme.weights_only()}")
    if faults:
        yield (
            f"Do not load this checkpoint with transformers' from_pretrained: it cannot be trusted with {faults[0]}, "
            "and may fail or give wrong answers without an error. The runtimes have loaders of their own."
        )
    elif stacks and recipe.scheme.activations:
        yield "Loaded with transformers, the experts' inputs stay unrounded, so it loses a little less than reported."


def starved_experts(starved: Mapping[int, Mapping[int, int]]) -> list[dict[str, Any]]:
    return [
        {"layer": layer, "expert": expert, "tokens": tokens, "tokens_added": FEWEST_TOKENS}
        for layer, experts in starved.items()
        for expert, tokens in experts.items()
    ]


def starvation_note(starved: Mapping[int, Mapping[int, int]]) -> str:
    layers = [f"{', '.join(map(str, experts))} in layer {layer}" for layer, experts in starved.items()]
    named = "; ".join(layers[:_LAYERS_NAMED]) + ("; the rest in starved_experts" if layers[_LAYERS_NAMED:] else "")
    return (
        f"{sum(map(len, starved.values()))} experts were sent fewer than {FEWEST_TOKENS} calibration tokens ({named}). "
        f"Each was also calibrated on up to {FEWEST_TOKENS} tokens sampled from all that its layer saw. More text, or "
        "more varied text, would serve them better."
    )
