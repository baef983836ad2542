"""Checks and runs NVIDIA's own quantizer (`option.quantizer=tensorrt_llm`), calibrating on the user's data."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError, NeoError
from djl_neo.formats.quant_algo import FP8_PER_TOKEN, INT8, INT8_PER_TOKEN
from djl_neo.quantize.recipe import Recipe
from djl_neo.runtimes.backend import Quantizer
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.trtllm.config import kv_cache_quant_algo, quant_algo
from djl_neo.runtimes.trtllm.process import run_tool

QUANTIZER = Quantizer(
    "tensorrt_llm",
    advice="TensorRT-LLM's own quantizer takes some older families: set option.quantizer=tensorrt_llm, "
    "option.runtime=trtllm, option.trust_remote_code=true and option.quantize.",
)
# Our own rank files repeat a per-tensor scale for each row. Here it takes another algorithm.
_PER_TENSOR = {INT8: "W8A8_SQ_PER_TENSOR_PLUGIN", INT8_PER_TOKEN: "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN"}
_CONVERTER_ROWS = 512  # the families' own converters read exactly this many
_SPARE_TOKENS = 16  # text can come back shorter when it is tokenized again


def check(plan: Plan, recipe: Recipe) -> None:
    given = plan.spell("quantizer")
    if not plan.serving.trust_remote_code:
        raise InputError(
            f"{given} always runs any code that comes with the model; set option.trust_remote_code=true if you "
            "trust it."
        )
    if recipe.method == "smoothquant_fp8":
        raise InputError(f"{given} has no SmoothQuant with FP8.")
    if recipe.scheme.weight_format.is_integer and recipe.smoothing is None:
        raise InputError(f"{given} always smooths integer weights, so it has no {recipe.method}.")
    ignored = {
        "exclude_modules": "takes no list of modules",
        "module_formats": "takes no list of modules",
        "rounding": "has one way of rounding",
    }
    if quant_algo(recipe.scheme) == INT8 and recipe.smoothing != "search":
        ignored["smoothquant_alpha"] = "drops alpha when activations are static"
    for option, reason in ignored.items():
        if option in plan.spellings:
            raise InputError(f"{plan.spell(option)} cannot be honoured: NVIDIA's quantizer {reason}. Remove it.")


def warnings(plan: Plan) -> Iterator[str]:
    for option in sorted(plan.spellings.keys() & {"eval_dataset", "eval_size"}):
        yield f"{plan.spell(option)} has no effect: NVIDIA's quantizer measures no quality."
    yield f"With {plan.spell('quantizer')}, quality goes unmeasured and no quality limit applies."


def write_rank_files(
    plan: Plan, recipe: Recipe, model: Path, folder: Path
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Fills `folder`. Returns the config found there, and the report's `calibration` if any data was read."""
    quantization, report = _quantization(recipe), None
    # NVIDIA's loaders switch on words anywhere in a path: "mpt" (as in "prompts", or a random folder's name), "vila",
    # "lambada" and more. So they get short relative paths, which contain "mpt" only for an MPT model.
    request = {
        "model": "mpt" if plan.config.raw.get("model_type") == "mpt" else "model",
        "output": str(folder.absolute()),
        "dtype": plan.dtype,
        "tp_size": plan.tensor_parallel,
        "pp_size": plan.pipeline_parallel,
        "quantization": quantization,
        "calibration": None,
    }
    with tempfile.TemporaryDirectory(prefix="djl_neo-") as name:
        scratch = Path(name)
        (scratch / str(request["model"])).symlink_to(model.absolute(), target_is_directory=True)
        if _calibrates(quantization):
            request["calibration"], report = _write_dataset(plan, quantization, scratch)
        (scratch / "request.json").write_text(json.dumps(request))
        folder.mkdir(parents=True, exist_ok=True)
        search_path = [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")]
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "HF_DATASETS_CACHE": str(scratch / "cache"),  # it keeps a copy of the user's text
        }
        command = [sys.executable, "-m", f"{__name__}_worker", "request.json"]
        run_tool("TensorRT-LLM's quantizer", command, scratch, variables)
    return _written_config(folder, quantization, plan.tensor_parallel * plan.pipeline_parallel), report


def _quantization(recipe: Recipe) -> dict[str, Any]:
    """The keywords of TensorRT-LLM's QuantConfig."""
    algorithm = str(quant_algo(recipe.scheme))
    fields: dict[str, Any] = {
        "quant_algo": _PER_TENSOR.get(algorithm, algorithm) if recipe.scheme.granularity == "tensor" else algorithm,
        "kv_cache_quant_algo": kv_cache_quant_algo(recipe.scheme),
    }
    if recipe.scheme.group_size:
        fields |= {"group_size": recipe.scheme.group_size, "has_zero_point": False, "pre_quant_scale": True}
    if isinstance(recipe.smoothing, int | float):
        fields["smoothquant_val"] = recipe.smoothing
    return fields


def _calibrates(quantization: dict[str, Any]) -> bool:
    return quantization["quant_algo"] != FP8_PER_TOKEN or quantization["kv_cache_quant_algo"] is not None


def _write_dataset(plan: Plan, quantization: dict[str, Any], scratch: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Writes the one layout that all its loaders read. Returns the keywords that name it, and the report."""
    from djl_neo.calibration.sequences import make_sequences  # imports torch

    assert plan.data is not None
    calib_config, tokenizer = plan.calib_config, plan.source.tokenizer()
    length = calib_config.seq_length
    # Sequences come shuffled, as they must: it takes the first rows, and only 32 of them for AWQ.
    sequences = make_sequences(
        plan.data, tokenizer, calib_config.calib_size, length + _SPARE_TOKENS, calib_config.random_seed, 0
    )
    adds_bos = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
    rows = [
        tokenizer.decode(ids[int(adds_bos and ids[0] == tokenizer.bos_token_id) :], clean_up_tokenization_spaces=False)
        for ids in sequences.calibration.tolist()
    ]
    # It pads rows to the longest one and calibrates on the padding, so all are cut to the shortest instead.
    length = min(length, *map(len, tokenizer(rows).input_ids))
    if length < 2:
        raise InputError(f"{plan.data.label} gives rows of fewer than two tokens; add text, or name other data.")
    report = sequences.report | {"tokens": len(rows) * length}
    if quantization["quant_algo"].endswith("PLUGIN"):
        # These only take maxima, which repeating a row does not change.
        rows = list(islice(cycle(rows), _CONVERTER_ROWS))
    (scratch / "data").mkdir()
    (scratch / "data" / "train.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    keywords = {
        "calib_dataset": "data",
        "calib_batches": len(rows),  # counts rows, despite its name
        "calib_batch_size": calib_config.batch_size or 1,
        "calib_max_seq_length": length,
        "tokenizer_max_seq_length": max(length, 2048),
        "random_seed": calib_config.random_seed,
    }
    return keywords, report


def _written_config(folder: Path, quantization: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Its exporter prints some errors and carries on, so the result is checked instead of the exit status."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        written = config["quantization"].get("quant_algo")
        for rank in range(ranks):
            (folder / f"rank{rank}.safetensors").stat()
    except (OSError, ValueError, KeyError) as error:
        raise NeoError(
            f"TensorRT-LLM's quantizer left no complete rank files ({error}); its output in the log above says why."
        ) from error
    if written != quantization["quant_algo"]:
        raise NeoError(
            f"TensorRT-LLM's quantizer wrote {written or 'unquantized'} weights where {quantization['quant_algo']} "
            "was asked for; choose another method for this architecture."
        )
    return config
