"""A stand-in for a faulty quantizer: the real one, with one layer's weight scales many times too large."""

from dataclasses import replace
from functools import cache, wraps
from itertools import count

FACTOR = 24


def spoiled(quantize_layer, layer, methods=None):
    """Wraps `quantize_layer`. Each recipe meets the layers in order, which is how this one is recognised."""
    counters = {}

    @wraps(quantize_layer)
    def spoil(tensors, summary, recipe, config, *arguments, **keywords):
        result = quantize_layer(tensors, summary, recipe, config, *arguments, **keywords)
        index = next(counters.setdefault(recipe, count())) % config.layers
        linear = result.linears["mlp.down_proj"]
        if index == layer and linear.scale is not None and (methods is None or recipe.method in methods):
            result.linears["mlp.down_proj"] = replace(linear, scale=linear.scale * FACTOR)
        return result

    return spoil


def install(setattr, layer, methods=None):
    """`setattr` is monkeypatch's in a test, and the built-in one in a process of its own."""
    import sys

    import djl_neo.checkpoint.build  # noqa: F401 (so that every module which imports the function is loaded)
    from djl_neo.quantize.layer import quantize_layer

    stand_in = spoiled(quantize_layer, layer, methods)
    for name, module in list(sys.modules.items()):
        if name.startswith("djl_neo.") and getattr(module, "quantize_layer", None) is quantize_layer:
            setattr(module, "quantize_layer", stand_in)


@cache
def install_once(layer):
    """For a model.py, which the server's worker runs more than once."""
    install(setattr, layer)
