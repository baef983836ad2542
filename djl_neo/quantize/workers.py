"""The processes of a build on several GPUs. Rank 0 leads and writes, and a worker on each further GPU helps it.

A build starts its own workers. Under torchrun they are the ranks above 0. Importing this module imports no torch.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from djl_neo.errors import InputError, Interrupted, NeoError

if TYPE_CHECKING:
    from torch import Tensor

    from djl_neo.quantize.distributed import Ranks
    from djl_neo.quantize.nodes import Files
    from djl_neo.quantize.sequential import QuantizationJob

_STEP_TIMEOUT = timedelta(minutes=10)  # for a peer that hangs; one that dies is noticed at once
_IDLE_TIMEOUT = timedelta(days=1)  # workers wait through the leader's downloads and engine builds
_LOST_WORKER = (
    "A process that calibrated on another device died or hung; its own error is above. "
    "To build on one GPU, set CUDA_VISIBLE_DEVICES."
)


@dataclass(frozen=True)
class Task:
    job: QuantizationJob
    files: Files  # of the model, for the nodes that need a copy
    folder: Path  # on the leader's node, with a folder for each rank's snapshots


@dataclass(frozen=True)
class _Channel:
    """For messages between the hosts' memories, whichever backend their devices use."""

    group: Any
    has_task: Tensor

    def announce(self, task: Task | None) -> Task | None:
        """The leader's task in every process, or None when it dismisses the workers."""
        import torch.distributed as dist

        message = [task]
        dist.broadcast(self.has_task.fill_(task is not None), 0, self.group)
        if self.has_task:
            dist.broadcast_object_list(message, 0, self.group)
        return message[0]


_channel: _Channel | None = None  # set while this process is one of several ranks


def _under_torchrun() -> bool:
    # DJL's MPI ranks have RANK and WORLD_SIZE too, but they share no work: one builds while the others wait.
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_worker() -> bool:
    return _under_torchrun() and os.environ["RANK"] != "0"


@contextmanager
def leading() -> Iterator[None]:
    """Under torchrun, keeps the other ranks at hand for any builds inside, and dismisses them after."""
    with ExitStack() as stack:
        if _under_torchrun():
            stack.enter_context(_membership("env://", 0, int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])))
        yield


def assist() -> None:
    """Under torchrun, does this rank's share of each job until the leader is done."""
    _assist("env://", *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))


@contextmanager
def ranks_for(task: Task, size: int | None = None) -> Iterator[Ranks]:
    """The ranks that do the task, with the workers already at work on their shares."""
    import torch
    import torch.distributed as dist

    from djl_neo.quantize.distributed import ONE_RANK, Ranks
    from djl_neo.quantize.nodes import model_on_this_node

    size = size or min(torch.cuda.device_count() if torch.cuda.is_available() else 1, len(task.job.samples))
    if _channel is None and size <= 1:
        yield ONE_RANK
        return
    with ExitStack() as stack:
        if _channel is None:
            stack.enter_context(_own_workers(size))
        assert _channel
        with _noticing_a_lost_peer():
            _channel.announce(task)
            with model_on_this_node(task.job.model_folder, task.files, _channel.group):
                yield Ranks(0, dist.get_world_size())


@contextmanager
def _own_workers(size: int) -> Iterator[None]:
    package_parent = str(Path(__file__).parents[2])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [package_parent, os.getenv("PYTHONPATH")]))}
    with tempfile.TemporaryDirectory(prefix="djl_neo-") as scratch, ExitStack() as stack:
        address, workers = f"file://{scratch}/rendezvous", []
        for rank in range(1, size):
            command = [sys.executable, "-m", __name__, address, str(rank), str(size)]
            worker = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(worker)
            stack.callback(worker.kill)
            workers.append(worker)
        # Joining a group waits blindly, so first hear from each worker that it got as far as joining.
        if not all(worker.stdout and worker.stdout.readline() for worker in workers):
            raise NeoError("A process for another GPU did not start; to build on one GPU, set CUDA_VISIBLE_DEVICES.")
        with _membership(address, 0, size, 0), _watching(workers):
            yield


