import contextlib
import copy
import json
import re
import urllib.request

import psutil
import pytest
from helpers import CHECKOUT

NOTEBOOKS = sorted((CHECKOUT / "colab").glob("*.ipynb"))


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


def test_the_notebooks_install_alike_and_hold_no_output():
    assert len(NOTEBOOKS) == 6 and len({"".join(code_cells(path)[0]["source"]) for path in NOTEBOOKS}) == 1
    assert not any(cell["outputs"] for path in NOTEBOOKS for cell in code_cells(path))


@pytest.fixture
def tensorboards(tmp_path, monkeypatch):
    """Returns the servers that the notebook has started, which would outlive its kernel."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def started():
        return [json.loads(path.read_text()) for path in tmp_path.glob(".tensorboard-info/*.info")]

    yield started
    for server in started():
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(server["pid"]).terminate()


@pytest.mark.full
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_with_each_cell_twice(path, tmp_path, tensorboards):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    budget = "ITERATIONS, STEPS = 2, " + ("820" if "atari" in path.name else "560")  # just past the warm-up
    for cell in notebook.cells:
        cell.source = re.sub(r"ITERATIONS, STEPS = .*", budget, cell.source)
    assert sum(budget in cell.source for cell in notebook.cells) == 1
    notebook.cells = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2)]
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert not re.search(r"Error: |RunWarning|Traceback", printed), printed  # a shell command's failure raises nothing
    assert "\x1b[?25l" not in printed  # an animation, which Jupyter would garble
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4
    if "first_agent" in path.name:
        (server,) = tensorboards()
        with urllib.request.urlopen(f"http://localhost:{server['port']}/data/runs") as answer:
            assert "first/tensorboard" in json.load(answer)
