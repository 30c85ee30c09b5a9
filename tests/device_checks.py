"""Training and every tool on a second device, against the CPU.

`test_simulated_device.py` runs these on the simulated device. On a GPU, run
`XPROTONET_TEST_DEVICE=cuda pytest tests/device_checks.py`.
"""

import os

import numpy as np
import onnxruntime
import pytest
import simulated_device
import torch
from fastai.callback.core import Callback

from xprotonet_nb import features as features_module
from xprotonet_nb import load_model
from xprotonet_nb.cache import describe_cache
from xprotonet_nb.cli import main
from xprotonet_nb.data.cache import cache_images
from xprotonet_nb.data.images import read_image
from xprotonet_nb.data.loaders import cxr_dataloaders
from xprotonet_nb.data.phantoms import make_phantoms
from xprotonet_nb.export import export_onnx
from xprotonet_nb.features import cache_features
from xprotonet_nb.learner import XProtoLearner, xprotonet_learner
from xprotonet_nb.model.encoder import new_encoder

DEVICE = os.environ.get("XPROTONET_TEST_DEVICE", simulated_device.DEVICE)
simulated_only = pytest.mark.skipif(DEVICE != simulated_device.DEVICE, reason="It reads the simulated device's records")
if DEVICE == simulated_device.DEVICE:
    simulated_device.install_device()

SMALL_RUN = ["--size", 64, "--bs", 16, "--max-epochs", 2, "--no-pretrained"]
FROZEN_RUN = [*SMALL_RUN, "--arch", "test_vit", "--frozen"]


def run_command(*arguments):
    return main([*map(str, arguments), "--device", DEVICE])


def assert_probabilities_match(actual, expected, tolerance):
    assert expected.notna().any(axis=None)  # A label without prototypes has NaN
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def find_callers(stacks):
    return {frame for stack in stacks for frame in stack if "xprotonet_nb" in frame}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("phantoms")
    make_phantoms(directory, patients=30, size=64)
    return directory


@pytest.fixture(scope="module")
def cohort(data):
    return make_phantoms(data, patients=30, size=64)


@pytest.fixture(scope="module")
def frozen_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("frozen")
    assert run_command("train", data, "--out", directory, *FROZEN_RUN) == 0
    return directory


@pytest.fixture(scope="module")
def trainable_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trainable")
    assert run_command("train", data, "--out", directory, *SMALL_RUN, "--arch", "test_resnet", "--prior") == 0
    return directory


@pytest.fixture
def encoded_batches(monkeypatch):
    """Record each batch whose features are computed."""
    batches, compute_feature_maps = [], features_module._compute_feature_maps

    def record_batch(encoder, images, batch_size):
        batches.append(images)
        return compute_feature_maps(encoder, images, batch_size)

    monkeypatch.setattr(features_module, "_compute_feature_maps", record_batch)
    return batches


def test_device_rules():
    tensor = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device=DEVICE, generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        tensor.numpy()
    assert (tensor * torch.tensor(2.0))[torch.tensor([1])].item() == 2


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_features_stay_on_device_and_are_recomputed_to_same_bits(cohort, precision, encoded_batches, monkeypatch):
    images = cache_images(cohort.images.path.tolist()[:40], 64)
    encoder, indices = new_encoder("test_vit", 64, pretrained=False).to(DEVICE), list(range(40))
    cache_description = describe_cache()
    stored = cache_features(encoder, images, indices, precision)[indices]
    assert stored.device == encoder.mean.device and describe_cache() == cache_description
    assert torch.equal(cache_features(encoder, images, indices[5:], precision)[indices], stored)
    assert sum(map(len, encoded_batches)) == 40

    features_module._get_shared_tensors.cache_clear()
    monkeypatch.setattr(features_module, "get_feature_memory", lambda device: 10 * stored[0].nbytes)
    features = cache_features(encoder, images, indices, precision)
    for batch in ([39], [2, 30, 30, 7, 11], indices[::-1]):
        assert torch.equal(features[batch], stored[batch])
    assert len(features.store.tensors) == 10


def test_large_feature_sets_are_not_retained(cohort, encoded_batches, monkeypatch):
    images = cache_images(cohort.images.path.tolist()[:8], 64)
    encoder = new_encoder("test_vit", 64, pretrained=False).to(DEVICE)
    monkeypatch.setattr(features_module, "get_feature_memory", lambda device: 10**9)
    monkeypatch.setattr(features_module, "_MAX_SHARED_BYTES", 1000)
    for _ in range(2):
        cache_features(encoder, images, range(8))[range(8)]
    assert sum(map(len, encoded_batches)) == 16


