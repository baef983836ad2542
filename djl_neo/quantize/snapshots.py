"""Saves a walk's state between two layers, so that a build which is killed can go on from there to the same bytes.

Each rank has a folder of its own, since ranks may share none:

    state-<tag>.pt   the streams before one layer. Rank 0 chooses the tag, and saves last, so all ranks have its latest
    <name>.pt        what was computed once before the walk, such as a layer's Fisher estimates

Nothing is flushed to the disk. Every file has a checksum instead, so a host's crash can only cost the saved work.
"""

import hashlib
import logging
import os
import pickle
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from djl_neo.host.compute import ComputeDevice
from djl_neo.host.packages import release_of
from djl_neo.model.lazy import LazyModel
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.walk import Step, Stream, walk
from djl_neo.store.entry import digest_of
from djl_neo.store.files import delete

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SHARE_OF_TIME = 0.04  # that saving may take
_LEAST_SECONDS, _BYTES_PER_SECOND = 0.02, 300e6  # assumed for the first save. Later ones go by the one before


class Snapshots:
    def __init__(self, folder: Path, compute: ComputeDevice, inputs: Any = None, saves: bool = True) -> None:
        """A state is used only with the same `inputs`, which are JSON, and by the same code on the same device."""
        folder.mkdir(0o700, exist_ok=True)
        self.folder, self._compute, self._inputs, self._saves = folder, compute, inputs, saves
        self.layers_done = 0  # by the build that saved the loaded state
        self._loaded: dict[str, Any] | None = None
        self._kept: list[str] = []
        self._tags: list[int] = []
        self._started, self._seconds = time.monotonic(), list[float]()

    @property
    def is_resumed(self) -> bool:
        return self._loaded is not None

    def put(self, name: str, value: Any) -> None:
        """Keeps a value on the disk, as a part of every later state."""
        _write(self.folder / f"{name}.pt", value)
        self._kept.append(name)

    def get(self, name: str) -> Any:
        """The value on this rank's device, or None."""
        return _read(self.folder / f"{name}.pt", self._compute.device) if name in self._kept else None

    def load(self, tag: int | None = None) -> dict[str, Any] | None:
        """Loads the latest state, or the one with that tag, and returns its extras. All other files are removed."""
        path = max(self.folder.glob(f"state-{tag or '*'}.pt"), default=None)
        try:
            state = self._verified(path) if path else None
        except ValueError as reason:
            self.discard(str(reason))
            return None
        if path is None or state is None:
            self.discard()
            return None
        self._loaded, self._tags = state, [state["tag"]]
        self._kept, self.layers_done = state["kept"], state["layers_done"]
        self._remove_all_but(path.name, *(f"{name}.pt" for name in self._kept))
        return state["extras"]

    def discard(self, reason: str | None = None) -> None:
        if reason:
            log.warning("An interrupted build cannot be continued, since %s. Starting from the first layer.", reason)
        self._loaded, self._kept, self._tags, self.layers_done = None, [], [], 0
        self._remove_all_but()

    def agree(self, ranks: Ranks) -> None:
        """Has the other ranks load what rank 0 has loaded. If one cannot, all start from the first layer."""
        device, loaded = self._compute.device, self._loaded
        if loaded and loaded["ranks"] != ranks.size:
            self.discard(f"it ran on {loaded['ranks']} devices, and this one runs on {ranks.size}")
        if not (tag := ranks.total(sum(self._tags), device)):
            self.discard()
            return
        if ranks.rank:
            self.load(tag)
        if ranks.total(int(not self.is_resumed), device):
            self.discard(None if ranks.rank else "another rank lacks its part")

    def walk(
        self,
        model: LazyModel,
        ranks: Ranks,
        streams: Callable[[], Sequence[Stream]],
        extras: Callable[[], dict[str, Any]] = dict,
    ) -> Iterator[Step]:
        """The layers that remain, with the streams put back where they were. Saves them and `extras` now and then."""
        if self._loaded:
            for stream in streams():
                stream.load_state_dict(self._loaded["streams"].pop(0))
        for done, step in enumerate(walk(model, self._compute, start=self.layers_done), self.layers_done):
            is_due = not ranks.rank and (done > self.layers_done or not self.is_resumed) and self._is_due(streams())
            if tag := ranks.total(time.time_ns() if is_due else 0, self._compute.device):
                self._save(tag, done, ranks, streams(), extras)
            yield step
        if self._seconds and not ranks.rank:
            spent, elapsed = sum(self._seconds), time.monotonic() - self._started
            log.info("Saving the build's state took %.2f s of %.1f (saves: %d).", spent, elapsed, len(self._seconds))

    def _is_due(self, streams: Sequence[Stream]) -> bool:
        size = sum(batch.hidden.nbytes for stream in streams for batch in stream.batches)
        expected = self._seconds[-1] if self._seconds else _LEAST_SECONDS + size / _BYTES_PER_SECOND
        return self._saves and sum(self._seconds) + expected <= _SHARE_OF_TIME * (time.monotonic() - self._started)

    def _save(
        self, tag: int, done: int, ranks: Ranks, streams: Sequence[Stream], extras: Callable[[], dict[str, Any]]
    ) -> None:
        device, path, has_failed = self._compute.device, self.folder / f"state-{tag}.pt", False
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # hidden states go to the host without a wait
        started, partial = time.monotonic(), path.with_suffix(".partial")
        state = {"format_version": FORMAT_VERSION, "identity": self._identity(), "tag": tag, "ranks": ranks.size}
        state |= {"layers_done": done, "kept": self._kept, "extras": extras()}
        try:
            _write(partial, state | {"streams": [stream.state_dict() for stream in streams]})
            if ranks.rank:
                partial.rename(path)
        except OSError as error:
            log.warning("The build's state cannot be saved in %s (%s). Going on without.", self.folder, error.strerror)
            has_failed = True
        if ranks.total(int(has_failed), device):
            self._saves = False
            delete(partial)
            return
        if not ranks.rank:
            partial.rename(path)
        self._tags.append(tag)
        while len(self._tags) > (2 if ranks.rank else 1):  # rank 0 may be killed before it has the new one
            delete(self.folder / f"state-{self._tags.pop(0)}.pt")
        self._seconds.append(time.monotonic() - started)

    def _verified(self, path: Path) -> dict[str, Any]:
        """Raises ValueError with the reason why it cannot be used."""
        try:
            _check(path)
            state = _read(path)
            if not isinstance(state, dict) or state.get("format_version") != FORMAT_VERSION:
                raise ValueError("another release saved it")
            if state["identity"] != self._identity():
                raise ValueError("it had other text, software or hardware")
            for name in state["kept"]:
                _check(self.folder / f"{name}.pt")
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
            raise ValueError("its saved state cannot be read") from error
        return state

    def _identity(self) -> str:
        return digest_of([self._inputs, str(self._compute), _software()])

    def _remove_all_but(self, *names: str) -> None:
        for path in self.folder.iterdir():
            if path.name not in names:
                delete(path)


@cache
def _software() -> list[str | None]:
    """Our own source stands for the release, since a copied folder can be edited without a new version."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return [digest.hexdigest(), release_of("torch"), release_of("transformers")]


def _write(path: Path, value: Any) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # after a failed write, torch fails again on closing its archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _check(path: Path) -> None:
    """torch writes a zip archive with checksums, and does not compare them when it loads one."""
    with zipfile.ZipFile(path) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(damaged)


def _read(path: Path, device: torch.device | None = None) -> Any:
    """Makes only tensors, plain values and the quantizer's own dataclasses, so that a planted file runs no code."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("djl_neo.quantize.")]
    found = [value for module in (*modules, sys.modules["djl_neo.model.runner"]) for value in vars(module).values()]
    with torch.serialization.safe_globals([*{each for each in found if isinstance(each, type) and is_dataclass(each)}]):
        return torch.load(path, device, weights_only=True)
