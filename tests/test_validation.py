"""`evaluate`, `compare` and `calibrate`, as a user runs them."""

import json
import re
import shutil
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from xprotonet_nb.data.cohort import CORNERS
from xprotonet_nb.data.dicom import hash_patient
from xprotonet_nb.data.images import read_square
from xprotonet_nb.data.phantoms import make_phantoms
from xprotonet_nb.data.splits import split_cohort
from xprotonet_nb.data.tables import read_data
from xprotonet_nb.evaluation.leakage import DataProvenance
from xprotonet_nb.evaluation.localization import HEATMAP_SIZE, peak_in_boxes
from xprotonet_nb.experiments.results import Results
from xprotonet_nb.experiments.runs import train_run
from xprotonet_nb.inference import load_model
from xprotonet_nb.model.storage import read_model, write_model
from xprotonet_nb.utils import InputError
from xprotonet_nb.validation import calibrate_run, compare_runs, evaluate_run


@pytest.fixture(scope="module")
def folds(stored_run, phantoms, tmp_path_factory):
    """A cross-validation's directory. Every fold has the stored network, with its own split and thresholds."""
    directory = tmp_path_factory.mktemp("folds")
    saved = read_model(stored_run)
    for fold in range(5):
        provenance = DataProvenance.from_cohort(split_cohort(phantoms, fold), 128)
        calibration = replace(
            saved.calibration, table=saved.calibration.table.assign(threshold=0.1 + 0.2 * fold, prevalence=0.5**fold)
        )
        record = saved.record | {"config": saved.record["config"] | {"fold": fold}}
        write_model(
            replace(saved, provenance=provenance, calibration=calibration, record=record), directory / f"fold{fold}"
        )
    return directory


def remove_boxes(cohort):
    """Return `cohort` without boxes, so that evaluating it computes no heat maps."""
    return replace(cohort, boxes=cohort.boxes[:0])


def write_jpeg_copies(cohort, directory, size=128, **columns):
    """Write a table of JPEG copies of a cohort, under other names and patient ids."""
    names = [f"{index}.jpg" for index in range(len(cohort))]
    for source, name in zip(cohort.images.path, names, strict=True):
        Image.open(source).resize((size, size), Image.Resampling.LANCZOS).save(directory / name, quality=90)
    table = cohort.targets.astype(int).assign(image=names, patient="anon" + cohort.images.patient, **columns)
    table.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def assign_patients(cohort, patients):
    return replace(cohort, images=cohort.images.assign(patient=patients))


@pytest.mark.parametrize("external", [False, True])
def test_evaluate_excludes_resaved_training_images(folds, phantoms, tmp_path, external):
    evaluation = evaluate_run(folds / "fold0", read_data(write_jpeg_copies(phantoms, tmp_path, 200)), external=external)
    test_images = split_cohort(phantoms, 0).images.query("split == 'test'")
    assert set(evaluation.images.patient) == set("anon" + test_images.patient)
    assert f"Left out {len(phantoms) - len(test_images)} images" in evaluation.notices[0]


def test_pooled_folds_keep_their_thresholds(folds, phantoms):
    cohort = remove_boxes(phantoms)
    pooled = evaluate_run(folds, cohort)
    assert len(pooled.images) == len(phantoms) and "5-fold cross-validation" in pooled.methods
    tables = [evaluate_run(folds / f"fold{fold}", cohort).table for fold in range(5)]
    for measure in ("sensitivity", "rule_out_sensitivity"):
        true_positives = sum((table[measure] * table.positives).fillna(0) for table in tables)
        assert np.allclose(pooled.table[measure] * pooled.table.positives, true_positives)


def test_worst_prototype_is_in_evaluate_compare_and_result_files(folds, phantoms, tmp_path):
    model = load_model(folds / "fold2")
    evaluation = model.evaluate(phantoms)
    boxes = phantoms.boxes.groupby(["image", "label"])[CORNERS]
    rows = []
    for index, explanation in model.explain_cohort(phantoms, np.flatnonzero(model.parts(phantoms) == "test")):
        for label in phantoms.targets.columns[phantoms.targets.iloc[index] == 1]:
            true_boxes = boxes.get_group((phantoms.images.image[index], label)).to_numpy()
            for prototype in model.gallery.own(label):
                heatmap = explanation.view(label, prototype).heat((HEATMAP_SIZE, HEATMAP_SIZE))
                rows.append({"label": label, "prototype": prototype, "hit": peak_in_boxes(heatmap, true_boxes)})
    pointing = pd.DataFrame(rows).groupby(["label", "prototype"]).hit.mean().groupby("label")
    expected = pointing.min().mean()
    assert expected < pointing.max().mean()

    localization = pd.DataFrame(json.loads(evaluation.to_json())["localization"]).set_index("map")
    assert localization.value["worst prototype, mean over labels"] == pytest.approx(expected)
    comparison = compare_runs({"first": model, "second": model}, phantoms)
    assert np.allclose(comparison.metrics.query("measure == 'worst_pointing'").value, [expected] * 2)
    assert "worst prototype" in repr(evaluation) and "worst prototype" in repr(comparison)

    results = Results(tmp_path)
    results.add_run("run", {"fold": 2}, evaluation, pd.DataFrame(), pd.DataFrame())
    restored = results.read_evaluation("run")
    assert np.allclose(restored.metrics.value, evaluation.metrics.value, equal_nan=True, atol=1e-6)
    assert np.allclose(restored.localization.metrics.value, localization.value, equal_nan=True, atol=1e-3)


