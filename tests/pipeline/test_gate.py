"""The quality gate, `option.quantize=auto` and `compare`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers

from djl_neo.report import gate
from djl_neo.settings.methods import METHODS
from tests.command_line import configure
from tests.standins import spoiled_scale
from tests.tiny_models import edit_config, make_model


def kept_report(outcome):
    page = Path(re.search(r"The report is (\S+report\.html)$", outcome.last_line)[1])
    assert "Failed" in page.read_text()
    return json.loads(page.with_suffix(".json").read_text())


def test_a_spoiled_scale_is_stopped_and_traced_to_its_layer(run, model, monkeypatch, calibrations):
    make_model(model, num_hidden_layers=4)
    spoiled_scale.install(monkeypatch.setattr, layer=2)
    failed = run("build", model, status=3)

    report = kept_report(failed)
    assert report["quality"]["kl"] > 0.1 == report["quality_limits"]["max_kl"]
    assert report["quality"]["worst_layers"][0] == 2
    assert f"KL {report['quality']['kl']:.4g}" in failed.last_line and "option.max_kl=0.1" in failed.last_line
    cache = model / "djl_neo_cache"
    assert not (cache / "checkpoints").exists() and not (cache / "current").exists()

    assert run("build", model, status=3).last_line == failed.last_line
    assert len(calibrations) == 1
    advice = re.search(r"Try option\.exclude_modules=(\S+?),", failed.last_line)[1]
    assert run("build", model, exclude_modules=advice).json["report"]["verdict"] == "passed"


def test_a_cached_checkpoint_is_judged_by_todays_limits(run, model, calibrations):
    quality = run("build", model).json["report"]["quality"]
    failed = run("build", model, status=3, max_kl=quality["kl"] * 0.99)

    assert kept_report(failed)["quality"] == quality
    assert run("build", model, max_kl=quality["kl"]).json["report"]["quality_limits"]["max_kl"] == quality["kl"]
    run("generate", model, "--prompt", "the", status=3, max_kl=0)
    assert len(calibrations) == 1


def test_a_raised_limit_overcomes_a_rejection(run, model, calibrations):
    run("build", model, status=3, max_kl=0)
    run("build", model, status=3, max_kl=1e-12)
    assert run("build", model).json["report"]["verdict"] == "passed" and len(calibrations) == 1


def test_an_unmeasured_checkpoint_cannot_satisfy_a_limit(run, model, tmp_path):
    unmeasured = run("build", model, eval_size=0)
    assert "unmeasured" in unmeasured.log
    run("build", model, status=3, max_kl=0)  # measured now, and not taken from the cache

    copy = shutil.copytree(unmeasured.checkpoint, tmp_path / "copy")
    assert "never measured" in run("build", copy, status=3, max_kl=1).last_line
    assert run("build", copy).json["report"]["verdict"] == "unmeasured"


def test_a_checkpoint_of_ours_passes_through_with_its_measurements(run, model, tmp_path, calibrations):
    first = run("build", model)
    packed = configure(shutil.copytree(first.checkpoint, tmp_path / "packed"))
    second = run("build", packed)

    assert len(calibrations) == 1
    assert second.deployment.name == first.deployment.name
    for name in ("method", "quality", "calibration", "verdict", "quality_limits"):
        assert second.json["report"][name] == first.json["report"][name]
    assert "original weights" in run("build", packed, status=3, max_kl=0).last_line

    (packed / "report.json").write_text(json.dumps(first.json["report"] | {"quality": {"kl": "low"}}))
    assert "report.json" in run("build", packed, status=2).last_line


def test_another_tools_checkpoint_gets_probes_and_no_figures(run, model, tmp_path, calibrations):
    foreign = shutil.copytree(run("build", model).checkpoint, tmp_path / "foreign")
    ours = json.loads((foreign / "djl_neo.json").read_text())["probes"]
    (foreign / "djl_neo.json").unlink()
    outcome = run("build", foreign, runtime="vllm")

    assert (outcome.json["report"]["quality"], len(calibrations)) == (None, 1)
    probes = json.loads((outcome.deployment / "djl_neo_deployment.json").read_text())["probes"]
    assert [probe["prompt_ids"] for probe in probes] == [probe["prompt_ids"] for probe in ours] != []


def test_auto_takes_the_first_method_that_passes_and_remembers_the_failures(run, model, monkeypatch, calibrations):
    spoiled_scale.install(monkeypatch.setattr, layer=1, methods=["fp8"])
    first = run("build", model, quantize="auto")
    run("cache", "prune", model)
    second = run("build", model, quantize="auto", require_cached="true")

    assert first.json["report"]["method"] == second.json["report"]["method"] == "fp8_dynamic"
    assert "fp8 misses option.max_kl=0.1" in first.log and "auto chose fp8_dynamic" in first.log
    assert calibrations == [["fp8"], ["fp8_dynamic"]]

    failed = run("build", model, status=3, quantize="auto", max_kl=0)
    assert all(f"{name} misses" in failed.last_line for name in ("fp8", "smoothquant_fp8", "smoothquant_int8"))
    assert calibrations[2:] == [["smoothquant_fp8"], ["smoothquant_int8"], ["smoothquant_int8"]]


def test_auto_climbs_in_order_whatever_else_is_stored(run, model, monkeypatch):
    spoiled_scale.install(monkeypatch.setattr, layer=1, methods=["fp8"])
    run("build", model, status=3)
    run("build", model, quantize="smoothquant")
    assert run("build", model, quantize="auto").json["report"]["method"] == "fp8_dynamic"


def test_auto_tries_thorough_rounding_where_the_time_allows(run, model, calibrations):
    configure(model, runtime="vllm", target_compute_capability="10.0")
    plain, widened = (run("build", model, quantize="nvfp4", **more) for more in ({}, {"bits_per_weight": 6}))
    limit = (plain.json["report"]["quality"]["kl"] + widened.json["report"]["quality"]["kl"]) / 2
    stored = run("build", model, quantize="auto", max_kl=limit)
    assert stored.checkpoint == widened.checkpoint and "a later candidate is stored and passes" in stored.log
    assert run("build", model, quantize="auto", max_kl=limit, require_cached="true").checkpoint == widened.checkpoint

    hurried = run("build", model, status=3, quantize="auto", max_kl=0, model_loading_timeout=30)
    assert "does not try nvfp4 with rounding=thorough, since that needs roughly" in hurried.log
    calibrations.clear()
    assert "nvfp4 with rounding=thorough misses" in run("build", model, status=3, quantize="auto", max_kl=0).last_line
    assert calibrations == [["nvfp4"]]


def test_neither_auto_nor_compare_prefers_what_loses_more_than_a_rejected_method(run, model, monkeypatch, calibrations):
    monkeypatch.setitem(gate._MAX_KL, 8, 1e-9)
    configure(model, target_compute_capability="8.0")
    built, again = (run("build", model, quantize="auto") for _ in range(2))
    measured = [json.loads(path.read_text()) for path in model.glob("djl_neo_cache/*/*/report.json")]

    report = built.json["report"]
    assert calibrations == [["smoothquant_int8"], ["smoothquant_int8"], ["awq_w4a16"]]
    assert report["quality"]["kl"] == min(each["quality"]["kl"] for each in measured)
    assert (report["verdict"], report["quality_limits"]["max_kl"]) == ("passed", 0.3)
    assert again.deployment == built.deployment
    options = re.findall(r"-o (?:option[.])?(\w+)=(\S+)", report["provenance"]["command"])
    assert run("build", model, require_cached="true", **dict(options)).checkpoint == built.checkpoint

    comparison = run("compare", model).json
    assert "int8" in comparison["recommended"] and "option.max_kl=0.3" in comparison["recommendation"]


@pytest.mark.transformers5
def test_layers_go_by_the_models_own_numbers_where_text_skips_some(run, model, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MllamaTextConfig(
        **sizes,
        num_hidden_layers=5,
        cross_attention_layers=[1],
        vocab_size=384,
        pad_token_id=0,
        initializer_range=0.08,
        bos_token_id=1,
        eos_token_id=2,
        rope_scaling={"rope_type": "default"},
    )
    transformers.set_seed(0)
    transformers.MllamaForCausalLM(config).bfloat16().save_pretrained(model)
    spoiled_scale.install(monkeypatch.setattr, layer=3)
    failed = run("build", model, status=3, max_kl=0.02)

    quality = kept_report(failed)["quality"]
    assert [row["layer"] for row in quality["layers"]] == [0, 2, 3, 4] and quality["worst_layers"][0] == 3
    assert "Try option.exclude_modules=*.layers.3.*" in failed.last_line


def test_a_rejection_stays_rejected_when_it_is_named_as_the_model(run, model, tmp_path, monkeypatch):
    spoiled_scale.install(monkeypatch.setattr, layer=1)
    run("build", model, status=3, max_kl=0.05)
    rejection = shutil.copytree(next(model.glob("djl_neo_cache/rejections/*")), tmp_path / "rejection")
    configure(rejection)

    assert "max_kl=0.05" in run("build", rejection, status=3).last_line
    run("pack", rejection, "--output", tmp_path / "packed")
    run("build", tmp_path / "packed", status=3)
    run("build", rejection, max_kl=99)
    for spoil in (lambda: edit_config(rejection, rms_norm_eps=1e-4), (rejection / "report.json").unlink):
        spoil()
        run("build", rejection, status=3)
        run("pack", rejection, "--output", tmp_path / "never", status=3)


def test_auto_ends_in_mixed_precision_and_says_how_to_repeat_it(run, model):
    limit = 0.97 * run("build", model, quantize="smoothquant").json["report"]["quality"]["kl"]
    built = run("build", model, quantize="auto", max_kl=limit, target_compute_capability="8.0")
    report = built.json["report"]

    assert 8.5 < report["bits_per_weight"] <= 10 and report["verdict"] == "passed"
    options = re.findall(r"-o (?:option[.])?(\w+)=(\S+)", report["provenance"]["command"])
    assert run("build", model, require_cached="true", **dict(options)).checkpoint == built.checkpoint


def test_a_budget_is_reported_layer_by_layer_and_kept_in_the_cache(run, model, calibrations):
    built, again = (run("build", model, quantize="awq", bits_per_weight=5.5) for _ in range(2))
    report = built.json["report"]

    assert (again.json["report"], len(calibrations)) == (report, 1)
    assert 5.2 < report["bits_per_weight"] <= 5.5 and len(report["formats"]) == 2
    assert [unit["layer"] for unit in report["budget"]] == [0] * 4 + [1] * 4
    table = (built.checkpoint / "report.html").read_text().partition("Where the bits went")[2].partition("</table>")[0]
    assert table.count("int8, ") == sum(unit["widened"] for unit in report["budget"]) == 8 - table.count("int4, ")
    assert run("build", model, quantize="awq", bits_per_weight=6.5).checkpoint != built.checkpoint
    assert run("generate", model, "--prompt", "the", quantize="awq", bits_per_weight=5.5).json


def test_a_budgets_choice_outlasts_scoring_again_packing_and_another_layout(run, model, tmp_path, calibrations):
    configure(model, quantize="nvfp4", bits_per_weight=6, rounding="thorough")
    first = run("build", model).json["report"]
    run("pack", model, "--built", "--output", tmp_path / "packed")
    unified = run("build", model, runtime="trtllm_pytorch")

    for later in (run("build", model, eval_size=3), run("build", tmp_path / "packed"), unified):
        assert all(later.json["report"][key] == first[key] for key in ("budget", "bits_per_weight", "formats"))
    assert len(calibrations) == 1
    layers = json.loads((unified.deployment / "hf_quant_config.json").read_text())["quantization"]["quantized_layers"]
    for unit in first["budget"]:
        assert layers[unit["first_linear"]]["quant_algo"] == ("FP8" if unit["widened"] else "NVFP4")


def test_the_advice_names_only_what_the_runtime_can_run(run, model):
    def advice(**options):
        return run("build", model, status=3, max_kl=0, runtime="vllm", **options).last_line.partition("Try ")[2]

    assert "option.quantize=smoothquant" in advice(quantize="int8")
    assert "option.quantize=smoothquant" not in advice(quantize="int8", enable_lora="true")


def test_compare_measures_every_method_in_one_pass_and_keeps_what_passes(run, model, monkeypatch, calibrations):
    spoiled_scale.install(monkeypatch.setattr, layer=0, methods=["fp8_dynamic"])
    comparison = run("compare", model).json
    methods = {report["method"]: report for report in comparison["methods"]}

    assert calibrations == [list(methods)] and list(methods) == list(METHODS)
    assert methods["fp8_dynamic"]["verdict"] == "failed"
    assert comparison["recommended"] == min(methods, key=lambda name: methods[name]["quality"]["kl"])
    assert "For FP8, take" in comparison["recommendation"]
    assert methods["awq_w4a16"]["size_bytes"] < methods["fp8"]["size_bytes"]
    assert "A10G" in methods["awq_w4a16"]["gpus"] and "A10G" not in methods["fp8"]["gpus"]
    assert Path(comparison["page"]).read_text().count("<circle") == len(METHODS)

    built = run("build", model, quantize="smoothquant").json
    assert built["report"]["quality"] == methods["smoothquant_int8"]["quality"]
    assert "fp8" not in run("compare", model, target_compute_capability="8.6").json["recommendation"]
    assert run("compare", model, max_kl=0).json["recommended"] is None
    assert len(calibrations) == 1
    assert "option.eval_size=0" in run("compare", model, status=2, eval_size=0).last_line


def test_a_build_that_would_time_out_is_announced_after_the_first_layer(run, model):
    log = run("build", model, model_loading_timeout=0).log

    assert log.count("passes option.model_loading_timeout (0 s)") == 1
    assert "3600 s" in log and "pack --built" in log
    assert "model_loading_timeout" not in run("build", model, calib_size=4).log
