"""transformers' own model, without weights."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

from djl_neo.errors import InputError

_AUTO_CLASSES = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_LARGE = 1 << 24


class UnknownModel(InputError):
    """transformers has no code for it."""


def empty_model(raw: dict[str, Any], path: Path, trust_remote_code: bool = False) -> Any:
    """The model of the config.json at `path`. Its parameters are on the meta device, and its buffers are real."""
    settings = copy.deepcopy({key: value for key, value in raw.items() if key != "quantization_config"})
    model_class = _model_class(settings, path, trust_remote_code)
    if int(transformers.__version__.partition(".")[0]) < 5:
        settings = with_legacy_rope(settings, by_kind_of_layer=True)
    elif hasattr(model_class.config_class, "_decode_special_floats"):  # JSON has no infinity
        settings = model_class.config_class._decode_special_floats(settings)
    try:
        config = model_class.config_class.from_dict(settings)
        if not config.is_encoder_decoder:
            config._attn_implementation = "eager"
            with _without_parameters(), quietly():
                return model_class(config).eval().requires_grad_(False)
    except Exception as error:  # its validation raises many kinds
        raise InputError(f"transformers rejects {path} ({one_line(error)}); correct that file.") from error
    raise UnknownModel(f"{model_class.__name__} has an encoder and a decoder, and only a decoder alone can be served.")


def _model_class(settings: dict[str, Any], path: Path, trust_remote_code: bool) -> Any:
    """transformers' own class where it has one. The folder's code is a last resort."""
    names, model_type = settings.get("architectures"), settings.get("model_type")
    name = str(names[0]) if names and isinstance(names, list) else ""
    named: Any = getattr(transformers, name, None)
    if hasattr(named, "can_generate") and model_type in (None, named.config_class.model_type):
        if not named.can_generate():
            raise UnknownModel(f"{path} describes a {name}, which generates no text; name a language model.")
        return named
    by_type = [table[model_type] for table in _AUTO_CLASSES.values() if str(model_type) in table]
    if by_type:
        return getattr(transformers, by_type[-1 if "vision_config" in settings else 0])
    auto_map = settings.get("auto_map")
    reference = next((auto_map[auto] for auto in _AUTO_CLASSES if isinstance(auto_map, dict) and auto in auto_map), "")
    if reference and trust_remote_code:
        try:
            return transformers.dynamic_module_utils.get_class_from_dynamic_module(reference, path.parent)
        except Exception as error:  # whatever that code raises
            raise UnknownModel(f"The model's own code, {reference}, cannot be loaded ({one_line(error)}).") from error
    remedy = "set option.trust_remote_code=true if you trust the code that comes with it" if reference else ""
    raise UnknownModel(
        f"transformers {transformers.__version__} has no language model of the type {model_type!r} "
        f"({name or 'no architecture is named'}); {remedy or 'use an image with a newer one'}."
    )


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A parameter is allocated before it is registered, and a stack of experts may exceed the host's memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.randn) and args:
            if math.prod(args if isinstance(args[0], int) else args[0]) > _LARGE:
                kwargs = kwargs | {"device": "meta"}
        elif getattr(func, "__name__", "").endswith(("normal_", "uniform_")):  # slow even where there is no data
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


@contextmanager
def _without_parameters() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _LargeTensorsOnMeta():
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' advice on training and on optional kernels."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def with_legacy_rope(raw: dict[str, Any], by_kind_of_layer: bool = False) -> dict[str, Any]:
    """A config with RoPE also under its transformers 4 keys. That version takes a base of 10,000 without them.

    Version 5 would misread those keys beside a RoPE for each kind of layer, so that is translated only on request.
    """
    if isinstance(raw.get("text_config"), dict):
        raw = raw | {"text_config": with_legacy_rope(raw["text_config"], by_kind_of_layer)}
    rope = dict(raw.get("rope_parameters") or {})
    local = None
    if by_kind_of_layer and isinstance(rope.get("full_attention"), dict):
        rope, local = dict(rope["full_attention"]), (rope.get("sliding_attention") or {}).get("rope_theta")
    if not rope or any(isinstance(value, dict) for value in rope.values()):
        return raw
    legacy = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "longrope":  # Phi-3's validation allows exactly these three keys
        legacy["rope_scaling"] = {"type": kind} | {key: rope[key] for key in ("short_factor", "long_factor")}
    elif kind != "default" or rope.keys() - {"rope_type", "type"}:
        legacy["rope_scaling"] = rope
    if local:
        legacy["rope_local_base_freq"] = local
    return raw | {key: value for key, value in legacy.items() if raw.get(key) is None}


def decoder_layers(model: Any) -> str:
    """The path of the list of layers: the nearest to the token embedding, which keeps a vision tower's out."""
    embedding = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is embedding)
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    while path:
        path = path.rpartition(".")[0]
        lists = {
            name: (len(module) == depth, -name.count("."), sum(value.numel() for value in module.parameters()))
            for name, module in model.get_submodule(path).named_modules(prefix=path)
            if isinstance(module, nn.ModuleList) and len(module)
        }
        if lists:
            return max(lists, key=lists.__getitem__)
    raise UnknownModel(f"{type(model).__name__} has no list of layers.")


def copy_module(module: nn.Module) -> Any:
    """A module with new children, hooks and tables of parameters. The tensors and the configuration are shared."""
    twin = copy.copy(module)
    for name, value in vars(module).items():
        if isinstance(value, dict | set):
            vars(twin)[name] = copy.copy(value)
    twin._modules = {name: child if child is None else copy_module(child) for name, child in module._modules.items()}
    return twin


def fill(module: nn.Module, values: Callable[[str, Tensor], Tensor | None]) -> None:
    """Replaces each parameter and stored buffer by what `values` makes of its name and its present tensor."""
    for name, present in module.state_dict().items():
        if (value := values(name, present)) is not None:
            path, _, leaf = name.rpartition(".")
            owner: Any = module.get_submodule(path)
            (owner._parameters if leaf in owner._parameters else owner._buffers)[leaf] = value


def put(root: nn.Module, name: str, value: Any) -> None:
    """Sets a submodule, or a plain callable in its place."""
    path, _, attribute = name.rpartition(".")
    parent = root.get_submodule(path)
    if isinstance(value, nn.Module) or attribute.isdecimal():  # a list or a sequence goes through its modules alone
        parent._modules[attribute] = value if isinstance(value, nn.Module) else _Calling(value)
    else:
        delattr(parent, attribute)
        setattr(parent, attribute, value)


class _Calling(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
