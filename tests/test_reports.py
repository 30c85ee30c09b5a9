import base64
import io
import json
import re
import shutil
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from xprotonet_nb.explain.html_report import write_pages
from xprotonet_nb.inference import Model, load_model
from xprotonet_nb.model.storage import write_model
from xprotonet_nb.outputs import lock_directory
from xprotonet_nb.review import review_model
from xprotonet_nb.utils import InputError


@pytest.fixture
def offline(monkeypatch):
    def refuse_connection(*args):
        raise AssertionError("used the network")

    monkeypatch.setattr(socket.socket, "connect", refuse_connection)
    monkeypatch.setattr(socket, "getaddrinfo", refuse_connection)


@pytest.fixture(scope="module")
def model(stored_run):
    return load_model(stored_run)


def read_text(path):
    return re.sub(r"base64,[\w+/=]*", "", path.read_text(encoding="utf-8"))


def read_report(page):
    return json.loads(page.with_suffix(".json").read_bytes())


def read_study_image(page):
    content = re.search(r'"study":\{"url":"[^,]*,([^"]*)', page.read_text(encoding="utf-8"))[1]
    return Image.open(io.BytesIO(base64.b64decode(content)))


def read_worklist(directory):
    return re.findall(r'<td><a href="[^"]*">([^<]*)', read_text(directory / "index.html"))


def list_files(directory):
    return [file for file in directory.rglob("[!.]*") if file.is_file()]


def copy_images(phantoms, rows, directory, names):
    for row, name in zip(rows, names, strict=True):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(phantoms.images.path[row], directory / name)
    return [directory / name for name in names]


def test_the_json_has_the_scores_their_sums_and_a_box_in_the_images_frame(model, phantoms, tmp_path, offline):
    Image.open(phantoms.images.path[0]).resize((600, 400)).save(wide := tmp_path / "wide.png")
    (page,) = model.write_reports(wide, tmp_path / "out")
    report, explanation = read_report(page), model.explain(wide)
    assert (report["image"], report["width"], report["height"]) == ("wide.png", 600, 400)
    assert [finding["label"] for finding in report["findings"]] == list(explanation.probabilities.nlargest(4).index)
    for finding in report["findings"]:
        assert sum(term["contribution"] for term in finding["prototypes"]) == pytest.approx(finding["logit"], abs=1e-5)
        calibrated = finding["slope"] * finding["logit"] + finding["intercept"]
        assert 1 / (1 + np.exp(-calibrated)) == pytest.approx(finding["score"])
        assert finding["call"] == (finding["score"] >= finding["threshold"])
        call = "positive" if finding["call"] else "negative"
        assert f"{finding['threshold']:.3f}, so the call is <b>{call}" in read_text(page)
        (x0, y0, x1, y1), heatmap = finding["box"], explanation.heatmap(finding["label"])
        assert 0 <= x0 < x1 <= 600 and 0 <= y0 < y1 <= 400 and np.isclose(heatmap[y0:y1, x0:x1].max(), 1, atol=0.05)


def test_finding_between_thresholds_is_not_ruled_out_and_collapsed(model, phantoms, tmp_path):
    path = phantoms.images.path[0]
    scores = model.explain(path).probabilities
    above, below = (1 + scores) / 2, scores / 2
    is_first, is_third_or_later = np.arange(4) == 0, np.arange(4) >= 2
    table = model.calibration.table.assign(
        threshold=below.where(is_first, above), prevalence=above.where(is_third_or_later, below / 2)
    )
    two_levels = Model(replace(model.saved, calibration=replace(model.calibration, table=table)))
    (page,) = two_levels.write_reports(path, tmp_path / "new")
    findings = pd.DataFrame(read_report(page)["findings"]).set_index("label").loc[model.labels]
    assert findings.call.tolist() == [True, False, False, False]
    assert findings.not_ruled_out.tolist() == [False, True, False, False]
    assert np.allclose(findings.rule_out_threshold, table.prevalence)
    groups = [group.split("</ul>")[0] for group in read_text(page).split('<ul class="findings">')[1:]]
    shown_labels = [set(re.findall('"label">([^<]*)', group)) for group in groups]
    assert shown_labels == [{model.labels[0]}, {model.labels[1]}, set(model.labels[2:])]
    assert '<details id="not-ruled-out">' in read_text(page)
    assert "1 not ruled out" in read_text(tmp_path / "new" / "index.html")

    (older_page,) = model.write_reports(path, tmp_path / "older")
    assert {(item["not_ruled_out"], item["rule_out_threshold"]) for item in read_report(older_page)["findings"]} == {
        (None, None)
    }
    for file in (older_page, older_page.with_name("index.html")):
        assert "not ruled out" not in read_text(file).partition("</main>")[0]


