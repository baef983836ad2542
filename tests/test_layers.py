"""The package's layout: who may import whom, and who may know a runtime by name."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from djl_neo.formats.catalog import FORMATS
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.options import Options

ROOT = Path(__file__).parents[1]
# From the top down. Whatever is not listed is a door, above them all.
LAYERS = (
    *(
        "sagemaker",
        "server",
        "pipeline",
        "planning",
        "runtimes",
        "report",
        "settings",
        "evaluate",
        "checkpoint",
        "quantize",
    ),
    *("calibration", "store", "model", "formats", "host", "progress", "logs", "errors", "version"),
)
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): list(
        ast.walk(ast.parse(path.read_bytes()))
    )
    for path in (ROOT / "djl_neo").rglob("*.py")
}


def imports(module):
    """Our own modules that it imports, inside functions and for type checking too."""
    found = set()
    for node in MODULES[module]:
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


def from_the_catalog(module):
    found = (node for node in MODULES[module] if isinstance(node, ast.ImportFrom) and node.module.endswith("catalog"))
    return {alias.name for node in found for alias in node.names}


def package(module):
    return module.removeprefix("djl_neo.").partition(".")[0]


def depth(module):
    return LAYERS.index(package(module)) if package(module) in LAYERS else -1


def test_every_package_has_its_place():
    assert {package(module) for module in MODULES if module.count(".") > 1} <= set(LAYERS)


def test_a_package_imports_only_those_below_it():
    assert [(module, other) for module in MODULES for other in imports(module) if depth(other) < depth(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({module: imports(module) for module in MODULES}).prepare()


def test_only_lmis_handlers_are_imported_by_a_computed_name():
    def mentions(node):
        return {getattr(node, field, None) for field in ("id", "attr", "name")} & {"import_module", "__import__"}

    assert [module for module, nodes in MODULES.items() if any(map(mentions, nodes))] == ["djl_neo.runtimes.runtime"]


def test_only_runtimes_knows_a_runtime_or_its_quantizer_by_name():
    outside = [module for module in MODULES if package(module) != "runtimes"]
    names = {*BACKENDS, *(backend.quantizer.name for backend in BACKENDS.values() if backend.quantizer)}
    naming = {
        module
        for module in outside
        for node in MODULES[module]
        if isinstance(node, ast.Constant) and node.value in names
    }
    assert naming == {"djl_neo.settings.options"}

    folders = tuple(f"djl_neo.runtimes.{name}." for name in BACKENDS)
    reaching = {(module, other) for module in outside for other in imports(module) if f"{other}.".startswith(folders)}
    # These commands generate text, with that runtime.
    assert reaching == {
        (f"djl_neo.{door}", "djl_neo.runtimes.embedded.generate") for door in ("commands", "evaluation", "samples")
    }


def test_settings_stop_at_the_planner():
    """Below it, code reads the plan. Of the pipeline, only the steps that open the user's folders or plan see them."""
    users_options = {"djl_neo.settings.sources", "djl_neo.settings.options"}
    below = (module for module in MODULES if package(module) in ("pipeline", "runtimes"))
    steps = {f"djl_neo.pipeline{name}" for name in ("", ".choice", ".finished", ".user_files")}
    assert {module for module in below if imports(module) & users_options} <= steps


def test_only_formats_and_the_runtimes_rules_test_a_formats_name():
    """Options and methods spell some of the same words, so what counts is a comparison with one."""
    names = {*FORMATS, *(name.upper() for name in FORMATS)}
    testing = {
        module
        for module, nodes in MODULES.items()
        for node in nodes
        if isinstance(node, ast.Compare | ast.MatchValue)
        for part in ast.walk(node)
        if (isinstance(part, ast.Constant) and part.value in names)
        or (isinstance(part, ast.Name) and part.id in names & from_the_catalog(module))
        or (isinstance(part, ast.Attribute) and part.attr in names and getattr(part.value, "id", "") == "catalog")
    }
    assert {module for module in testing if package(module) not in ("formats", "runtimes")} == set()


def test_the_option_offers_every_backend():
    assert set(Options.model_json_schema()["properties"]["runtime"]["enum"]) == {"auto", *BACKENDS}
