from dataclasses import replace

import pytest

from djl_neo.errors import InputError
from djl_neo.model.config import parse_config, read_config
from djl_neo.model.families import table_shape
from djl_neo.model.graph import ModelGraph
from djl_neo.model.skeleton import empty_model, with_legacy_rope
from djl_neo.model.source import ModelSource
from djl_neo.model.weights import Weights
from tests.tiny_models import FAMILIES, edit_config, make_model


@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_has_the_shapes_of_transformers_linears(family, tmp_path):
    model_shape, stored = read_config(make_model(tmp_path, family)).shape, Weights(tmp_path).shapes
    matrices = {name.removesuffix(".weight"): shape for name, shape in stored.items() if len(shape) == 2}
    assert {
        name: shape for name, shape in matrices.items() if name not in model_shape.unquantized
    } == model_shape.linears()


@pytest.mark.parametrize("stated", [{}, {"num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False}])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_says_what_tracing_finds(family, stated):
    """With as little stated as can be, so that the table's defaults are held to transformers' too."""
    sizes = {"hidden_size": 1024, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 32}
    raw = {"architectures": [FAMILIES[family]], "model_type": family, "vocab_size": 320, "pad_token_id": 0}
    config = parse_config(raw | sizes | stated)
    table, traced = table_shape(config.family, config.raw, "config.json"), ModelGraph(config.raw, config.path).shape

    def comparable(model_shape):
        layers = [replace(layer, groups=[set(group) for group in layer.groups]) for layer in model_shape.layers]
        return replace(model_shape, layers=layers, unquantized=set(model_shape.unquantized), parameters=0)

    assert comparable(table) == comparable(traced)
    assert table.parameters == pytest.approx(traced.parameters, rel=1e-3)  # the table leaves biases out


def test_rope_saved_by_transformers_5_is_understood_by_any_version(tiny_model):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500000.0}
    edit_config(tiny_model, rope_theta=None, rope_parameters=rope)
    assert with_legacy_rope(read_config(tiny_model).raw)["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
    config = read_config(tiny_model)
    frequencies = empty_model(config.raw, config.path).model.rotary_emb.inv_freq
    assert float(frequencies[16]) == pytest.approx(500000**-0.5 / 2)


def test_a_missing_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(InputError, match="neither a folder nor a Hub id"):
        ModelSource(str(tmp_path / "absent")).config()
