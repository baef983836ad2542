"""Refuses plans that cannot work, by the rules that all runtimes share. Each error names what would work."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.host.gpus import KNOWN_GPUS, MOST_GPUS_IN_A_HOST
from djl_neo.planning.estimates import estimate, gpu_bytes, serving_memory, usable_bytes, weight_bytes
from djl_neo.report import figures
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS, GPU_BACKENDS
from djl_neo.runtimes.splitting import check_heads
from djl_neo.settings.model_py import HANDLE, MODEL_PY, hooks
from djl_neo.settings.names import FOR_VLLM, PREFIX
from djl_neo.settings.readers import SHAPE_REPLIES
from djl_neo.settings.sources import Settings

HIGHEST_DEGREE = 128
# A GPU without room for this many tokens beside the weights is useless, whatever the limits are set to.
SHORTEST_USEFUL_SEQUENCE = 2048


def refusal(check: Callable[..., Any], *arguments: Any) -> str | None:
    """The message of the InputError that a check raises, if any."""
    try:
        check(*arguments)
    except InputError as error:
        return str(error)
    return None


def check_request(base: Plan, settings: Settings, method: str) -> None:
    """Refuses what no recipe could fix. `base` is the plan of the unquantized model."""
    options = settings.options
    if method == "compressed-tensors":
        raise InputError(
            f"{settings.spell('quantize')} says that the model is already quantized, and its config.json says that it "
            "is not; name a method, such as fp8 or awq, or set auto or none."
        )
    if method == "none" and options.kv_cache_quant_algo:
        raise InputError(
            f"{settings.spell('kv_cache_quant_algo')} needs scales, which are calibrated along with the weights; "
            "set option.quantize too, or remove it."
        )
    is_ours = options.quantizer == "djl_neo"
    if method != "none" and not (is_ours and options.eval_size):
        for limit in base.quality_limits.given:
            raise InputError(
                f"{base.spell(limit)} cannot be enforced, since {base.spell('eval_size' if is_ours else 'quantizer')} "
                "measures no quality; remove one of them."
            )
    if is_ours or method == "none":
        _check_model(base, method)
        if options.kv_cache_quant_algo and not base.config.shape.plain_kv_cache:
            raise InputError(
                f"{base.spell('kv_cache_quant_algo')} cannot be calibrated or scored for "
                f"{base.config.architecture_name}, whose cache does not hold plain keys and values; remove it."
            )
        return
    owner = next(each for each in GPU_BACKENDS if each.quantizer and each.quantizer.name == options.quantizer)
    given = base.spell("quantizer")
    if owner.name != base.runtime:
        raise InputError(f"{given} makes an engine, which {base.runtime} cannot load; set option.runtime={owner.name}.")
    if method == "auto":
        raise InputError(f"{given} measures no quality, which option.quantize=auto needs; name a method.")


def _check_model(base: Plan, method: str) -> None:
    shape, name = base.config.shape, base.config.architecture_name
    left_to_runtime = method == "none" and BACKENDS[base.runtime].reads  # which has model classes of its own
    if not shape.known and not left_to_runtime:
        others = "".join(f" {each.quantizer.advice}" for each in GPU_BACKENDS if each.quantizer)
        raise InputError(
            f"{shape.obstacle} With option.quantize=none, option.runtime=vllm or trtllm_pytorch serves {name} if it "
            f"knows it.{others}"
        )
    if shape.obstacle and method != "none":
        raise InputError(
            f"{shape.obstacle} {name} cannot be quantized here, but can be served with option.quantize=none."
        )


def check_plan(plan: Plan) -> None:
    _check_adapters(plan)
    BACKENDS[plan.runtime].check(plan)
    _check_degree(plan)
    if not plan.version_assumed and (unmet := unmet_needs(plan)):
        raise InputError(unmet[0])
    _check_instance(plan)
    _check_gpu(plan)
    _check_memory(plan)


def refuse_ignored(settings: Settings, backend: Backend) -> None:
    for problem in ignored_settings(settings, backend):
        raise InputError(problem)
    if settings.options.enable_lora and not backend.serves_adapters:
        able = " or ".join(name for name, other in BACKENDS.items() if other.serves_adapters)
        raise InputError(
            f"{settings.spell('enable_lora')} cannot be honoured: only option.runtime={able} serves adapters."
        )


def ignored_settings(settings: Settings, backend: Backend) -> Iterator[str]:
    """A refusal for each option or hook of model.py that would change the replies, and that the runtime ignores."""
    for key, value in settings.passthrough.items():
        name = key.removeprefix(PREFIX)
        is_set = name in SHAPE_REPLIES and value.strip().lower() not in ("", *SHAPE_REPLIES[name])
        if is_set and name not in backend.own_options:
            elsewhere = ", or set option.runtime=vllm" if name in FOR_VLLM else ""
            yield f"{key} would change the replies, and is not read with {backend.title}; remove it{elsewhere}."
    yield from backend.option_faults(settings.passthrough, settings.home)
    found = hooks(settings.home)
    if HANDLE in found and settings.passthrough.get("option.entryPoint", MODEL_PY).strip() in (MODEL_PY, "model"):
        return  # model.py is the entry point, and calls its hooks itself
    for name in sorted(found - backend.formatters - {HANDLE}):
        elsewhere = "".join(f", or set option.runtime={each.name}" for each in GPU_BACKENDS if name in each.formatters)
        yield (
            f"The {name} in {MODEL_PY} would not be called with {backend.title}; remove it, or do its work in a "
            f"`handle` there{elsewhere}."
        )


def unmet_needs(plan: Plan) -> list[str]:
    backend = BACKENDS[plan.runtime]
    return list(filter(None, (need.unmet(backend.title, plan.runtime_version, plan) for need in backend.needs)))


def valid_degrees(plan: Plan) -> tuple[int, ...]:
    degrees = range(1, min(plan.config.shape.heads, HIGHEST_DEGREE) + 1)
    return tuple(degree for degree in degrees if not refusal(_check_split, plan, degree))


def gpus_that_run(plan: Plan) -> list[str]:
    """The known GPUs that compute in the plan's formats, and that can hold the model in one host.

    A plan for the embedded runtime counts as running wherever one of the GPU runtimes would run it.
    """
    own = BACKENDS[plan.runtime]
    names = set()
    for backend in (own,) if own.needs_gpu else GPU_BACKENDS:
        moved = plan if backend is own else replace(plan, runtime=backend.name, runtime_version=backend.default_version)
        degrees = [degree for degree in valid_degrees(moved) if degree <= MOST_GPUS_IN_A_HOST]
        if (
            (plan.foreign and plan.foreign.quant_method not in backend.reads)
            or refusal(backend.check, moved)
            or not degrees
        ):
            continue
        for gpu in KNOWN_GPUS:
            assert gpu.compute_capability and gpu.memory_bytes
            native = not moved.emulated_on(gpu.compute_capability)
            runs = native and not refusal(backend.check_gpu, moved, gpu.compute_capability)
            if runs and _fits(moved, degrees[-1], gpu.memory_bytes):
                names.add(gpu.name)
    return [gpu.name for gpu in KNOWN_GPUS if gpu.name in names]


def check_disk(plan: Plan, cache: Path, needed: int | None = None) -> None:
    """Not part of `check_plan`, because a start that finds its result in the cache needs no room."""
    needed = estimate(plan).disk_bytes if needed is None else needed
    free = shutil.disk_usage(next(path for path in (cache, *cache.absolute().parents) if os.path.exists(path))).free
    if needed > free:
        parts = "checkpoint, rank files and engine" if BACKENDS[plan.runtime].builds_engine else "checkpoint"
        raise InputError(
            f"The build needs about {figures.size(needed)} of disk for its {parts}, and {cache} has "
            f"{figures.size(free)} free; make room, or set option.build_cache_dir to a larger disk."
        )


def _check_adapters(plan: Plan) -> None:
    if plan.smoothed and plan.has_adapters:
        given = plan.spell("enable_lora") if plan.serving.enable_lora else "The LoRA folder adapters/"
        raise InputError(
            f"{given} cannot work with {plan.method}: smoothing rescales the weights that the adapters were trained "
            "against. From the original model, option.quantize=gptq (4 bits), option.quantize=int8 and "
            "option.quantize=fp8 keep them."
        )


def _check_split(plan: Plan, degree: int) -> None:
    check_heads(plan.config, degree)
    BACKENDS[plan.runtime].check_split(plan, degree)


def _check_degree(plan: Plan) -> None:
    degree, valid = plan.tensor_parallel, plan.valid_tensor_parallel_degrees
    reason = refusal(_check_split, plan, degree)
    if reason is None:
        return
    if not valid:
        raise InputError(f"{plan.method} cannot work for this model at any option.tensor_parallel_degree: {reason}.")
    given = plan.spell("tensor_parallel_degree")
    raise InputError(f"{given} cannot work: {reason}; valid degrees: {listed(valid)}.")


def _instance_gpus(plan: Plan) -> int | None:
    return plan.gpu.count if plan.gpu and "target_instance_type" in plan.spellings else None


def _check_instance(plan: Plan) -> None:
    needed, count = plan.tensor_parallel * plan.pipeline_parallel, _instance_gpus(plan)
    if count and needed > count and BACKENDS[plan.runtime].needs_gpu and not plan.serving.under_server:
        raise InputError(
            f"Serving takes {needed} GPUs, and {plan.spell('target_instance_type')} has {count}; lower "
            f"{plan.spell('tensor_parallel_degree')}, or name a larger instance."
        )


def _check_gpu(plan: Plan) -> None:
    if plan.capability and (reason := refusal(BACKENDS[plan.runtime].check_gpu, plan, plan.capability)):
        others = gpus_that_run(plan)
        elsewhere = f"; it runs on {listed(others)}" if others else ""
        raise InputError(f"{plan.method} cannot run on {plan.gpu}: {reason}{elsewhere}.")


def _check_memory(plan: Plan) -> None:
    memory = serving_memory(plan)
    if memory is None or _fits(plan, plan.tensor_parallel, memory):
        return
    fitting = [degree for degree in plan.valid_tensor_parallel_degrees if _fits(plan, degree, memory)]
    most = _instance_gpus(plan) or MOST_GPUS_IN_A_HOST
    if fitting and fitting[0] <= most and plan.endpoint_chooses_degree:
        return
    tokens = _required_tokens(plan)
    remedies = [
        f"set option.tensor_parallel_degree={degree}" + " on more GPUs" * (degree > most) for degree in fitting[:1]
    ]
    if gpu_bytes(plan, plan.tensor_parallel, min(tokens, SHORTEST_USEFUL_SEQUENCE)) <= usable_bytes(plan, memory):
        remedies.append(f"lower {plan.spell_length()}")
    needed = gpu_bytes(plan, plan.tensor_parallel, tokens)
    raise InputError(
        f"The model is too large for {plan.gpu}: as {plan.method}, its {figures.size(weight_bytes(plan))} of weights "
        f"and a KV cache of {tokens} tokens take {figures.size(needed)} a GPU at TP {plan.tensor_parallel}, where "
        f"{figures.size(usable_bytes(plan, memory))} are usable; {', or '.join([*remedies, 'use a larger GPU'])}."
    )


def _required_tokens(plan: Plan) -> int:
    """A limit that the user asked for must fit. A default that does not is only worth a warning."""
    asked = plan.spellings.keys() & {"max_seq_len", "max_input_len", "max_output_len"}
    return plan.limits.max_seq_len if asked else min(plan.limits.max_seq_len, SHORTEST_USEFUL_SEQUENCE)


def _fits(plan: Plan, degree: int, memory: int) -> bool:
    return gpu_bytes(plan, degree, _required_tokens(plan)) <= usable_bytes(plan, memory)


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
