"""The audit on planted shortcuts and misplaced maps, who a review shows, and edits."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageFilter
from pydicom import Dataset, dcmwrite, uid

from xprotonet_nb.audit import audit_model
from xprotonet_nb.data.cache import cache_images
from xprotonet_nb.data.cohort import CORNERS
from xprotonet_nb.data.geometry import resize_image
from xprotonet_nb.data.images import read_image
from xprotonet_nb.data.phantoms import make_phantoms
from xprotonet_nb.editing import edit_model
from xprotonet_nb.evaluation.localization import peak_in_boxes, share_in_boxes
from xprotonet_nb.experiments.runs import RunSettings, train_run
from xprotonet_nb.inference import Model, load_model
from xprotonet_nb.learner import XProtoLearner
from xprotonet_nb.model.encoder import Encoder
from xprotonet_nb.model.onnx_backend import OnnxSession
from xprotonet_nb.probes import compute_source_similarity
from xprotonet_nb.review import review_model
from xprotonet_nb.utils import InputError
from xprotonet_nb.validation import calibrate_run

BOX = [20, 70, 60, 100]
SHORTCUTS = {"Marked": "mark", "Bright": "intensity", "Blurred": "texture"}
SMALL_MODEL = {"arch": "resnet18", "size": 112, "frozen": True, "bs": 16, "max_epochs": 8, "changes": {"cut": 3}}


@pytest.fixture(scope="module")
def model(stored_run):
    return load_model(stored_run)


@pytest.fixture
def short_retraining(monkeypatch):
    """Train for half the run's epochs and no more, in tests that don't measure the fit."""
    monkeypatch.setattr("xprotonet_nb.retraining._MIN_STEP_COUNT", 0)


def get_first_image(model, cohort, role):
    return cohort.images[model.parts(cohort) == role].iloc[0]


def write_verdicts(directory, judged_model, prototypes, **fields):
    content = {"generator": "xprotonet_nb", "model": judged_model.saved.id, "prototypes": prototypes} | fields
    (directory / "verdicts.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8-sig")
    return directory / "verdicts.json"


def train_model(cohort, run_directory, **settings):
    train_run(cohort, run_directory, RunSettings(**settings), say=lambda line: None)
    return load_model(run_directory)


def get_shortcut_flags(audit):
    flags = {
        label: set(text.split(", ")) & set(SHORTCUTS.values())
        for label, text in audit.labels[["label", "flags"]].to_numpy()
    }
    return {label: names for label, names in flags.items() if names}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A model, its phantoms with a shortcut for each of three random labels, and the same without the shortcuts."""
    directory, clean = tmp_path_factory.mktemp("planted"), make_phantoms(patients=80, size=128)
    rng = np.random.default_rng(0)
    targets = pd.DataFrame(rng.random((len(clean), 3)) < 0.3, columns=list(SHORTCUTS), dtype=np.float32)
    clean = replace(clean, targets=targets.assign(Cardiomegaly=clean.targets.Cardiomegaly))
    clean = replace(clean, boxes=clean.boxes[clean.boxes.label == "Cardiomegaly"])
    paths = [str(directory / name) for name in clean.images.image]
    for source, path, row in zip(clean.images.path, paths, targets.itertuples(), strict=True):
        image = Image.open(source)
        if row.Blurred:
            image = image.filter(ImageFilter.GaussianBlur(1))
        if row.Marked:
            x, y = rng.integers(-2, 3, 2)
            ImageDraw.Draw(image).rectangle((40 + x, 108 + y, 48 + x, 116 + y), 30)
        if row.Bright:
            image = image.point(lambda level: 255 * (level / 255) ** 0.6)
        image.save(path)
    cohort = replace(clean, images=clean.images.assign(path=paths))
    return train_model(cohort, directory / "run", **SMALL_MODEL), cohort, clean


