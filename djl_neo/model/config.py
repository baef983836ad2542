"""Reads a model's config.json. torch and transformers are imported only if the model's shape must be traced."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.formats import unified_config
from djl_neo.model.families import FAMILIES, Family, refuse_absurd_sizes, table_shape
from djl_neo.model.files import AUTO_CLASSES, read_json, weight_files
from djl_neo.model.headers import read_index
from djl_neo.model.shape import ModelShape

_DTYPES = ("float16", "bfloat16", "float32")
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")  # where a language model's settings lie

_WINDOW_SETTINGS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# transformers' defaults, for a config.json without `layer_types`.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6, "gpt_oss": 2, "cohere2": 4, "llama4_text": 4}
_EVERY_LAYER_SLIDES = ("mistral", "mixtral", "phi3", "starcoder2")


@dataclass(frozen=True)
class ModelConfig:
    raw: dict[str, Any] = field(repr=False)
    path: Path
    architecture_name: str
    dtype: str
    quantization: dict[str, Any] | None
    trust_remote_code: bool = False
    known_shape: ModelShape | None = field(default=None, repr=False)  # if given, the model is not traced

    @property
    def text(self) -> dict[str, Any]:
        """The language model's own settings."""
        settings = self.raw
        for key in _NESTED:
            settings = settings[key] if isinstance(settings.get(key), dict) else settings
        return settings

    @property
    def own_class(self) -> str | None:
        """The model's class in its own code, as `auto_map` gives it: "modeling_x.XForCausalLM"."""
        auto_map = self.raw.get("auto_map")
        return next((str(auto_map[k]) for k in AUTO_CLASSES if isinstance(auto_map, dict) and k in auto_map), None)

    @property
    def has_custom_code(self) -> bool:
        """Whether `auto_map` names code that `transformers` lacks.

        Code that is named after its model type, as Phi-3's and DeepSeek's is, has since been taken into `transformers`.
        """
        named = re.fullmatch(r"(?:.+--)?modeling_(\w+)\.(\w+)", self.own_class or "")
        usual = named and str(self.raw.get("model_type")).startswith(named[1]) and named[2] == self.architecture_name
        return bool(self.own_class) and not usual

    @property
    def takes_images(self) -> bool:
        return isinstance(self.raw.get("vision_config"), dict)

    @property
    def states_dtype(self) -> bool:
        return bool(self.raw.get("dtype") or self.raw.get("torch_dtype"))

    @property
    def family(self) -> Family | None:
        family = None if self.trust_remote_code and self.has_custom_code else FAMILIES.get(self.architecture_name)
        return family if family and self.raw.get("model_type", family.model_type) == family.model_type else None

    @cached_property
    def shape(self) -> ModelShape:
        if self.known_shape:
            return self.known_shape
        if self.family:
            return table_shape(self.family, self.raw, str(self.path))
        from djl_neo.model.graph import ModelGraph
        from djl_neo.model.skeleton import TracingFailed, UnknownModel, tracing

        try:
            with tracing(self.architecture_name):
                return ModelGraph(self.raw, self.path, self.trust_remote_code).shape
        except (UnknownModel, TracingFailed) as reason:
            try:
                guess = table_shape(None, self.text, str(self.path))
                return replace(guess, known=isinstance(reason, TracingFailed), obstacle=str(reason))
            except InputError:
                raise reason from None

    @property
    def layers(self) -> int:
        return len(self.shape.layers)

    @property
    def windows(self) -> list[int | None]:
        """How many tokens each layer attends to. None for one that sees the whole sequence."""
        text, count = self.text, self.layers
        kinds = text.get("layer_types")
        if not isinstance(kinds, list) or len(kinds) != count:
            period = text.get("sliding_window_pattern", _FULL_ATTENTION_EVERY.get(str(text.get("model_type"))))
            period = period if isinstance(period, int) and period > 0 else 1
            period = count + 1 if text.get("model_type") in _EVERY_LAYER_SLIDES else period
            local = "chunked_attention" if text.get("attention_chunk_size") else "sliding_attention"
            kinds = [local if (number + 1) % period else "full_attention" for number in range(count)]
        sizes = [text.get(_WINDOW_SETTINGS.get(str(kind), "")) for kind in kinds]
        return [size if isinstance(size, int) and size > 0 else None for size in sizes]

    @property
    def experts(self) -> int:
        """0 for a dense model."""
        return max(layer.experts for layer in self.shape.layers)


