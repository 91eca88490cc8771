"""Imports and includes run one way, as docs/architecture.md draws them."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
from paths import ROOT

import jax_cutlass

PACKAGE, CPP = Path(jax_cutlass.__file__).parent, ROOT / "cpp"

# A part may use only its own files and the parts on later rows.
PYTHON_ORDER = [
    {"__main__"},
    {"_demo", "flax"},
    {"__init__"},
    {"_checkpoint"},
    {"_api"},
    {"_rules"},
    {"_cuda"},
    {"_product"},
    {"_formats", "_activations"},
    {"_core"},
]
CPP_ORDER = [
    {"module"},
    {"ffi"},
    {"persistent", "streamer", "tiled", "adapters"},
    {"mma", "routing", "quantize"},
    {"epilogue_math"},
    {"activation"},
    {"product"},
    {"formats"},
    {"arch"},
    {"common"},
]


def module_file(name):
    path = PACKAGE.joinpath(*name.split(".")[1:])
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.exists()), None)


def imported(file):
    """Wherever the import stands: inside a function, or under TYPE_CHECKING, it would only hide a cycle."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (module_file(name.name) for name in node.names if name.name.startswith("jax_cutlass"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("jax_cutlass"):
            yield from (module_file(f"{node.module}.{name.name}") or module_file(node.module) for name in node.names)


def python_graph():
    return {
        file.relative_to(PACKAGE): {used.relative_to(PACKAGE) for used in imported(file)}
        for file in PACKAGE.rglob("*.py")
    }


def cpp_graph():
    if not CPP.exists():
        pytest.skip("needs the C++ sources")

    def short(path):
        return Path(str(path).removeprefix("kernels/"))

    return {
        short(file.relative_to(CPP)): set(map(short, re.findall(r'#include "((?:kernels|ffi)/.+)"', file.read_text())))
        for file in CPP.rglob("*.*")
    }


def wrong_ways(graph, order):
    def part(path):
        return path.parts[0].split(".")[0]

    rank = {name: row for row, names in enumerate(order) for name in names}
    edges = [(user, used) for user in graph for used in graph[user] if part(user) != part(used)]
    return [f"{user} uses {used}" for user, used in edges if rank[part(user)] >= rank[part(used)]]


@pytest.mark.parametrize(
    ("graph", "order"), [(python_graph, PYTHON_ORDER), (cpp_graph, CPP_ORDER)], ids=["python", "c++"]
)
def test_dependencies_run_one_way(graph, order):
    assert wrong_ways(graph(), order) == []
    assert wrong_ways(graph(), order[::-1])
    graphlib.TopologicalSorter(graph()).prepare()


@pytest.mark.parametrize(
    ("part", "order"),
    [
        ("_checkpoint", [{"saving"}, {"__init__"}, {"schemes"}, {"transfer", "models"}, {"folder"}]),
        ("_rules", [{"accumulate"}, {"sharding"}, {"moe"}, {"products"}]),
    ],
)
def test_a_parts_folders_import_one_way(part, order):
    graph = {
        file.relative_to(part): {one.relative_to(part) for one in used if part in one.parts}
        for file, used in python_graph().items()
        if part in file.parts
    }
    assert wrong_ways(graph, order) == []
    assert wrong_ways(graph, order[::-1])


def test_nothing_imports_jaxs_private_modules():
    assert [
        file.name for file in PACKAGE.rglob("*.py") if re.search(r"(from|import) jax\S*\._src", file.read_text())
    ] == []
