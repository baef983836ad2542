"""The quantization benchmark: we and the peers on one model and one text, each in its own process, under one scorer."""

import argparse
import hashlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from djl_neo.calibration.sequences import make_sequences
from djl_neo.calibration.source import find_data
from djl_neo.evaluate.quality import Scores
from djl_neo.evaluate.scores import replay, token_figures
from djl_neo.host.compute import choose_device, using_the_hardware
from djl_neo.host.cores import allowed_cores
from djl_neo.model.lazy import LazyModel
from djl_neo.model.sample import text_sample
from djl_neo.model.source import ModelSource
from djl_neo.store.entry import digest_of

SEED = 1234
# Everyone gets the same threads and one GPU at most, and the tuning of glibc that djl_neo does for itself.
EQUAL_TERMS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(allowed_cores())),
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
TOOL_NAMES = {"ours": "djl_neo", "llm_compressor": "llm-compressor", "modelopt": "ModelOpt", "auto_round": "AutoRound"}


@dataclass(frozen=True)
class Contender:
    format: str
    tool: str
    recipe: str
    options: dict[str, Any] = field(default_factory=dict)
    optional: bool = False  # runs only with --slow

    @property
    def name(self) -> str:
        return f"{self.format}: {TOOL_NAMES[self.tool]} {self.recipe}"

    @property
    def is_quick(self) -> bool:
        """About one pass or less. A shared host's noise can decide between these, so each round times them all."""
        if self.tool == "ours":
            return self.options.get("rounding") != "thorough" and "bits_per_weight" not in self.options
        return self.recipe in ("FP8_DEFAULT_CFG", "FP8_DYNAMIC", "FP8_BLOCK")


def ours(number_format: str, thorough: bool = False, **options: str) -> list[Contender]:
    return [
        Contender(number_format, "ours", "default", options),
        Contender(number_format, "ours", "thorough", options | {"rounding": "thorough"}, optional=not thorough),
        Contender(number_format, "ours", "nearest", options | {"rounding": "nearest"}, optional=True),
    ]


def compressor(number_format: str, recipe: str, scheme: str, optional: bool = False, **options: Any) -> Contender:
    return Contender(number_format, "llm_compressor", recipe, {"scheme": scheme} | options, optional)


def gptq(number_format: str, scheme: str, observer: str, optional: bool = False) -> Contender:
    return compressor(number_format, f"GPTQ {observer}", scheme, optional, gptq=True, observer=observer)


def modelopt(number_format: str, config: str, optional: bool = False) -> Contender:
    return Contender(number_format, "modelopt", config, {"config": config}, optional)


