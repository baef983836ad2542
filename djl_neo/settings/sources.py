"""Gathers settings from the file, the environment, the command line and the server, and decides which one wins."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from djl_neo.errors import InputError
from djl_neo.model.source import ModelSource
from djl_neo.settings import names
from djl_neo.settings.options import Options, Written, parse_options
from djl_neo.settings.properties import PROPERTIES_FILE, read_entries

PREFIX = "option."

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SECRET_NAME = re.compile(r"(^|[._])(token|key|apikey|auth|env|headers)$|secret|passw|credential|authoriz", re.I)
_SECRET_VALUE = re.compile(
    r"://[^/\s]+@|\bhf_\w{20}|\bA[KS]IA\w{16}|(token|secret|password|signature|key)\W?[=:]", re.I
)
_VARIABLES = {
    "OPTION_ENTRYPOINT": "option.entryPoint",
    "OPTION_ENGINE": "engine",
}
# The server falls back on these. The images set them to the second value, which is therefore not the user's word.
_IMAGE_VARIABLES = {"TENSOR_PARALLEL_DEGREE": "max", "PIPELINE_PARALLEL_DEGREE": "1"}
# What the server fills in for an option that nobody set. Taking these would give it other cache keys than `build`.
_SERVER_DEFAULTS = {"max_rolling_batch_size": ("32", "256"), "max_num_tokens": ("16384",)}


class _Line(NamedTuple):
    value: str
    where: str
    private: bool = False


_Layer = dict[str, _Line]  # by key in the file's spelling


@dataclass(frozen=True)
class Settings:
    options: Options
    home: Path | None  # the folder of serving.properties and the base of relative paths; None for a bare Hub id
    location: str  # of the weights: a folder, a Hub id, or an address that only the server can fetch
    written: Mapping[str, Written]  # by field of Options; a field that is absent here has its default
    properties: Mapping[str, str]  # every effective key in the file's spelling, less secrets from the environment
    passthrough: Mapping[str, str]  # those of them that still apply once the model is built
    warnings: tuple[str, ...] = ()
    neo_job: bool = False
    under_server: bool = False
    server_degree: int | None = None  # how many GPUs the server gave each stage of this worker

    @cached_property
    def source(self) -> ModelSource:
        if "://" in self.location:
            raise InputError(
                f"{self.spell('model_id')} is an address that only DJL Serving downloads; "
                "copy the model to a folder and pass -o model_id=FOLDER."
            )
        if not os.path.isdir(self.location) and not _HUB_ID.fullmatch(self.location):
            raise InputError(f"{self.spell('model_id')} is neither a folder nor a Hub id; correct the path.")
        return ModelSource(self.location, self.options.revision, self.options.trust_remote_code)

    def spell(self, field: str) -> str:
        """An option as a message should name it: in the user's own spelling, if they wrote it."""
        return str(self.written.get(field, PREFIX + field))


def load_settings(model: str, overrides: Mapping[str, str] | None = None, environment_wins: bool = False) -> Settings:
    """Settings for a folder or a Hub id. `overrides` beat everything; the environment wins only in a Neo job."""
    model = str(model)
    home = _find_home(model)
    file, environment = _file_layer(home), _environment_layer()
    layers = [file, environment] if environment_wins else [environment, file]
    if home is None:
        layers.append({PREFIX + "model_id": _Line(model, "the command line")})
    layers.append(_command_layer(overrides or {}, home))
    return replace(_merge([_image_layer(), *layers], home), neo_job=environment_wins)


def settings_from_server(properties: Mapping[str, Any]) -> Settings:
    """Settings for the handler's init call.

    The server's dictionary has lost the prefixes, gained the server's defaults and garbled any UTF-8. So we read
    the file and the environment ourselves, and take from the dictionary only what neither of them explains.
    """
    home = Path(properties["model_dir"]).absolute()
    layers = [_image_layer(), _environment_layer(), _file_layer(home)]
    known = {key.removeprefix(PREFIX): line.value.strip() for layer in layers for key, line in layer.items()}
    received = {name: _repair_utf8(str(value)).strip() for name, value in properties.items() if value is not None}
    degree = received.pop("tensor_parallel_degree", "")
    news = {
        name: value
        for name, value in received.items()
        if name in names.OURS | names.TRTLLM_ONLY
        and name != "model_id"
        and value != known.get(name)
        and value not in _SERVER_DEFAULTS.get(name, ())
        and (name, value) != ("pipeline_parallel_degree", "1")
    }
    layers.append({PREFIX + name: _Line(value, "the server", _is_secret(name, value)) for name, value in news.items()})
    settings = _merge(layers, home)
    # The server replaces model_id when it downloads from S3, and when its own engine build ran.
    model_id = names.translate("model_id", received.get("model_id", ""), "the server")["model_id"].value
    return replace(
        settings,
        location=_locate(model_id, home) if model_id else settings.location,
        under_server=True,
        server_degree=int(degree) if degree.isdecimal() else None,
    )


def _find_home(model: str) -> Path | None:
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if model and os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise InputError(f"{model} is a file; name the folder that holds {PROPERTIES_FILE} or the weights.")
    if not _HUB_ID.fullmatch(model):
        raise InputError(f"{model!r} is neither a folder nor a Hub id such as Qwen/Qwen3-8B; correct the path.")
    return None


