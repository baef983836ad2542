"""Measures the memory and time of builds on random weights of real shapes, beside what `djl-neo check` predicts.

It fails if a build takes more memory than its bound, or if a study misses its aim. Each build has its own process, and
no network is needed.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from bench_models import write_config, write_random_model

from djl_neo.model.sample import text_sample
from djl_neo.pipeline.quantize import build_checkpoints
from djl_neo.planning.estimates import estimate, estimated_seconds
from djl_neo.planning.planner import make_plan
from djl_neo.runtimes.plan import Plan
from djl_neo.settings.sources import load_settings

METHODS = ("awq", "smoothquant", "fp8")
SIZES = ("layers", "sequences", "held_out")  # of a run, which the command line can change


@dataclass(frozen=True)
class Run:
    """The amount of text is the product's default unless a study says otherwise."""

    shape: str
    layers: int
    sequences: int = 128
    held_out: int = 8
    length: int = 512
    pickled: bool = False
    option: str = ""  # a further one, as NAME=VALUE


@dataclass(frozen=True)
class Figures:
    """Sizes are in GB."""

    seconds: float
    estimated_seconds: float
    cpu_seconds: float
    layer: float  # the largest one, as stored
    peak: float
    bound: float
    gpu_peak: float
    device: str
    starved: bool  # some expert saw too little text to take the ordinary path


@dataclass(frozen=True)
class Study:
    runs: Sequence[Run]
    aim: str = ""
    is_met: Callable[..., bool] = lambda *_: True  # given each run's figures
    by_default: bool = True
    # For runs on less text than the default: a cheap shape with the same memory per token. It is built on both amounts
    # of text, the difference in its peak is added to the runs' peaks, and the aim must hold for that sum.
    thin: str = ""


STUDIES = {
    "depth": Study(
        [Run("small", layers, 4, 1) for layers in (4, 40)],
        "ten times the layers add under 0.2 GB",
        lambda few, many: many.peak - few.peak < 0.2,
    ),
    **{
        name: Study(
            [Run("small", layers, 4, 1, option=option) for layers in (2, 12)],
            "six times the layers add under 0.2 GB",
            lambda few, many: many.peak - few.peak < 0.2,
        )
        for name, option in (("thorough", "rounding=thorough"), ("budget", "bits_per_weight=4.75"))
    },
    "tokens": Study([Run("small", 2, sequences, 0) for sequences in (32, 320)]),
    "length": Study(
        [Run("tiny", 2, 2, 1, length) for length in (4096, 8192, 16384)],
        "four times the length takes under twice the memory",
        lambda short, _, long: long.peak < 2 * short.peak,
    ),
    "sliding": Study(
        [Run("tiny Gemma 2", 2, 2, 1, length) for length in (4096, 4097)],
        "a token past the sliding window adds under 15%",
        lambda within, past: past.peak < 1.15 * within.peak,
    ),
    "bin": Study(
        [Run("tiny", layers, 1, 0, pickled=pickled) for layers in (4, 16, 48) for pickled in (False, True)],
        "48 layers from a .bin take under 1.5 times the CPU time of safetensors",
        lambda *runs: runs[-1].cpu_seconds < 1.5 * runs[-2].cpu_seconds,
    ),
    "experts": Study(
        [Run(shape, 1, 32, 1) for shape in ("8 experts", "64 experts")],
        "56 more experts, whose Hessians are 0.94 GB, add under 0.3 GB beyond their weights",
        lambda few, many: (many.peak - many.layer) - (few.peak - few.layer) < 0.3,
    ),
    "qwen3-moe": Study(
        [Run("Qwen3-30B-A3B", 2, 16, 1)], "it builds in 5 GB", lambda run: run.peak <= 5, thin="thin Qwen3"
    ),
    "mixtral": Study(
        [Run("Mixtral 8x7B", 1, 8, 1)], "it builds in 8 GB", lambda run: run.peak <= 8, thin="thin Mixtral"
    ),
    "vocabulary": Study([Run("Gemma 2 2B", 1, 4, 1)]),
    "8b": Study([Run("Llama 3 8B", 2)], by_default=False),
    "70b": Study([Run("Llama 3 70B", 1)], by_default=False),
    "gpu": Study([Run("Llama 3 8B", 32)], by_default=False),
}


def plan_for(model: Path, run: Run, method: str) -> Plan:
    sizes = {"calib_size": run.sequences, "eval_size": run.held_out, "calib_max_seq_length": run.length}
    options = {"quantize": method, "runtime": "embedded"} | {name: str(size) for name, size in sizes.items()}
    options |= dict(option.split("=") for option in run.option.split())
    return make_plan(load_settings(str(model), options))


