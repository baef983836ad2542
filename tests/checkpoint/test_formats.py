"""Each format from calibration to an answer, held to what transformers and compressed-tensors make of the folder."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.runtimes.embedded.model import load_model
from tests.from_ids import build_checkpoints
from tests.tiny_models import FURTHER_RECIPES, RECIPES, edit_weights, make_model, random_sequences, scoring_noise

HELD_OUT = random_sequences(4, 48, seed=1)
LAYER = "model.layers.1."


def kl(original, other):
    original, other = original.log_softmax(-1), other.float().cpu().log_softmax(-1)
    return float((original.exp() * (original - other)).sum(-1).mean())


def near(reported):
    return pytest.approx(reported, rel=0.1, abs=scoring_noise())


def transformers_logits(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, torch_dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    with torch.no_grad():
        return model(HELD_OUT).logits


def build_all(root, family, recipes):
    """The original's logits; and by name, each checkpoint's folder with the KL that its build reported."""
    source, folders = make_model(root / "source", family), [root / name for name in recipes]
    for folder in folders:
        folder.mkdir()
    results = build_checkpoints(
        source, list(zip(recipes.values(), folders, strict=True)), random_sequences(16), HELD_OUT
    )
    built = {folder.name: (folder, result["quality"]["kl"]) for folder, result in zip(folders, results, strict=True)}
    return transformers_logits(source), built


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return build_all(tmp_path_factory.mktemp("dense"), "qwen2", FURTHER_RECIPES | {"awq": RECIPES["awq_w4a16"]})


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    recipes = {
        name: FURTHER_RECIPES[name]
        for name in ("fp8_block", "awq_zero_point", "nvfp4", "mxfp4", "mxfp8", "mixed_float")
    }
    return build_all(tmp_path_factory.mktemp("sparse"), "mixtral", recipes)


@pytest.mark.oracle
@pytest.mark.parametrize("name", FURTHER_RECIPES)
def test_transformers_finds_the_reported_loss(name, dense):
    original, (folder, reported) = dense[0], dense[1][name]
    # compressed-tensors unpacks formats with one-byte scales to bfloat16 whatever the model's type.
    dtype = torch.bfloat16 if FURTHER_RECIPES[name].scheme.weight_format.scale_dtype else torch.float32
    assert kl(original, transformers_logits(folder, dtype)) == near(reported)


@pytest.mark.parametrize("name", FURTHER_RECIPES)
def test_the_embedded_runtime_has_the_reported_loss(name, dense):
    original, (folder, reported) = dense[0], dense[1][name]
    assert 0 < reported < 0.1
    assert kl(original, load_model(folder, torch.float32).logits(HELD_OUT)) == near(reported)
    assert kl(original, load_model(folder).logits(HELD_OUT)) == pytest.approx(reported, rel=0.1, abs=3e-4)


def test_experts_take_every_format(sparse):
    original, built = sparse
    for name, (folder, reported) in built.items():
        assert 0 < reported < 0.2, name
        served = kl(original, load_model(folder, torch.float32).logits(HELD_OUT))
        assert served == pytest.approx(reported, rel=0.25), name


def test_more_bits_lose_less(dense):
    loss = {name: reported for name, (_, reported) in dense[1].items()}
    assert loss["fp8_block"] < loss["mixed_int"] < loss["awq"]
    assert loss["awq_zero_point"] < loss["awq"] and loss["nvfp4a16"] < loss["mxfp4"]
    assert loss["nvfp4a16"] < loss["nvfp4"] and loss["mixed_float"] < loss["nvfp4"]


def test_fused_linears_share_their_global_scales(dense, sparse):
    experts = [f"block_sparse_moe.experts.{number}." for number in range(4)]
    for built, leaf, groups in (
        (dense, "weight", [[f"self_attn.{part}_proj" for part in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]]),
        (dense, "input", [[f"self_attn.{part}_proj" for part in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]]),
        (sparse, "weight", [[f"{expert}w1", f"{expert}w3"] for expert in experts]),
        (
            sparse,
            "input",
            [[expert + name for expert in experts for name in names] for names in (["w1", "w3"], ["w2"])],
        ),
    ):
        tensors = load_file(built[1]["nvfp4"][0] / "model.safetensors")
        for group in groups:
            assert len({float(tensors[f"{LAYER}{name}.{leaf}_global_scale"]) for name in group}) == 1, group


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nvfp4", "weight_packed uint8 256 384, weight_scale float8_e4m3fn 256 48, weight_global_scale float32 1, "
         "input_global_scale float32 1"),
        ("mxfp4", "weight_packed uint8 256 384, weight_scale uint8 256 24"),
        ("mxfp8", "weight float8_e4m3fn 256 768, weight_scale uint8 256 24"),
        ("fp8_block", "weight float8_e4m3fn 256 768, weight_scale bfloat16 2 6"),
        ("awq_zero_point", "weight_packed int32 256 96, weight_scale bfloat16 256 6, weight_shape int64 2, "
         "weight_zero_point int32 32 6"),
    ],
)  # fmt: skip
def test_a_linear_has_the_tensors_that_vllm_expects(name, expected, dense):
    stem, tensors = f"{LAYER}mlp.down_proj.", load_file(dense[1][name][0] / "model.safetensors")
    found = {
        " ".join([full.removeprefix(stem), str(tensor.dtype).removeprefix("torch."), *map(str, tensor.shape)])
        for full, tensor in tensors.items()
        if full.startswith(stem)
    }
    assert found == set(expected.split(", "))


def test_a_mixed_checkpoint_names_each_linear_that_departs(dense):
    folder = dense[1]["mixed_int"][0]
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert config["format"] == "mixed-precision"
    assert [(group["format"], group["targets"]) for group in config["config_groups"].values()] == [
        ("pack-quantized", ["Linear"]),
        ("int-quantized", ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]),
    ]
    assert {f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"} < set(config["ignore"])
    assert Checkpoint(folder).linear(f"{LAYER}mlp.down_proj").scheme == RECIPES["smoothquant_int8"].scheme


def test_blocks_may_be_cut_short(tmp_path, build):
    model = make_model(tmp_path / "model", intermediate_size=320, hidden_size=192, num_attention_heads=6)
    blocks, rows = build(model, FURTHER_RECIPES["fp8_block"], RECIPES["smoothquant_fp8"], held_out=HELD_OUT)
    assert load_file(blocks["folder"] / "model.safetensors")[f"{LAYER}mlp.down_proj.weight_scale"].shape == (2, 3)
    served = kl(transformers_logits(model), load_model(blocks["folder"], torch.float32).logits(HELD_OUT))
    assert served == pytest.approx(blocks["quality"]["kl"], rel=0.1)
    assert served < 1.3 * rows["quality"]["kl"]


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "awq_zero_point", "fp8_block"])
def test_weights_of_zeros_and_of_tiny_numbers_stay_finite(name, tiny_model, build):
    def spoil(tensors):
        tensors[f"{LAYER}self_attn.o_proj.weight"].zero_()
        tensors[f"{LAYER}mlp.down_proj.weight"][:128] *= 1e-30

    edit_weights(tiny_model, spoil)
    recipes = (replace(FURTHER_RECIPES[name], rounding=rounding) for rounding in ("compensated", "nearest"))
    for result in build(tiny_model, *recipes):
        checkpoint = Checkpoint(result["folder"])
        assert 0 < result["quality"]["kl"] < 0.1
        assert not checkpoint.linear(f"{LAYER}self_attn.o_proj").dequantize().any()
        assert checkpoint.linear(f"{LAYER}mlp.down_proj").dequantize()[:128].abs().max() < 1e-20


@pytest.mark.parametrize(
    ("name", "leaf"),
    [("nvfp4", "weight_global_scale"), ("nvfp4", "input_global_scale"), ("awq_zero_point", "weight_zero_point")],
)
def test_a_missing_tensor_is_named(name, leaf, tiny_model, build):
    (result,) = build(tiny_model, FURTHER_RECIPES[name], held_out=random_sequences(0))
    edit_weights(result["folder"], lambda tensors: tensors.pop(f"{LAYER}mlp.up_proj.{leaf}"))
    with pytest.raises(InputError, match=f"mlp.up_proj .* has no {leaf}"):
        load_model(result["folder"])
