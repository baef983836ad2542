"""Tracing and building amid what a GPU image has: kernel packages, other users of torch, and large Mamba models."""

import json
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from djl_neo.host.compute import ComputeDevice, using_the_hardware
from djl_neo.model.config import read_config
from djl_neo.model.lazy import LazyModel
from djl_neo.model.sample import text_sample
from djl_neo.quantize.walk import Stream, walk
from djl_neo.runtimes.embedded.model import load_model
from tests.architectures import ARCHITECTURES, save_architecture
from tests.runtimes.real_vllm.small_models import save_small
from tests.tiny_models import random_sequences

STUB = """
def kernel(*args, **kwargs):
    raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
chunk_gated_delta_rule = fused_recurrent_gated_delta_rule = FusedRMSNormGated = kernel
__version__ = "0.4.0"
open(__file__ + ".imported", "w").close()
"""
TRACE = """
import pathlib, sys, transformers
from djl_neo.model.config import read_config
transformers.utils.import_utils.is_torch_cuda_available = lambda: True
print(read_config(pathlib.Path(sys.argv[1])).shape.obstacle, list(pathlib.Path(sys.argv[1]).rglob("*.imported")))
import fla
"""


def configure(folder, name, architecture, **changes):
    model_type, settings = ARCHITECTURES[name]
    config = settings | {"model_type": model_type, "architectures": [architecture], "dtype": "bfloat16"} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        real = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and not each.is_meta)
        self.size = max([self.size, *(each.untyped_storage().nbytes() for each in real)])
        return result


def test_tracing_a_scan_takes_no_more_memory_for_long_chunks(tmp_path):
    sizes = []
    for chunk in (8, 256):
        with LargestTensor() as largest:
            assert read_config(configure(tmp_path, "no-attention", "Mamba2ForCausalLM", chunk_size=chunk)).shape.layers
        sizes.append(largest.size)
    assert sizes[0] == sizes[1]


def test_a_real_pass_of_a_scan_is_transformers_own_without_its_largest_products(tmp_path):
    """transformers 4.51 and 5.9 make them, and later releases do not."""
    heads, state, chunk, ids = 8, 64, 64, random_sequences(2, 100)
    folder = save_architecture(tmp_path, "no-attention", "float32", state_size=state, chunk_size=chunk)
    expected = AutoModelForCausalLM.from_pretrained(folder)(ids, use_cache=False).logits
    model, compute = LazyModel(folder), ComputeDevice(torch.device("cpu"), torch.float32, False)
    stream = Stream(model.runner(compute.device), list(map(text_sample, ids)), compute)
    with LargestTensor() as largest:
        for step in walk(model, compute):
            stream.advance(step.layer, step.module())
    found = torch.stack([stream.runner.logits(states) for states in stream.states()])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert largest.size < ids.numel() * chunk * heads * state * 4 / 8


@pytest.mark.transformers5
def test_a_float32_buffer_does_not_stop_a_layer_in_bfloat16(tmp_path):
    """Falcon-H1 multiplies by one before its convolution, which in transformers 5.9 takes only its weight's type."""
    folder, ids = save_small(tmp_path, "falcon_h1"), random_sequences(1, 16)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, use_cache=False).logits
    model, compute = LazyModel(folder), ComputeDevice(torch.device("cpu"), torch.bfloat16, False)
    stream = Stream(model.runner(compute.device), [text_sample(ids[0])], compute, torch.bfloat16)
    for step in walk(model, compute):
        stream.advance(step.layer, step.module(torch.bfloat16))
    for found in (stream.runner.logits(stream.states()[0].float()), load_model(folder).logits(ids).cpu()):
        assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.transformers5
def test_installed_triton_kernels_are_not_bound(tmp_path, monkeypatch):
    for module in ("__init__", "modules", "ops/__init__", "ops/gated_delta_rule"):
        (tmp_path / "fla" / module).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"fla/{module}.py").write_text(STUB)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    command = [sys.executable, "-c", TRACE, configure(tmp_path, "qwen3-next", "Qwen3NextForCausalLM")]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == "None []\n"


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="torch has one switch")
@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_tf32_is_set_and_restored_in_a_process_that_uses_the_newer_switch(owner):
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = "none"
    owner.fp32_precision = "tf32"
    try:
        with using_the_hardware():
            assert matmul.fp32_precision == "tf32"
        assert owner.fp32_precision == "tf32"
    finally:
        owner.fp32_precision, matmul.allow_tf32 = "none", False


def test_tf32_is_off_again_afterwards():
    with using_the_hardware():
        assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
