"""A build proper: quantizes a model folder by each recipe, writes the checkpoints, and measures what they lost."""

import logging
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from djl_neo.calibration.held_out import Reserve
from djl_neo.checkpoint.schema import is_fp8_source
from djl_neo.checkpoint.writer import CheckpointWriter
from djl_neo.errors import InputError, NeoError
from djl_neo.evaluate.probes import Probing, probe_samples
from djl_neo.evaluate.quality import Scores
from djl_neo.evaluate.scores import Comparison, Scorer
from djl_neo.formats.linear import StoredLayer
from djl_neo.host.background import BackgroundQueue
from djl_neo.host.compute import (
    ComputeDevice,
    choose_device,
    release_gpu_memory,
    release_host_memory,
    using_the_hardware,
)
from djl_neo.model.config import read_config
from djl_neo.model.features import with_image_features
from djl_neo.model.graph import Layer
from djl_neo.model.lazy import LazyModel
from djl_neo.model.leftovers import leftover_tensors
from djl_neo.model.sample import Sample
from djl_neo.model.skeleton import quietly
from djl_neo.pipeline import notes
from djl_neo.pipeline.inputs import model_files
from djl_neo.pipeline.originals import ModelFiles
from djl_neo.pipeline.resuming import BuildState, Unfinished
from djl_neo.progress import Progress
from djl_neo.quantize import workers
from djl_neo.quantize.fake_quant import as_served
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.sequential import QuantizationJob, SequentialQuantizer
from djl_neo.quantize.tables import round_head
from djl_neo.quantize.walk import Stream, layer_module
from djl_neo.store.digests import signature

log = logging.getLogger(__name__)

OnLayer = Callable[[int, int, float], None]  # is told this run's layers so far, their total, and its seconds


