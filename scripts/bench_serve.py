"""The embedded runtime's speed on one stream: buckets against none, and INT8 and INT4 against `generate`.

Every contender has a process of its own, so its memory is its own. They take turns round by round, so a change in
the machine's load reaches all of them. Ours are timed at `Endpoint`, from the request's bytes to the last JSON line.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import transformers

from djl_neo.host.compute import choose_device
from djl_neo.host.cores import allowed_cores
from djl_neo.model.source import ModelSource
from djl_neo.pipeline import build
from djl_neo.runtimes.embedded.endpoint import Endpoint
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.settings.sources import load_settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "The lighthouse had stood on the northern cliff for two hundred years, and in all that time its lamp had failed "
    "only once. This is the story of that night, as the keeper's daughter told it many years later."
)
METHODS = {"INT8": "smoothquant", "INT4": "awq"}
# Speed does not depend on how well the weights were rounded, so the builds are the quickest possible.
QUICK_BUILD = {"runtime": "embedded", "rounding": "nearest", "calib_size": "2", "eval_size": "0"}
FLOAT_TYPES = ("bfloat16", "float16", "float32")
LARGE_CACHE = 8192
BUCKET_TARGET, STREAM_TARGET = 1.6, 1.5

# Generates so many tokens, and gives the time at which each arrived.
Generator = Callable[[int], list[float]]


def embedded(folder: Path, options: dict[str, Any]) -> Generator:
    endpoint = Endpoint(folder, ServingOptions(**options))

    def generate(count: int) -> list[float]:
        body = {"prompt": PROMPT, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True}
        return [time.perf_counter() for _ in endpoint.submit(json.dumps(body).encode())]

    return generate


def reference(folder: Path, dtype: str) -> Generator:
    device, tokenizer = choose_device().device, ModelSource(str(folder)).tokenizer()
    keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **{keyword: getattr(torch, dtype)}).to(device)

    @torch.inference_mode()
    def generate(count: int) -> list[float]:
        times: list[float] = []
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        inputs = tokenizer(PROMPT, return_tensors="pt").to(device)
        model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False, streamer=clock)
        return times[1:]  # the first is the prompt's

    return generate


class Contender:
    """What a child process holds between rounds."""

    generate: Generator
    bytes_before: int

    @classmethod
    def load(cls, make: Callable[..., Generator], *arguments: Any) -> None:
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(allowed_cores())
        for name in ("AutoModelForCausalLM", "AutoTokenizer", "LlamaForCausalLM"):
            getattr(transformers, name)  # imported on first use, which is not the model's memory
        cls.bytes_before = psutil.Process().memory_info().rss
        cls.generate = make(*arguments)
        cls.generate(4)

    @classmethod
    def run(cls, count: int) -> dict[str, float]:
        started = time.perf_counter()
        times = cls.generate(count)
        if len(times) != count:
            raise RuntimeError(f"{len(times)} tokens came instead of {count}")
        return {
            "tokens_per_second": count / (times[-1] - started),
            "first_token_ms": 1000 * (times[0] - started),
            "memory_mib": (psutil.Process().memory_info().rss - cls.bytes_before) / 2**20,
        }


def measure(contenders: dict[str, tuple[Any, ...]], count: int, rounds: int) -> dict[str, dict[str, float]]:
    """Each contender's medians over the rounds."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contenders}
        for loading in [processes[name].submit(Contender.load, *how) for name, how in contenders.items()]:
            loading.result()
        runs = [
            {name: process.submit(Contender.run, count).result() for name, process in processes.items()}
            for _ in range(rounds)
        ]
    return {
        name: {figure: statistics.median(run[name][figure] for run in runs) for figure in runs[0][name]}
        for name in contenders
    }


def benchmark(model: str, count: int, rounds: int, scratch: Path) -> dict[str, Any]:
    original = ModelSource(model).folder()
    overrides = QUICK_BUILD | {"build_cache_dir": str(scratch)}
    folders = {
        name: build(load_settings(model, overrides | {"quantize": method})).deployment
        for name, method in METHODS.items()
    }
    bucketed, whole = (f"INT4, cache of {LARGE_CACHE}, {buckets}" for buckets in ("buckets of 128", "no buckets"))
    fitting = {"max_seq_len": count + 128}  # `generate` holds no more cache than it needs, either
    contenders: dict[str, tuple[Any, ...]] = {
        **{f"generate, {dtype}": (reference, original, dtype) for dtype in FLOAT_TYPES},
        **{name: (embedded, folder, fitting) for name, folder in folders.items()},
        bucketed: (embedded, folders["INT4"], {"max_seq_len": LARGE_CACHE, "bucket_size": 128}),
        whole: (embedded, folders["INT4"], {"max_seq_len": LARGE_CACHE, "bucket_size": 0}),
    }
    figures = measure(contenders, count, rounds)
    speed = {name: row["tokens_per_second"] for name, row in figures.items()}
    float_types = {dtype: speed[f"generate, {dtype}"] for dtype in FLOAT_TYPES}
    return {
        "model": model,
        "hardware": f"{choose_device()}, {allowed_cores()} threads",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "new_tokens": count,
        "rounds": rounds,
        "float_types": float_types,
        "contenders": figures,
        "bucket_gain": speed[bucketed] / speed[whole],
        "gain_over_generate": {name: speed[name] / max(float_types.values()) for name in METHODS},
    }


def show(result: dict[str, Any]) -> None:
    print(f"{result['model']}, {result['hardware']}: {result['new_tokens']} tokens, medians of {result['rounds']}")
    print(f"\n{'':38}{'tokens/s':>10}{'first token, ms':>18}{'resident MiB added':>21}")
    for name, row in result["contenders"].items():
        print(f"{name:38}{row['tokens_per_second']:10.1f}{row['first_token_ms']:18.0f}{row['memory_mib']:21.0f}")
    print(f"\nBuckets against none: {result['bucket_gain']:.2f} x (target {BUCKET_TARGET})")
    gains = ", ".join(f"{name} {gain:.2f} x" for name, gain in result["gain_over_generate"].items())
    print(f"Against the quickest generate: {gains} (target {STREAM_TARGET} for either)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder or a Hub id")
    parser.add_argument("--new-tokens", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = benchmark(arguments.model, arguments.new_tokens, arguments.rounds, Path(scratch))
    show(result)
    if arguments.json:
        arguments.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
