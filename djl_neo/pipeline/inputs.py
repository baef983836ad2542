"""Collects the inputs of cache keys: contents and options, and never a path, a host name or a file's time."""

from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

from djl_neo.calibration.dataset import LocalData
from djl_neo.calibration.source import SEQUENCES_VERSION, DataSource
from djl_neo.checkpoint.schema import MANIFEST
from djl_neo.formats.compressed_config import QUANT_METHOD
from djl_neo.model.config import read_config
from djl_neo.model.files import (
    QUANTIZER_FILES,
    adapter_files,
    companion_files,
    read_json,
    refuse_dangling,
    weight_files,
)
from djl_neo.runtimes.plan import Plan
from djl_neo.store.local import LocalCache

INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}


def model_files(folder: Path, listed: Collection[str] = ()) -> list[str]:
    """The files of a folder that belong to the model. Unused weights, datasets and reports do not."""
    weights = weight_files(folder, listed)
    paths = [folder / "config.json", *weights, *adapter_files(folder), *companion_files(folder)]
    stored = read_config(folder).quantization
    optional = [MANIFEST, *(QUANTIZER_FILES if stored and stored.get("quant_method") != QUANT_METHOD else ())]
    if [path.name for path in weights] not in (["model.safetensors"], ["pytorch_model.bin"]):
        optional.append(str(read_json(folder / "config.json").get("transformers_weights") or MANIFEST))
        optional.append(INDEXES.get(weights[0].suffix, INDEXES[".safetensors"]))
    refuse_dangling(folder / name for name in optional)
    paths += [folder / name for name in optional if (folder / name).is_file()]
    return sorted({path.relative_to(folder).as_posix() for path in paths})


def checkpoint_inputs(plan: Plan, model: dict[str, str], text: dict[str, Any]) -> dict[str, Any]:
    """The runtime, the GPU, the parallelism and the limits are left out, since one checkpoint serves them all."""
    assert plan.recipe
    return {"model": model, "recipe": plan.recipe.key(), **code_inputs(plan), **text}


def code_inputs(plan: Plan) -> dict[str, Any]:
    """Where both the folder and transformers have code for a model, `trust_remote_code` chooses between two models."""
    config = plan.config
    if config.raw.get("auto_map") and config.trust_remote_code and _transformers_has(config.raw.get("model_type")):
        return {"code": "the folder's"}
    return {}


def _transformers_has(model_type: object) -> bool:
    """Read from the text of its tables of model classes, since importing them imports torch."""
    tables = metadata.distribution("transformers").locate_file("transformers/models/auto/modeling_auto.py")
    return f'"{model_type}",' in Path(str(tables)).read_text(encoding="utf-8")


def text_inputs(plan: Plan, cache: LocalCache) -> dict[str, Any]:
    if plan.data is None:
        return {}
    calib_config = plan.calib_config
    return {
        "calibration": _data_inputs(plan.data, cache),
        "evaluation": _data_inputs(plan.eval_data, cache) if plan.eval_data else None,
        "windows": {
            "version": SEQUENCES_VERSION,
            "calib_size": calib_config.calib_size,
            "calib_max_seq_length": calib_config.seq_length,
            "random_seed": calib_config.random_seed,
            "eval_size": calib_config.eval_size,
        },
    }


def _data_inputs(data: DataSource, cache: LocalCache) -> dict[str, Any]:
    data.cache = cache
    if isinstance(data, LocalData):  # it keeps the digest, so a large file is not read again at every start
        data.digest(cache.digests.of(data.files).__getitem__)
    key = data.key()
    cache.save_digests()
    return key
