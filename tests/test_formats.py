"""Each `format_N*/` is a tiny model of format N, trained on phantoms. Never regenerate one: every release must open it.

`format_3_transformers_*` were written under those versions of transformers. The graphs of the first were traced from
another, untrained network, as 0.3.0 could do; its expected scores are PyTorch's.
"""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

from xprotonet_nb.data.images import read_image
from xprotonet_nb.data.loaders import cxr_dataloaders
from xprotonet_nb.editing import edit_model
from xprotonet_nb.inference import load_model
from xprotonet_nb.learner import xprotonet_learner
from xprotonet_nb.model.heads import OccurrenceHead
from xprotonet_nb.model.network import XProtoNet
from xprotonet_nb.model.onnx_backend import run_network
from xprotonet_nb.model.storage import FORMAT, SavedModel, read_manifest, read_model, write_model
from xprotonet_nb.training.config import RunConfig
from xprotonet_nb.utils import InputError

TESTS = Path(__file__).parent
FORMATS = range(1, FORMAT + 1)


def assert_expected_scores(model, name):
    expected = pd.read_csv(TESTS / f"{name}_expected" / "scores.csv", index_col="image")
    scores = model.predict([TESTS / "format_1_expected" / image for image in expected.index], score_all=True)
    assert scores.columns.tolist() == expected.columns.tolist()
    assert scores.attrs["calibrated"] == (name != "format_1")
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def rename_patients(cohort):
    return replace(cohort, images=cohort.images.assign(patient="x" + cohort.images.patient))


def copy_with_architecture(name, directory, **changes):
    run = shutil.copytree(TESTS / name, directory / "run")
    manifest = json.loads((run / "model.json").read_bytes())
    manifest["architecture"] |= changes
    (run / "model.json").write_text(json.dumps(manifest), encoding="utf-8")
    return run


@pytest.mark.parametrize("version", FORMATS)
def test_stored_model_keeps_scores_prototypes_and_record(version):
    model = load_model(TESTS / f"format_{version}", "cpu")
    assert_expected_scores(model, f"format_{version}")
    prototypes = pd.read_csv(TESTS / f"format_{version}_expected" / "prototypes.csv", dtype={"source_patient": str})
    pd.testing.assert_frame_equal(model.prototypes, prototypes, atol=1e-6)
    assert all(model.gallery.view(prototype_id).heat().max() == 1 for prototype_id in prototypes.prototype)
    assert RunConfig.from_dict(model.record["config"]).recipe.per_label == 3 and model.record["split"]["test"]
    assert not {"settings", "recipe"} & model.record.keys()


def test_format_3_keeps_graphs_ood_detector_notes_and_hashes(phantoms):
    model = load_model(TESTS / "format_3", "cpu")
    image = read_image(phantoms.images.path[0])
    with patch("xprotonet_nb.model.storage.create_graphs", None):
        scores = model.predict([image, 1 - image])
    assert list(scores.attrs["withheld"]) == ["image 1"] and scores.notna().all(axis=1).tolist() == [True, False]
    assert list(scores.attrs["caveats"]) == ["Mass", "Nodule"]
    assert [note["name"] for note in model.saved.notes.values()] == ["wide heart"]
    assert (model.parts(rename_patients(phantoms))[model.parts(phantoms) == "train"] == "train").all()


@pytest.mark.parametrize(("version", "has_valid_graphs"), [("5_0", False), ("5_27", True)])
def test_transformers_run_opens_under_installed_version(version, has_valid_graphs, tmp_path):
    pytest.importorskip("transformers")
    name = f"format_3_transformers_{version}"
    model = load_model(TESTS / name, "cpu")
    assert bool(model.saved.graphs) == has_valid_graphs
    assert_expected_scores(model, name)

    network = model.saved.create_network()
    write_model(replace(model.saved, tensors=SavedModel.from_network(network, {}, {}).tensors), tmp_path / "run")
    resaved = load_model(tmp_path / "run", "cpu")
    assert resaved.saved.graphs
    assert_expected_scores(resaved, name)
    stored = safetensors.numpy.load_file(tmp_path / "run" / read_manifest(tmp_path / "run")["tensors"])
    hub_name = "network.backbone.model.encoder.layer.0.attention.attention.query.weight"
    assert {hub_name, "network.head.background_vector"} < stored.keys()


@pytest.mark.parametrize("version", FORMATS)
def test_reordered_labels_are_refused(version, tmp_path):
    run = copy_with_architecture(f"format_{version}", tmp_path, labels=["Nodule", "Mass", "Effusion", "Cardiomegaly"])
    with pytest.raises(InputError, match=rf"{re.escape(str(run))} is damaged: architecture\.labels"):
        load_model(run)


@pytest.mark.parametrize("version", FORMATS[2:])
@pytest.mark.parametrize("changes", [{"mean": [0.3] * 3}, {"size": 96}, {"head": "gap"}, {"cut": -2}])
def test_changed_architecture_is_refused(version, changes, tmp_path):
    with pytest.raises(InputError, match=r"is damaged: .*architecture"):
        load_model(copy_with_architecture(f"format_{version}", tmp_path, **changes))


