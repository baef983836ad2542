"""One contender of the quantization benchmark, in a process and an environment of its own.

It reads a job from standard input, and leaves `result.json` and a checkpoint or hidden states in the job's folder.
A peer is timed on its quantization call alone. We are timed on the whole build, from reading files to publishing.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

Job = dict[str, Any]


def peak_memory_bytes() -> int:
    """A peer's environment has no djl_neo to ask."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def timed(action: Callable[[], object]) -> dict[str, Any]:
    started = time.perf_counter()
    action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "peak_memory_bytes": peak_memory_bytes()}


def load(job: Job, dtype: str, attention: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=getattr(torch, dtype), attn_implementation=attention
    )
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


@torch.no_grad()
def run_decoder(model: Any, sequences: torch.Tensor, batch: int) -> None:
    for ids in sequences.split(batch):
        model.model(ids.to(model.device), use_cache=False)


def save_hidden_states(model: Any, job: Job) -> None:
    """The input of the final norm on the evaluation sequences, which is what the scorer takes."""
    states: list[torch.Tensor] = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].cpu()))
    run_decoder(model, torch.load(job["evaluation"]), 2)
    torch.save(torch.cat(states), Path(job["folder"], "hidden.pt"))


def two_layers(job: Job, dtype: str, attention: str) -> Any:
    model = load(job, dtype, attention)
    model.model.layers = model.model.layers[:2]
    return model


def plausible_types(job: Job, sequences: torch.Tensor) -> list[str]:
    """Emulated bfloat16 is several times slower, and trying all its settings would take minutes."""
    seconds = {}
    for dtype in ("bfloat16", "float32"):
        trial = partial(run_decoder, two_layers(job, dtype, "sdpa"), sequences[:1], 1)
        seconds[dtype] = min(timed(trial)["seconds"] for _ in range(3))
    return [dtype for dtype, taken in seconds.items() if taken < 3 * min(seconds.values())]


def quickest_settings(job: Job, sequences: torch.Tensor) -> dict[str, Any]:
    """By the best of several turns each: a shared host's speed drifts, and a slow yardstick would flatter everyone."""
    trials, (batches, count) = {}, ((1, 2, 4), 2) if job.get("is_wide") else ((1, 2, 4, 8), 4)
    for dtype, attention in product(plausible_types(job, sequences), ("sdpa", "eager")):
        model = two_layers(job, dtype, attention)
        for batch in batches:
            trials[dtype, attention, batch] = partial(run_decoder, model, sequences[: max(batches)], batch)
    turns = [(timed(trial)["seconds"], settings) for _ in range(count) for settings, trial in trials.items()]
    return dict(zip(("dtype", "attention", "batch"), min(turns)[1], strict=True))


def forward_pass(job: Job) -> dict[str, Any]:
    """The yardstick, in the type, attention and batch size that prove quickest. The peers are given the same."""
    sequences = torch.load(job["sequences"])
    best = job.get("best") or quickest_settings(job, sequences)
    model = load(job, best["dtype"], best["attention"])
    run_decoder(model, sequences[: best["batch"]], best["batch"])
    return timed(lambda: run_decoder(model, sequences, best["batch"])) | {"best": best}


def reference(job: Job) -> dict[str, Any]:
    save_hidden_states(load(job, "float32", "sdpa"), job)
    return {}


def ours(job: Job) -> dict[str, Any]:
    # Imports are left out of everyone's time.
    import djl_neo.pipeline.quantize  # noqa: F401
    from djl_neo import pipeline
    from djl_neo.settings.sources import load_settings

    for name in ("AutoTokenizer", *transformers.AutoConfig.from_pretrained(job["model"]).architectures):
        getattr(transformers, name)
    options = job["options"] | {"runtime": "embedded", "eval_size": "0", "build_cache_dir": job["folder"] + "/cache"}
    builds = []
    result = timed(lambda: builds.append(pipeline.build(load_settings(job["model"], options))))
    return result | {"checkpoint": str(builds[0].checkpoint), "bits_per_weight": builds[0].report["bits_per_weight"]}


def our_layer(job: Job) -> dict[str, Any]:
    """A model of one layer, on given tokens. It is timed as any but a last layer, whose output nothing would need."""
    from djl_neo.model.sample import text_sample
    from djl_neo.pipeline.quantize import build_checkpoints
    from djl_neo.planning.planner import make_plan
    from djl_neo.quantize import walk
    from djl_neo.settings.sources import load_settings

    step = walk.Step
    walk.Step = lambda *fields: replace(step(*fields), is_last=False)  # type: ignore[assignment, misc]
    plan = make_plan(load_settings(job["model"], job["options"] | {"runtime": "embedded"}))
    assert plan.recipe
    getattr(transformers, plan.config.architecture_name)
    (folder := Path(job["folder"], "checkpoint")).mkdir()
    targets, samples = [(plan.recipe, folder)], list(map(text_sample, torch.load(job["sequences"])))
    return timed(lambda: build_checkpoints(Path(job["model"]), targets, samples, []))


