"""A quantized head and embedding, from calibration to an answer, held to transformers and compressed-tensors."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.checkpoint.schema import read_manifest
from djl_neo.checkpoint.writer import CheckpointWriter
from djl_neo.evaluate.probes import compute_probes
from djl_neo.host.compute import ComputeDevice
from djl_neo.model import tables, weights
from djl_neo.model.lazy import LazyModel
from djl_neo.quantize.distributed import ONE_RANK
from djl_neo.quantize.tables import observe_head, round_embedding, round_head
from djl_neo.quantize.walk import Stream
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.settings.methods import TABLE_SCHEMES
from tests.checkpoint.test_formats import HELD_OUT, kl, near, transformers_logits
from tests.from_ids import build_checkpoints, samples, score
from tests.model.test_gpu_host import LargestTensor
from tests.standins.cuda import pretend_cuda
from tests.tiny_models import FURTHER_RECIPES, edit_weights, make_model, random_sequences

LAYERS = FURTHER_RECIPES["int8"]  # they lose so little that a table's loss shows
PROMPTS = random_sequences(2, 12, seed=2).tolist()


def with_tables(head=None, embedding=None, recipe=LAYERS):
    embedding = embedding and TABLE_SCHEMES[embedding].weights_only()
    return replace(recipe, head=TABLE_SCHEMES.get(head), embedding=embedding)


CASES = {"plain": LAYERS} | {f"{name} head": with_tables(head=name) for name in TABLE_SCHEMES}
CASES |= {"int4 embedding": with_tables(embedding="int4"), "both": with_tables("int4", "int8")}
CASES |= {"floats": with_tables("fp8", "nvfp4")}


@pytest.fixture(scope="module", params=["llama", "gemma"], ids=["untied", "tied and scaled"])
def built(request, tmp_path_factory):
    """The source and its logits; and by case, the folder and the result. Each table takes several blocks."""
    root = tmp_path_factory.mktemp("tables")
    source, targets = make_model(root / "source", request.param, num_hidden_layers=1), []
    for name, recipe in CASES.items():
        (root / name).mkdir()
        targets.append((recipe, root / name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_BLOCK_ELEMENTS", 200 * 256)
        patch.setattr(tables, "_BLOCK_ELEMENTS", 150 * 256)
        results = build_checkpoints(source, targets, random_sequences(8), HELD_OUT, PROMPTS)
    cases = {name: (root / name, result) for name, result in zip(CASES, results, strict=True)}
    return SimpleNamespace(source=source, original=transformers_logits(source), cases=cases)


@pytest.mark.parametrize("name", CASES)
def test_the_embedded_runtime_has_the_reported_loss(built, name):
    folder, reported = built.cases[name][0], built.cases[name][1]["quality"]["kl"]
    assert kl(built.original, load_model(folder, torch.float32).logits(HELD_OUT)) == near(reported)
    assert "4" not in name or reported > 2 * built.cases["plain"][1]["quality"]["kl"]


@pytest.mark.oracle
@pytest.mark.parametrize("name", CASES)
def test_transformers_has_the_reported_loss(built, name, monkeypatch):
    folder, result = built.cases[name]
    if any("Do not load" in note for note in result.get("notes", ())):
        with pytest.raises(AttributeError, match="no attribute 'weight'"):  # it initializes what a packed one lacks
            transformers_logits(folder)
        if "gemma" in (folder / "config.json").read_text():  # whose scale is set by that same initialization
            return
        monkeypatch.setattr(torch.nn.Embedding, "_is_hf_initialized", True, raising=False)
    # compressed-tensors unpacks NVFP4 to bfloat16 whatever the model's type.
    dtype = torch.bfloat16 if name in ("nvfp4 head", "floats") else torch.float32
    assert kl(built.original, transformers_logits(folder, dtype)) == near(result["quality"]["kl"])


def test_a_stored_checkpoint_is_scored_and_probed_as_its_build_was(built):
    folder, result = built.cases["both"]
    assert score(folder, built.source, HELD_OUT)["kl"] == pytest.approx(result["quality"]["kl"], rel=1e-3)
    for stored, anew in zip(read_manifest(folder)["probes"], compute_probes(folder, PROMPTS), strict=True):
        assert stored["top_probs"] == pytest.approx(anew["top_probs"], rel=1e-3)


def test_the_other_table_and_the_layers_keep_their_bytes(built):
    plain, other = (load_file(built.cases[name][0] / "model.safetensors") for name in ("plain", "int4 embedding"))
    head = plain.pop("lm_head.weight", plain.pop("model.embed_tokens.weight"))
    assert torch.equal(other["lm_head.weight"], head) and all(torch.equal(other[name], plain[name]) for name in plain)
    assert json.loads((built.cases["int4 embedding"][0] / "config.json").read_text())["tie_word_embeddings"] is False


def test_gptq_on_the_final_states_loses_less_than_rounding_to_nearest(tmp_path, build):
    """The last linear writes into eight directions, which a calibration that skipped it would not see."""

    def dominate(tensors):
        down, generator = tensors["model.layers.0.mlp.down_proj.weight"], torch.Generator().manual_seed(0)
        down.copy_(torch.randn(256, 8, generator=generator) @ down[:8].float() * 8)

    model = make_model(tmp_path / "model", num_hidden_layers=1)
    edit_weights(model, dominate)
    recipe = with_tables("int4", recipe=replace(LAYERS, exclude=("mlp", "o_proj")))
    gptq, nearest = build(model, recipe, replace(recipe, rounding="nearest"))
    assert gptq["quality"]["kl"] < nearest["quality"]["kl"] / 5


def test_blocks_of_rows_share_one_global_scale(tmp_path, build, monkeypatch):
    model = make_model(tmp_path / "model", num_hidden_layers=1)
    edit_weights(model, lambda tensors: tensors["lm_head.weight"][:100].div_(16))
    recipe = with_tables("nvfp4", recipe=replace(LAYERS, rounding="nearest"))
    (whole,) = build(model, recipe)
    monkeypatch.setattr(weights, "_BLOCK_ELEMENTS", 100 * 256)
    heads = (Checkpoint(each["folder"]).linear("lm_head").dequantize() for each in (whole, *build(model, recipe)))
    assert torch.equal(*heads)


def test_no_table_is_ever_in_memory_as_a_whole(tmp_path, monkeypatch):
    vocabulary, width, recipe = 16_384, 128, with_tables("fp8", "int4")
    model = LazyModel(make_model(tmp_path / "model", num_hidden_layers=1, vocab_size=vocabulary, hidden_size=width))
    monkeypatch.setattr(weights, "_BLOCK_ELEMENTS", 1 << 15)
    monkeypatch.setattr(tables, "_BLOCK_ELEMENTS", 1 << 15)
    compute = ComputeDevice(torch.device("cpu"), torch.float32, False)
    with CheckpointWriter(tmp_path, model, recipe, ()) as writer, LargestTensor() as largest:
        writer.write_table("embedding", round_embedding(model, recipe, compute.device))
        stream = Stream(model.with_tables(writer.tables()).runner(compute.device), samples(PROMPTS), compute)
        writer.write_table("head", round_head(model, recipe, observe_head(model, stream, [recipe], compute, ONE_RANK)))
        assert stream.runner.logits(stream.states()[0]).isfinite().all()
    assert largest.size < vocabulary * width / 2  # which is what its 4-bit codes alone would take


def test_the_cuda_path_reaches_the_cpus_quality(tmp_path, build, monkeypatch):
    monkeypatch.setattr("djl_neo.quantize.gptq._STEPS", 8)  # every operator takes far longer on the stand-in
    model = make_model(tmp_path / "model", hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    with pretend_cuda():
        (on_gpu,) = build(model, with_tables("nvfp4", "int8"))
    (on_cpu,) = build(model, with_tables("nvfp4", "int8"))
    assert on_gpu["quality"]["kl"] == pytest.approx(on_cpu["quality"]["kl"], rel=0.3)