def _locate(model_id: str, home: Path | None) -> str:
    folder = os.path.abspath(os.path.join(home or "", os.path.expanduser(model_id)))
    return folder if os.path.isdir(folder) else model_id


def _file_layer(home: Path | None) -> _Layer:
    if home is None or not os.path.lexists(home / PROPERTIES_FILE):
        return {}
    entries = read_entries(home / PROPERTIES_FILE)
    return {entry.key: _Line(entry.value, f"{PROPERTIES_FILE} line {entry.line}") for entry in entries}


def _environment_layer() -> _Layer:
    layer = {}
    for variable, value in sorted(os.environ.items()):
        if variable.startswith("OPTION_") and value:
            name = variable.removeprefix("OPTION_")
            key = _VARIABLES.get(variable, PREFIX + (name.lower() if name == name.upper() else name))
            layer[key] = _Line(value, f"from {variable}", _is_secret(key, value))
    return layer


def _image_layer() -> _Layer:
    return {
        PREFIX + variable.lower(): _Line(os.environ[variable], f"from {variable}")
        for variable, preset in _IMAGE_VARIABLES.items()
        if os.environ.get(variable, "").strip().lower() not in ("", preset)
    }


def _command_layer(overrides: Mapping[str, str], home: Path | None) -> _Layer:
    layer = {}
    for key, value in overrides.items():
        name, value = key.strip().removeprefix(PREFIX), str(value)
        # A path typed in a shell means what it means there, unless it names something beside serving.properties.
        if name in ("calib_dataset", "eval_dataset", "model_id", "build_cache_dir") and value and "://" not in value:
            path = os.path.expanduser(value)
            beside = home is not None and os.path.exists(home / path)
            if not beside and (os.path.exists(path) or name == "build_cache_dir"):
                value = os.path.abspath(path)
        layer[name if name == "engine" else PREFIX + name] = _Line(value, "the command line")
    return layer


def _merge(layers: Iterable[_Layer], home: Path | None) -> Settings:
    """Later layers win, whichever of an option's names each of them uses."""
    written: dict[str, Written] = {}
    others: _Layer = {}
    private: set[str] = set()
    warnings: list[str] = []
    for layer in layers:
        said = _read_layer(layer)
        if "quantize" in said:
            # What a weaker quant_algo implied belongs to the method that was just overruled.
            written = {field: given for field, given in written.items() if given.name != "quant_algo"}
        written |= said
        others |= {key: line for key, line in layer.items() if key.removeprefix(PREFIX) not in names.OURS}
        private |= {line.where for line in layer.values() if line.private}
        warnings += filter(None, (_name_warning(key, line.where) for key, line in layer.items()))
    written = {field: given for field, given in written.items() if given.value}
    options = parse_options(written)

    passthrough = {key: line.value for key, line in others.items() if not line.private}
    ours = {}
    for field, given in written.items():
        if field in names.SHARED_WITH_LMI:
            value = getattr(options, field)
            name = given.name if given.name in names.VLLM_LIMITS else field
            passthrough[PREFIX + name] = "max" if value is None else str(value).lower()
        elif given.where not in private or not _is_secret(given.name, given.text):
            ours[PREFIX + field] = given.value
    location = _locate(options.model_id, home) if options.model_id else str(home)
    return Settings(options, home, location, written, passthrough | ours, passthrough, tuple(warnings))


def _read_layer(layer: _Layer) -> dict[str, Written]:
    said: dict[str, Written] = {}
    for key, line in layer.items():
        # The server drops the prefix before a handler sees a key, so a key without it counts as well.
        name = key.removeprefix(PREFIX)
        if name not in names.OURS:
            continue
        for field, given in names.translate(name, line.value, line.where).items():
            earlier = said.get(field)
            if earlier is None or not earlier.value:
                said[field] = given
            elif given.value and parse_options({field: earlier}) != parse_options({field: given}):
                raise InputError(f"{earlier} and {given} disagree about option.{field}; remove one of them.")
    return said


def _name_warning(key: str, where: str) -> str | None:
    name = key.removeprefix(PREFIX)
    if name in names.OBSOLETE:
        return f"{key} ({where}) has no effect: {names.OBSOLETE[name]}."
    if name in names.OURS and key == name:
        return f"{key} ({where}) lacks its prefix; it was read as {PREFIX}{name}."
    # Keys without the prefix are the server's, so only a mistyped prefix is ours to point out.
    meant = names.near_miss(name.rpartition(".")[2]) if key != name else _without_bad_prefix(key)
    return f"{key} ({where}) is not an option of djl_neo; did you mean {PREFIX}{meant}?" if meant else None


def _without_bad_prefix(key: str) -> str | None:
    name = re.sub(r"^(?:[a-z]+\.|options?_)", "", key.lower())
    return name if name in names.OURS else None


def _is_secret(key: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(key) or _SECRET_VALUE.search(value))


def _repair_utf8(value: str) -> str:
    try:
        return value.encode("latin-1").decode("utf-8")
    except UnicodeError:
        return value
