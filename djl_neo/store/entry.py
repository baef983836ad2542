"""A cache entry: a folder whose `entry.json` says what it was built from and lists every file with its digest."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from djl_neo.errors import NeoError

FORMAT_VERSION = 1
MANIFEST = "entry.json"
MAX_MANIFEST_BYTES = 16 << 20

CHECKPOINTS, DEPLOYMENTS, REJECTIONS = KINDS = ("checkpoints", "deployments", "rejections")
KEY_PATTERN = re.compile(r"[0-9a-f]{32}")


class DamagedEntry(NeoError):
    """An entry is not what its manifest says."""


@dataclass(frozen=True)
class Entry:
    folder: Path
    kind: str
    key: str
    inputs: dict[str, Any]
    files: dict[str, dict[str, Any]]  # relative path: {sha256, size}

    @property
    def digests(self) -> dict[str, str]:
        return {name: file["sha256"] for name, file in self.files.items()}

    @property
    def model_digests(self) -> dict[str, str]:
        """Without the reports, whose timings differ between two builds of the same bytes."""
        return {name: digest for name, digest in self.digests.items() if not name.startswith("report.")}

    @property
    def original_key(self) -> str:
        """A variant of a deployment shares the original's engine, under other properties."""
        match self.inputs:
            case {"variant": {"of": str(key)}} if KEY_PATTERN.fullmatch(key):
                return key
        return self.key

    @property
    def size_bytes(self) -> int:
        return sum(file["size"] for file in self.files.values())

    def write_manifest(self) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "key": self.key,
            "inputs": self.inputs,
            "files": self.files,
        }
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=2, sort_keys=True) + "\n", encoding="ascii")


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def make_key(inputs: Mapping[str, Any]) -> str:
    """128 bits of the inputs' digest. The format is an input too, so releases that differ can share a cache."""
    return digest_of([FORMAT_VERSION, inputs])[:32]


def is_inside(name: str) -> bool:
    """Whether a manifest's file name stays within the folder that it is joined to."""
    return "\\" not in name and "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


def read_entry(folder: Path) -> Entry:
    """Read a manifest, which may have come from anywhere. The files that it lists are not looked at."""
    try:
        with open(folder / MANIFEST, "rb") as file:
            manifest = json.loads(file.read(MAX_MANIFEST_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedEntry(f"{MANIFEST} cannot be read ({error})") from error
    match manifest:
        case {"format_version": version} if version != FORMAT_VERSION:
            raise DamagedEntry(f"{MANIFEST} has format {version!r}, and this release reads format {FORMAT_VERSION}")
        case {"format_version": _, "kind": str(kind), "key": str(key), "inputs": dict(inputs), "files": dict(files)}:
            for name, listed in files.items():
                _check_listing(name, listed)
            return Entry(folder, kind, key, inputs, files)
    raise DamagedEntry(f"{MANIFEST} lacks its format, kind, key, inputs or files")


def _check_listing(name: str, listed: Any) -> None:
    if not is_inside(name):
        raise DamagedEntry(f"{MANIFEST} names {name!r}, which is outside its folder")
    match listed:
        case {"sha256": str(), "size": int()}:
            return
    raise DamagedEntry(f"{MANIFEST} gives no digest and size for {name!r}")


def changed_inputs(old: Any, new: Any, path: str = "") -> list[str]:
    """Where two entries' inputs differ, as dotted names; short values are shown, and digests are not."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            change
            for name in sorted(old.keys() | new.keys())
            for change in changed_inputs(old.get(name), new.get(name), f"{path}.{name}" if path else name)
        ]
    before, after = json.dumps(old), json.dumps(new)
    if before == after:
        return []
    return [f"{path} ({before} -> {after})" if max(len(before), len(after)) <= 30 else path]
