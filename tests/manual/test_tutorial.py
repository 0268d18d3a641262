"""The tutorial runs in a Jupyter kernel, and the outputs that the manual shows are sound."""

import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

TESTS = Path(__file__).parents[1]
TUTORIAL = TESTS.parent / "docs" / "tutorial.ipynb"
CAPS = f"""
import sys
sys.path.insert(0, {str(TESTS)!r})
from manual.caps import capped
caps = capped()
caps.__enter__()
"""


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


def test_tutorial_runs_in_a_kernel(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # not the user's own profile or kernels
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(TUTORIAL, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(CAPS))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()

    cells = code_cells(notebook)
    for cell in cells:
        assert bool(shown(cell, "image/png")) == ("jm.plots." in cell.source)
    html = "".join(text for cell in cells for text in shown(cell, "text/html"))
    for part in ("Cohort of 120 subjects", "hidden: sensitivity 0.75", "<progress"):
        assert part in html


def test_stored_outputs_are_clean_and_in_order():
    notebook = nbformat.read(TUTORIAL, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for cell in cells:
        assert "error" not in [output.output_type for output in cell.outputs]
        texts = [output.get("text", "") for output in cell.outputs] + shown(cell, "text/plain")
        assert not re.search(r"Warning|(?<!\w)/\w+/|[A-Z]:\\", "".join(texts))
    assert TUTORIAL.stat().st_size < 600_000
