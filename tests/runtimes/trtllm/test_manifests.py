"""Names, dtypes and shapes of our rank files against those that NVIDIA ModelOpt 0.33.1 exported for the same models.

In manifests.json, `layers.*` stands for each layer of a rank. ModelOpt's separate K and V scales are left out, since
the loader only takes their maximum.
"""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

from djl_neo.runtimes.trtllm.ranks import write_rank_files

CASES = json.loads(Path(__file__).with_name("manifests.json").read_text())


def manifest(path):
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: f"{tensor.get_dtype()} {tensor.get_shape()}" for name, tensor in slices.items()}


@pytest.mark.parametrize("name", CASES)
def test_rank_files_have_nvidias_names_dtypes_and_shapes(stored, tmp_path, name):
    case = CASES[name]
    tp, pp = case["tp"], case["pp"]
    checkpoint = stored(case["family"], case["recipe"], case["kv_cache"], **case["model"])
    config = write_rank_files(checkpoint, tmp_path, "float16", tp, pp)

    assert len(list(tmp_path.iterdir())) == tp * pp + 1
    for rank in range(tp * pp):
        tensors, layers = case["stages"][rank // tp], range(2 // pp)
        expected = {name.replace("*", str(layer)): kind for name, kind in tensors.items() for layer in layers}
        assert manifest(tmp_path / f"rank{rank}.safetensors") == expected
    assert {key: config["quantization"][key] for key in case["quantization"]} == case["quantization"]
    assert config["mapping"] == case["mapping"]