@pytest.fixture(scope="module")
def black_box(phantoms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("black box")
    settings = {"arch": "resnet18", "size": 128, "frozen": True, "bs": 16, "max_epochs": 4, "changes": {"cut": 3}}
    train_run(phantoms, directory, settings | {"head": "blackbox"}, say=lambda line: None)
    return load_model(directory)


def test_evaluate_command_measures_explanations(cli, trained_run, phantoms, phantom_directory, tmp_path):
    options = "--explanations", "--sample-size", 6, "--heatmap", "occurrence", "--out", tmp_path
    status, output, errors = cli("evaluate", trained_run, phantom_directory, *options)
    assert status == 0 and "deletion gain" in output and "IoBB 0.9" in output, errors

    cases, scores = pd.read_csv(tmp_path / "explanations.csv"), pd.read_csv(tmp_path / "scores.csv", index_col="image")
    metrics = pd.read_csv(tmp_path / "figures.csv").query("label == 'all'").set_index("measure")
    sample = cases.dropna(subset="deletion")
    assert len(sample) == metrics.positives["deletion"] == 6
    assert len(cases) == metrics.positives["accuracy at IoU 0.1"] == scores.filter(like="truth").sum().sum()
    assert np.allclose(
        sample["deletion at 0"], [scores.at[row.image, row.label] for row in sample.itertuples()], 0, 0.02
    )
    means = cases.drop(columns=["image", "patient", "label"]).mean()
    assert np.allclose(metrics.value[means.index], means, atol=1e-3)
    assert metrics.low["deletion_gain"] > 0 and metrics.low["insertion_gain"] > 0

    methods, page = ((tmp_path / name).read_text(encoding="utf-8") for name in ("methods.txt", "index.html"))
    assert all(text in methods for text in ("occurrence maps", "not smoothed", "above 0.3", "sample of 6 positives"))
    defined_terms = " ".join(re.findall("<dt>(.*)</dt>", page))
    assert all(term in defined_terms for term in ("pointing", "IoU 0.1", "IoBB", "deletion gain", "model minus usual"))
    assert "own less" not in page and (tmp_path / "curves.pdf").exists()


def test_heatmap_option_selects_the_localized_map(trained_run, phantoms):
    evidence, occurrence = (evaluate_run(trained_run, phantoms, heatmap=name) for name in ("evidence", "occurrence"))
    assert "evidence map" in evidence.methods and "deviation of 6%" in evidence.methods and evidence.quality is None
    assert not evidence.localization.cases.equals(occurrence.localization.cases)


def test_compare_pairs_evidence_with_gradcam(black_box, trained_run, phantoms):
    comparison = compare_runs(
        {"black box": black_box, "XProtoNet": trained_run}, phantoms, explanations=True, sample_size=3
    )
    (gradcam,), (evidence,) = comparison.evaluations.values()
    assert "Grad-CAM" in gradcam.methods and "Grad-CAM" not in evidence.methods
    assert gradcam.localization.cases.query("map == 'model'").pointing.mean() > 0.7
    first, second = (run.quality.cases.set_index(["image", "label"]).deletion.dropna() for run in (gradcam, evidence))
    assert first.index.equals(second.index) and len(first) == 3
    difference = comparison.differences.query("measure == 'deletion'").value.item()
    assert difference == pytest.approx((second - first).mean(), abs=1e-6)  # The bootstrap sums in float32


def test_randomization_check_fails_a_map_that_ignores_training(black_box, phantoms):
    network = black_box.saved.create_network().requires_grad_(False)
    for parameter in network.head.parameters():
        parameter.fill_(0.1)
    explainer = black_box.with_network(network).create_explainer(gradcam=True)
    ((_, _, measures),) = explainer.measure_sample(phantoms, {0: ["Mass"]})
    assert measures["randomization"] == pytest.approx(1)


def test_only_gradcam_needs_captum(black_box, phantoms, monkeypatch):
    monkeypatch.setitem(sys.modules, "captum", None)
    with pytest.raises(InputError, match="pip install captum"):
        evaluate_run(black_box, phantoms, explanations=True)
    assert "class activation map" in evaluate_run(black_box, phantoms).methods


def test_sampled_cases_are_perturbed_by_their_own_fold(folds, phantoms, monkeypatch):
    def measure_fold(explainer, image, label, rng):
        return {"deletion": explainer.gallery.saved.record["config"]["fold"]}

    monkeypatch.setattr("xprotonet_nb.explain.explainer._measure_case", measure_fold)
    pooled = evaluate_run(folds, remove_boxes(phantoms), explanations=True, sample_size=20)
    cases, test_folds = pooled.quality.cases, pooled.details.fold.set_axis(pooled.images.image)
    assert len(cases) == 20 and cases.deletion.tolist() == test_folds[cases.image].tolist()
    assert "deletion area" in repr(pooled) and "IoU" not in pooled.methods


def test_default_thresholds_predict_as_many_positives_as_cases(stored_run, phantoms, tmp_path):
    older = load_model(stored_run).evaluate(remove_boxes(phantoms))
    assert older.table.rule_out_sensitivity.isna().all() and "was its validation prevalence" in older.methods
    calibrated = calibrate_run(stored_run, phantoms, tmp_path / "run").model
    evaluation = calibrated.evaluate(remove_boxes(phantoms), "valid")
    assert evaluation.predicted_labels.sum().equals(evaluation.targets.sum().astype(float))
    assert (evaluation.table.rule_out_sensitivity >= evaluation.table.sensitivity).all()
    assert "as many predicted positives as cases" in evaluation.methods
    assert "was its validation prevalence" not in evaluation.methods


def test_evaluate_refuses_folds_with_different_settings(folds, phantoms, tmp_path):
    directory = shutil.copytree(folds, tmp_path / "folds")
    saved = read_model(directory / "fold4")
    record = saved.record | {"config": saved.record["config"] | {"bs": 3}}
    write_model(replace(saved, record=record), directory / "fold4", overwrite=True)
    with pytest.raises(InputError, match="bs"):
        evaluate_run(directory, phantoms)


def test_normal_images_are_judged_on_the_evaluated_labels(stored_run, phantoms):
    model = load_model(stored_run)
    evaluation = model.evaluate(replace(remove_boxes(phantoms), targets=phantoms.targets[["Mass"]]), "all")
    is_positive = model.predict(phantoms.images.path, score_all=True).Mass >= model.calibration.threshold["Mass"]
    expected = is_positive.to_numpy()[phantoms.targets.Mass == 0].mean()
    assert evaluation.metrics.query("measure == 'normal_called'").value.item() == pytest.approx(expected)


def test_evaluate_command_writes_results(cli, stored_run, tmp_path):
    site = make_phantoms(tmp_path / "site", patients=20, size=128, seed=1)
    rng = np.random.default_rng(0)
    table = write_jpeg_copies(
        site, tmp_path, Sex=rng.choice(["F", "=M"], len(site)), age=rng.integers(20, 60, len(site))
    )
    Image.new("L", (128, 128)).save(tmp_path / "0.jpg")
    rows = pd.read_csv(table).rename(columns={"Effusion": "Pleural Effusion", "Mass": "Lump"})
    rows.to_csv(table, index=False)
    votes = rows[["image", "Pleural Effusion", "Lump"]]
    pd.concat(votes.assign(reader=name) for name in "ABC").to_csv(tmp_path / "readers.csv", index=False)
    options = "--by", "sex", "age", "--readers", tmp_path / "readers.csv", "--rename", "Lump=Mass", "--json"
    status, output, errors = cli("evaluate", stored_run, table, *options, "--out", tmp_path / "out")
    assert status == 0, errors

    summary = json.loads(output)
    metrics, scores = (pd.read_csv(tmp_path / "out" / f"{name}.csv") for name in ("figures", "scores"))
    assert summary["images"] == len(scores) == len(site) and summary["doubtful"] == 1 and scores.Mass.notna().all()
    assert any("Pleural Effusion as Effusion" in notice for notice in summary["notes"])
    assert "test_efficientnet" in summary["methods"]
    assert {"all", "sex=F", "age=20-39", "reader=A"} < set(metrics.group) and "'=M" in set(scores.sex)
    estimates = metrics.dropna(subset=["value", "low", "high"])
    assert ((estimates.low <= estimates.value) & (estimates.value <= estimates.high)).all()
    values, women = metrics.set_index(["label", "group", "measure"]).value, scores[scores.sex == "F"]
    assert values["Mass", "sex=F", "auc"] == pytest.approx(roc_auc_score(women["Mass (truth)"], women.Mass))
    assert values["Mass", "reader=A", "reader_sensitivity"] == 1
    plots = {f"{name}.{suffix}" for name in ("roc", "precision-recall", "reliability") for suffix in ("pdf", "png")}
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert plots | {"index.html", "table.tex", "table.md", "methods.txt"} < written


def test_compare_decodes_each_image_once(folds, stored_run, tmp_path, monkeypatch):
    site = make_phantoms(tmp_path, patients=8, size=128, seed=2)
    read_counts = Counter()

    def count_read(source, size):
        read_counts[source] += 1
        return read_square(source, size)

    for module in ("images", "cache"):
        monkeypatch.setattr(f"xprotonet_nb.data.{module}.read_square", count_read)
    comparison = compare_runs([stored_run, folds], site)
    assert list(read_counts.values()) == [1] * len(site) == [1] * len(comparison.images)
    read_counts.clear()
    assert len(evaluate_run(stored_run, site).images) == len(site) and not read_counts


def test_calibrate_leaves_the_test_split_and_excludes_the_rest(folds, tmp_path):
    site = remove_boxes(make_phantoms(tmp_path / "site", patients=30, size=128, seed=3))
    is_test = site.images.patient.isin(site.images.patient.unique()[:10])
    site = replace(site, images=site.images.assign(split=np.where(is_test, "test", "train")))
    before = load_model(folds / "fold0")
    two_labels = replace(site, targets=site.targets[["Effusion", "Mass"]])
    after = calibrate_run(before, two_labels, tmp_path / "new", specificity=0.8).model
    assert after.evaluate(site, "valid").table.specificity[["Effusion", "Mass"]].min() >= 0.8
    assert after.calibration.table.loc["Nodule"].equals(before.calibration.table.loc["Nodule"])
    assert set(after.evaluate(site).images.image) == set(site.images.image[is_test])
    copies = after.evaluate(read_data(write_jpeg_copies(site, tmp_path)), external=True)
    assert len(copies.images) == is_test.sum() and "a specificity of 0.8" in copies.methods


def test_calibrate_with_colliding_ids_keeps_both_test_sets(stored_run, phantoms, tmp_path):
    site = remove_boxes(make_phantoms(tmp_path / "site", patients=20, size=128, seed=4))
    site = assign_patients(site, (site.images.groupby("patient").ngroup() + 1).astype(str))
    before, cohort = load_model(stored_run), remove_boxes(phantoms)
    colliding_roles = pd.Series(before.parts(site)).groupby(split_cohort(site).images.split == "test").agg(set)
    assert "test" in colliding_roles[False] and "train" in colliding_roles[True]
    after = calibrate_run(before, site, tmp_path / "new", external=True).model
    assert after.evaluate(cohort).images.equals(before.evaluate(cohort).images)
    assert set(after.evaluate(site).images.image) == set(split_cohort(site).images.query("split == 'test'").image)


def test_calibrate_on_training_data_uses_validation_patients(folds, phantoms, tmp_path):
    before = load_model(folds / "fold0")
    after = calibrate_run(before, phantoms, tmp_path / "new", sensitivity=0.9).model
    assert (after.parts(phantoms) == before.parts(phantoms)).all()
    assert (after.evaluate(remove_boxes(phantoms), "valid").table.sensitivity.dropna() >= 0.9).all()


def test_calibrate_adds_hashes_to_format_2(stored_run, phantoms, tmp_path):
    copies = read_data(write_jpeg_copies(phantoms, tmp_path))
    older = load_model(stored_run)
    assert "stored no image hashes" in older.evaluate(copies).notices[0]
    evaluation = calibrate_run(older, phantoms, tmp_path / "new").model.evaluate(copies)
    assert len(evaluation.images) == (older.parts(phantoms) == "test").sum() and "hashes" not in str(evaluation.notices)


def test_run_directory_holds_no_dicom_pseudonym(stored_run, phantoms, tmp_path, monkeypatch):
    """An older run stored the pseudonyms themselves. They still match, and are masked when it is saved again."""
    monkeypatch.setenv("XPROTONET_KEY_FILE", str(tmp_path / "patient.key"))
    older = shutil.copytree(stored_run, tmp_path / "older")
    manifest = json.loads((older / "model.json").read_bytes())
    manifest["record"]["split"] = {
        split: list(map(hash_patient, ids)) for split, ids in manifest["record"]["split"].items()
    }
    for source in manifest["sources"].values():
        source["patient"] = hash_patient(source["patient"])
    (older / "model.json").write_text(json.dumps(manifest))
    cohort = assign_patients(phantoms, phantoms.images.patient.map(hash_patient))
    follow_up = make_phantoms(tmp_path / "follow-up", patients=1, size=128, seed=5)
    follow_up = assign_patients(follow_up, manifest["record"]["split"]["train"][0])

    for model in (load_model(older), calibrate_run(older, cohort, tmp_path / "new").model):
        assert set(model.parts(follow_up)) == {"train"}
    content = b"".join(path.read_bytes() for path in (tmp_path / "new").iterdir())
    assert not any(patient[1:].encode() in content for patient in cohort.patients)
