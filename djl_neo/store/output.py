"""Fills the user's `--output` folder atomically, and never overwrites files of their own."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from djl_neo.errors import InputError
from djl_neo.store.digests import Digests
from djl_neo.store.files import delete, list_files
from djl_neo.store.inventory import INVENTORY, Listing, differences, read_inventory, write_inventory
from djl_neo.store.location import FOLDER_NAME, is_writable

PARTIAL = ".djl_neo-partial"
UNMOVED = {PARTIAL, "lost+found"}  # a folder that holds nothing else is empty
# An earlier output is checked before the build and again before it is replaced. Only what changed is hashed twice.
_DIGESTS = Digests()


def check_output(output: Path) -> None:
    """Refuse a folder unless it is new, empty, or just as an earlier `--output` left it."""
    if os.path.lexists(output) and not output.is_dir():
        raise InputError(f"--output {output} is not a folder; name a new or empty one")
    if not is_writable(output.absolute()):
        raise InputError(f"--output {output} cannot be written; name a folder that can")
    if not output.exists() or set(os.listdir(output)) <= UNMOVED:
        return
    made = read_inventory(output)
    if made is None:
        raise InputError(f"--output {output} holds files that djl_neo did not put there; name a new or empty folder")
    changed = {*differences(output, made, _DIGESTS.of), *_may_be_edited(output, made)}
    for name in list_files(output):
        if not _is_disposable(name) and (name not in made or name in changed):
            raise InputError(
                f"--output {output} holds {name}, which was {'changed' if name in made else 'added'} after djl_neo "
                "wrote the folder and would be lost; move it away, or name a new folder"
            )


@contextlib.contextmanager
def filled(output: Path) -> Iterator[Path]:
    """Yield an empty folder, whose content becomes `output`'s if the block succeeds."""
    check_output(output)
    output = output.resolve()
    # A mount point cannot be renamed, and a shell would be left standing in the old folder.
    in_place = output.exists() and (os.path.ismount(output) or output == Path.cwd() or not is_writable(output.parent))
    work = output / PARTIAL if in_place else output.with_name(f".{output.name}{PARTIAL}")
    with _exclusive(work, output):
        new, old = work / "new", work / "old"
        new.mkdir()
        yield new
        write_inventory(new)
        check_output(output)
        if in_place:
            old.mkdir()
            _move_content(output, old, filling=False)
            _move_content(new, output, filling=True)
        else:
            if output.exists():
                output.rename(old)
            new.rename(output)


@contextlib.contextmanager
def _exclusive(work: Path, output: Path) -> Iterator[None]:
    """Own the working folder, which a killed command may have left full."""
    import filelock

    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(work / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another process is writing --output {output}; wait, or name another folder") from None
    with lock:
        try:
            delete(work / "new")
            delete(work / "old")
            yield
        finally:
            delete(work)


def _move_content(source: Path, target: Path, filling: bool) -> None:
    """Cut short at any point, this leaves a folder that the inventory shows to be ours and that no server loads."""
    rank = {INVENTORY: 0, "config.json": 2, "serving.properties": 3}
    for path in sorted(source.iterdir(), key=lambda path: rank.get(path.name, 1), reverse=not filling):
        if path.name not in UNMOVED:
            path.rename(target / path.name)


def _is_disposable(name: str) -> bool:
    """What serving from the folder, or an interrupted command, adds to it."""
    parts = name.split("/")
    return name == INVENTORY or parts[0] in {*UNMOVED, FOLDER_NAME} or "__pycache__" in parts


def _may_be_edited(output: Path, made: Listing) -> list[str]:
    """Links, and files that are known by size alone and were written after the inventory."""
    written = (output / INVENTORY).stat().st_mtime_ns
    return [
        name
        for name in made.keys() & set(list_files(output))
        if (output / name).is_symlink()
        or (isinstance(made[name], int) and (output / name).stat().st_mtime_ns > written)
    ]
