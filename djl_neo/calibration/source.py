"""Finds the data that an option names, or that is packed with the model. Imports nothing heavy."""

import os
import re
from pathlib import Path
from typing import Any

from djl_neo.calibration.dataset import DataSource, LocalData
from djl_neo.calibration.folders import DEFAULT_SPLIT, choose_files, is_hidden, listed, looks_like_data
from djl_neo.calibration.hub import HubData
from djl_neo.calibration.input_limits import DataError
from djl_neo.calibration.records import COMPRESSIONS, format_of
from djl_neo.calibration.s3 import S3Data
from djl_neo.errors import InputError

__all__ = ["SEQUENCES_VERSION", "DataSource", "builtin_data", "find_data"]

# Part of every cache key: raise it when the same data and options come to give other sequences.
SEQUENCES_VERSION = 1

_BUILTIN = Path(__file__).with_name("builtin")  # its digest is in cache keys, so a change here rebuilds for everyone
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", re.ASCII)
# Suffixes of data that we cannot read. Such a file is still chosen, so that the user gets an error with a remedy.
_UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".pkl", ".pickle", ".pdf", ".docx", *COMPRESSIONS)


def find_data(
    name: str | None,
    home: Path | None,
    weights: Path | None,
    option: str = "calib_dataset",
    column: str | None = None,
    split: str = DEFAULT_SPLIT,
    config: str | None = None,
    images: bool = False,
) -> DataSource:
    """The data called `name`; without a name, what is packed in `home` or with the weights, else the built-in text.

    Local data is checked up to its first row. S3 and the Hub are first asked by `digest`.
    `images` is whether the model takes any.
    """
    folders = list(dict.fromkeys(folder for folder in (home, weights) if folder is not None))
    asked: dict[str, Any] = {
        "option": option,
        "column": column,
        "split": split,
        "config": config,
        "reads_images": images,
    }
    if not name:
        for folder in folders:
            if packed := _find_packed(folder, option):
                return _local_data(packed, packed.name, **asked)
        if column or config or split != DEFAULT_SPLIT:
            given = "calib_column" if column else "calib_config" if config else "calib_split"
            raise InputError(f"{given} is set, but no calibration data is packed; set {option}, or remove {given}")
        return _builtin_instead(folders, option)
    if name.lower().startswith("s3://"):
        return S3Data(kind="s3", label=name, **asked)
    if "://" in name and not name.startswith("file://"):
        scheme = name.partition("://")[0]  # the rest of an address may hold a token
        raise InputError(f"{option}: {scheme}:// addresses are not read; give a file, folder, s3:// address or Hub id")
    path = Path(os.path.expanduser(name.removeprefix("file://")))
    bases = folders if home else [Path(), *folders]
    for base in bases:
        if os.path.exists(base / path):
            label = path.name if path.is_absolute() else path.as_posix()
            return _local_data(base / path, label, **asked)
    if _is_hub_id(name, bases):
        warning = f"{option}: there is no file or folder {name}, so it is taken for a dataset on the Hugging Face Hub"
        return HubData(kind="hub", label=name, warnings=[warning], **asked)
    nearby = [entry.name for entry in _entries((bases[0] / path).parent) if looks_like_data(entry.name)]
    hint = f" (that folder has {listed(nearby)})" if nearby else ""
    raise InputError(
        f"{option}: {bases[0] / path} does not exist{hint}; "
        "give a file or folder relative to serving.properties, an s3:// address or a Hub id"
    )


def builtin_data() -> LocalData:
    files = sorted(_BUILTIN.glob("*.jsonl"))
    return LocalData(kind="builtin", label="built-in", path=_BUILTIN, files=tuple(files))


def _is_hub_id(name: str, bases: list[Path]) -> bool:
    if not _HUB_ID.fullmatch(name) or format_of(name) or name.lower().endswith(_UNREADABLE):
        return False
    first = name.partition("/")[0]
    return first.lower() != "calibration" and not any(os.path.isdir(base / first) for base in bases)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _find_packed(folder: Path, option: str) -> Path | None:
    named = [entry for entry in _entries(folder) if entry.name.lower().partition(".")[0] == "calibration"]
    # calibration.md is about the data, as a README is.
    found = [entry for entry in named if entry.is_dir() or (format_of(entry.name) and entry.suffix.lower() != ".md")]
    if len(found) > 1:
        raise InputError(
            f"{option} is not set, and {listed([entry.name for entry in found])} could each be the data; "
            f"name one in {option}, or move them all into calibration/"
        )
    return next(iter(found or (entry for entry in named if entry.suffix.lower() in _UNREADABLE)), None)


def _builtin_instead(folders: list[Path], option: str) -> DataSource:
    data = builtin_data()
    data.warnings.append(
        "No calibration data is packed, so the built-in text is used; "
        f"for the best quality put samples of real requests in calibration.jsonl, or set {option}"
    )
    entries = [entry for folder in folders for entry in _entries(folder)]
    unused = [e.name for e in entries if looks_like_data(e.name) or e.name.lower() in ("data", "dataset", "datasets")]
    if unused:
        data.warnings.append(f"Not used for calibration: {listed(unused)}; to use it, name it in {option}")
    return data


def _local_data(path: Path, label: str, **asked: Any) -> DataSource:
    data = LocalData(kind="files", label=label, path=path, files=(path,), **asked)
    split, config = data.split, data.config
    try:
        if path.is_dir():
            names, warnings = choose_files(_walk(path), split, config, data.reads_images)
            data.files = tuple(path / name for name in names)
            data.warnings += [f"{data.option}: {label}: {warning}" for warning in warnings]
        elif config or split != DEFAULT_SPLIT:
            raise DataError(f"a single file has no splits or configs; remove calib_{'config' if config else 'split'}")
        if odd := [file.name for file in data.files if not file.is_file()]:
            raise DataError(f"{listed(odd)} is a broken link, a pipe or a device; give a regular file")
    except DataError as error:
        raise data.error(str(error)) from None
    except OSError as error:
        raise data.error(f"it cannot be read ({error.strerror}); check its permissions") from None
    next(data.rows())
    return data


def _walk(folder: Path, parents: tuple[Path, ...] = ()) -> list[str]:
    """Relative names of all files. Links are followed, as the Hub's cache needs, but not in circles."""
    real = folder.resolve()
    names: list[str] = []
    for entry in [] if real in parents else sorted(folder.iterdir()):
        if not entry.is_dir():
            names.append(entry.name)
        elif not is_hidden(entry.name):
            names += [f"{entry.name}/{name}" for name in _walk(entry, (*parents, real))]
    return names
