"""What a published model discloses, that it equals its run, and the hub's calls against a loopback server."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from huggingface_hub import constants, hf_hub_download

from xprotonet_nb import InputError, RunSettings, calibrate_run, evaluate_run, load_model
from xprotonet_nb.data.cache import cache_images
from xprotonet_nb.inference import Model
from xprotonet_nb.model.hub import resolve_run_directory
from xprotonet_nb.model.storage import read_model
from xprotonet_nb.publish import publish_run
from xprotonet_nb.training.initialization import create_initialization

ENCODER = "timm/resnet18.tv_in1k"
JPEG = b"the bytes of a sharper copy"


def read_published_bytes(directory):
    return b"\n".join(path.name.encode() + path.read_bytes() for path in directory.iterdir())


@pytest.fixture(scope="module")
def model(trained_run):
    """A trained model with long patient ids, and private text wherever a run can hold it."""
    saved = read_model(trained_run)
    metadata, arrays = saved.provenance.to_stored()
    split = {role: [f"SECRET{patient}" for patient in patients] for role, patients in saved.record["split"].items()}
    metadata["sources"][0]["patients"] = split
    sources = {
        index: replace(source, patient=f"SECRET{source.patient}", jpeg=np.frombuffer(JPEG, np.uint8))
        for index, source in saved.sources.items()
    }
    edit = {"dropped": [], "replaced": [], "boxes": [["PRIVATE.png"]], "rejected_images": ["PRIVATE.png"]}
    record = saved.record | {"split": split, "outliers": {"PRIVATE.png": "it is blank"}, "edits": [edit]}
    record["data"] = record["data"] | {"notes": ["The labels come from PRIVATE.csv."]}
    record["config"] = record["config"] | {"start": "PRIVATE ward"}
    notes = {min(sources): {"name": "bat's wing", "comment": "as in SECRET1", "flags": []}}
    provenance = saved.provenance.from_stored(metadata, arrays)
    return Model(replace(saved, sources=sources, record=record, notes=notes, provenance=provenance))


@pytest.fixture(scope="module")
def published(model, tmp_path_factory):
    publish_run(model, directory := tmp_path_factory.mktemp("published"))
    return directory


@pytest.mark.parametrize("public_data", [False, True])
@pytest.mark.parametrize("prototype_images", ["none", "crops", "whole"])
def test_published_bytes_hold_only_what_was_requested(model, phantoms, prototype_images, public_data, tmp_path):
    summary = publish_run(model, tmp_path, prototype_images, public_data)
    content = read_published_bytes(tmp_path)
    images = cache_images(phantoms.images.path[model.parts(phantoms, external=True) == "train"].tolist(), model.size)
    source = next(iter(model.saved.sources.values()))
    identifiers = {
        "patient": b"SECRET",
        "file name": b"phantom_",
        "digest": images.digests[0].tobytes(),
        "hash": images.hashes[0].tobytes(),
        "source's hash": source.whole_image.hash.tobytes().hex().encode(),
    }
    assert {name: value in content for name, value in identifiers.items()} == dict.fromkeys(identifiers, public_data)
    assert ("No patient id" in summary) != public_data
    assert (source.map.tobytes() in content) == (public_data or prototype_images != "none")
    for pixels in (source.resized_image[model.size // 2].tobytes(), JPEG):
        assert (pixels in content) == (prototype_images == "whole")
    assert {"none": "No pixels", "crops": "cropped", "whole": "whole"}[prototype_images] in summary
    config = model.record["config"]
    for text in ("PRIVATE", config["data_fingerprint"], config["cohort_fingerprint"], str(tmp_path), sys.prefix):
        assert text.encode() not in content
    assert len(list(tmp_path.glob("[!.]*"))) == 3


def test_published_model_predicts_and_explains_exactly(model, published, phantoms):
    loaded, paths = load_model(published), phantoms.images.path[:4]
    assert loaded.predict(paths).equals(model.predict(paths))
    actual, expected = loaded.explain(paths[0]), model.explain(paths[0])
    for name in ("scores", "similarities", "maps", "evidence"):
        assert np.array_equal(getattr(actual, name), getattr(expected, name))
    assert actual.contributions.equals(expected.contributions)
    assert loaded.predict(np.rot90(model.saved.get_sample_images()[0])).attrs["withheld"]
    assert "bat's wing" in loaded.gallery.get_title(min(loaded.gallery.sources))


def test_frozen_encoder_is_stored_by_reference(model, published, tmp_path):
    encoder = json.loads((published / "model.json").read_bytes())["encoder"]
    hub_file = Path(hf_hub_download(ENCODER, "model.safetensors", revision=encoder["revision"]))
    assert (encoder["repo_id"], encoder["sha256"]) == (ENCODER, hashlib.sha256(hub_file.read_bytes()).hexdigest())
    assert not [name for name in safetensors.numpy.load_file(next(published.glob("*.safetensors"))) if "conv" in name]

    # Version 0.3.0 recorded no revision.
    architecture = replace(model.saved.architecture, config=model.saved.architecture.config | {"revision": None})
    publish_run(Model(replace(model.saved, architecture=architecture)), tmp_path)
    assert json.loads((tmp_path / "model.json").read_bytes())["encoder"] == encoder

    # A parent run may have trained an encoder that this run kept frozen.
    tensors = {name: array + 1 if "backbone" in name else array for name, array in model.saved.tensors.items()}
    assert "The encoder's weights" in publish_run(Model(replace(model.saved, tensors=tensors)), tmp_path)
    assert json.loads((tmp_path / "model.json").read_bytes())["encoder"] is None


def test_overlap_is_checked_only_with_public_data(trained_run, published, phantoms, tmp_path):
    publish_run(trained_run, tmp_path / "public", public_data=True)
    expected, public = (evaluate_run(run, phantoms) for run in (trained_run, tmp_path / "public"))
    assert public.scores.equals(expected.scores) and public.methods == expected.methods
    assert "overlap" not in " ".join(public.notices)

    private = evaluate_run(published, phantoms)
    assert len(private.images) == len(phantoms) and "can't be checked for overlap" in " ".join(private.notices)
    calibrated = calibrate_run(published, phantoms, tmp_path / "calibrated")
    assert "can't be checked for overlap" in " ".join(calibrated.model.evaluate(phantoms).notices)
    assert json.loads((tmp_path / "calibrated/model.json").read_bytes())["encoder"] is None


def test_commands_read_a_model_without_images(cli, trained_run, published, phantom_directory, tmp_path):
    data, run = phantom_directory, tmp_path / "public"
    status, output, errors = cli("publish", trained_run, "--out", run, "--public-data", "--on", data)
    assert not status and "No pixels" in output, errors
    assert "### Test data" in (run / "README.md").read_text(encoding="utf-8")
    commands = [
        ("review", run, data, "--out", tmp_path / "review"),
        ("export", published, "--out", tmp_path / "model.onnx"),
    ]
    for command in commands:
        status, _, errors = cli(*command)
        assert not status, errors
    assert "--prototype-data" not in (tmp_path / "review/prototypes.html").read_text(encoding="utf-8")


def test_card_describes_the_run(model, published):
    card = (published / "README.md").read_text(encoding="utf-8")
    counts = f"{model.record['data']['images']['train']} images of {len(model.record['split']['train'])} patients"
    mass = model.calibration.table.loc["Mass"]
    metrics = f"{mass.auc:.3f} ({mass.auc_low:.3f}, {mass.auc_high:.3f}) | {mass.threshold:.3f}"
    for text in ("not a medical device", counts, "recipe default", metrics, "## Limits", "bsd-3-clause"):
        assert text in card


def test_damaged_model_is_refused(published, tmp_path):
    directory = shutil.copytree(published, tmp_path / "copy")
    manifest = json.loads((directory / "model.json").read_bytes())
    for key, changes in [("calibration", {"threshold": [0.9] * 4}), ("encoder", {"repo_id": "lab/other"})]:
        (directory / "model.json").write_text(json.dumps(manifest | {key: manifest[key] | changes}))
        with pytest.raises(InputError, match=r"model\.json has changed since it was published"):
            load_model(directory)
    (directory / "model.json").write_text(json.dumps(manifest))
    assert load_model(directory).labels == manifest["architecture"]["labels"]
    os.truncate(directory / manifest["tensors"], 5000)
    with pytest.raises(InputError, match="has changed or was truncated"):
        load_model(directory)


def test_only_an_earlier_publication_is_replaced(model, trained_run, tmp_path):
    publish_run(model, tmp_path / "out", "whole")
    publish_run(model, tmp_path / "out")
    assert JPEG not in read_published_bytes(tmp_path / "out")

    run = shutil.copytree(trained_run, tmp_path / "run")
    with pytest.raises(InputError, match=r"holds other files: history\.csv"):
        publish_run(run, run)
    (run / "history.csv").unlink()
    with pytest.raises(InputError, match="was not replaced"):
        publish_run(run, run)
    assert load_model(run).saved.id == load_model(trained_run).saved.id


class HubHandler(BaseHTTPRequestHandler):
    """The hub's routes for creating, listing, committing and downloading, over `server.repositories`."""

    def send_content(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_GET(self):
        owner, name, *route = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        repository = self.server.repositories.get(f"{owner}/{name}")
        if repository is None:
            return self.send_content(b"", 401, X_Error_Code="RepoNotFound")
        commits = repository["commits"]
        commit = route[1] if route[1:] and route[1] in commits else list(commits)[-1]
        if not route:
            siblings = [{"rfilename": filename} for filename in commits[commit]]
            return self.send_content({"id": f"{owner}/{name}", "private": repository["private"], "siblings": siblings})
        if route[0] == "tree":
            return self.send_content(
                [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in commits[commit]]
            )
        if (content := commits[commit].get(route[2])) is None:
            return self.send_content(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.send_content(content, X_Repo_Commit=commit, ETag=hashlib.sha256(content).hexdigest())

    do_HEAD = do_GET

    def do_POST(self):
        lines = list(map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()))
        request, route = lines[0], self.path.partition("?")[0].split("/")[2:]
        if route == ["repos", "create"]:
            repo_id = f"{request['organization'] or 'user'}/{request['name']}"
            is_private = request.get("private", request.get("visibility") == "private")
            status = 409 if repo_id in self.server.repositories else 200
            self.server.repositories.setdefault(repo_id, {"private": is_private, "commits": {"0" * 40: {}}})
            return self.send_content({"url": f"{constants.ENDPOINT}/{repo_id}"}, status)
        if route == ["validate-yaml"]:
            return self.send_content({})
        if route[3] == "preupload":
            files = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in request["files"]
            ]
            return self.send_content({"files": files})
        commits = self.server.repositories["/".join(route[1:3])]["commits"]
        files = commits[commit := str(len(commits)) * 40] = dict(list(commits.values())[-1])
        for line in lines[1:]:
            if line["key"] == "deletedFile":
                del files[line["value"]["path"]]
            else:
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        url = f"{constants.ENDPOINT}/{'/'.join(route[1:3])}/commit/{commit}"
        return self.send_content({"commitUrl": url, "commitOid": commit})

    def log_message(self, *args):
        pass


