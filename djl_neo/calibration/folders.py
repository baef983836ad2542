"""Chooses the data files in a folder or under an S3 prefix, from their relative names alone."""

import re
from pathlib import PurePosixPath

from djl_neo.calibration.images import SUFFIXES
from djl_neo.calibration.input_limits import DataError
from djl_neo.calibration.records import format_of

DEFAULT_SPLIT = "train"

_SPLITS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval"},
}
_ABOUT_THE_DATA = re.compile(
    r"(readme([._-]\w\w([_-]\w\w)?)?|licen[cs]e|notice|copying|changelog|citation|requirements)(\.(md|txt|rst|cff))?"
    r"|dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|_success|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
# A model's own files that have the suffix of a data format.
_ABOUT_THE_MODEL = re.compile(
    r".*(config|tokenizer|token|vocab|merges|template|results|state|args|params|policy|djl_neo).*\.(json|txt)"
    r"|.*\.index\.json|.*\.md|(report|entry|modules)\.json",
    re.IGNORECASE,
)
_MAX_NAMES = 5


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX", "__pycache__")) for part in name.split("/"))


def looks_like_data(name: str) -> bool:
    """Whether a file that lies beside a model may have been meant for calibration."""
    if is_hidden(name) or _ABOUT_THE_DATA.fullmatch(name):
        return False
    return name.lower().startswith("calib") or bool(format_of(name) and not _ABOUT_THE_MODEL.fullmatch(name))


def choose_files(names: list[str], split: str, config: str | None, images: bool = False) -> tuple[list[str], list[str]]:
    """The files to read, in an order that is the same everywhere, and warnings about the others."""
    if any(PurePosixPath(name).name in ("serving.properties", "tokenizer_config.json") for name in names):
        raise DataError("it is a model's folder; name the data file, or a folder that holds only data")
    only_splits = "dataset_dict.json" in names  # `save_to_disk` wrote a folder for each
    names = [name for name in names if not is_hidden(name) and not _ABOUT_THE_DATA.fullmatch(PurePosixPath(name).name)]
    data = sorted(name for name in names if format_of(name))
    unknown = sorted(name for name in set(names) - set(data) if not (images and name.lower().endswith(SUFFIXES)))
    if not data:
        found = f" (only {listed(unknown)})" if unknown else ""
        raise DataError(f"it holds no .jsonl, .json, .txt, .csv, .tsv, .parquet or .arrow file{found}; add one")
    warnings = [f"not read, since the format is unknown: {listed(unknown)}"] if unknown else []
    if config:
        if not (inside := [name for name in data if config in name.split("/")[:-1]]):
            raise DataError(f"it has no subfolder {config} (it holds {listed(data)}); correct or remove calib_config")
        data = inside
    in_folder = [name for name in data if name.startswith(f"{split}/")]
    chosen = in_folder if only_splits and in_folder else _of_split(data, split)
    if others := sorted(set(data) - set(chosen)):
        warnings.append(f"not read, since calib_split is {split}: {listed(others)}")
    return chosen, warnings


def _of_split(names: list[str], split: str) -> list[str]:
    """Splits are named as on the Hub: `test.csv`, `train/data.arrow`, `data/train-00000-of-00002.parquet`."""
    spellings = next((words for words in _SPLITS.values() if split.lower() in words), {split.lower()})
    matching = [name for name in names if _mentions(name, spellings)]
    if split != DEFAULT_SPLIT:
        if not matching:
            raise DataError(f"no file is named after the split {split} (it holds {listed(names)}); correct calib_split")
        return matching
    if not matching:
        return names
    held_back = _SPLITS["validation"] | _SPLITS["test"]
    return [name for name in names if name in matching or not _mentions(name, held_back)]


def _mentions(name: str, words: set[str]) -> bool:
    return any(re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name.lower()) for word in words)


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
