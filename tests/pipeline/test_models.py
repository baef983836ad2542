"""Models that are more than a plain decoder. Whatever their folders hold is used, carried over, or named."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from djl_neo.calibration.sequences import make_sequences
from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.model.dequantized import DequantizedWeights
from djl_neo.model.source import ModelSource
from djl_neo.planning.planner import make_plan
from djl_neo.quantize import observers
from djl_neo.quantize.moe import FEWEST_TOKENS
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.settings.sources import load_settings
from tests.architectures import save_architecture
from tests.command_line import configure
from tests.tiny_models import edit_config, edit_weights, make_model, random_sequences, save_adapter

IDS = random_sequences(2, 32)
FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture
def architecture(tiny_model, tmp_path):
    def architecture(name, folder="source", **changes):
        saved = save_architecture(tmp_path / folder, name, **changes)
        (saved / "calibration.jsonl").write_bytes((tiny_model / "calibration.jsonl").read_bytes())
        return configure(saved)

    return architecture


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def identical(first, second):
    same_kind = (first.dtype, first.shape) == (second.dtype, second.shape)
    return same_kind and torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))


def warnings_of(outcome):
    return " ".join(line for line in outcome.log.splitlines() if line.startswith("warning"))


def notes_of(outcome):
    return " ".join(outcome.json["report"].get("notes", ()))


def served_kl(original, checkpoint):
    expected, found = original.log_softmax(-1), load_model(checkpoint, torch.float32).logits(IDS).cpu().log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def transformers_logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).float().requires_grad_(False)(IDS).logits


@pytest.mark.transformers5
@pytest.mark.parametrize("name", ["gemma-3", "qwen3-vl", "mistral-small-3.2", "llama-4"])
def test_a_vision_model_keeps_all_but_its_decoder_byte_for_byte(name, run, architecture):
    model = architecture(name)
    files = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
    for file in files:
        (model / file).write_bytes(b'{ "from":  "%s"}\r\n' % file.encode())
    built = run("build", model, quantize="smoothquant", dtype="fp16")  # not the type that the tower is in

    source, stored = tensors_of(model), tensors_of(built.deployment)
    others = [name for name in source if any(part in name for part in ("vision", "visual", "projector"))]
    assert any("projector" in name or "merger" in name for name in others)
    assert [name for name in others if not identical(source[name], stored[name])] == []
    assert any(tensor.dtype == torch.int8 for tensor in stored.values())
    assert all((built.deployment / file).read_bytes() == (model / file).read_bytes() for file in files)
    assert config_of(built.deployment)["vision_config"] == config_of(model)["vision_config"]
    assert "Calibrated on text alone" in notes_of(built)
    assert any("Requests with images: none" in each for each in built.json["report"]["not_measured"])
    assert "Calibrated on text alone" in (built.deployment / "report.html").read_text()


def test_a_plain_model_has_nothing_to_remark(run, model):
    built = run("build", model, max_seq_len=128)
    assert (notes_of(built), warnings_of(built)) == ("", "")


def to_fp8_blocks(folder):
    """Stores the layers' linears as DeepSeek does, and returns the weights that they then stand for."""
    linears, meant = Checkpoint(folder).config.shape.linears(), {}

    def convert(tensors):
        for name in (f"{linear}.weight" for linear in linears):
            rows, columns = tensors[name].shape
            scale = F.max_pool2d(tensors[name].float().abs()[None], 128, ceil_mode=True)[0] / 448
            scale *= 1 + torch.arange(scale.numel()).view_as(scale) % 3  # so that no block's would do for the next
            spread = torch.kron(scale, torch.ones(128, 128))[:rows, :columns]
            tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scale
            meant[name] = (tensors[name].float() * spread).bfloat16()

    edit_weights(folder, convert)
    edit_config(folder, quantization_config=FP8_BLOCKS)
    return meant


@pytest.mark.parametrize("name", ["granite", pytest.param("deepseek-v3", marks=pytest.mark.transformers5)])
def test_an_fp8_source_goes_to_4_bits_as_the_weights_that_it_stands_for(name, run, architecture):
    source, plain = architecture(name), architecture(name, "plain")
    meant = to_fp8_blocks(source)
    edit_weights(plain, lambda tensors: tensors.update(meant))
    built, expected = run("build", source, quantize="awq"), run("build", plain, quantize="awq")

    stored, wanted = tensors_of(built.checkpoint), tensors_of(expected.checkpoint)
    assert stored.keys() == wanted.keys() and all(identical(stored[name], wanted[name]) for name in wanted)
    assert config_of(built.checkpoint) == config_of(expected.checkpoint)
    assert built.json["report"]["quality"] == expected.json["report"]["quality"]
    assert "measured against its FP8 weights" in notes_of(built)
    assert "option.quantize=awq" in run("build", source, quantize="smoothquant", status=2).last_line


