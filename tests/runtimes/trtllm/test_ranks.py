"""The values in our rank files: the stand-in graph must compute from them what the checkpoint computes."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save_file

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.model.config import read_config
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.runtimes.trtllm.config import attention_windows
from djl_neo.runtimes.trtllm.linears import pack_rows
from djl_neo.runtimes.trtllm.ranks import write_rank_files
from tests.runtimes.trtllm.rank_files import distance, read_ranks, swap_fc_and_gate, swap_nibbles
from tests.standins.trtllm_graph import Graph, unpack
from tests.tiny_models import random_sequences

IDS = random_sequences(1, 40, seed=7)[0]
SAME = 1e-4  # float32's own noise
GEMMA_SAME = 3e-3  # its norms are stored with 1 added, which float16 rounds
WRONG = 0.3

ALGORITHMS = {
    ("none", None): None,
    ("fp8", "fp8"): "FP8",
    ("fp8_dynamic", None): "FP8_PER_CHANNEL_PER_TOKEN",
    ("smoothquant_fp8_static", None): "FP8",
    ("smoothquant_int8", None): "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
    ("smoothquant_int8_static", "int8"): "W8A8_SQ_PER_CHANNEL",
    ("smoothquant_int8_per_tensor", None): "W8A8_SQ_PER_CHANNEL",
    ("awq_w4a16", None): "W4A16_AWQ",
    ("awq_w4a8", "fp8"): "W4A8_AWQ",
}


@torch.no_grad()
def checkpoint_logits(folder, round_activations=False):
    model = load_model(folder, torch.float32, quantize_activations=round_activations, kernels=False)
    return model.logits(IDS[None])[0].float().cpu()


def graph_logits(folder, **options):
    graph = Graph(folder, **options)
    logits = graph.logits(IDS)
    assert not graph.unread()
    return logits


def edited(source, folder, change):
    """A copy of a checkpoint, as another tool might have written it. `change` edits its tensors in place."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*", "djl_neo.json"))
    tensors = {name: t for file in source.glob("*.safetensors") for name, t in load(file.read_bytes()).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize(("recipe", "kv_cache"), ALGORITHMS)
def test_every_algorithm_gives_the_checkpoints_logits_and_no_swap_does(stored, tmp_path, recipe, kv_cache, tp, pp):
    checkpoint = stored("llama", recipe, kv_cache)
    config = write_rank_files(checkpoint, tmp_path, "float16", tp, pp)
    assert config["quantization"]["quant_algo"] == ALGORITHMS[recipe, kv_cache]
    expected = checkpoint_logits(checkpoint)
    assert distance(graph_logits(tmp_path), expected) < SAME

    # Rounded activations flip with the least noise, so what is compared is how much the two lose by them.
    original = checkpoint_logits(stored("llama", "none"))
    loss = distance(checkpoint_logits(checkpoint, round_activations=True), original)
    assert distance(graph_logits(tmp_path, round_activations=True), original) < 1.2 * loss + SAME

    swap_fc_and_gate(tmp_path)
    assert distance(graph_logits(tmp_path), expected) > WRONG
    if recipe.startswith("awq"):
        swap_fc_and_gate(tmp_path)
        swap_nibbles(tmp_path)
        assert distance(graph_logits(tmp_path), expected) > WRONG


@pytest.mark.parametrize(
    ("family", "recipe", "kv_cache"),
    [
        *((family, "fp8", "fp8") for family in ("mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "mixtral")),
        ("qwen2", "smoothquant_int8", None),
        ("phi3", "smoothquant_int8", None),
        ("phi3", "awq_w4a16", None),
        ("gemma2", "smoothquant_int8_static", None),
        ("mixtral", "awq_w4a8", "fp8"),
        ("mixtral", "none", None),
    ],
)
def test_every_family_gives_the_checkpoints_logits(stored, tmp_path, family, recipe, kv_cache):
    checkpoint = stored(family, recipe, kv_cache)
    expected = checkpoint_logits(checkpoint)
    for tp, pp in [(1, 1)] if family == "phi3" else [(1, 1), (2, 1), (1, 2)]:
        write_rank_files(checkpoint, tmp_path / f"{tp}x{pp}", "float16", tp, pp)
        assert distance(graph_logits(tmp_path / f"{tp}x{pp}"), expected) < (GEMMA_SAME if "gemma" in family else SAME)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"type": "longrope", "short_factor": [1.5] * 24, "long_factor": [4.0] * 24}


@pytest.mark.parametrize(
    ("family", "tp", "config"),
    [
        ("llama", 4, {"vocab_size": 301, "attention_bias": True, "mlp_bias": True}),
        ("llama", 2, {"num_key_value_heads": 1, "tie_word_embeddings": True, "head_dim": 32}),
        ("llama", 1, {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}),
        ("llama", 1, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("phi3", 1, {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.75}),
        ("mistral", 2, {"sliding_window": 8}),
        pytest.param(
            "qwen2",
            1,
            {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1},
            marks=pytest.mark.oracle,  # transformers 4.51 masks every layer alike
        ),
        ("gemma2", 2, {"sliding_window": 8, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0}),
    ],
)
def test_unusual_configs_give_the_logits_of_transformers(stored, tmp_path, family, tp, config):
    import transformers

    model = stored(family, "none", **config)
    write_rank_files(model, tmp_path, "float16", tp)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager").float()
    with torch.no_grad():
        expected = reference(IDS[None]).logits[0]
    logits = graph_logits(tmp_path, windows=attention_windows(read_config(model), 64))
    assert distance(logits, expected) < GEMMA_SAME


@pytest.mark.parametrize(
    ("family", "recipe", "exclude", "pp"),
    [
        ("llama", "fp8", ("down_proj", "layers.1.mlp.up_proj", "layers.0.self_attn.q_proj"), 1),
        ("llama", "awq_w4a16", ("o_proj",), 2),
        ("llama", "fp8_dynamic", ("layers.0.self_attn",), 1),
        ("mixtral", "fp8", ("layers.1.block_sparse_moe",), 1),
    ],
)
def test_excluded_linears_stay_unquantized(stored, tmp_path, family, recipe, exclude, pp):
    checkpoint = stored(family, recipe, exclude=exclude)
    write_rank_files(checkpoint, tmp_path, "float16", 2, pp)
    assert distance(graph_logits(tmp_path), checkpoint_logits(checkpoint)) < SAME


def test_bfloat16_rank_files(stored, tmp_path):
    checkpoint = stored("llama", "awq_w4a8", dtype="bfloat16")
    assert write_rank_files(checkpoint, tmp_path, "bfloat16", 2)["dtype"] == "bfloat16"
    assert distance(graph_logits(tmp_path), checkpoint_logits(checkpoint)) < SAME


def test_scalar_scales_are_the_checkpoints_on_every_rank(stored, tmp_path):
    checkpoint = Checkpoint(stored("llama", "awq_w4a8", "fp8"))
    write_rank_files(checkpoint.folder, tmp_path, "float16", tp=2)
    q, k, v = (checkpoint.linear(f"model.layers.1.self_attn.{name}_proj") for name in "qkv")
    largest = max(float(linear.dequantize().abs().max()) for linear in (q, k, v))
    for tensors in read_ranks(tmp_path):
        attention = {name.partition("1.attention.")[2]: tensor for name, tensor in tensors.items()}
        assert attention["qkv.activation_scaling_factor"] == q.input_scale
        assert attention["qkv.weights_scaling_factor_2"].item() == pytest.approx(largest / 448)


@pytest.mark.parametrize(
    ("recipe", "kv_cache", "keys", "values", "joint"),
    [
        ("fp8", "fp8", 0.01, 0.02, 1.0),
        ("fp8", "fp8", 3.0, 0.02, 3.0),
        ("smoothquant_int8_static", "int8", 0.125, 0.5, 0.5),
    ],
)
def test_kv_scale_covers_keys_and_values(stored, tmp_path, recipe, kv_cache, keys, values, joint):
    scales = {f"model.layers.0.self_attn.{n}_scale": torch.tensor([s]) for n, s in (("k", keys), ("v", values))}
    checkpoint = edited(stored("llama", recipe, kv_cache), tmp_path / "edited", lambda tensors: tensors.update(scales))
    write_rank_files(checkpoint, tmp_path / "ranks", "float16")
    assert read_ranks(tmp_path / "ranks")[0]["transformer.layers.0.attention.kv_cache_scaling_factor"] == joint


def test_tiny_w4a8_activation_scale_keeps_its_reciprocal_inside_float16(stored, tmp_path):
    scale = {"model.layers.0.mlp.down_proj.input_scale": torch.tensor([3 * 2.0**-22])}
    checkpoint = edited(stored("llama", "awq_w4a8", "fp8"), tmp_path / "edited", lambda tensors: tensors.update(scale))
    write_rank_files(checkpoint, tmp_path / "ranks", "float16")
    written = read_ranks(tmp_path / "ranks")[0]["transformer.layers.0.mlp.proj.activation_scaling_factor"]
    assert written == 3 * 2.0**-16
    assert (1 / written).half().isfinite()


def test_experts_take_the_largest_activation_scale(stored, tmp_path):
    scale = {"model.layers.0.block_sparse_moe.experts.2.w2.input_scale": torch.tensor([9.0])}
    checkpoint = edited(stored("mixtral", "fp8", "fp8"), tmp_path / "edited", lambda tensors: tensors.update(scale))
    write_rank_files(checkpoint, tmp_path / "ranks", "float16")
    assert read_ranks(tmp_path / "ranks")[0]["transformer.layers.0.mlp.proj.activation_scaling_factor"] == 9


@pytest.mark.parametrize(
    ("family", "name", "change", "message"),
    [
        ("llama", "layers.1.self_attn.k_proj.weight_scale", lambda t: t * 2, "q_proj and .*k_proj have unequal weight"),
        ("llama", "layers.0.self_attn.v_proj.input_scale", lambda t: t * 2, "v_proj have unequal activation scales"),
        ("llama", "layers.0.mlp.up_proj.weight_scale", lambda t: t * 2, "gate_proj and .*up_proj have unequal weight"),
        ("mixtral", "layers.0.block_sparse_moe.experts.1.w3.weight_scale", lambda t: t * 2, "w3 and .*w1 have unequal"),
        ("llama", "layers.0.mlp.down_proj.weight_scale", lambda t: t * torch.nan, "finite scales"),
        ("llama", "layers.0.mlp.down_proj.weight", lambda t: t.half(), "does not hold FP8 weights"),
        ("llama", "layers.0.mlp.down_proj.weight", lambda t: t[:128].clone(), r"\[128, 768\].*implies \[256, 768\]"),
        ("llama", "layers.0.input_layernorm.weight", lambda t: t.float() * 1e6, "overflows"),
        ("llama", "embed_tokens.weight", lambda t: t[:300].clone(), r"implies \[320, 256\]"),
    ],
)
def test_what_an_engine_cannot_take_is_refused_by_name(stored, tmp_path, family, name, change, message):
    def damage(tensors):
        tensors[f"model.{name}"] = change(tensors[f"model.{name}"])

    checkpoint = edited(stored(family, "fp8", "fp8"), tmp_path / "edited", damage)
    with pytest.raises(InputError, match=message):
        write_rank_files(checkpoint, tmp_path / "ranks", "float16")
    assert not (tmp_path / "ranks" / "config.json").exists()


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("preset", "storage", "algorithm"),
    [
        ("W4A16", "pack-quantized", "W4A16_AWQ"),
        ("W8A8", "int-quantized", "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"),
        ("FP8_DYNAMIC", "float-quantized", "FP8_PER_CHANNEL_PER_TOKEN"),
    ],
)
@torch.no_grad()
def test_checkpoint_written_by_compressed_tensors(stored, tmp_path, preset, storage, algorithm):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(stored("llama", "none"), dtype=torch.float32)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    linears = [module for module in model.modules() if hasattr(module, "weight_scale")]
    for linear in linears:
        extremes = linear.weight.unflatten(1, (linear.weight_scale.shape[1], -1)).aminmax(dim=-1)
        linear.weight_scale.copy_(calculate_qparams(*extremes, linear.quantization_scheme.weights)[0].half())
    inputs = [linear.quantization_scheme.input_activations for linear in linears]
    for linear in linears:
        linear.quantization_scheme.input_activations = None
    expected = model(IDS[None]).logits[0]
    for linear, arguments in zip(linears, inputs, strict=True):
        linear.quantization_scheme.input_activations = arguments
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=storage)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")

    write_rank_files(tmp_path / "theirs", tmp_path / "ranks", "float16", tp=2)
    assert json.loads((tmp_path / "ranks" / "config.json").read_text())["quantization"]["quant_algo"] == algorithm
    assert distance(graph_logits(tmp_path / "ranks"), expected) < SAME


def test_packing_gives_the_bytes_that_modelopt_exported():
    codes = [
        [3, 3, -4, 1, 1, 2, 0, 2],
        [-4, 3, 0, 0, -4, -1, -3, -1],
        [-1, -2, 0, -4, -6, -1, -1, -3],
        [-1, 2, -2, -1, 0, -1, 6, 0],
    ]
    exported = [[-61, 51, 12, 1, -63, -14, -48, -14], [-1, 46, -32, -4, 10, -1, 111, 13]]
    assert pack_rows(torch.tensor(codes, dtype=torch.int8)).tolist() == exported


@given(st.lists(st.tuples(st.integers(-8, 7), st.integers(-8, 7)), min_size=1))
def test_packing_round_trips(columns):
    codes = torch.tensor(columns, dtype=torch.int8).T
    assert torch.equal(unpack(pack_rows(codes)), codes.float())
