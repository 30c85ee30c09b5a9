"""One case for each notebook, through nbdev's own runner, and checks of what they store."""

import gc
import json
import multiprocessing
import os
import re
import sys
from pathlib import Path

import pytest
from nbdev.test import test_nb as run_notebook

NBS = Path(__file__).parents[1] / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)

# Each notebook gets a new process. On Linux it is forked from one that has the slow libraries, and none of our modules.
processes = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
multiprocessing.set_forkserver_preload(
    [
        "nbdev.test",
        "pytest",
        "hypothesis.extra.numpy",
        "timm",
        "fastai.callback.all",
        "accelerate",
        "onnx",
        "seaborn",
        "pydicom",
        "openpyxl",
    ]
)


def read_cells(path, kind=None):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if kind in (None, cell["cell_type"])]


def run_and_exit(path, flags):
    gc.freeze()  # Garbage collections then skip the objects of the preloaded libraries
    passed, _ = run_notebook(path, skip_flags=["slow", "gpu"], force_flags=flags)
    sys.exit(0 if passed else 1)


def run_in_process(path):
    process = processes.Process(target=run_and_exit, args=(path, os.environ.get("XPROTONET_TEST_FLAGS", "").split()))
    process.start()
    process.join()
    return process.exitcode == 0


def estimate_cost(path):
    """Rank the tutorials first, and then the notebooks that train, so that the workers end on short ones."""
    code = "".join("".join(cell["source"]) for cell in read_cells(path, "code"))
    return path.parent.name == "tutorials", len(re.findall(r"phantom_model\(|train_run\(|\.fit", code))


@pytest.mark.parametrize(
    "path", sorted(NOTEBOOKS, key=estimate_cost, reverse=True), ids=lambda path: path.relative_to(NBS).as_posix()
)
def test_notebook_runs(path):
    assert run_in_process(path)


def test_run_notebook_reports_failed_assertion(tmp_path):
    notebook = json.loads(NOTEBOOKS[0].read_bytes())
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "outputs": [], "execution_count": None}
    for source, expected in (("assert True", True), ("assert False", False)):
        (path := tmp_path / "one.ipynb").write_text(json.dumps(notebook | {"cells": [cell | {"source": source}]}))
        assert run_in_process(path) == expected


def test_stored_outputs_hold_no_warning_progress_bar_or_local_path():
    noise = re.compile(r"site-packages|/(tmp|root|home|Users)/|environ\{|Warning:|\\r|<progress|\"stderr\"")
    for path in NOTEBOOKS:
        for output in (output for cell in read_cells(path) for output in cell.get("outputs", [])):
            texts = {kind: text for kind, text in output.pop("data", {}).items() if not kind.startswith("image/")}
            assert not noise.search(json.dumps([output, texts])), path


def test_the_tutorials_run_without_flags():
    """A tutorial may end on a slow aside, but most of it is its main path."""
    for path in (NBS / "tutorials").glob("*.ipynb"):
        slow = [
            bool(re.search(r"(?m)^#\| *(slow|eval: *false)", "".join(cell["source"])))
            for cell in read_cells(path, "code")
        ]
        assert sum(slow) <= len(slow) / 4, path
