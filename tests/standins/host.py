"""Model folders that hold only a config.json of a real shape, on a host whose GPUs and packages a test decides."""

import json
import os
import sys
import types

import pytest

from djl_neo.errors import InputError
from djl_neo.formats.compressed_config import quantization_config
from djl_neo.host import packages
from djl_neo.planning.planner import make_plan
from djl_neo.runtimes.trtllm import version
from djl_neo.settings.sources import load_settings


def _shape(architecture, hidden, inner, layers, heads, kv_heads, vocabulary, positions, **more):
    return {
        "architectures": [architecture],
        "torch_dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
    } | more


SHAPES = {
    "smollm": _shape("LlamaForCausalLM", 576, 1536, 30, 9, 3, 49152, 8192, tie_word_embeddings=True),
    "tinyllama": _shape("LlamaForCausalLM", 2048, 5632, 22, 32, 4, 32000, 2048),
    "llama-8b": _shape("LlamaForCausalLM", 4096, 14336, 32, 32, 8, 128256, 131072),
    "llama-70b": _shape("LlamaForCausalLM", 8192, 28672, 80, 64, 8, 128256, 131072),
    "mistral": _shape("MistralForCausalLM", 4096, 14336, 32, 32, 8, 32000, 32768, sliding_window=4096),
    "mixtral": _shape("MixtralForCausalLM", 4096, 14336, 32, 32, 8, 32000, 32768, num_local_experts=8),
    "qwen2": _shape("Qwen2ForCausalLM", 3584, 18944, 28, 28, 4, 152064, 32768),
    "qwen3": _shape("Qwen3ForCausalLM", 4096, 12288, 36, 32, 8, 151936, 40960, head_dim=128),
    "qwen3-30b-a3b": _shape("Qwen3MoeForCausalLM", 2048, 6144, 48, 32, 4, 151936, 40960, head_dim=128)
    | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "gemma": _shape("GemmaForCausalLM", 3072, 24576, 28, 16, 16, 256000, 8192, head_dim=256),
    "gemma2": _shape("Gemma2ForCausalLM", 3584, 14336, 42, 16, 8, 256000, 8192, head_dim=256),
    "phi3": _shape("Phi3ForCausalLM", 3072, 8192, 32, 32, 32, 32064, 4096),
    "falcon": _shape("FalconForCausalLM", 4096, 16384, 32, 32, 32, 65024, 2048),
}
GPUS = {"A10G": "NVIDIA A10G, 8.6, 23028", "L4": "NVIDIA L4, 8.9, 23034", "H100": "NVIDIA H100 80GB HBM3, 9.0, 81559"}


class Host:
    def __init__(self, root, monkeypatch):
        self.folder, self._programs, self._monkeypatch = root / "model", root / "bin", monkeypatch
        self.folder.mkdir()
        self._programs.mkdir()
        server = ("OPTION_", "SERVING_FEATURES", "TENSOR_PARALLEL", "PIPELINE_PARALLEL", "CUDA_VISIBLE", "HF_MODEL_ID")
        for variable in [variable for variable in os.environ if variable.startswith(server)]:
            monkeypatch.delenv(variable)
        monkeypatch.setenv("PATH", str(self._programs))
        monkeypatch.setattr(packages, "find_spec", lambda package: None)
        monkeypatch.setattr(version, "installed_release", lambda: None)
        for package in ("tensorrt_llm", "vllm", "djl_python"):
            monkeypatch.delitem(sys.modules, package, raising=False)
        (self.folder / "calibration.jsonl").write_text('{"text": "The tide turns at noon."}\n')
        self.model("tinyllama")

    def model(self, shape, **changes):
        (self.folder / "config.json").write_text(json.dumps(SHAPES[shape] | changes))
        return self

    def checkpoint(self, scheme, shape="tinyllama", ignore=(), **weights):
        stored = quantization_config(scheme, ["lm_head", *ignore])
        stored["config_groups"]["group_0"]["weights"] |= weights
        return self.model(shape, quantization_config=stored)

    def properties(self, *lines):
        (self.folder / "serving.properties").write_text("\n".join(lines), encoding="utf-8")
        return self

    def environment(self, **variables):
        for variable, value in variables.items():
            self._monkeypatch.setenv(variable, value)
        return self

    def gpus(self, *names):
        """Puts a stand-in nvidia-smi on the path."""
        return self.nvidia_smi("".join(f"echo '{i}, GPU-{i}f3c, {GPUS[name]}'\n" for i, name in enumerate(names)))

    def nvidia_smi(self, script):
        program = self._programs / "nvidia-smi"
        program.write_text("#!/bin/sh\n" + script)
        program.chmod(0o755)
        return self

    def install(self, package, release="1.0.0"):
        """Makes an empty stand-in of a package look installed."""
        module = types.ModuleType(package)
        module.__version__ = release
        self._monkeypatch.setitem(sys.modules, package, module)
        if package == "tensorrt_llm":
            self._monkeypatch.setattr(version, "installed_release", lambda: release)
        return self

    def settings(self, options="", **keywords):
        return load_settings(str(self.folder), dict(pair.split("=", 1) for pair in options.split()), **keywords)

    def plan(self, options="", **keywords):
        return make_plan(self.settings(options, **keywords))

    def refusal(self, options="", **keywords):
        with pytest.raises(InputError) as caught:
            self.plan(options, **keywords)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    def warning(self, options="", **keywords):
        (only,) = self.plan(options, **keywords).warnings
        return only


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)
