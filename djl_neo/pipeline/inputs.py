"""What a cache key is made from: content and settings, and never a path, a host's name or a file's time."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from djl_neo.calibration.dataset import LocalData
from djl_neo.calibration.source import WINDOWS_VERSION, DataSource, builtin_data
from djl_neo.checkpoint.schema import MANIFEST
from djl_neo.errors import InputError
from djl_neo.formats.compressed_config import QUANT_METHOD
from djl_neo.model.config import read_config
from djl_neo.model.files import (
    PROCESSOR_PATTERNS,
    QUANTIZER_FILES,
    companion_files,
    is_named,
    read_json,
    refuse_dangling,
    weight_files,
)
from djl_neo.runtimes import TORCH_DTYPES
from djl_neo.runtimes.plan import Plan
from djl_neo.settings.names import OURS
from djl_neo.store.digests import signatures
from djl_neo.store.local import LocalCache

INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}


def model_files(folder: Path) -> list[str]:
    """Everything in a folder that belongs to the model, and so not its old weights, its data or its reports."""
    weights = weight_files(folder)
    paths = [folder / "config.json", *weights, *companion_files(folder)]
    stored = read_config(folder).quantization
    optional = [MANIFEST, *(QUANTIZER_FILES if stored and stored.get("quant_method") != QUANT_METHOD else ())]
    if [path.name for path in weights] not in (["model.safetensors"], ["pytorch_model.bin"]):
        optional.append(str(read_json(folder / "config.json").get("transformers_weights") or MANIFEST))
        optional.append(INDEXES.get(weights[0].suffix, INDEXES[".safetensors"]))
    refuse_dangling(folder / name for name in optional)
    paths += [folder / name for name in optional if (folder / name).is_file()]
    return sorted({path.relative_to(folder).as_posix() for path in paths})


@dataclass(frozen=True)
class ModelFiles:
    """A model's files at one moment."""

    folder: Path
    signatures: dict[Path, list[int] | None]
    digests: dict[str, str]

    @classmethod
    def of(cls, folder: Path, cache: LocalCache) -> "ModelFiles":
        paths = {name: folder / name for name in model_files(folder)}
        before, digests = signatures(paths.values()), cache.digests.of(paths.values())
        cache.save_digests()
        return cls(folder, before, {name: digests[path] for name, path in paths.items()})

    def require_unchanged(self, cache: LocalCache) -> None:
        """A result made from other bytes than its key names would be a wrong hit for ever after."""
        now = ModelFiles.of(self.folder, cache)
        for name in sorted(now.digests.keys() | self.digests.keys()):
            path = self.folder / name
            if (now.digests.get(name), now.signatures.get(path)) != (self.digests.get(name), self.signatures.get(path)):
                raise InputError(f"{path} changed during the build; start again once it is complete")


def checkpoint_inputs(plan: Plan, model: dict[str, str], text: dict[str, Any]) -> dict[str, Any]:
    """Not the runtime, the GPU, the degrees or the limits: one checkpoint serves them all."""
    assert plan.recipe
    return {"model": model, "recipe": plan.recipe.key(), **text}


def as_first_released(plan: Plan, inputs: dict[str, Any]) -> tuple[Plan, dict[str, Any]]:
    """The first release left a processor's files out, took a model that states no type for float16, calibrated no
    KV cache that only the runtime's own option asked for, and had less built-in text."""
    assert plan.recipe
    recipe = plan.recipe
    if not plan.config.states_dtype and plan.settings.options.dtype not in TORCH_DTYPES:
        recipe = replace(recipe, dtype="float16")
    if (cache := plan.settings.written.get("kv_cache_quant_algo")) and cache.name not in OURS:
        recipe = replace(recipe, scheme=replace(recipe.scheme, kv_cache=None))
    model = {name: digest for name, digest in inputs["model"].items() if not is_named(name, PROCESSOR_PATTERNS)}
    earlier = replace(with_first_text(plan), dtype=recipe.dtype, scheme=recipe.scheme, recipe=recipe)
    text = {"calibration": earlier.data.key()} if earlier.data and earlier.data is not plan.data else {}
    return earlier, inputs | {"model": model, "recipe": recipe.key()} | text


def with_first_text(plan: Plan) -> Plan:
    """With the built-in text as the first release had it. Any other plan is returned itself."""
    return replace(plan, data=builtin_data(first_edition=True)) if plan.data and plan.data.kind == "builtin" else plan


def text_inputs(plan: Plan, cache: LocalCache) -> dict[str, Any]:
    if plan.data is None:
        return {}
    sampling = plan.sampling
    return {
        "calibration": _data_inputs(plan.data, cache),
        "evaluation": _data_inputs(plan.eval_data, cache) if plan.eval_data else None,
        "windows": {
            "version": WINDOWS_VERSION,
            "calib_size": sampling.calib_size,
            "calib_max_seq_length": sampling.window_length,
            "random_seed": sampling.random_seed,
            "eval_size": sampling.eval_size,
        },
    }


def _data_inputs(data: DataSource, cache: LocalCache) -> dict[str, Any]:
    if isinstance(data, LocalData):  # it keeps the digest, so a large file is not read again at every start
        data.digest(cache.digests.of(data.files).__getitem__)
        cache.save_digests()
    return data.key()
