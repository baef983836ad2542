"""Who a report is about, when and with what it was made, and the command that makes it again. It holds no path."""

import shlex
from datetime import datetime, timezone
from typing import Any

from djl_neo.host.packages import release_of
from djl_neo.planning.ladder import CHOSEN
from djl_neo.planning.methods import method_options
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.version import __version__

_NOT_THE_RESULTS = {"model_id", "revision", "build_cache_dir", "require_cached"}


def provenance(plan: Plan) -> dict[str, Any]:
    folder, local = plan.source.folder(), plan.source.local
    # The Hub's cache names a folder after its commit, under `models--OWNER--NAME/snapshots`.
    from_hub = folder.parent.name == "snapshots"
    cached_as = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    name = (cached_as if from_hub else folder.absolute().name) if local else plan.source.location
    revision = folder.name if from_hub else None
    return {
        "model_id": name,
        "revision": revision,
        "date": datetime.now(timezone.utc).date().isoformat(),
        "versions": {"djl_neo": __version__} | {package: release_of(package) for package in ("torch", "transformers")},
        "command": shlex.join(["djl-neo", "build", name, *_flags(plan, revision)]),
    }


def runtime_version(plan: Plan) -> dict[str, str | None]:
    package = BACKENDS[plan.runtime].package
    return {package: release_of(package)} if package else {}


def _flags(plan: Plan, revision: str | None) -> list[str]:
    written = {field: given for field, given in plan.settings.written.items() if field not in _NOT_THE_RESULTS}
    data = {"calib_dataset": plan.data, "eval_dataset": plan.eval_data}
    options = {given.name: given.text for field, given in written.items() if field not in data and not given.secret}
    options |= {field: source.label for field, source in data.items() if source and source.kind != "builtin"}
    if plan.rung and any(given.where == CHOSEN for given in written.values()):
        options |= method_options(plan.method, plan.settings)  # `auto` with these would be another ladder
    options |= {"runtime": plan.runtime} | ({"revision": revision} if revision else {})
    if plan.settings.neo_job and "quantize" not in written and plan.method.startswith("awq"):
        options["quantize"] = "awq"
    return [part for name, value in sorted(options.items()) for part in ("-o", f"{name}={value}")]
