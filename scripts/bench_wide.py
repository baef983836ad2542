"""Times INT4 on one layer of Llama 3 8B's shape, with random weights, beside its forward pass and llm-compressor."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import torch
from bench import CONTENDERS, SEED, run
from bench_models import SHAPES, write_random_model

SHAPE = "layer of Llama 3 8B"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=128, help="of 512 tokens")
    parser.add_argument("--llm-compressor", default=".envs/llm-compressor/bin/python", help="its interpreter")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any: it insists on one")
    parser.add_argument("--only", default="", help="a regular expression for the contenders to run")
    arguments = parser.parse_args()
    chosen = [c for c in CONTENDERS if c.format == "INT4" and not c.optional and re.search(arguments.only, c.name)]
    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as name:
        (model := (scratch := Path(name)) / "model").mkdir()
        write_random_model(model, SHAPE, layers=1)
        seed = torch.Generator().manual_seed(SEED)
        ids = torch.randint(SHAPES[SHAPE]["vocab_size"], (arguments.sequences, 512), generator=seed)
        torch.save(ids, sequences := scratch / "sequences.pt")
        job = {"model": str(model), "sequences": str(sequences), "tokenizer": arguments.tokenizer}
        job |= {"group_size": 128, "is_wide": True}
        one_pass = run(sys.executable, job | {"tool": "forward_pass"}, scratch)
        print(f"One forward pass: {one_pass['seconds']:.1f} s with {one_pass['best']}\n")
        print("| A layer of Llama 3 8B | Seconds | x one pass | Peak GB |\n|---|--:|--:|--:|", flush=True)
        job |= {"best": one_pass["best"], "pass_seconds": one_pass["seconds"]}
        for contender in chosen:
            is_ours = contender.tool == "ours"
            task = job | {"tool": "our_layer" if is_ours else contender.tool, "options": contender.options}
            result = run(sys.executable if is_ours else arguments.llm_compressor, task, scratch)
            figures = f"{result['seconds']:.0f} | {result['passes']:.2f} | {result['peak_memory_bytes'] / 1e9:.2f}"
            print(f"| {contender.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
