"""Asks the installed vLLM, before a build, whether it will take the result. Imports neither it nor torch."""

import json
import logging
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from djl_neo.errors import RuntimeRefusal
from djl_neo.formats.compressed_config import quantization_config
from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import local_gpu
from djl_neo.host.processes import describe_exit, rankless_environment, tethered
from djl_neo.model.config import untied
from djl_neo.model.files import companion_files, weight_files
from djl_neo.model.headers import read_index
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import names, versions
from djl_neo.runtimes.vllm.properties import properties
from djl_neo.settings.names import FOR_VLLM, PREFIX

logger = logging.getLogger(__name__)

CHILD = "djl_neo.runtimes.vllm.empty_model"
# They concern other files than config.json, which are not all at hand or not yet made.
_NOT_ASKED = ("speculative_config", "tokenizer", "load_format", "model_loader_extra_config", "lora_modules")


def ask(plan: Plan, source: Path) -> None:
    """Raises what vLLM would raise after the build. A vLLM that cannot be asked is only worth a warning."""
    if versions.installed() != plan.runtime_version or plan.runtime_version < versions.FIRST_ASKED:
        return
    logger.info("Asking vLLM whether it takes %s as %s", plan.config.architecture_name, plan.method)
    linears = plan.config.shape.linears()
    stored = (name for file in weight_files(source) for name in read_index(file) if name.endswith(".weight"))
    others = [module for name in stored if (module := name.removesuffix(".weight")) not in linears]
    original = {key: value for key, value in plan.config.raw.items() if key != "quantization_config"}
    with tempfile.TemporaryDirectory() as scratch:
        question = {
            "planned": _folder(Path(scratch, "planned"), source, planned_config(plan, others)),
            "original": _folder(Path(scratch, "original"), source, original),
            "options": engine_options(plan),
            "kernels": _is_the_serving_gpu(plan),
            "answer": f"{scratch}/answer.json",
        }
        answer = _answer(question)
    if "refused" in answer:
        raise RuntimeRefusal(
            f"The installed vLLM would refuse {plan.config.architecture_name} as {plan.method}, so nothing was built. "
            f"It says: {answer['refused'][:600]}"
        )
    if "unknown" in answer:
        logger.warning("vLLM could not be asked beforehand whether it takes this model: %s", answer["unknown"][:600])


def planned_config(plan: Plan, ignored: Iterable[str] = ()) -> dict[str, Any]:
    """The config.json that the deployment will have, in all that decides vLLM's kernels."""
    if not plan.recipe:
        return plan.config.raw
    others: dict[Scheme, list[str]] = {}
    for name, scheme in plan.overridden.items():
        others.setdefault(scheme, []).append(name)
    shape = plan.config.shape
    tables = {role: (each, shape.tables[role].names) for role, each in plan.tables.items()}
    stored = quantization_config(plan.recipe.scheme, [*shape.unquantized, *plan.excluded, *ignored], others, tables)
    names.restate(stored, plan)
    return (untied(plan.config.raw) if tables else plan.config.raw) | {"quantization_config": stored}


def engine_options(plan: Plan) -> dict[str, str]:
    """What LMI's handler will tell vLLM, by vLLM's names."""
    lines = {key.removeprefix(PREFIX): value for key, value in {**plan.serving.passthrough, **properties(plan)}.items()}
    return {name: value for name, value in lines.items() if value and name in FOR_VLLM and name not in _NOT_ASKED} | {
        "dtype": plan.dtype,
        "tensor_parallel_size": str(plan.tensor_parallel),
        "enable_lora": str(plan.has_adapters),
        "trust_remote_code": str(plan.config.trust_remote_code),
    }


def _is_the_serving_gpu(plan: Plan) -> bool:
    """On any other, vLLM would pick other kernels, so only its reading of the configuration is worth asking for."""
    here = local_gpu()
    return here is not None and here.compute_capability == plan.capability


def _folder(folder: Path, source: Path, config: dict[str, Any]) -> str:
    folder.mkdir()
    for file in companion_files(source):
        if file.parent == source:
            (folder / file.name).symlink_to(file.resolve())
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _answer(question: dict[str, Any]) -> dict[str, str]:
    """A process of its own, so that what vLLM takes of the GPU is free again for the build."""
    environment = rankless_environment()
    environment["PYTHONPATH"] = ":".join(filter(None, (str(Path(__file__).parents[3]), environment.get("PYTHONPATH"))))
    with tethered([sys.executable, "-m", CHILD], environment, given=json.dumps(question)) as process:
        assert process.stdout
        output, status = process.stdout.read().strip(), process.wait()
    logger.debug("%s", output)
    if (answer := Path(question["answer"])).exists():
        return dict(json.loads(answer.read_text()))
    return {"unknown": f"its process {describe_exit(status)}: {output.rpartition(chr(10))[2]}"}