@pytest.mark.parametrize("runtime", ["vllm", "trtllm"])
def test_an_fp8_source_is_planned_to_4_bits_for_the_gpu_runtimes(runtime, run, model):
    to_fp8_blocks(model)
    plan = run("check", model, quantize="awq", runtime=runtime).json
    assert (plan["method"], plan["already_quantized"]) == ("awq_w4a16", False)


def test_fp8_blocks_that_are_cut_short_are_read_in_any_run_of_rows(tmp_path):
    meant = to_fp8_blocks(make_model(tmp_path, intermediate_size=320))
    weights = DequantizedWeights(tmp_path, FP8_BLOCKS, torch.bfloat16)
    for name, expected in meant.items():
        assert torch.equal(weights.read(name), expected), name
        assert torch.equal(weights.read(name, slice(100, 300)), expected[100:300]), name
    assert not any("scale" in name for name in weights)


def test_a_4_bit_source_is_never_quantized_again(run, model, tmp_path, calibrations):
    four_bits = run("build", model, quantize="awq").checkpoint
    options = {"runtime": "embedded", "build_cache_dir": tmp_path / "cache"}
    for method in ("fp8", "smoothquant"):
        assert "Nothing is quantized twice" in run("build", four_bits, quantize=method, status=2, **options).last_line
    again = run("build", four_bits, quantize="awq", **options)
    assert (again.deployment / "model.safetensors").read_bytes() == (four_bits / "model.safetensors").read_bytes()
    assert calibrations == [["awq_w4a16"]]


def test_the_report_names_the_experts_that_saw_too_little(run, architecture):
    model = architecture("qwen3-moe", num_experts=6)
    built = run("build", model, calib_size=16)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model).float().requires_grad_(False)
    routers = reference(calibration_sequences(model, 16), output_router_logits=True).router_logits
    counts = torch.stack([logits.topk(2).indices.flatten().bincount(minlength=6) for logits in routers])

    starved = {(each["layer"], each["expert"]): each["tokens"] for each in built.json["report"]["starved_experts"]}
    assert 0 < len(starved) < counts.numel()
    for layer, by_expert in enumerate(counts.tolist()):
        for expert, count in enumerate(by_expert):  # a rounding can send a token to another expert
            assert starved.get((layer, expert), FEWEST_TOKENS) == pytest.approx(min(count, FEWEST_TOKENS), abs=10)
    assert f"{len(starved)} experts were sent fewer than" in notes_of(built)
    assert "also calibrated on" in (built.deployment / "report.html").read_text()


def calibration_sequences(model, count):
    plan = make_plan(load_settings(str(model), {}))
    sizes = count, plan.calib_config.seq_length, plan.calib_config.random_seed, plan.calib_config.eval_size
    return make_sequences(plan.data, plan.source.tokenizer(), *sizes).calibration


def test_a_warm_start_of_a_surveyed_model_imports_nothing_heavy(run, architecture):
    model = architecture("qwen3-moe")
    assert Checkpoint(model).config.family is None
    cold, planned = run("build", model), run("check", model)
    program = "import sys; from djl_neo.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    for command, expected in (("build", {"deployment": str(cold.deployment)}), ("check", planned.json)):
        child = subprocess.run(
            [sys.executable, "-c", program, command, model, "--json"], capture_output=True, text=True, check=True
        )
        assert expected.items() <= json.loads(child.stdout).items()
        assert not {"torch", "transformers", "numpy"} & set(child.stderr.split())


def test_a_cached_shape_is_not_taken_from_another_release(run, architecture, monkeypatch):
    model = architecture("olmo-2")
    run("build", model, quantize="none")
    monkeypatch.setattr("djl_neo.planning.shape_cache.__version__", "99.0")
    run("build", model, quantize="none")
    assert len(list(model.glob("djl_neo_cache/outlines/*"))) == 2


def test_a_kept_survey_is_not_used_once_it_is_damaged_or_the_model_has_changed(run, architecture):
    model = architecture("olmo-2")
    surveyed = run("check", model).json
    run("build", model)
    assert run("check", model).json == surveyed
    (kept,) = (model / "djl_neo_cache" / "outlines").iterdir()
    kept.write_bytes(kept.read_bytes()[:50])
    assert run("check", model).json == surveyed
    run("build", model)
    edit_config(model, num_hidden_layers=3)
    assert run("check", model).json["estimates"]["parameters"] > surveyed["estimates"]["parameters"]


