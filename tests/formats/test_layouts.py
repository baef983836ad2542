"""Grids and packing, against references that spell each number out and share no code with ours."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.formats import scheme as schemes
from djl_neo.formats.compressed_tensors import decode, encode
from djl_neo.formats.grids import GRIDS, fp8_scale, quantize_activations
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import power_of_two_above
from djl_neo.formats.packing import pack_fp4, pack_int4, unpack_fp4, unpack_int4
from djl_neo.formats.scheme import Scheme
from djl_neo.quantize.distributed import ONE_RANK
from djl_neo.quantize.observers import InputStats
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.rounding import SmoothedWeights, round_fused

seeds = st.integers(0, 2**31)
SCHEMES = {
    "nvfp4": schemes.NVFP4_WEIGHTS,
    "mxfp4": schemes.MXFP4_WEIGHTS,
    "mxfp8": schemes.MXFP8_BOTH,
    "zero points": Scheme("int4", "group", 32, zero_point=True),
    "int4": Scheme("int4", "group", 32),
    "blocks": Scheme("fp8", "block", 8, "fp8", per_token=True),
}


def minifloat(bits, exponent_bits, mantissa_bits):
    """The number that a sign, an exponent and a mantissa stand for, by the definition."""
    mantissa, exponent = bits % 2**mantissa_bits, bits // 2**mantissa_bits % 2**exponent_bits
    fraction = mantissa / 2**mantissa_bits + (exponent > 0)
    sign = -1 if bits >> (exponent_bits + mantissa_bits) else 1
    return sign * fraction * 2.0 ** (max(exponent, 1) - (2 ** (exponent_bits - 1) - 1))


def e2m1(bits):
    return minifloat(bits, 2, 1)


def e4m3(bits):
    return minifloat(bits, 4, 3)


def nearest(value, number, codes):
    """Of two that are as near, the even code."""
    code = min(range(codes), key=lambda code: (abs(number(code) - abs(value)), code % 2))
    return math.copysign(number(code), value)


def nibbles(tensor):
    """Of each row's bytes in turn, the low one first."""
    rows = tensor.flatten().clone().view(torch.uint8).view(len(tensor), -1).tolist()
    return [[half for byte in row for half in (byte & 15, byte >> 4)] for row in rows]


