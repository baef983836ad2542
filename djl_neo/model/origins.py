"""Maps each tensor that we run to the stored tensors behind it.

transformers renames, fuses and stacks tensors as it loads them (`StoredNames`). We then run experts and Conv1D modules
as plain linears (`LayerTemplate`). An `Origin` leads back through both steps.
"""

import copy
import importlib.util
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from djl_neo.model.experts import Expert, Stacking, empty_linear, expert_list, is_expert_list, stacking_of
from djl_neo.model.skeleton import copy_module, put
from djl_neo.model.weights import Weights

_CONVERTS = importlib.util.find_spec("transformers.core_model_loading") is not None  # from version 5
_OF_ONE_EXPERT = re.compile(r"(.+)\.0\.(\w+)\.weight")


@dataclass
class Conversion:
    """Stored tensors that transformers computes some parameters from."""

    converter: Any
    first_target: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # each stored name, and the pattern that matched it

    @property
    def stored(self) -> list[str]:
        return [name for name, _ in self.sources]

    def run(self, model: Any, weights: Weights) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.first_target, name, pattern, weights.read(name))
        converted = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def stacked_linears(self) -> tuple[str, list[str]] | None:
        """If this only stacks experts that are stored apart: their stored path, and the names of the linears."""
        if not {type(step).__name__ for step in self.converter.operations} <= {"MergeModulelist", "Concatenate"}:
            return None
        ordered = sorted(self.sources, key=lambda source: self.converter.source_patterns.index(source[1]))
        matches = [match for name, _ in ordered if (match := _OF_ONE_EXPERT.fullmatch(name))]
        return (matches[0][1], [match[2] for match in matches]) if matches else None


class StoredNames:
    def __init__(self, model: Any, stored: Iterable[str]) -> None:
        self.renamed: dict[str, str] = {}  # by parameter: the one stored tensor that is its value
        self.converted: dict[str, Conversion] = {}  # by parameter
        parameters = model.state_dict()
        self.resolve = resolve = _resolver(model, parameters) if _CONVERTS else _old_resolver(model, parameters)
        for name in sorted(stored, key=_natural_order):
            target, converter, pattern = resolve(name)
            if target not in parameters:
                continue
            if converter is None:
                self.renamed[target] = name
                continue
            if target not in self.converted:
                first, *others = converter.target_patterns
                targets = [target, *(target.replace(first, other) for other in others)]
                self.converted |= dict.fromkeys(targets, Conversion(converter, target))
            self.converted[target].sources.append((name, pattern))

    @property
    def used(self) -> set[str]:
        return {*self.renamed.values(), *(name for each in self.converted.values() for name in each.stored)}

    def sources(self, parameter: str) -> list[str]:
        if parameter in self.renamed:
            return [self.renamed[parameter]]
        return self.converted[parameter].stored if parameter in self.converted else []


def saved_tensors(model: Any, tensors: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """These or all of the model's tensors, as `save_pretrained` would name and split them."""
    tensors = tensors or model.state_dict()
    if _CONVERTS:
        from transformers.core_model_loading import revert_weight_conversion

        tensors = revert_weight_conversion(model, tensors)
    return tensors


Resolver = Callable[[str], tuple[str, Any, str]]  # a stored name to its parameter, with any converter and its pattern


def _resolver(model: Any, parameters: dict[str, Tensor]) -> Resolver:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def resolve(name: str) -> tuple[str, Any, str]:
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)
        return (target, by_pattern.get(pattern), pattern) if target in parameters else (name, None, "")

    return resolve


def _old_resolver(model: Any, parameters: dict[str, Tensor]) -> Resolver:
    patterns = getattr(model, "_checkpoint_conversion_mapping", None) or {}

    def resolve(name: str) -> tuple[str, Any, str]:
        renamed = next((re.sub(old, new, name) for old, new in patterns.items() if re.search(old, name)), name)
        candidates = (renamed, f"{model.base_model_prefix}.{renamed}")
        return next((candidate for candidate in candidates if candidate in parameters), name), None, ""

    return resolve


def _natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]


@dataclass(frozen=True)
class Origin:
    """Where one tensor comes from."""

    parameter: str  # transformers' name of it, or of the stack that it is a part of
    shape: tuple[int, ...]  # of that parameter
    sources: tuple[str, ...]  # the stored tensors that make that parameter; none if the files lack it
    name: str | None  # what to store it as; None if it is computed from its sources, which then stay as they are
    converted: bool = False  # transformers has to compute the parameter
    transposed: bool = False  # as stored under `name`
    expert: tuple[int, bool, slice] | None = None  # its place in the stack, whether that is transposed, and its rows