def test_an_image_keeps_its_resolution_up_to_2048_px(model, phantoms, tmp_path):
    image = Image.open(phantoms.images.path[0])
    pages = model.write_reports([image.resize((900, 1024)), image.resize((2000, 2500))], tmp_path)
    assert [read_study_image(page).size for page in pages] == [(900, 1024), (1638, 2048)]


@pytest.mark.parametrize("replacement", [Image.new("L", (300, 300)), None])
def test_page_shows_the_scored_image_after_its_file_changes_or_is_deleted(model, phantoms, tmp_path, replacement):
    Image.open(phantoms.images.path[0]).resize((300, 300)).save(path := tmp_path / "scan.png")
    explanation = model.explain(path)
    path.unlink()
    if replacement:
        replacement.save(path)
    (page,) = write_pages([explanation], {explanation.name: path.name}, tmp_path / "out")
    assert np.abs(np.asarray(read_study_image(page), int) - explanation.image.pixels).mean() < 3


def test_a_study_of_a_real_image_takes_under_400_kb(model, real_data, tmp_path):
    (page,) = model.write_reports(real_data / "originals" / "00000004_000.png", tmp_path)
    assert page.stat().st_size + page.with_suffix(".json").stat().st_size < 400_000


def test_pages_hold_no_training_name_path_or_header(model, phantoms, tmp_path, offline):
    copy_images(phantoms, (0, 0), tmp_path / "in", ("p1/view.png", "p2/view.png"))
    dicom = pydicom.Dataset()
    dicom.set_pixel_data(np.asarray(Image.open(phantoms.images.path[0]).convert("L")), "MONOCHROME2", 8)
    dicom.PatientName, dicom.PatientID, dicom.BodyPartExamined, dicom.Modality = ["SECRET"] * 3 + ["MR"]
    dicom.save_as(tmp_path / "in" / "scan.dcm")
    pages = model.write_reports(tmp_path / "in", tmp_path / "out")
    assert sorted(page.name for page in pages) == ["p1_view.html", "p2_view.html", "scan.html"]
    for file in list_files(tmp_path / "out"):
        text = read_text(file)
        assert not re.search(r"phantom_\d|https?:|secret", text, re.IGNORECASE) and str(tmp_path) not in text, file
        for link in re.findall(r'(?:href|src)="(?!data:|#)([^"#?]*)', text):
            assert (tmp_path / "out" / link).exists()


def test_a_withheld_image_has_its_reason_and_no_scores(model, tmp_path):
    Image.new("L", (128, 128)).save(black := tmp_path / "black.png")
    (page,) = model.write_reports(black, tmp_path / "out", png=True)
    report = read_report(page)
    assert report["withheld"] and "blank" in report["doubt"] and (tmp_path / "out" / "black-explained.png").exists()
    assert all(item["score"] is item["logit"] is item["call"] is item["box"] is None for item in report["findings"])
    assert "--score-all" not in read_text(page)
    assert "No scores: it is blank" in read_text(page) and "Mass" not in read_text(page)
    assert "Withheld: it is blank" in read_text(tmp_path / "out" / "index.html")

    assert model.write_reports(black, tmp_path / "out", score_all=True) == [page]
    assert read_report(page)["findings"][0]["score"] > 0 and "rely on these scores: it is blank" in read_text(page)


def test_a_second_explain_adds_to_the_directory(model, phantoms, tmp_path):
    first, second = copy_images(phantoms, (0, 1), tmp_path, ("patient0/view1.png", "patient1/view1.png"))
    pages = [model.write_reports(image, out := tmp_path / "out")[0] for image in (first, second, first, second)]
    assert pages[:2] == pages[2:] and read_worklist(out) == ["patient1/view1.png", "view1.png"]

    shutil.copy(phantoms.images.path[2], first)  # Another image at the same path
    assert model.write_reports(first, out)[0] not in pages and len(read_worklist(out)) == 3
    pages[0].unlink()
    model.write_reports(second, out)
    assert len(read_worklist(out)) == 2


def test_another_models_reports_are_added_beside_the_first(model, stored_run, phantoms, tmp_path):
    image, older = phantoms.images.path[0], load_model(stored_run.with_name("format_1"))
    (first,) = model.write_reports(image, tmp_path)
    before = {file: file.read_bytes() for file in list_files(tmp_path) if file.stem not in ("index", "worklist")}
    (second,) = older.write_reports(image, tmp_path)
    assert all(file.read_bytes() == content for file, content in before.items()) and first != second
    assert older.write_reports(image, tmp_path) == [second] and len(list(tmp_path.glob("prototypes*.html"))) == 2
    assert all(item.saved.id[:8] in read_text(tmp_path / "index.html") for item in (model, older))