def test_audit_flags_planted_shortcuts_and_no_other_label(planted, tmp_path):
    model, cohort, _ = planted
    audit = audit_model(model, cohort)
    flags = get_shortcut_flags(audit)
    assert flags.keys() == SHORTCUTS.keys() and all(SHORTCUTS[label] in flags[label] for label in flags), audit
    audit.write_page(tmp_path / "audit.html")
    assert "Marked: a shortcut by mark" in (tmp_path / "audit.html").read_text(encoding="utf-8")


def test_audit_flags_no_shortcut_on_the_same_images_without_them(planted):
    model, _, clean = planted  # The model responds to each attribute, so a false suspect would be flagged
    audit = audit_model(model, clean)
    assert audit.experiments.keys() == set(clean.labels) and not get_shortcut_flags(audit), audit


def test_shortcut_stays_flagged_after_edit_moves_the_outlines(planted, tmp_path, short_retraining):
    model, cohort, _ = planted
    images = cohort.images.image[(model.parts(cohort) == "train") & (cohort.targets.Bright == 1)]
    replacements = {index: (image, BOX) for index, image in zip(model.gallery.own("Bright"), images, strict=False)}
    notes = {model.gallery.own("Marked")[0]: {"name": "Square", "comment": "", "flags": ["an old flag"]}}
    model = Model(replace(model.saved, notes=deepcopy(notes)))
    edit = edit_model(model, cohort, tmp_path / "new", replacements=replacements)
    assert "intensity" in get_shortcut_flags(edit.audit)["Bright"] and model.saved.notes == notes
    for label, phrase in (("Bright", "brightness"), ("Marked", "a mark")):  # Marked got no box, but had a flag
        assert all(phrase in str(edit.model.saved.notes[index]["flags"]) for index in edit.model.gallery.own(label))


def test_review_encodes_only_sources_and_altered_images(planted, tmp_path, monkeypatch):
    model, cohort, _ = planted
    cohort = replace(cohort, targets=cohort.targets[["Cardiomegaly"]])
    model.predict_cohort(cohort, np.flatnonzero(model.parts(cohort) != "test"))
    batch_sizes = []

    def count_images(method):
        return lambda self, images: batch_sizes.append(len(images)) or method(self, images)

    monkeypatch.setattr(Encoder, "forward", count_images(Encoder.forward))
    monkeypatch.setattr(OnnxSession, "__call__", count_images(OnnxSession.__call__))
    review = review_model(model, cohort, tmp_path, most=0)
    assert 0 <= sum(batch_sizes) - len(model.prototypes) <= 40 * len(review.audit.experiments["Cardiomegaly"])


