"""Prediction on a CPU: what it imports and writes, and that it agrees with PyTorch for each family of encoders."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from xprotonet_nb.data.images import read_image, read_squares
from xprotonet_nb.export import export_onnx
from xprotonet_nb.inference import load_model
from xprotonet_nb.model.architecture import Architecture
from xprotonet_nb.model.encoder import new_encoder
from xprotonet_nb.model.network import XProtoNet
from xprotonet_nb.model.storage import SavedModel, write_model

PROGRAM = """
import json, sys
from xprotonet_nb.cli import main
run, image, output_directory = sys.argv[1:]
assert not main(["predict", run, image, "--device", "cpu", "--out", output_directory + "/scores.csv"])
after_predict = sorted(sys.modules)
assert not main(["explain", run, image, "--device", "cpu", "--out", output_directory + "/pages"])
print(json.dumps([after_predict, sorted(sys.modules)]))
"""
SLOW_IMPORTS = {"torch", "timm", "transformers", "fastai", "sklearn", "onnx"}


def list_imported_packages(run, image, output_directory, **variables):
    """The packages in a new process after `predict`, and after `explain` too."""
    command = [sys.executable, "-c", PROGRAM, str(run), str(image), str(output_directory)]
    process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert (output_directory / "scores.csv").exists() and list((output_directory / "pages").glob("phantom*.html"))
    return [{name.partition(".")[0] for name in names} for names in json.loads(process.stdout.splitlines()[-1])]


def test_saved_run_predicts_and_explains_without_torch_or_cache(stored_run, phantoms, tmp_path):
    write_model(load_model(stored_run).saved, run := tmp_path / "run")
    (home := tmp_path / "home").mkdir()
    variables = dict.fromkeys(["HOME", "USERPROFILE", "XDG_CACHE_HOME", "XPROTONET_CACHE", "HF_HOME"], str(home))
    after_predict, after_explain = list_imported_packages(run, phantoms.images.path[0], tmp_path, **variables)
    assert "onnxruntime" in after_predict and not after_predict & {"matplotlib", "scipy", "jinja2"}
    assert not after_explain & SLOW_IMPORTS
    assert not list(home.rglob("Microsoft"))  # Where ONNX Runtime's telemetry keeps its identifier


def test_older_run_caches_its_graph_and_is_not_modified(stored_run, phantoms, tmp_path):
    run = shutil.copytree(stored_run.with_name("format_1"), tmp_path / "run")
    original_files = {path.name: path.read_bytes() for path in run.iterdir()}
    load_model(run, "cpu").predict(phantoms.images.path[0])
    assert not list_imported_packages(run, phantoms.images.path[0], tmp_path)[1] & SLOW_IMPORTS
    assert {path.name: path.read_bytes() for path in run.iterdir()} == original_files


def save_transformers_model(model_name, directory):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 98, "patch_size": 14}
    config = getattr(transformers, f"{model_name}Config")(**sizes)
    getattr(transformers, f"{model_name}Model")(config).save_pretrained(directory)
    processor = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor), encoding="utf-8")
    return directory


@pytest.mark.parametrize(
    ("arch", "head"),
    [("test_vit", "occurrence"), ("test_convnext", "patch3"), ("Dinov2", "blackbox"), ("Dinov2WithRegisters", "gap")],
)
def test_onnx_backend_export_and_torch_agree(arch, head, phantoms, tmp_path):
    torch.manual_seed(0)
    source = arch if arch.islower() else save_transformers_model(arch, tmp_path / "hub")
    encoder, paths = new_encoder(source, 96, pretrained=False), phantoms.images.path[:3].tolist()
    fields = {"cut": encoder.cut, "config": encoder.config, "shared": 32, "depth": 16, "hidden": 0}
    architecture = Architecture(encoder.name, ("Mass", "Edema"), 96, head, **fields, **encoder.normalization)
    network = XProtoNet(architecture, encoder=encoder).eval()
    for parameter in network.head.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    write_model(SavedModel.from_network(network, {}, {}), tmp_path / "run", network=network)
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)

    resized_images = np.stack([image.pixels for image in read_squares(paths, 96)])[:, None] / np.float32(255)
    with torch.no_grad():
        expected = network(torch.from_numpy(resized_images)).logits.sigmoid().numpy()
    model = load_model(tmp_path / "run", "cpu")
    assert model.saved.graphs and np.ptp(expected, axis=0).max() > 1e-4
    np.testing.assert_allclose(model.predict(paths), expected, atol=1e-5)

    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for images in (resized_images, np.stack([read_image(path) for path in paths])[:, None]):
        np.testing.assert_allclose(session.run(["probabilities"], {"images": images})[0], expected, atol=1e-5)