def llm_compressor(job: Job) -> dict[str, Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import get_non_linearized_moes, linearize_moe
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    if not torch.cuda.is_available():  # its AWQ pins memory, which raises without a GPU
        torch.Tensor.pin_memory = lambda self, *_: self  # type: ignore[method-assign, misc]
    options, best = job["options"], job["best"]
    scheme = preset_name_to_scheme(options["scheme"], ["Linear"])
    if scheme.weights.group_size and scheme.weights.type == "int":
        scheme.weights.group_size = job["group_size"]
    if "observer" in options:
        scheme.weights.observer = options["observer"]
    inputs, model = scheme.input_activations, load(job, best["dtype"], best["attention"])
    if get_non_linearized_moes(model):  # a part of loading, and so not timed
        linearize_moe(model)
    if scheme.weights.block_structure and model.config.hidden_size % inputs.group_size:
        scheme.input_activations = None  # it cannot run a group that is cut short. They need no calibration
    rounding = GPTQModifier if options.get("gptq") else QuantizationModifier
    recipe = [rounding(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*router.*"])]
    if "alpha" in options:
        recipe.insert(0, SmoothQuantModifier(smoothing_strength=options["alpha"]))
    if options.get("awq"):
        recipe.insert(0, AWQModifier())
    rows: Any = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in torch.load(job["sequences"])]
    needs_text = options.get("gptq") or options["scheme"] not in ("FP8_DYNAMIC", "FP8_BLOCK")
    loader = torch.utils.data.DataLoader(rows, best["batch"]) if needs_text else None
    # By default it shows every token to every expert, which takes several times as long.
    settings = {"processor": job.get("tokenizer"), "moe_calibrate_all_experts": False}
    result = timed(lambda: oneshot(model=model, recipe=recipe, dataset=loader, **settings))
    if job.get("is_wide"):  # random weights are not scored
        return result
    checkpoint = job["folder"] + "/checkpoint"
    model.save_pretrained(checkpoint, save_compressed=True)
    if inputs and not scheme.input_activations:
        config = json.loads((path := Path(checkpoint, "config.json")).read_text())
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = inputs.model_dump(mode="json")
        path.write_text(json.dumps(config))
    return result | {"checkpoint": checkpoint}


def round_nvfp4_as_its_exporter_does() -> None:
    """ModelOpt simulates NVFP4 in a CUDA kernel. Its exporter has the same rounding in torch."""
    from modelopt.torch.quantization import tensor_quant
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    def rounded(inputs: torch.Tensor, block_size: int, amax: torch.Tensor, *_: object) -> torch.Tensor:
        rows, overall = inputs.flatten(0, -2), amax.amax().float() / (6 * 448)
        packed, scale, overall = NVFP4QTensor.quantize(rows, block_size, weights_scaling_factor_2=overall)
        return packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: block_size}).view_as(inputs)

    tensor_quant.dynamic_block_quantize_op = rounded


def modelopt(job: Job) -> dict[str, Any]:
    import copy

    import modelopt.torch.quantization as mtq

    if not torch.cuda.is_available():
        round_nvfp4_as_its_exporter_does()
    best, sequences = job["best"], torch.load(job["sequences"])
    config = copy.deepcopy(getattr(mtq, job["options"]["config"]))
    for entry in config["quant_cfg"]:
        if isinstance(entry.get("cfg"), dict) and "block_sizes" in entry["cfg"] and entry["cfg"]["num_bits"] == 4:
            entry["cfg"]["block_sizes"][-1] = job["group_size"]
    model = load(job, best["dtype"], best["attention"])
    result = timed(lambda: mtq.quantize(model, config, lambda model: run_decoder(model, sequences, best["batch"])))
    save_hidden_states(model.float(), job)
    return result


def auto_round(job: Job) -> dict[str, Any]:
    """At its defaults, but for the text and the groups."""
    from auto_round import AutoRound

    sequences, model = torch.load(job["sequences"]), load(job, job["best"]["dtype"], job["best"]["attention"])
    tuner = AutoRound(
        model,
        transformers.AutoTokenizer.from_pretrained(job["model"]),
        scheme="W4A16",
        group_size=job["group_size"],
        dataset=list(sequences.split(1)),
        nsamples=len(sequences),
        seqlen=sequences.shape[1],
        amp=job["best"]["dtype"] != "float32",
    )
    result = timed(tuner.quantize)
    save_hidden_states(tuner.model.float(), job)
    return result


if __name__ == "__main__":
    job = json.load(sys.stdin)
    tools = forward_pass, reference, ours, our_layer, llm_compressor, modelopt, auto_round
    result = next(tool for tool in tools if tool.__name__ == job["tool"])(job)
    if "pass_seconds" in job and "seconds" in result:
        result["passes"] = result["seconds"] / job["pass_seconds"]
    Path(job["folder"], "result.json").write_text(json.dumps(result))