def reference_weight(tensors, scheme, rows, columns):
    """Each weight from the stored bytes, as vLLM's kernels are documented to read them."""
    stored, size = tensors["weight_scale"], scheme.group_size
    if stored.dtype == torch.float8_e4m3fn:
        divisor = float(tensors["weight_global_scale"])
        scales = [[e4m3(byte) / divisor for byte in row] for row in stored.view(torch.uint8).tolist()]
    elif stored.dtype == torch.uint8:
        scales = [[2.0 ** (byte - 127) for byte in row] for row in stored.tolist()]
    else:
        scales = stored.bfloat16().tolist()
    if "weight" in tensors:
        codes, height = tensors["weight"].view(torch.uint8).tolist(), size if scheme.in_blocks else 1
        return [[e4m3(codes[n][k]) * scales[n // height][k // size] for k in range(columns)] for n in range(rows)]
    codes = nibbles(tensors["weight_packed"])
    zeros = nibbles(tensors["weight_zero_point"].T) if scheme.zero_point else [[8] * rows] * columns

    def number(n, k):
        return codes[n][k] - zeros[k // size][n] if scheme.weights == "int4" else e2m1(codes[n][k])

    return [[number(n, k) * scales[n][k // size] for k in range(columns)] for n in range(rows)]


def rounded(weight, scheme):
    ones = torch.ones(weight.shape[1])
    readers = SmoothedWeights({"linear": StoredLinear(weight)}, {}, ones, {})
    inputs = InputStats(ones, ones, ones[None], ones[None], 0.0, {})
    recipe = Recipe("any", scheme, "bfloat16", rounding="nearest")
    return round_fused(readers, ("linear",), scheme, inputs, None, recipe, ONE_RANK)["linear"]


@given(st.lists(st.floats(-9, 9, width=32) | st.integers(-28, 28).map(lambda quarters: quarters / 4), min_size=1))
def test_fp4_rounds_to_the_nearest_code_and_ties_to_even(values):
    assert GRIDS["nvfp4"].round_(torch.tensor(values)).tolist() == [nearest(value, e2m1, 8) for value in values]


def test_every_byte_of_fp4_unpacks_to_its_two_numbers_and_back():
    packed = torch.arange(256, dtype=torch.uint8).view(16, 16)
    assert unpack_fp4(packed).float().tolist() == [[e2m1(code) for code in row] for row in nibbles(packed)]
    assert torch.equal(pack_fp4(unpack_fp4(packed)), packed)


@given(st.integers(1, 3), st.integers(1, 20), seeds)
def test_int4_of_any_width_is_packed_lowest_nibble_first(rows, columns, seed):
    codes = torch.randint(-8, 8, (rows, columns), dtype=torch.int8, generator=torch.Generator().manual_seed(seed))
    assert [row[:columns] for row in nibbles(pack_int4(codes))] == (codes + 8).tolist()
    assert torch.equal(unpack_int4(pack_int4(codes))[:, :columns], codes)


@given(st.floats(0, 2.0**100, width=32) | st.integers(-149, 100).map(lambda exponent: 2.0**exponent))
def test_the_power_of_two_above_is_the_least_one(value):
    found = float(power_of_two_above(torch.tensor([value])))
    assert math.frexp(found)[0] == 0.5 and found >= value
    assert found / 2 < value or found == 2.0**-60


@given(st.floats(0, 500, width=32) | st.floats(0, 2.0**-6, width=32), st.integers(-30, 10))
def test_a_two_level_scale_is_the_nearest_fp8_even_when_subnormal_and_never_zero(scale, exponent):
    upper = torch.tensor([2.0**exponent])
    found = fp8_scale(torch.tensor([scale]) * upper, upper) / upper
    assert float(found) == max(nearest(scale, e4m3, 127), e4m3(1))


@pytest.mark.parametrize("name", SCHEMES)
@given(rows=st.integers(1, 19), width=st.integers(1, 3), cut=st.integers(0, 7), spread=st.integers(0, 20), seed=seeds)
def test_stored_bytes_mean_the_weights_that_were_chosen(name, rows, width, cut, spread, seed):
    """Rows differ by up to 2^spread, so that small ones get subnormal scales. Only blocks may be cut short."""
    scheme, generator = SCHEMES[name], torch.Generator().manual_seed(seed)
    columns = width * scheme.group_size - cut * scheme.in_blocks
    weight = torch.randn(rows, columns, generator=generator) * torch.logspace(0, -spread, rows, 2)[:, None]
    weight[rows // 2, : scheme.group_size] = 0
    linear = rounded(weight, scheme)
    fixed, plain = encode(linear)
    tensors = fixed | {leaf: tensor.bfloat16() for leaf, tensor in plain.items()}

    assert reference_weight(tensors, scheme, rows, columns) == linear.dequantize().tolist()
    assert torch.equal(decode(tensors, scheme).dequantize(), linear.dequantize())
    assert not linear.dequantize()[rows // 2, : scheme.group_size].any()
    assert (linear.dequantize() - weight).norm() <= (0.25 if scheme.is_4_bit else 0.07) * weight.norm()
    leaves = [tensors[leaf] for leaf in tensors.keys() & {"weight", "weight_packed", "weight_scale"}]
    zero_bits = 4 * rows * width * scheme.zero_point
    assert 8 * sum(tensor.nbytes for tensor in leaves) + zero_bits == scheme.stored_bits((rows, columns), 16)


@given(seeds, st.integers(-14, 4))
def test_nvfp4_inputs_get_an_fp8_scale_for_each_sixteen(seed, exponent):
    inputs = torch.randn(2, 32, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    inputs[0, :16] = 0
    upper, expected = 2.0**-8, []
    for group in inputs.view(4, 16):
        scale = nearest(float(group.abs().max() / 6) / upper, e4m3, 127) * upper
        expected += [nearest(value, e2m1, 8) * scale for value in (group / scale).tolist()] if scale else [0.0] * 16
    found = quantize_activations(inputs, schemes.NVFP4_BOTH, torch.tensor([upper]))
    assert found.flatten().tolist() == pytest.approx(expected, abs=1e-25)


@given(seeds, st.integers(1, 20))
def test_inputs_of_blocks_are_scaled_by_group_even_where_the_last_is_cut_short(seed, channels):
    inputs, expected = torch.randn(channels, generator=torch.Generator().manual_seed(seed)).exp(), []
    for group in inputs.split(8):
        scale = group.abs().max() / 448
        expected += [nearest(value, e4m3, 127) * float(scale) for value in (group / scale).tolist()]
    assert quantize_activations(inputs, SCHEMES["blocks"], None).tolist() == pytest.approx(expected)


@given(seeds)
def test_zero_points_follow_weights_that_lean_to_one_side(seed):
    weight = torch.rand(4, 64, generator=torch.Generator().manual_seed(seed)) - 0.1
    shifted, symmetric = ((rounded(weight, SCHEMES[n]).dequantize() - weight).norm() for n in ("zero points", "int4"))
    assert shifted < 0.7 * symmetric


@given(seeds)
def test_searched_nvfp4_scales_beat_those_that_just_cover(seed):
    weight = torch.randn(16, 256, generator=torch.Generator().manual_seed(seed))
    linear, groups = rounded(weight, SCHEMES["nvfp4"]), weight.view(16, 16, 16)
    covering = fp8_scale(groups.abs().amax(2, keepdim=True) / 6, linear.global_scale)
    assert (linear.dequantize() - weight).norm() < 0.92 * (
        GRIDS["nvfp4"].fake_quantize(groups, covering) - groups
    ).norm()


@given(seeds)
def test_w4a8_scales_survive_a_kernel_that_holds_them_in_fp8(seed):
    weight = torch.randn(4, 256, generator=torch.Generator().manual_seed(seed))
    scale = rounded(weight, Scheme("int4", "group", 32, "fp8", per_token=True)).scale
    by_row = scale.amax(1, keepdim=True) / 448
    torch.testing.assert_close((scale / by_row).to(torch.float8_e4m3fn).float() * by_row, scale, rtol=2**-7, atol=0)
