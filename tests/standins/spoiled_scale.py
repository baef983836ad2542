"""A stand-in for a faulty quantizer: the real one, with one layer's weight scales many times too large."""

from dataclasses import replace
from functools import cache, wraps

FACTOR = 24


def install(setattr, layer, methods=None):
    """`setattr` is monkeypatch's in a test, and the built-in one in a process of its own."""
    from djl_neo.quantize.layer import LayerQuantizer
    from djl_neo.quantize.loop import LayerLoop

    quantize, finish, current = LayerLoop._quantize, LayerQuantizer.finish, {}

    @wraps(quantize)
    def note_layer(loop, this_layer, *arguments, **keywords):
        current["layer"] = this_layer.number
        return quantize(loop, this_layer, *arguments, **keywords)

    @wraps(finish)
    def spoil(quantizer, *arguments, **keywords):
        result = finish(quantizer, *arguments, **keywords)
        linear, chosen = result.linears["mlp.down_proj"], methods is None or quantizer.recipe.method in methods
        if current["layer"] == layer and linear.scale is not None and chosen:
            result.linears["mlp.down_proj"] = replace(linear, scale=linear.scale * FACTOR)
        return result

    setattr(LayerLoop, "_quantize", note_layer)
    setattr(LayerQuantizer, "finish", spoil)


@cache
def install_once(layer):
    """For a model.py, which the server's worker runs more than once."""
    install(setattr, layer)
