"""Fills the cache from a list in optimum-neuron's cache-config format (`djl-neo prebuild`).

{"<Hub id or folder>": [{"batch_size": 4, "sequence_length": 4096, "num_cores": 2, "auto_cast_type": "fp16"}]}
"""

from __future__ import annotations

import difflib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from djl_neo import logs, pipeline
from djl_neo.errors import InputError
from djl_neo.pipeline.finished import finished_deployment
from djl_neo.planning.planner import make_plan
from djl_neo.runtimes import LMI_DTYPES
from djl_neo.runtimes.plan import Plan
from djl_neo.settings.names import ALIASES, OURS
from djl_neo.settings.sources import PREFIX, Settings, load_settings

logger = logging.getLogger(__name__)

# A later key beats an earlier one for the same option, as in optimum-neuron.
OPTIONS = {
    "batch_size": "max_rolling_batch_size",
    "sequence_length": "max_seq_len",
    "num_cores": "tensor_parallel_degree",
    "tensor_parallel_size": "tensor_parallel_degree",
    "auto_cast_type": "dtype",
}
KNOWN_KEYS = (*OPTIONS, "task", "instance_type")  # the last names Neuron hardware, and says nothing about a GPU
CAST_TYPES = {**LMI_DTYPES, **{short: short for short in LMI_DTYPES.values()}, "f16": "fp16", "f32": "fp32"}
FORM = '{"MODEL": [{"batch_size": 4, "sequence_length": 4096, "tensor_parallel_size": 1}]}'


@dataclass
class PrebuildItem:
    model: str
    configuration: Any  # as the list gives it
    status: str = "planned"  # or built, cached, refused, failed
    reason: str | None = None
    method: str | None = None
    deployment: str | None = None
    warnings: list[str] = field(default_factory=list)


def prebuild(matrix: Path, overrides: Mapping[str, str], dry_run: bool = False) -> dict[str, Any]:
    """Plans every entry, then builds those that can be. Entries that differ only in shape share one checkpoint."""
    entries = read_matrix(matrix)
    planned = []
    for number, entry in enumerate(entries, 1):
        with _recorded(entry, f"Entry {number} of {len(entries)}"):
            planned.append((number, entry, *_plan(entry, matrix.absolute().parent, overrides)))
    for warning in dict.fromkeys(warning for entry in entries for warning in entry.warnings):
        logger.warning("%s", warning)
    for number, entry, plan, settings in [] if dry_run else planned:
        label = f"Entry {number} of {len(entries)}"
        logger.info("%s: %s %s", label, entry.model, json.dumps(entry.configuration))
        with _recorded(entry, label):
            if finished_deployment(settings):
                build = pipeline.build(settings)
            else:
                build = pipeline.build_plan(plan, settings, must_share=True)
            entry.status = "cached" if all(build.cached.values()) else "built"
            entry.method, entry.deployment = build.report["method"], str(build.deployment)
    return {"entries": [asdict(entry) for entry in entries]}


def read_matrix(path: Path) -> list[PrebuildItem]:
    """An error in the file's structure is raised. One inside a configuration later refuses only that entry."""
    try:
        matrix = json.loads(path.read_bytes(), object_pairs_hook=_merge_repeated)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); name a local JSON file such as {FORM}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); write it as {FORM}") from None
    if not isinstance(matrix, dict) or not matrix or matrix.keys() & OPTIONS.keys():
        raise InputError(f"{path} does not map models to their configurations; write it as {FORM}")
    entries = []
    for model, configurations in matrix.items():
        if isinstance(configurations, dict):
            configurations = [configurations]
        if not isinstance(configurations, list) or not configurations:
            raise InputError(f"{path} gives {model!r} no list of configurations; write it as {FORM}")
        entries += [PrebuildItem(model, configuration) for configuration in configurations]
    return entries


def _merge_repeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` keeps the last of a repeated key, which would drop a model's earlier configurations unnoticed."""
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if isinstance(value, list) and isinstance(merged.get(key), list):
            merged[key] += value
        elif key in merged and merged[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        else:
            merged[key] = value
    return merged


def _plan(entry: PrebuildItem, beside: Path, overrides: Mapping[str, str]) -> tuple[Plan, Settings]:
    shape = _options(entry)
    model = entry.model.strip()
    if model and os.path.isdir(beside / model):
        model = str(beside / model)
    # A fleet's properties may forbid calibrating at startup. This command is where it is meant to happen.
    overrides = {"require_cached": "false"} | {key.removeprefix(PREFIX): value for key, value in overrides.items()}
    cast = shape.get("dtype")
    if cast and load_settings(model, overrides).options.dtype_is_a_format:
        del shape["dtype"]  # dtype=fp8 chooses the method, which a cast type must not change
    rest = {name: value for name, value in overrides.items() if ALIASES.get(name, name) not in shape}
    settings = load_settings(model, rest | shape)
    listed = {name: replace(settings.written[name], where="the prebuild list") for name in shape}
    settings = replace(settings, written={**settings.written, **listed})
    plan = make_plan(settings)
    if cast and cast != LMI_DTYPES[plan.dtype]:
        entry.warnings.append(f"auto_cast_type {cast} has no effect: with option.dtype=fp8 the rest stays {plan.dtype}")
    entry.method = plan.method
    entry.warnings += plan.warnings
    return plan, settings


def _options(entry: PrebuildItem) -> dict[str, str]:
    if not isinstance(entry.configuration, dict):
        raise InputError(f"A configuration must be an object, as in {FORM}")
    given = {key: value for key, value in entry.configuration.items() if value is not None}
    for key in sorted(given.keys() - {*KNOWN_KEYS}):
        if meant := difflib.get_close_matches(key.strip().lower(), KNOWN_KEYS, n=1, cutoff=0.75):
            raise InputError(f"{key!r} is not a key of this list; did you mean {meant[0]}?")
        if key.removeprefix(PREFIX) in OURS:
            raise InputError(f"{key!r} is an option, not a key of this list; put it in serving.properties or -o")
        entry.warnings.append(f"{key!r} is not a key of this list, and was ignored")
    if given.get("task", "text-generation") != "text-generation":
        raise InputError(
            f"task {given['task']!r} cannot be built: djl_neo serves text-generation only; remove the entry"
        )
    options = {option: _value(key, given[key]) for key, option in OPTIONS.items() if key in given}
    if "num_cores" in given and _value("num_cores", given["num_cores"]) != options["tensor_parallel_degree"]:
        entry.warnings.append("num_cores and tensor_parallel_size disagree, and tensor_parallel_size was taken")
    return options


def _value(key: str, value: Any) -> str:
    text = str(value).strip().lower()
    if key == "auto_cast_type":
        if text not in CAST_TYPES:
            raise InputError(f"auto_cast_type {json.dumps(value)} is not valid: it must be fp16, bf16 or fp32")
        return CAST_TYPES[text]
    if isinstance(value, float) and value.is_integer():  # as a spreadsheet or pandas writes it
        text = str(int(value))
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"{key} {json.dumps(value)} is not valid: it must be a whole number from 1")
    return str(int(text))


@contextmanager
def _recorded(entry: PrebuildItem, label: str) -> Iterator[None]:
    """A failure becomes the entry's status, and the others go on."""
    try:
        yield
    except Exception as error:
        entry.status = "refused" if isinstance(error, InputError) else "failed"
        entry.reason = logs.one_line(error)
        traceback = None if logs.is_explained(error) else error
        logger.warning("%s, %s, %s: %s", label, entry.model, entry.status, entry.reason, exc_info=traceback)
