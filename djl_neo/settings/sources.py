"""Gathers settings from the file, the environment, the command line and the server, and decides which one wins.

Each source is read into a `Layer`, and the layers are merged from the weakest to the strongest.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from djl_neo.errors import InputError
from djl_neo.model.source import HUB_ID, ModelSource
from djl_neo.settings import names, readers
from djl_neo.settings.model_py import users_code
from djl_neo.settings.names import PREFIX
from djl_neo.settings.options import Options, Written, parse_options, split_list
from djl_neo.settings.properties import PROPERTIES_FILE, read_file

COMMAND_LINE = "the command line"

_SECRET_NAME = re.compile(r"(^|[._])(token|(api|access)?key|auth|authorization|env|headers)([._]|$)", re.IGNORECASE)
_PASSWORD_NAME = re.compile(r"secret|passw|credential", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/\s]+@|\bhf_\w{20}|\bA[KS]IA\w{16}|(?i:token|secret|password|signature|key)\W?[=:]")
_SWITCH_OR_COUNT = re.compile(r"true|false|\d{1,6}", re.IGNORECASE)

_SPECIAL_KEYS = {"entrypoint": PREFIX + "entryPoint", "engine": "engine"}
# The server falls back on these variables. The images preset these values, so only another value counts as set.
_IMAGE_VARIABLES = {"TENSOR_PARALLEL_DEGREE": "max", "PIPELINE_PARALLEL_DEGREE": "1"}
# What the server fills in for an unset option. They are ignored, or its cache keys would differ from `build`'s.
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


Layer = dict[str, Line]  # by key, as serving.properties would spell it


@dataclass(frozen=True)
class Settings:
    options: Options
    home: Path | None  # the folder of serving.properties and the base of relative paths; None for a bare Hub id
    location: str  # of the weights: a folder, a Hub id, or an address that only the server can fetch
    written: Mapping[str, Written]  # by field of Options; a field that is absent here has its default
    properties: Mapping[str, str]  # every effective key in the file's spelling, less secrets from the environment
    passthrough: Mapping[str, str]  # those of them that still apply once the model is built
    warnings: tuple[str, ...] = ()
    unread_lines: tuple[str, ...] = ()  # errors about unknown keys; only warnings for an already built deployment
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
        if not os.path.isdir(self.location) and not HUB_ID.fullmatch(self.location):
            raise InputError(f"{self.spell('model_id')} is neither a folder nor a Hub id; correct the path.")
        return ModelSource(self.location, self.options.revision, self.options.trust_remote_code)

    def changed(self, options: Mapping[str, str], where: str) -> "Settings":
        """A copy with other values for some fields of Options."""
        if not options:
            return self
        written = {**self.written, **{name: Written(name, text, where, text) for name, text in options.items()}}
        return replace(self, options=parse_options(written), written=written)

    def spell(self, field: str) -> str:
        """An option as a message should name it: in the user's own spelling, if they wrote it."""
        return str(self.written.get(field, PREFIX + field))


def load_settings(model: str, overrides: Mapping[str, str] | None = None, environment_wins: bool = False) -> Settings:
    """Settings for a folder or a Hub id. `overrides` beat everything; the environment wins only in a Neo job."""
    model = str(model)
    home = _find_home(model)
    (file, warnings), environment = _file_layer(home), _environment_layer()
    stack = [_image_layer(), *((file, environment) if environment_wins else (environment, file))]
    if home is None:
        stack.append({PREFIX + "model_id": Line(model, COMMAND_LINE)})
    stack.append(_command_layer(overrides or {}, home))
    return _with_hf_model_id(replace(_merge(stack, home, warnings), neo_job=environment_wins))


