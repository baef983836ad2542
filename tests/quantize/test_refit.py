"""The ridge regression of the second stream, and the blocked linear algebra for wide layers, against plain float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_neo.formats.grids import GRIDS
from djl_neo.host.compute import ComputeDevice, choose_device
from djl_neo.host.offload import Spool
from djl_neo.quantize import cholesky, products, refit
from djl_neo.quantize.distributed import ONE_RANK
from djl_neo.quantize.gptq import factorize, floored, round_gptq
from djl_neo.quantize.refit import Regression, ridge
from djl_neo.quantize.second_stream import refitted_on
from tests.from_ids import samples

CPU = torch.device("cpu")
seeds = st.integers(0, 2**31)


def correlated_rows(tokens, channels):
    """With a falling spectrum and channels of very different sizes, as activations have."""
    mixing = torch.randn(channels, channels) * torch.logspace(0, -1.5, channels)[:, None]
    return torch.randn(tokens, channels) @ mixing * torch.randn(channels).exp()


def as_if_wide(monkeypatch, dtype):
    monkeypatch.setattr(products, "_INT8_CHANNELS", 1)
    monkeypatch.setattr(products, "_TILE", 50)
    monkeypatch.setattr(products, "_CACHED", 10_000)
    monkeypatch.setattr(cholesky, "_WIDE", 1)
    monkeypatch.setattr(cholesky, "choose_device", lambda: ComputeDevice(CPU, dtype, fast_int8=False))
    monkeypatch.setattr(cholesky, "_BLOCK", 24)
    monkeypatch.setattr(cholesky, "_STRIPE", 40)


def fitted(missed, inputs):
    regression = Regression(missed.shape[-1], inputs.shape[-1], CPU)
    for part in zip(missed.clone().split(3), inputs.split(3), strict=True):
        regression.add(*part)
    return regression.solve(ONE_RANK)


@given(seeds, st.integers(1, 600), st.integers(1, 9))
@settings(max_examples=12)
def test_each_row_of_the_refit_is_a_multiple_of_a_ridge_regressions(seed, channels, outputs):
    torch.manual_seed(seed)
    inputs = correlated_rows(8 * 100, channels)
    missed = torch.nn.functional.normalize(inputs @ torch.randn(channels, outputs), dim=1)  # so that none is clipped
    found = fitted(missed.view(8, 100, -1), inputs.view(8, 100, -1))

    hessian = inputs.double().T @ inputs.double()
    sizes = floored(hessian.diag())
    hessian.diagonal().copy_(sizes * (1 + ridge(channels, 800)))
    expected = torch.linalg.solve(hessian, inputs.double().T @ missed.double()).T
    directions = torch.cosine_similarity(found.double() * sizes.sqrt(), expected * sizes.sqrt())
    assert directions.min() > 0.9999


def test_a_few_huge_misses_do_not_decide_the_refit():
    torch.manual_seed(0)
    inputs, truth = torch.randn(8, 512, 16), torch.randn(4, 16)
    missed = inputs @ truth.T
    missed[:, 7] = 1000 * torch.randn(8, 4)
    assert (fitted(missed, inputs) - truth).norm() < 0.2 * truth.norm()


def refit_and_truth(tokens, signal):
    """That share of what is missed depends on the input, and the rest is noise."""
    torch.manual_seed(0)
    truth, inputs = torch.randn(256, 128) * (signal / 128) ** 0.5, torch.randn(8, tokens // 8, 128)
    return fitted(inputs @ truth.T + (1 - signal) ** 0.5 * torch.randn(8, tokens // 8, 256), inputs), truth


@pytest.mark.parametrize("signal", [0, 0.02, 0.2])
@pytest.mark.parametrize("tokens", [16, 64, 256, 4096])
def test_the_refit_does_no_harm_on_new_text_however_little_it_saw(tokens, signal):
    found, truth = refit_and_truth(tokens, signal)
    assert (found - truth).square().sum(1).mean() < truth.square().sum(1).mean() + 0.01  # of all that is missed


@pytest.mark.parametrize("signal", [0.02, 0.05, 0.1])
def test_without_boldness_the_refit_has_the_size_that_is_best_for_new_text(signal, monkeypatch):
    monkeypatch.setattr(refit, "_BOLDNESS", 1.0)
    found, truth = refit_and_truth(4096, signal)
    assert float((found * truth).sum() / found.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("count", "chosen"), [(1, 1), (32, 32), (48, 32), (64, 32), (128, 64)])
def test_the_second_stream_takes_an_even_share_of_the_text(count, chosen):
    flags = refitted_on(samples(torch.zeros(count, 512, dtype=torch.int64)))
    assert sum(flags) == chosen and sum(flags[count // 2 :]) >= chosen // 2


@given(seeds, st.integers(1, 130), st.sampled_from([torch.float32, torch.bfloat16]))
@settings(max_examples=20)
def test_a_factorization_in_blocks_solves_the_system(seed, channels, dtype):
    torch.manual_seed(seed)
    rows = torch.nn.functional.normalize(correlated_rows(4 * channels, channels), dim=0)
    matrix, right = rows.T @ rows + 0.1 * torch.eye(channels), torch.randn(5, channels)
    with pytest.MonkeyPatch.context() as monkeypatch:
        as_if_wide(monkeypatch, dtype)
        lower, failure = cholesky.cholesky(matrix)
        solved = cholesky.solve_(cholesky.solve_(right.clone(), lower.to(dtype), transposed=True), lower.to(dtype))
        assert not failure and cholesky.cholesky(matrix - 1.2 * torch.eye(channels))[1]
    error = 1e-4 if dtype == torch.float32 else 0.05
    assert torch.equal(lower, lower.tril()) and (lower @ lower.T - matrix).abs().max() < error / 5
    expected = torch.linalg.solve(matrix.double(), right.double().T).T
    assert (solved - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("vnni", sorted({False, choose_device().fast_int8}))
@given(seeds, st.integers(1, 300), st.integers(2, 500), st.sampled_from([torch.float32, torch.bfloat16]))
@settings(max_examples=15)
def test_a_hessian_in_int8_is_exact_for_rows_that_are_codes(vnni, seed, tokens, channels, dtype):
    """Most are the largest code, whose products a CPU without VNNI would saturate if it were any larger."""
    torch.manual_seed(seed)
    largest = products._LARGEST_CODE
    codes = torch.randint(-4 * largest, 4 * largest, (tokens, channels)).clamp(-largest, largest)
    codes[0] = largest
    rows, hessian = codes * 2.0 ** torch.randint(-9, 9, (channels,)), torch.zeros(channels, channels)
    rows[:, 1::7] = 0
    with pytest.MonkeyPatch.context() as monkeypatch:
        as_if_wide(monkeypatch, dtype)
        monkeypatch.setattr(products, "choose_device", lambda: ComputeDevice(CPU, dtype, fast_int8=vnni))
        products.add_rows_(hessian, rows.to(dtype) if products._in_int8(hessian) else rows)
        products.mirror_lower_(hessian)
    torch.testing.assert_close(hessian, (rows.double().T @ rows.double()).float(), rtol=1e-6, atol=0)


@given(seeds, st.integers(1, 130), st.integers(1, 250), st.sampled_from([(), (3,)]))
@settings(max_examples=10)
def test_a_product_in_tiles_adds_each_entry_once(seed, rows, columns, batch):
    torch.manual_seed(seed)
    left, right = torch.randint(-3, 4, (*batch, rows, 9)), torch.randint(-3, 4, (*batch, 9, columns))
    total = torch.ones(*batch, rows, columns)
    with pytest.MonkeyPatch.context() as monkeypatch:
        as_if_wide(monkeypatch, torch.bfloat16)
        products.add_product_(total, left.bfloat16(), right.bfloat16())
    assert torch.equal(total, 1.0 + left @ right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_quick_arithmetic_of_wide_layers_rounds_as_well(monkeypatch, dtype):
    torch.manual_seed(0)
    inputs, weight, grid = correlated_rows(6000, 400), torch.randn(64, 400), GRIDS["int4"]
    inputs[::50] *= 4  # a channel's INT8 scale follows its largest token
    scale = weight.abs().amax(1, keepdim=True) / 7

    def loss(dtype):
        hessian = torch.zeros(400, 400)
        products.add_rows_(hessian, inputs[:4096].to(dtype))
        products.mirror_lower_(hessian)
        diagonal = floored(hessian.diag())
        codes = round_gptq(weight, scale, diagonal.sqrt(), factorize(hessian, diagonal, 4096), grid)
        return (inputs[4096:] @ (weight - codes * scale).T).square().sum()

    exact = loss(torch.float32)
    as_if_wide(monkeypatch, dtype)
    assert loss(dtype) == pytest.approx(float(exact), rel=0.04)


def test_a_spool_gives_back_any_samples_and_leaves_no_file(tmp_path):
    long, short = torch.randn(3, 5, 4).bfloat16(), torch.randn(1, 2, 4)
    with Spool(tmp_path, CPU) as spool:
        spool.put([4, 0, 2], long)
        spool.put([1], short)
        assert torch.equal(spool.get([2, 4]), long[[2, 0]]) and torch.equal(spool.get([1]), short)
        assert not list(tmp_path.iterdir())
