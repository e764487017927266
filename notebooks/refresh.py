"""Run the notebooks on the real data, and store their outputs in them.

    python notebooks/refresh.py --photos DIRECTORY [NAME...]

Each runs in an empty directory, so nothing is resumed. Progress lines and bars are not stored.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parent
MAX_BYTES = 1_500_000


def is_progress(output):
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return is_widget or output.get("name") == "stderr"


def refresh_notebook(path, photos):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as temporary_directory:
        Path(temporary_directory, "photos").symlink_to(photos.resolve())
        settings = {"record_timing": False, "store_widget_state": False}
        NotebookClient(
            notebook, resources={"metadata": {"path": temporary_directory}}, **settings
        ).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not is_progress(output)]
    text = nbformat.writes(notebook) + "\n"
    local = (
        temporary_directory,
        str(Path.home()),
        str(photos.resolve()),
        str(NOTEBOOK_DIRECTORY.resolve().parent),
    )
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    for forbidden in (*local, "This is NOT", "is left out:"):
        if forbidden in outputs:
            raise SystemExit(f"{path.name} was not stored: its outputs contain {forbidden!r}")
    if len(text.encode()) > MAX_BYTES:
        raise SystemExit(f"{path.name} was not stored: it is over {MAX_BYTES:,} bytes")
    path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="for own_photos.ipynb")
    parser.add_argument("names", nargs="*", help="default: all")
    options = parser.parse_args()
    for path in sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")):
        if not options.names or path.stem in options.names:
            started = time.perf_counter()
            refresh_notebook(path, options.photos)
            print(f"{path.name}: {time.perf_counter() - started:.0f} s", flush=True)
