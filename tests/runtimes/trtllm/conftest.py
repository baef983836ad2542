import itertools
from dataclasses import replace

import pytest

from tests.standins import trtllm_build
from tests.tiny_models import RECIPES, make_checkpoint, make_model


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Makes each distinct tiny checkpoint once. Recipe "none" gives the model itself. Read the folders only."""
    root, numbers, made = tmp_path_factory.mktemp("stored"), itertools.count(), {}

    def checkpoint(family, recipe, kv_cache=None, exclude=(), dtype="float16", **config):
        key = repr((family, recipe, kv_cache, exclude, dtype, sorted(config.items())))
        if key not in made and recipe == "none":
            made[key] = make_model(root / str(next(numbers)), family, dtype, **config)
        elif key not in made:
            base = RECIPES[recipe]
            # Rank files do not depend on how the codes were chosen, so the quickest rounding will do.
            scheme = replace(base.scheme, kv_cache=kv_cache)
            quick = replace(base, scheme=scheme, dtype=dtype, rounding="nearest", exclude=exclude)
            model = checkpoint(family, "none", dtype=dtype, **config)
            made[key] = make_checkpoint(model, root / str(next(numbers)), quick)
        return made[key]

    return checkpoint


@pytest.fixture
def builder(monkeypatch, tmp_path):
    """The folder of a stand-in TensorRT-LLM 0.21, on a host without a GPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return trtllm_build.activate(monkeypatch, tmp_path / "site")
