"""What runs beside vLLM on a pretended GPU. `pretend_gpu.become` must have been called before this is imported."""

import inspect
import json
import re
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.model_loader import utils as loader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from djl_neo.runtimes.vllm.empty_model import empty_model, engine_arguments
from tests.runtimes.real_vllm.audit import Audit
from tests.runtimes.real_vllm.pretend_gpu import InPlaceOfCuda, Kernel, KernelCalled

registry._run_in_subprocess = lambda inspect: inspect()  # another process would not see the pretended GPU
loader.record_metadata_for_reloading = lambda model: None  # slow, and only for weights that change while serving
ExpertMapManager.get_compressed_map_string = lambda _: ""  # for the log, from values that the meta device lacks

_OUTSIDE = re.compile("/torch/|/pydantic/|pretend_gpu")  # of a traceback, the frames that say nothing of the cause


def _repack_for_marlin(*arguments):
    """Its checks of shapes, from csrc/. A product needs a tile of 64 x 128 or of 128 x 64."""
    inputs, outputs, bits = [each for each in arguments if type(each) is int][:3]
    if inputs % 64 or outputs % 64 or (inputs % 128 and outputs % 128):
        raise ValueError(f"Marlin has no tile for a weight of {outputs} x {inputs}")
    return torch.empty(inputs // 16, outputs * 16 * bits // 32, dtype=torch.int32)


torch.ops._C.gptq_marlin_repack = _repack_for_marlin
torch.ops._C.static_scaled_fp8_quant = MagicMock()  # it only fills a tensor that it is given


def objection(config, options):
    """Why vLLM would refuse a model with this config.json or compute it wrongly, if so, and the kernels it picked."""
    kernels = set()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            engine = engine_arguments(Path(folder), options).create_engine_config()
            with InPlaceOfCuda("meta"):
                model = empty_model(engine)
            for module in model.modules():
                kernels |= _kernels(module)
                if method := getattr(module, "quant_method", None):
                    _check_groups(module, config)
                    _prepare(engine, module, method)
                    _check_experts(engine, module, method)
            _check_compiled(engine, config, kernels)
        except Exception as error:
            return _described(error), sorted(kernels)
    return None, sorted(kernels)


def loader_findings(folder, options, predicts=False):
    """The stored tensors that reach no parameter and the parameters that none reaches, or the loader's error."""
    options = options | {"max_model_len": "64"}
    options |= {"speculative_config": '{"method": "mtp", "num_speculative_tokens": 1}'} if predicts else {}
    try:
        engine = engine_arguments(folder, options).create_engine_config()
        found = [_load(folder, engine, None)]
        found += [_load(folder, engine, engine.speculative_config.draft_model_config)] if predicts else []
    except Exception as error:
        return {"error": _described(error)}
    unused = set.intersection(*(set(each["unused"]) for each in found))
    return {"unused": sorted(unused), "unloaded": [name for each in found for name in each["unloaded"]]}


def _load(folder, engine, draft):
    stored = (pair for file in folder.glob("*.safetensors") for pair in load_file(file).items())
    with InPlaceOfCuda("cpu"):
        model, follower = empty_model(engine, "cpu", draft), Audit()
    with set_current_vllm_config(engine), torch.no_grad(), InPlaceOfCuda("cpu"), follower:
        model.load_weights(follower.follow(stored))
    return follower.findings(model)


def _kernels(module):
    holders = (getattr(module, name, None) for name in ("quant_method", "scheme", "impl"))
    found = [value for holder in filter(None, holders) for value in (holder, *vars(holder).values())]
    names = {value.__name__ if isinstance(value, type) else type(value).__name__ for value in found}
    return {name for name in names if re.search("Kernel$|Experts|Impl$", name)}


def _check_compiled(engine, config, kernels):
    """What vLLM's Python chooses and its compiled code then refuses, or computes unlike the checkpoint."""
    storage, names = config.get("quantization_config", {}).get("format", ""), " ".join(kernels)
    if "HummingMxFp4Linear" in names and "mxfp4" in storage:
        raise ValueError("Humming rounds the inputs of MXFP4 weights to FP8")
    if "CutlassInt8" in names and current_platform.has_device_capability(100):
        raise ValueError("CUTLASS is compiled without INT8 for Blackwell")
    if "Marlin" in names and "mxfp" in storage and engine.model_config.dtype == torch.float16:
        raise ValueError("Marlin is compiled for E8M0 scales in bfloat16 alone")
    in_fp8 = engine.cache_config.cache_dtype.startswith("fp8")
    if in_fp8 and re.search("Triton(Attention|MLA)", names) and not current_platform.has_device_capability(89):
        raise ValueError("Triton has no E4M3 below compute capability 8.9")


def _check_groups(module, config):
    """Some formats make room for whole groups only, and their loaders then give a rank another's scales."""
    groups = config.get("quantization_config", {}).get("config_groups", {})
    if len(groups) != 1 or not any("weight_scale" in name for name in module._parameters):
        return
    size = groups["group_0"]["weights"].get("group_size")
    width = getattr(module, "input_size_per_partition", None)
    width = module.moe_config.intermediate_size_per_partition if hasattr(module, "moe_config") else width
    if isinstance(size, int) and size > 0 and width and width % size:
        raise ValueError(f"a rank's {width} inputs end inside a group of {size}")


def _prepare(engine, module, method):
    """Lays out a module's weights for its kernel, as far as that goes without their values and without the kernel."""
    try:
        with (
            patch.object(Kernel, "stops", True),
            set_current_vllm_config(engine),
            set_default_torch_dtype(engine.model_config.dtype),
            torch.device("meta"),
            InPlaceOfCuda("meta"),
        ):
            method.process_weights_after_loading(module)
    except KernelCalled:
        pass
    except Exception as error:
        if not re.search(r"meta\b|Meta|active drivers|must be on gpu", str(error)):
            raise


def _check_experts(engine, module, method):
    """What the kernel of a layer's experts would do with the first request. It cannot run, so its source is read."""
    if not (moe := getattr(module, "moe_config", None)) or not hasattr(module, "apply_router_weight_on_input"):
        return
    if moe.has_bias and not any(name.endswith("w2_bias") for name, _ in module.named_parameters()):
        raise ValueError(f"{type(method).__name__} has no room for the experts' biases")
    if not (kernel := getattr(method, "experts_cls", None)):
        return
    source = inspect.getsource(kernel.apply)
    if re.search("Humming|OAITriton", kernel.__name__):
        source = inspect.getsource(inspect.getmodule(kernel))  # their `apply` only delegates
    if moe.has_bias and not re.search(r"w\S+_bias", source + inspect.getsource(kernel)):
        raise ValueError(f"{kernel.__name__} adds no biases")
    if module.apply_router_weight_on_input and re.search(r"\n {8}assert not apply_router_weight_on_input", source):
        raise ValueError(f"{kernel.__name__} asserts against router weights on the input")
    if engine.lora_config and (kernel.is_monolithic() or not kernel.supports_lora()):
        raise ValueError(f"{kernel.__name__} takes no LoRA")


def _described(error):
    where = [frame for frame in traceback.extract_tb(error.__traceback__) if not _OUTSIDE.search(frame.filename)][-1]
    return f"{type(error).__name__} in {Path(where.filename).name}: {' '.join(str(error).split()) or where.line}"