CONTENDERS = [
    *ours("INT4", thorough=True, quantize="awq"),
    gptq("INT4", "W4A16", "imatrix_mse"),
    compressor("INT4", "GPTQ", "W4A16", optional=True, gptq=True),
    compressor("INT4", "AWQ", "W4A16", optional=True, awq=True),
    compressor("INT4", "AWQ GPTQ imatrix_mse", "W4A16", optional=True, awq=True, gptq=True, observer="imatrix_mse"),
    modelopt("INT4", "INT4_AWQ_CFG", optional=True),
    Contender("INT4", "auto_round", "200 steps", optional=True),
    *ours("INT4 zero points", quantize="awq", awq_zero_point="true"),
    gptq("INT4 zero points", "W4A16_ASYM", "imatrix_mse"),
    Contender("INT4 and more", "ours", "budget of 4.75", {"quantize": "awq", "bits_per_weight": "4.75"}),
    Contender("INT4 and more", "ours", "groups of 32", {"quantize": "awq", "awq_block_size": "32"}),
    Contender("INT4 and more", "ours", "outer layers in INT8", {"quantize": "awq", "module_formats": "{outer}"}),
    *ours("NVFP4 weights", thorough=True, quantize="nvfp4a16"),
    gptq("NVFP4 weights", "NVFP4A16", "nvfp4_expanded_imatrix"),
    gptq("NVFP4 weights", "NVFP4A16", "imatrix_mse", optional=True),
    *ours("NVFP4 both", thorough=True, quantize="nvfp4"),
    gptq("NVFP4 both", "NVFP4", "nvfp4_expanded_imatrix"),
    gptq("NVFP4 both", "NVFP4", "imatrix_mse", optional=True),
    modelopt("NVFP4 both", "NVFP4_DEFAULT_CFG"),
    modelopt("NVFP4 both", "NVFP4_AWQ_LITE_CFG", optional=True),
    *ours("MXFP4", quantize="mxfp4"),
    gptq("MXFP4", "MXFP4A16", "imatrix_mse"),
    *ours("INT8", quantize="smoothquant"),
    compressor("INT8", "SmoothQuant GPTQ", "W8A8", alpha=0.8, gptq=True),
    compressor("INT8", "SmoothQuant", "W8A8", optional=True, alpha=0.8),
    *ours("FP8 static", quantize="fp8"),
    modelopt("FP8 static", "FP8_DEFAULT_CFG"),
    compressor("FP8 static", "FP8", "FP8", optional=True),
    *ours("FP8 per token", quantize="fp8", fp8_scheme="FP8_DYNAMIC"),
    Contender("FP8 per token", "ours", "SmoothQuant", {"quantize": "smoothquant", "dtype": "fp8"}),
    compressor("FP8 per token", "FP8_DYNAMIC", "FP8_DYNAMIC"),
    *ours("FP8 blocks", quantize="fp8", fp8_scheme="FP8_BLOCK"),
    gptq("FP8 blocks", "FP8_BLOCK", "memoryless_minmax"),
    compressor("FP8 blocks", "FP8_BLOCK", "FP8_BLOCK", optional=True),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", help="a text file; the built-in text by default")
    parser.add_argument("--evaluation", help="a text file; by default, sequences held out from the calibration text")
    parser.add_argument("--sequences", type=int, default=64, help="calibration sequences of 512 tokens")
    parser.add_argument("--evaluation-sequences", type=int, default=16, help="the file's first, of 1,024 tokens")
    parser.add_argument("--llm-compressor", default=".envs/llm-compressor/bin/python", help="its interpreter")
    parser.add_argument("--modelopt", default=".envs/modelopt/bin/python", help="its interpreter")
    parser.add_argument("--only", default="", help="a regular expression for the contenders to run")
    parser.add_argument("--slow", action="store_true", help="also AutoRound, weaker recipes, and all our roundings")
    parser.add_argument("--rounds", type=int, default=2, help="timings of the pass and of the quick contenders")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the slow peers' results for later runs")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    return parser.parse_args()


def prepare(arguments: argparse.Namespace, scratch: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """What every job shares, and our options. The peers get the very sequences that those options give us."""
    source = ModelSource(arguments.model)
    tokenizer, config = source.tokenizer(), source.config()
    text = arguments.calibration and str(Path(arguments.calibration).resolve())
    data = find_data(text, None, None)
    if arguments.evaluation:
        ids = tokenizer(Path(arguments.evaluation).read_text(encoding="utf-8")).input_ids
        count = min(arguments.evaluation_sequences, len(ids) // 1024)
        evaluation = torch.tensor(ids[: count * 1024]).view(count, 1024)
    else:
        split = make_sequences(data, tokenizer, arguments.sequences, 512, SEED, arguments.evaluation_sequences)
        held_out = torch.cat([sample.ids for sample in split.held_out.samples])
        evaluation, text = held_out[: len(held_out) // 512 * 512].view(-1, 512), str(scratch / "calibration.jsonl")
        rows = (json.dumps({"text": tokenizer.decode(sequence)}) + "\n" for sequence in split.calibration)
        Path(text).write_text("".join(rows))
        data = find_data(text, None, None)
    torch.save(make_sequences(data, tokenizer, arguments.sequences, 512, SEED, 0).calibration, scratch / "sequences.pt")
    torch.save(evaluation, scratch / "evaluation.pt")
    group_size = 128 if all(inputs % 128 == 0 for _, inputs in config.shape.linears().values()) else 64
    shared = {name: str(scratch / f"{name}.pt") for name in ("sequences", "evaluation")}
    options = {"calib_size": str(arguments.sequences), "random_seed": str(SEED)} | (
        {"calib_dataset": text} if text else {}
    )
    return shared | {"model": str(source.folder().resolve()), "group_size": group_size}, options


def run(python: str, job: dict[str, Any], scratch: Path, folder: Path | None = None) -> dict[str, Any]:
    folder = folder or Path(tempfile.mkdtemp(dir=scratch))
    command = [str(Path(python).absolute()), str(Path(__file__).with_name("bench_contender.py").absolute())]
    request = json.dumps(job | {"folder": str(folder)})
    process = subprocess.run(
        command, input=request, text=True, capture_output=True, cwd=folder, env=os.environ | EQUAL_TERMS
    )
    if process.returncode:
        sys.exit(f"{job['tool']} {job.get('options', '')} failed:\n{process.stderr[-4000:]}")
    return json.loads((folder / "result.json").read_text()) | {"folder": folder}


def run_or_reuse(python: str, job: dict[str, Any], scratch: Path, keep: Path | None) -> dict[str, Any]:
    """What an earlier run kept of the same job has no seconds, only its passes: a ratio measured in that run."""
    if not keep:
        return run(python, job, scratch)
    texts = {name: hashlib.sha256(torch.load(job[name]).numpy()).hexdigest() for name in ("sequences", "evaluation")}
    folder = keep.resolve() / digest_of(job | texts | {"best": None, "pass_seconds": None})
    if (folder / "result.json").exists():
        return json.loads((folder / "result.json").read_text()) | {"folder": folder, "seconds": None}
    folder.mkdir(parents=True, exist_ok=True)
    return run(python, job, scratch, folder)


def hidden_states(result: dict[str, Any], evaluation: torch.Tensor) -> torch.Tensor:
    """From the stored checkpoint. A simulated model exists only in its own process, which saved them."""
    if not (saved := result["folder"] / "hidden.pt").exists():
        torch.save(torch.stack(replay(Path(result["checkpoint"]), list(map(text_sample, evaluation))).states()), saved)
    return torch.load(saved)


def with_outer_layers(options: dict[str, str], model: str) -> dict[str, str]:
    """The obvious way to spend half a bit: an eighth of the layers in INT8, the first and the last."""
    if options.get("module_formats") != "{outer}":
        return options
    layers = len(ModelSource(model).config().shape.layers)
    each = max(1, round(layers / 16))
    return options | {"module_formats": ",".join(f"layers.{n % layers}:int8" for n in range(-each, each))}


def race(
    chosen: list[Contender], job: dict[str, Any], our_options: dict[str, str], arguments: argparse.Namespace
) -> list[list[dict[str, Any]]]:
    """Each contender's results, by round. Their times in passes are against the quickest pass of any round."""
    scratch, peers = Path(job["sequences"]).parent, arguments.llm_compressor
    pythons = {"ours": sys.executable, "llm_compressor": peers, "auto_round": peers, "modelopt": arguments.modelopt}
    runs: list[list[dict[str, Any]]] = [[] for _ in chosen]
    quickest = math.inf
    for _ in range(max(arguments.rounds, 1)):
        one_pass = run(sys.executable, job | {"tool": "forward_pass"}, scratch)
        print(f"One forward pass: {one_pass['seconds']:.1f} s with {one_pass['best']}", flush=True)
        quickest = min(quickest, one_pass["seconds"])
        job = job | {"best": one_pass["best"], "pass_seconds": one_pass["seconds"]}
        for contender, earlier in zip(chosen, runs, strict=True):
            if earlier and not contender.is_quick:
                continue
            options, keep = contender.options, None if contender.is_quick else arguments.keep
            if contender.tool == "ours":
                options, keep = with_outer_layers(options, job["model"]) | our_options, None
            task = job | {"tool": contender.tool, "options": options}
            earlier.append(run_or_reuse(pythons[contender.tool], task, scratch, keep))
            print(f"{contender.name}: {earlier[-1]['passes']:.2f} passes", file=sys.stderr, flush=True)
    return [[r | {"passes": r["seconds"] / quickest} if r["seconds"] else r for r in each] for each in runs]


def score(results: list[dict[str, Any]], job: dict[str, Any], keep: Path | None) -> list[dict[str, Any]]:
    evaluation, scratch = torch.load(job["evaluation"]), Path(job["sequences"]).parent
    original = hidden_states(run_or_reuse(sys.executable, job | {"tool": "reference"}, scratch, keep), evaluation)
    states = [hidden_states(result, evaluation) for result in results]
    with using_the_hardware():
        model, device = LazyModel(Path(job["model"])), choose_device().device
        runner, samples = model.runner(device), list(map(text_sample, evaluation))
        reference, *others = ((runner, each.flatten(0, 1)) for each in (original, *states))
        return [
            Scores(samples, each).quality()
            for each in token_figures(samples, reference, others, model.vocab_size, device)
        ]


def main() -> None:
    arguments = parse_arguments()
    chosen = [c for c in CONTENDERS if (arguments.slow or not c.optional) and re.search(arguments.only, c.name)]
    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as scratch:
        job, our_options = prepare(arguments, Path(scratch))
        runs = race(chosen, job, our_options, arguments)
        print("Scoring.", file=sys.stderr, flush=True)
        scores = score([each[0] for each in runs], job, arguments.keep)
    rows = [
        {"format": contender.format, "tool": TOOL_NAMES[contender.tool], "recipe": contender.recipe}
        | min(({key: result[key] for key in ("passes", "seconds")} for result in each), key=itemgetter("passes"))
        | {"seconds_by_round": [result["seconds"] for result in each]}
        | {key: each[0].get(key) for key in ("peak_memory_bytes", "bits_per_weight")}
        | {key: scored[key] for key in ("kl", "kl_margin", "perplexity", "reference_perplexity")}
        for contender, each, scored in zip(chosen, runs, scores, strict=True)
    ]
    print_table(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1) + "\n")


def shown(figure: float | None, spec: str) -> str:
    return "-" if figure is None else format(figure, spec)


def print_table(rows: list[dict[str, Any]]) -> None:
    print("\n| Format | Tool and recipe | Bits | Seconds, by round | x one pass | Peak GB | KL | x best peer's KL |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for row in rows:
        peers = [other["kl"] for other in rows if other["format"] == row["format"] and other["tool"] != "djl_neo"]
        times = ", ".join(shown(seconds, ".0f") for seconds in row["seconds_by_round"])
        print(
            f"| {row['format']} | {row['tool']} {row['recipe']} | {shown(row['bits_per_weight'], '.2f')} | {times} "
            f"| {row['passes']:.2f} | {row['peak_memory_bytes'] / 1e9:.2f} | {row['kl']:.4f} "
            f"| {format(row['kl'] / min(peers), '.2f') if peers else ''} |"
        )
    if rows:
        print(f"\nThe original's perplexity is {rows[0]['reference_perplexity']:.2f}.")


if __name__ == "__main__":
    main()
