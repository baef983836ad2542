"""Reading stored tensors without mapping their files."""

import json
import os
import pickle
from collections import Counter

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

from djl_neo.errors import InputError
from djl_neo.model import weights as weights_module
from djl_neo.model.headers import DTYPES, read_header
from djl_neo.model.weights import Weights
from tests.from_ids import build_checkpoints
from tests.tiny_models import RECIPES, make_model, random_sequences

# Older releases of the library cannot write E8M0.
TYPES = [getattr(torch, name) for stored, (name, _) in DTYPES.items() if stored != "F8_E8M0"]
names = st.text(min_size=1, max_size=12).filter(lambda name: name != "__metadata__")
shapes = st.lists(st.integers(0, 5), max_size=4)


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(TYPES)), draw(shapes)
    tensor = torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    raw(tensor).random_(2 if dtype == torch.bool else 256, generator=generator)
    return tensor


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)


def assert_identical(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(raw(found), raw(expected))


def write_by_hand(file, header, size):
    """The data is a hole, which takes no room on disk."""
    encoded = json.dumps(header).encode()
    file.write_bytes(len(encoded).to_bytes(8, "little") + encoded)
    os.truncate(file, 8 + len(encoded) + size)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("weights") / "model.safetensors"


@given(st.dictionaries(names, tensors(), min_size=1, max_size=5), st.none() | st.dictionaries(names, names, min_size=1))
def test_a_file_reads_as_the_library_reads_it(file, content, metadata):
    save_file(content, file, metadata)
    ours = Weights(file.parent)
    with safe_open(file, "pt") as theirs:
        assert sorted(ours) == sorted(theirs.keys())
        for name in ours:
            assert_identical(ours.read(name), theirs.get_tensor(name))


@given(st.integers(0, 9), st.integers(0, 12), st.lists(st.integers(0, 8), max_size=6))
def test_rows_are_those_of_the_whole(file, start, stop, chosen):
    whole, rows = torch.arange(36.0).view(9, 4).bfloat16(), torch.tensor(chosen, dtype=torch.int64)
    save_file({"before": torch.ones(3), "table": whole}, file)
    assert_identical(Weights(file.parent).read("table", slice(start, stop)), whole[start:stop])
    assert_identical(Weights(file.parent).gather("table", rows), whole[rows])


@given(st.integers(-160, 16).filter(bool))
def test_a_file_of_another_length_is_refused_as_the_library_refuses_it(file, change):
    save_file({"first": torch.ones(3, 2), "second": torch.ones(5, dtype=torch.int8)}, file)
    os.truncate(file, max(0, file.stat().st_size + change))
    with pytest.raises(Exception, match=r"(?i)header|metadata|empty"):
        safe_open(file, "pt")
    with pytest.raises(InputError, match="truncated or damaged"):
        read_header(file)


def entry(start=0, end=8, dtype="F32", shape=(2,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "size"),
    [
        ([], 0),
        ({"a": None}, 8),
        ({"a": entry(dtype="F33")}, 8),
        ({"a": entry(shape=[3])}, 8),
        ({"a": entry(shape=[-1, -2])}, 8),
        ({"a": entry(shape=[2.0])}, 8),
        ({"a": entry(-4, 4)}, 4),
        ({"a": entry(0, 8.0)}, 8),
        ({"a": entry(), "b": entry(4, 12)}, 12),
        ({"a": entry(), "b": entry(12, 20)}, 20),
    ],
)
def test_a_header_that_the_library_refuses_is_refused(file, header, size):
    write_by_hand(file, header, size)
    with pytest.raises(Exception, match=r"(?i)header"):
        safe_open(file, "pt")
    with pytest.raises(InputError, match="truncated or damaged"):
        read_header(file)


def test_a_file_larger_than_the_hosts_memory_opens(tmp_path):
    rows = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 4096
    header = {"table": entry(0, rows * 4096, shape=[rows, 1024])}
    write_by_hand(tmp_path / "model.safetensors", header, (rows - 1) * 4096)
    with (tmp_path / "model.safetensors").open("ab") as stream:
        stream.write(torch.arange(1024.0).numpy().tobytes())
    try:
        weights = Weights(tmp_path)
        assert weights.read("table", slice(rows - 2, rows)).sum(1).tolist() == [0, 1023 * 512]
        assert weights.gather("table", torch.tensor([rows - 1, 0]))[:, 5].tolist() == [5, 0]
        assert next(weights.row_blocks("table")).nbytes <= 2**26
    finally:
        (tmp_path / "model.safetensors").unlink()


def as_pickle(model, by_columns=False):
    stored = Weights(model)
    lay_out = (lambda tensor: tensor.t().contiguous().t()) if by_columns else torch.clone
    torch.save({name: lay_out(stored.read(name)) for name in stored}, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    return model / "pytorch_model.bin"


def build(model, folder, **options):
    folder.mkdir()
    return build_checkpoints(model, [(RECIPES["fp8"], folder)], random_sequences(2), random_sequences(0), **options)


# Before 2.7, torch does not say where in a pickle a tensor lies, so each file is read whole.
BY_OFFSET = pytest.mark.oracle


@pytest.mark.parametrize("pickled", [False, pytest.param(True, marks=BY_OFFSET)])
@pytest.mark.parametrize(
    ("mishap", "message"), [(lambda file: os.truncate(file, 1000), "was cut short"), (os.unlink, "no longer be read")]
)
def test_a_file_that_is_lost_during_a_build_is_named(pickled, mishap, message, tmp_path):
    model = make_model(tmp_path / "model", num_hidden_layers=4, intermediate_size=128)
    file = as_pickle(model) if pickled else model / "model.safetensors"
    with pytest.raises(InputError, match=f"{file.name} .*{message}"):
        build(model, tmp_path / "checkpoint", on_layer=lambda done, *_: done == 1 and mishap(file))


@pytest.mark.parametrize("by_columns", [pytest.param(False, marks=BY_OFFSET), True])
def test_a_pickle_is_not_read_again_for_each_layer(by_columns, tmp_path, monkeypatch):
    counts, load, read_pieces = Counter(), torch.load, weights_module._read_pieces

    def counted_load(*arguments, **keywords):
        counts["loads"] += 1
        return load(*arguments, **keywords)

    def counted_pieces(*arguments):
        pieces = read_pieces(*arguments)
        counts["bytes"] += pieces.nbytes
        return pieces

    monkeypatch.setattr(torch, "load", counted_load)
    monkeypatch.setattr(weights_module, "_read_pieces", counted_pieces)
    model = make_model(tmp_path / "model", num_hidden_layers=8, hidden_size=64, intermediate_size=128)
    file = as_pickle(model, by_columns)
    counts.clear()
    build(model, tmp_path / "checkpoint")
    assert counts["loads"] == (2 if by_columns else 1)  # for its index; and whole, if a tensor is no run of rows
    assert counts["bytes"] < 1.2 * file.stat().st_size


def test_pickled_views_read_as_torch_reads_them(tmp_path):
    whole = torch.arange(48.0).view(6, 8)
    content = {"whole": whole, "later rows": whole[2:5], "transposed": whole.T, "columns": whole[:, 1:3]}
    torch.save(content, tmp_path / "pytorch_model.bin")
    weights = Weights(tmp_path)
    for name, expected in content.items():
        assert torch.equal(weights.read(name), expected), name
        assert torch.equal(weights.read(name, slice(1, 3)), expected[1:3]), name
        assert torch.equal(weights.gather(name, torch.tensor([2, 0])), expected[[2, 0]]), name


def test_the_oldest_pickles_are_read_only_where_torch_can_do_so_safely(tmp_path):
    whole, file = torch.arange(48.0).view(6, 8), tmp_path / "pytorch_model.bin"
    torch.save({"whole": whole}, file, _use_new_zipfile_serialization=False)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(InputError, match=r"before torch 1\.6.*convert it to safetensors"):
            Weights(tmp_path)
    else:
        assert torch.equal(Weights(tmp_path).read("whole", slice(1, 3)), whole[1:3])
