"""Audits vLLM's loader of every text architecture. `build` makes the folders, and `python -m ...every_loader FOLDER`
then writes the findings of each, on a pretended GPU. They are apart because vLLM changes transformers' classes."""

import gc
import json
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from transformers import CONFIG_MAPPING

from djl_neo import pipeline
from djl_neo.errors import InputError
from djl_neo.evaluate import probes
from djl_neo.planning.checks import refusal
from djl_neo.report import files
from djl_neo.runtimes.vllm import preflight, tables
from djl_neo.settings.sources import load_settings
from tests.runtimes.real_vllm import pretend_gpu
from tests.runtimes.real_vllm.small_models import ARCHITECTURES, PREDICTING, save_small

METHODS = ("gptq", "fp8")  # between them they have packed weights, and scales for inputs
# Beside the first method, whatever the planner says of the model. vLLM can mistake 8-bit codes, and not packed ones.
TABLES = ("head_format=fp8", "head_format=int4", "embedding_format=int4")
QUICK = {"runtime": "vllm", "rounding": "nearest", "calib_size": "1", "calib_max_seq_length": "16", "eval_size": "0"}
BUILT, FINDINGS = "built.json", "findings.json"


def model_types():
    """The text models that both have. The registry is read as text, since importing it would choose vLLM's platform."""
    registry = Path(find_spec("vllm").origin).with_name("model_executor").joinpath("models/registry.py").read_text()
    supported = registry.partition("\n_PREVIOUSLY_SUPPORTED_MODELS")[0]
    both = (model_type for model_type, name in ARCHITECTURES.items() if f'"{name}":' in supported)
    return [model_type for model_type in both if "text_config" not in CONFIG_MAPPING[model_type].sub_configs]


def build(model_type, folder):
    folder.mkdir(exist_ok=True)
    try:
        source = save_small(folder / "model", model_type)
    except Exception as error:
        built = {"skipped": f"no small model: {error!r}"}
    else:
        built = {method: _build(source, {"quantize": method}) for method in METHODS}
        built |= {line: _build(source, dict([("quantize", METHODS[0]), line.split("=")])) for line in TABLES}
    (folder / BUILT).write_text(json.dumps(built))


def _build(source, options):
    options = QUICK | options | {"build_cache_dir": str(source.parent / "cache")}
    try:
        # No loader reads the probes or the report's page, which would take half of the time.
        with (
            patch.object(preflight, "_answer", return_value={}),
            patch.object(tables, "check_model"),
            patch.object(probes, "_TEXTS", ()),
            patch.object(files, "render", return_value=""),
        ):
            built = pipeline.build(load_settings(str(source), options))
    except InputError as error:
        return {"refused": str(error)}
    except Exception:  # a finding like any other, which must not hide those of the later architectures
        return {"error": traceback.format_exc(limit=-3)}
    listed = not any(refusal(tables.check_model, built.plan, role) for role in built.plan.tables)
    return {"deployment": str(built.deployment), "options": preflight.engine_options(built.plan), "listed": listed}


def audit(folder):
    """By method, what the loader does wrong that it does not with the original. Or why that cannot be found out."""
    from tests.runtimes.real_vllm.gpu_engine import loader_findings

    def findings(method, before, predicts):
        if "deployment" not in built[method]:
            return built[method]
        after = loader_findings(Path(built[method]["deployment"]), built[method]["options"], predicts)
        if "error" in after:
            return after
        return {kind: new for kind, names in after.items() if (new := sorted(set(names) - set(before[kind])))}

    built, predicts = json.loads((folder / BUILT).read_text()), folder.name in PREDICTING
    if "skipped" in built:
        return built
    before = loader_findings(folder / "model", {"dtype": "bfloat16"}, predicts)
    if "error" in before:
        crashes = {method: built[method] for method in METHODS if "error" in built[method]}
        return crashes or {"skipped": f"vLLM does not load the original: {before['error']}"}
    found = {method: findings(method, before, predicts) for method in METHODS}
    if found[METHODS[0]]:
        return found
    before = loader_findings(folder / "model", {"dtype": "bfloat16"}) if predicts else before  # tables rule out a draft
    for role in ("head", "embedding"):
        lines = [line for line in TABLES if line.startswith(role)]
        fault = next(filter(None, (findings(line, before, predicts=False) for line in lines)), {})
        if "deployment" not in built[lines[0]] or built[lines[0]]["listed"]:
            found[role] = fault
        else:
            found[role] = {"refused": fault} if fault else {"error": "vLLM loads it, and the planner refuses it"}
    return found


if __name__ == "__main__":
    pretend_gpu.become((9, 0))
    gc.set_threshold(100_000)  # vLLM's modules hold millions of objects, which each full collection would visit
    for path in sorted(Path(sys.argv[1]).glob(f"*/{BUILT}")):
        path.with_name(FINDINGS).write_text(json.dumps(audit(path.parent)))