def _with_hf_model_id(settings: Settings) -> Settings:
    """Takes the model from HF_MODEL_ID if the folder neither names nor holds one. Warns in either case."""
    named, home = os.environ.get("HF_MODEL_ID", "").strip(), settings.home
    if not named or home is None or _locate(named, None) in (str(home), settings.location):
        return settings
    advice = "DJL Serving loads it as a model of its own, under the OPTION_ variables and not this folder's file"
    if settings.options.model_id or (home / "config.json").exists():
        return replace(settings, warnings=(*settings.warnings, f"HF_MODEL_ID names a second model: {advice}."))
    written = {**settings.written, "model_id": Written("model_id", named, "from HF_MODEL_ID", named)}
    warning = f"The model is that of HF_MODEL_ID, but {advice}; set option.model_id instead."
    return replace(settings, location=_locate(named, None), written=written, warnings=(*settings.warnings, warning))


def settings_from_server(properties: Mapping[str, Any]) -> Settings:
    """Settings for the handler's init call: those of `load_settings`, and what only the server knows."""
    home = Path(os.path.abspath(properties["model_dir"]))
    file, warnings = _file_layer(home)
    stack = [_image_layer(), _environment_layer(), file]
    settings = _merge([*stack, _server_layer(properties, stack)], home, warnings)
    # The server replaces model_id when it downloads from S3, and when its own engine build ran.
    model_id = names.unquote(_repair_utf8(str(properties.get("model_id") or "")))
    degree = str(properties.get("tensor_parallel_degree")).strip()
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
    if not HUB_ID.fullmatch(model):
        raise InputError(f"{model!r} is neither a folder nor a Hub id such as Qwen/Qwen3-8B; correct the path.")
    return None


def _locate(model_id: str, home: Path | None) -> str:
    folder = os.path.abspath(os.path.join(home or "", os.path.expanduser(model_id)))
    return folder if os.path.isdir(folder) else model_id


def _file_layer(home: Path | None) -> tuple[Layer, list[str]]:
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


def _environment_layer() -> Layer:
    layer = {}
    for variable, value in sorted(os.environ.items()):
        if variable.startswith("OPTION_") and value:
            name = variable.removeprefix("OPTION_")
            name = name.lower() if name == name.upper() else name
            layer[_SPECIAL_KEYS.get(name, PREFIX + name)] = Line(value, f"from {variable}", _is_secret(name, value))
    return layer


def _image_layer() -> Layer:
    return {
        PREFIX + variable.lower(): Line(os.environ[variable], f"from {variable}")
        for variable, preset in _IMAGE_VARIABLES.items()
        if os.environ.get(variable, "").strip().lower() not in ("", preset)
    }


def command_lines(overrides: Mapping[str, str], home: Path | None) -> dict[str, str]:
    """Options from the command line, as the lines of a serving.properties in `home`."""
    return {key: line.value for key, line in _command_layer(overrides, home).items()}


def fields_of(key: str, value: str) -> set[str]:
    """The fields of Options that a line sets, or else its key."""
    return set(_read_layer({key: Line(value, COMMAND_LINE)})) or {key}


def _command_layer(overrides: Mapping[str, str], home: Path | None) -> Layer:
    layer = {}
    for key, value in overrides.items():
        name, value = key.strip().removeprefix(PREFIX), str(value)
        # A path on the command line is relative to the working folder, unless it exists beside serving.properties.
        if name in _PATH_OPTIONS and value and value.isprintable() and "://" not in value:
            path = os.path.expanduser(value)
            beside = home is not None and os.path.exists(home / path)
            if not beside and (os.path.exists(path) or name == "build_cache_dir"):
                value = os.path.abspath(path)
        layer[_SPECIAL_KEYS.get(name, PREFIX + name)] = Line(value, COMMAND_LINE)
    return layer


def _server_layer(properties: Mapping[str, Any], others: list[Layer]) -> Layer:
    """The options in the server's dictionary that no other layer explains, as when a workflow sets one.

    That dictionary has lost the prefixes, gained the server's defaults and garbled any UTF-8, so it is the last
    place to look. Its degree and its model_id are skipped, since the server computes them.
    """
    known = {key.removeprefix(PREFIX): line.value.strip() for layer in others for key, line in layer.items()}
    layer = {}
    for name in sorted(properties.keys() & (names.OURS | names.TRTLLM_ONLY) - {"tensor_parallel_degree", "model_id"}):
        value = str(properties[name]).strip()
        explained = name in known and (names.unquote(value) == names.unquote(known[name]) or not value.isascii())
        if properties[name] is not None and not explained and value not in _SERVER_DEFAULTS.get(name, ()):
            layer[PREFIX + name] = Line(_repair_utf8(value), "the server", _is_secret(name, value))
    return layer


