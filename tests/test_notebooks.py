from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import paddle_vit as pv
from paddle_vit.notebook import run_folder

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
SMALL_SETTINGS = {
    "vit_cifar100": (
        "CHANGES = dict(limit=32, epochs=2, num_layers=1, hidden=48)\n"
        "TRIAL = dict(limit=16, epochs=1)"
    ),
    "pruning": "IMAGES, SPARSITIES = 20, [0.5]",
    "vit_vs_resnet": "SIZES, STEPS, PHOTOS, PRETRAINED = [10], 1, 10, 'shipped'",
    "own_photos": "PRETRAINED = 'shipped'",
}
OFFLINE_SETUP = """
import pathlib
pathlib.Path.home = pathlib.Path.cwd
from paddle_vit import notebook
from paddle_vit.data.download import DownloadError

def load_offline(name, glyphs=notebook.load_dataset("glyphs").limited(40)):
    if name != "glyphs":
        raise DownloadError("no network")
    return glyphs

notebook.load_dataset = load_offline
"""


@pytest.mark.parametrize("name", SMALL_SETTINGS)
def test_notebook_runs_offline_with_small_settings(tmp_path, name):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    first, *rest = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    repeated = [source for source in rest if "resume=True" in source]  # rerun training cells
    sources = [OFFLINE_SETUP, first, SMALL_SETTINGS[name], *rest, *repeated]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources]
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.outputs]
    assert any("This is NOT" in data.get("text/html", "") for data in outputs)
    assert any("image/png" in data for data in outputs)


def test_run_directory_name_matches_release_0_3_0():
    split = pv.Split(np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3), [0, 1, 0, 1])
    data = pv.Data(split, split, ("a", "b"), "tiny")
    assert run_folder(pv.get_recipe("fast", lr=0.01), data) == Path(
        "checkpoints/fast-tiny-9dd39ce0"
    )
