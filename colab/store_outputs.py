"""Runs notebooks, and stores compact outputs in them, so that a reader sees results without running anything.

    python colab/store_outputs.py [NOTEBOOK...]

With no arguments, it runs all. Each runs in an empty folder, and its file changes only if it ran without a warning.
"""

import base64
import copy
import io
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat
from nbformat import NotebookNode
from PIL import Image

HERE = Path(__file__).resolve().parent
MOST_LINES = 40  # of what a cell prints to one stream
TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
PROGRESS_BAR = re.compile(r"━|\d%\|")  # rich's and tqdm's
NATIVE_LOG = re.compile(r"[IWE]\d{4} |\d{4}-\d\d-\d\d [\d:.]+: [IWE] |WARNING: All log messages before absl")
TROUBLE = re.compile(r"Error: |Warning: |Traceback")  # a shell command that fails raises nothing


def store_outputs(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    executed = copy.deepcopy(notebook)
    for cell in executed.cells:
        if "%tensorboard" in cell.source:  # its output is a frame around a server, which a reader does not have
            cell.source = "pass"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        nbclient.NotebookClient(executed, resources={"metadata": {"path": folder}}).execute()
    for cell, result in zip(notebook.cells, executed.cells, strict=True):
        if cell.cell_type == "code":
            cell.execution_count = result.execution_count
            cell.outputs = compact(result.outputs, folder)
            require_presentable(cell.outputs, path)
    nbformat.write(notebook, path)


def compact(outputs: list[NotebookNode], folder: Path) -> list[NotebookNode]:
    kept = []
    for output in joined_streams(outputs):
        if output.output_type == "stream":
            output.text = tidy(output.text, folder)
            if not output.text:
                continue
        elif "<video" in output.data.get("text/html", "") or any("widget" in kind for kind in output.data):
            continue
        elif "image/png" in output.data:
            output.data["image/png"] = with_palette(output.data["image/png"])
        kept.append(output)
    return kept


def joined_streams(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """The kernel sends what is printed in pieces, which may end within a line."""
    joined: list[NotebookNode] = []
    for output in outputs:
        if output.output_type == "stream" and joined and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


def tidy(text: str, folder: Path) -> str:
    text = TERMINAL_CODES.sub("", text).replace(f"{folder}{os.sep}", "")
    lines = [line for line in text.splitlines() if line.strip()]
    lines = [line for line in lines if not (PROGRESS_BAR.search(line) or NATIVE_LOG.match(line))]
    if len(lines) > MOST_LINES and not TROUBLE.search(text):
        half = MOST_LINES // 2
        lines = [*lines[:half], f"... {len(lines) - MOST_LINES} more lines ...", *lines[-half:]]
    return "".join(f"{line}\n" for line in lines)


def with_palette(encoded: str) -> str:
    """A plot has few colours, so a palette shrinks it."""
    content = io.BytesIO()
    Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB").quantize().save(content, "png", optimize=True)
    return base64.b64encode(content.getvalue()).decode()


def require_presentable(outputs: list[NotebookNode], path: Path) -> None:
    places = (Path.home(), HERE.parent, sys.prefix, tempfile.gettempdir())
    for output in outputs:
        text = output.text if output.output_type == "stream" else output.data.get("text/plain", "")
        if TROUBLE.search(text) or any(f"{place}{os.sep}" in text for place in places):
            sys.exit(f"{path} is unchanged, because it printed an error, a warning or a local path:\n{text}")


if __name__ == "__main__":
    for each in list(map(Path, sys.argv[1:])) or sorted(HERE.glob("*.ipynb")):
        start = time.monotonic()
        store_outputs(each)
        print(f"{each.name}: {time.monotonic() - start:.0f} s, {each.stat().st_size // 1000} kB", flush=True)
