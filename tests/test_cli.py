import inspect
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import expit

from xprotonet_nb.cli import _create_parser, main, nbdev_test
from xprotonet_nb.inference import load_model

TINY = ["--arch", "test_resnet", "--size", 64, "--no-pretrained", "--max-epochs", 1]


def get_imported_modules(program):
    program = f"import sys\ntry: {program}\nfinally: print(*sys.modules)"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()


def test_help_imports_no_heavy_library():
    arguments = get_imported_modules("import xprotonet_nb.cli as c; c.main(['--help'])")
    assert "reproduce" in arguments and not {"torch", "numpy", "pandas"} & set(arguments)


def test_predict_and_explain_on_a_cpu_import_no_torch(cli, stored_run, phantoms, tmp_path):
    arguments = [str(stored_run), phantoms.images.path[0], "--device", "cpu"]
    assert cli("predict", *arguments)[0] == 0  # An older run gets its graph at its first use
    calls = f"c.main({['predict', *arguments]}), c.main({['explain', *arguments, '--out', str(tmp_path)]})"
    modules = get_imported_modules(f"import xprotonet_nb.cli as c; assert ({calls}) == (0, 0)")
    assert "onnxruntime" in modules and not {"torch", "timm", "fastai", "sklearn", "accelerate"} & set(modules)


FUNCTIONS = {
    "train": "experiments.runs:train_run",
    "calibrate": "validation:calibrate_run",
    "evaluate": "validation:evaluate_run",
    "compare": "validation:compare_runs",
    "audit": "audit:audit_model",
    "review": "review:review_model",
    "edit": "editing:edit_model",
    "reproduce": "experiments.reproduce:reproduce",
    "sweep": "experiments.sweep:run_sweep",
    "publish": "publish:publish_run",
    "predict": "records:predict_records",
    "bench": "experiments.benchmark:run_benchmark",
}


def test_the_defaults_in_the_help_are_those_of_the_python_functions():
    commands, checked = _create_parser()._subparsers._group_actions[0].choices, 0
    for name, function in FUNCTIONS.items():
        function = function.replace("train_run", "RunSettings")
        parameters = inspect.signature(resolve_name(f"xprotonet_nb.{function}")).parameters
        for option in commands[name]._actions:
            stated = re.search(r"\(default: (\w+)\)", option.help)
            if (
                stated
                and option.dest in parameters
                and isinstance(default := parameters[option.dest].default, str | int)
            ):
                assert stated[1] == str(default), (name, option.dest)
                checked += 1
    assert checked >= 12


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train DATA --out NEW --set a=1 b=x=y --set c=2", {"changes": {"a": "1", "b": "x=y", "c": "2"}}),
        ("train DATA --out NEW --from old --frozen --fold all", {"start": "old", "frozen": True, "fold": "all"}),
        ("train DATA --out NEW --weights w.pt --fold 0 --seed 0", {"weights": "w.pt", "fold": 0, "seed": 0}),
        ("calibrate RUN DATA --out NEW --specificity 0.8 --external", {"specificity": 0.8, "external": True}),
        ("evaluate RUN DATA --by sex age --readers r.csv", {"by": ["sex", "age"], "readers": "r.csv"}),
        ("evaluate RUN DATA --rename A=B C=D --split valid", {"rename": {"A": "B", "C": "D"}, "split": "valid"}),
        ("compare a b c --on DATA --rename A=B", {"runs": ["a", "b", "c"], "rename": {"A": "B"}}),
        ("audit RUN DATA --rename A=B --split all", {"rename": {"A": "B"}, "split": "all"}),
        ("review RUN DATA --out NEW --most 3 --score-all", {"most": 3, "score_all": True}),
        ("edit RUN DATA --out NEW --drop 1 2 --verdicts v.json", {"drop": [1, 2], "verdicts": "v.json"}),
        ("evaluate builtin:nih DATA --explanations", {"run": "builtin:nih", "explanations": True}),
        ("compare a,b c.csv --on DATA --heatmap occurrence", {"runs": ["a,b", "c.csv"], "heatmap": "occurrence"}),
        ("compare a b --on DATA --explanations --sample-size 9", {"explanations": True, "sample_size": 9}),
        ("predict RUN IMAGE --long-format --uids --raw", {"long_format": True, "uids": True, "raw": True}),
        ("sweep DATA --out NEW --grid per_label=1,3 --seeds 3", {"grid": {"per_label": ["1", "3"]}, "seeds": 3}),
        ("sweep DATA --out NEW --grid bs=8,16 --no-boxes", {"changes": {"box_weight": 0}}),
        ("publish RUN --out NEW --prototype-images crops", {"prototype_images": "crops", "public_repo": False}),
        ("publish hf-hub:a/b --out NEW --public-data --repo-id a/c", {"public_data": True, "repo_id": "a/c"}),
        ("reproduce DATA --out NEW --size 64 --max-epochs 2 --seeds 3", {"size": 64, "max_epochs": 2, "seed_count": 3}),
        ("reproduce DATA --out NEW --preset laptop --only default", {"preset": "laptop", "only": ["default"]}),
    ],
)
def test_options_reach_the_python_function(cli, split_command, monkeypatch, arguments, expected):
    function = f"xprotonet_nb.{FUNCTIONS[arguments.split()[0]]}"
    signature, mock = inspect.signature(resolve_name(function)), MagicMock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr(function.replace(":", "."), mock)
    assert cli(*split_command(arguments))[0] == 130
    given = signature.bind(*mock.call_args.args, **mock.call_args.kwargs).arguments
    given |= given.get("settings", {})
    assert {name: given[name] for name in expected} == expected