def origin_of(parameter: str, tensor: Tensor, names: StoredNames) -> Origin:
    sources = tuple(names.sources(parameter))
    return Origin(parameter, tuple(tensor.shape), sources, names.renamed.get(parameter), parameter in names.converted)


def common_module(names: Iterable[str]) -> str:
    """The innermost module that holds all these tensors."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


class LayerTemplate:
    def __init__(self, native: nn.Module, path: str, names: StoredNames, stored: set[str]) -> None:
        self.path, self._native, self._names, self._stored = path, native, names, stored
        renamed = [names.renamed[path + name] for name in native.state_dict() if path + name in names.renamed]
        common = common_module(renamed)
        self.stored_prefix = f"{common}." if len(renamed) > 1 and common else path
        self._stacks = {name: found for name, module in native.named_modules() if (found := stacking_of(module))}

    def new(self, one_expert: bool = False) -> nn.Module:
        """An empty layer. With `one_expert`, a single module stands for all the experts."""
        layer = copy_module(self._native)
        for name, module in list(layer.named_modules()):
            if name in self._stacks:
                stacking, linears = self._stacks[name], self._stored_experts(name)[1]
                experts = [Expert(stacking, linears) for _ in range(1 if one_expert else stacking.count)]
                put(layer, name, expert_list(stacking, experts * (stacking.count // len(experts))))
            elif one_expert and is_expert_list(name, module):
                module._modules = dict.fromkeys(module._modules, module[0])
            elif isinstance(module, Conv1D):
                put(layer, name, empty_linear(len(module.weight), module.nf, bias=True))
        return layer

    def origins(self) -> dict[str, Origin]:
        """The origin of each tensor, by its name within a layer from `new`."""
        origins: dict[str, Origin] = {}
        for name, tensor in self._native.state_dict().items():
            owner, _, leaf = name.rpartition(".")
            origin = origin_of(self.path + name, tensor, self._names)
            if owner in self._stacks:
                origins |= self._expert_origins(owner, leaf, origin)
            else:
                transposed = leaf == "weight" and isinstance(self._native.get_submodule(owner), Conv1D)
                origins[name] = replace(origin, transposed=transposed)
        return origins

    def unknown_stacks(self) -> list[str]:
        """The parameters that look like stacked experts, in a module that we cannot take apart."""
        return [
            name
            for name, parameter in self._native.named_parameters()
            if parameter.dim() == 3
            and min(parameter.shape[1:]) >= 16
            and name.rpartition(".")[0] not in self._stacks
            and not isinstance(self._native.get_submodule(name.rpartition(".")[0]), nn.Conv1d)
        ]

    def _stored_experts(self, path: str) -> tuple[str, list[str]]:
        """The stored path of the experts, and the names of each one's linears."""
        stacking = self._stacks[path]
        conversions = [self._names.converted.get(f"{self.path}{path}.{leaf}") for leaf in (stacking.first, "down_proj")]
        first, down = (conversion and conversion.stacked_linears() for conversion in conversions)
        if first and down:
            return first[0], first[1] + down[1]
        # Stored in stacks, which compressed-tensors has no form for. These are the names that vLLM looks for.
        return self.stored_prefix + path, ["gate_proj", "up_proj", "down_proj"][not stacking.gated :]

    def _expert_origins(self, path: str, leaf: str, stack: Origin) -> dict[str, Origin]:
        stacking: Stacking = self._stacks[path]
        stored_path, (*first, down) = self._stored_experts(path)
        kind = "bias" if leaf.endswith("_bias") else "weight"
        parts: dict[str, Any] = {linear: stacking.rows(part, len(first)) for part, linear in enumerate(first)}
        if leaf.startswith("down_proj"):
            parts = {down: slice(None)}
        transposed, origins = stacking.transposed and kind == "weight", {}
        for linear, rows in parts.items():
            size, *width = stack.shape[:0:-1] if transposed else stack.shape[1:]
            for number in range(stacking.count):
                name = f"{stored_path}.{number}.{linear}.{kind}"
                origin = replace(stack, name=name, expert=(number, transposed, rows))
                if name in self._stored or len(stack.sources) != 1:  # stored apart, or missing
                    shape = (len(range(size)[rows]), *width)
                    origin = Origin(name, shape, (name,) if name in self._stored else (), name)
                origins[f"{path}.{number}.{linear}.{kind}"] = origin
        return origins
