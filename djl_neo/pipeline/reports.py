"""Assembles the reports of checkpoints and deployments. They name the user's text by digest, and never quote it."""

import re
import shlex
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

from djl_neo.host.packages import release_of
from djl_neo.pipeline.marker import Marker
from djl_neo.planning.budget import as_built
from djl_neo.planning.estimates import bits_per_weight, format_shares
from djl_neo.report import Report
from djl_neo.report.files import FORMAT_VERSION, plain
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.version import __version__

# Beyond the keys that every report has.
CARRIED_TOO = (
    "evaluation",
    "device",
    "note",
    "notes",
    "starved_experts",
    "quality_limits",
    "bits_per_weight",
    "formats",
    "budget",
    "provenance",
    "edited",
    "rounded_queries",
)
FAR_LONGER = 8  # times the scored length


def measured_report(plan: Plan, calibration: dict[str, Any] | None, evaluation: str, result: dict[str, Any]) -> Report:
    """For a checkpoint that we have just made. `result` is the quantizer's."""
    report = _header(plan) | {"calibration": calibration} | result
    built = as_built(plan, result.get("budget", ()))
    report |= {"bits_per_weight": bits_per_weight(built), "formats": format_shares(built)}
    return _with_evaluation(report, plan, evaluation)


def rescored_report(
    report: Report, plan: Plan, quality: dict[str, Any] | None, evaluation: str, held_out_first: int, notes: list[str]
) -> Report:
    kept = {name: value for name, value in report.items() if name not in ("note", "evaluation")}
    if notes:
        kept["notes"] = list(dict.fromkeys([*report.get("notes", ()), *notes]))
    return _with_evaluation(kept | {"quality": quality, "held_out_first": held_out_first}, plan, evaluation)


def _with_evaluation(report: Report, plan: Plan, evaluation: str) -> Report:
    if report["quality"] is None:
        turned_off = plan.calib_config.eval_size == 0
        report["note"] = f"Quality went unmeasured: {'option.eval_size is 0' if turned_off else 'too little text'}."
    else:
        report["evaluation"] = evaluation
        if plan.scheme and plan.scheme.rounds_queries:
            report["rounded_queries"] = True
    return plain(report | {"provenance": provenance(plan)})


def layer_names(plan: Plan) -> list[tuple[str, int]]:
    """Of each layer that text passes through: its list and its number there, such as ("layers", 3)."""
    paths = (layer.prefix or next(iter(layer.shapes), "") for layer in plan.config.shape.layers)
    matches = (re.search(r"(\w+)\.(\d+)\.", path) for path in paths)
    return [(match[1], int(match[2])) if match else ("layers", place) for place, match in enumerate(matches)]


def with_layer_numbers(report: Report, plan: Plan) -> Report:
    """Scoring lists the layers that it ran. A report gives them the model's own numbers, which may have gaps."""
    quality, names = report["quality"], layer_names(plan)
    if not quality or len(quality["layers"]) != len(names):
        return report
    numbers = {row["layer"]: number for row, (_, number) in zip(quality["layers"], names, strict=True)}
    layers = [row | {"layer": numbers[row["layer"]]} for row in quality["layers"]]
    worst = [numbers[layer] for layer in quality["worst_layers"]]
    return report | {"quality": quality | {"layers": layers, "worst_layers": worst}}


def source_report(plan: Plan, carried: Report | None, size_bytes: int) -> Report:
    """For weights that we take as they are. A checkpoint of ours brings its own measurements along."""
    report = _header(plan) | {"size_bytes": size_bytes}
    if plan.prequantized:
        report["prequantized"] = True
    if not plan.has_checkpoint:
        maker = f"{BACKENDS[plan.runtime].title}'s own quantizer (option.quantizer)"
        report["note"] = f"Quality went unmeasured: {maker} made this model."
    elif carried:
        report |= {name: value for name, value in carried.items() if name in report or name in CARRIED_TOO}
    elif plan.prequantized:
        report["note"] = "Quality went unmeasured: the model came already quantized, without its original."
    return plain(report)


def deployment_report(checkpoint_report: Report, plan: Plan, marker: Marker) -> Report:
    report: Report = checkpoint_report | {
        "runtime": plan.runtime,
        "valid_tensor_parallel_degrees": plan.valid_tensor_parallel_degrees,
        "deployment_seconds": marker.seconds,
    }
    if report["seconds"] is None:  # laying it out was the whole build
        report |= {"seconds": marker.seconds, "peak_memory_bytes": marker.peak_memory_bytes}
    if marker.calibration:
        report["calibration"] = marker.calibration
    if made := report.get("provenance") or marker.provenance:
        report["provenance"] = made | {"versions": made["versions"] | marker.runtime_version}
    positions, context = (report["quality"] or {}).get("positions"), plan.limits.max_seq_len
    if positions and context >= FAR_LONGER * positions[-1]["end"]:
        report["notes"] = [
            *report.get("notes", ()),
            f"The endpoint takes {context:,} tokens, and the loss was measured on the first {positions[-1]['end']:,}. "
            "Longer requests in the data, or for plain text a higher option.calib_max_seq_length, measure further.",
        ]
    return plain(report)


def _header(plan: Plan) -> Report:
    return {
        "format_version": FORMAT_VERSION,
        "method": plan.method,
        "model": {"architecture": plan.config.architecture_name, "layers": plan.config.layers},
        "settings": _settings(plan),
        "calibration": None,
        "quality": None,
        "size_bytes": None,
        "seconds": None,
        "peak_memory_bytes": None,
    }


def _settings(plan: Plan) -> dict[str, Any]:
    recipe = plan.any_recipe
    scheme = recipe.scheme if recipe else plan.scheme
    settings = {"dtype": plan.dtype, **(asdict(scheme) if scheme else {})}
    if recipe:
        settings |= {"smoothing": recipe.smoothing, "exclude_modules": recipe.exclude}
    if plan.recipe:
        settings["rounding"] = plan.recipe.rounding
    if plan.recipe and (budget := plan.recipe.budget):
        settings |= {"bits_per_weight": budget.bits, "wider_format": budget.wider.weights if budget.wider else "none"}
    settings |= {f"{role}_format": scheme.weights for role, scheme in plan.tables.items()}
    if plan.recipe and plan.recipe.overrides:
        settings["module_formats"] = [
            f"{glob}:{other.weights if other else 'none'}" for glob, other in plan.recipe.overrides
        ]
    return settings


def provenance(plan: Plan) -> dict[str, Any]:
    """Which model was built, when, with which versions, and the command that repeats it. It holds no path."""
    folder, local = plan.source.without_weights(), plan.source.local
    # The Hub's cache names a folder after its commit, under `models--OWNER--NAME/snapshots`.
    from_hub = folder.parent.name == "snapshots"
    cached_as = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    name = (cached_as if from_hub else folder.absolute().name) if local else plan.source.location
    revision = folder.name if from_hub else None
    options = {**plan.build.command_options, **({"revision": revision} if revision else {})}
    flags = [part for option, value in sorted(options.items()) for part in ("-o", f"{option}={value}")]
    return {
        "model_id": name,
        "revision": revision,
        "date": datetime.now(timezone.utc).date().isoformat(),
        "versions": {"djl_neo": __version__} | {package: release_of(package) for package in ("torch", "transformers")},
        "command": shlex.join(["djl-neo", "build", name, *flags]),
    }


def runtime_version(plan: Plan) -> dict[str, str | None]:
    package = BACKENDS[plan.runtime].package
    return {package: release_of(package)} if package else {}
