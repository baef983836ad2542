"""Makes vLLM's Python take this host for an LMI image on a GPU. Its choices are then real, and no kernel can run."""

import enum
import importlib.abc
import importlib.machinery
import os
import runpy
import sys
import types
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

# What the images have and a CPU cannot load: vLLM's own extensions, and the libraries of kernels that it requires.
COMPILED = (
    *("vllm._C", "vllm._C_stable_libtorch", "vllm._moe_C", "vllm._moe_C_stable_libtorch", "vllm._qutlass_C"),
    *("vllm._flashmla_C", "vllm._flashmla_extension_C", "vllm.vllm_flash_attn._vllm_fa2_C"),
    *("vllm.vllm_flash_attn._vllm_fa3_C", "vllm.vllm_flash_attn.layers", "vllm.vllm_flash_attn.cute"),
    *("flashinfer", "flashinfer_cubin", "humming", "deep_gemm", "cutlass", "quack", "triton_kernels"),
)
# What vLLM's C++ answers when built with CUDA 13, by compute capability. It is in csrc/, as scaled_mm_entry.cu.
CUTLASS = {
    "cutlass_scaled_mm_supports_fp8": lambda capability: capability >= 89,
    "cutlass_scaled_mm_supports_block_fp8": lambda capability: capability >= 90,
    "cutlass_scaled_mm_supports_fp4": lambda capability: capability >= 100,
    "cutlass_group_gemm_supported": lambda capability: 90 <= capability < 110,
    "mxfp4_experts_quant_supported": lambda capability: 100 <= capability < 110,
}


class KernelCalled(Exception):
    pass


class Kernel(MagicMock):
    """Anything compiled. Once `stops` is set a call raises, since what follows would need the kernel's result."""

    stops = False

    def __call__(self, *arguments, **options):
        if Kernel.stops:
            raise KernelCalled(self._extract_mock_name())
        return super().__call__(*arguments, **options)


class _Library(types.ModuleType):
    """Has every name."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, Kernel(name=f"{self.__name__}.{name}"))
        return getattr(self, name)


class _Libraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if any(name == each or name.startswith(f"{each}.") for each in COMPILED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Library(spec.name)

    def exec_module(self, module):
        module.__version__, module.__file__ = "99.0", __file__
        if module.__name__ == "flashinfer.utils":
            module.get_trtllm_gen_multi_ctas_kv_counter_bytes = lambda *_: 1  # the size of a workspace
        if module.__name__ == "humming.config":  # vLLM compares these with its own words
            kinds = ("dense", "indexed", "grouped_contiguous", "grouped_masked")
            module.GemmType = enum.Enum("GemmType", {kind.upper(): kind for kind in kinds})


class InPlaceOfCuda(TorchFunctionMode):
    """Puts on another device what vLLM asks for on the GPU by name. Without values, scales count as equal."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.allclose, torch.equal) and args[0].is_meta:
            return True
        if function is torch.unique and args[0].is_meta:
            return args[0].flatten()[:1]
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = map(self._moved, args)
        if "device" in (kwargs or {}):
            kwargs = kwargs | {"device": self.device if kwargs["device"] == 0 else self._moved(kwargs["device"])}
        return function(*args, **kwargs or {})

    def _moved(self, value):
        return self.device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def become(capability):
    """Call it before anything of vLLM is imported, since many of its modules ask for the GPU as they load."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # with this, vLLM keeps Triton although it has no driver
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # or it would look for them on the network
    sys.meta_path.insert(0, _Libraries())
    properties = types.SimpleNamespace(
        major=capability[0], minor=capability[1], name="GPU", total_memory=80 << 30, multi_processor_count=128
    )
    properties.is_integrated = False
    torch.cuda.get_device_properties = lambda *_, **__: properties
    torch.cuda.get_device_capability = lambda *_, **__: capability
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = torch.Event = MagicMock

    vars(torch.ops._C).update(CUTLASS)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Gpu(NonNvmlCudaPlatform):
        device_count = classmethod(lambda _: 8)
        is_pin_memory_available = classmethod(lambda _: False)

    vllm.platforms._current_platform = Gpu()
    import vllm._custom_ops  # it would register shape functions for the operators that seem to exist

    for namespace in ("_C", "_moe_C", "_C_cache_ops"):
        setattr(torch.ops, namespace, _Library(namespace))
    vars(torch.ops._C).update(CUTLASS)


if __name__ == "__main__":  # in place of the process that `preflight` starts
    become(tuple(map(int, os.environ["PRETENDED_CAPABILITY"].split("."))))
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    runpy.run_module("djl_neo.runtimes.vllm.empty_model", run_name="__main__")
