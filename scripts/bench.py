"""The quantization benchmark: we and the peers on one model and one text, each in its own process, under one scorer."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from djl_neo.calibration.source import find_data
from djl_neo.calibration.windows import make_windows
from djl_neo.checkpoint.replay import replay
from djl_neo.host.arithmetic import allowed_cores, choose_arithmetic, using_the_hardware
from djl_neo.model.lazy import LazyModel
from djl_neo.model.source import ModelSource
from djl_neo.quantize.quality import measure
from djl_neo.quantize.simulation import Head
from djl_neo.store.entry import digest_of

SEED = 1234
# A shared host's noise can decide between contenders that take up to this many passes, so those are timed repeatedly.
CLOSE_RACE = 2
# Everyone gets the same threads and one GPU at most, and the tuning of glibc that djl_neo does for itself.
EQUAL_TERMS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(allowed_cores())),
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
TOOL_NAMES = {"ours": "djl_neo", "llm_compressor": "llm-compressor", "modelopt": "ModelOpt"}


@dataclass(frozen=True)
class Contender:
    format: str
    tool: str
    recipe: str
    options: dict[str, Any] = field(default_factory=dict)
    slow: bool = False

    @property
    def name(self) -> str:
        return f"{self.format}: {TOOL_NAMES[self.tool]} {self.recipe}"


def ours(number_format: str, **options: str) -> list[Contender]:
    return [
        Contender(number_format, "ours", "default", options),
        Contender(number_format, "ours", "nearest", options | {"rounding": "nearest"}),
    ]


def gptq(number_format: str, scheme: str, observer: str, slow: bool = False) -> Contender:
    options = {"scheme": scheme, "gptq": True, "observer": observer}
    return Contender(number_format, "llm_compressor", f"GPTQ {observer}", options, slow)


CONTENDERS = [
    *ours("INT4", quantize="awq"),
    gptq("INT4", "W4A16", "imatrix_mse"),
    Contender("INT4", "llm_compressor", "GPTQ", {"scheme": "W4A16", "gptq": True}, slow=True),
    Contender("INT4", "llm_compressor", "AWQ", {"scheme": "W4A16", "awq": True}, slow=True),
    Contender("INT4", "modelopt", "AWQ", {"config": "INT4_AWQ_CFG"}, slow=True),
    *ours("INT8", quantize="smoothquant"),
    Contender("INT8", "llm_compressor", "SmoothQuant GPTQ", {"scheme": "W8A8", "alpha": 0.8, "gptq": True}),
    Contender("INT8", "llm_compressor", "SmoothQuant", {"scheme": "W8A8", "alpha": 0.8}, slow=True),
    *ours("FP8 static", quantize="fp8"),
    Contender("FP8 static", "llm_compressor", "FP8", {"scheme": "FP8"}),
    Contender("FP8 static", "modelopt", "FP8", {"config": "FP8_DEFAULT_CFG"}),
    *ours("FP8 per token", quantize="smoothquant", dtype="fp8"),
    Contender("FP8 per token", "llm_compressor", "FP8_DYNAMIC", {"scheme": "FP8_DYNAMIC"}),
    *ours("FP8 blocks", quantize="fp8", fp8_scheme="FP8_BLOCK"),
    gptq("FP8 blocks", "FP8_BLOCK", "memoryless_minmax"),
    Contender("FP8 blocks", "llm_compressor", "FP8_BLOCK", {"scheme": "FP8_BLOCK"}, slow=True),
    *ours("INT4 zero points", quantize="awq", awq_zero_point="true"),
    gptq("INT4 zero points", "W4A16_ASYM", "imatrix_mse"),
    *ours("MXFP4", quantize="mxfp4"),
    gptq("MXFP4", "MXFP4A16", "imatrix_mse"),
    *ours("NVFP4 weights", quantize="nvfp4a16"),
    gptq("NVFP4 weights", "NVFP4A16", "imatrix_mse"),
    gptq("NVFP4 weights", "NVFP4A16", "nvfp4_expanded_imatrix"),
    *ours("NVFP4 both", quantize="nvfp4"),
    gptq("NVFP4 both", "NVFP4", "imatrix_mse"),
    gptq("NVFP4 both", "NVFP4", "nvfp4_expanded_imatrix"),
    Contender("NVFP4 both", "modelopt", "AWQ", {"config": "NVFP4_AWQ_LITE_CFG"}, slow=True),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", help="a text file; the built-in text by default")
    parser.add_argument("--evaluation", help="a text file; by default, windows held out from the calibration text")
    parser.add_argument("--windows", type=int, default=64, help="calibration windows of 512 tokens")
    parser.add_argument("--evaluation-windows", type=int, default=16, help="the file's first, of 1,024 tokens")
    parser.add_argument("--llm-compressor", default=".envs/llm-compressor/bin/python", help="its interpreter")
    parser.add_argument("--modelopt", default=".envs/modelopt/bin/python", help="its interpreter")
    parser.add_argument("--only", default="", help="a regular expression for the contenders to run")
    parser.add_argument("--slow", action="store_true", help="also the peers' slower and weaker recipes")
    parser.add_argument("--rounds", type=int, default=2, help="timings of the pass and of the quick contenders")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the peers' results for later runs")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    return parser.parse_args()


def prepare(arguments: argparse.Namespace, scratch: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """What every job shares, and our options. The peers get the very windows that those options give us."""
    source = ModelSource(arguments.model)
    tokenizer, config = source.tokenizer(), source.config()
    text = arguments.calibration and str(Path(arguments.calibration).resolve())
    data = find_data(text, None, None)
    if arguments.evaluation:
        ids = tokenizer(Path(arguments.evaluation).read_text(encoding="utf-8")).input_ids
        count = min(arguments.evaluation_windows, len(ids) // 1024)
        evaluation = torch.tensor(ids[: count * 1024]).view(count, 1024)
    else:
        split = make_windows(data, tokenizer, arguments.windows, 512, SEED, arguments.evaluation_windows)
        evaluation, text = split.held_out, str(scratch / "calibration.jsonl")
        rows = (json.dumps({"text": tokenizer.decode(window)}) + "\n" for window in split.calibration)
        Path(text).write_text("".join(rows))
        data = find_data(text, None, None)
    torch.save(make_windows(data, tokenizer, arguments.windows, 512, SEED, 0).calibration, scratch / "windows.pt")
    torch.save(evaluation, scratch / "evaluation.pt")
    group_size = 128 if all(inputs % 128 == 0 for _, inputs in config.outline.linears().values()) else 64
    shared = {name: str(scratch / f"{name}.pt") for name in ("windows", "evaluation")}
    options = {"calib_size": str(arguments.windows), "random_seed": str(SEED)} | (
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


def run_peer(python: str, job: dict[str, Any], scratch: Path, keep: Path) -> dict[str, Any]:
    """What an earlier run kept of the same job has no time, since that would not stand beside this run's pass."""
    texts = {name: hashlib.sha256(torch.load(job[name]).numpy()).hexdigest() for name in ("windows", "evaluation")}
    folder = keep.resolve() / digest_of(job | texts | {"best": None})
    if (folder / "result.json").exists():
        return json.loads((folder / "result.json").read_text()) | {"folder": folder, "seconds": None}
    folder.mkdir(parents=True, exist_ok=True)
    return run(python, job, scratch, folder)