@contextmanager
def _watching(workers: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    """gloo notices a dead peer's closed socket. NCCL has none, and would spin until its timeout unless aborted."""
    died, finished = threading.Event(), threading.Event()

    def watch(worker: subprocess.Popen[bytes]) -> None:
        worker.wait()
        if not finished.is_set():
            died.set()
            _abort_nccl()

    for worker in workers:
        threading.Thread(target=watch, args=(worker,), daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        if died.is_set():  # even if nothing was raised: an aborted collective leaves garbage behind
            raise Interrupted(_LOST_WORKER)


def _abort_nccl() -> None:
    import torch.distributed as dist

    if dist.is_initialized() and dist.get_backend() == "nccl":
        dist.distributed_c10d._abort_process_group()


@contextmanager
def _membership(address: str, rank: int, size: int, local_rank: int) -> Iterator[None]:
    global _channel
    import torch
    import torch.distributed as dist

    if address.startswith("file:"):  # one host, so nothing needs to listen beyond it
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        # A failure is then raised in the caller. By default torch's watchdog ends the process without a word.
        os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_BLOCKING_WAIT="1")
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if cuda else "gloo", address, _STEP_TIMEOUT, size, rank)
    # The last message must be a tensor that outlives the group. torch 2.7 holds the GIL while it joins gloo's threads,
    # and deadlocks if one of them is left to free a Python tensor.
    has_task = torch.zeros(1)
    _channel = _Channel(dist.new_group(timeout=_IDLE_TIMEOUT, backend="gloo"), has_task)
    try:
        yield
        if rank == 0:
            _channel.announce(None)
    except BaseException:
        _abort_nccl()  # an orderly end would wait for peers that are stuck
        raise
    finally:
        _channel = None
        if dist.is_initialized():
            dist.destroy_process_group()


def _assist(address: str, rank: int, size: int, local_rank: int) -> None:
    from djl_neo.host.compute import using_the_hardware
    from djl_neo.quantize.distributed import Ranks

    with _membership(address, rank, size, local_rank), using_the_hardware():
        assert _channel
        while True:
            task = None
            with suppress(RuntimeError):  # a leader that failed between tasks reports that itself
                task = _channel.announce(None)
            if task is None:
                return
            with suppress(InputError):  # the leader meets it at the same point, and reports it
                _do_share(task, Ranks(rank, size), _channel.group)


def _do_share(task: Task, ranks: Ranks, group: Any) -> None:
    from djl_neo.host.compute import choose_device
    from djl_neo.model.lazy import LazyModel
    from djl_neo.quantize.nodes import model_on_this_node, node_rank
    from djl_neo.quantize.sequential import SequentialQuantizer
    from djl_neo.quantize.snapshots import Snapshots
    from djl_neo.store.cache import open_cache

    with ExitStack() as stack:
        folder, name = task.folder, f"rank-{ranks.rank}"
        if node_rank():
            folder = stack.enter_context(open_cache(None, None).local.unfinished(f"{folder.name}/{name}"))
        stack.enter_context(_noticing_a_lost_peer())
        model_folder = stack.enter_context(model_on_this_node(task.job.model_folder, task.files, group))
        model, compute = LazyModel(model_folder, task.job.trust_remote_code), choose_device()
        quantizer, snapshots = SequentialQuantizer(model, task.job, compute, ranks), Snapshots(folder / name, compute)
        snapshots.agree(ranks)
        with quantizer.started(snapshots):
            for step in snapshots.walk(model, ranks, lambda: quantizer.streams):
                quantizer.quantize(step, lambda number, layer: None)


@contextmanager
def _noticing_a_lost_peer() -> Iterator[None]:
    import torch.distributed as dist

    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise Interrupted(_LOST_WORKER) from error


def _exit_with_the_leader() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the leader's end of the pipe closes, however it ended
    os._exit(1)


if __name__ == "__main__":
    import djl_neo.quantize.sequential  # noqa: F401  (what can fail to import, before reporting in)

    threading.Thread(target=_exit_with_the_leader, daemon=True).start()
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _assist(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[2]))