def build(model: Path, run: Run, method: str) -> Figures:
    """As `djl-neo build` plans it, but on random tokens."""
    plan = plan_for(model, run, method)
    assert plan.recipe
    model_shape, seed = plan.config.shape, torch.Generator().manual_seed(0)
    ids = torch.randint(model_shape.vocab_size, (run.sequences + run.held_out, run.length), generator=seed)
    getattr(transformers, plan.config.architecture_name)  # imported on first use, which is not the build's time
    started = time.process_time()
    with tempfile.TemporaryDirectory(dir=model) as output:
        samples = list(map(text_sample, ids))
        text = samples[: run.sequences], samples[run.sequences :], ids[:4, :48].tolist()
        (result,) = build_checkpoints(model, [(plan.recipe, Path(output))], *text)
    return Figures(
        seconds=result["seconds"],
        estimated_seconds=estimated_seconds(plan),
        cpu_seconds=time.process_time() - started,
        layer=2 * max(layer.parameters for layer in model_shape.layers) / 1e9,
        peak=result["peak_memory_bytes"] / 1e9,
        bound=estimate(plan).build_memory_bytes / 1e9,
        gpu_peak=result.get("peak_gpu_memory_bytes", 0) / 1e9,
        device=result["device"],
        starved="starved_experts" in result,
    )


def measure(run: Run, method: str) -> Figures:
    """Prints the run's row."""
    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as folder:
        write_random_model(Path(folder), run.shape, run.layers, run.pickled)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(build, Path(folder), run, method).result()
    print_row(run, figures)
    return figures


def project(run: Run, figures: Figures, thin: str, method: str) -> Figures:
    """The run's figures for the default amount of text. Prints the rows that they come from, and their own."""
    whole = Run(run.shape, run.layers)
    if run == whole:
        return figures
    less, more = (measure(replace(each, shape=thin), method) for each in (run, whole))
    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as folder:
        write_config(Path(folder), run.shape, run.layers)
        bound = estimate(plan_for(Path(folder), whole, method)).build_memory_bytes / 1e9
    peak = figures.peak + more.peak - less.peak
    figures = replace(figures, seconds=0, estimated_seconds=0, cpu_seconds=0, peak=peak, bound=bound, gpu_peak=0)
    print_row(replace(whole, shape=f"{run.shape}, projected"), figures)
    return figures


def print_row(run: Run, figures: Figures) -> None:
    times = figures.seconds, figures.estimated_seconds, figures.cpu_seconds
    cells = [
        ", ".join(filter(None, (run.shape, ".bin" * run.pickled, run.option))),
        str(run.layers),
        f"{run.sequences}, {run.held_out} x {run.length}",
        *(f"{seconds:.1f}" if seconds else "" for seconds in times),
        *(f"{size:.2f}" for size in (figures.layer, figures.peak, figures.bound)),
        figures.device + (f", {figures.gpu_peak:.2f} GB" if figures.gpu_peak else ""),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name, study in STUDIES.items() if study.by_default]
    parser.add_argument("studies", nargs="*", default=usual, help=f"some of {', '.join(STUDIES)}")
    parser.add_argument("--method", choices=METHODS, default=METHODS[0])
    parser.add_argument("--float32", action="store_true", help="compute as an x86 CPU without bfloat16 does")
    for name in SIZES:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="instead of each run's own")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"{', '.join(unknown)}: the studies are {', '.join(STUDIES)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # a build would take every GPU, and the aim is stated for one
    if "gpu" in arguments.studies and not torch.cuda.is_available():
        sys.exit("The gpu study needs a CUDA device; `make bench-scale` runs on a CPU.")
    if arguments.float32:
        os.environ |= {"ATEN_CPU_CAPABILITY": "avx2", "CUDA_VISIBLE_DEVICES": ""}
    changes = {name: value for name in SIZES if (value := getattr(arguments, name)) is not None}

    titles = ["Layers", "Sequences, held out x tokens", "Seconds", "Estimated", "CPU seconds"]
    titles += ["Layer GB", "Peak GB", "Bound GB"]
    print(f"| Shape | {' | '.join(titles)} | Device |\n|---|{'--:|' * len(titles)}---|", flush=True)
    failures = []
    for name in arguments.studies:
        study = STUDIES[name]
        runs = [replace(run, **changes) for run in study.runs]
        results = measured = [measure(run, arguments.method) for run in runs]
        if study.thin:
            results = [project(*pair, study.thin, arguments.method) for pair in zip(runs, measured, strict=True)]
        failures += [
            f"{name}: the bound is {figures.bound:.2f} GB, and the build took {figures.peak:.2f}."
            for figures in dict.fromkeys([*measured, *results])
            if figures.bound < figures.peak
        ]
        if any(figures.starved for figures in measured):
            failures.append(f"{name}: some experts saw too little text to be measured; give more --sequences.")
        if not study.is_met(*results):
            failures.append(f"{name} misses its aim: {study.aim}.")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
