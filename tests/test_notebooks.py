"""The notebooks run, and are committed with clean outputs.

`python -m tests.test_notebooks [NOTEBOOK ...]` runs them again and saves their outputs in place.
"""

import ast
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
LARGEST_BYTES = 300_000
MACHINE_PATH = re.compile(r"/(home|tmp|Users|usr|var)/|site-packages|\b[A-Z]:\\\\")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def complaints(notebook):
    """The errors, and whatever went to standard error, as warnings do."""
    return [o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]


def execute(path, folder):
    """Run a notebook in a folder, with this interpreter and this checkout, and return it."""
    # With no folders of kernels to search, "python3" can only be the running interpreter.
    manager = AsyncKernelManager(
        kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[])
    )
    if os.name == "posix":  # sockets in the folder, so that no port is opened
        manager.transport, manager.ip = "ipc", str(Path(folder) / "kernel")
    client = NotebookClient(
        read(path), km=manager, timeout=600, record_timing=False, coalesce_streams=True
    )
    environment = {
        **os.environ,
        "IPYTHONDIR": str(folder),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        "PYTHONPATH": str(ROOT),
    }
    return client.execute(cwd=str(folder), env=environment, cleanup_kc=True)


def test_the_docs_list_every_notebook():
    page = (ROOT / "docs" / "notebooks.md").read_text(encoding="utf-8")
    assert NOTEBOOKS
    assert re.findall(r"\(\.\./notebooks/(.+?)\)", page) == [path.name for path in NOTEBOOKS]


@each_notebook
def test_ends_on_an_assertion(path):
    last = read(path).cells[-1]
    assert last.cell_type == "code"
    assert isinstance(ast.parse(last.source).body[-1], ast.Assert)


@each_notebook
def test_is_committed_with_the_clean_outputs_of_one_whole_run(path):
    notebook = read(path)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    assert not complaints(notebook)
    for output in outputs(notebook):
        output.get("data", {}).pop("image/png", None)  # base64 can spell anything
    assert not MACHINE_PATH.search(nbformat.writes(notebook))
    assert path.stat().st_size < LARGEST_BYTES


@each_notebook
def test_runs_without_warnings(path):
    # The name of pytest's tmp_path can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        assert not complaints(execute(path, folder))


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or NOTEBOOKS:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            nbformat.write(execute(path, folder), path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s")
