"""What the self-test measures of sound builds, and of the same with a fault, on the embedded runtime in bfloat16."""

import argparse
import asyncio
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file

from djl_neo import pipeline
from djl_neo.checkpoint.schema import read_manifest
from djl_neo.runtimes.embedded.serve import load
from djl_neo.runtimes.runtime import Runtime
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.server.selftest import Measurement, judge, measure, served_loss
from djl_neo.settings.sources import load_settings

QUICK = {"runtime": "embedded", "rounding": "nearest", "eval_size": "0"}
QUICK |= {"calib_size": "2", "calib_max_seq_length": "256"}


def exchange(one: str, other: str) -> Callable[[str], str]:
    pair = {one: other, other: one}
    return lambda name: re.sub("|".join(map(re.escape, pair)), lambda found: pair[found[0]], name)


def faults(layer: int) -> dict[str, Callable[[str], str]]:
    """Each gives the name under which a tensor is loaded."""
    return {
        "sound": lambda name: name,
        "gate and up swapped in one layer": exchange(f".{layer}.mlp.gate_proj", f".{layer}.mlp.up_proj"),
        "two layers swapped": exchange(f"layers.{layer}.", f"layers.{layer + 1}."),
    }


async def measure_with(checkpoint: Path, fault: Callable[[str], str]) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(checkpoint, scratch, dirs_exist_ok=True, copy_function=shutil.copyfile))
        tensors = load_file(checkpoint / "model.safetensors")
        save_file({fault(name): each for name, each in tensors.items()}, copy / "model.safetensors", {"format": "pt"})
        runtime = await load(copy, {}, ServingOptions(dtype="bf16"))
        runtime.decoding_steps = Runtime.decoding_steps
        try:
            return await measure(runtime, (read_manifest(checkpoint) or {})["probes"])
        finally:
            runtime.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="small, and named as Llama is")
    parser.add_argument("--layer", type=int, default=15, help="the one with the fault")
    parser.add_argument("methods", nargs="*", default=["awq", "fp8", "nvfp4"])
    arguments = parser.parse_args()
    for method in arguments.methods:
        with tempfile.TemporaryDirectory() as cache:
            built = pipeline.build(
                load_settings(arguments.model, QUICK | {"quantize": method, "build_cache_dir": cache})
            )
            for name, fault in faults(arguments.layer).items():
                found = asyncio.run(measure_with(built.checkpoint, fault))
                print(f"{method}, {name}: {served_loss(found)}")
                for check in judge(found):
                    print(f"    {check}{' FAILS' * check.fails}", flush=True)


if __name__ == "__main__":
    main()