def build_checkpoints(
    model_folder: Path,
    targets: Sequence[tuple[Recipe, Path]],
    calibration: Sequence[Sample],
    held_out: Sequence[Sample],
    probe_prompts: Sequence[Sequence[int]] = (),
    batch_size: int | None = None,
    on_layer: OnLayer | None = None,
    trust_remote_code: bool = False,
    reserve: Reserve | None = None,
    unfinished: Unfinished | None = None,
) -> list[dict[str, Any]]:
    """Writes each recipe's checkpoint into its folder, from one calibration pass for all of them.

    Each result has `quality` (None if nothing is held out), `size_bytes`, `seconds`, `peak_memory_bytes` and `device`,
    and may have `notes`, `starved_experts` and `budget`.
    """
    started, compute = time.monotonic(), choose_device()
    recipes, probes = [recipe for recipe, _ in targets], probe_samples(probe_prompts)
    with using_the_hardware(), ExitStack() as stack:
        unfinished = unfinished or Unfinished(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        model = _open_source(model_folder, recipes, trust_remote_code, unfinished.source)
        if not calibration and any(recipe.needs_data for recipe in recipes):
            raise InputError("There is no calibration text, and this method needs some; check option.calib_dataset.")
        model.check_tokens([*calibration, *held_out, *probes])
        leftovers = leftover_tensors(model)
        remarks = list(notes.source_warnings(model, leftovers))
        for warning in remarks:
            log.warning("%s", warning)
        seen = with_image_features(model, [*calibration, *held_out], compute)
        calibration, held_out = seen[: len(calibration)], seen[len(calibration) :]
        state = BuildState(unfinished, compute, recipes, [*calibration, *held_out, *probes], batch_size)
        try:
            writers, budgets = [], list[dict[str, Any]]()
            for recipe, folder in targets:
                recipe, choice = state.spend_budget(model, recipe, calibration) if recipe.budget else (recipe, None)
                writers.append(stack.enter_context(CheckpointWriter(folder, model, recipe, leftovers.carried)))
                budgets.append({} if choice is None else {"budget": choice})
            state.start_writers(writers)
            job = QuantizationJob(
                model_folder, [writer.recipe for writer in writers], calibration, batch_size, trust_remote_code
            )
            sizes, scores, starved = _quantize_layers(model, job, writers, held_out, probes, compute, on_layer, state)
            scorer = Scorer(model, [folder for _, folder in targets], own_heads=False)
            qualities = scorer.conclude(scores, reserve or Reserve())
        except torch.OutOfMemoryError as error:
            raise NeoError(
                "One layer does not fit in GPU memory even a sequence at a time; free the GPU, lower "
                "option.calib_max_seq_length, set option.rounding=nearest, or build ahead of time on a larger GPU."
            ) from error

    release_gpu_memory()
    results = [{"quality": quality, "size_bytes": size} for quality, size in zip_longest(qualities, sizes)]
    shared: dict[str, Any] = {"seconds": time.monotonic() - started, "peak_memory_bytes": peak_memory_bytes()}
    shared["device"] = str(compute)
    if compute.device.type == "cuda":
        shared["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated(compute.device)
    remarks += [*notes.media_notes(model, calibration), *notes.source_notes(model, leftovers)]
    if starved:
        shared["starved_experts"] = notes.starved_experts(starved)
        remarks.append(notes.starvation_note(starved))
        log.info("%s", remarks[-1])
    for recipe, result, budget in zip(job.recipes, results, budgets, strict=True):
        own = [*remarks, *notes.transformers_notes(model, recipe)]
        result |= budget | ({"notes": own} if own else {}) | shared
    return results


def _quantize_layers(
    model: LazyModel,
    job: QuantizationJob,
    writers: Sequence[CheckpointWriter],
    held_out: Sequence[Sample],
    probe_inputs: Sequence[Sample],
    compute: ComputeDevice,
    on_layer: OnLayer | None,
    state: BuildState,
) -> tuple[list[int], list[Scores], dict[int, dict[int, int]]]:
    """Each checkpoint's size and scores, and the experts that saw too little text."""
    comparison = Comparison(model, [model.with_tables(writer.tables()) for writer in writers], held_out, compute)
    for number, recipe in enumerate(job.recipes):
        comparison.dither(number, recipe.schemes)
    probing = Probing(comparison.original.runner, probe_inputs, comparison.runners, compute)
    unwritten: list[Callable[[], None]] = []

    def store_and_score(layer: Layer, number: int, quantized: StoredLayer) -> None:
        unwritten.append(writing.start(partial(writers[number].write_layer, layer, quantized)))
        while len(unwritten) > writing.overlaps:
            unwritten.pop(0)()
        recipe = job.recipes[number]
        module = as_served(layer_module(layer, quantized, recipe.scheme, compute), recipe.dtype)
        comparison.advance(number, layer, module)
        probing.advance(number, layer, module)

    def streams() -> list[Stream]:
        return [*quantizer.streams, *comparison.streams, *probing.streams]

    def extras() -> dict[str, Any]:
        while unwritten:
            unwritten.pop(0)()
        return state.state_dict() | {"layer_losses": comparison.layer_losses, "starved": quantizer.starved}

    files = {name: signature(model.folder / name) for name in model_files(model.folder)}
    with workers.ranks_for(workers.Task(job, files, state.folder)) as ranks, BackgroundQueue(compute.device) as writing:
        log.info("Quantizing to %s on %d x %s.", ", ".join(each.method for each in job.recipes), ranks.size, compute)
        quantizer, snapshots = SequentialQuantizer(model, job, compute, ranks), state.snapshots
        if state.agree(ranks):
            log.info("Resuming an interrupted build, after %d of %d layers.", snapshots.layers_done, len(model.layers))
            comparison.layer_losses, quantizer.starved = state.saved["layer_losses"], state.saved["starved"]
        before, total = snapshots.layers_done, len(model.layers)
        with quietly(), quantizer.started(snapshots):
            progress = Progress("Quantizing layer", total, before)
            for done, step in enumerate(snapshots.walk(model, ranks, streams, extras), 1):
                comparison.advance_original(step)
                probing.advance_original(step)
                quantizer.quantize(step, partial(store_and_score, step.layer))
                progress.show(before + done)
                if on_layer:
                    on_layer(done, total - before, progress.elapsed)
            while unwritten:
                unwritten.pop()()
    for writer in writers:
        if writer.recipe.head and quantizer.head_inputs:
            log.info("Quantizing the head to %s.", writer.recipe.head.weight_format)
            writer.write_table("head", round_head(model, writer.recipe, quantizer.head_inputs))
            release_host_memory()
    quantizer.head_inputs = None  # before the original's head is read
    scores = comparison.scores()
    sizes = [writer.finish(probes) for writer, probes in zip(writers, probing.probes(), strict=True)]
    return sizes, scores, quantizer.starved


def _open_source(
    folder: Path, recipes: Sequence[Recipe], trust_remote_code: bool, files: ModelFiles | None
) -> LazyModel:
    config = read_config(folder)
    if config.quantization and not (is_fp8_source(config) and all(recipe.scheme.is_4_bit for recipe in recipes)):
        raise InputError(f"The model in {folder} is already quantized, and only FP8 is taken further, to 4 bits.")
    model = LazyModel(folder, trust_remote_code, files.will_read if files else None)
    if model.graph.obstacle:
        raise InputError(f"{model.graph.obstacle} It can be served with option.quantize=none.")
    return model


def peak_memory_bytes() -> int:
    """This process's peak resident memory, mapped files included."""
    with suppress(OSError, IndexError):  # getrusage would count a parent's memory from before the exec
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
