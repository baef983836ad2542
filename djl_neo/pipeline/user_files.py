"""Copies the user's files that the server looks for beside serving.properties, and warns of those left behind."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from djl_neo.calibration.dataset import LocalData
from djl_neo.model.files import refuse_dangling
from djl_neo.pipeline.inputs import model_files
from djl_neo.runtimes.plan import Plan
from djl_neo.settings.model_py import MODEL_PY
from djl_neo.settings.properties import PROPERTIES_FILE
from djl_neo.settings.sources import Settings
from djl_neo.store.entry import MANIFEST, is_inside
from djl_neo.store.files import place_files
from djl_neo.store.inventory import INVENTORY
from djl_neo.store.location import FOLDER_NAME

logger = logging.getLogger(__name__)


PACKAGE = Path(__file__).resolve().parents[1]
SERVER_FILES = (MODEL_PY, "adapters", "requirements.txt", "requirements")
NEVER_COPIED = (PROPERTIES_FILE, PACKAGE.name, FOLDER_NAME, INVENTORY, MANIFEST)
_IN_THE_CONTAINER = "/opt/ml/model/"
_MAY_MATTER = (".json", ".py", ".jinja", ".txt", ".yaml", ".yml", ".model", ".safetensors", ".bin", ".pt", ".pth")
_ACCOUNTED_FOR = (".*", "calibration*", "report.*", "djl_neo*", MANIFEST, *SERVER_FILES)
_MOST_NAMED = 12


def add_server_files(folder: Path, settings: Settings) -> None:
    """An allow-list, since a model's folder may also hold old weights, private data and credentials."""
    if (home := settings.home) is None:
        return
    names = {*SERVER_FILES}
    if (home / MODEL_PY).is_file():  # and whatever it may import
        names |= {path.name for path in home.glob("*.py")} | {path.parent.name for path in home.glob("*/__init__.py")}
        if PACKAGE.name.encode() in (home / MODEL_PY).read_bytes() and not (folder / PACKAGE.name).exists():
            copy_tree(PACKAGE.parent, [PACKAGE.name], folder)
    names |= {name for value in settings.passthrough.values() for name in _named_files(value, home)}
    wanted = [name for name in names - {*NEVER_COPIED} if os.path.lexists(home / name) and not (folder / name).exists()]
    copy_tree(home, wanted, folder)
    if "requirements.txt" in wanted and "requirements" not in wanted:
        logger.warning("The server installs requirements.txt from the network; put its wheels in requirements/")


def _named_files(value: str, home: Path) -> Iterator[str]:
    """The worker runs in the model's folder, so an option may name a file there, as chat_template does, or a folder
    with a model or tokenizer, as the JSON of speculative_config does."""
    texts = [value]
    with suppress(ValueError, RecursionError, AttributeError):
        texts += [text for text in json.loads(value).values() if isinstance(text, str)]
    for text in texts:
        name = text.strip().removeprefix(_IN_THE_CONTAINER).removeprefix("./").rstrip("/")
        paths = (home / name / inner for inner in ("", "config.json", "tokenizer_config.json"))
        if is_inside(name) and any(map(os.path.isfile, paths)):
            yield name


def copy_tree(source: Path, names: Iterable[str], target: Path) -> None:
    """Files and whole folders. Links become copies, since what they lead to will not be in the container."""
    files, names = [], list(names)
    for name in names:
        if (source / name).is_file():
            files.append(name)
        for parent, folders, found in os.walk(source / name, followlinks=True):
            folders[:] = [folder for folder in folders if folder not in ("__pycache__", ".git")]
            files += [os.path.relpath(Path(parent, file), source) for file in found]
    refuse_dangling(source / name for name in (*names, *files))
    place_files(source, set(files), target)


def mention_left_behind(plan: Plan, folder: Path) -> None:
    """Warns of files beside a model that may matter, and that reach neither its checkpoint nor its deployment."""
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
