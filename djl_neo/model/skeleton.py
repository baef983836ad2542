"""Builds transformers' own model on the meta device, without weights, and copies and fills its modules."""

import copy
import json
import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from djl_neo.errors import InputError, NeoError
from djl_neo.model.files import AUTO_CLASSES, code_files

_LARGE = 1 << 24
_IS_VERSION_4 = int(transformers.__version__.partition(".")[0]) < 5
_KERNEL_PACKAGES = ("fla", "causal_conv1d", "mamba_ssm")


class UnknownModel(InputError):
    """transformers has no language model for it."""


class TracingFailed(InputError):
    """transformers has code for the model, but we cannot trace it. A runtime may still serve it unquantized."""


@contextmanager
def tracing(name: str) -> Iterator[None]:
    """Turns whatever a model's code raises while it is traced into a refusal that names the model."""
    try:
        yield
    except (NeoError, MemoryError):
        raise
    except Exception as error:
        raise TracingFailed(f"{name} cannot be run on text a layer at a time ({one_line(error)}).") from error


def load_config(raw: dict[str, Any], path: Path, trust_remote_code: bool = False) -> Any:
    """What `from_pretrained` makes of these settings, were they the config.json at `path`."""
    settings = {key: value for key, value in raw.items() if key != "quantization_config"}
    if named := _named_class(raw):
        settings.setdefault("model_type", named.config_class.model_type)
    own_code = trust_remote_code and "AutoConfig" in (raw.get("auto_map") or ())
    if not own_code and str(settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise _unknown(raw)
    if _IS_VERSION_4:
        settings = with_legacy_rope(settings, by_kind_of_layer=True)
        if settings.get("model_type") == "mistral" and len(set(settings.get("layer_types") or ())) > 1:
            raise UnknownModel(f"transformers 4 ignores the layer_types in {path}; use an image with version 5.")
    try:
        with tempfile.TemporaryDirectory(prefix="djl_neo-") as folder, quietly():
            Path(folder, "config.json").write_text(json.dumps(settings))
            for file in code_files(path.parent) if own_code else ():
                shutil.copy(file, folder)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
    except Exception as error:  # its validation raises many kinds
        raise _rejected(path, error, own_code) from error
    config.name_or_path = str(path.parent)  # where the model's own code is looked for
    return config


def empty_model(
    raw: dict[str, Any], path: Path, trust_remote_code: bool = False, dtype: torch.dtype = torch.float32
) -> Any:
    """The model of the config.json at `path`. Its parameters are on the meta device, and its buffers are real."""
    config, named = load_config(raw, path, trust_remote_code), _named_class(raw)
    own_code = [name for name in AUTO_CLASSES if trust_remote_code and name in (raw.get("auto_map") or ())]
    with_tower = AUTO_CLASSES[::-1] if "vision_config" in raw else AUTO_CLASSES
    built_in = [name for name in with_tower if type(config) in getattr(transformers, name)._model_mapping]
    if config.is_encoder_decoder:
        raise UnknownModel(f"{path} describes an encoder and a decoder, and only a decoder alone can be served.")
    # The name in `architectures` decides only between the classes of one configuration.
    if not own_code and named and named.config_class is type(config):
        if not named.can_generate():
            raise UnknownModel(f"{path} describes a {named.__name__}, which generates no text; name a language model.")
        create = named._from_config
    elif own_code or built_in:
        create = partial(getattr(transformers, (own_code or built_in)[0]).from_config, trust_remote_code=bool(own_code))
    else:
        raise _unknown(raw)
    try:
        with _without_parameters(), nullcontext() if own_code else _without_kernel_packages(), quietly():
            model = create(config, attn_implementation="eager", **{"torch_dtype" if _IS_VERSION_4 else "dtype": dtype})
    except Exception as error:
        raise _rejected(path, error, bool(own_code)) from error
    return model.eval().requires_grad_(False)


def _named_class(raw: dict[str, Any]) -> Any:
    """The class of transformers' that `architectures` names, if there is one."""
    names = raw.get("architectures")
    with _without_kernel_packages():
        named = getattr(transformers, str(names[0]), None) if names and isinstance(names, list) else None
    return named if hasattr(named, "can_generate") and getattr(named, "config_class", None) else None


def _unknown(raw: dict[str, Any]) -> UnknownModel:
    has_code = any(name in (raw.get("auto_map") or ()) for name in AUTO_CLASSES)
    remedy = "set option.trust_remote_code=true if you trust the code that comes with it" if has_code else ""
    names = raw.get("architectures")
    return UnknownModel(
        f"transformers {transformers.__version__} has no language model of the type {raw.get('model_type')!r} "
        f"({names[0] if names and isinstance(names, list) else 'no architecture is named'}); "
        f"{remedy or 'use an image with a newer one'}."
    )


def _rejected(path: Path, error: Exception, own_code: bool) -> InputError:
    if own_code:
        return UnknownModel(
            f"The code that {path} names in auto_map cannot be loaded ({one_line(error)}); if transformers "
            f"{transformers.__version__} has this model itself, set option.trust_remote_code=false."
        )
    return InputError(f"transformers rejects {path} ({one_line(error)}); correct that file.")


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Creates large tensors on the meta device, since a stack of experts may exceed the host's memory."""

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
def _without_kernel_packages() -> Iterator[None]:
    """Hides them while a model's code is imported and constructed, so that it binds its plain PyTorch functions.

    Where they are installed, transformers calls their CUDA kernels even on the CPU, and some take no float32.
    """

    def forget_what_is_installed() -> None:
        for name, function in vars(transformers.utils.import_utils).items():
            if any(word in name for word in ("flash_linear", "conv1d", "mamba")) and hasattr(function, "cache_clear"):
                function.cache_clear()

    modules: dict[str, Any] = sys.modules
    imported = {name: modules[name] for name in _KERNEL_PACKAGES if name in modules}
    modules.update(dict.fromkeys(_KERNEL_PACKAGES))  # None makes an import fail
    forget_what_is_installed()
    try:
        yield
    finally:
        for name in _KERNEL_PACKAGES:
            modules.pop(name, None)
        modules.update(imported)
        forget_what_is_installed()


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' advice on training and on optional kernels."""
    before = transformers.logging.get_verbosity()
    if before >= transformers.logging.ERROR:  # setting a level visits every logger, so loops nest this
        yield
        return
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
    # Phi-3's validation in version 4 allows exactly three keys. Version 5 would miss any that is stated only here.
    only_here = {key for key, value in rope.items() if value not in (None, raw.get(key))}
    if kind == "longrope" and only_here <= {"rope_type", "type", "short_factor", "long_factor"}:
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
    raise TracingFailed(f"{type(model).__name__} has no list of layers.")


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
    if isinstance(value, nn.Module) or attribute.isdecimal():  # ModuleList and Sequential can hold only modules
        parent._modules[attribute] = value if isinstance(value, nn.Module) else _Calling(value)
    else:
        delattr(parent, attribute)
        setattr(parent, attribute, value)


class _Calling(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
