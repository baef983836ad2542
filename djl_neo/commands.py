"""Implements the commands. Each function's docstring is its help text.

Each imports what it needs itself: `check` must stay quick, and `neo` must report even a failed import.
"""

from __future__ import annotations

import json
import logging
import os
import shlex
from argparse import Namespace
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from djl_neo.errors import InputError
from djl_neo.report import figures

if TYPE_CHECKING:
    from djl_neo.settings.sources import Settings
    from djl_neo.store.cache import Cache
    from djl_neo.store.maintenance import Stored

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]  # for --json
    text: str
    status: int = 0
    error: str = ""  # the log's last line


def run(arguments: Namespace) -> Result | None:
    """Under torchrun, rank 0 runs the command. The others help it to calibrate and have no result."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return arguments.run(arguments)
    from djl_neo.quantize import workers

    if workers.is_worker():
        workers.assist()
        return None
    with workers.leading():
        return arguments.run(arguments)


def init(arguments: Namespace) -> Result:
    """Write a template's serving.properties into a folder."""
    from djl_neo.template import init

    file = init(arguments.folder, arguments.template, dict(arguments.overrides))
    return Result({"file": str(file.absolute()), "template": arguments.template}, f"Wrote {file}")


def plan(arguments: Namespace) -> Result:
    """List the instance types, methods and degrees that hold your context and concurrency."""
    from djl_neo.sizing import find_plans, summary

    found = find_plans(arguments.model, dict(arguments.overrides))
    for warning in found["warnings"]:
        logger.warning("%s", warning)
    return Result(found, summary(found))


def check(arguments: Namespace) -> Result:
    """Show the plan, from config.json alone."""
    from djl_neo.pipeline.finished import finished_deployment
    from djl_neo.pipeline.forecast import start_warnings
    from djl_neo.planning.checks import check_disk
    from djl_neo.planning.planner import make_plan
    from djl_neo.planning.summary import as_text, describe
    from djl_neo.planning.target import spell_target
    from djl_neo.store.cache import Cache
    from djl_neo.store.location import locate

    if not arguments.model:
        raise InputError("check needs a MODEL, or HF_MODEL_ID in the environment")
    settings = _settings(arguments)
    if folder := finished_deployment(settings):
        return _describe_deployment(folder, settings)
    plan, cache = make_plan(settings), Cache(locate(settings.options.build_cache_dir, settings.home))
    if not spell_target(settings):  # or the build may run on that host, with that host's disk
        check_disk(plan, cache.local.folder)
    plan = replace(plan, warnings=(*plan.warnings, *start_warnings(plan, cache)))
    for warning in plan.warnings:
        logger.warning("%s", warning)
    return Result(describe(plan), as_text(plan))


def build(arguments: Namespace) -> Result:
    """Do the startup build ahead of time."""
    from djl_neo import pipeline
    from djl_neo.report.files import REPORT_HTML

    built = pipeline.build(_settings(arguments), arguments.output, engine=not arguments.no_engine)
    report = built.report
    rows = [
        ["method", f"{report['method']}, {figures.size(report['size_bytes'])}"],
        *_quality_rows(report),
        ["checkpoint", f"{built.checkpoint}"],
        ["deployment", f"{built.deployment}"],
        ["report", f"{built.deployment / REPORT_HTML}"],
    ]
    if "build_command" in built.extras:
        rows += [["rank files", built.extras["trtllm_checkpoint"]], ["next", shlex.join(built.extras["build_command"])]]
    if not arguments.samples:
        return Result(built.describe(), figures.table(rows))
    from djl_neo.samples import samples

    shown = samples(built, arguments.samples)
    for sample in shown:
        rows += [["", ""], *([name, json.dumps(text, ensure_ascii=False)] for name, text in sample.items())]
    return Result(built.describe() | {"samples": shown}, figures.table(rows))


def generate(arguments: Namespace) -> Result:
    """Build if needed, then continue a prompt greedily with the embedded runtime."""
    from djl_neo import pipeline
    from djl_neo.planning.planner import serving_options

    if not arguments.prompt:
        raise InputError("--prompt is empty; give the text to continue")
    settings = _settings(arguments)
    folder = pipeline.build_for_embedded(settings)

    from djl_neo.runtimes.embedded.generate import generate_text

    options = serving_options(settings)
    generated = generate_text(folder, arguments.prompt, arguments.max_new_tokens, options, arguments.chat)
    return Result(generated, generated["generated_text"])