@pytest.fixture
def split_command(phantoms, phantom_directory, stored_run, tmp_path):
    """Split a command into arguments, and substitute paths for those in capitals."""
    paths = {"DATA": phantom_directory, "RUN": stored_run, "IMAGE": phantoms.images.path[0]}
    return lambda command: [
        str(paths.get(text, text)).replace("NEW", str(tmp_path / "new")) for text in command.split()
    ]


@pytest.fixture
def table(phantoms, tmp_path):
    """A researcher's own directory and spreadsheet."""
    (tmp_path / "scans").mkdir()
    for path in phantoms.images.path:
        shutil.copy(path, tmp_path / "scans")
    labels = phantoms.targets.map({1: "yes", 0: "no"}.get)
    sheet = pd.concat([phantoms.images[["image", "patient"]], labels], axis=1)
    sheet.to_csv(tmp_path / "labels.csv", sep=";", index=False)
    return tmp_path / "labels.csv"


def test_from_a_spreadsheet_to_scores_and_a_report(cli, table, tmp_path):
    run = tmp_path / "run"
    status, output, _ = cli("train", table, "--out", run, *TINY)
    assert status == 0 and all(text in output for text in ("patients", "joint", "push", "map peak", "Saved"))

    metrics = json.loads(cli("evaluate", run, table, "--json")[1])
    assert metrics["patients"] == len(load_model(run).record["split"]["test"])
    assert metrics["calibrated"] and 0 <= metrics["labels"]["Mass"]["sensitivity"] <= 1
    assert "This is not a test" in cli("evaluate", run, table, "--split", "all", "--plot", tmp_path / "plot.png")[1]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    assert cli("predict", run, tmp_path / "scans", "--out", tmp_path / "out" / "scores.csv")[0] == 0
    scores = pd.read_csv(tmp_path / "out" / "scores.csv")
    assert scores.columns.tolist() == ["image", "Cardiomegaly", "Effusion", "Mass", "Nodule", "unreliable_labels"]
    assert len(scores) == len(list((tmp_path / "scans").iterdir()))
    raw = pd.read_csv(io.StringIO(cli("predict", run, scores.image[0], "--raw")[1]))
    assert raw.Mass[0] == pytest.approx(load_model(run).explain(scores.image[0]).logits.map(expit).Mass, abs=1e-5)
    assert cli("explain", run, scores.image[0], "--out", tmp_path / "out")[0] == 0
    assert (tmp_path / "out" / "phantom_0001_0.html").exists()

    for file in run.iterdir():
        assert file.suffix in (".json", ".safetensors", ".csv", "") and str(tmp_path).encode() not in file.read_bytes()


def test_a_table_without_patients_is_split_only_when_asked(cli, table, tmp_path):
    pd.read_csv(table, sep=";").drop(columns="patient").to_csv(table, index=False)
    status, _, errors = cli("train", table, "--out", tmp_path / "run", *TINY)
    assert status == 1 and "no patient ids" in errors
    status, output, _ = cli("train", table, "--out", tmp_path / "run", *TINY, "--split-by-image")
    assert status == 0 and "one person may be in two splits" in output


