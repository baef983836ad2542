"""From a model folder and token windows to finished checkpoints and their quality figures."""

import logging
import resource
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.checkpoint import devices
from djl_neo.checkpoint.probes import describe_probes, prompt_ids
from djl_neo.checkpoint.writer import CheckpointWriter
from djl_neo.errors import InputError, NeoError
from djl_neo.host.arithmetic import release_gpu_memory, using_the_hardware
from djl_neo.progress import Progress
from djl_neo.quantize.loop import Track, quantize_layers
from djl_neo.quantize.quality import measure
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.running import Parts, open_original

log = logging.getLogger(__name__)


def build_checkpoints(
    model_folder: Path,
    targets: Sequence[tuple[Recipe, Path]],
    windows: Tensor,
    held_out: Tensor,
    probe_prompts: Sequence[Sequence[int]] = (),
    batch_size: int | None = None,
    on_layer: Callable[[int, int, float], None] | None = None,
) -> list[dict[str, Any]]:
    """Writes each recipe's checkpoint into its empty folder, from one pass over the windows [n, T] for all of them.

    `on_layer` is told the layers done, their total and the seconds so far. Each result has `quality` (None without
    held-out windows), `size_bytes`, `seconds`, `peak_memory_bytes` and `device`.
    """
    started = time.monotonic()
    recipes, probes = [recipe for recipe, _ in targets], prompt_ids(probe_prompts)
    with using_the_hardware(), ExitStack() as stack:
        parts = open_original(model_folder)
        _check_request(parts, recipes, windows, held_out, probes)
        writers = [
            stack.enter_context(CheckpointWriter(folder, parts.weights, parts.config, recipe))
            for recipe, folder in targets
        ]
        for writer in writers:
            writer.copy_unquantized()
        reference, probe_states = parts.embed(held_out, torch.float32), parts.embed(probes, torch.float32)
        tracks = [Track(w.recipe, w.write_layer, reference.clone(), probe_states.clone()) for w in writers]

        def report(done: int) -> None:
            progress.show(done)
            if on_layer:
                on_layer(done, progress.total, progress.elapsed)

        try:
            with devices.ranks_for(devices.Job(model_folder, recipes, windows, batch_size)) as ranks:
                methods = ", ".join(recipe.method for recipe in recipes)
                log.info("Quantizing to %s on %d x %s.", methods, ranks.size, parts.arithmetic)
                progress = Progress("Quantizing layer", parts.config.layers)
                quantize_layers(parts, tracks, windows, reference, batch_size, ranks, report)
            head = parts.head()
        except torch.OutOfMemoryError as error:
            raise NeoError(
                "One layer does not fit in GPU memory even a window at a time; free the GPU, lower "
                "option.calib_max_seq_length, set option.rounding=nearest, or build ahead of time on a larger GPU."
            ) from error
        qualities: Sequence[dict[str, Any] | None] = [None] * len(tracks)
        if len(held_out):
            losses = [track.layer_losses for track in tracks]
            qualities = measure(head, held_out, reference, [track.held_out for track in tracks], losses)
        sizes = [w.finish(describe_probes(head, probes, t.probes)) for w, t in zip(writers, tracks, strict=True)]

    del head
    release_gpu_memory()
    cost: dict[str, Any] = {"seconds": time.monotonic() - started, "peak_memory_bytes": peak_memory_bytes()}
    cost["device"] = str(parts.arithmetic)
    if parts.arithmetic.device.type == "cuda":
        cost["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated(parts.arithmetic.device)
    return [{"quality": quality, "size_bytes": size} | cost for quality, size in zip(qualities, sizes, strict=True)]


def _check_request(parts: Parts, recipes: Sequence[Recipe], windows: Tensor, *other_ids: Tensor) -> None:
    if not windows.numel() and any(recipe.needs_data for recipe in recipes):
        raise InputError("There are no calibration windows, and this method needs some; check option.calib_dataset.")
    largest = max((int(ids.max()) for ids in (windows, *other_ids) if ids.numel()), default=0)
    if largest >= parts.config.vocab_size:
        raise InputError(
            f"The tokenizer gives token {largest}, but the model has only {parts.config.vocab_size}; "
            "use the tokenizer that belongs to these weights."
        )


def peak_memory_bytes() -> int:
    """This process's peak resident memory, mapped files included."""
    with suppress(OSError, IndexError):  # getrusage would count a parent's memory from before the exec
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