def _repair_utf8(value: str) -> str:
    """Undoes the server's reading of a UTF-8 file as Latin-1."""
    try:
        return value.encode("latin-1").decode("utf-8")
    except UnicodeError:
        return value


def _is_secret(name: str, value: str) -> bool:
    by_name = _SECRET_NAME.search(name) and not _SWITCH_OR_COUNT.fullmatch(value.strip())
    return bool(_SECRET_VALUE.search(value) or (name not in names.OURS and (by_name or _PASSWORD_NAME.search(name))))


def _merge(stack: Iterable[Layer], home: Path | None, file_warnings: list[str]) -> Settings:
    """Later layers win, whichever of an option's names each of them uses."""
    written: dict[str, Written] = {}
    others: Layer = {}
    warnings = list(file_warnings)
    for layer in stack:
        fields = _read_layer(layer)
        if "quantize" in fields:
            # quant_algo sets several fields. Once its method is overridden, the others must go too.
            written = {field: given for field, given in written.items() if given.name != "quant_algo"}
        written |= fields
        for key, line in layer.items():
            if key.removeprefix(PREFIX) not in names.OURS:
                others[names.RENAMED.get(key, key)] = line
            if problem := names.name_problem(key):
                warnings.append(f"{key} ({line.where}) {problem}")
    unread_lines = []
    for line, problem in _unread(others, home):
        if line.where.startswith(PROPERTIES_FILE):
            unread_lines.append(problem)
        elif not line.secret:  # a credential is more likely for somebody else, who takes it from the environment
            raise InputError(problem)
        warnings.append(problem)
    written = {field: given for field, given in written.items() if given.value}
    options = parse_options(written)

    passthrough = {key: names.as_handlers_read(key, line.value) for key, line in others.items() if not line.secret}
    ours = {}
    for field, given in written.items():
        if field in names.SHARED_WITH_LMI:
            value = getattr(options, field)
            name = given.name if given.name in names.VLLM_LIMITS else field
            passthrough[PREFIX + name] = "max" if value is None else str(value).lower()
        elif not given.secret:
            ours[PREFIX + field] = given.value
    location = _locate(options.model_id, home) if options.model_id else str(home)
    return Settings(
        options, home, location, written, passthrough | ours, passthrough, tuple(warnings), tuple(unread_lines)
    )


def _unread(others: Layer, home: Path | None) -> Iterator[tuple[Line, str]]:
    """The lines with unknown keys, each with its message. A value is never shown, since it may be a secret."""
    values = {key.removeprefix(PREFIX): names.unquote(line.value) for key, line in others.items()}
    listed = {name.removeprefix(PREFIX) for name in split_list(values.get(names.PASS_THROUGH, ""))}
    for key, line in others.items():
        name = key.removeprefix(PREFIX)
        if not line.value.strip() or name in listed or names.is_known(key):
            continue
        if not readers.users_code_names(name, users_code(home, values.get("entryPoint", ""))):
            shown = key[:200] if key.isprintable() else repr(key[:200])
            nobody = "is not an option that djl_neo, DJL Serving or a runtime reads"
            yield line, f"{shown} ({line.where}) {nobody}; {names.remedy_for_unknown(key)}"


def _read_layer(layer: Layer) -> dict[str, Written]:
    fields: dict[str, Written] = {}
    for key, line in layer.items():
        # The server drops the prefix before a handler sees a key, so a key without it counts as well.
        name, text = key.removeprefix(PREFIX), names.unquote(line.value)
        if name not in names.OURS:
            continue
        for field, given in names.translate(Written(name, text, line.where, text, line.secret)).items():
            earlier = fields.get(field)
            if earlier is None or not earlier.value:
                fields[field] = given
            elif given.value and parse_options({field: earlier}) != parse_options({field: given}):
                raise InputError(f"{earlier} and {given} disagree about option.{field}; remove one of them.")
    return fields
