"""Model folders as users have them, through the `build` command."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from djl_neo import cli
from tests.tiny_models import edit_config, edit_weights, make_model

UP = "model.layers.1.mlp.up_proj.weight"
OPTIONS = [
    "quantize=smoothquant",
    "runtime=embedded",
    "dtype=bf16",
    "calib_size=4",
    "calib_max_seq_length=64",
    "eval_size=1",
]


@pytest.fixture
def run(capfd):
    def run(model):
        status = cli.main(["build", str(model), "--json", *(part for option in OPTIONS for part in ("-o", option))])
        output = capfd.readouterr()
        return status, output.out, output.err

    return run


@pytest.fixture
def built_weights(run):
    def built_weights(model):
        status, out, err = run(model)
        assert status == 0, err
        return Path(json.loads(out)["checkpoint"], "model.safetensors").read_bytes()

    return built_weights


def take_tensors(model):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    return tensors


def shard(model, stem="model", suffix="safetensors", save=save_file):
    tensors = take_tensors(model)
    weight_map = {name: f"{stem}-{number % 3}.{suffix}" for number, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save({name: tensor for name, tensor in tensors.items() if weight_map[name] == file}, model / file)
    (model / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def pickled(model):
    torch.save(take_tensors(model), model / "pytorch_model.bin")


def pickled_shards(model):
    shard(model, "pytorch_model", "bin", torch.save)


def hub_cache_links(model):
    blobs = model.parent / "blobs"
    blobs.mkdir()
    for number, file in enumerate(sorted(model.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")


def float32(model):
    edit_weights(model, lambda tensors: tensors.update({name: tensor.float() for name, tensor in tensors.items()}))
    edit_config(model, torch_dtype="float32")


def rotary_buffers_and_a_second_copy(model):
    edit_weights(
        model, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)})
    )
    (model / "consolidated.safetensors").write_bytes(b"not to be read")


def config_with_a_byte_order_mark(model):
    (model / "config.json").write_text((model / "config.json").read_text(), encoding="utf-8-sig")


@pytest.mark.parametrize(
    "change",
    [
        shard,
        pickled,
        pickled_shards,
        hub_cache_links,
        float32,
        rotary_buffers_and_a_second_copy,
    ],
)
def test_every_layout_gives_the_same_checkpoint(change, tiny_model, tmp_path, built_weights):
    other = Path(shutil.copytree(tiny_model, tmp_path / "other"))
    change(other)
    assert built_weights(other) == built_weights(tiny_model)


def test_tied_embeddings_stored_once_or_twice_give_the_same_checkpoint(tmp_path, built_weights):
    once, twice, as_head = (make_model(tmp_path / name, tie_word_embeddings=True) for name in "abc")
    edit_weights(
        twice, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    )
    edit_weights(as_head, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}))
    assert built_weights(once) == built_weights(twice) == built_weights(as_head)


def missing_shard(model):
    shard(model)
    (model / "model-1.safetensors").unlink()


def truncated(model):
    os.truncate(model / "model.safetensors", 1_000_000)


def truncated_pickle(model):
    pickled(model)
    os.truncate(model / "pytorch_model.bin", 1_000_000)


def lfs_pointer(model):
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")


def adapter_alone(model):
    (model / "config.json").unlink()
    (model / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "some/base"}))


def index_leading_outside(model):
    (model / "model.safetensors").rename(model.parent / "outside.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: "../outside.safetensors"}}))


def pickle_with_an_object(model):
    torch.save(take_tensors(model) | {"origin": Path("somewhere")}, model / "pytorch_model.bin")


def small_vocabulary(model):
    make_model(model, vocab_size=64)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (missing_shard, "'model-1.safetensors'"),
        (truncated, "model.safetensors is truncated"),
        (truncated_pickle, "pytorch_model.bin is truncated"),
        (lfs_pointer, "git lfs pull"),
        (adapter_alone, "adapter without its base (some/base)"),
        (index_leading_outside, "outside its folder"),
        (pickle_with_an_object, "could run code"),
        (config_with_a_byte_order_mark, "without a byte-order mark"),
        (small_vocabulary, "the model has only 64"),
        (
            lambda model: edit_config(model, quantization_config={"quant_method": "gptq", "bits": 4}),
            "already quantized as gptq",
        ),
        (
            lambda model: edit_config(model, quantization_config={"quant_method": "awq", "bits": 4}),
            "already quantized as awq",
        ),
        (lambda model: edit_config(model, intermediate_size=512), "where config.json implies [512, 256]"),
        (lambda model: edit_config(model, num_hidden_layers=1), "hold model.layers.1."),
        (lambda model: edit_config(model, hidden_size="256"), "hidden_size as '256'"),
        (lambda model: (model / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda model: (model / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda model: edit_weights(model, lambda tensors: tensors.pop(UP)), f"lack {UP}"),
        (lambda model: edit_weights(model, lambda tensors: tensors[UP][5].fill_(torch.nan)), f"{UP} holds NaN"),
        (
            lambda model: edit_weights(model, lambda tensors: tensors["lm_head.weight"][9].fill_(torch.inf)),
            "lm_head.weight holds",
        ),
    ],
)
def test_a_fault_is_named_on_the_last_line(fault, message, tiny_model, run):
    fault(tiny_model)
    status, _, err = run(tiny_model)
    assert status == 2
    assert message in err.splitlines()[-1]
    assert not list(tiny_model.glob("djl_neo_cache/**/*.safetensors"))


def test_code_in_the_folder_does_not_run_untrusted(tiny_model, tmp_path, run):
    marker = tmp_path / "ran"
    for name in ("modeling_custom.py", "tokenization_custom.py"):
        (tiny_model / name).write_text(f"open({str(marker)!r}, 'w').close()\n")
    edit_config(tiny_model, auto_map={"AutoConfig": "modeling_custom.Config", "AutoModel": "modeling_custom.Model"})
    assert run(tiny_model)[0] == 0
    assert not marker.exists()


def test_companions_arrive_unchanged_and_nothing_else_does(tiny_model, run):
    (tiny_model / "LICENSE").write_bytes(b"Terms\r\n\xff")
    for name in ("optimizer.pt", "pytorch_model.bin", ".env", "notes.txt"):
        (tiny_model / name).write_text("private")
    deployment = Path(json.loads(run(tiny_model)[1])["deployment"])
    for name in ("LICENSE", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (deployment / name).read_bytes() == (tiny_model / name).read_bytes()
    assert not {"optimizer.pt", "pytorch_model.bin", ".env", "notes.txt", "calibration.jsonl"} & set(
        os.listdir(deployment)
    )
