"""Resuming after kills, interruptions and full disks, for single runs, folds and older checkpoints."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from xprotonet_nb.data.cache import cache_images
from xprotonet_nb.data.images import read_squares
from xprotonet_nb.data.tables import read_data
from xprotonet_nb.experiments.runs import RunSettings, train_run
from xprotonet_nb.model.legacy_config import migrate_config
from xprotonet_nb.model.storage import read_manifest
from xprotonet_nb.outputs import CHECKPOINT, MANIFEST
from xprotonet_nb.training import initialization, schedule
from xprotonet_nb.training.checkpoint import read_checkpoint
from xprotonet_nb.training.config import RunConfig
from xprotonet_nb.training.losses import BatchContext
from xprotonet_nb.training.recipes import Recipe
from xprotonet_nb.utils import InputError
from xprotonet_nb.validation import evaluate_run

TESTS = Path(__file__).parent
# Two cycles: one epoch of warm-up, then joint phases that stall at once.
SETTINGS = RunSettings("test_resnet", 64, 16, recipe=Recipe(warmup_epochs=1, patience=2, min_gain=1), pretrained=False)
TINY_OPTIONS = ["--arch", "test_resnet", "--size", "64", "--no-pretrained", "--max-epochs", "4", "--device", "cpu"]


def train(cohort, run_directory, settings=SETTINGS, **options):
    train_run(cohort, run_directory, settings, device="cpu", say=lambda line: None, **options)
    return read_manifest(run_directory)["tensors"]  # The file name holds the digest of every weight


@pytest.fixture(scope="module")
def cohort(data_directory):
    return read_data(data_directory)  # As the command reads them


@pytest.fixture(scope="module")
def uninterrupted(cohort, tmp_path_factory):
    return train(cohort, tmp_path_factory.mktemp("uninterrupted"))


def fail_on_call(monkeypatch, module, name, call_number, error):
    original, calls = getattr(module, name), []

    def count_calls(*args, **kwargs):
        calls.append(None)
        if len(calls) == call_number:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(module, name, count_calls)


def test_interrupts_in_every_phase_resume_to_same_model(cohort, uninterrupted, tmp_path, monkeypatch):
    interrupts = [  # Calls count from the last resume. The last item is the checkpoint's number of epochs and pushes.
        (BatchContext, "compute_map_losses", 3, None),  # In warm-up
        (BatchContext, "compute_map_losses", 14, (2, 0)),  # In the second joint epoch
        (schedule, "push_prototypes", 1, (3, 0)),
        (schedule, "fit_last_layer", 2, (5, 1)),
        (schedule, "prune_prototypes", 1, (6, 2)),
    ]
    for module, name, call_number, expected_position in interrupts:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            fail_on_call(patch, module, name, call_number, KeyboardInterrupt)
            train(cohort, tmp_path, resume=True)
        if expected_position:
            position = read_checkpoint(tmp_path / CHECKPOINT).state["plan"]
            assert (position["epochs"], position["cycle"]) == expected_position
    assert train(cohort, tmp_path, resume=True) == uninterrupted
    assert not (tmp_path / CHECKPOINT).exists()


def test_full_disk_keeps_last_checkpoint_and_only_same_config_resumes(cohort, uninterrupted, tmp_path, monkeypatch):
    fail_on_call(monkeypatch, os, "fsync", 3, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match=r"No space left on device.*checkpoint"):
        train(cohort, tmp_path)
    content = (tmp_path / CHECKPOINT).read_bytes()

    with pytest.raises(InputError, match="unfinished run"):
        train(cohort, tmp_path)
    with pytest.raises(InputError, match=r"^Can't resume .*: bs was 16, not 8"):
        train(cohort, tmp_path, replace(SETTINGS, bs=8), resume=True)
    with pytest.raises(InputError, match="images, labels or split differ"):
        train(cohort.subset(slice(1, None)), tmp_path, resume=True)
    assert (tmp_path / CHECKPOINT).read_bytes() == content
    assert train(cohort, tmp_path, resume=True) == uninterrupted


def test_kill_9_loses_at_most_an_epoch(data_directory, command, cli, tmp_path):
    arguments = ["train", str(data_directory), *TINY_OPTIONS, "--out"]
    with subprocess.Popen([command, *arguments, tmp_path / "killed"], stdout=subprocess.PIPE, text=True) as process:
        epoch_line = next(line for line in process.stdout if " joint " in line)
        psutil.Process(process.pid).suspend()
        status, _, errors = cli(*arguments, tmp_path / "killed", "--resume")
        process.kill()
    assert status == 1 and "Another process is writing" in errors

    status, output, _ = cli(*arguments, tmp_path / "killed", "--resume")
    assert status == 0 and epoch_line in output  # Its time and losses come from the checkpoint
    assert cli(*arguments, tmp_path / "uninterrupted")[0] == 0
    assert read_manifest(tmp_path / "killed")["tensors"] == read_manifest(tmp_path / "uninterrupted")["tensors"]


def train_until(cohort, run_directory, settings, fold, **options):
    """Interrupt a cross-validation after the first epoch of `fold`."""

    def interrupt(line):
        if " joint " in line and (run_directory / f"fold{fold}" / CHECKPOINT).exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_run(cohort, run_directory, settings, device="cpu", say=interrupt, **options)


def test_folds_share_one_config_through_resume_and_overwrite(cohort, cli, data_directory, tmp_path):
    run_directory = tmp_path / "cv"
    settings = RunSettings(
        "test_vit", 64, bs=16, fold="all", max_epochs=2, seed=1, pretrained=False, frozen=True, changes={"per_label": 1}
    )
    train_until(cohort, run_directory, settings, fold=3)
    groups = read_checkpoint(run_directory / "fold3" / CHECKPOINT).tensors
    assert not any(name.startswith("backbone") for group in groups.values() for name in group)

    arguments = "train", data_directory, "--fold", "all", "--device", "cpu", "--out", run_directory
    assert "holds folds already" in cli(*arguments)[2]
    assert "seed was 1, not 0" in cli(*arguments, "--resume", "--seed", "0")[2]
    status, output, errors = cli(*arguments, "--resume")
    assert status == 0 and "fold0 is finished already" in output, errors
    records = [read_manifest(run_directory / f"fold{fold}")["record"] for fold in range(5)]
    assert sorted(np.concatenate([record["split"]["test"] for record in records])) == sorted(set(cohort.patients))
    split_fields = dict.fromkeys(["fold", "data_fingerprint", "box_count"])
    for record in records:
        assert record["config"] | split_fields == records[0]["config"] | split_fields
    assert "5-fold cross-validation" in evaluate_run(run_directory, cohort).methods

    old_run = shutil.copytree(run_directory, tmp_path / "old")
    train_until(cohort, run_directory, replace(settings, head="blackbox", changes={}), fold=1, overwrite=True)
    assert [path.parent.name for path in run_directory.glob(f"*/{MANIFEST}")] == ["fold0"]
    assert read_manifest(run_directory / "fold0")["record"]["config"]["head"] == "blackbox"

    shutil.copytree(run_directory / "fold0", old_run / "fold0", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"not one cross-validation.*head was occurrence, not blackbox"):
        evaluate_run(old_run, cohort)
    with pytest.raises(InputError, match="not one cross-validation"):
        train_run(cohort, old_run, {"fold": "all"}, resume=True, say=lambda line: None)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("format_2_unfinished", RunSettings("test_efficientnet", 64, pretrained=False), {"hidden": 16, "cut": -1}),
        ("format_3_unfinished_frozen", {"frozen": True, "changes": {"patience": 5}}, {"shared": 16, "jitter": None}),
    ],
)
def test_older_checkpoint_resumes_with_its_own_recipe(phantoms, tmp_path, monkeypatch, name, settings, expected):
    run_directory = shutil.copytree(TESTS / name, tmp_path / "run")
    checkpoint = read_checkpoint(run_directory / CHECKPOINT)
    fingerprint = checkpoint.config.data_fingerprint  # Phantoms can differ in their last bit between machines
    monkeypatch.setattr(initialization, "_compute_fingerprint", lambda *arguments: fingerprint)
    train(phantoms, run_directory, settings, resume=True)
    assert expected.items() <= read_manifest(run_directory)["record"]["config"]["recipe"].items()
    epochs = pd.read_csv(run_directory / "history.csv").dropna(subset="class")
    assert epochs.epoch.tolist() == [1, 2, 3, 4] and epochs["class"].iloc[-1] < epochs["class"].iloc[1]
    assert epochs["class"][:2].tolist() == pytest.approx([row["class"] for row in checkpoint.state["history"]])


def test_finished_run_with_removed_losses_is_left_as_it_is(phantoms, tmp_path, monkeypatch):
    run_directory, lines = shutil.copytree(TESTS / "format_3", tmp_path / "run"), []
    config = read_manifest(run_directory)["record"]["config"]
    assert config["loss_terms"]
    monkeypatch.setattr(initialization, "_compute_fingerprint", lambda *arguments: config["data_fingerprint"])
    train_run(phantoms, run_directory, resume=True, device="cpu", say=lines.append)
    assert lines[-1].endswith("is finished already.")
    assert (run_directory / MANIFEST).read_bytes() == (TESTS / "format_3" / MANIFEST).read_bytes()


def test_folds_with_removed_losses_are_refused_before_decoding(phantoms, tmp_path):
    shutil.copytree(TESTS / "format_3", tmp_path / "fold0")
    lines = []
    with pytest.raises(InputError, match=r"finished folds were trained with the .*overlap loss.*overwrite=True"):
        train_run(phantoms, tmp_path, {"fold": "all"}, resume=True, say=lines.append)
    assert not lines and not (tmp_path / "fold1").exists()


def test_default_recipe_of_format_1_is_the_paper_recipe():
    settings = json.loads((TESTS / "format_1" / MANIFEST).read_bytes())["record"]["settings"]
    recipe = RunConfig.from_dict(migrate_config(settings | {"recipe": "default"})).recipe
    expected = Recipe(hidden=32, depth=16, rates=(5e-3, 2e-3), warmup_epochs=0, patience=30, max_epochs=25)
    assert replace(recipe, mean=None, std=None) == replace(expected, arch="test_efficientnet", size=128)


def test_image_cache_survives_kill_and_is_shared(cohort, tmp_path, monkeypatch):
    monkeypatch.setenv("XPROTONET_CACHE", str(tmp_path))
    paths = cohort.images.path.tolist()
    program = "import sys, xprotonet_nb.data.cache as c; c.cache_images(sys.argv[1:], 700)"
    first, second = (subprocess.Popen([sys.executable, "-c", program, *paths]) for _ in range(2))
    while first.poll() is None and len(list(tmp_path.glob("*/images-*/[!.]*"))) < 20:
        time.sleep(0.005)
    first.kill()
    second.kill()
    assert first.wait() != 0, "The process ended before it could be killed"
    second.wait()

    with subprocess.Popen([sys.executable, "-c", program, *paths[::-1]]) as concurrent:
        cache = cache_images(paths, 700)
    assert concurrent.returncode == 0
    for index, image in enumerate(read_squares(paths, 700)):
        assert np.array_equal(cache[index], image.pixels)
