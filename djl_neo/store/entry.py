"""Defines a cache entry and its key. An entry is a folder whose `entry.json` lists its inputs and files."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from djl_neo.errors import NeoError
from djl_neo.model.files import PROSE, is_named

FORMAT_VERSION = 1
MANIFEST = "entry.json"
MAX_MANIFEST_BYTES = 16 << 20
UNNAMED_RELEASE = "0.1.0"  # the release whose manifests have no `release` field

CHECKPOINTS, DEPLOYMENTS, REJECTIONS = KINDS = ("checkpoints", "deployments", "rejections")
UNFINISHED = "unfinished"  # beside the entries: the folders of builds that are running, or were interrupted
NOT_HASHED = ""  # in place of a digest, in inputs that have no key yet
KEY_PATTERN = re.compile(r"[0-9a-f]{32}")


class DamagedEntry(NeoError):
    """An entry is not what its manifest says."""


class _File(BaseModel):
    sha256: str
    size: int


class _Manifest(BaseModel):
    format_version: int
    kind: str
    key: str
    inputs: dict[str, Any]
    files: dict[str, _File]
    release: str = UNNAMED_RELEASE


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    kind: str
    key: str
    inputs: dict[str, Any]
    files: dict[str, dict[str, Any]]  # relative path: {sha256, size}
    release: str  # of the djl_neo that made its weights

    @property
    def digests(self) -> dict[str, str]:
        return {name: file["sha256"] for name, file in self.files.items()}

    @property
    def model_digests(self) -> dict[str, str]:
        """The digests without the reports, whose timings differ between two builds of the same bytes."""
        return {name: digest for name, digest in self.digests.items() if not name.startswith("report.")}

    @property
    def original_key(self) -> str:
        """Its own key or, for a variant (a deployment's engine under other properties), that deployment's."""
        match self.inputs:
            case {"variant": {"of": str(key)}} if KEY_PATTERN.fullmatch(key):
                return key
        return self.key

    @property
    def size_bytes(self) -> int:
        return sum(file["size"] for file in self.files.values())

    def write_manifest(self) -> None:
        manifest = {name: value for name, value in vars(self).items() if name != "folder"}
        manifest["format_version"] = FORMAT_VERSION
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=2, sort_keys=True) + "\n", encoding="ascii")


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def make_key(inputs: Mapping[str, Any]) -> str:
    """128 bits of the inputs' digest. The format is an input too, so releases that differ can share a cache."""
    return digest_of([FORMAT_VERSION, inputs])[:32]


def weights_key(inputs: Mapping[str, Any]) -> str:
    """A key shared by checkpoints that differ only in the model's README and licence, or in their evaluation text."""
    model = {name: digest for name, digest in inputs.get("model", {}).items() if not is_named(name, PROSE)}
    sequences = inputs.get("windows", {}) | {"eval_size": None}  # "windows" is their name in stored keys
    return make_key({**inputs, "model": model, "evaluation": None, "windows": sequences})


def is_inside(name: str) -> bool:
    """Whether a manifest's file name stays within the folder that it is joined to."""
    return "\\" not in name and "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


def read_entry(folder: Path) -> CacheEntry:
    """Read a manifest, which may have come from anywhere. The files that it lists are not looked at."""
    try:
        with open(folder / MANIFEST, "rb") as file:
            manifest = json.loads(file.read(MAX_MANIFEST_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedEntry(f"{MANIFEST} cannot be read ({error})") from error
    if isinstance(manifest, dict) and (version := manifest.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise DamagedEntry(f"{MANIFEST} has format {version!r}, and this release reads format {FORMAT_VERSION}")
    try:
        read = _Manifest.model_validate(manifest, strict=True)
    except ValidationError as error:
        raise DamagedEntry(f"{MANIFEST} {first_fault(error)}") from None
    if outside := [name for name in read.files if not is_inside(name)]:
        raise DamagedEntry(f"{MANIFEST} names {outside[0]!r}, which is outside its folder")
    files = {name: dict(file) for name, file in read.files.items()}
    return CacheEntry(folder, read.kind, read.key, read.inputs, files, read.release)


def first_fault(error: ValidationError) -> str:
    """Says where a stored record is invalid, as the end of a sentence that begins with the record's name."""
    return f"is not as djl_neo wrote it (at {'.'.join(map(str, error.errors()[0]['loc'][:3])) or 'its top'})"


def changed_inputs(old: Any, new: Any, path: str = "") -> list[str]:
    """Where two entries' inputs differ, as dotted names; short values are shown, and digests are not."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            change
            for name in sorted(old.keys() | new.keys())
            for change in changed_inputs(old.get(name), new.get(name), f"{path}.{name}" if path else name)
        ]
    before, after = json.dumps(old), json.dumps(new)
    if before == after or (new == NOT_HASHED and old and path.startswith("model.")):
        return []
    return [f"{path} ({before} -> {after})" if max(len(before), len(after)) <= 30 else path]
