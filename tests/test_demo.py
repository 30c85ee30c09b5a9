"""The demo command, and what a model with its settings learns."""

from dataclasses import replace

import pandas as pd
import pytest

from xprotonet_nb import RunSettings
from xprotonet_nb.evaluation.localization import share_in_boxes
from xprotonet_nb.experiments import demo


@pytest.fixture(scope="module")
def model_and_cohort():
    """The demo's settings and phantoms. The notebooks share this model."""
    return demo.phantom_model()


@pytest.fixture(scope="module")
def evaluation(model_and_cohort):
    model, cohort = model_and_cohort
    return model.evaluate(cohort)


def test_demo_ends_with_short_summary_and_page(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "DEMO", replace(demo.DEMO, size=70, max_epochs=2))
    monkeypatch.setattr(demo, "_PATIENT_COUNT", 30)
    monkeypatch.chdir(tmp_path)
    status, output, errors = cli("demo")
    assert status == 0, errors

    directory = tmp_path / "xprotonet-demo"
    assert {path.name for path in directory.glob("*.png")} == {"explanation.png", "prototypes.png", "history.png"}
    summary = output[output.index("Mean AUC") :].splitlines()
    (page,) = (directory / "report").glob("phantom*.html")
    assert len(summary) <= 8 and summary[-1].strip() == page.resolve().as_uri()


def test_demo_trains_default_recipe(model_and_cohort):
    assert replace(demo.DEMO, bs=RunSettings.bs) == RunSettings()
    assert model_and_cohort[0].record["config"]["recipe"]["name"] == "default"


def test_model_learns_every_label(evaluation):
    assert len(evaluation.table) == 4 and (evaluation.table.auc > 0.9).all()


def test_heatmaps_peak_in_boxes(evaluation):
    cases = evaluation.localization.cases
    hit_rates = cases[cases["map"] == "model"].groupby("label").pointing.mean()
    assert len(hit_rates) == 4 and (hit_rates > 0.75).all(), hit_rates


def test_occurrence_maps_concentrate_in_boxes(model_and_cohort, evaluation):
    (model, cohort), lifts = model_and_cohort, []
    test_indices = cohort.images.index[cohort.images.image.isin(evaluation.images.image)]
    for index, explanation in model.explain_cohort(cohort, test_indices):
        for box in cohort.boxes[cohort.boxes.image == cohort.images.image[index]].itertuples():
            heatmap = explanation.heatmap(box.label, explanation.terms(box.label).prototype.iloc[0])
            fraction = share_in_boxes(heatmap, [[box.x0, box.y0, box.x1, box.y1]])
            lifts.append((box.label, fraction / ((box.x1 - box.x0) * (box.y1 - box.y0))))  # 1 for a flat map
    lifts = pd.DataFrame(lifts, columns=["label", "lift"]).groupby("label").lift.mean()
    assert len(lifts) == 4 and (lifts > 2).all(), lifts


def test_occurrence_maps_have_not_collapsed(model_and_cohort):
    model, cohort = model_and_cohort
    ((_, explanation),) = model.explain_cohort(cohort, [cohort.targets.Mass.argmax()])
    maps = explanation.maps[model.labels.index("Mass")]
    assert maps.max() > max(0.05, 5 * maps.mean())  # Areas are meant to be small, so a collapse shows in the peak
