"""Files beside a model that reach neither its checkpoint nor its deployment. The user is told of them once."""

import logging
from fnmatch import fnmatch
from pathlib import Path

from djl_neo.calibration.dataset import LocalData
from djl_neo.pipeline.inputs import model_files
from djl_neo.pipeline.server_files import SERVER_FILES
from djl_neo.runtimes.plan import Plan
from djl_neo.store.entry import MANIFEST

logger = logging.getLogger(__name__)

_MAY_MATTER = (".json", ".py", ".jinja", ".txt", ".yaml", ".yml", ".model", ".safetensors", ".bin", ".pt", ".pth")
# Ours, and the server's.
_ACCOUNTED_FOR = (".*", "calibration*", "report.*", "djl_neo*", MANIFEST, *SERVER_FILES)
_MOST_NAMED = 12


def mention_left_behind(plan: Plan, folder: Path) -> None:
    taken = {folder / name for name in model_files(folder)}
    for data in (plan.data, plan.eval_data):
        taken |= set(data.files) if isinstance(data, LocalData) else set()
    names = [
        path.relative_to(folder).as_posix()
        for path in sorted([*folder.iterdir(), *folder.glob("custom_generate/*")])
        if path.suffix in _MAY_MATTER and path not in taken and not any(fnmatch(path.name, g) for g in _ACCOUNTED_FOR)
    ]
    if names:
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        logger.warning("Neither used nor copied into the deployment: %s%s.", ", ".join(names[:_MOST_NAMED]), more)