def serve(arguments: Namespace) -> Result:
    """Run DJL Serving on loopback, without Docker."""
    from djl_neo.server import launch

    status = launch.serve(arguments.model, dict(arguments.overrides), arguments.port, arguments.djl_home)
    return Result({"exit_status": status}, "", status)


def pack(arguments: Namespace) -> Result:
    """Make a folder that an LMI container serves with no install and no network."""
    from djl_neo.pack import pack

    packed = pack(_settings(arguments), arguments.output, arguments.built)
    return Result(packed, f"Packed {arguments.output}")


def deploy(arguments: Namespace) -> Result:
    """Deploy a packed folder to a SageMaker endpoint, or roll it out to a running one."""
    from djl_neo.deploy import deploy, dry_run
    from djl_neo.sagemaker.calls import Request

    request = Request(**{field.name: getattr(arguments, field.name) for field in fields(Request)})
    if arguments.dry_run:
        calls = dry_run(request, arguments.running)
        return Result(calls, json.dumps(calls, indent=2))
    if arguments.running:
        raise InputError("--running is for --dry-run; a deployment finds the running version itself")
    deployed = deploy(request)
    return Result(deployed, deployed["answer"])


def delete(arguments: Namespace) -> Result:
    """Delete a SageMaker endpoint, and the model and configuration of each of its versions."""
    from djl_neo.sagemaker import endpoint

    with endpoint.explained():
        clients = endpoint.connect(arguments.region or endpoint.default_region())
        deleted = endpoint.delete(arguments.name, arguments.s3_uri, clients)
    return Result({"deleted": deleted}, "\n".join(f"Deleted {each}" for each in deleted))


def compare(arguments: Namespace) -> Result:
    """Measure the quality, size and GPU support of every method on your text."""
    from djl_neo.compare import compare, summary

    comparison = compare(_settings(arguments))
    return Result(comparison, summary(comparison))


def evaluate(arguments: Namespace) -> Result:
    """Score any checkpoint, or a running endpoint, against its original on your data."""
    from djl_neo.errors import QualityError
    from djl_neo.evaluation import evaluate
    from djl_neo.report import gate

    report = evaluate(arguments.candidate, _settings(arguments), arguments.name)
    rows = [["verdict", report["verdict"]], *_quality_rows(report), ["report", report["page"]]]
    if report["verdict"] == gate.FAILED:
        return Result(report, figures.table(rows), QualityError.exit_status, gate.explain_failure(report))
    return Result(report, figures.table(rows))


def verify(arguments: Namespace) -> Result:
    """Check a deployment, a packed folder or a cache against its digests."""
    from djl_neo.store.maintenance import verify

    found = verify(arguments.folder)
    if found["sizes_only"]:
        logger.warning(
            "%d files have only their size on record; build the folder again for digests", found["sizes_only"]
        )
    if not (faults := [f"{name} is {fault}" for name, fault in found["problems"].items()]):
        return Result(found, f"All {found['files']} files in {arguments.folder} are as they were written.")
    more = f" and {len(faults) - 10} more" * (len(faults) > 10)
    error = f"In {arguments.folder}, {', '.join(faults[:10])}{more}; copy or build it again"
    return Result(found | {"error": error}, "\n".join(faults), InputError.exit_status, error)


def neo(arguments: Namespace) -> Result:
    """Run the SageMaker Neo job that the SM_NEO_* variables describe."""
    from djl_neo.neo import run

    status = run()
    return Result({"exit_status": status}, "", status)