def test_format_1_reports_raw_scores_in_every_output(cli, phantoms, tmp_path):
    run, image = TESTS / "format_1", phantoms.images.path[0]
    assert "raw scores" in cli("predict", run, image)[2]
    assert "raw scores" in cli("evaluate", run, Path(image).parents[1])[1]
    (page,) = load_model(run).write_reports(image, tmp_path)
    report = json.loads(page.with_suffix(".json").read_text(encoding="utf-8"))
    assert "Raw score" in page.read_text(encoding="utf-8") and "Threshold" not in page.read_text(encoding="utf-8")
    assert not report["calibrated"] and report["findings"][0]["call"] is None


def test_format_1_gains_calibration_when_edited(phantoms, tmp_path):
    model = load_model(TESTS / "format_1")
    edit_model(model, phantoms, tmp_path / "edited", drop=model.prototypes.prototype[:1])
    assert load_model(tmp_path / "edited").predict(phantoms.images.path[0]).attrs["calibrated"]


@pytest.mark.parametrize("version", [1, 2])
def test_older_model_is_unchanged_when_saved_again(version, phantoms, tmp_path):
    older = load_model(TESTS / f"format_{version}", "cpu")
    write_model(older.saved, tmp_path / "run")
    resaved, paths = load_model(tmp_path / "run", "cpu"), phantoms.images.path[:3].tolist()
    assert read_manifest(tmp_path / "run")["format"] == FORMAT and resaved.record == older.record
    assert resaved.predict(paths).equals(older.predict(paths)) and resaved.prototypes.equals(older.prototypes)
    roles = older.parts(phantoms)
    assert np.array_equal(resaved.parts(phantoms), roles)
    is_known = resaved.parts(rename_patients(phantoms)) != ""  # By pixels, which can differ in the last bit by machine
    assert is_known[roles == "train"].mean() > 0.5 and not is_known[roles == "test"].any()


def test_saving_untrained_network_first_does_not_change_trained_scores(tmp_path):
    trained = read_model(TESTS / "format_3")
    for label_count in (4, 1):
        architecture = replace(trained.architecture, labels=trained.architecture.labels[:label_count])
        untrained = SavedModel.from_network(XProtoNet(architecture, pretrained=False), {}, {})
        write_model(untrained, tmp_path / str(label_count))
        assert (
            load_model(tmp_path / str(label_count), "cpu").predict(trained.sources[0].resized_image).size == label_count
        )
    write_model(replace(trained, graphs={}), tmp_path / "trained")
    model = load_model(tmp_path / "trained", "cpu")
    assert model.saved.graphs
    assert_expected_scores(model, "format_3")


class TemperatureHead(OccurrenceHead):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.temperature = torch.nn.Parameter(torch.tensor(3.0))

    def maps(self, shared_features):
        return super().maps(shared_features) ** self.temperature

    def compute_losses(self, output, targets, context):
        return super().compute_losses(output, targets, context) | {"temperature": 0.01 * self.temperature}


def test_custom_head_trains_saves_loads_and_evaluates(cli, phantoms, tmp_path):
    dls = cxr_dataloaders(phantoms, 70, 16, device="cpu")
    learn = xprotonet_learner(dls, "test_resnet", head=TemperatureHead, pretrained=False, frozen=True)
    learn.fit_xprotonet(max_epochs=1)
    learn.save_xprotonet(run := tmp_path / "run")
    assert learn.history.temperature.notna().any()

    model = load_model(run, "cpu", head=TemperatureHead)
    assert model.saved.head == model.record["config"]["head"] == "TemperatureHead"
    assert model.network.head.temperature == learn.model.head.temperature != 3
    explanation = model.explain(phantoms.images.path[0], score_all=True)
    _, similarities, maps, _ = run_network(learn.model, dls.cache[[0]])
    np.testing.assert_allclose(explanation.maps, maps[0], atol=1e-4)
    np.testing.assert_allclose(explanation.similarities, similarities[0], atol=1e-4)
    assert 0 < model.evaluate(phantoms).mean_auc <= 1

    status, _, errors = cli("predict", run, phantoms.images.path[0])
    assert status == 1 and "load_model(run, head=TemperatureHead)" in errors


def test_learner_refuses_to_save_network_that_does_not_load_back(phantoms, tmp_path):
    dls = cxr_dataloaders(phantoms, 70, 16, device="cpu")
    learn = xprotonet_learner(dls, "test_resnet", pretrained=False, frozen=True)
    learn.model.head.occurrence.append(torch.nn.Softplus())
    learn.fit_xprotonet(max_epochs=1)
    with pytest.raises(InputError, match="doesn't load back as the trained network"):
        learn.save_xprotonet(tmp_path / "run")
    assert not (tmp_path / "run" / "model.json").exists()