@pytest.fixture
def repositories(model, monkeypatch, tmp_path):
    """Point huggingface_hub at an empty cache and a loopback server that holds only the encoder."""
    revision = model.saved.architecture.config["revision"]
    weights = Path(hf_hub_download(ENCODER, "model.safetensors", revision=revision)).read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories = {ENCODER: {"private": False, "commits": {revision: {"model.safetensors": weights}}}}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.repositories
        server.shutdown()


def test_upload_is_private_and_replaces_earlier_files(model, repositories, phantoms, tmp_path, monkeypatch):
    assert "private repository, as hf-hub:user/cxr@" in publish_run(model, tmp_path / "out", "whole", repo_id="cxr")
    repository = repositories["user/cxr"]
    repository["commits"]["1" * 40] |= {"history.csv": b"epoch", "LICENSE": b"MIT"}
    assert "still in its history" in publish_run(model, tmp_path / "out", repo_id="user/cxr")
    expected = {path.name: path.read_bytes() for path in (tmp_path / "out").glob("[!.]*")} | {"LICENSE": b"MIT"}
    assert repository["private"] and repository["commits"]["2" * 40] == expected

    shutil.rmtree(tmp_path / "hub")
    latest, earlier, paths = (
        load_model("hf-hub:user/cxr"),
        load_model(f"hf-hub:user/cxr@{'1' * 40}"),
        phantoms.images.path[:2],
    )
    assert latest.predict(paths).equals(model.predict(paths))
    assert [next(iter(loaded.saved.sources.values())).has_whole_image for loaded in (latest, earlier)] == [False, True]
    assert create_initialization(RunSettings(start="hf-hub:user/cxr")).parent.id == latest.saved.id
    for name, cause in [("user/misspelled", "the hub has no such model"), (ENCODER, r"model\.json .* no such file")]:
        with pytest.raises(InputError, match=cause):
            load_model(f"hf-hub:{name}")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model("hf-hub:user/cxr").saved.id == latest.saved.id
    (encoder_file,) = (tmp_path / "hub").glob("models--timm*/snapshots/*/model.safetensors")
    os.truncate(encoder_file, 5000)
    with pytest.raises(InputError, match="its SHA-256 differs"):
        load_model("hf-hub:user/cxr")


