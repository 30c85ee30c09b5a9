"""Starting weights from the hub, against a loopback server, and their digest on another kind of processor."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch

from xprotonet_nb.model.encoder import compute_weights_digest, new_encoder

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
REVISIONS = {"": COMMITS["main"], "@v1": COMMITS["v1"], "@" + COMMITS["v1"]: COMMITS["v1"]}
ONLINE_MODELS = [name + suffix for name in ("dinov2", "vit") for suffix in REVISIONS]
ONLINE_MODELS += ["plain", "gated", "misspelled", "dinov2@v9", "failing"]
OFFLINE_MODELS = ["dinov2@v1", "vit@v1", "plain", "failing", "uncached", "weightless"]
PROGRAM = """
import json, sys, time
from huggingface_hub import constants
from xprotonet_nb.model.encoder import compute_weights_digest, new_encoder
from xprotonet_nb.model.weights import resolve_weights_source
from xprotonet_nb.utils import InputError

def load_encoder(name):
    try:
        encoder = new_encoder(f"hf-hub:lab/{name}", 64)
    except InputError as error:
        return str(error)
    return [encoder.revision, compute_weights_digest(encoder), encoder.normalization["mean"][0]]

time.sleep = lambda seconds: None  # The hub's client waits between retries
online_models, offline_models = json.loads(sys.argv[1])
results = {"online": {name: load_encoder(name) for name in online_models}}
resolve_weights_source("hf-hub:lab/weightless")
constants.HF_HUB_OFFLINE = True
print(json.dumps(results | {"offline": {name: load_encoder(name) for name in offline_models}}))
"""


class HubHandler(BaseHTTPRequestHandler):
    """Serves /lab/NAME/resolve/REVISION/FILE from `server.root / NAME / COMMIT / FILE`."""

    def send_headers(self, status, headers, length=0):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        _, _, name, _, revision, filename = [*self.path.split("/"), "", "", ""][:6]
        commit = COMMITS.get(revision, revision)
        file = self.server.root / name / commit / filename
        if not (self.server.root / name).is_dir():
            self.send_headers(401, {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"})
        elif not file.parent.is_dir():
            self.send_headers(404, {"X-Error-Code": "RevisionNotFound"})
        elif name == "failing" and filename != "config.json":
            self.send_headers(503, {})
        elif not file.is_file():
            self.send_headers(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            content = file.read_bytes()
            self.send_headers(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, len(content))
            if self.command == "GET":
                self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def hub_root(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    root = tmp_path_factory.mktemp("hub")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=70)
    processor = {"image_processor": {"image_mean": [0.53] * 3, "image_std": [0.26] * 3}}
    torch.manual_seed(0)
    for commit in COMMITS.values():
        timm.models.save_for_hf(timm.create_model("test_vit"), root / "vit" / commit, safe_serialization=True)
        for name in ("dinov2", "plain", "failing", "weightless"):
            transformers.Dinov2Model(config).save_pretrained(root / name / commit)
            if name != "plain":
                (root / name / commit / "processor_config.json").write_text(json.dumps(processor), encoding="utf-8")
    return root


@pytest.fixture(scope="module")
def results(hub_root, tmp_path_factory):
    """Each model's revision, digest and mean, or its error, from a process whose hub is the loopback server.

    That process has no vector instructions, so it resamples position embeddings with other rounding errors.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root = hub_root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HOME": str(tmp_path_factory.mktemp("hf_home")), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment["ATEN_CPU_CAPABILITY"] = "default"
        command = [sys.executable, "-c", PROGRAM, json.dumps([ONLINE_MODELS, OFFLINE_MODELS])]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        server.shutdown()
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ["dinov2", "vit"])
def test_revision_is_recorded_and_selects_weights_with_one_digest_on_any_processor(name, results, hub_root):
    for suffix, commit in REVISIONS.items():
        expected = new_encoder(hub_root / name / commit, 64)
        digest, mean = compute_weights_digest(expected), expected.normalization["mean"][0]
        assert results["online"][name + suffix] == [commit, digest, mean]
    assert results["online"][name][1] != results["online"][f"{name}@v1"][1]
    assert results["offline"][f"{name}@v1"] == results["online"][f"{name}@v1"]


@pytest.mark.parametrize(
    ("mode", "name", "message"),
    [
        ("online", "gated", "is gated. Accept its terms"),
        ("online", "misspelled", "no such model"),
        ("online", "dinov2@v9", "no such revision"),
        ("offline", "uncached", "the hub can't be reached"),
    ],
)
def test_hub_error_names_its_cause(mode, name, message, results):
    assert f"hf-hub:lab/{name}" in results[mode][name] and message in results[mode][name]


def test_file_that_cannot_be_downloaded_is_not_reported_as_absent(results):
    cause = "it is not in the cache, and the hub can't be reached"
    for mode in ("online", "offline"):
        assert f"preprocessor_config.json of hf-hub:lab/failing: {cause}" in results[mode]["failing"]
        assert "doesn't say how its inputs are normalized" in results[mode]["plain"]
    assert f"model.safetensors of hf-hub:lab/weightless: {cause}" in results["offline"]["weightless"]
