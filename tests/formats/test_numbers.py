import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.formats.grids import GRIDS, quantize_activations
from djl_neo.formats.numbers import codes_to_float
from djl_neo.formats.packing import pack_int4, unpack_int4
from djl_neo.formats.scheme import Scheme

ALL_FP8 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
FINITE_FP8 = ALL_FP8.view(torch.uint8)[ALL_FP8.float().isfinite()].view(ALL_FP8.dtype)  # torch 2.7 cannot index FP8


@given(st.lists(st.floats(-1000, 1000, width=32), min_size=1))
def test_fp8_rounding_equals_torchs_conversion(values):
    values = torch.tensor(values)
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(GRIDS["fp8"].round_(values.clone()), expected)


def test_fp8_ties_round_to_even():
    codes = FINITE_FP8.float().sort().values
    halfway = (codes[1:] + codes[:-1]) / 2
    assert torch.equal(GRIDS["fp8"].round_(halfway.clone()), halfway.to(torch.float8_e4m3fn).float())


def test_every_fp8_code_widens_exactly():
    assert torch.equal(codes_to_float(FINITE_FP8), FINITE_FP8.float())


@given(st.integers(1, 5), st.integers(1, 6), st.integers(0, 2**31))
def test_packing_round_trips(rows, words, seed):
    codes = torch.randint(-8, 8, (rows, 8 * words), dtype=torch.int8, generator=torch.Generator().manual_seed(seed))
    packed = pack_int4(codes)
    assert (packed.dtype, packed.shape) == (torch.int32, (rows, words))
    assert torch.equal(unpack_int4(packed), codes)


@pytest.mark.oracle
def test_packing_is_that_of_compressed_tensors():
    from compressed_tensors.compressors import pack_to_int32

    codes = torch.randint(-8, 8, (6, 64), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(pack_int4(codes), pack_to_int32(codes, 4))


@given(st.floats(0, 60000, width=32), st.sampled_from(list(GRIDS)), st.sampled_from([torch.float16, torch.bfloat16]))
def test_a_covering_scale_is_storable_positive_and_clips_nothing(maximum, name, dtype):
    scale = GRIDS[name].covering_scale(torch.tensor([maximum]), dtype)
    assert scale > 0
    assert torch.equal(scale.to(dtype).float(), scale)
    assert maximum / scale <= GRIDS[name].highest * (1 + 1e-6)


@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_per_token_activations_keep_each_rows_peak_and_a_row_of_zeros(name):
    inputs = torch.tensor([[0.0, 0.0, 0.0], [1e-3, -7e-3, 2e-3], [9e3, 1.0, -4e3]])
    rounded = quantize_activations(inputs, Scheme(name, "channel", None, name, per_token=True), None)
    torch.testing.assert_close(rounded.abs().amax(1), inputs.abs().amax(1))
    assert not torch.equal(rounded, inputs)