@simulated_only
@pytest.mark.parametrize(("arch", "frozen"), [("test_vit", True), ("test_resnet", False)])
def test_training_steps_do_not_synchronize(cohort, arch, frozen):
    class RecordSynchronizations(Callback):
        order, run_valid = 200, False

        def after_batch(self):
            if 2 <= self.iter < self.n_iter - 2:
                recorded_steps.append(list(simulated_device.synchronizations))
            simulated_device.synchronizations.clear()

    recorded_steps = []
    dls = cxr_dataloaders(cohort, size=64, bs=8, device=DEVICE)
    learn = xprotonet_learner(dls, arch, pretrained=False, frozen=frozen)
    learn.fit_xprotonet(1, cbs=RecordSynchronizations())
    assert recorded_steps and not find_callers([stack for step in recorded_steps for stack in step])
    assert any("push.py" in caller for caller in find_callers(simulated_device.synchronizations))  # It reads results


def test_resumed_run_equals_uninterrupted_run(data, frozen_run, tmp_path, monkeypatch):
    class Interrupt(Callback):
        def before_train(self):
            if (tmp_path / "checkpoint.safetensors").exists():
                raise KeyboardInterrupt

    fit_xprotonet = XProtoLearner.fit_xprotonet
    with monkeypatch.context() as patch:
        patch.setattr(
            XProtoLearner, "fit_xprotonet", lambda learn, **options: fit_xprotonet(learn, cbs=Interrupt(), **options)
        )
        assert run_command("train", data, "--out", tmp_path, *FROZEN_RUN) != 0
    assert (tmp_path / "checkpoint.safetensors").exists() and not (tmp_path / "model.json").exists()
    assert run_command("train", data, "--out", tmp_path, "--resume") == 0
    expected, resumed = (load_model(run, "cpu").saved.tensors for run in (frozen_run, tmp_path))
    for name, tensor in expected.items():
        np.testing.assert_allclose(resumed[name], tensor, atol=1e-4, err_msg=name)


def test_training_from_parent_run(data, frozen_run, tmp_path):
    assert run_command("train", data, "--out", tmp_path, "--from", frozen_run, "--max-epochs", 1, "--bs", 16) == 0
    parent, child = (load_model(run, "cpu").saved.tensors for run in (frozen_run, tmp_path))
    assert all(np.array_equal(child[name], tensor) for name, tensor in parent.items() if name.startswith("backbone."))


@pytest.mark.parametrize("run_name", ["frozen_run", "trainable_run"])
def test_predict_and_evaluate_match_cpu(run_name, cohort, request):
    models = [load_model(request.getfixturevalue(run_name), device) for device in (DEVICE, "cpu")]
    actual, expected = (model.predict(cohort.images.path[:4], score_all=True)[model.labels] for model in models)
    assert_probabilities_match(actual, expected, 0.002)
    actual, expected = (model.evaluate(cohort).scores for model in models)
    assert_probabilities_match(actual, expected, 0.05)  # Cached features may be in bfloat16


def test_compare_prints_both_runs(data, frozen_run, trainable_run, capsys):
    assert run_command("compare", frozen_run, trainable_run, "--on", data) == 0
    output = capsys.readouterr().out
    assert frozen_run.name in output and trainable_run.name in output


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("calibrate FROZEN DATA --out OUT", "model.json"),
        ("audit FROZEN DATA --out OUT/audit.html", "audit.html"),
        ("review FROZEN DATA --out OUT", "index.html"),
        ("edit FROZEN DATA --out OUT --drop PROTOTYPE", "model.json"),
        ("explain TRAINABLE IMAGE --out OUT", "index.html"),
    ],
    ids=lambda value: value.split()[0],
)
def test_tool_writes_output(command, output, data, cohort, frozen_run, trainable_run, tmp_path):
    values = {"FROZEN": frozen_run, "TRAINABLE": trainable_run, "DATA": data, "IMAGE": cohort.images.path[0]}
    values |= {"OUT": tmp_path, "OUT/audit.html": tmp_path / "audit.html"}
    values["PROTOTYPE"] = min(load_model(frozen_run, "cpu").saved.sources)
    assert run_command(*(values.get(token, token) for token in command.split())) == 0
    assert (tmp_path / output).stat().st_size


def test_export_matches_predictions(frozen_run, cohort, tmp_path):
    model, path = load_model(frozen_run, DEVICE), cohort.images.path[0]
    expected = model.predict(path, score_all=True)[model.labels]
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(["probabilities"], {"images": read_image(path)[None, None]})
    assert_probabilities_match(actual, expected, 0.002)
