"""Two gloo processes on this machine, against one."""

import shutil
import socket
import subprocess
import sys

import distributed_worker
import pandas as pd
import pytest
import torch

from xprotonet_nb.model.storage import read_manifest
from xprotonet_nb.outputs import CHECKPOINT, MANIFEST

TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
ACCELERATE = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
TINY_OPTIONS = "--arch test_resnet --size 64 --bs 16 --no-pretrained --recipe paper --max-epochs 4 --device cpu"


def run_module(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, check=False, timeout=300)


def read_epochs(run_directory):
    return pd.read_csv(run_directory / "history.csv").dropna(subset="class")


@pytest.fixture(scope="module", autouse=True)
def use_float32_and_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XPROTONET_FLOAT32", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        yield


@pytest.fixture(scope="module")
def train_arguments(data_directory):
    return ["train", data_directory, *TINY_OPTIONS.split()]


@pytest.fixture(scope="module")
def worker_directory(train_arguments, tmp_path_factory):
    """What `distributed_worker.py` writes in two processes. They are started once, as their imports are slow."""
    directory = tmp_path_factory.mktemp("workers")
    result = run_module(*TORCHRUN, distributed_worker.__file__, directory, *train_arguments)
    assert (directory / "killed" / CHECKPOINT).exists() and not (directory / "killed" / MANIFEST).exists(), (
        result.stderr
    )
    assert result.stdout.count("Saved the model") == 1
    return directory


def test_two_processes_give_the_loss_gradients_and_push_of_one(worker_directory):
    results = torch.load(worker_directory / "cases.pt")
    for case, options in distributed_worker.CASES.items():
        one, two = distributed_worker.run_case(**options), results[case]
        assert one.keys() == two.keys() and ("backbone.model.conv1.weight" in one) == (case == "paper")
        assert torch.equal(one.pop("sources"), two["sources"])
        assert one["loss"].item() == pytest.approx(two["loss"].item(), rel=1e-5)
        for name, expected in one.items():
            assert (two[name] - expected).norm() <= 0.01 * expected.norm() + 1e-5, (case, name)


def test_killed_run_resumes_to_same_model_under_accelerate(worker_directory, train_arguments, command, tmp_path):
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        launcher = *ACCELERATE, f"--main_process_port={free_socket.getsockname()[1]}", "--no_python"
    run_directory = shutil.copytree(worker_directory / "killed", tmp_path / "run")
    result = run_module(*launcher, command, *train_arguments, "--out", run_directory, "--resume")
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    assert result.stdout.count("Saved the model") == result.stdout.count("map peak") == 1
    assert read_epochs(run_directory).phase.tolist() == ["warm-up", "joint", "joint", "joint"]
    assert read_manifest(run_directory)["tensors"] == read_manifest(worker_directory / "uninterrupted")["tensors"]


def test_killed_run_resumes_in_one_process(worker_directory, train_arguments, cli, tmp_path):
    run_directory = shutil.copytree(worker_directory / "killed", tmp_path / "run")
    assert cli(*train_arguments, "--out", run_directory, "--resume")[0] == 0
    expected = read_epochs(worker_directory / "uninterrupted")["class"].tolist()
    assert read_epochs(run_directory)["class"].tolist() == pytest.approx(expected, rel=0.01)


def test_other_commands_refuse_a_launcher(cli, stored_run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, _, errors = cli("predict", stored_run, "scan.png")
    assert status == 1 and "Only train" in errors
