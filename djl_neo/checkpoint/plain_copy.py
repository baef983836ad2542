"""A copy of a model's weights as runtimes expect them: with its adapter merged, and no wrapper in any name."""

import json
from pathlib import Path

from djl_neo.errors import InputError
from djl_neo.model.files import MERGE_IT, adapter_files, read_json, weight_files
from djl_neo.model.headers import read_index, unwrapped


def needs_rewriting(folder: Path) -> bool:
    """Imports torch only for pickled weights."""
    if adapter_files(folder):
        return True
    return any(unwrapped(name) != name for file in weight_files(folder) for name in read_index(file))


def write_plain_copy(folder: Path, destination: Path, trust_remote_code: bool = False) -> None:
    """Writes the weights and config.json."""
    from djl_neo.checkpoint.shards import rewrite_weights
    from djl_neo.model.lazy import LazyModel
    from djl_neo.model.weights import Weights

    config, weights = read_json(folder / "config.json"), Weights(folder)
    config.pop("transformers_weights", None)
    if adapter_files(folder):
        model = LazyModel(folder, trust_remote_code)
        if model.config.quantization:
            raise InputError(f"The adapter in {folder} cannot be merged into quantized weights; {MERGE_IT}")
        weights = model.weights
        for settings in (config, config.get("text_config") or {}) if model.untied else ():
            settings["tie_word_embeddings"] = False
    rewrite_weights(weights, destination, lambda name: [(name, weights.row_blocks(name))])
    (destination / "config.json").write_text(json.dumps(config, indent=2) + "\n")
