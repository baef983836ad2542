"""Who a report is about, when and with what it was made, and the command that makes it again. It holds no path."""

import shlex
from datetime import datetime, timezone
from typing import Any

from djl_neo.host.packages import release_of
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.version import __version__


def provenance(plan: Plan) -> dict[str, Any]:
    folder, local = plan.source.folder(), plan.source.local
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
