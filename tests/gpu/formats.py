"""The first part of `make test-gpu`: every format, built on CUDA and on the CPU from one random model and text."""

import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch

from djl_neo.host.compute import release_gpu_memory
from djl_neo.quantize.recipe import Budget
from tests.from_ids import build_checkpoints, score
from tests.gpu.checks import Failure, NotRun, chosen, on_one_gpu
from tests.standins.cuda import pretend_cuda
from tests.tiny_models import EVERY_RECIPE, make_model, random_sequences, thorough

_FP8, _INT4 = EVERY_RECIPE["fp8"], EVERY_RECIPE["awq_w4a16"]
RECIPES = EVERY_RECIPE | {
    "fp8_cache": replace(_FP8, scheme=replace(_FP8.scheme, kv_cache="fp8")),
    "float16": replace(_INT4, dtype="float16"),
    "thorough": thorough(_INT4),
    "budget": replace(_INT4, budget=Budget(6, EVERY_RECIPE["fp8_dynamic"].scheme)),
}
CASES = {f"llama {name}": ("llama", name) for name in RECIPES}
CASES |= {f"mixtral {name}": ("mixtral", name) for name in ("fp8", "fp8_block", "int8", "awq_w4a16", "nvfp4")}
CASES |= {f"gemma2 {name}": ("gemma2", name) for name in ("smoothquant_fp8", "awq_w4a16")}
ALL_GPUS = "llama awq_w4a16 on all GPUs"
# Sums in another order tip a few roundings, and each of those changes the later ones. A wrong kernel doubles the KL.
TOLERANCE = 0.3
_SCORING_NOISE = 2e-4  # the KL that products in bfloat16 may add


def cases(folder, words, stand_in):
    sizes = {"hidden_size": 128, "intermediate_size": 128} if stand_in else {}  # each of its operators is slow
    model = cache(lambda family: make_model(folder / family, family, **sizes))
    device = pretend_cuda if stand_in else nullcontext

    def run(name):
        family, recipe = CASES.get(name, ("llama", "awq_w4a16"))
        if name == ALL_GPUS and (stand_in or torch.cuda.device_count() < 2):
            raise NotRun("it needs two GPUs")
        return compare(model(family), RECIPES[recipe], device, name == ALL_GPUS)

    return {name: partial(run, name) for name in chosen([*CASES, ALL_GPUS], words)}


def compare(model, recipe, device, all_gpus):
    """The GPU's checkpoint must lose what the CPU's does, and what the GPU says of it must hold on the CPU."""
    text, held_out = random_sequences(32), random_sequences(16, seed=1)
    with (
        tempfile.TemporaryDirectory(dir=model.parent) as of_gpu,
        tempfile.TemporaryDirectory(dir=model.parent) as of_cpu,
    ):
        with device(), nullcontext() if all_gpus else on_one_gpu():
            (gpu,) = build_checkpoints(model, [(recipe, Path(of_gpu))], text, held_out)
        release_gpu_memory()
        with mock.patch("torch.cuda.is_available", lambda: False):
            (cpu,) = build_checkpoints(model, [(recipe, Path(of_cpu))], text, held_out)
            rescored = score(Path(of_gpu), model, held_out)
    kl = {"gpu": gpu["quality"]["kl"], "gpu_scored_on_cpu": rescored["kl"], "cpu": cpu["quality"]["kl"]}
    figures = {"device": gpu["device"], "kl": kl}
    if not gpu.get("peak_gpu_memory_bytes"):
        raise Failure("The build did not use the GPU", figures)
    for one, other in (("gpu", "gpu_scored_on_cpu"), ("gpu_scored_on_cpu", "cpu")):
        if not abs(kl[one] - kl[other]) <= TOLERANCE * kl[other] + _SCORING_NOISE:
            raise Failure(f"The KL is {kl[one]:.4g} for {one}, and {kl[other]:.4g} for {other}", figures)
    return figures