@pytest.mark.parametrize("quantize", ["fp8", "none"])
def test_a_head_of_its_own_outlives_a_flag_that_ties_it(quantize, run, model):
    original = transformers_logits(model)
    edit_config(model, tie_word_embeddings=True)
    built = run("build", model, quantize=quantize)
    assert served_kl(original, built.deployment) < 0.02
    if quantize != "none":
        assert config_of(built.deployment)["tie_word_embeddings"] is False
        assert "lm_head.weight has values of its own" in warnings_of(built)


@pytest.mark.parametrize("quantize", ["fp8", "none"])
def test_an_adapter_beside_the_weights_is_served_merged(quantize, run, model, tmp_path):
    base, merged = run("build", model, quantize=quantize), shutil.copytree(model, tmp_path / "merged")
    added = save_adapter(tmp_path / "adapter", model)
    edit_weights(merged, lambda tensors: [tensors[name].add_(delta) for name, delta in added.items()])
    shutil.copytree(tmp_path / "adapter", model, dirs_exist_ok=True)
    built, meant = run("build", model, quantize=quantize), transformers_logits(merged)
    assert served_kl(meant, built.deployment) < 0.02 < served_kl(meant, base.deployment)
    assert not list(built.deployment.glob("adapter*"))


@pytest.mark.parametrize(("dtype", "pickled"), [("bfloat16", False), ("float16", False), ("bfloat16", True)])
def test_a_config_that_states_no_type_takes_that_of_the_weights(dtype, pickled, run, model):
    make_model(model, dtype=dtype)
    config = config_of(model)
    del config["torch_dtype"]
    (model / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors_of(model), model / "pytorch_model.bin")
        (model / "model.safetensors").unlink()
    built = run("build", model)
    assert tensors_of(built.checkpoint)["model.embed_tokens.weight"].dtype == getattr(torch, dtype)
    assert config_of(built.checkpoint)["torch_dtype"] == dtype


@pytest.mark.parametrize("block", ["mtp.layers.0.", "model.layers.2."])
def test_a_prediction_block_is_carried_over_and_named(block, run, model):
    extra = {f"{block}eh_proj.weight": torch.randn(256, 512).half(), f"{block}enorm.weight": torch.randn(256)}
    edit_weights(model, lambda tensors: tensors.update(extra))
    edit_config(model, num_nextn_predict_layers=1)
    built = run("build", model)
    stored = tensors_of(built.deployment)
    assert all(identical(stored[name], tensor) for name, tensor in extra.items())
    assert f"{block}eh_proj" in config_of(built.deployment)["quantization_config"]["ignore"]
    assert f"neither run nor scored: {block}*" in notes_of(built)


def test_a_tensor_that_nothing_reads_is_named_and_left_out(run, model):
    edit_weights(model, lambda tensors: tensors.update({"v_head.summary.weight": torch.ones(1, 256)}))
    built = run("build", model)
    assert "v_head.summary.weight" in warnings_of(built) and "v_head.summary.weight" in notes_of(built)
    assert "v_head.summary.weight" not in tensors_of(built.deployment)


def test_a_bias_that_the_config_has_no_place_for_is_refused(run, model):
    name = "model.layers.1.self_attn.q_proj.bias"
    edit_weights(model, lambda tensors: tensors.update({name: torch.ones(256)}))
    assert name in run("build", model, status=2).last_line


def test_unknown_keys_are_carried_over_and_unknown_files_are_named(run, model):
    edit_config(model, pooling={"kind": "last"})
    (model / "medusa_heads.safetensors").write_bytes(b"")
    built = run("build", model)
    assert config_of(built.deployment)["pooling"] == {"kind": "last"}
    assert "Neither used nor copied into the deployment: medusa_heads.safetensors." in warnings_of(built)


def test_a_tokenizer_saved_by_transformers_5_loads_in_any_version(tiny_model):
    before = ModelSource(str(tiny_model)).tokenizer()
    path = tiny_model / "tokenizer_config.json"
    saved = {"tokenizer_class": "TokenizersBackend", "backend": "tokenizers", "extra_special_tokens": ["</s>"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | saved))
    after = ModelSource(str(tiny_model)).tokenizer()
    assert after.encode("Tide</s>") == before.encode("Tide</s>")
    assert (after.eos_token_id, after.chat_template) == (2, before.chat_template)


def test_text_that_falls_short_is_looked_at_more_closely(run, model, monkeypatch):
    rows, enough_rows = [], observers.enough_rows
    monkeypatch.setattr(observers, "enough_rows", lambda *given: rows.append(enough_rows(*given)) or rows[-1])
    run("build", model, calib_size=4)
    usual = max(rows)
    run("build", model, calib_size=4000)
    assert max(rows) > 2 * usual
