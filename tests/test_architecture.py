"""What each part of the package may import, and that what it imports is installed with it."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions, requires
from importlib.util import resolve_name
from pathlib import Path

import pytest

import xprotonet_nb

PACKAGE = Path(__file__).parents[1] / "xprotonet_nb"
TOOLS = "inference validation probes shortcuts verdicts audit review export records publish model_card"
EDITING = "editing retraining"  # The tools that train
TRAINING = f"training learner {EDITING}"
TOP_LEVEL = "experiments cli commands"
DATA_FILES = "data.files data.table_io data.tables data.nih data.directories data.locate data.loaders pydicom"
FORBIDDEN_IMPORTS = {
    "data": f"model evaluation explain {TOOLS} {TRAINING} {TOP_LEVEL}",
    "model": f"fastai {DATA_FILES} explain {TOOLS} {TRAINING} {TOP_LEVEL}",
    "evaluation": f"model fastai explain {TOOLS} {TRAINING} {TOP_LEVEL}",
    "explain": f"fastai audit {TRAINING} {TOP_LEVEL}",
    **dict.fromkeys(TOOLS.split(), f"fastai learner data.loaders {TOP_LEVEL}"),
    **dict.fromkeys(TRAINING.split(), TOP_LEVEL),
}


def find_imports(path):
    """All that a module imports, even inside a function: libraries, and our modules without the package's name."""
    package, names = ".".join(path.parent.relative_to(PACKAGE.parent).parts), set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names |= {module} | {f"{module}.{alias.name}" for alias in node.names}
    return {name.removeprefix("xprotonet_nb.") for name in names}


IMPORTS = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): find_imports(path) for path in PACKAGE.rglob("*.py")
}


def is_in_packages(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages.split())


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_a_package_has_no_forbidden_import(package):
    modules = {module: names for module, names in IMPORTS.items() if is_in_packages(module, package)}
    assert modules
    violations = {
        f"{module} imports {name}"
        for module, names in modules.items()
        for name in names
        if is_in_packages(name, FORBIDDEN_IMPORTS[package])
    }
    assert not violations


def test_nothing_imports_fastai_indirectly():
    dependents = {name for names in IMPORTS.values() for name in names if is_in_packages(name, "fastai")}
    while added := {module for module, names in IMPORTS.items() if names & dependents} - dependents:
        dependents |= added
    assert "learner" in dependents
    assert not {module for module in dependents if is_in_packages(module, f"model evaluation explain {TOOLS}")}


def test_there_is_no_import_cycle():
    """Imports for types and inside functions count too."""
    graph = {module: names & IMPORTS.keys() - {module} for module, names in IMPORTS.items()}
    assert set(TopologicalSorter(graph).static_order()) == IMPORTS.keys()


def test_the_package_exports_the_names_that_users_need():
    assert all(getattr(xprotonet_nb, name).__name__ == name for name in xprotonet_nb.__all__)
    assert "load_model" in dir(xprotonet_nb) and not hasattr(xprotonet_nb, "absent")


def test_every_library_that_is_imported_is_a_requirement():
    def normalize_name(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    declared = {
        normalize_name(line) for line in requires("xprotonet_nb") if not re.search('extra == "(dev|lab)"', line)
    }
    # Jupyter brings IPython, which is only asked to show a picture there.
    internal = {module.split(".")[0] for module in IMPORTS} | {"xprotonet_nb", "__version__", "IPython"}
    libraries = (
        {name.split(".")[0] for names in IMPORTS.values() for name in names} - internal - sys.stdlib_module_names
    )
    sources = packages_distributions()
    assert "torch" in libraries and "nbdev" not in declared
    assert not {library for library in libraries if not declared & set(map(normalize_name, sources.get(library, [])))}