def test_audit_of_sound_model_lists_what_it_did_not_test(
    cli, trained_run, phantoms, phantom_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, output, errors = cli("audit", trained_run, phantom_directory)
    assert status == 0 and "Flagged 0 of 4 labels" in output, output + errors
    page = (tmp_path / "audit.html").read_text(encoding="utf-8")
    for text in (output, page):
        assert "Tested against true boxes: Cardiomegaly" in text and "Never tested" in text and "Passed" not in text


def test_audit_flags_maps_that_point_worse_than_the_location_prior(model, phantoms, monkeypatch):
    explain_cohort = Model.explain_cohort

    def explain_with_fixed_maps(self, cohort, indices):
        """Put each label's first map in a corner, its second everywhere, and its third on the heart."""
        for index, explanation in explain_cohort(self, cohort, indices):
            maps, size = np.zeros_like(explanation.maps), explanation.maps.shape[-1]
            maps[:, 0, 0, 0] = maps[:, 1] = maps[:, 2, int(0.63 * size), int(0.54 * size)] = 1
            yield index, replace(explanation, maps=maps, evidence=maps[:, 2])

    monkeypatch.setattr(Model, "explain_cohort", explain_with_fixed_maps)
    audit = audit_model(model, phantoms)
    table, labels = audit.prototypes, audit.labels.set_index("label")
    assert table["flags"].str.contains("wide").equals(table.prototype % 3 == 1)
    assert table["flags"][table.prototype % 3 == 0].str.contains("pointing").all()
    assert "pointing" in labels["flags"]["Effusion"] and "pointing" not in labels["flags"]["Cardiomegaly"]
    unboxed = audit_model(model, replace(phantoms, boxes=phantoms.boxes[phantoms.boxes.label != "Effusion"]))
    assert "Not tested against true boxes, for lack of a score or five boxes: Effusion." in unboxed.notices


@pytest.fixture(scope="module")
def audit(model, phantoms):
    """The audit of the stored model, with one prototype's map moved out of its source's box."""
    missing = min(model.gallery.sources)
    sources = {index: replace(source, boxes=[[0, 0, 1, 1]]) for index, source in model.gallery.sources.items()}
    peak = np.zeros_like(sources[missing].map)
    peak[-1, -1] = 1
    sources[missing] = replace(sources[missing], boxes=[[0, 0, 0.5, 0.5]], map=peak)
    return audit_model(Model(replace(model.saved, sources=sources)), phantoms)


@pytest.fixture(scope="module")
def review(model, phantoms, tmp_path_factory):
    """The stored model's review, on data that has only every other box."""
    return review_model(model, replace(phantoms, boxes=phantoms.boxes[::2]), tmp_path_factory.mktemp("review"))


def test_audit_flags_prototype_that_misses_its_source_box(model, audit):
    table = audit.prototypes
    assert table.prototype[table["flags"].str.contains("source_box")].tolist() == [min(model.gallery.sources)]
    assert len(table) > 1 and audit.labels["flags"].str.contains("pointing").any()


def test_audit_and_review_show_only_validation_patients_by_default(model, phantoms, audit, review):
    roles = model.parts(phantoms)
    assert {page.stem + ".png" for page in review.pages} == set(phantoms.images.image[roles == "valid"])
    neighbors = [neighbor.cohort_index for rows in audit.neighbors.values() for neighbor in rows]
    assert set(roles[neighbors]) == {"valid"} and "--reviewed" not in review.audit.next_command + audit.next_command


def test_suggested_command_keeps_every_label_and_excludes_audited_test_patients(
    model, stored_run, phantoms, phantom_directory, cli, tmp_path
):
    run = shutil.copytree(stored_run, tmp_path / "run")
    audit = audit_model(model, phantoms, "test", run=str(run), data=str(phantom_directory))
    status, output, errors = cli(*shlex.split(audit.next_command)[1:])
    assert status == 0 and "pointing" in output, errors
    edited = load_model(tmp_path / "run-edited")
    assert len(edited.prototypes) < len(model.prototypes) and edited.gallery.scored.all()
    assert np.array_equal(edited.parts(phantoms) == "reviewed", model.parts(phantoms) == "test")
    with pytest.raises(InputError, match="none is a test"):
        edited.evaluate(phantoms)


@pytest.mark.parametrize("source", ["test split", "other data"])
def test_verdicts_exclude_reviewed_patients_from_later_tests(model, phantoms, tmp_path, source):
    cohort = phantoms if source == "test split" else make_phantoms(patients=10, size=128, seed=1)
    held_out = np.isin(model.parts(cohort), ["test", ""])
    is_shown = np.isin(cohort.patients, np.unique(cohort.patients[held_out])[:2])
    review_model(model, cohort.subset(is_shown), tmp_path / "review", split="test", most=1)
    page = (tmp_path / "review" / "prototypes.html").read_text(encoding="utf-8")
    reviewed = json.loads(re.search(r"const model = (.*);</script>", page)[1])["reviewed"]
    entries = {str(model.prototypes.prototype[0]): {"verdict": "reject"}}
    verdicts = write_verdicts(tmp_path, model, entries, reviewed=reviewed)
    edited = edit_model(model, phantoms, tmp_path / "new", verdicts=verdicts).model
    assert set(edited.evaluate(cohort).images.image) == set(cohort.images.image[held_out & ~is_shown])


def test_edit_never_fits_on_test_patients_whose_ids_a_parent_run_used(tmp_path, monkeypatch, short_retraining):
    parent_site, site = (make_phantoms(patients=30, size=128, seed=seed) for seed in (0, 1))
    site = replace(site, images=site.images.assign(patient=(site.images.patient.astype(int) % 1000).astype(str)))
    train_model(parent_site, tmp_path / "parent", **SMALL_MODEL | {"size": 64, "max_epochs": 2})
    child = train_model(site, tmp_path / "child", start=str(tmp_path / "parent"), size=64, max_epochs=2)
    is_test = site.images.patient.isin(child.record["split"]["test"])
    assert site.images.patient[is_test].isin(load_model(tmp_path / "parent").record["split"]["train"]).any()
    used_paths, fit = set(), XProtoLearner.fit

    def record_paths(paths, size):
        used_paths.update(paths)
        return cache_images(paths, size)

    def record_fit(self, *args, **kwargs):
        used_paths.update(self.dls.cohort.images.path)
        assert self.config.caches_features
        fit(self, *args, **kwargs)

    monkeypatch.setattr("xprotonet_nb.inference.cache_images", record_paths)
    monkeypatch.setattr(XProtoLearner, "fit", record_fit)
    edit_model(child, site, tmp_path / "dropped", drop=child.prototypes.prototype[:1])
    replacements = {3: (get_first_image(child, site, "train").image, BOX)}
    edited = edit_model(child, site, tmp_path / "replaced", replacements=replacements).model
    assert used_paths and used_paths.isdisjoint(site.images.path[is_test])
    assert np.array_equal(edited.parts(site), child.parts(site))
    for image in site.images.image[is_test]:
        with pytest.raises(InputError, match="Choose a training image"):
            edit_model(child, site, tmp_path / "refused", replacements={3: (image, BOX)})


def test_edit_of_calibrated_run_keeps_other_labels_thresholds(stored_run, phantoms, tmp_path):
    calibrated = calibrate_run(stored_run, phantoms, tmp_path / "calibrated", sensitivity=0.9).model
    edit = edit_model(calibrated, phantoms, tmp_path / "new", drop=calibrated.gallery.own("Mass")[:1])
    is_changed = edit.model.calibration.threshold != calibrated.calibration.threshold
    scores = [version.predict(phantoms.images.path[:4]).drop(columns="Mass") for version in (calibrated, edit.model)]
    assert np.allclose(*scores, atol=1e-6)
    assert is_changed.index[is_changed].tolist() == ["Mass"] and "that calibrate set for Mass" in str(edit)
    assert "Mass" not in edit.model.record["calibrations"][0]["labels"] and edit.model.evaluate(phantoms).methods


def test_edit_accepts_directory_left_by_killed_edit(model, phantoms, tmp_path):
    (tmp_path / "new").mkdir()
    leftovers = [
        tmp_path / "new" / name for name in ("model-0123456789abcdef.safetensors", ".0123456789abcdef.partial")
    ]
    for path in leftovers:
        path.write_bytes(b"cut short")
    edit_model(model, phantoms, tmp_path / "new", verdicts=write_verdicts(tmp_path, model, {"3": {"name": "Fluid"}}))
    assert load_model(tmp_path / "new").saved.notes[3]["name"] == "Fluid"
    assert not any(path.exists() for path in leftovers)


LOCK_HOLDER_SCRIPT = """
import pathlib, sys
from xprotonet_nb.outputs import lock_directory

with lock_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("arguments", [["review"], ["edit", "--drop", "3"]])
def test_locked_directory_is_refused(cli, stored_run, phantoms, phantom_directory, tmp_path, arguments):
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as lock_holder:
        assert lock_holder.stdout.readline() == "locked\n"
        status, _, errors = cli(arguments[0], stored_run, phantom_directory, *arguments[1:], "--out", tmp_path / "out")
    assert status != 0 and "Another process is writing to" in errors


def test_verdicts_are_applied_and_names_outlast_the_next_edit(model, phantoms, tmp_path, short_retraining):
    effusions = phantoms.subset(phantoms.targets.Effusion == 1)
    image = get_first_image(model, effusions, "train").image
    accepted, rejected = (str(index) for index in model.gallery.own("Cardiomegaly")[:2])
    entries = {accepted: {"name": "Cœur <large>", "verdict": "keep", "comment": "Yes", "replace": None}}
    entries |= {rejected: {"verdict": "reject"}, "3": {"verdict": "reject", "replace": {"image": image, "box": BOX}}}
    renamed = replace(phantoms, targets=phantoms.targets.rename(columns={"Effusion": "Fluid"}), notes=("A note.",))
    verdicts = write_verdicts(tmp_path, model, entries)
    edit = edit_model(model, renamed, tmp_path / "new", verdicts=verdicts, rename={"Fluid": "Effusion"})
    new = load_model(tmp_path / "new")
    assert int(rejected) not in new.gallery.sources and new.gallery.sources[3].image == image
    assert "A note." in edit.notices
    assert new.saved.notes[int(accepted)]["flags"] == edit.audit.get_flags().get(int(accepted), [])
    assert new.gallery.sources[int(accepted)].image == model.gallery.sources[int(accepted)].image
    (page,) = new.write_reports(phantoms.images.path[0], tmp_path / "report")
    assert "Cœur &lt;large&gt;" in page.read_text(encoding="utf-8")

    with pytest.raises(InputError, match="another model"):
        edit_model(new, phantoms, tmp_path / "bad", verdicts=verdicts)
    verdicts, subset = write_verdicts(tmp_path, new, {"3": {"name": "Fluid"}}), phantoms.subset(slice(2))
    named = edit_model(new, subset, tmp_path / "named", verdicts=verdicts).model
    assert named.saved.notes[int(accepted)] == new.saved.notes[int(accepted)]
    assert named.saved.notes[3]["name"] == "Fluid"
    assert named.predict(phantoms.images.path[:4]).equals(new.predict(phantoms.images.path[:4]))


@pytest.mark.parametrize(
    ("prototypes", "fields", "cause"),
    [
        ({}, {}, "Name a prototype"),
        ({}, {"generator": "other"}, "not a file of verdicts"),
        ([], {}, "not a file of verdicts"),
        ({"0": {}}, {"model": "0123"}, "another model"),
        ({"0": {}}, {"reviewed": ["{}"]}, "can't be read as verdicts"),
        ({"0": {}}, {"reviewed": 7}, "can't be read as verdicts"),
        ({}, {"boxes": [{"label": "Hernia", "image": "a.png", "box": BOX}]}, 'needs a "label" of the model'),
        ({}, {"boxes": [{"label": "Mass", "image": "a.png", "box": ["1"]}]}, '"box" of numbers'),
        ({}, {"boxes": [{"label": "Mass", "image": "a.png", "box": BOX}]}, "not a training image"),
        ({"99": {}}, {}, "prototype 99"),
        ({"3": {"verdict": "drop"}}, {}, "prototype 3 may have only"),
        ({"3": {"verdit": "reject"}}, {}, "prototype 3 may have only"),
        ({"3": {"name": 7}}, {}, "prototype 3 may have only"),
        ({"3": {"replace": {"image": "a.png", "box": [1, 2, "3", None]}}}, {}, "prototype 3 may have only"),
        ({"3": {"replace": {"image": "absent.png", "box": BOX}}}, {}, "absent.png"),
    ],
)
def test_bad_verdicts_are_refused(model, phantoms, tmp_path, prototypes, fields, cause):
    with pytest.raises(InputError, match=cause):
        edit_model(model, phantoms, tmp_path / "new", verdicts=write_verdicts(tmp_path, model, prototypes, **fields))
    assert not (tmp_path / "new").exists()


def test_bad_changes_are_refused(model, phantoms, stored_run, tmp_path):
    image, index = get_first_image(model, phantoms, "train").image, model.prototypes.prototype[0]
    (tmp_path / "cut.json").write_text('{"generator": ')
    for changes, cause in [
        ({"drop": [99]}, "no prototype 99"),
        ({"verdicts": tmp_path / "cut.json"}, "cut.json can't be read"),
        ({"drop": [index], "replacements": {index: (image, BOX)}}, "both dropped and replaced"),
        ({"replacements": {3: (image, [0.2, 0.2, 0.4, 0.4])}}, "in pixels"),
        ({"replacements": {3: (image, [20, 20, 40])}}, "in pixels"),
        ({"replacements": {3: (image, [20, 20, 300, 40])}}, "which is 128 x 128"),
    ]:
        with pytest.raises(InputError, match=cause):
            edit_model(model, phantoms, tmp_path / "new", **changes)
    with pytest.raises(InputError, match="needs the run's training"):
        edit_model(model, make_phantoms(patients=10, size=128, seed=1), tmp_path / "new", [index])
    with pytest.raises(InputError, match="To fit Nodule again"):
        without_label = replace(phantoms, targets=phantoms.targets.drop(columns="Nodule"))
        edit_model(model, without_label, tmp_path / "new", replacements={3: (image, BOX)})
    with pytest.raises(InputError, match="holds a run"):
        edit_model(model, phantoms, stored_run, [index])
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("role", "name"), [("test", "test"), ("valid", "validation")])
def test_held_out_image_is_refused_as_source_under_any_name(model, phantoms, tmp_path, role, name):
    held_out, trained = get_first_image(model, phantoms, role), get_first_image(model, phantoms, "train")
    Image.open(held_out.path).resize((200, 200)).save(copy := tmp_path / "copy.jpg", quality=85)
    relisted = replace(phantoms, images=phantoms.images.replace({trained.path: str(copy)}))
    for cohort, image in [
        (phantoms, held_out.image),
        (phantoms, held_out.path),
        (phantoms, copy),
        (relisted, trained.image),
    ]:
        with pytest.raises(InputError, match=f"is of a {name} patient"):
            edit_model(model, cohort, tmp_path / "new", replacements={3: (image, BOX)})
    verdicts = write_verdicts(tmp_path, model, {}, boxes=[{"label": "Mass", "image": held_out.image, "box": BOX}])
    with pytest.raises(InputError, match="not a training image"):
        edit_model(model, phantoms, tmp_path / "new", verdicts=verdicts)


def test_burned_in_annotation_is_refused_as_source(model, phantoms, tmp_path):
    trained, dataset = get_first_image(model, phantoms, "train"), Dataset()
    dataset.SOPClassUID, dataset.BurnedInAnnotation = uid.SecondaryCaptureImageStorage, "YES"
    dataset.set_pixel_data(resize_image(read_image(trained.path), 128), "MONOCHROME2", 8)
    dcmwrite(path := tmp_path / "image.dcm", dataset, enforce_file_format=True)
    relisted = replace(phantoms, images=phantoms.images.replace({trained.path: str(path)}))
    for cohort, image in [(phantoms, path), (relisted, trained.image), (relisted, trained.path)]:
        with pytest.raises(InputError, match="burned-in annotation"):
            edit_model(model, cohort, tmp_path / "new", replacements={3: (image, BOX)})


@pytest.fixture(scope="module")
def unboxed_model(phantoms, tmp_path_factory):
    """A model with a frozen encoder that was trained without the data's boxes."""
    settings = SMALL_MODEL | {"size": 96, "bs": 8, "max_epochs": 4, "changes": {"cut": 3, "box_weight": 0}}
    return train_model(phantoms, tmp_path_factory.mktemp("unboxed") / "run", **settings)


def get_box_entries(model, cohort, label, count):
    rows = cohort.subset(model.parts(cohort) == "train").boxes.query("label == @label")[:count]
    return [{"label": label, "image": row.image, "box": (128 * row[CORNERS]).tolist()} for _, row in rows.iterrows()]


def test_edit_of_run_without_boxes_trains_on_drawn_boxes_alone(unboxed_model, phantoms, tmp_path):
    entries = get_box_entries(unboxed_model, phantoms, "Effusion", 10)
    verdicts = write_verdicts(tmp_path, unboxed_model, {}, boxes=entries)
    edit = edit_model(unboxed_model, phantoms, tmp_path / "new", verdicts=verdicts)
    no_boxes = replace(phantoms, boxes=phantoms.boxes[:0])
    other = edit_model(unboxed_model, no_boxes, tmp_path / "other", verdicts=verdicts).model
    paths = phantoms.images.path[:4]
    assert np.allclose(edit.model.predict(paths), other.predict(paths), atol=1e-5)
    assert not np.allclose(edit.model.predict(paths), unboxed_model.predict(paths), atol=1e-3)

    def compute_fraction_in_box(model):
        boxes = {phantoms.images.image.tolist().index(entry["image"]): entry["box"] for entry in entries}
        fractions = [
            share_in_boxes(
                explanation.heatmap("Effusion", model.gallery.own("Effusion")[0]), [np.divide(boxes[index], 128)]
            )
            for index, explanation in model.explain_cohort(phantoms, boxes)
        ]
        return np.mean(fractions)

    assert compute_fraction_in_box(edit.model) > compute_fraction_in_box(unboxed_model) + 0.1
    methods = edit.model.evaluate(phantoms).methods
    assert "drawn box (" in methods and "Boxes drawn for edits: 10" in methods and "supervised the maps" not in methods


def test_later_edit_keeps_boxes_pinned_sources_and_drops(unboxed_model, phantoms, tmp_path):
    model, unseen = unboxed_model, make_phantoms(patients=10, size=128, seed=1)
    row = unseen.boxes.query("label == 'Effusion'").merge(unseen.images).iloc[0]
    kept, dropped = model.gallery.own("Mass")[0], model.gallery.own("Cardiomegaly")[0]
    verdicts = write_verdicts(
        tmp_path, model, {str(kept): {"verdict": "keep"}}, boxes=get_box_entries(model, phantoms, "Mass", 2)
    )
    replacements = {3: (row.path, 128 * row[CORNERS])}
    first = edit_model(model, phantoms, tmp_path / "first", [dropped], replacements, verdicts).model
    verdicts = write_verdicts(tmp_path, first, {}, boxes=get_box_entries(model, phantoms, "Nodule", 1))
    second = edit_model(first, phantoms, tmp_path / "second", verdicts=verdicts).model

    assert [edit["box_count"] for edit in second.record["edits"]] == [3, 4]
    for edited in (first, second):
        sources, view = edited.gallery.sources, edited.gallery.view(3)
        assert sources[3].image == row.image and sources[kept].image == model.gallery.sources[kept].image
        assert min(compute_source_similarity(edited, index) for index in (3, kept)) > 0.9999
        assert peak_in_boxes(view.heat(), view.boxes, 0.03) and dropped not in sources
        assert np.array_equal(edited.parts(unseen) == "train", unseen.patients == row.patient)
    assert set(model.parts(unseen)) == {""}


@pytest.mark.parametrize("version", [1, 3])
def test_older_run_is_trained_on_a_drawn_box(stored_run, phantoms, tmp_path, short_retraining, version):
    model = load_model(stored_run.with_name(f"format_{version}"))
    (entry,) = get_box_entries(model, phantoms, "Effusion", 1)
    edited = edit_model(model, phantoms, tmp_path, replacements={3: (entry["image"], entry["box"])}).model
    assert edited.gallery.sources[3].image == entry["image"] and compute_source_similarity(edited, 3) > 0.9999
    assert edited.calibration.is_fitted and edited.record["config"] == model.record["config"]
    encoder_names = [name for name in model.saved.tensors if name.startswith("backbone.")]
    assert all(np.array_equal(edited.saved.tensors[name], model.saved.tensors[name]) for name in encoder_names)


def test_review_offers_training_positives_without_a_box_first(model, phantoms, review):
    boxed = phantoms.boxes[::2]
    page = review.index.with_name("prototypes.html").read_text(encoding="utf-8")
    candidates = json.loads(re.search(r"const model = (.*);</script>", page)[1])["candidates"]
    for label, offered in zip(model.labels, candidates, strict=True):
        names = pd.Series([candidate["image"] for candidate in offered])
        assert names.isin(
            phantoms.images.image[(model.parts(phantoms) == "train") & (phantoms.targets[label] == 1)]
        ).all()
        has_box = names.isin(boxed.image[boxed.label == label])
        assert has_box.is_monotonic_increasing and has_box.nunique() == 2
