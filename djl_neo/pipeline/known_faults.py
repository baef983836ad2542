"""Recognizes cache entries that an earlier release built wrongly, so that they count as misses.

A warm start runs these checks, from the source's config.json and headers and without importing torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from djl_neo.checkpoint.schema import MANIFEST
from djl_neo.errors import NeoError
from djl_neo.model.files import read_json, weight_files
from djl_neo.model.headers import DTYPES, TensorEntry, read_header
from djl_neo.report.files import read_report
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.store.entry import DEPLOYMENTS, CacheEntry

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_COMPARED_BYTES = 1 << 20  # at once


class Fault(NamedTuple):
    releases: tuple[str, ...]
    what: str  # follows "djl_neo 0.1.0, which"
    applies: Callable[[Plan, CacheEntry], bool]
    of_layout: bool = False  # and not of how the source was read


def known_fault(plan: Plan, entry: CacheEntry) -> str | None:
    """The known fault of an entry whose key matches the plan, if it has one."""
    faults = [fault for fault in KNOWN_FAULTS if entry.release in fault.releases]
    # A runtime's quantizer reads the source itself, and a checkpoint of ours was written for our own reader.
    if faults and (not plan.has_checkpoint or (plan.source.without_weights() / MANIFEST).exists()):
        faults = [fault for fault in faults if fault.of_layout]
    found = next((fault for fault in faults if fault.applies(plan, entry)), None)
    return found and f"{entry.key[:12]} was made by djl_neo {entry.release}, which {found.what}"


def _has_two_ropes(plan: Plan, _: CacheEntry) -> bool:
    return any(each.get("rope_parameters") and each.get("rope_scaling") for each in (plan.config.raw, plan.config.text))


def _is_mistral_with_layer_types(plan: Plan, _: CacheEntry) -> bool:
    return plan.config.text.get("model_type") == "mistral" and "layer_types" in plan.config.text


def _has_byte_scales(plan: Plan, _: CacheEntry) -> bool:
    tensors = _headers(plan.source.folder()) if plan.recipe and plan.config.quantization else {}
    return any(name.endswith(("_scale", "_scale_inv")) and each.dtype == "uint8" for name, each in tensors.items())


def _is_quantized_within(plan: Plan, _: CacheEntry) -> bool:
    return bool(plan.config.text.get("quantization_config")) and not plan.config.raw.get("quantization_config")


def _lacks_its_head(plan: Plan, entry: CacheEntry) -> bool:
    """Two releases are called 0.1.0, and the first had this fault. Its reports have no provenance until rescored."""
    config, report = plan.config, read_report(entry.folder)
    if not config.family or not {**config.family.defaults, **config.raw}.get("tie_word_embeddings"):
        return False
    if "provenance" in report and "held_out_first" not in report:
        return False
    if "config.json" in entry.files and read_json(entry.folder / "config.json").get("tie_word_embeddings") is False:
        return False
    return _has_own_head(plan.source.folder())


def _was_scored_on_other_text(_: Plan, entry: CacheEntry) -> bool:
    """Its weights had used up all of the user's text, so none was left to score them on."""
    report, sequences = read_report(entry.folder), entry.inputs.get("windows")
    if entry.kind == DEPLOYMENTS or not sequences or entry.inputs["evaluation"] or not report["quality"]:
        return False
    asked = sequences["calib_size"] * sequences["calib_max_seq_length"]
    return report.get("held_out_first") == 0 and report["calibration"]["tokens"] < asked


def _left_out_images(plan: Plan, entry: CacheEntry) -> bool:
    """A release that reads images gives their number, if only 0. Those within the rows change no key."""
    sources = [data for data in (plan.data, plan.eval_data) if data and data.reads_images]
    if entry.kind == DEPLOYMENTS or not sources or "images" in (read_report(entry.folder)["calibration"] or ()):
        return False
    try:
        return any(data.survey.has_images for data in sources)
    except NeoError:  # No new build could read the data either, and the report says that it is of text alone.
        return False


def _was_laid_out_wrongly(plan: Plan, entry: CacheEntry) -> bool:
    return entry.kind == DEPLOYMENTS and BACKENDS[plan.runtime].first_release_misbuilt(plan)


KNOWN_FAULTS = (
    Fault(("0.1.0",), "misread rope_scaling beside rope_parameters", _has_two_ropes),
    Fault(("0.1.0",), "overlooked a Mistral's layer_types", _is_mistral_with_layer_types),
    Fault(("0.1.0",), "misread FP8 scales that are stored as bytes", _has_byte_scales),
    Fault(("0.1.0",), "overlooked the quantization_config in text_config", _is_quantized_within),
    Fault(("0.1.0",), "dropped the head of a model that calls itself tied", _lacks_its_head),
    Fault(("0.1.0",), "scored it on the built-in text in place of yours", _was_scored_on_other_text),
    Fault(("0.1.0", "0.2.0"), "left out the images in your data", _left_out_images),
    Fault(("0.1.0",), "laid it out so that the runtime would misread it", _was_laid_out_wrongly, of_layout=True),
)


def _headers(folder: Path) -> dict[str, TensorEntry]:
    files = (file for file in weight_files(folder) if file.suffix == ".safetensors")
    return {name: tensor for file in files for name, tensor in read_header(file).items()}


def _has_own_head(folder: Path) -> bool:
    if not (tensors := _headers(folder)):  # pickles, which only torch reads
        from djl_neo.model.weights import Weights

        weights = Weights(folder)
        return {_HEAD, _EMBEDDING} <= weights.entries.keys() and not weights.are_equal(_EMBEDDING, _HEAD)
    return {_HEAD, _EMBEDDING} <= tensors.keys() and _differ(tensors[_HEAD], tensors[_EMBEDDING])


def _differ(one: TensorEntry, other: TensorEntry) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return True
    size = one.elements * dict(DTYPES.values())[one.dtype]
    with one.file.open("rb") as first, other.file.open("rb") as second:
        first.seek(one.offset or 0)
        second.seek(other.offset or 0)
        lengths = (min(_COMPARED_BYTES, size - start) for start in range(0, size, _COMPARED_BYTES))
        return any(first.read(length) != second.read(length) for length in lengths)
