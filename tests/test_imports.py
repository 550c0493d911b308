"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A part of the package imports only from those before it. "" is fastfm/__init__.py.
ORDER = [
    *("version", "_keys", "tracing", "reference", "ops", "layers", "models", "compat", "optim"),
    *("distributed", "data", "environment", "training", "estimators", "bench", "cli", "__main__"),
    "",
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("*.py", "*.pyi")
    for path in (ROOT / "fastfm").rglob(pattern)
}


def imported_by(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            wholes = (f"{node.module}.{alias.name}" for alias in node.names)
            names += [name if name in MODULES else node.module for name in wholes]
    return {name for name in names if name in MODULES}


def level(module):
    return ORDER.index(f"{module}.".split(".")[1])


def test_no_import_points_up_or_round():
    graph = {module: imported_by(path) for module, path in MODULES.items()}
    assert [(a, b) for a in graph for b in graph[a] if level(b) > level(a)] == []
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)
