"""Plans a folder for its instance, shows its report beside the running version's, and deploys it (`djl-neo deploy`)."""

import logging
import re
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.report import Report, figures
from djl_neo.report.files import REPORT_JSON, read_report
from djl_neo.sagemaker import endpoint
from djl_neo.sagemaker.calls import Request, Running, calls_for, resource_name
from djl_neo.sagemaker.preflight import Preflight, preflight
from djl_neo.settings.properties import PROPERTIES_FILE

logger = logging.getLogger(__name__)


def deploy(request: Request) -> dict[str, Any]:
    request, checked = _checked(request)
    with endpoint.explained():
        clients = endpoint.connect(request.region)
        running = endpoint.running_version(request.name, clients)
        stamp = _stamp() if running else None
        calls = calls_for(request, running, stamp)
        if running:
            _announce(request, running, endpoint.running_report(running, clients))
            answer = endpoint.roll_out(request, calls, running, clients)
        else:
            answer = endpoint.create(request, calls, clients)
    version = resource_name(request.name, stamp)
    return {"endpoint": request.name, "version": version, "answer": answer, "warnings": checked.warnings}


def dry_run(request: Request, over: Path | bool = False) -> dict[str, Any]:
    """`over` is the running version's folder, or True to ask AWS about it. Otherwise nobody is contacted."""
    request, checked = _checked(request)
    running = report = None
    if isinstance(over, Path):
        if not (over / PROPERTIES_FILE).is_file():
            raise InputError(f"--running {over} has no {PROPERTIES_FILE}; name the folder that was deployed before")
        running, report = Running(instance_count=1), _report_in(over)
    elif over:
        with endpoint.explained():
            clients = endpoint.connect(request.region)
            running = endpoint.running_version(request.name, clients)
            report = endpoint.running_report(running, clients) if running else None
    else:
        logger.info("These are the calls of a first deployment; --running shows those of a later one")
    if running:
        _announce(request, running, report)
    masked = [(name, "***" if re.search("TOKEN$|SECRET|PASSWORD|KEY$", name) else text) for name, text in request.env]
    return {
        "upload": endpoint.files_to_upload(request.folder),
        **calls_for(replace(request, env=masked), running, _stamp() if running else None),
        "estimates": checked.estimates,
        "warnings": checked.warnings,
    }


def _checked(request: Request) -> tuple[Request, Preflight]:
    request = replace(request, region=request.region or endpoint.default_region())
    checked = preflight(request)
    logger.info("Planned %s", checked.summary)
    for warning in checked.warnings:
        logger.warning("%s", warning)
    return replace(request, image=checked.image), checked


def _stamp() -> str:
    return datetime.now(timezone.utc).strftime("%Y%m%d%H%M%S")


def _report_in(folder: Path) -> Report | None:
    return read_report(folder) if (folder / REPORT_JSON).is_file() else None


def _announce(request: Request, running: Running, report: Report | None) -> None:
    """What a rollout changes, before it changes anything."""
    if request.clean_up:
        raise InputError(f"--clean-up would delete {request.name}, which is running; choose another --name")
    if running.model.get("EnableNetworkIsolation") and not request.network_isolation:
        raise InputError(f"{request.name} runs without a network; pass --network-isolation, or choose another --name")
    rows = figures.side_by_side({"running": report, "new": _report_in(request.folder)})
    logger.info("%s exists, so this is a rollout. Each KL is against that version's own original.", request.name)
    for line in figures.table(rows).splitlines():
        logger.info("%s", line)
    variables = calls_for(request)["create_model"]["PrimaryContainer"]["Environment"]
    if lost := sorted(running.model.get("PrimaryContainer", {}).get("Environment", {}).keys() - variables.keys()):
        logger.warning("The running version has variables that the new one lacks: %s; see --env", ", ".join(lost))
    if (request.instance_count or running.instance_count) == 1:
        logger.info("A canary needs two instances, so all traffic moves at once, and moves back on an alarm")
