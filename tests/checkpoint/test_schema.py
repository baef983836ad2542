import json
from dataclasses import replace

import pytest

from djl_neo.checkpoint.schema import MANIFEST, read_manifest, stored_schemes
from djl_neo.errors import InputError
from djl_neo.formats.compressed_config import UnsupportedScheme, quantization_config
from djl_neo.model.config import read_config
from tests.tiny_models import EVERY_RECIPE, RECIPES


@pytest.fixture
def scheme_of(tiny_model):
    return lambda stored: stored_schemes(replace(read_config(tiny_model), quantization=stored)).main


@pytest.mark.parametrize("cache", [None, "fp8", "int8"])
def test_every_scheme_round_trips(cache, scheme_of):
    for recipe in EVERY_RECIPE.values():
        scheme = replace(recipe.scheme, kv_cache=cache)
        assert scheme_of(quantization_config(scheme, ["lm_head"])) == scheme


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("preset", "storage", "name"),
    [
        ("FP8", "float-quantized", "fp8"),
        ("FP8_DYNAMIC", "float-quantized", "fp8_dynamic"),
        ("W8A8", "int-quantized", "smoothquant_int8"),
        ("W4A16", "pack-quantized", "awq_w4a16"),
        ("W4A16_ASYM", "pack-quantized", "awq_zero_point"),
        ("W4AFP8", "pack-quantized", "awq_w4a8_per_token"),
        ("FP8_BLOCK", "float-quantized", "fp8_block"),
        ("NVFP4", "nvfp4-pack-quantized", "nvfp4"),
        ("NVFP4A16", "nvfp4-pack-quantized", "nvfp4a16"),
        ("MXFP4A16", "mxfp4-pack-quantized", "mxfp4"),
        ("MXFP8", "mxfp8-quantized", "mxfp8"),
    ],
)
def test_the_librarys_own_presets_are_read(preset, storage, name, scheme_of):
    from compressed_tensors.quantization import preset_name_to_scheme

    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    stored = {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}
    assert scheme_of(stored) == EVERY_RECIPE[name].scheme


@pytest.mark.parametrize(
    ("change", "feature"),
    [
        ({"symmetric": False, "num_bits": 8}, "zero points"),
        ({"actorder": "group"}, "reordered"),
        ({"num_bits": 3}, "3-bit"),
    ],
)
def test_what_only_vllm_can_serve_is_named(change, feature, scheme_of):
    stored = quantization_config(RECIPES["awq_w4a16"].scheme, [])
    stored["config_groups"]["group_0"]["weights"] |= change
    with pytest.raises(UnsupportedScheme, match=f"{feature}.*runtime=vllm"):
        scheme_of(stored)


def test_a_later_format_version_is_refused(tmp_path):
    (tmp_path / MANIFEST).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="upgrade"):
        read_manifest(tmp_path)
