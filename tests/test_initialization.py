"""Transformers, frozen encoders, checkpoints, parent runs and custom heads."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers

from xprotonet_nb.data import loaders
from xprotonet_nb.data.phantoms import make_phantoms
from xprotonet_nb.experiments.runs import RunSettings, train_run
from xprotonet_nb.inference import load_model
from xprotonet_nb.model import encoder
from xprotonet_nb.model.baselines import GapHead
from xprotonet_nb.model.storage import read_manifest
from xprotonet_nb.training.initialization import create_initialization
from xprotonet_nb.utils import InputError

QUICK_OPTIONS = ["--size", "64", "--max-epochs", "1", "--device", "cpu"]
FROZEN = RunSettings("test_vit", 64, max_epochs=2, pretrained=False, frozen=True)


def train_and_log(cohort, run_directory, settings):
    lines = []
    train_run(cohort, run_directory, settings, device="cpu", say=lines.append)
    return "\n".join(lines)


@pytest.fixture(scope="module")
def parent_run(cohort, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("parent")
    train_and_log(cohort, run_directory, FROZEN)
    return run_directory


def test_transformers_directory_trains_and_run_loads_without_it(cohort, data_directory, cli, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "mlp_ratio": 1, "patch_size": 14}
    encoder_directory = tmp_path / "encoder"
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(encoder_directory)
    preprocessor = {"image_mean": [0.53] * 3, "image_std": [0.26] * 3}
    (encoder_directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    options = "--arch", encoder_directory, *QUICK_OPTIONS, "--set", "depth=8"
    status, output, _ = cli("train", data_directory, *options, "--out", tmp_path / "run")
    assert status == 0 and "2 layers, all frozen" in output and "Training on the CPU" in output
    shutil.rmtree(encoder_directory)

    model, paths = load_model(tmp_path / "run", "cpu"), cohort.images.set_index("image").path
    recipe = model.record["config"]["recipe"]
    assert (recipe["name"], recipe["mean"], recipe["depth"]) == ("default", [0.53] * 3, 8)
    assert str(tmp_path) not in (tmp_path / "run" / "model.json").read_text(encoding="utf-8")
    for row in model.prototypes.itertuples():
        assert model.explain(paths[row.source_image], score_all=True).similarities.flat[row.prototype] > 0.9999
    assert model.network.backbone.shape == (5, 5, 16)


def test_weights_file_is_loaded_or_refused_by_name(data_directory, cli, tmp_path):
    source, weights = timm.create_model("test_resnet"), tmp_path / "custom.pth"
    torch.save(source.state_dict(), weights)
    arguments = "train", data_directory, *QUICK_OPTIONS, "--weights", weights, "--out", tmp_path / "run"
    status, _, errors = cli(*arguments, "--arch", "resnet18")
    assert status == 1 and "custom.pth doesn't" in errors and "conv1.weight" in errors
    assert cli(*arguments, "--arch", "test_resnet")[0] == 0
    model = load_model(tmp_path / "run", "cpu")
    assert torch.equal(model.network.backbone.model.conv1[0].weight, source.conv1[0].weight)
    assert model.record["config"]["weights"] == "custom.pth" and model.record["config"]["recipe"]["name"] == "finetune"


def test_weights_digest_is_independent_of_cpu_kernels(tmp_path, monkeypatch):
    """Loading at another size resamples the position embeddings, whose rounding depends on the CPU."""

    def load_weights(name, seed=0):
        return create_initialization(RunSettings("test_vit", 112, seed=seed, weights=tmp_path / name))

    for name in ("other.pth", "weights.pth"):
        torch.save(timm.create_model("test_vit").state_dict(), tmp_path / name)
    expected, interpolate = load_weights("weights.pth"), F.interpolate
    assert load_weights("other.pth").weights_digest != expected.weights_digest

    monkeypatch.setattr(F, "interpolate", lambda *args, **kwargs: interpolate(*args, **kwargs) + 1e-6)
    actual = load_weights("weights.pth", seed=1)  # Random numbers depend on the CPU too
    assert not actual.encoder.model.pos_embed.equal(expected.encoder.model.pos_embed)
    assert actual.weights_digest == expected.weights_digest


def test_full_cache_does_not_change_training(cohort, parent_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XPROTONET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XPROTONET_CACHE_GB", "0.000001")
    assert "computed in every epoch" in train_and_log(cohort, tmp_path / "run", FROZEN)
    assert len(list((tmp_path / "cache").rglob("features*/*"))) < 3  # Only the group's lock directory
    actual, expected = load_model(tmp_path / "run").saved, load_model(parent_run).saved
    config = actual.record["config"]
    assert config == expected.record["config"]
    assert (config["augment"], config["recipe"]["jitter"], config["recipe"]["dropout"]) == (None, None, 0.3)
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(actual.tensors[name], tensor)


def test_resources_are_logged_before_decoding(cohort, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    lines = []
    monkeypatch.setattr(loaders, "cache_images", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_run(cohort, tmp_path / "run", FROZEN, device="cpu", say=lines.append)
    output = "\n".join(lines)
    assert "Training on the CPU" in output and "Decoded images take" in output and "all features takes" in output


def test_data_without_split_is_recorded_as_fold_0(cohort, parent_run):
    model = load_model(parent_run)
    methods = model.evaluate(cohort).methods
    assert model.record["config"]["fold"] == 0 and "fold 0" in methods and "own split" not in methods
    assert "own split" not in (parent_run / "model.json").read_text(encoding="utf-8")


def test_child_run_excludes_parent_patients_from_tests(cohort, parent_run, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "resolve_weights_source", None)  # Nothing is fetched
    site = make_phantoms(patients=20, size=128, seed=1)
    targets = site.targets[["Mass", "Nodule"]].rename(columns={"Nodule": "Spot"})
    site = replace(site, targets=targets, boxes=site.boxes[:0])
    assert "its prototypes for Mass." in train_and_log(site, tmp_path, RunSettings(start=parent_run, max_epochs=1))

    parent, child = load_model(parent_run), load_model(tmp_path)
    assert child.labels == ["Mass", "Spot"] and child.size == 64
    assert set(child.prototypes.source_patient) <= set(site.patients)
    renamed = replace(cohort, images=cohort.images.assign(patient="x" + cohort.patients))
    expected = parent.evaluate(cohort).images.image
    assert child.evaluate(cohort).images.image.equals(expected)
    assert child.evaluate(renamed).images.image.equals(expected)


def test_child_run_never_validates_on_parent_training_patients(cohort, parent_run, tmp_path):
    settings = RunSettings(start=parent_run, max_epochs=1)
    with pytest.raises(InputError, match="trained on every validation patient"):
        train_and_log(cohort, tmp_path, replace(settings, fold=1))

    parent_split = load_model(parent_run).record["split"]
    is_valid = cohort.images.patient.isin([*parent_split["test"], *parent_split["train"][:5]])
    split_cohort = replace(cohort, images=cohort.images.assign(split=np.where(is_valid, "valid", "train")))
    assert "move to training" in train_and_log(split_cohort, tmp_path, settings)
    split = load_model(tmp_path).record["split"]
    assert split["valid"] == parent_split["test"] and set(parent_split["train"]) <= set(split["train"])


def test_child_run_resizes_a_transformer_and_refuses_another_head_shape(parent_run):
    assert create_initialization(RunSettings(start=parent_run)).encoder.shape[:2] == (4, 4)
    assert create_initialization(RunSettings(start=parent_run, size=128)).encoder.shape[:2] == (8, 8)
    with pytest.raises(InputError, match="per_label=5 would have no effect"):
        create_initialization(RunSettings(start=parent_run, changes={"per_label": 5}))


def test_settings_accept_a_head_subclass(cohort, tmp_path):
    class CustomHead(GapHead):
        pass

    settings = replace(FROZEN, head=CustomHead, max_epochs=1)
    train_and_log(cohort, tmp_path, settings)
    assert read_manifest(tmp_path)["record"]["config"]["head"] == "CustomHead"
    methods = load_model(tmp_path, head=CustomHead).evaluate(cohort).methods
    assert "CustomHead head" in methods and "cluster" in methods and "occurrence" not in methods
    train_run(cohort, tmp_path, settings, resume=True, say=lambda line: None)


def test_untrained_model_reports_its_shortcomings(cohort, tmp_path):
    coin = np.random.default_rng(0).random(len(cohort)) < 0.5
    cohort = replace(cohort, targets=cohort.targets.assign(Coin=coin.astype(np.float32)))
    output = train_and_log(cohort, tmp_path, replace(FROZEN, changes={"rates": "0, 0"}))
    assert "maps are flat for" in output and "chance" in output
    assert "chance" in load_model(tmp_path).calibration.caveats["Coin"]