def read_config(folder: Path, trust_remote_code: bool = False) -> ModelConfig:
    path = folder / "config.json"
    if path.is_file():
        config = parse_config(read_json(path), path, trust_remote_code)
        return replace(config, quantization=_modelopt_quantization(folder) or config.quantization)
    if (adapter := folder / "adapter_config.json").is_file():
        base = read_json(adapter).get("base_model_name_or_path") or "its base model"
        raise InputError(
            f"{folder} holds a LoRA adapter without its base ({base}); merge it into the base with PEFT's "
            "merge_and_unload, or set option.model_id to the base."
        )
    raise InputError(
        f"{folder} has no config.json; copy the model there, or set option.model_id to a folder or Hub id."
    )


def refuse_unrun_code(config: ModelConfig, stated: bool) -> None:
    """`stated` is whether the user wrote trust_remote_code=false, and so chose `transformers`' own class."""
    if config.has_custom_code and not config.trust_remote_code and not stated:
        raise InputError(
            f"{config.path} names code of its own in auto_map ({config.own_class}), which would not be run; set "
            "option.trust_remote_code=true if you trust it, or =false to serve the model without it."
        )


def refuse_ambiguous(config: ModelConfig) -> None:
    """Refuses a config.json that the versions of `transformers` in the runtimes would each read differently."""
    if "configuration_files" in config.raw:
        raise InputError(f"{config.path} points to other files in configuration_files; save the model again.")
    new, old = config.text.get("rope_parameters"), config.text.get("rope_scaling")
    if not isinstance(new, dict):
        return
    # Version 5 lets rope_scaling replace all of rope_parameters, and version 4 does not read the latter.
    old = old if isinstance(old, dict) else {}
    for key in ("rope_theta", "partial_rotary_factor", "mrope_section"):
        other = old.get(key, config.text.get(key))
        lost = old and (key, new.get(key)) != ("partial_rotary_factor", 1)
        if new.get(key) is not None and other != new[key] and (lost or other is not None):
            raise InputError(
                f"{config.path} states its RoPE twice: rope_parameters has {key}={new[key]}, which "
                f"{'rope_scaling' if old else f'the {key} beside it'} would override or drop; put all of it into "
                "rope_parameters, and remove rope_scaling and rope_theta."
            )


def _modelopt_quantization(folder: Path) -> dict[str, Any] | None:
    """The quantization in ModelOpt's own file, which runtimes prefer. Older exports have none in config.json."""
    path = folder / unified_config.MAIN_FILE
    stated = read_json(path).get("quantization") if path.is_file() else None
    if not isinstance(stated, dict) or not stated.get("quant_algo"):
        return None
    return {"quant_method": unified_config.QUANT_METHOD, "quantization": stated}


def parse_config(raw: dict[str, Any], path: Path = Path("config.json"), trust_remote_code: bool = False) -> ModelConfig:
    names = raw.get("architectures")
    by_type = {family.model_type: name for name, family in FAMILIES.items()}
    model_type = str(raw.get("model_type", "unknown"))
    name = str(names[0]) if names and isinstance(names, list) else by_type.get(model_type, model_type)
    dtype = raw.get("dtype") or raw.get("torch_dtype") or _stored_dtype(path.parent)
    if dtype not in _DTYPES:
        raise InputError(f"{path} gives the dtype {dtype!r}; the model must be float16, bfloat16 or float32.")
    nested = raw["text_config"].get("quantization_config") if isinstance(raw.get("text_config"), dict) else None
    quantization = raw.get("quantization_config") or nested or raw.get("compression_config") or None
    if quantization is not None and not isinstance(quantization, dict):
        raise InputError(f"{path} gives quantization_config as {quantization!r}; it must be an object, or absent.")
    config = ModelConfig(raw, path, name, dtype, quantization, trust_remote_code)
    refuse_absurd_sizes(config.text, str(path))
    return config


def _stored_dtype(folder: Path) -> str:
    """The type of most of the weights. Where they are not at hand, the build says what is wrong with them."""
    try:
        file = weight_files(folder)[0]
    except InputError:
        return "float16"
    entries = read_index(file)
    sizes = {dtype: sum(entry.elements for entry in entries.values() if entry.dtype == dtype) for dtype in _DTYPES}
    return max(sizes, key=sizes.__getitem__)


def with_dtype(raw: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The settings of a config.json, stating this dtype wherever transformers 4 or 5 looks for one."""
    nested = {key: with_dtype(raw[key], dtype) for key in _NESTED if isinstance(raw.get(key), dict)}
    return raw | nested | {"dtype": dtype, "torch_dtype": dtype}


def untied(raw: dict[str, Any]) -> dict[str, Any]:
    """The settings of a config.json, for a model whose head has weights of its own."""
    nested = {key: untied(raw[key]) for key in _NESTED if isinstance(raw.get(key), dict)}
    return raw | nested | {"tie_word_embeddings": False}
