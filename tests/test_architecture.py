"""Properties of the source that import-linter's layers do not cover."""

import ast
import graphlib
import importlib.util
import sys
from pathlib import Path

import numpy as np
from support import NORMAL_START, normal_loglik

import mlefit as ml

PACKAGE = Path(ml.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def list_imports(name):
    """Yield the modules that module `name` imports, also in functions and for type checking."""
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            children = (f"{base}.{alias.name}" for alias in node.names)
            yield from (child if child in MODULES else base for child in children)


def test_modules_have_no_import_cycle():
    graph = {name: set(list_imports(name)) for name in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_warm_fit_enters_at_most_thirty_modules():
    y, paths = np.random.default_rng(0).normal(size=100), set()
    ml.fit(normal_loglik, NORMAL_START, y)
    sys.setprofile(lambda frame, event, _: paths.add(Path(frame.f_code.co_filename)))
    try:
        ml.fit(normal_loglik, NORMAL_START, y)
    finally:
        sys.setprofile(None)
    entered = sorted(name for name, path in MODULES.items() if path in paths)
    assert 0 < len(entered) <= 30, entered
