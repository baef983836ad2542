"""Gives each node under torchrun the model's files. Rank 0 sends them to those that cannot read its own."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from djl_neo.store.cache import open_cache
from djl_neo.store.digests import signature

Files = Mapping[str, list[int]]  # by relative path: the file's signature, which begins with its size

_PIECE_BYTES = 64 << 20


def node_rank() -> int:
    """0 on the node of rank 0, and for the workers that a build starts itself."""
    return int(os.environ.get("GROUP_RANK", "0")) if "TORCHELASTIC_RUN_ID" in os.environ else 0


@contextmanager
def model_on_this_node(folder: Path, files: Files, group: Any) -> Iterator[Path]:
    """Every rank calls this, with rank 0's folder. A copy lies in the node's own cache until the block ends."""
    with ExitStack() as stack:
        copy = None
        if node_rank() and os.environ["LOCAL_RANK"] == "0" and not _sees(folder, files):
            cache, name = open_cache(None, None).local, f"model-{os.urandom(8).hex()}"
            stack.enter_context(cache.locked(name))
            copy = stack.enter_context(cache.staged(name))
        copies: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(copies, (node_rank(), copy), group)
        if receivers := [rank for rank, (_, each) in enumerate(copies) if each]:
            for name, (size, *_) in files.items():
                if copy:
                    _receive(copy / name, size, group)
                elif dist.get_rank() == 0:
                    _send(folder / name, size, receivers, group)
            dist.barrier(group)
        yield next((each for node, each in copies if each and node == node_rank()), folder)


def _sees(folder: Path, files: Files) -> bool:
    """Whether these are the very files of rank 0, as on a network disk. A copy at the same path might differ."""
    with suppress(OSError), (folder / "config.json").open("rb"):
        return all(signature(folder / name) == expected for name, expected in files.items())
    return False


def _pieces(size: int) -> Iterator[torch.Tensor]:
    return (torch.empty(min(_PIECE_BYTES, size - at), dtype=torch.uint8) for at in range(0, size, _PIECE_BYTES))


def _send(path: Path, size: int, receivers: list[int], group: Any) -> None:
    with path.open("rb") as file:
        for piece in _pieces(size):
            file.readinto(piece.numpy().data)  # if the file has changed, the build fails before it stores anything
            for sending in [dist.isend(piece, rank, group) for rank in receivers]:
                assert sending
                sending.wait()


def _receive(path: Path, size: int, group: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for piece in _pieces(size):
            dist.recv(piece, 0, group)
            file.write(piece.numpy().data)