def test_training_names_every_bad_file_before_its_first_epoch(cli, table, tmp_path):
    cut, empty, text = sorted((tmp_path / "scans").iterdir())[::70]
    cut.write_bytes(cut.read_bytes()[:900])
    empty.write_bytes(b"")
    text.write_text("<html>")
    status, output, errors = cli("train", table, "--out", tmp_path / "run", *TINY)
    assert status == 1 and all(file.name in errors for file in (cut, empty, text))
    assert "epoch phase" not in output and not (tmp_path / "run").exists()


def test_predict_scores_the_good_files_and_lists_the_others(cli, stored_run, phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(phantoms.images.path[0], "=1+1.PNG")
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.dcm").write_text("no picture")
    status, output, errors = cli("predict", stored_run, ".")
    assert status == 1 and "empty.png" in errors and "text.dcm" in errors
    assert pd.read_csv(io.StringIO(output)).image.tolist() == ["'=1+1.PNG"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train nowhere --out NEW", "no file or directory"),
        ("train DATA --out NEW --arch resnet51", "Unknown backbone 'resnet51'"),
        ("train DATA --out NEW --head patch2", "Unknown head"),
        ("train DATA --out NEW --recipe best", "Unknown recipe"),
        ("train DATA --out NEW --size 0", "size must be at least 1, not 0"),
        ("train DATA --out NEW --max-epochs 0", "at least 1"),
        ("train DATA --out NEW --arch test_resnet --fold 5", "from 0 to 4"),
        ("train DATA --out NEW --arch test_resnet --head gap --prior", "prior condition"),
        ("train DATA --out DATA", "is not empty"),
        ("train DATA --out NEW --set colour=red", "colour"),
        ("train DATA --out NEW --set box_weight=0.3 --no-boxes", "--no-boxes sets box_weight to 0"),
        ("train DATA --out NEW --from nowhere", "nowhere"),
        ("train DATA --out NEW --arch test_resnet --weights absent.pth", "absent.pth"),
        ("calibrate RUN DATA --out NEW --sensitivity 90", "sensitivity"),
        ("compare RUN --on DATA", "two"),
        ("evaluate RUN DATA --by shoe", "shoe"),
        ("edit RUN DATA --out NEW --verdicts absent.json", "absent.json"),
        ("evaluate nowhere DATA", "no run directory nowhere"),
        ("evaluate DATA DATA", "holds no model"),
        ("predict RUN absent.png", "absent.png: No such file"),
        ("predict RUN DATA --device tpu", "Can't use the device"),
        ("predict RUN DATA --out NEW", "must be a .csv file"),
        ("evaluate RUN DATA --plot NEW", "must be a .png file"),
        ("audit RUN DATA --out NEW", "must be a .html file"),
        ("edit RUN DATA --out NEW", "Name a prototype"),
        ("edit RUN DATA --out NEW --replace 3 a.png 1 2 3 wide", "four numbers"),
        ("export RUN --out NEW", "must be an .onnx file"),
        ("bench --arch resnet51", "Choose from resnet18"),
        ("explain RUN absent.png --out NEW", "absent.png: No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, split_command, tmp_path, arguments, cause):
    status, output, errors = cli(*split_command(arguments))
    assert (status, output, errors.count("\n")) == (1, "", 1) and cause in errors
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "train DATA --out NEW --set lr",
        "train DATA --out NEW --fold some",
        "evaluate RUN DATA --rename A=B A=C",
        "calibrate RUN DATA --out NEW --sensitivity 0.9 --specificity 0.9",
        "compare RUN RUN",
    ],
)
def test_wrong_arguments_get_one_line(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("predict RUN IMAGE --out NEW/labels.csv", "labels.csv"),
        ("evaluate RUN DATA --plot NEW/scan.png", "scan.png"),
        ("evaluate RUN DATA --out NEW", "scores.csv"),
        ("export RUN --out NEW/model.onnx", "model.onnx"),
        ("explain RUN IMAGE --out NEW", "index.html"),
        ("audit RUN DATA --out NEW/notes.html", "notes.html"),
    ],
)
def test_a_command_replaces_its_own_output_and_no_other_file(cli, split_command, tmp_path, arguments, name):
    assert cli(*split_command(arguments))[0] == 0
    (tmp_path / "new").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "new")
    assert cli(*split_command(arguments))[0] == 0

    (file := tmp_path / "new" / name).write_bytes(edited := file.read_bytes() + b"my own notes")
    status, _, errors = cli(*split_command(arguments))
    assert status == 1 and f"{name} exists and was not replaced" in errors and file.read_bytes() == edited


