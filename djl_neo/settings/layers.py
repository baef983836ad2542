"""Each place where settings are written, read into one form: lines by their key in the file's spelling."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from djl_neo.settings import names
from djl_neo.settings.names import PREFIX
from djl_neo.settings.properties import PROPERTIES_FILE, read_file

COMMAND_LINE = "the command line"

_SECRET_NAME = re.compile(r"(^|[._])(token|(api|access)?key|auth|authorization|env|headers)([._]|$)", re.IGNORECASE)
_PASSWORD_NAME = re.compile(r"secret|passw|credential", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/\s]+@|\bhf_\w{20}|\bA[KS]IA\w{16}|(?i:token|secret|password|signature|key)\W?[=:]")
_SWITCH_OR_COUNT = re.compile(r"true|false|\d{1,6}", re.IGNORECASE)

_SPECIAL_KEYS = {"entrypoint": PREFIX + "entryPoint", "engine": "engine"}
# The server falls back on these. The images set them to these values, which are therefore not the user's word.
_IMAGE_VARIABLES = {"TENSOR_PARALLEL_DEGREE": "max", "PIPELINE_PARALLEL_DEGREE": "1"}
# What the server fills in for an option that nobody set. Taking these would give it other cache keys than `build`.
_SERVER_DEFAULTS = {
    "max_rolling_batch_size": ("32", "256"),
    "max_num_tokens": ("16384",),
    "pipeline_parallel_degree": ("1",),
}
_PATH_OPTIONS = ("calib_dataset", "eval_dataset", "model_id", "build_cache_dir")


class Line(NamedTuple):
    value: str
    where: str
    secret: bool = False  # must reach neither a file nor the log


Layer = dict[str, Line]


def file_layer(home: Path | None) -> tuple[Layer, list[str]]:
    """serving.properties, if there is one, and a warning for each thing in it that the server would misread."""
    if home is None or not os.path.lexists(home / PROPERTIES_FILE):
        return {}, []
    entries, encoding = read_file(home / PROPERTIES_FILE)
    layer, warnings = {}, []
    spoils_first_key = encoding == "utf-8-sig" and entries and entries[0].line == 1
    if encoding in ("utf-16", "latin-1") or spoils_first_key:
        warnings.append(
            f"DJL Serving will misread {PROPERTIES_FILE} as it is encoded ({encoding}); save it as UTF-8 without a "
            "byte-order mark."
        )
    for key, value, number in entries:
        where = f"{PROPERTIES_FILE} line {number}"
        if key.removeprefix(PREFIX) in names.PASSED_ON and value != names.unquote(value):
            warnings.append(f"{key} ({where}) has quotes or trailing spaces, which DJL Serving keeps; remove them.")
            value = names.unquote(value)
        layer[key] = Line(value, where)
    return layer, warnings


def environment_layer() -> Layer:
    layer = {}
    for variable, value in sorted(os.environ.items()):
        if variable.startswith("OPTION_") and value:
            name = variable.removeprefix("OPTION_")
            name = name.lower() if name == name.upper() else name
            layer[_SPECIAL_KEYS.get(name, PREFIX + name)] = Line(value, f"from {variable}", _is_secret(name, value))
    return layer


def image_layer() -> Layer:
    return {
        PREFIX + variable.lower(): Line(os.environ[variable], f"from {variable}")
        for variable, preset in _IMAGE_VARIABLES.items()
        if os.environ.get(variable, "").strip().lower() not in ("", preset)
    }


def command_layer(overrides: Mapping[str, str], home: Path | None) -> Layer:
    layer = {}
    for key, value in overrides.items():
        name, value = key.strip().removeprefix(PREFIX), str(value)
        # A path typed in a shell means what it means there, unless it names something beside serving.properties.
        if name in _PATH_OPTIONS and value and value.isprintable() and "://" not in value:
            path = os.path.expanduser(value)
            beside = home is not None and os.path.exists(home / path)
            if not beside and (os.path.exists(path) or name == "build_cache_dir"):
                value = os.path.abspath(path)
        layer[_SPECIAL_KEYS.get(name, PREFIX + name)] = Line(value, COMMAND_LINE)
    return layer


def server_layer(properties: Mapping[str, Any], others: list[Layer]) -> Layer:
    """What the server's dictionary says that the other layers do not explain, as when a workflow sets an option.

    That dictionary has lost the prefixes, gained the server's defaults and garbled any UTF-8, so it is the last
    place to look. Its degree and its model_id are the server's own findings, and not the user's words.
    """
    known = {key.removeprefix(PREFIX): line.value.strip() for layer in others for key, line in layer.items()}
    layer = {}
    for name in sorted(properties.keys() & (names.OURS | names.TRTLLM_ONLY) - {"tensor_parallel_degree", "model_id"}):
        value = str(properties[name]).strip()
        explained = name in known and (names.unquote(value) == names.unquote(known[name]) or not value.isascii())
        if properties[name] is not None and not explained and value not in _SERVER_DEFAULTS.get(name, ()):
            layer[PREFIX + name] = Line(repair_utf8(value), "the server", _is_secret(name, value))
    return layer


def repair_utf8(value: str) -> str:
    """Undoes the server's reading of a UTF-8 file as Latin-1."""
    try:
        return value.encode("latin-1").decode("utf-8")
    except UnicodeError:
        return value


def _is_secret(name: str, value: str) -> bool:
    by_name = _SECRET_NAME.search(name) and not _SWITCH_OR_COUNT.fullmatch(value.strip())
    return bool(_SECRET_VALUE.search(value) or (name not in names.OURS and (by_name or _PASSWORD_NAME.search(name))))
