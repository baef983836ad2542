"""Which files of a model folder are its weights, and which are its companions."""

import json
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from djl_neo.errors import InputError

# For people to read. They travel with a model, and do not change what it computes.
PROSE = ("README.md", "LICENSE*", "LICENCE*", "NOTICE*", "Notice*", "USE_POLICY*")
# An allow-list: whatever else lies in the folder (old weights, data, credentials) must not reach a deployment.
_TEXT_COMPANIONS = (
    "tokenizer*.json",
    "*tokenizer.model*",
    "*.tiktoken",
    "tekken.json",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    *PROSE,
)
# Cache keys of format 1 were made without these, and are still looked up so.
PROCESSOR_PATTERNS = (
    "processor_config.json",
    "*_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "*processing_*.py",
)
COMPANION_PATTERNS = (*_TEXT_COMPANIONS, *PROCESSOR_PATTERNS)
# What other quantizers say of their weights. They travel with those weights, and never with ours.
QUANTIZER_FILES = ("hf_quant_config.json", "quant_cfg.json", "quantize_config.json", "quant_config.json")
_LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files."""
    try:
        refuse_lfs_pointer(path)
        data = path.read_bytes()
        if json.detect_encoding(data) != "utf-8":  # transformers and the runtimes would fail on it, much later
            raise InputError(f"{path} is not plain UTF-8; save it as UTF-8 without a byte-order mark.")
        content = json.loads(data)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); copy the model again.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); correct it or copy the model again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a JSON {type(content).__name__}, not an object; copy the model again.")
    return content


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder.")


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, chosen in the order that `transformers` chooses them."""
    for name in _weight_names(folder):
        refuse_dangling([folder / name, folder / f"{name}.index.json"])
        if (folder / name).is_file():
            files = [folder / name]
        elif (index := folder / f"{name}.index.json").is_file():
            files = _indexed_files(index)
        else:
            continue
        for file in files:
            refuse_lfs_pointer(file)
        return files
    strays = sorted(file.name for pattern in ("*.safetensors", "*.bin", "*.gguf") for file in folder.glob(pattern))
    found = f" (found {', '.join(strays[:3])})" if strays else ""
    raise InputError(
        f"{folder} holds no weights that can be loaded{found}: it needs model.safetensors, pytorch_model.bin, or "
        "shards with their .index.json. Copy them there, or set option.model_id to the folder or Hub id that has them."
    )


def _weight_names(folder: Path) -> list[str]:
    config = folder / "config.json"
    named = read_json(config).get("transformers_weights") if config.is_file() else None
    if not named:
        return ["model.safetensors", "pytorch_model.bin"]
    if not isinstance(named, str) or _leads_outside(named) or not (folder / named).is_file():
        raise InputError(f"{config} gives transformers_weights as {named!r}, which is no file in its folder; fix that.")
    return [named.removesuffix(".index.json")]


def _leads_outside(name: str) -> bool:
    """Judged by the name alone, because a Hub cache's files are rightly links that lead out of the folder."""
    return PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts


def _indexed_files(index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise InputError(f"{index} has no weight_map from tensor names to file names; copy the model again.")
    files = []
    for name in sorted(set(weight_map.values())):
        if _leads_outside(name):
            raise InputError(f"{index} names {name!r}, which is outside its folder; keep the shards beside the index.")
        if not (index.parent / name).is_file():
            raise InputError(f"The shard {name!r}, which {index} lists, is missing; copy the model again.")
        files.append(index.parent / name)
    return files


def companion_files(folder: Path) -> list[Path]:
    """Tokenizer, generation settings, licence and the like: what travels with the weights, unchanged."""
    candidates = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    named = [file for file in candidates if is_named(file.relative_to(folder).as_posix(), COMPANION_PATTERNS)]
    refuse_dangling(named)
    return sorted(file for file in named if file.is_file())


def is_named(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def refuse_dangling(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_symlink() and not path.exists():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which is not there; copy the folder with its links followed "
                "(cp -rL), or remove the link."
            )
