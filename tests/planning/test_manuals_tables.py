"""Reads the manual's tables of what runs where, and puts each of their statements to the planner."""

import re
from pathlib import Path

import pytest

from djl_neo.planning.checks import refusal

DOCS = Path(__file__).parents[2] / "docs"
CAPABILITIES = (8.0, 8.6, 8.9, 9.0, 10.0, 12.0)
RUNTIMES = {"trtllm": "1.0", "trtllm_pytorch": "1.3", "vllm": "0.33"}
STATIC = "quantize=smoothquant smoothquant_per_token=false"
SCHEMES = {
    "none": "quantize=none",
    "FP8, static, per tensor": "quantize=fp8",
    "FP8, per token": "quantize=fp8 fp8_scheme=FP8_DYNAMIC",
    "FP8, static, per-channel weights": f"{STATIC} dtype=fp8 smoothquant_per_channel=true",
    "Block FP8": "quantize=fp8 fp8_scheme=FP8_BLOCK",
    "INT8, static": STATIC,
    "INT8, per token": "quantize=smoothquant smoothquant_per_token=true",
    "INT4": "quantize=awq",
    "INT4 with zero points": "quantize=awq awq_zero_point=true",
    "W4A8": "quantize=awq q_format=w4a8_awq",
    "`nvfp4`": "quantize=nvfp4",
    "`nvfp4a16`": "quantize=nvfp4a16",
    "`mxfp4`": "quantize=mxfp4",
    "`mxfp8`": "quantize=mxfp8",
}
# These go with a scheme, whose own GPUs limit them, so each is asked on Hopper alone.
ADDITIONS = {
    "`module_formats`": "quantize=fp8 module_formats=mlp:int4",
    "`bits_per_weight`": "quantize=awq bits_per_weight=6",
    "`head_format`, `embedding_format`": "quantize=awq head_format=fp8 embedding_format=int4",
    "FP8 KV cache": "quantize=awq kv_cache_quant_algo=fp8",
    "INT8 KV cache": "quantize=awq kv_cache_quant_algo=int8",
}
FAMILIES = {
    "MoE": "mixtral",
    "Mixtral": "mixtral",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Gemma 2": "gemma2",
    "Phi-3": "phi3",
}
# What an image adds, in the manual's words: a model, and options that need it.
ADDED = {
    "NVFP4": ("tinyllama", "quantize=nvfp4"),
    "W4A8": ("tinyllama", "quantize=awq dtype=fp8"),
    "mixed precision": ("tinyllama", ADDITIONS["`module_formats`"]),
    "INT8 MoE": ("mixtral", "quantize=int8"),
    "block FP8,": ("tinyllama", SCHEMES["Block FP8"]),
    "MXFP4,": ("tinyllama", "quantize=mxfp4"),
    "unquantized experts": ("mixtral", "quantize=fp8 exclude_modules=layers.0.*.experts"),
    "block FP8 below": ("tinyllama", f"{SCHEMES['Block FP8']} target_gpu=L4"),
    "stored fused": ("phi3", "quantize=fp8 target_gpu=A100"),
    "MXFP8;": ("tinyllama", "quantize=mxfp8"),
    "quantized head": ("tinyllama", "quantize=fp8 head_format=fp8"),
    "INT4 where": ("smollm", "quantize=awq"),
    "Gemma 1": ("gemma", "quantize=fp8 kv_cache_quant_algo=fp8"),
    "zero points in experts": ("mixtral", SCHEMES["INT4 with zero points"]),
    "Marlin's padding": ("smollm", "quantize=fp8 target_gpu=A10G"),
}


def table(page, header):
    text = (DOCS / page).read_text(encoding="utf-8")
    lines = text[text.index(header) :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


CELLS = {name: dict(zip(RUNTIMES, cells, strict=True)) for name, *cells in table("options.md", "| Scheme | `trtllm`")}


def clauses(name, runtime):
    cell = CELLS["INT4" if CELLS[name][runtime] == "as INT4" else name][runtime]
    first, *others = cell.split("; ")
    if first == "the same":  # as the cell to its left, but for the families
        return [clause for clause in clauses(name, "trtllm") if not clause.startswith("not ")] + others
    return [first, *others]


def includes(gpus, capability):
    if gpus in ("yes", "no", "only `none`"):
        return gpus == "yes"
    for part in gpus.removesuffix("*").split(", "):
        low, _, high = re.sub(r"(\d+)\.x", r"\1.0–\1.9", part).replace("+", "–99").partition("–")
        if float(low) <= capability <= float(high or low):
            return True
    return False


def test_every_row_is_known_here():
    assert CELLS.keys() == SCHEMES.keys() | ADDITIONS.keys()


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", SCHEMES | ADDITIONS)
def test_a_cell_says_what_the_planner_does(host, name, runtime):
    def options(capability, more=""):
        target = f"runtime={runtime} target_runtime_version={RUNTIMES[runtime]} target_compute_capability={capability}"
        return f"{target} {(SCHEMES | ADDITIONS)[name]} {more}"

    def takes(capability, more="", model="llama-8b"):
        return refusal(host.model(model, num_hidden_layers=2).plan, options(capability, more)) is None

    gpus, *limits = clauses(name, runtime)
    for capability in CAPABILITIES if name in SCHEMES else [9.0]:
        assert takes(capability) == (includes(gpus, capability) or gpus.endswith("*")), capability
        if gpus.endswith("*"):
            warned = any("computes in 16 bits" in each for each in host.plan(options(capability)).warnings)
            assert warned != includes(gpus, capability), capability
    if not (best := next((each for each in reversed(CAPABILITIES) if includes(gpus, each)), None)) or name in ADDITIONS:
        return
    if "dtype" not in SCHEMES[name]:
        assert takes(best, "dtype=fp16") == ("bfloat16" not in limits)
    ruled_out = [word for limit in limits if re.match("not? ", limit) for word in limit.partition(" ")[2].split(", ")]
    for model in set(FAMILIES.values()) if runtime == "vllm" else {FAMILIES[w] for w in ruled_out if w in FAMILIES}:
        assert takes(best, model=model) == all(FAMILIES.get(word) != model for word in ruled_out), model
    for sizes in (re.findall(r"\d+", limit) for limit in limits if limit.startswith("groups of")):
        assert [size for size in ("32", "64", "128") if takes(best, f"awq_block_size={size}")] == sizes


@pytest.mark.parametrize("feature", ADDED)
def test_an_image_adds_what_the_manual_says(host, feature):
    rows = table("images.md", "| LMI | vLLM |")
    (added,) = [number for number, (_, _, adds) in enumerate(rows) if feature in adds]
    model, options = ADDED[feature]
    host.model(model, num_hidden_layers=2)
    before, first = re.findall(r"[\d.]+", rows[added - 1][1])[-1], re.findall(r"[\d.]+", rows[added][1])[0]
    assert "or later" in host.refusal(f"runtime=vllm {options} target_runtime_version={before}")
    host.plan(f"runtime=vllm {options} target_runtime_version={first}")