def test_images_named_like_the_directorys_own_pages_get_other_names(model, phantoms, tmp_path):
    images = copy_images(phantoms, range(4), tmp_path, ("index.png", "Prototypes.png", "a/X.png", "b/x.png"))
    pages = model.write_reports(images, tmp_path / "out")
    assert [page.stem for page in pages] == ["index (2)", "Prototypes (2)", "X", "x (2)"]


@pytest.mark.parametrize("name", ["index.html", "prototypes.html", "phantom_0001_0.json", "phantom_0001_0.html"])
def test_no_foreign_file_is_replaced(model, phantoms, tmp_path, name):
    (foreign_file := tmp_path / name).write_bytes(b'{"age": 61}')
    with pytest.raises(InputError, match="was not replaced"):
        model.write_reports(phantoms.images.path[0], tmp_path)
    assert foreign_file.read_bytes() == b'{"age": 61}'


def test_an_interrupted_explain_lists_what_it_wrote(model, phantoms, tmp_path):
    (tmp_path / f"{Path(phantoms.images.path[1]).stem}.json").write_bytes(b"user data")
    with pytest.raises(InputError):
        model.write_reports(phantoms.images.path[:2], tmp_path)
    assert read_worklist(tmp_path) == [phantoms.images.image[0]]


def test_a_second_process_is_refused_while_the_directory_is_locked(command, stored_run, phantoms, tmp_path):
    arguments = [command, "explain", stored_run, phantoms.images.path[0], "--out", tmp_path, "--device", "cpu"]
    with lock_directory(tmp_path):
        result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "Another process" in result.stderr and not list_files(tmp_path)


def test_an_unreliable_label_is_marked_in_every_output(cli, model, phantoms, tmp_path):
    calibration = replace(model.calibration, caveats={"Mass": "validation could not distinguish it from chance"})
    write_model(replace(model.saved, calibration=calibration), run := tmp_path / "run")
    image = phantoms.images.path[model.predict(phantoms.images.path[:20]).Mass.argmax()]
    (page,) = load_model(run).write_reports(image, tmp_path / "out")
    assert [finding["label"] for finding in read_report(page)["findings"] if finding["caveat"]] == ["Mass"]
    assert all("from chance" in read_text(file) for file in (page, page.with_name("prototypes.html")))
    assert "Mass (unreliable)" in read_text(page) and ", unreliable" in read_text(page.with_name("index.html"))
    _, output, errors = cli("predict", run, image)
    assert pd.read_csv(io.StringIO(output)).unreliable_labels.tolist() == ["Mass"] and "from chance" in errors


def test_figures_have_colour_only_for_positive_predictions(model, phantoms):
    def measure_color(explanation):
        image = Image.open(io.BytesIO(explanation.plot(["Mass"]).encode(dpi=100)))
        red, _, blue, _ = np.asarray(image, int).transpose(2, 0, 1)
        return (red - blue)[:, : red.shape[1] // 7].clip(0).sum()  # The first panel is the input's evidence

    explanation = model.explain(phantoms.images.path[0])
    slope, intercept, threshold = model.calibration.table.loc["Mass", ["slope", "intercept", "threshold"]]
    logit = (np.log(threshold / (1 - threshold)) - intercept) / slope
    negative, weak, strong = (
        measure_color(replace(explanation, raw_logits=np.full(4, logit + margin / slope))) for margin in (-0.1, 0.3, 3)
    )
    assert 0 == negative < weak < strong


def test_names_and_stored_flags_are_in_every_report(model, phantoms, tmp_path):
    named = Model(
        replace(model.saved, notes={6: {"name": "round $a_$", "comment": "", "flags": ["looks at the border"]}})
    )
    (page,) = named.write_reports(phantoms.images.path[0], tmp_path, png=True)
    for file in (page, page.with_suffix(".json"), tmp_path / "prototypes.html"):
        assert "round $a_$" in read_text(file) and "looks at the border" in read_text(file)
    titles = [ax.get_title() for ax in named.explain(phantoms.images.path[0]).plot(["Mass"]).axes]
    assert any("round" in title and "flagged" in title for title in titles)


def test_a_review_of_a_few_unseen_patients_does_without_an_audit_and_training_cases(model, phantoms, tmp_path):
    few = phantoms.subset(np.flatnonzero(model.parts(phantoms) == "test")[:2])
    review = review_model(model, few, tmp_path, split="test")
    assert len(review.pages) == 2 and review.audit is None and "no similar cases" in repr(review)
    assert "There is no audit" in read_text(tmp_path / "prototypes.html")
    with pytest.raises(InputError, match="was not replaced"):
        model.write_reports(few.images.path[0], tmp_path)
    with pytest.raises(InputError, match="no validation patient of the run"):
        review_model(model, phantoms.subset(model.parts(phantoms) == "train"), tmp_path / "other")
    with pytest.raises(InputError, match="most=-1"):
        review_model(model, few, tmp_path / "other", most=-1)
