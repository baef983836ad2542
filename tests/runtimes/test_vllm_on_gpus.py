"""Holds the planner and our checkpoints to the Python of vLLM's CUDA build, on pretended GPUs. No kernel runs.

`make test-vllm-gpus` runs it on the vLLM of the default image and on that of LMI 27.
"""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

from djl_neo import pipeline
from djl_neo.errors import InputError
from djl_neo.runtimes.vllm import architectures, preflight, versions
from djl_neo.settings.sources import load_settings
from tests.runtimes.real_vllm.process import ENVIRONMENT

pytestmark = pytest.mark.vllm

CAPABILITIES = ("8.0", "8.6", "8.9", "9.0", "10.0", "12.0")
# Refusals of ours for what vLLM builds, each with a reason that building does not show.
STRICTER = {
    "INT8 experts on one rank only": "the loader gives the other ranks no scales",
    r"runs MXFP\d in bfloat16 alone": "Marlin does, and a checkpoint is to serve on any GPU",
    "cannot run experts with zero points": "0.23 has them for Marlin alone, and no run has confirmed its loader",
}
LEAST_AUDITED = 60


def run(module, *arguments):
    command = [sys.executable, "-m", f"tests.runtimes.real_vllm.{module}", *map(str, arguments)]
    subprocess.run(command, env=os.environ | ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "CRITICAL"}, check=True)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_planner_refuses_what_vllm_does_and_no_more(capability, tmp_path):
    run("sweep", capability, tmp_path / "results.json")
    cases = json.loads((tmp_path / "results.json").read_text())
    missed = [case for case in cases if case["vllm"] and not case["ours"]]
    needless = [c for c in cases if c["ours"] and not c["vllm"] and not re.search("|".join(STRICTER), c["ours"])]
    assert not missed + needless, json.dumps(missed + needless, indent=1)
    assert sum(not case["vllm"] for case in cases) > len(cases) / 2


def test_every_stored_tensor_of_every_architecture_is_loaded(tmp_path):
    from tests.runtimes.real_vllm import every_loader

    for model_type in every_loader.model_types():
        every_loader.build(model_type, tmp_path / model_type)
    run("every_loader", tmp_path)
    found = {path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob(f"*/{every_loader.FINDINGS}")}
    audited = {name: results for name, results in found.items() if "skipped" not in results}
    print(*(f"{name}: {found[name]['skipped']}" for name in sorted(found.keys() - audited.keys())), sep="\n")
    faults = {
        (name, method): result
        for name, results in audited.items()
        for method, result in results.items()
        if result and "refused" not in result
    }
    assert not faults, "\n".join(f"{case}: {fault}" for case, fault in sorted(faults.items()))
    assert len(audited) >= LEAST_AUDITED


def test_the_tables_of_architectures_are_vllms():
    import transformers

    registry = metadata.distribution("vllm").locate_file("vllm/model_executor/models/registry.py").read_text()
    tables = re.findall(
        r"^_(?:TEXT_GENERATION|MULTIMODAL|TRANSFORMERS_SUPPORTED)_MODELS = {(.*?)^}", registry, re.M | re.S
    )
    own = set(re.findall(r'^    "(\w+)":', "".join(tables), re.M))
    assert len(own) > 200 and set(map(architectures.stem, own)) <= architectures.OWN

    last = versions.installed() == architectures.LAST
    for name in architectures.LACKING | (architectures.LACKING_IN_THE_LAST if last else set()):
        kind = getattr(transformers, name)
        assert name not in own and not kind.is_backend_compatible(), name
        assert not (last and kind._can_set_attn_implementation()), name


@pytest.mark.parametrize(
    ("capability", "refusal"), [((8, 9), "No compressed-tensors compatible scheme"), ((9, 0), None)]
)
def test_the_installed_vllm_is_asked_before_calibrating(tiny_model, monkeypatch, caplog, capability, refusal):
    """The planner is told of no GPU, and so accepts W4A8, which only Hopper runs."""
    options = {"runtime": "vllm", "quantize": "awq", "dtype": "fp8", "calib_size": "1", "eval_size": "0"}
    monkeypatch.setattr(preflight, "_is_the_serving_gpu", lambda plan: True)
    monkeypatch.setattr(preflight, "CHILD", "tests.runtimes.real_vllm.pretend_gpu")
    monkeypatch.setenv("PRETENDED_CAPABILITY", "{}.{}".format(*capability))
    if refusal:
        with pytest.raises(InputError, match=refusal):
            pipeline.build(load_settings(str(tiny_model), options))
    else:
        pipeline.build(load_settings(str(tiny_model), options))
    assert "could not be asked" not in caplog.text