def test_predict_says_what_it_withheld_and_skipped(cli, stored_run, phantoms, tmp_path):
    shutil.copy(phantoms.images.path[0], tmp_path / "chest.png")
    Image.new("L", (128, 128)).save(tmp_path / "dark.png")
    (tmp_path / "report.txt").write_text("No finding")
    status, output, errors = cli("predict", stored_run, tmp_path)
    assert status == 0 and pd.read_csv(io.StringIO(output)).Mass.isna().tolist() == [False, True]
    assert all(text in errors for text in ("dark.png", "blank", "--score-all", "kipped"))

    status, output, errors = cli("predict", stored_run, tmp_path, "--score-all")
    assert status == 0 and pd.read_csv(io.StringIO(output)).Mass.notna().all() and "dark.png" in errors


def test_predict_in_long_format_names_images_as_explain_does(cli, stored_run, phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, path in zip(("p1/view.png", "p2/view.png", "p2/other.png"), phantoms.images.path, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(path, name)
    files = [tmp_path / "p1", "p2"]
    status, output, _ = cli("predict", stored_run, *files, "--long-format")
    records = pd.read_csv(io.StringIO(output))
    assert status == 0 == cli("explain", stored_run, *files)[0]
    reports = [json.loads(path.read_bytes()) for path in Path("explanations").glob("*.json")]
    scores = {(report["image"], row["label"]): row["score"] for report in reports for row in report["findings"]}
    assert len(scores) == 12
    assert records.set_index(["image", "label"]).probability.to_dict() == pytest.approx(scores, abs=1e-4)


def test_the_readers_notes_are_printed_once_and_never_into_json(cli, stored_run, table):
    sheet = pd.read_csv(table, sep=";")
    sheet.assign(view=["Lateral"] * 7 + ["Frontal"] * (len(sheet) - 7)).to_csv(table, index=False)
    note = "not frontal chest radiographs by view: 7. --views all keeps every row."
    _, output, errors = cli("evaluate", stored_run, table)
    assert (output + errors).count(note) == 1
    _, output, errors = cli("evaluate", stored_run, table, "--json")
    assert json.loads(output) and errors.count(note) == 1


def test_a_suggested_command_reads_the_data_in_the_same_way(cli, stored_run, table, tmp_path):
    options = ["--allow-missing", "--blank", "negative", "--labels", "Mass", "Nodule", "--rename", "Mass=Mass"]
    assert cli("review", stored_run, table, "--out", tmp_path / "review", "--most", 1, *options)[0] == 0
    page = (tmp_path / "review" / "prototypes.html").read_text(encoding="utf-8")
    _, output, _ = cli("audit", stored_run, table, "--out", tmp_path / "audit.html", *options)
    arguments = "--allow-missing --labels Mass Nodule --blank negative --rename Mass=Mass"
    assert arguments in output and f"{arguments} --verdicts" in page


def allocate_in_onnx_runtime():
    import onnxruntime
    from onnx import TensorProto, helper

    ends = [
        [helper.make_tensor_value_info(*end, None)]
        for end in (("shape", TensorProto.INT64), ("zeros", TensorProto.FLOAT))
    ]
    graph = helper.make_graph([helper.make_node("ConstantOfShape", ["shape"], ["zeros"])], "huge", *ends)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"shape": np.array([2**56])})


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**56), lambda: np.empty(2**56), lambda: bytes(2**56), allocate_in_onnx_runtime]
)
def test_running_out_of_memory_gets_one_line(cli, split_command, monkeypatch, allocate):
    monkeypatch.setattr("xprotonet_nb.inference.Model.predict", lambda *_: allocate())
    status, _, errors = cli(*split_command("predict RUN IMAGE"))
    assert (status, errors.count("\n")) == (1, 1) and "Out of memory" in errors


def test_an_internal_error_keeps_its_traceback(cli, split_command, monkeypatch):
    monkeypatch.setattr("xprotonet_nb.inference.Model.predict", lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError):
        cli(*split_command("predict RUN IMAGE"))


def test_nbdev_test_runs_a_notebook_or_says_what_to_install(command, monkeypatch, tmp_path):
    notebook = Path(__file__).parents[1] / "nbs" / "33_utils.ipynb"
    runner = Path(command).with_name("nbdev_test")
    done = subprocess.run([runner, notebook, "--do-print"], capture_output=True, text=True, check=True)
    assert done.stdout.count("Completed") == 1 and "Success" in done.stdout

    monkeypatch.setattr(sys, "argv", [str(tmp_path / "nbdev_test")])
    with pytest.raises(SystemExit, match=r"pip install -e '\.\[dev\]'"):
        nbdev_test()