def test_upload_to_public_repository_needs_consent(model, repositories, tmp_path, monkeypatch):
    repositories["lab/open"] = {"private": False, "commits": {"0" * 40: {}}}
    with pytest.raises(InputError, match="exists and is public, so nothing was uploaded"):
        publish_run(model, tmp_path / "out", repo_id="lab/open")
    assert len(repositories["lab/open"]["commits"]) == 1
    assert "a public repository" in publish_run(model, tmp_path / "out", repo_id="lab/new", public_repo=True)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    with pytest.raises(InputError, match="hf auth login"):
        publish_run(model, tmp_path / "out", repo_id="lab/new")


def test_builtin_model_is_small_and_holds_no_pixels():
    directory, saved = resolve_run_directory("builtin:nih"), read_model("builtin:nih")
    assert sum(path.stat().st_size for path in directory.iterdir()) < 3e6
    assert len(saved.labels) == 14 and saved.active.any(1).all()
    assert all(source.resized_image is None and source.jpeg is None for source in saved.sources.values())
    assert "a twentieth of NIH" in (directory / "README.md").read_text(encoding="utf-8")
    initialization = create_initialization(RunSettings(start="builtin:nih"))
    assert initialization.match_parent_labels(["PNEUMONIA"]) == {"PNEUMONIA": "Pneumonia"}


def test_builtin_model_explains_without_torch(phantoms, tmp_path):
    program = "import sys; from xprotonet_nb.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = ["explain", "builtin:nih", phantoms.images.path[0], "--score-all", "--out", tmp_path]
    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert "--prototype-data kaggle:nih-chest-xrays/sample" in (tmp_path / "prototypes.html").read_text(
        encoding="utf-8"
    )


def test_builtin_sources_are_in_kaggle_sample_and_are_found_in_a_copy(real_data):
    names = set(pd.read_csv(real_data / "nih-metadata/sample_labels.csv.gz")["Image Index"])
    sources = load_model("builtin:nih", prototype_data=real_data / "nih-512").saved.sources.values()
    available = {f"{path.stem}.png" for path in (real_data / "nih-512/images").iterdir()}
    assert all(source.image in names and source.has_whole_image == (source.image in available) for source in sources)
