"""An entry that an earlier release built wrongly is a miss, and every other one of that release still hits."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from djl_neo.store.digests import hash_file
from tests.command_line import configure
from tests.tiny_models import edit_config, edit_weights, make_model

HIT = {"checkpoint": True, "deployment": True}
ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}


def backdate(model, first_release=False, **report_changes):
    """A stand-in for 0.1.0's cache: today's entries, under that release's records."""
    for folder in model.glob("djl_neo_cache/*/*"):
        if not (manifest := folder / "entry.json").exists():
            continue
        entry, report = json.loads(manifest.read_text()), json.loads((folder / "report.json").read_text())
        del entry["release"]
        if first_release:
            del report["provenance"]
        if first_release and "tie_word_embeddings" in str(report.get("notes")):  # it did not untie the model
            shutil.copyfile(model / "config.json", folder / "config.json")
        if first_release and (marker := folder / "djl_neo_deployment.json").exists():
            marker.write_text(json.dumps(json.loads(marker.read_text()) | {"provenance": {}}))
        (folder / "report.json").write_text(json.dumps(report | report_changes))
        entry["files"] = {
            name: {"sha256": hash_file(folder / name), "size": (folder / name).stat().st_size}
            for name in entry["files"]
        }
        manifest.write_text(json.dumps(entry))


def own_head(model):
    edit_config(model, tie_word_embeddings=True)


def two_ropes(model):
    edit_config(model, rope_parameters=ROPE, rope_scaling=ROPE)


def mistral_layer_types(model):
    make_model(model, family="mistral", hidden_size=128, num_attention_heads=4)
    edit_config(model, layer_types=["sliding_attention", "full_attention"], sliding_window=16, head_dim=32)


def byte_scales(model):
    def to_fp8(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            blocks = [-(-size // 128) for size in tensors[name].shape]
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full(blocks, 127 - 6, dtype=torch.uint8)

    edit_weights(model, to_fp8)
    edit_config(model, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    configure(model, quantize="awq", max_kl=99)


@pytest.mark.parametrize(
    "change", [own_head, two_ropes, pytest.param(mistral_layer_types, marks=pytest.mark.transformers5), byte_scales]
)
def test_what_was_misread_is_built_again_and_never_scored_again(run, model, calibrations, change):
    change(model)
    run("build", model)
    backdate(model, first_release=change is own_head)

    for options in ({}, {"eval_size": 3}):
        assert (
            "made by djl_neo 0.1.0, which" in run("build", model, status=2, require_cached="true", **options).last_line
        )
    assert run("build", model).json["cached"] == {"checkpoint": False, "deployment": False}
    assert run("build", model).json["cached"] == HIT and len(calibrations) == 2


def test_a_stored_copy_of_tied_embeddings_is_no_fault_and_takes_no_torch_to_see(run, model):
    edit_config(model, tie_word_embeddings=True)
    edit_weights(model, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    run("build", model)
    backdate(model, first_release=True)

    program = "import sys; from djl_neo.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    child = subprocess.run([sys.executable, "-c", program, "build", model, "--json"], capture_output=True, check=True)
    assert json.loads(child.stdout)["cached"] == HIT


def test_weights_that_are_scored_again_keep_their_release(run, model):
    run("build", model)
    backdate(model)
    rescored = run("build", model, eval_size=3, require_cached="true").checkpoint
    assert json.loads((rescored / "entry.json").read_text())["release"] == "0.1.0"


def test_figures_from_other_text_than_the_report_names_are_measured_again(run, model):
    configure(model, calib_size=10_000, rounding="nearest")
    run("build", model)
    backdate(model, held_out_first=0)
    assert "built-in text in place of yours" in run("build", model, status=2, require_cached="true").last_line


def test_trusting_a_folders_code_asks_for_another_model_than_transformers_own(run, model):
    (model / "modeling_mine.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM): ...\n"
    )
    edit_config(model, auto_map={"AutoModelForCausalLM": "modeling_mine.Mine"})
    run("build", model, trust_remote_code="false")
    assert "differs in code" in run("build", model, status=2, trust_remote_code="true", require_cached="true").last_line


@pytest.mark.parametrize(
    ("family", "options", "was_sound"),
    [
        ("llama", {"fp8_scheme": "FP8_BLOCK"}, True),
        ("mixtral", {"fp8_scheme": "FP8_BLOCK"}, False),
        ("llama", {"quantize": "none", "dtype": "fp16"}, False),
    ],
)
def test_a_misread_layout_is_made_again_from_its_checkpoint(run, model, family, options, was_sound):
    make_model(model, family)
    options = {"runtime": "trtllm_pytorch", "quantize": "fp8", "rounding": "nearest", "max_kl": 99} | options
    options = {name: value for name, value in options.items() if options["quantize"] != "none" or name != "max_kl"}
    run("build", model, **options)
    backdate(model)
    assert run("build", model, require_cached="true", **options).json["cached"]["deployment"] == was_sound
    config = json.loads((model / "djl_neo_cache/current/config.json").read_text())
    assert config["torch_dtype"] == ("float16" if "dtype" in options else "bfloat16")
