"""Kernels and emulation, against the definition: dequantized weights times simulated activations."""

from dataclasses import replace

import pytest
import torch

from djl_neo.formats.grids import GRIDS, quantize_activations
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.scheme import Scheme
from djl_neo.host.compute import ComputeDevice, choose_device
from djl_neo.runtimes.embedded import kernels, linears
from djl_neo.runtimes.embedded.engine import Engine
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.runtimes.requests.job import Job
from djl_neo.runtimes.serving import ServingOptions
from tests.tiny_models import EVERY_RECIPE, FAMILIES, RECIPES, make_checkpoint, make_model, random_sequences

CPU = torch.device("cpu")
AVX2 = ComputeDevice(CPU, torch.float32, fast_int8=False)
VNNI = ComputeDevice(CPU, torch.bfloat16, fast_int8=True)
SCHEMES = {name: recipe.scheme for name, recipe in RECIPES.items()} | {
    **{name: EVERY_RECIPE[name].scheme for name in ("fp8_block", "awq_zero_point", "nvfp4", "mxfp4", "mxfp8")},
    "w8a16": Scheme("int8", "channel"),
    "fp8 weights": Scheme("fp8", "channel"),
    "int4, one group": Scheme("int4", "group", 256),
    "int4 groups of 16": Scheme("int4", "group", 16),
    "int4 groups of 32": Scheme("int4", "group", 32),
}


def random_linear(scheme, outputs=208, inputs=256, seed=0):
    torch.manual_seed(seed)
    grid = GRIDS[scheme.weights]
    codes = grid.round_(torch.randn(outputs, inputs) * grid.highest / 2).to(grid.storage)
    shape = (1 if scheme.granularity == "tensor" else outputs, inputs // (scheme.group_size or inputs))
    scale = ((0.5 + torch.rand(shape)) / grid.highest).bfloat16().float()
    # Low enough to clip some inputs.
    input_scale = torch.tensor([2.5 / GRIDS[scheme.activations].highest]) if scheme.static_activations else None
    zero = torch.randint(-8, 8, shape, dtype=torch.int8) if scheme.zero_point else None
    if zero is not None:
        codes -= zero.repeat_interleave(scheme.group_size, 1)
    global_scale = torch.tensor([2.0**-7]) if scheme.weights == "nvfp4" else None
    return StoredLinear(codes, scale, input_scale, torch.randn(outputs).bfloat16(), zero, global_scale)


def assert_computes_the_definition(scheme, compute, dtype, **shape):
    stored = random_linear(scheme, **shape)
    linear = kernels.choose_kernel(stored, scheme, dtype, compute)(stored, scheme, dtype, compute.device)
    for rows in (1, 3, 40):
        inputs = torch.randn(1, rows, stored.weight.shape[1]).to(dtype)
        inputs[0, 1:2] = 0
        rounded = quantize_activations(inputs.float(), scheme, stored.input_scale)
        expected = rounded @ stored.dequantize().T + stored.bias
        outputs = linear(inputs.to(compute.device)).cpu()
        assert outputs.dtype == dtype
        assert (outputs - expected).norm() < (1e-5 if dtype == torch.float32 else 5e-3) * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_product_computes_the_definition(name, dtype, monkeypatch):
    monkeypatch.setitem(linears.BLOCK_ELEMENTS, "cpu", 1)  # several blocks, the last of them short
    for compute in (AVX2, VNNI):
        assert_computes_the_definition(SCHEMES[name], compute, dtype)
        assert_computes_the_definition(SCHEMES[name], compute, dtype, outputs=37)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SCHEMES)
def test_cuda_products_compute_the_definition(name, dtype, caplog):
    kernels.works.cache_clear()
    assert_computes_the_definition(SCHEMES[name], choose_device(), dtype)
    assert "emulated" not in caplog.text