def hidden_states(result: dict[str, Any], evaluation: torch.Tensor) -> torch.Tensor:
    """From the stored checkpoint. ModelOpt's simulated model exists only in its own process, which saved them."""
    if "checkpoint" in result:
        return replay(Path(result["checkpoint"]), evaluation)[1]
    return torch.load(result["folder"] / "hidden.pt")


def main() -> None:
    arguments = parse_arguments()
    chosen = [c for c in CONTENDERS if (arguments.slow or not c.slow) and re.search(arguments.only, c.name)]
    pythons = {"ours": sys.executable, "llm_compressor": arguments.llm_compressor, "modelopt": arguments.modelopt}
    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as name:
        scratch = Path(name)
        job, our_options = prepare(arguments, scratch)
        passes: list[float] = []
        runs: list[list[dict[str, Any]]] = [[] for _ in chosen]
        for _ in range(max(arguments.rounds, 1)):
            one_pass = run(sys.executable, job | {"tool": "forward_pass"}, scratch)
            print(f"One forward pass: {one_pass['seconds']:.1f} s with {one_pass['best']}", flush=True)
            job["best"] = one_pass["best"]
            passes.append(one_pass["seconds"])
            for contender, earlier in zip(chosen, runs, strict=True):
                kept = arguments.keep and contender.tool != "ours"
                if not earlier or (not kept and earlier[0]["seconds"] < CLOSE_RACE * passes[0]):
                    options = contender.options | (our_options if contender.tool == "ours" else {})
                    task = job | {"tool": contender.tool, "options": options}
                    call = partial(run_peer, keep=arguments.keep) if kept else run
                    earlier.append(call(pythons[contender.tool], task, scratch))
                    print(f"{contender.name}: {shown(earlier[-1]['seconds'], '.1f')} s", file=sys.stderr, flush=True)
        results = [min(each, key=lambda result: result["seconds"]) for each in runs]

        print("Scoring.", file=sys.stderr, flush=True)
        evaluation = torch.load(job["evaluation"])
        original = hidden_states(run(sys.executable, job | {"tool": "reference"}, scratch), evaluation)
        states = [hidden_states(result, evaluation) for result in results]
        with using_the_hardware():
            model, device = LazyModel(Path(job["model"])), choose_arithmetic().device
            head = Head(model.outer(device), device, model.vocab_size)
            scores = measure(head, evaluation, original, states, [[]] * len(states))

    rows = [
        {"format": contender.format, "tool": TOOL_NAMES[contender.tool], "recipe": contender.recipe}
        | {"seconds": result["seconds"], "passes": result["seconds"] and result["seconds"] / min(passes)}
        | {"seconds_by_round": [timing["seconds"] for timing in each]}
        | {"peak_memory_bytes": result["peak_memory_bytes"]}
        | {key: score[key] for key in ("kl", "kl_margin", "perplexity", "reference_perplexity")}
        for contender, each, result, score in zip(chosen, runs, results, scores, strict=True)
    ]
    print_table(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1) + "\n")


def shown(figure: float | None, spec: str) -> str:
    return "-" if figure is None else format(figure, spec)


def print_table(rows: list[dict[str, Any]]) -> None:
    print(
        "\n| Format | Tool and recipe | Seconds, by round | x one pass | Peak GB | KL | x best peer's KL | Perplexity |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for row in rows:
        peers = [other["kl"] for other in rows if other["format"] == row["format"] and other["tool"] != "djl_neo"]
        times = ", ".join(shown(seconds, ".1f") for seconds in row["seconds_by_round"])
        print(
            f"| {row['format']} | {row['tool']} {row['recipe']} | {times} | {shown(row['passes'], '.2f')} "
            f"| {row['peak_memory_bytes'] / 1e9:.2f} | {row['kl']:.4f} "
            f"| {format(row['kl'] / min(peers), '.2f') if peers else ''} | {row['perplexity']:.2f} |"
        )
    if rows:
        print(f"\nThe original's perplexity is {rows[0]['reference_perplexity']:.2f}.")


if __name__ == "__main__":
    main()
