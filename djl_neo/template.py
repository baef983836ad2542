"""Writes a template's serving.properties into a folder, with the user's options in it (`djl-neo init`)."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from djl_neo.errors import InputError
from djl_neo.settings.properties import PROPERTIES_FILE, format_properties

TEMPLATES = {path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.properties"))}
DEFAULT_TEMPLATE = "vllm-fp8"


def init(folder: Path, template: str, overrides: Mapping[str, str]) -> Path:
    """An option takes the place of the template's line for it, under any of its names. An empty one removes it."""
    from djl_neo.settings.sources import command_lines, fields_of, load_settings

    file = folder / PROPERTIES_FILE
    if os.path.lexists(file):
        raise InputError(f"{file} exists already; edit it, or remove it to start from a template")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a folder")
    with tempfile.TemporaryDirectory() as empty:  # refuses wrong names and values before anything is written
        load_settings(str(folder) if folder.exists() else empty, overrides)

    changes = command_lines(overrides, folder)
    if (folder / "config.json").exists():
        changes.setdefault("option.model_id", "")
    fields = {key: fields_of(key, value) for key, value in changes.items()}
    pending = {key: value for key, value in changes.items() if value}
    heading, _, body = TEMPLATES[template].read_text(encoding="ascii").partition("engine=")
    is_as_headed = not any({"quantize", "runtime"} & each for each in fields.values())
    text = heading if is_as_headed else ""
    for line in f"engine={body}".splitlines(keepends=True):
        key, _, value = line.strip().partition("=")
        if replacing := [other for other in changes if fields[other] & fields_of(key, value)]:
            line = format_properties({other: pending.pop(other) for other in replacing if other in pending})
        text += line
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(text + ("\n" + format_properties(pending) if pending else ""), encoding="ascii")
    return file
