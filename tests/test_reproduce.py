import shutil

import pandas as pd
import pytest

from xprotonet_nb.experiments.comparison import Comparison
from xprotonet_nb.experiments.reproduce import Preset, reproduce
from xprotonet_nb.experiments.runs import RunSettings
from xprotonet_nb.inference import load_model
from xprotonet_nb.utils import redirect_log

TINY = Preset(RunSettings("test_resnet", recipe="laptop", pretrained=False, frozen=True), "test_efficientnet", 1)
OPTIONS = {"only": ["table1", "prior"], "size": 160, "max_epochs": 1}


def test_interrupted_reproduction_keeps_runs_and_writes_all_outputs(phantoms, tmp_path):
    def interrupt(line):
        if "Patch 1 x 1:" in line:
            raise KeyboardInterrupt

    cohort, lines = phantoms.subset(slice(90)), []
    with pytest.raises(KeyboardInterrupt), redirect_log(interrupt):
        reproduce(cohort, tmp_path, TINY, **OPTIONS)
    modified_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/model.json")}
    with redirect_log(lines.append):
        reproduce(cohort, tmp_path, TINY, **OPTIONS)
    assert len(modified_times) == 2 and all(path.stat().st_mtime_ns == time for path, time in modified_times.items())
    assert [line.endswith("finished") for line in lines[:3]] == [True, True, False]
    for pattern in ("*.png", "*.pdf"):
        assert {path.stem for path in (tmp_path / "figures").glob(pattern)} == {f"figure{n}" for n in (4, 5, 6, 7)}
    assert r"Occurrence maps beat GAP &" in (tmp_path / "tables" / "claims.tex").read_text()

    runs = pd.read_csv(tmp_path / "results" / "runs.csv")
    assert len(runs) == 9 and runs[["seed", "data", "torch", "hardware", "xprotonet_nb"]].notna().all().all()
    assert set(runs["size"]) == {160} and set(runs.max_epochs) == {1}
    expected_auc = load_model(tmp_path / "runs" / runs.run[0]).evaluate(cohort).mean_auc
    shutil.rmtree(tmp_path / "runs")
    aucs = Comparison(tmp_path / "results", "table1").get_metrics().set_index(["method", "label"])
    assert aucs.value["XProtoNet", "Mean"] == pytest.approx(expected_auc, abs=0.01)
    claims = pd.read_csv(tmp_path / "tables" / "claims.csv", index_col="claim")
    expected_gain = aucs.value["XProtoNet", "Mean"] - aucs.value["GAP", "Mean"]
    assert len(claims) == 6 and f"{expected_gain:+.3f} (" in claims.ours["Occurrence maps beat GAP"]
