"""Finds the hooks that the user's model.py defines without running it, and imports it in a worker."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

from djl_neo.errors import InputError

MODEL_PY = "model.py"
HANDLE = "handle"
# LMI's handlers look for these decorators, and for functions of these names.
_DECORATORS = {"input_formatter", "output_formatter", "prediction_handler", "init_handler"}
_FUNCTIONS = {HANDLE, "model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn"}
_FUNCTIONS |= {"register_adapter", "update_adapter", "unregister_adapter"}


def hooks(home: Path | None) -> frozenset[str]:
    """The names of the hooks that model.py defines or imports, except ours. A formatter goes by its decorator."""
    try:
        return frozenset(_hooks_below(ast.parse((home / MODEL_PY).read_bytes())) if home else ())
    except (OSError, SyntaxError, ValueError):  # the server reports a model.py that cannot be run
        return frozenset()


def has_own_handle(home: Path | None) -> bool:
    return HANDLE in hooks(home)


@cache
def import_model_py(home: Path | None) -> ModuleType | None:
    """Runs model.py once, so that its `handle` and its formatters share its state."""
    if home is None or not (home / MODEL_PY).is_file():
        return None
    spec = importlib.util.spec_from_file_location("djl_neo_users_model", home / MODEL_PY)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{MODEL_PY} cannot be imported ({type(error).__name__}: {error}); mend it") from error
    return module


def users_code(home: Path | None, entry_point: str) -> list[Path]:
    """The Python files that the worker may run: model.py or another entry point, and the modules beside it."""
    if home is None or not any((home / name).is_file() for name in (MODEL_PY, entry_point, f"{entry_point}.py")):
        return []
    packages = [file.parent for file in home.glob("*/__init__.py") if file.parent.name != "djl_neo"]
    return [*home.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]


def _hooks_below(parent: ast.AST) -> Iterator[str]:
    """The hooks in the module's own scope, which includes the bodies of `if` and `try`."""
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield from {node.name} & _FUNCTIONS
                yield from {ast.unparse(each).rpartition(".")[2] for each in node.decorator_list} & _DECORATORS
            case ast.ImportFrom(module=module, names=names):
                yield from {each.asname or each.name for each in names if module != "djl_neo"} & _FUNCTIONS
            case ast.Name(id=name, ctx=ast.Store()):
                yield from {name} & _FUNCTIONS
            case ast.Attribute(attr=mark, ctx=ast.Store()) if mark.startswith("is_"):  # what LMI's decorators set
                yield from {mark.removeprefix("is_")} & _DECORATORS
            case _:
                yield from _hooks_below(node)