def prebuild(arguments: Namespace) -> Result:
    """Fill the cache from a list of configurations."""
    from djl_neo.prebuild import prebuild

    outcome = prebuild(arguments.matrix, dict(arguments.overrides), arguments.dry_run)
    entries = outcome["entries"]
    text = figures.table(
        [
            [entry["model"], json.dumps(entry["configuration"]), entry["status"], entry["reason"] or ""]
            for entry in entries
        ]
    )
    unbuilt = [entry for entry in entries if entry["status"] in ("refused", "failed")]
    if not unbuilt:
        return Result(outcome, text)
    status = 1 if any(entry["status"] == "failed" for entry in unbuilt) else InputError.exit_status
    error = f"{len(unbuilt)} of {len(entries)} entries were refused or failed; the first: {unbuilt[0]['reason']}"
    return Result(outcome, text, status, error)


def cache_list(arguments: Namespace) -> Result:
    """Show what is stored, on this host and in the bucket."""
    from djl_neo.store.maintenance import stored

    cache = _cache(arguments)
    entries = stored(cache, on_disk=not _names_bucket(arguments))
    url = cache.bucket.url if cache.bucket else None
    folders = [] if _names_bucket(arguments) else cache.local.searched
    places = " and ".join(str(place) for place in (*folders, url) if place)
    data = {
        "folders": [str(folder) for folder in folders],
        "bucket": url,
        "entries": [entry.describe() for entry in entries],
    }
    return Result(data, f"{_entry_table(entries)}{_count(entries)} in {places}")


def cache_prune(arguments: Namespace) -> Result:
    """Remove entries: by default, all on this host that the latest deployment does not use."""
    from djl_neo.store.maintenance import choose, remove, stored

    cache = _cache(arguments)
    entries = stored(cache, on_disk=not _names_bucket(arguments))
    removed = choose(entries, arguments.key, arguments.older_than, arguments.all)
    in_use = [] if arguments.dry_run else remove(cache, removed)
    removed = [entry for entry in removed if entry not in in_use]
    if in_use:
        logger.warning("Kept %s in use by other processes: %s", _count(in_use), ", ".join(e.key[:12] for e in in_use))
    data: dict[str, Any] = {"removed": [entry.describe() for entry in removed], "dry_run": arguments.dry_run}
    data["in_use"] = [entry.describe() for entry in in_use]
    return Result(
        data, f"{_entry_table(removed)}{'Would remove' if arguments.dry_run else 'Removed'} {_count(removed)}"
    )


def _quality_rows(report: dict[str, Any]) -> list[list[str]]:
    if not report["quality"]:
        return [["quality", report["verdict"]]]
    parts = {"quality": figures.summary(report["quality"]).split("; "), "not measured": figures.not_measured(report)}
    return [["" if number else name, line] for name, lines in parts.items() for number, line in enumerate(lines)]


def _settings(arguments: Namespace) -> Settings:
    from djl_neo.settings.sources import load_settings

    return load_settings(arguments.model, dict(arguments.overrides))


def _describe_deployment(folder: Path, settings: Settings) -> Result:
    from djl_neo.pipeline.finished import check_deployment

    report = check_deployment(folder, settings, weights=False)
    data = {name: report.get(name) for name in ("method", "runtime", "valid_tensor_parallel_degrees")}
    data |= {"group_size": report["settings"].get("group_size"), "warnings": list(settings.warnings)}
    return Result(data, f"A finished {data['method']} deployment for the {data['runtime']} runtime: nothing to build.")


def _names_bucket(arguments: Namespace) -> bool:
    return arguments.model.startswith("s3://")


def _cache(arguments: Namespace) -> Cache:
    from djl_neo.store.cache import Cache
    from djl_neo.store.location import is_cache, locate

    if _names_bucket(arguments):
        return Cache(locate(arguments.model, None))
    if is_cache(Path(arguments.model)):
        return Cache(locate(os.path.abspath(arguments.model), None))
    settings = _settings(arguments)
    return Cache(locate(settings.options.build_cache_dir, settings.home))


def _entry_table(entries: list[Stored]) -> str:
    rows = [
        [
            entry.key[:12],
            entry.kind.removesuffix("s"),
            " ".join(filter(None, (entry.method, entry.runtime))),
            figures.size(entry.size_bytes),
            entry.describe()["modified"],
            entry.where + ", current" * entry.current + ", incomplete" * (not entry.complete),
        ]
        for entry in entries
    ]
    return figures.table([["key", "kind", "for", "size", "made", "where"], *rows]) + "\n" if rows else ""


def _count(entries: list[Stored]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
