"""A model.py that makes the quantizer store a wrong scale for one linear of the second layer."""

import itertools

from djl_neo.quantize import layer

_layers_done = itertools.count()
_sound = layer.quantize_layer


def _spoiled(*arguments, **keywords):
    result = _sound(*arguments, **keywords)
    if next(_layers_done) == 1:
        result.linears["mlp.down_proj"].scale.mul_(16)
    return result


if _sound.__name__ != _spoiled.__name__:  # the worker runs model.py more than once
    layer.quantize_layer = _spoiled
