"""Finds a model folder's weights, its adapter, and the companion files that travel with it, such as its tokenizer."""

import json
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from djl_neo.errors import InputError

# Documentation. It travels with a model, and does not change what the model computes.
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
PROCESSOR_PATTERNS = (
    "processor_config.json",
    "*_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "*processing_*.py",
)
COMPANION_PATTERNS = (*_TEXT_COMPANIONS, *PROCESSOR_PATTERNS)
# Other quantizers' metadata. It is copied with their weights, and never with ours.
QUANTIZER_FILES = ("hf_quant_config.json", "quant_cfg.json", "quantize_config.json", "quant_config.json")
AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText")  # under which `auto_map` names a model's code
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MERGE_IT = "merge the adapter with PEFT's merge_and_unload, and save the result in a folder of its own."
# PEFT's settings that we follow, or that only say which tensors were trained and how. Any other may change the result.
_LORA_SETTINGS = re.compile(
    r"peft_type|peft_version|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|r|rank_pattern|"
    r"lora_alpha|alpha_pattern|lora_dropout|use_rslora|use_dora|bias|fan_in_fan_out|(target|exclude)_modules|"
    r"modules_to_save|layers_to_transform|layers_pattern|init_lora_weights|eva_config|megatron_core|qalora_group_size|"
    r"runtime_config"
)
# The other ways to initialize an adapter, such as PiSSA, change the base too.
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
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


def weight_files(folder: Path, listed: Collection[str] = ()) -> list[Path]:
    """The files that hold the weights, chosen as `transformers` chooses. Those `listed` need not be downloaded yet."""
    for name in _weight_names(folder, listed):
        refuse_dangling([folder / name, folder / f"{name}.index.json"])
        if name in listed or (folder / name).is_file():
            files = [folder / name]
        elif (index := folder / f"{name}.index.json").is_file():
            files = _indexed_files(index, listed)
        else:
            continue
        for file in filter(Path.exists, files):
            refuse_lfs_pointer(file)
        return files
    strays = sorted(file.name for pattern in ("*.safetensors", "*.bin", "*.gguf") for file in folder.glob(pattern))
    found = f" (found {', '.join(strays[:3])})" if strays else ""
    raise InputError(
        f"{folder} holds no weights that can be loaded{found}: it needs model.safetensors, pytorch_model.bin, or "
        "shards with their .index.json. Copy them there, or set option.model_id to the folder or Hub id that has them."
    )


def _weight_names(folder: Path, listed: Collection[str]) -> list[str]:
    config = folder / "config.json"
    named = read_json(config).get("transformers_weights") if config.is_file() else None
    if not named:
        return ["model.safetensors", "pytorch_model.bin"]
    if not isinstance(named, str) or _leads_outside(named) or not (named in listed or (folder / named).is_file()):
        raise InputError(f"{config} gives transformers_weights as {named!r}, which is no file in its folder; fix that.")
    return [named.removesuffix(".index.json")]


def _leads_outside(name: str) -> bool:
    """Whether a name leaves its folder. Links are not resolved, since those in the Hub's cache rightly do."""
    return PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts


def _indexed_files(index: Path, listed: Collection[str]) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise InputError(f"{index} has no weight_map from tensor names to file names; copy the model again.")
    files = []
    for name in sorted(set(weight_map.values())):
        if _leads_outside(name):
            raise InputError(f"{index} names {name!r}, which is outside its folder; keep the shards beside the index.")
        if name not in listed and not (index.parent / name).is_file():
            raise InputError(f"The shard {name!r}, which {index} lists, is missing; copy the model again.")
        files.append(index.parent / name)
    return files


def adapter_files(folder: Path) -> list[Path]:
    """The settings and then the weights of a PEFT adapter beside the model; nothing if there is none."""
    config, weights = folder / ADAPTER_CONFIG, [folder / name for name in ADAPTER_WEIGHTS]
    refuse_dangling([config, *weights])
    found = next((file for file in weights if file.is_file()), None)
    if config.is_file() != bool(found):
        present, missing = (found.name, ADAPTER_CONFIG) if found else (ADAPTER_CONFIG, ADAPTER_WEIGHTS[0])
        raise InputError(
            f"{folder} has an adapter's {present} without its {missing}; copy that too, or remove {present} if the "
            "adapter is merged already."
        )
    if not found:
        return []
    refuse_lfs_pointer(found)
    return [config, found]


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Refuses the kinds of adapter that we cannot merge."""
    path = folder / ADAPTER_CONFIG
    config = read_json(path)
    others = [key for key, value in config.items() if value and not _LORA_SETTINGS.fullmatch(key)]
    others = ["peft_type"] * (config.get("peft_type", "LORA") != "LORA") + others
    others += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _LEAVE_THE_BASE)
    if others:
        raise InputError(f"{path} has {others[0]}={config[others[0]]!r}, which cannot be merged here; {MERGE_IT}")
    alphas = config.get("alpha_pattern") or {}
    numbers = [config.get("lora_alpha", 8), *alphas.values()] if isinstance(alphas, dict) else [alphas]
    if not all(isinstance(number, int | float) for number in numbers):
        raise InputError(f"{path} has a lora_alpha or an alpha_pattern that is no number; save the adapter again.")
    return config


def code_files(folder: Path) -> list[Path]:
    """The modules that an `auto_map` names, and those that they import from the folder."""
    settings = [path for name in ("config.json", "tokenizer_config.json") if (path := folder / name).is_file()]
    waiting = re.findall(r'"(\w+)\.\w+"', json.dumps([read_json(path).get("auto_map") for path in settings]))
    files: list[Path] = []
    while waiting:
        if (file := folder / f"{waiting.pop()}.py").is_file() and file not in files:
            files.append(file)
            waiting += re.findall(r"^\s*from\s+\.\s*(?:import\s+)?(\w+)", file.read_text("latin-1"), re.MULTILINE)
    return files


def companion_files(folder: Path) -> list[Path]:
    """Tokenizer, generation settings, licence and the like: what travels with the weights, unchanged."""
    candidates = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    named = [file for file in candidates if is_named(file.relative_to(folder).as_posix(), COMPANION_PATTERNS)]
    refuse_dangling(named)
    return sorted({*(file for file in named if file.is_file()), *code_files(folder)})


def is_named(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def refuse_dangling(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_symlink() and not path.exists():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which is not there; copy the folder with its links followed "
                "(cp -rL), or remove the link."
            )
