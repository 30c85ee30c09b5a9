"""`compare` on the tables that `predict` writes."""

import json

import pandas as pd


def test_predicted_tables_compare_as_their_run_does(cli, trained_run, phantoms, phantom_directory, tmp_path):
    files = phantoms.images.path[:45]
    wide, long = tmp_path / "wide.csv", tmp_path / "long.csv"
    assert cli("predict", trained_run, *files, "--score-all", "--out", wide)[0] == 0
    assert cli("predict", trained_run, *files, "--score-all", "--long-format", "--out", long)[0] == 0

    status, output, errors = cli("compare", trained_run, wide, long, "--on", phantom_directory, "--json")
    result = json.loads(output)
    assert status == 0 and 0 < result["images"] < len(files) and "scores are missing for" in errors
    aucs = (
        pd.DataFrame(result["figures"]).query("measure == 'auc'").pivot(index="label", columns="method", values="value")
    )
    assert aucs.shape == (4, 3) and aucs.notna().any(axis=None) and (aucs.nunique(axis=1, dropna=False) == 1).all()
