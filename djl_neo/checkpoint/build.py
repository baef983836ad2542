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

from djl_neo.checkpoint import devices, notes
from djl_neo.checkpoint.probes import describe_probes, prompt_ids
from djl_neo.checkpoint.schema import is_fp8_source
from djl_neo.checkpoint.writer import CheckpointWriter
from djl_neo.errors import InputError, NeoError
from djl_neo.host.compute import release_gpu_memory, using_the_hardware
from djl_neo.model.config import read_config
from djl_neo.model.lazy import LazyModel
from djl_neo.model.leftovers import leftover_tensors
from djl_neo.progress import Progress
from djl_neo.quantize.loop import LayerLoop, Track
from djl_neo.quantize.prices import spend_budget
from djl_neo.quantize.quality import measure
from djl_neo.quantize.recipe import Recipe

log = logging.getLogger(__name__)


def build_checkpoints(
    model_folder: Path,
    targets: Sequence[tuple[Recipe, Path]],
    sequences: Tensor,
    held_out: Tensor,
    probe_prompts: Sequence[Sequence[int]] = (),
    batch_size: int | None = None,
    on_layer: Callable[[int, int, float], None] | None = None,
    trust_remote_code: bool = False,
    answers: Tensor | None = None,
) -> list[dict[str, Any]]:
    """Writes each recipe's checkpoint into its empty folder, from one pass over the windows [n, T] for all of them.

    `on_layer` is told the layers done, their total and the seconds so far. Each result has `quality` (None without
    held-out windows), `size_bytes`, `seconds`, `peak_memory_bytes` and `device`, and may have `notes`,
    `starved_experts` and `budget`.
    """
    started = time.monotonic()
    recipes, probes = [recipe for recipe, _ in targets], prompt_ids(probe_prompts)
    with using_the_hardware(), ExitStack() as stack:
        model = _open_source(model_folder, recipes, trust_remote_code)
        _check_text(model, recipes, sequences, held_out, probes)
        leftovers = leftover_tensors(model)
        remarks = list(notes.source_warnings(model, leftovers))
        for warning in remarks:
            log.warning("%s", warning)
        writers, choices = [], list[dict[str, Any]]()
        for recipe, folder in targets:
            recipe, choice = spend_budget(model, recipe, sequences, folder) if recipe.budget else (recipe, None)
            writers.append(stack.enter_context(CheckpointWriter(folder, model, recipe, leftovers.carried)))
            choices.append({} if choice is None else {"budget": choice})
        recipes = [writer.recipe for writer in writers]
        for writer in writers:
            writer.copy_outside_layers()
        tracks = [Track(writer.recipe, writer.write_layer) for writer in writers]

        def report(done: int) -> None:
            progress.show(done)
            if on_layer:
                on_layer(done, progress.total, progress.elapsed)

        try:
            with devices.ranks_for(
                devices.Job(model_folder, recipes, sequences, batch_size, trust_remote_code)
            ) as ranks:
                loop = LayerLoop(model, tracks, ranks)
                loop.follow(held_out, probes)
                methods = ", ".join(recipe.method for recipe in recipes)
                log.info("Quantizing to %s on %d x %s.", methods, ranks.size, loop.compute)
                with loop.prepared(sequences, targets[0][1]):
                    progress = Progress("Quantizing layer", len(model.layers))
                    loop.run(sequences, batch_size, report)
            qualities, sizes = _measure(loop, held_out, answers), _finish(loop, writers, probes)
        except torch.OutOfMemoryError as error:
            raise NeoError(
                "One layer does not fit in GPU memory even a window at a time; free the GPU, lower "
                "option.calib_max_seq_length, set option.rounding=nearest, or build ahead of time on a larger GPU."
            ) from error

    compute, starved = loop.compute, loop.starved
    del loop
    release_gpu_memory()
    shared: dict[str, Any] = {"seconds": time.monotonic() - started, "peak_memory_bytes": peak_memory_bytes()}
    shared["device"] = str(compute)
    if compute.device.type == "cuda":
        shared["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated(compute.device)
    remarks += notes.source_notes(model, leftovers)
    if starved:
        shared["starved_experts"] = notes.starved_experts(starved)
        remarks.append(notes.starvation_note(starved))
        log.info("%s", remarks[-1])
    for recipe, choice in zip(recipes, choices, strict=True):
        if own := [*remarks, *notes.transformers_notes(model, recipe)]:
            choice["notes"] = own
    results = zip(qualities, sizes, choices, strict=True)
    return [{"quality": quality, "size_bytes": size} | choice | shared for quality, size, choice in results]


def _open_source(folder: Path, recipes: Sequence[Recipe], trust_remote_code: bool) -> LazyModel:
    config = read_config(folder)
    if config.quantization and not (is_fp8_source(config) and all(recipe.scheme.is_4_bit for recipe in recipes)):
        raise InputError(f"The model in {folder} is already quantized, and only FP8 is taken further, to 4 bits.")
    model = LazyModel(folder, trust_remote_code)
    if model.graph.obstacle:
        raise InputError(f"{model.graph.obstacle} It can be served with option.quantize=none.")
    return model


def _check_text(model: LazyModel, recipes: Sequence[Recipe], sequences: Tensor, *other_ids: Tensor) -> None:
    if not sequences.numel() and any(recipe.needs_data for recipe in recipes):
        raise InputError("There are no calibration windows, and this method needs some; check option.calib_dataset.")
    largest = max((int(ids.max()) for ids in (sequences, *other_ids) if ids.numel()), default=0)
    if largest >= model.vocab_size:
        raise InputError(
            f"The tokenizer gives token {largest}, but the model has only {model.vocab_size}; "
            "use the tokenizer that belongs to these weights."
        )


def _measure(loop: LayerLoop, held_out: Tensor, answers: Tensor | None) -> Sequence[dict[str, Any] | None]:
    if not len(held_out):
        return [None] * len(loop.tracks)
    head, losses = loop.head, [track.layer_losses for track in loop.tracks]
    quantized = [head.states(track.held_out) for track in loop.tracks]
    return measure(head, held_out, head.states(loop.reference), quantized, losses, answers)


def _finish(loop: LayerLoop, writers: Sequence[CheckpointWriter], probes: Tensor) -> list[int]:
    described = (describe_probes(loop.head, probes, loop.head.states(track.probes)) for track in loop.tracks)
    return [writer.finish(each) for writer, each in zip(writers, described, strict=True)]


def peak_memory_bytes() -> int:
    """This process's peak resident memory, mapped files included."""
    with suppress(OSError, IndexError):  # getrusage would count a parent's memory from before the exec
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
