import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

from xprotonet_nb.cli import main
from xprotonet_nb.data.phantoms import make_phantoms


def pytest_configure(config):
    """Give the tests an empty cache, which all workers share, and divide the cores between the workers."""
    if hasattr(config, "workerinput"):  # A worker inherits both
        return
    cache = tempfile.TemporaryDirectory(prefix="xprotonet-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ.update(XPROTONET_CACHE=cache.name, XPROTONET_KEY_FILE=f"{cache.name}/key", MPLBACKEND="agg")
    # glibc then reuses the memory of freed tensors, where it would unmap it and take page faults at every step.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 << 20), MALLOC_TRIM_THRESHOLD_=str(1 << 30))
    # From 2.19, httpcore2 raises OverflowError for a timeout of over 24 days, which some environments set for "none".
    if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 3600))
    if workers := config.getoption("numprocesses", None):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        for library in ("OMP", "MKL", "OPENBLAS"):
            os.environ.setdefault(f"{library}_NUM_THREADS", str(max(1, cores // workers)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests on one worker, so that its fixtures are made once. Notebooks share none, and run last."""
    items.sort(key=lambda item: item.path.name == "test_notebooks.py")
    for item in items:
        if item.path.name != "test_notebooks.py":
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # Garbage collections then skip the objects of the imported libraries


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("XPROTONET_TEST_DATA")):
        pytest.skip("XPROTONET_TEST_DATA does not name a directory of real radiographs")
    return Path(directory)


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """The phantoms that the stored models in `format_1` and its like were trained on."""
    return make_phantoms(tmp_path_factory.mktemp("phantoms"), patients=60, size=128)


@pytest.fixture(scope="session")
def phantom_directory(phantoms):
    """The directory of `phantoms`, in NIH's layout."""
    return Path(phantoms.images.path[0]).parents[1]


@pytest.fixture(scope="module")
def cohort():
    """The smaller phantoms that the tests of training use."""
    from training_helpers import create_cohort

    return create_cohort()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory with the phantoms of `cohort`."""
    from training_helpers import create_cohort

    create_cohort(directory := tmp_path_factory.mktemp("data"))
    return directory


@pytest.fixture(scope="session")
def stored_run():
    return Path(__file__).parent / "format_2"


@pytest.fixture(scope="session")
def command():
    """The installed `xprotonet`, for tests that need a process of their own."""
    return str(Path(sys.executable).with_name("xprotonet"))


@pytest.fixture(scope="session")
def trained_run():
    """The directory of a small model that classifies and localizes `phantoms` well. Workers share it, read-only."""
    from xprotonet_nb.experiments.demo import train_small_run

    return train_small_run()[0]


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and give its exit status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
