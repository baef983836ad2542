import pytest

from djl_neo.errors import InputError
from djl_neo.model.config import read_config
from djl_neo.model.skeleton import empty_model, with_legacy_rope
from djl_neo.model.source import ModelSource
from djl_neo.model.weights import Weights
from tests.tiny_models import FAMILIES, edit_config, make_model


@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_has_the_shapes_of_transformers_linears(family, tmp_path):
    config, stored = read_config(make_model(tmp_path, family)), Weights(tmp_path).shapes
    matrices = {name: shape for name, shape in stored.items() if name.startswith("model.layers.0.") and len(shape) == 2}
    matrices.pop(f"model.layers.0.{config.layout.router}.weight", None)
    assert matrices == {f"model.layers.0.{name}.weight": shape for name, shape in config.linears.items()}
    assert sorted(name for site in config.sites for name in site.readers) == sorted(config.linears)


def test_rope_saved_by_transformers_5_is_understood_by_any_version(tiny_model):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500000.0}
    edit_config(tiny_model, rope_theta=None, rope_parameters=rope)
    assert with_legacy_rope(read_config(tiny_model).raw)["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
    frequencies = empty_model(tiny_model).model.rotary_emb.inv_freq
    assert float(frequencies[16]) == pytest.approx(500000**-0.5 / 2)


def test_a_missing_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(InputError, match="neither a folder nor a Hub id"):
        ModelSource(str(tmp_path / "absent")).config()