@pytest.mark.parametrize(
    ("name", "compute", "dtype", "kernel"),
    [
        ("smoothquant_int8", VNNI, torch.float32, kernels.Int8Product),
        ("smoothquant_int8", AVX2, torch.bfloat16, kernels.Int8Weights),
        ("smoothquant_int8", AVX2, torch.float32, linears.QuantizedLinear),
        ("w8a16", VNNI, torch.bfloat16, kernels.Int8Weights),
        ("awq_w4a16", AVX2, torch.float16, kernels.Int4Weights),
        ("awq_w4a8", VNNI, torch.bfloat16, kernels.Int4Weights),
        ("awq_zero_point", VNNI, torch.bfloat16, kernels.Int4Weights),
        ("mxfp4", VNNI, torch.bfloat16, linears.QuantizedLinear),
        ("awq_w4a16", VNNI, torch.float32, linears.QuantizedLinear),
        ("fp8", VNNI, torch.bfloat16, linears.QuantizedLinear),
    ],
)
def test_the_kernel_suits_the_hardware(name, compute, dtype, kernel, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert kernels.choose_kernel(random_linear(SCHEMES[name]), SCHEMES[name], dtype, compute) is kernel


@pytest.mark.parametrize("stand_in", [None, lambda left, right: left.int() @ right.int() // 2])
def test_a_kernel_that_is_missing_or_wrong_is_not_used(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(torch, "_int_mm", stand_in)
    monkeypatch.setattr(kernels, "works", kernels.works.__wrapped__)
    assert_computes_the_definition(SCHEMES["smoothquant_int8"], VNNI, torch.float32)
    assert "torch._int_mm" in caplog.text and "emulated" in caplog.text


@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_float_linear_is_the_same_when_it_widens(rows, with_bias, monkeypatch):
    monkeypatch.setitem(linears.BLOCK_ELEMENTS, "cpu", 1)
    torch.manual_seed(0)
    weight, bias, inputs = (torch.randn(shape).bfloat16() for shape in ((100, 64), (100,), (1, rows, 64)))
    bias = bias if with_bias else None
    outputs = linears.FloatLinear(StoredLinear(weight, bias=bias), torch.bfloat16, AVX2)(inputs)
    torch.testing.assert_close(outputs, torch.nn.functional.linear(inputs, weight, bias))


def test_linears_are_stacked_only_if_they_round_their_input_alike():
    first, second = (random_linear(SCHEMES["fp8"], seed=seed) for seed in (0, 1))
    assert torch.equal(
        linears.stack([first, second]).dequantize(), torch.cat([first.dequantize(), second.dequantize()])
    )
    assert linears.stack([first, replace(second, input_scale=second.input_scale * 2)]) is None
    assert linears.stack([first, StoredLinear(second.dequantize(), bias=second.bias)]) is None


@pytest.mark.parametrize(("method", "bits"), [("fp8", 8), ("smoothquant_int8", 8), ("awq_w4a16", 4)])
@pytest.mark.parametrize("use_kernels", [True, False])
def test_weights_stay_in_their_stored_width(method, bits, use_kernels, tiny_model, tmp_path, caplog):
    folder = make_checkpoint(tiny_model, tmp_path / "checkpoint", replace(RECIPES[method], rounding="nearest"))
    with caplog.at_level("INFO", "djl_neo.runtimes"):
        model = load_model(folder, kernels=use_kernels)
    attributes = [value for module in model.native.model.layers.modules() for value in vars(module).values()]
    products = {value.product.stacked if hasattr(value, "product") else value for value in filter(callable, attributes)}
    kept = [value for each in products if isinstance(each, linears.QuantizedLinear) for value in vars(each).values()]
    held = sum(value.nbytes for value in kept if isinstance(value, torch.Tensor))
    weights = sum(layer.parameters for layer in model.config.shape.layers)
    assert bits <= 8 * held / weights < bits + 0.3
    if not use_kernels or (method == "fp8" and model.device == CPU):
        assert "emulated" in caplog.text


@pytest.mark.parametrize(("method", "dtype"), [("smoothquant_int8", "float16"), ("awq_w4a16", "bfloat16")])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_decodes_on_kernels_as_it_does_in_float32(family, method, dtype, tmp_path):
    recipe = replace(RECIPES[method], dtype=dtype, rounding="nearest", smoothing=0.5)
    folder = make_checkpoint(make_model(tmp_path / "model", family), tmp_path / "checkpoint", recipe)
    engine, ids = Engine(folder, ServingOptions(bucket_size=8)), random_sequences(1, 14)
    with torch.inference_mode():
        steps = [engine.prefill(ids[0, :5].tolist(), None)[0], *map(engine.decode, ids[0, 5:].tolist())]
    expected = load_model(folder, torch.float32, kernels=False).logits(ids)[0, 4:].cpu()
    # The median, since a rounding can send one token to another expert.
    assert ((torch.stack(steps) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.03


@pytest.mark.parametrize("kv_cache", ["fp8", "int8"])
def test_decoding_keeps_a_quantized_cache(kv_cache, tiny_model, tmp_path):
    recipe = RECIPES["awq_w4a16"]
    recipe = replace(recipe, rounding="nearest", scheme=replace(recipe.scheme, kv_cache=kv_cache))
    engine = Engine(
        make_checkpoint(tiny_model, tmp_path / "checkpoint", recipe), ServingOptions(dtype="fp32", bucket_size=8)
    )
    prompt = random_sequences(1, 6)[0].tolist()
    ids = [token.id for token in engine.generate(Job(prompt, 12))]
    assert engine.model.logits(torch.tensor([prompt + ids]))[0, 5:-1].argmax(1).tolist() == ids
    held = [tensor for pair in engine.sequence.kv.layers.values() for tensor in pair]
    assert len(held) == 4 and all(50 < len(tensor.unique()) <= 256 for tensor in held)
