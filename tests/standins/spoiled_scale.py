"""A stand-in for a faulty quantizer: the real one, with one layer's weight scales many times too large."""

from dataclasses import replace
from functools import cache, wraps

FACTOR = 24


def install(setattr, layer, methods=None):
    """`setattr` is monkeypatch's in a test, and the built-in one in a process of its own."""
    from djl_neo.quantize.layer import LayerQuantizer
    from djl_neo.quantize.sequential import SequentialQuantizer

    quantize, finish, current = SequentialQuantizer.quantize, LayerQuantizer.finish, {}

    @wraps(quantize)
    def note_layer(sequential, step, *arguments, **keywords):
        current["layer"] = step.layer.number
        return quantize(sequential, step, *arguments, **keywords)

    @wraps(finish)
    def spoil(quantizer, *arguments, **keywords):
        result = finish(quantizer, *arguments, **keywords)
        linear, chosen = result.linears["mlp.down_proj"], methods is None or quantizer.recipe.method in methods
        if current["layer"] == layer and linear.scale is not None and chosen:
            result.linears["mlp.down_proj"] = replace(linear, scale=linear.scale * FACTOR)
        return result

    setattr(SequentialQuantizer, "quantize", note_layer)
    setattr(LayerQuantizer, "finish", spoil)


@cache
def install_once(layer):
    """For a model.py, which the server's worker runs more than once."""
    install(setattr, layer)
