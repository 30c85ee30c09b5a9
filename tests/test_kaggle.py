"""`kaggle:OWNER/NAME` through the real kagglehub, against a loopback server that imitates Kaggle's API."""

import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from kagglesdk import kaggle_env

from xprotonet_nb.data.kaggle import download_images
from xprotonet_nb.data.tables import read_data
from xprotonet_nb.utils import InputError

NAMES = ["00000001_000.png", "00000001_001.png", "00000002_000.png"]
LABELS = (
    "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position\n"
    f"{NAMES[0]},Infiltration|Mass,000,1,058Y,M,PA\n{NAMES[1]},No Finding,001,1,058Y,M,AP\n"
    f"{NAMES[2]},Hernia,000,2,081Y,F,PA\n"
)
KERMANY = [
    f"{split}/{name}"
    for number, split in enumerate(["train", "val", "test"], 1)
    for name in (f"NORMAL/IM-000{number}-0001.jpeg", f"PNEUMONIA/person{number}_virus_1.jpeg", "NORMAL/.DS_Store")
]
DATA_SETS = {  # A file that has no text here holds its own name
    "nih-chest-xrays/sample": {
        **{f"{parent}sample_labels.csv": LABELS for parent in ("", "sample/", "sample/sample/")},
        **{f"{parent}/images/{name}": "" for parent in ("sample", "sample/sample") for name in NAMES},
    },
    "nih-chest-xrays/data": {
        "Data_Entry_2017.csv": LABELS,
        "BBox_List_2017.csv": f"Image Index,Finding Label,Bbox [x,y,w,h],,,\n{NAMES[0]},Infiltrate,256,512,128,64\n",
        "train_val_list.txt": NAMES[2],
        "test_list.txt": "\n".join(NAMES[:2]),
        "README_CHESTXRAY.pdf": "%PDF",
        **{f"images_00{number}/images/{name}": "" for number, name in enumerate(NAMES, 1)},
    },
    "paultimothymooney/chest-xray-pneumonia": {
        **{f"{parent}/{name}": "" for parent in ("chest_xray", "chest_xray/chest_xray") for name in KERMANY},
        "chest_xray/__MACOSX/chest_xray/train/NORMAL/._IM-0001-0001.jpeg": "",
    },
}


class KaggleHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if self.server.is_offline:
            return  # Closes the connection without a response
        files = DATA_SETS.get(f"{request['ownerSlug']}/{request['datasetSlug']}", {})
        files = {name: (text or Path(name).name).encode() for name, text in files.items()}
        content = None
        if files and self.path.endswith("/GetDataset"):
            content = b'{"currentVersionNumber": 4}'
        elif "fileName" in request:
            content = files.get(request["fileName"])
        elif files and self.path.endswith("/DownloadDataset"):
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                for name, file_content in files.items():
                    archive.writestr(name, file_content)
            content = buffer.getvalue()[: self.server.archive_length]
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def kaggle(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), KaggleHandler) as server:
        server.requests, server.is_offline, server.archive_length = [], False, None
        for environment in kaggle_env.KaggleEnv:
            monkeypatch.setitem(kaggle_env._env_to_endpoint, environment, f"http://127.0.0.1:{server.server_port}")
        for name in ("KAGGLEHUB_CACHE", "KAGGLE_CONFIG_DIR", "HOME", "USERPROFILE"):  # Away from a user's credentials
            monkeypatch.setenv(name, str(tmp_path))
        for name in ("KAGGLE_API_TOKEN", "KAGGLE_USERNAME", "KAGGLE_KERNEL_RUN_TYPE", "TBE_RUNTIME_ADDR"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("kagglehub.clients.get_user_agent", lambda: "tests")  # It slowly inspects the call stack
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_three_data_sets_are_read_in_kaggle_layouts(kaggle, capsys):
    sample, full, kermany = (read_data(f"kaggle:{name}") for name in DATA_SETS)
    assert sample.images.image.tolist() == full.images.image.tolist() == NAMES and sample.targets.equals(full.targets)
    assert sample.boxes.empty and len(full.boxes) == 1 and full.images.split.tolist() == ["test", "test", "train"]
    assert kermany.labels == ["PNEUMONIA"] and kermany.has_patients
    assert kermany.images.split.value_counts().to_dict() == {"train": 2, "valid": 2, "test": 2}
    assert sample.notes[0] == "The data is kaggle:nih-chest-xrays/sample/versions/4."
    output, errors = capsys.readouterr()
    assert not output and "Extracting" in errors


def test_a_cached_data_set_is_read_offline(kaggle, cli):
    cohort = read_data("kaggle:nih-chest-xrays/sample")
    kaggle.is_offline, kaggle.requests = True, []
    assert read_data("kaggle:nih-chest-xrays/sample/versions/4").images.equals(cohort.images)
    assert {path.name for path in download_images("kaggle:nih-chest-xrays/sample", NAMES[:1])} == {NAMES[0]}
    assert not kaggle.requests
    status, output, _ = cli("inspect", "kaggle:nih-chest-xrays/sample")
    assert status == 0 and "newest version in the cache" in output and "Format: nih" in output
    for reference in ("kaggle:nih-chest-xrays/sample/versions/3", "kaggle:nih-chest-xrays/data"):
        status, _, errors = cli("inspect", reference)
        assert status == 1 and f"Can't download {reference}: the connection to Kaggle failed" in errors


def test_a_table_takes_its_images_from_kaggle(kaggle, tmp_path):
    (table := tmp_path / "labels.csv").write_text(f"image,Fracture\n{NAMES[0]},1\n{NAMES[2]},0\n")
    assert read_data(table, images="kaggle:nih-chest-xrays/data").patients.tolist() == ["1", "2"]


def test_an_absent_or_damaged_data_set_is_refused(kaggle):
    with pytest.raises(InputError, match=r"Can't download kaggle:no/such: 404 .* not found"):
        read_data("kaggle:no/such")
    kaggle.archive_length = 100
    with pytest.raises(InputError, match="Can't download kaggle:nih-chest-xrays/data"):
        read_data("kaggle:nih-chest-xrays/data")
    kaggle.archive_length = None
    assert len(read_data("kaggle:nih-chest-xrays/data")) == 3


def test_single_images_are_fetched_by_name(kaggle, capsys):
    names = ["00000002_000.jpg", "00000009_000.png", "Smith, John.png"]
    (path,) = download_images("kaggle:nih-chest-xrays/sample", names)
    assert path.read_text() == path.name == NAMES[2] and capsys.readouterr() == ("", "")
    assert all("fileName" in request or "path" in request for request in kaggle.requests)
    assert "Smith" not in str(kaggle.requests)
    assert [path.name for path in download_images("kaggle:nih-chest-xrays/data", names)] == [NAMES[2]]
    kaggle.is_offline = True
    assert download_images("kaggle:nih-chest-xrays/sample", names[:1]) == [path]
    with pytest.raises(ConnectionError, match="connection to Kaggle failed"):
        read_data("kaggle:nih-chest-xrays/sample")  # A few files don't make it complete
