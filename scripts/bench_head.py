"""What each head_format and embedding_format saves and loses beside INT4 layers, which are built only once."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.checkpoint.writer import CheckpointWriter
from djl_neo.evaluate.quality import Scores
from djl_neo.evaluate.scores import stored_module, token_figures
from djl_neo.host.compute import choose_device, using_the_hardware
from djl_neo.model.lazy import LazyModel
from djl_neo.pipeline.checkpoint import quantized
from djl_neo.pipeline.text import sequences_for
from djl_neo.planning.estimates import weight_bytes
from djl_neo.planning.planner import make_plan
from djl_neo.quantize.distributed import ONE_RANK
from djl_neo.quantize.tables import observe_head, round_embedding, round_head
from djl_neo.quantize.walk import Stream, walk
from djl_neo.report import figures
from djl_neo.runtimes.plan import Plan
from djl_neo.settings.sources import load_settings
from djl_neo.store.cache import open_cache

# Each is a head's format, an embedding's, and the head's rounding.
ROWS = [(head, "none", "compensated") for head in ("none", "fp8", "int8", "nvfp4", "int4")]
ROWS += [("int4", "none", "nearest"), ("fp8", "int4", "compensated"), ("int4", "int4", "compensated")]


def measure(plans: list[Plan], layers: Checkpoint, scratch: Path, stack: ExitStack) -> list[list[str]]:
    """For each plan, the KL and the top-1 agreement, and the KL that its head would have on the original's layers."""
    model, compute, text = LazyModel(plans[0].source.folder()), choose_device(), sequences_for(plans[0])
    recipes, samples = [plan.recipe for plan in plans if plan.recipe], text.held_out.samples
    runner = model.runner(compute.device)
    calibration = Stream(runner, text.samples, compute, compute.dtype)
    original, writers, runners, streams = Stream(runner, samples, compute), [], [], {}
    for recipe in recipes:
        writer = stack.enter_context(CheckpointWriter(Path(tempfile.mkdtemp(dir=scratch)), model, recipe, ()))
        if recipe.embedding:
            writer.write_table("embedding", round_embedding(model, recipe, compute.device))
        writers.append(writer)
        if recipe.embedding not in streams:  # only another embedding takes another pass
            streams[recipe.embedding] = Stream(
                model.with_tables(writer.tables()).runner(compute.device), samples, compute
            )

    for step, layer in zip(walk(model, compute), layers.model.layers, strict=True):
        calibration.advance(step.layer, step.module(compute.dtype))
        original.advance(step.layer, step.module())
        module = stored_module(layers, layer, compute)
        for stream in streams.values():
            stream.advance(layer, module)

    inputs = observe_head(model, calibration, recipes, compute, ONE_RANK)
    for writer in writers:
        if writer.recipe.head:
            writer.write_table("head", round_head(model, writer.recipe, inputs))
        runners.append(model.with_tables(writer.tables()).runner(compute.device))
    exact = torch.cat(original.states())
    outputs = [
        (own, torch.cat(streams[recipe.embedding].states())) for own, recipe in zip(runners, recipes, strict=True)
    ]
    outputs += [(own, exact) for own in runners]
    found = token_figures(samples, (runner, exact), outputs, model.vocab_size, compute.device)
    qualities = [figures.judged(Scores(samples, each).quality())[1] for each in found]
    return [
        [figures.kl(whole), f"{whole['top1']:.1%}", figures.kl(alone)]
        for whole, alone in zip(qualities, qualities[len(plans) :], strict=False)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--calib-size", default="32", help="sequences of the built-in text")
    parser.add_argument("--cache", help="a folder that keeps the layers for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        options = {"quantize": "gptq", "runtime": "embedded", "calib_size": arguments.calib_size}
        options["build_cache_dir"] = arguments.cache or f"{scratch}/cache"
        changes = (dict(zip(("head_format", "embedding_format", "rounding"), row, strict=True)) for row in ROWS)
        settings = [load_settings(arguments.model, options | each) for each in changes]
        plans = list(map(make_plan, settings))
        (built,) = quantized(plans[:1], open_cache(settings[0].options.build_cache_dir, settings[0].home))
        with using_the_hardware():
            measured = measure(plans, Checkpoint(built.folder), Path(scratch), stack)

    rows = [["head", "embedding", "rounding", "size", "head's size", "KL", "top-1 agreement", "KL of the head alone"]]
    for row, plan, cells in zip(ROWS, plans, measured, strict=True):
        shape, head = plan.config.shape.tables["head"].shape, plan.tables.get("head")
        head_bytes = (head.stored_bits(shape, 16) if head else 16 * shape[0] * shape[1]) // 8
        rows.append([*row, figures.size(weight_bytes(plan)), figures.size(head_bytes), *cells])
    print(figures.table(rows))


if __name__ == "__main__":
    main()
