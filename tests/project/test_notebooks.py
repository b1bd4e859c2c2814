import copy
import json
import re

import pytest
from helpers import CHECKOUT

NOTEBOOKS = sorted((CHECKOUT / "colab").glob("*.ipynb"))
# A last cell, because the server ends with the kernel.
TENSORBOARD_SHOWS_THE_RUN = """
import json, time, urllib.request, tensorboard.manager
(server,) = tensorboard.manager.get_all()
time.sleep(6)  # it looks for new runs every 5 seconds
assert "first/tensorboard" in json.load(urllib.request.urlopen(f"http://localhost:{server.port}/data/runs"))
"""


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


def test_the_notebooks_install_alike():
    assert len(NOTEBOOKS) == 7 and len({"".join(code_cells(path)[0]["source"]) for path in NOTEBOOKS}) == 1


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_holds_the_outputs_of_one_clean_run(path):
    cells = code_cells(path)
    outputs = [output for cell in cells for output in cell["outputs"]]
    printed = "".join("".join(output.get("text", "")) for output in outputs)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not cells[0]["outputs"] and "error" not in [output["output_type"] for output in outputs]
    assert not re.search(r"Error: |Warning: |Traceback|\x1b|/(tmp|home|root)/", printed), printed
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
    assert path.stat().st_size < 500_000


@pytest.mark.full
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_with_each_cell_twice(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    steps = {"2_atari": 2016, "7_chat_model": 16}.get(path.stem, 560)  # just past the warm-up
    budget = f"ITERATIONS, STEPS = 2, {steps}"
    for cell in notebook.cells:
        cell.source = re.sub(r"ITERATIONS, STEPS = .*", budget, cell.source)
    assert sum(budget in cell.source for cell in notebook.cells) == 1
    notebook.cells = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2)]
    if "first_agent" in path.name:
        monkeypatch.setenv("TMPDIR", str(tmp_path))  # where TensorBoard lists its servers
        notebook.cells.append(nbformat.v4.new_code_cell(TENSORBOARD_SHOWS_THE_RUN))
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert not re.search(r"Error: |RunWarning|Traceback", printed), printed  # a shell command's failure raises nothing
    assert "\x1b[?25l" not in printed  # an animation, which Jupyter would garble
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4
