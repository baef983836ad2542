"""What the user's model.py offers, found without running it."""

import ast
from pathlib import Path

MODEL_PY = "model.py"


def has_own_handle(home: Path | None) -> bool:
    """Whether it defines or imports a `handle` other than ours."""
    try:
        statements = ast.parse((home / MODEL_PY).read_bytes()).body if home else []
    except (OSError, SyntaxError, ValueError):  # the server reports a model.py that cannot be run
        return False
    for statement in statements:
        match statement:
            case ast.FunctionDef(name="handle") | ast.AsyncFunctionDef(name="handle"):
                return True
            case ast.Assign(targets=[ast.Name(id="handle")]):
                return True
            case ast.ImportFrom(module=module, names=names) if module != "djl_neo":
                if any((alias.asname or alias.name) == "handle" for alias in names):
                    return True
    return False
