"""The import graph of the package, including imports inside functions."""

import ast
import graphlib
from pathlib import Path

import pytest

import paddle_vit

ROOT = Path(paddle_vit.__file__).parent
# A module may import only from its own layer and from earlier ones.
LAYERS = [
    *("errors", "numerics", "threads", "fileio", "progress", "config", "recipes"),
    *("data", "models", "runtime", "pruning", "inference", "plots", "training"),
    *("compression_report", "compression", "inspection_report", "inspection"),
    *("notebook", "cli", "train", "__main__"),
]


def build_import_graph(root):
    """Map each module below `root`, such as "data.split", to the modules that it imports."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
        if path != root / "__init__.py"
    }
    graph = {}
    for module, path in paths.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names += [f"{node.module}.{alias.name}" for alias in node.names]
        own_names = [name.partition(".")[2] for name in names if name.startswith("paddle_vit.")]
        imported = {name if name in paths else name.rpartition(".")[0] for name in own_names}
        graph[module] = imported & paths.keys()
    return graph


def test_imports_have_no_cycle():
    graph = build_import_graph(ROOT)
    assert "data.split" in graph["data.dataset"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_cycle_through_a_function_level_import_is_detected(tmp_path):
    (tmp_path / "first.py").write_text("from paddle_vit.second import value")
    (tmp_path / "second.py").write_text("def load():\n    from paddle_vit import first")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(build_import_graph(tmp_path)).prepare()


def test_no_module_imports_a_later_layer():
    def get_layer(module):
        return LAYERS.index(module.partition(".")[0])

    edges = [(a, b) for a, imported in build_import_graph(ROOT).items() for b in imported]
    assert [(a, b) for a, b in edges if get_layer(b) > get_layer(a)] == []
