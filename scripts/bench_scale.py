"""Memory and time at scale, on random weights of real shapes. Each build has its own process; no network is needed."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from djl_neo.checkpoint.build import build_checkpoints
from djl_neo.checkpoint.shards import TensorFileWriter
from djl_neo.formats.scheme import Scheme
from djl_neo.model.skeleton import empty_model
from djl_neo.quantize.recipe import Recipe

KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
SHAPES = {
    "small": (1024, 2816, 16, 16, 32000),  # 26 MB a layer
    "8B": (4096, 14336, 32, 8, 128256),  # Llama 3
    "70B": (8192, 28672, 64, 8, 128256),
}
RECIPES = {
    "awq": Recipe("awq_w4a16", Scheme("int4", "group", 128), "bfloat16", "search"),
    "smoothquant": Recipe("smoothquant_int8", Scheme("int8", "channel", None, "int8", True), "bfloat16", "search"),
    "fp8": Recipe("fp8", Scheme("fp8", "tensor", None, "fp8"), "bfloat16"),
}
# Each run: the shape, its layers, and the calibration and held-out windows of 512 tokens.
STUDIES = {
    "depth": [("small", 4, 4, 1), ("small", 40, 4, 1)],
    "tokens": [("small", 2, 32, 0), ("small", 2, 320, 0)],
    "8b": [("8B", 2, 128, 8)],
    "70b": [("70B", 1, 16, 2)],
    "gpu": [("8B", 32, 128, 8)],
}


def write_random_model(folder: Path, shape: str, layers: int) -> None:
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"}
    sizes = dict(zip(KEYS, SHAPES[shape], strict=True)) | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    noise = torch.randn(1 << 25, generator=torch.Generator().manual_seed(0))
    with TensorFileWriter(folder / "model.safetensors") as file:
        for number, (name, tensor) in enumerate(empty_model(folder).state_dict().items()):
            if tensor.dim() == 1:
                file.write(name, torch.ones(tensor.shape, dtype=torch.bfloat16))
                continue
            # Drawing billions of numbers would take longer than the build, so blocks are shifted views of one draw.
            starts = (7919 * (number + block) % (1 << 20) for block in range(len(tensor)))
            blocks = (
                (noise[start : start + rows.numel()].view(rows.shape) * tensor.shape[1] ** -0.5).bfloat16()
                for rows, start in zip(tensor.split(1024), starts, strict=False)
            )
            file.write_blocks(name, blocks)


def build(model: Path, method: str, windows: int, held_out: int, vocabulary: int) -> dict[str, Any]:
    ids = torch.randint(vocabulary, (windows + held_out, 512), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=model) as output:
        targets = [(RECIPES[method], Path(output))]
        return build_checkpoints(model, targets, ids[:windows], ids[windows:], ids[:4, :48].tolist())[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES)[:-1], help=f"some of {', '.join(STUDIES)}")
    parser.add_argument("--method", choices=RECIPES, default="awq")
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # a build would take every GPU, and the aim is stated for one
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"{', '.join(unknown)}: the studies are {', '.join(STUDIES)}")
    if "gpu" in arguments.studies and not torch.cuda.is_available():
        sys.exit("The gpu study needs a CUDA device; `make bench-scale` runs on a CPU.")

    print(
        "| Shape | Layers | Windows | Held out | Seconds | Peak GB | Peak GPU GB | Device |\n|---|"
        + "--:|" * 6
        + "---|"
    )
    for shape, layers, windows, held_out in (run for study in arguments.studies for run in STUDIES[study]):
        with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as folder:
            write_random_model(Path(folder), shape, layers)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(build, Path(folder), arguments.method, windows, held_out, SHAPES[shape][-1])
                result = job.result()
        memory = (result.get(key, 0) / 1e9 for key in ("peak_memory_bytes", "peak_gpu_memory_bytes"))
        cells = [shape, layers, windows, held_out, f"{result['seconds']:.1f}", *(f"{size:.2f}" for size in memory)]
        print("| " + " | ".join(map(str, [*cells, result["device"]])) + " |", flush=True)


if __name__ == "__main__":
    main()
