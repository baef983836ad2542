"""A stand-in for the quantizer's last step, which rounds nothing. What is then stored is the smoothed model."""

import json

from djl_neo.formats.linear import StoredLinear
from djl_neo.quantize import layer


def install(monkeypatch):
    def unrounded(weights, names, *_):
        return {name: StoredLinear(weights.weight(name)) for name in names}

    monkeypatch.setattr(layer, "round_fused", unrounded)


def drop_quantization_config(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
