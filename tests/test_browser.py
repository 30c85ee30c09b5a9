"""The pages, opened from the disk in the system's Chromium, or with XPROTONET_TEST_BROWSER=firefox in its Firefox."""

import io
import json
import os
import re
import shutil
import time
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pypdf import PdfReader

from xprotonet_nb.data.geometry import resize_image
from xprotonet_nb.data.images import read_image
from xprotonet_nb.editing import edit_model
from xprotonet_nb.explain.explanation import PrototypeSet
from xprotonet_nb.explain.html_report import write_pages
from xprotonet_nb.inference import Model, load_model
from xprotonet_nb.model.network import Architecture, XProtoNet
from xprotonet_nb.model.storage import SavedModel
from xprotonet_nb.review import review_model
from xprotonet_nb.utils import InputError
from xprotonet_nb.verdicts import get_drawn_boxes

FIREFOX_PREFERENCES = {
    "security.fileuri.strict_origin_policy": True,  # As users have it: each file has its own localStorage
    "browser.sessionhistory.max_total_viewers": 0,  # Playwright loses a page that comes from the back-forward cache
    "browser.download.alwaysOpenPanel": False,
}
BROWSER_COMMANDS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox-esr", "firefox"),
}
TIMEOUT_SECONDS = 120  # For a busy machine
CANVAS = "#drawing > image-view .layers"
RENAME = {"Cardiomegaly": "Enlarged_Heart"}
EMPTY_VERDICT = {"name": "", "verdict": "", "comment": "", "replace": None}


@pytest.fixture(scope="module")
def download_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(download_directory):
    name = os.environ.get("XPROTONET_TEST_BROWSER", "chromium")
    executable = next(filter(None, map(shutil.which, BROWSER_COMMANDS[name])), None)
    if not executable:
        is_required = os.environ.get("CI") or "XPROTONET_TEST_BROWSER" in os.environ
        (pytest.fail if is_required else pytest.skip)(f"There is no {name} on the PATH")
    from playwright.sync_api import sync_playwright

    options = {"args": ["--disable-background-networking", "--disable-gpu"]}
    if name == "firefox":
        options = {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_PREFERENCES}
    with sync_playwright() as playwright:
        yield getattr(playwright, name).launch(executable_path=executable, downloads_path=download_directory, **options)


@pytest.fixture
def page(browser):
    """A laptop's tab with empty storage. No script may fail, or request anything that is not on the disk."""
    page, errors = browser.new_page(offline=True, viewport={"width": 1366, "height": 650}), []
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or errors.append(request))
    yield page
    if browser.browser_type.name == "firefox":  # Playwright can't close a tab that has printed
        page.goto("about:blank")
    else:
        page.close()
    assert not errors


def rename_labels(saved, labels, **changes):
    """Return `saved` with other labels. If they are more than it has, its own are repeated."""
    repeat_count = len(labels) // len(saved.labels)
    table = pd.concat([saved.calibration.table] * repeat_count).set_axis(labels)
    tensors = {name: np.tile(saved.tensors[name], (repeat_count, 1)) for name in ("head.active", "head.weights")}
    sources = {
        index + copy * saved.active.size: source
        for copy in range(repeat_count)
        for index, source in saved.sources.items()
    }
    return replace(
        saved,
        architecture=replace(saved.architecture, labels=tuple(labels)),
        calibration=replace(saved.calibration, table=table, **changes),
        tensors=saved.tensors | tensors,
        sources=sources,
    )


@pytest.fixture(scope="module")
def model(stored_run):
    """The stored model, with a PPV, a second threshold, an unreliable label, and a label with an underscore."""
    saved = load_model(stored_run).saved
    table = saved.calibration.table.assign(ppv=0.8, prevalence=0.03)
    saved = replace(saved, calibration=replace(saved.calibration, table=table))
    labels = [RENAME.get(label, label) for label in saved.labels]
    return Model(rename_labels(saved, labels, caveats={"Nodule": "it is no better than chance (AUC 0.57)"}))


@pytest.fixture(scope="module")
def review(model, phantoms, tmp_path_factory):
    return review_model(model, phantoms, tmp_path_factory.mktemp("review"), split="test", rename=RENAME)


@pytest.fixture(scope="module")
def reports(review):
    """Each study's findings by label, under its name."""
    contents = [json.loads(page.with_suffix(".json").read_bytes()) for page in review.pages]
    return {item["image"]: {finding["label"]: finding for finding in item["findings"]} for item in contents}


@pytest.fixture(scope="module")
def study_page(review, reports):
    """The page of the study with the most hits, of those that have a negative call too."""
    calls = [[item["call"] and item["truth"] + 1 for item in findings.values()] for findings in reports.values()]
    return review.pages[np.argmax([sum(item) * (0 in item) for item in calls])]


@pytest.fixture(scope="module")
def prototypes_url(review):
    return review.index.with_name("prototypes.html").as_uri()


@pytest.fixture(scope="module")
def explanation(model, phantoms):
    return model.explain(phantoms.images.path[0])


def get_rows(page):
    return page.locator("#studies tbody a").all_text_contents()


def capture_image(page):
    return np.asarray(Image.open(io.BytesIO(page.locator("#radiograph").screenshot())).convert("RGB"), int)


def count_colored_pixels(page):
    red, _, blue = capture_image(page).transpose(2, 0, 1)
    return (red - blue > 60).sum()


def drag_mouse(page, selector, start, end, **options):
    box = page.locator(selector).bounding_box()
    for (x, y), act in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        act(**options)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def navigate_by_key(page, key):
    start = re.split("[?#]", page.url)[0]
    with page.expect_navigation(url=lambda url: not url.startswith(start)):
        page.keyboard.press(key)


def get_viewport(page, selector="#radiograph"):
    return page.locator(selector).first.evaluate("view => view.viewport")


def click_and_answer(page, selector, is_confirmed):
    """Click a button that must ask a question, and return the question."""
    questions = []

    def answer_dialog(dialog):
        questions.append(dialog.message)
        (dialog.accept if is_confirmed else dialog.dismiss)()

    page.once("dialog", answer_dialog)
    page.click(selector)
    (question,) = questions
    return question


def draw_replacement(page, prototype):
    page.click(f"#prototype-{prototype} .replace")
    page.locator(".strip button").nth(4).click()
    drag_mouse(page, CANVAS, (0.75, 0.5), (0.25, 0.125))


@pytest.fixture
def save_verdicts(page, browser, download_directory):
    """A function that presses Save, moves the downloaded file to a path, and returns its content."""

    def download_file(path):
        if browser.browser_type.name == "firefox":  # Playwright gets no download event from Firefox
            page.click("#save")
            file, deadline = download_directory / "verdicts.json", time.monotonic() + TIMEOUT_SECONDS
            while not (file.exists() and file.read_bytes().endswith(b"\n}")):
                assert time.monotonic() < deadline, f"Firefox did not save {file}"
                time.sleep(0.05)
            file.replace(path)
        else:
            with page.expect_download() as download:
                page.click("#save")
            download.value.save_as(path)
        return json.loads(path.read_bytes())

    return download_file


def load_verdicts(page, path, content):
    path.write_text(json.dumps(content), encoding="utf-8")
    page.set_input_files("#verdicts input", path)


def write_explanations(explanations, directory):
    return write_pages(explanations, {explanation.name: explanation.name for explanation in explanations}, directory)


def find_broken_labels(page):
    """List the capitalized words that are split over two lines."""
    return page.evaluate("""() => {
        const nodes = document.createTreeWalker($("main"), NodeFilter.SHOW_TEXT), range = new Range(), broken = [];
        while (nodes.nextNode()) {
            for (const { 0: word, index } of nodes.currentNode.data.matchAll(/[A-Z][a-z]+/g)) {
                range.setStart(nodes.currentNode, index);
                range.setEnd(nodes.currentNode, index + word.length);
                if (new Set([...range.getClientRects()].map(({ top }) => Math.round(top))).size > 1) broken.push(word);
            }
        }
        return broken;
    }""")


def read_printed_pages(page):
    """Print on US Letter, which is shorter than A4."""
    scale = 2.54 if page.context.browser.browser_type.name == "firefox" else 1  # Playwright sends it inches for cm
    sheets = PdfReader(io.BytesIO(page.pdf(width=f"{8.5 * scale}in", height=f"{11 * scale}in"))).pages
    assert sheets[0].mediabox.width == pytest.approx(8.5 * 72, abs=2)
    return [" ".join(sheet.extract_text().split()) for sheet in sheets]


def test_worklist_opens_on_the_most_suspicious_study_and_shows_what_it_filters_by(page, review, reports):
    def rank_finding(finding):
        return finding["call"], finding["call"] and not finding["caveat"], round(finding["score"], 6)

    page.goto(review.index.as_uri())
    top = {name: max(findings.values(), key=rank_finding) for name, findings in reports.items()}
    assert get_rows(page) == sorted(sorted(top), key=lambda name: rank_finding(top[name]), reverse=True)
    for name, text in zip(get_rows(page), page.locator("#studies td.number small").all_text_contents(), strict=True):
        label, *remarks = text.split(", ")
        prediction = [] if top[name]["call"] else ["not ruled out" if top[name]["not_ruled_out"] else "negative"]
        assert label == top[name]["label"].replace("_", " ")
        assert remarks == prediction + (["unreliable"] if top[name]["caveat"] else [])
    findings = [finding for study in reports.values() for finding in study.values()]
    assert page.locator(".chip:not(.negative)").count() == sum(finding["call"] for finding in findings)
    page.select_option("[name=show]", "errors")
    assert set(get_rows(page)) == {
        name for name, study in reports.items() if any(item["call"] != item["truth"] for item in study.values())
    }
    page.select_option("[name=finding]", "Nodule")
    nodules = {name: study["Nodule"] for name, study in reports.items()}
    page.select_option("[name=show]", "notRuledOut")
    assert set(get_rows(page)) == {name for name, item in nodules.items() if item["score"] >= 0.03}
    for show, outcome in (("misses", (True, False)), ("alarms", (False, True)), ("hits", (True, True))):
        page.select_option("[name=show]", show)
        assert set(get_rows(page)) == {
            name for name, item in nodules.items() if (item["truth"], item["call"]) == outcome
        }


def test_keys_follow_the_worklist_which_keeps_its_state_and_marks_read_studies(page, review, reports):
    page.set_viewport_size({"width": 1366, "height": 400})
    page.goto(review.index.as_uri())
    page.select_option("[name=finding]", "Nodule")
    page.select_option("[name=show]", "")
    page.click("[data-sort=score]")
    names = sorted(sorted(reports), key=lambda name: round(reports[name]["Nodule"]["score"], 6))
    assert get_rows(page) == names
    press_keys(page, *"j" * 12)
    scroll_offset = page.evaluate("scrollY")
    assert scroll_offset > 300
    for key, index in (("Enter", 11), ("ArrowRight", 12), ("n", 13), ("ArrowLeft", 12), ("p", 11)):
        navigate_by_key(page, key)
        assert page.inner_text("h1") == names[index] and page.get_attribute(".current", "data-label") == "Nodule"
    navigate_by_key(page, "w")
    page.wait_for_selector(".read")
    assert get_rows(page) == names and page.locator(".read a").all_text_contents() == names[11:14]
    assert page.inner_text(":focus") == names[11] and page.evaluate("scrollY") == pytest.approx(scroll_offset, abs=2)

    navigate_by_key(page, "Enter")
    page.go_back()
    assert get_rows(page) == names and page.evaluate("scrollY") == pytest.approx(scroll_offset, abs=2)
    page.click("header >> text=Hits and errors")
    page.click("header >> text=Worklist")
    page.wait_for_selector(".read")
    assert get_rows(page) == names
    click_and_answer(page, "#mark-unread", True)
    page.wait_for_selector(".read", state="detached")


def test_study_opens_on_its_positive_findings_with_the_reason_on_the_first_screen(page, study_page, reports):
    page.goto(study_page.as_uri())
    findings = reports[page.inner_text("h1")]
    positive = {label.replace("_", " ") for label, item in findings.items() if item["call"]}
    assert all(label in page.inner_text(".lead") for label in positive)
    shown = page.locator(".findings .label:visible").all_inner_texts()
    assert set(shown[: len(positive)]) == positive and not page.locator("details[open]").count()
    assert page.locator("#radiograph").bounding_box()["height"] > 450 and page.locator("#radiograph .box.true").count()
    assert "sigmoid" not in page.inner_text(".current")

    visited, similar_cases = [], []
    for _ in findings:
        visited.append(label := page.get_attribute(".current", "data-label"))
        for selector in (".reason:visible", ".comparison:visible"):
            box = page.locator(f".current {selector}").bounding_box()
            assert box["y"] > 0 and box["y"] + box["height"] < 620
        assert ("8 in 10" in page.inner_text(".current")) == findings[label]["call"]
        if findings[label]["call"]:
            assert page.locator(".current .similar").bounding_box()["y"] < 650
            assert page.locator(".current .similar figure:has(svg.positive):has-text('% overlap')").count() == 4
            similar_cases.append(tuple(page.locator(".current .similar .detail").all_text_contents()[1:]))
        page.keyboard.press("ArrowDown")
    assert [label.replace("_", " ") for label in visited[: len(shown)]] == shown and set(visited) == set(findings)
    assert len(set(similar_cases)) == len(positive) > 1
    assert count_colored_pixels(page) == 0  # The last is a negative call
    page.click(".current summary")
    assert "sigmoid" in page.inner_text(".current")


def test_close_up_follows_the_heat_map_and_the_sentence_follows_the_prototype(page, explanation, tmp_path):
    left, right = np.zeros((2, *explanation.evidence.shape[1:]), np.float32)
    left[len(left) // 2, 0] = right[len(right) // 2, -1] = 1
    similarities = np.float32([[0.9, 0.6, 0.1]] * 4)
    maps = np.array([[right, right + 0.9 * left, left]] * 4)  # Only the last area peaks where the heat map does
    changes = {"evidence": np.array([left + 0.5 * right] * 4), "maps": maps, "similarities": similarities}
    study = replace(explanation, name="study", raw_logits=np.float32([100, -100, -100, -100]), **changes)
    page.goto(write_explanations([study], tmp_path)[0].as_uri())
    expected_reasons = {1: "blue looks like", 2: "blue is no close match to", 0: "outside the close-up, looks like"}
    for key, (prototype, reason) in zip("123", expected_reasons.items(), strict=True):
        page.keyboard.press(key)
        assert f"{reason} prototype {prototype}," in page.inner_text(".reason:visible")
        assert page.inner_text(".comparison:visible figure:nth-child(2)").strip() == f"Prototype {prototype}"
        viewport = get_viewport(page, ".comparison:visible image-view")
        assert viewport["zoom"] > 1.5 and viewport["x"] + 0.5 / viewport["zoom"] < 0.7
    assert (
        page.locator("#radiograph .line").evaluate_all(
            "lines => new Set(lines.map(line => getComputedStyle(line).stroke)).size"
        )
        == 2
    )
    page.keyboard.press("+")
    assert get_viewport(page) == viewport | {"zoom": 1.5}
    printed = " ".join(read_printed_pages(page))
    assert "looks like prototype 0" in printed and not re.search("[Pp]rototype [12]", printed)
    page.keyboard.press("j")
    assert "don't fit well enough" in page.inner_text(".reason:visible")


def test_image_zooms_pans_and_windows(page, study_page):
    page.goto(study_page.as_uri())
    layers, height = page.locator("#radiograph .layers"), page.locator("#radiograph").bounding_box()["height"]
    assert count_colored_pixels(page) > 100
    page.fill(".viewer [name=overlay]", "0")
    plain, whole = capture_image(page), layers.bounding_box()
    assert count_colored_pixels(page) == 0

    page.mouse.move(whole["x"] + 100, whole["y"] + 100)
    page.mouse.wheel(0, -120)
    page.wait_for_selector("#radiograph.zoomed")
    zoomed = layers.bounding_box()
    assert (whole["x"] + 100 - zoomed["x"]) / zoomed["width"] == pytest.approx(100 / whole["width"], abs=0.005)
    drag_mouse(page, "#radiograph", (0.5, 0.5), (0.5, 0.4))
    assert layers.bounding_box()["y"] == pytest.approx(zoomed["y"] - 0.1 * height, abs=3)
    page.keyboard.press("Shift+ArrowRight")
    assert layers.bounding_box()["x"] == pytest.approx(zoomed["x"] - 0.1 * whole["width"], abs=3)
    page.keyboard.press("0")
    assert layers.bounding_box() == whole

    page.fill(".viewer [name=brightness]", "1.5")
    assert capture_image(page).mean() > 1.2 * plain.mean()
    page.keyboard.press("0")
    drag_mouse(page, "#radiograph", (0.5, 0.5), (0.7, 0.5), button="right")
    assert capture_image(page).std() > 1.2 * plain.std()
    press_keys(page, "0", "i")
    assert np.corrcoef(capture_image(page)[:, 60:-60].ravel(), plain[:, 60:-60].ravel())[0, 1] < -0.8


def test_enlarged_comparison_has_names_brightness_and_a_full_resolution_prototype(page, model, phantoms, tmp_path):
    source = model.saved.sources[1]  # Pretend that its file had 512 px, of which the model holds only the input
    source_row = phantoms.images.image.tolist().index(source.image)
    Image.open(phantoms.images.path[source_row]).resize((512, 512)).save(path := tmp_path / source.image)
    source = replace(source, shape=(512, 512), resized_image=resize_image(read_image(path), model.size))
    cohort = phantoms.subset([source_row, np.argmax(model.parts(phantoms) == "valid")])
    cohort = replace(cohort, images=cohort.images.assign(path=[str(path), cohort.images.path[1]]))
    model = Model(replace(model.saved, sources=model.saved.sources | {1: source}))
    (study_page,) = review_model(model, cohort, tmp_path / "review", rename=RENAME).pages
    page.goto(f"{study_page.as_uri()}#prototype-1")
    page.keyboard.press("c")
    label = "Enlarged Heart"
    study_caption, prototype_caption = page.locator("#enlarged figcaption").all_inner_texts()
    assert study_caption == f"This study: {page.inner_text('h1')}, {label}"
    assert prototype_caption.startswith(f"Prototype 1, {label}, similarity")
    assert [view.bounding_box()["width"] > 600 for view in page.locator("#enlarged image-view").all()] == [True, True]
    page.fill("#enlarged [name=brightness]", "1.5")
    for image in page.locator("#enlarged .pixels").all():
        assert "brightness(1.5)" in image.evaluate("image => getComputedStyle(image).filter")
    assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 512 > model.size
    page.keyboard.press("0")
    assert get_viewport(page, "#enlarged image-view")["zoom"] == 1


def test_back_restores_the_study_which_shows_the_readers_name_and_rejection(page, study_page):
    def get_state():
        filters = page.locator("#radiograph .pixels").evaluate("image => getComputedStyle(image).filter")
        scroll_offset = page.locator(".panel").evaluate("panel => Math.round(panel.scrollTop)")
        return page.get_attribute(".match:visible", "data-hash"), get_viewport(page), filters, scroll_offset

    page.goto(study_page.as_uri())
    title = page.inner_text("h1")
    press_keys(page, "j", "2", "+", "Shift+ArrowDown", "i")
    page.locator(".panel").evaluate("panel => panel.scrollTo(0, 40)")
    state = get_state()
    assert state[1]["zoom"] == 1.5 and "invert(1)" in state[2] and state[3] == 40
    navigate_by_key(page, "v")
    page.keyboard.press("Tab")
    assert page.inner_text(f"{state[0]} :focus") == f"\u2039 Back to {title}"
    page.fill(f"{state[0]} [name=name]", "Round edge")
    page.click(f"{state[0]} [value=reject]")
    navigate_by_key(page, "b")
    page.wait_for_selector(".match:visible >> text=You rejected this prototype")
    assert get_state() == state and "“Round edge”" in page.inner_text(".reason:visible")
    navigate_by_key(page, "w")
    page.go_back()
    assert get_state() == state


def test_next_follows_the_worst_cases_and_a_prototypes_neighbors(page, review, reports, prototypes_url, model):
    page.goto(review.index.with_name("cases.html").as_uri())
    links = page.locator("section", has_text="Effusion").locator(".outcomes > div").last.locator("figure a")
    names = [text.split()[-1] for text in links.all_inner_texts()]
    hits = {name: study["Effusion"]["score"] for name, study in reports.items() if study["Effusion"]["truth"]}
    assert names[0] == max(hits, key=hits.get) and names != sorted(names)
    links.first.focus()
    scroll_offset = page.evaluate("scrollY")
    for key, name in zip(["Enter", "n", "n", "n"], names, strict=False):
        navigate_by_key(page, key)
        assert page.inner_text("h1") == name and page.get_attribute(".current", "data-label") == "Effusion"
    assert page.get_attribute("#next", "href") is None
    navigate_by_key(page, "b")
    assert page.inner_text("h1") == "Hits and errors" and page.evaluate("scrollY") == pytest.approx(
        scroll_offset, abs=2
    )

    for prototype in model.gallery.own("Mass")[:2]:
        page.goto(prototypes_url)
        page.locator(f"#prototype-{prototype} .cases a").first.focus()
        for key, position in (("Enter", "1 of"), ("n", "2 of")):
            navigate_by_key(page, key)
            assert f"prototype {prototype}," in page.inner_text(".reason:visible")
            assert page.inner_text("#position").startswith(position)


def test_verdicts_survive_a_reload_and_their_file_goes_through_edit(
    page, save_verdicts, prototypes_url, model, phantoms, tmp_path, monkeypatch
):
    monkeypatch.setattr("xprotonet_nb.retraining._MIN_STEP_COUNT", 0)  # The fit is not measured here
    page.goto(prototypes_url)
    first, second, third = model.gallery.own("Mass")
    page.fill(f"#prototype-{first} [name=name]", "<i>round</i>")
    page.fill(f"#prototype-{second} [name=comment]", "a rib\nand a tube")
    assert page.locator(f"#prototype-{second} textarea").evaluate("area => area.scrollHeight <= area.clientHeight")
    for index in (first, second, third):
        page.click(f"#prototype-{index} [value=reject]")
    assert "no score for Mass" in page.inner_text("#warning")
    page.click(f"#prototype-{first} [value=keep]")
    draw_replacement(page, third)
    page.click("[value=use]")
    page.click("#finding-1 .draw-boxes")
    page.keyboard.press("Enter")  # Skips the first image
    drag_mouse(page, CANVAS, (0.25, 0.5), (0.75, 0.75))
    press_keys(page, "Enter", "u")
    assert re.search("image 2 of .* Removed the box 32, 64, 96, 96", page.inner_text("#drawing .corners"))
    drag_mouse(page, CANVAS, (0.5, 0.5), (0.503, 0.503))  # A click that slips is no box
    for _ in range(10):
        drag_mouse(page, CANVAS, (0.25, 0.25), (0.5, 0.75))
        page.keyboard.press("Enter")
    page.keyboard.press("Escape")

    page.reload()
    assert page.input_value(f"#prototype-{first} [name=name]") == "<i>round</i>" and page.is_hidden("#warning")
    assert page.is_visible(f"#prototype-{third} .drawn")
    saved = save_verdicts(path := tmp_path / "verdicts.json")
    drawn = saved["prototypes"][str(third)]["replace"]
    images = [candidate["image"] for candidate in page.evaluate("model.candidates[1]")[1:11]]
    assert saved["boxes"] == [{"label": "Effusion", "image": image, "box": [32, 32, 64, 96]} for image in images]
    assert saved["model"] == model.saved.id and drawn["box"] == [32, 16, 96, 64]
    assert saved["prototypes"][str(first)] == EMPTY_VERDICT | {"name": "<i>round</i>", "verdict": "keep"}
    assert saved["prototypes"][str(second)] == EMPTY_VERDICT | {"comment": "a rib\nand a tube", "verdict": "reject"}
    row = phantoms.images.image.tolist().index(drawn["image"])
    assert model.parts(phantoms)[row] == "train" and phantoms.targets.Mass[row] == 1
    page.evaluate("localStorage.clear()")
    page.reload()
    assert page.is_disabled("#save")
    page.set_input_files("#verdicts input", path)
    page.wait_for_selector("text=1 kept, 1 rejected and 1 replaced, of 11. Boxes: 10")

    edited = edit_model(model, phantoms, tmp_path / "edited", verdicts=path, rename=RENAME).model
    assert second not in edited.gallery.sources and edited.gallery.sources[third].boxes == [[0.25, 0.125, 0.75, 0.5]]
    assert get_drawn_boxes(edited).to_numpy().tolist()[:-1] == [
        [image, "Effusion", 0.25, 0.25, 0.5, 0.75] for image in images
    ]
    assert "test" not in edited.parts(phantoms)
    page.goto(edited.write_reports(phantoms.images.path[0], tmp_path / "out")[0].as_uri())
    assert f"Prototype {first} “<i>round</i>”" in page.text_content("[data-label=Mass] .tabs")


def test_loading_merges_asks_about_conflicts_and_can_be_undone(page, save_verdicts, prototypes_url, model, tmp_path):
    page.goto(prototypes_url)
    page.fill("#prototype-0 [name=comment]", "local comment")
    page.fill("#prototype-1 [name=name]", "local name")
    draw_replacement(page, 2)
    page.click("[value=use]")
    before = save_verdicts(tmp_path / "before.json")
    box = before["prototypes"]["2"]["replace"] | {"label": model.labels[0]}
    entries = {"0": {"verdict": "keep", "comment": ""}, "1": {"name": "file name"}, "2": {"verdict": "reject"}}
    content = before | {"prototypes": entries, "boxes": [box]}

    load_verdicts(page, tmp_path / "cancelled.json", content)
    page.click("#conflicts [value=cancel]")
    page.wait_for_selector("text=cancelled.json was not loaded")
    assert save_verdicts(tmp_path / "unchanged.json") == before
    load_verdicts(page, tmp_path / "other.json", content)
    page.click("#conflicts >> text=file name")
    assert page.locator("#conflicts fieldset").count() == 2
    page.click("#conflicts [value=merge]")
    page.wait_for_selector("text=Merged other.json")
    merged = save_verdicts(tmp_path / "merged.json")
    assert merged["boxes"] == [box] and merged["prototypes"] == {
        "0": EMPTY_VERDICT | {"verdict": "keep", "comment": "local comment"},
        "1": EMPTY_VERDICT | {"name": "file name"},
        "2": before["prototypes"]["2"],
    }
    page.reload()
    for button, expected in (("#undo", before), ("#redo", merged)):
        page.click(button)
        assert save_verdicts(tmp_path / "current.json") == expected


def test_page_refuses_the_files_that_edit_refuses(page, prototypes_url, model, phantoms, tmp_path):
    page.goto(prototypes_url)
    box = {"label": model.labels[0], "image": page.evaluate("model.candidates[0][0].image"), "box": [0, 0, 50, 50]}
    invalid_parts = {
        "another model": {"model": "0"},
        "not a file of verdicts": {"reviewed": ["[]"]},
        "no prototype 99": {"prototypes": {"99": {}}},
        "prototype 0 is damaged": {"prototypes": {"0": 5}},
        "prototype 1 is damaged": {"prototypes": {"1": {"verdict": "maybe"}}},
        "no finding Hernia": {"boxes": [box | {"label": "Hernia"}]},
        "boxes is damaged": {"boxes": [box | {"box": [50, 50, 0, 0]}]},
        "outside that image": {"boxes": [box | {"box": [0, 0, 50, 500]}]},
        "no verdicts": {},
    }
    path, header = tmp_path / "bad.json", {"generator": "xprotonet_nb", "model": model.saved.id, "prototypes": {}}
    for message, parts in invalid_parts.items():
        load_verdicts(page, path, header | parts)
        page.wait_for_selector(f"#status:has-text('bad.json was not loaded'):has-text('{message}')")
        with pytest.raises(InputError):
            edit_model(model, phantoms, tmp_path / "edited", verdicts=path, rename=RENAME)
    assert page.is_disabled("#undo")
    load_verdicts(page, path, header | {"boxes": [box | {"image": "unknown.png"}]})
    page.wait_for_selector("text=can't check the boxes on unknown.png")


def test_no_button_or_click_deletes_a_drawn_box_in_silence(page, prototypes_url):
    page.goto(prototypes_url)
    description = "the box 32, 16, 96, 64"
    draw_replacement(page, 0)
    drag_mouse(page, CANVAS, (0.5, 0.5), (0.503, 0.503))
    assert description in click_and_answer(page, "#drawing [value=cancel]", False)
    assert "Discard" in click_and_answer(page, "#true-box", False)
    page.keyboard.press("Escape")  # Playwright declines the question
    for index in (0, 4):
        page.locator(".strip button").nth(index).click()
    page.click("[value=use]")
    for button in ("[value=keep]", "[value=reject]", ".replacement button"):
        assert description in click_and_answer(page, f"#prototype-0 {button}", False)
    page.click("#prototype-0 .replace")
    drag_mouse(page, CANVAS, (0.1, 0.1), (0.4, 0.4))
    assert description in click_and_answer(page, "[value=use]", False)
    click_and_answer(page, "#drawing [value=cancel]", True)
    assert description in page.inner_text("#prototype-0")
    click_and_answer(page, "#prototype-0 [value=reject]", True)
    assert description not in page.inner_text("#prototype-0")
    page.keyboard.press("u")
    assert description in page.inner_text("#prototype-0")


def test_audit_page_is_one_file_with_the_flagged_first_an_index_and_the_next_command_last(page, review, tmp_path):
    table = review.audit.prototypes
    flagged = table.assign(flags=np.where(table.label == "Mass", "source_box, wide", ""))
    audit = replace(review.audit, prototypes=flagged, labels=review.audit.labels.assign(flags=""))
    audit.write_page(path := tmp_path / "audit.html")
    page.goto(path.as_uri())
    assert all(title.startswith("Mass") for title in page.locator(".prototype h3").all_inner_texts()[:3])
    text = page.inner_text("main")
    assert text.strip().endswith(audit.next_command) and audit.advice in page.inner_text("#suggestion")
    assert "Never tested" in text and "covers over half of the image" in text and "source_box" not in text
    assert page.locator("dl").last.locator("dt").count() == len(table.columns[2:-1])
    page.wait_for_function("[...document.querySelectorAll('.cases .pixels')].every(image => image.naturalWidth)")
    for link, heading in (("What to do next", "#next h2"), ("Effusion", "#finding-1 h2")):
        page.click(f"#verdicts >> text={link}")
        bar, box = page.locator("#verdicts").bounding_box(), page.locator(heading).bounding_box()
        assert page.inner_text(heading) == link and 0 < bar["y"] + bar["height"] <= box["y"] < 650


def test_every_page_fits_390_px_in_a_radiologists_terms(page, review, study_page):
    page.set_viewport_size({"width": 390, "height": 800})
    for name in ("index.html", "cases.html", "prototypes.html", study_page.name):
        page.goto(study_page.with_name(name).as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, name
        assert not find_broken_labels(page), name
        text = page.evaluate("""() => {
            const body = document.body.cloneNode(true);
            for (const element of body.querySelectorAll("script, pre")) element.remove();
            return [...body.querySelectorAll("[title]")].map(element => element.title).join(" ") + body.textContent;
        }""")
        assert "Enlarged Heart" in text
        assert not re.findall(r"_|--\w|AUC|PPV|\bpx\b|logit|n/a", re.sub(r"phantom_\w+\.png", "", text)), name
    box = page.locator("#radiograph").bounding_box()
    assert box["width"] == page.evaluate("document.documentElement.clientWidth")  # Less any scroll bar
    assert box["width"] > 370 and box["y"] + box["height"] < 800


def test_study_with_16_positive_findings_prints_whole_on_two_pages(page, model, explanation, tmp_path):
    labels = [*(f"Pleural_Thickening_{index}" for index in range(15)), "Hydropneumothorax"]
    saved = rename_labels(model.saved, labels, caveats=dict.fromkeys(labels[::2], model.calibration.caveats["Nodule"]))
    notes = {index: {"name": "Round edge", "flags": ["covers over half of the image"]} for index in saved.sources}
    arrays = {name: np.concatenate([getattr(explanation, name)] * 4) for name in ("similarities", "maps", "evidence")}
    gallery, logits = PrototypeSet(replace(saved, notes=notes)), np.full(16, 100, np.float32)
    study = replace(explanation, name="scan.png", gallery=gallery, raw_logits=logits, **arrays)
    page.goto(write_explanations([study], tmp_path)[0].as_uri())
    box = page.locator(".comparison:visible").bounding_box()
    assert box["y"] + box["height"] < 620 and not find_broken_labels(page)
    press_keys(page, *"j" * 9, "+", "+", "o", "i")
    date = page.inner_text("footer span").split(" · ")[-1]
    printed_pages = read_printed_pages(page)
    assert len(printed_pages) == 2 and " ".join(printed_pages).count("The area outlined in blue") == 7
    for text in ("scan.png", model.saved.id[:8], date, "not a medical device"):
        assert all(text in printed_page for printed_page in printed_pages)

    # Firefox can't emulate print, so apply the print rules to the screen
    page.evaluate("""[...document.styleSheets[0].cssRules].filter(rule => rule.media).forEach(
        rule => rule.media.mediaText = rule.media.mediaText === "print" ? "all" : "not all")""")
    assert page.locator("#radiograph .layers").bounding_box() == pytest.approx(
        page.locator("#radiograph").bounding_box(), abs=1
    )
    assert count_colored_pixels(page) > 100
    assert "invert(0)" in page.locator("#radiograph .pixels").evaluate("image => getComputedStyle(image).filter")


@pytest.mark.parametrize(
    ("changes", "expected_text", "absent_count"),
    [
        ({"resized_image": None}, "shared without its prototypes' radiographs", 2),
        ({"is_cropped": True}, "holds only its prototypes' areas", 0),
        ({"resized_image": None, "image": ""}, "Only its authors can supply them", 2),
    ],
)
def test_published_model_says_how_to_get_its_images(
    page, model, explanation, tmp_path, changes, expected_text, absent_count
):
    sources = {index: replace(source, **changes) for index, source in model.saved.sources.items()}
    gallery = PrototypeSet(
        replace(model.saved, sources=sources, record=model.record | {"prototype_data": "kaggle:a/b"})
    )
    (path,) = write_explanations([replace(explanation, name="study", gallery=gallery)], tmp_path)
    page.goto(f"{path.as_uri()}#finding-0")
    assert page.locator(".comparison:visible .absent").count() == absent_count
    for selector in (".current .missing-images", "main > .missing-images"):
        assert expected_text in page.inner_text(selector)
        assert ("--prototype-data kaggle:a/b" in page.text_content(selector)) == ("image" not in changes)
        page.goto(path.with_name("prototypes.html").as_uri())


def create_black_box(model):
    network = XProtoNet(Architecture("test_resnet", tuple(model.labels), 64, "blackbox"), pretrained=False).eval()
    for parameter in network.head.parameters():
        parameter.data += 0.1
    return Model(SavedModel.from_network(network, {}, model.record, model.saved.provenance, model.calibration))


def prune_model(model):
    active = model.saved.active.copy()
    active[2] = active[0, 1] = False
    sources = {index: source for index, source in model.saved.sources.items() if active.flat[index]}
    return Model(replace(model.saved, tensors=model.saved.tensors | {"head.active": active}, sources=sources))


@pytest.mark.parametrize(
    ("kind", "expected_text"),
    [("black box", "class activation map"), ("uncalibrated", "raw score"), ("pruned", "prototypes were pruned")],
)
def test_one_study_by_each_kind_of_model(page, model, stored_run, phantoms, tmp_path, kind, expected_text):
    makers = {"black box": create_black_box, "pruned": prune_model}
    other = makers[kind](model) if kind in makers else load_model(stored_run.with_name("format_1"))
    other.write_reports(phantoms.images.path[0], tmp_path)
    page.goto((tmp_path / "index.html").as_uri())
    page.click("#studies tbody a")
    page.wait_for_selector("text=1 of 1")
    text = ""
    for _ in range(4):
        page.keyboard.press("j")
        text += page.inner_text("main")
    assert expected_text in text and "nan" not in text.split() and page.get_attribute("#next", "href") is None
    assert ("positive" in text) == (kind != "uncalibrated")
    page.click("header >> text=Prototypes")
    page.wait_for_selector("text=The model's prototypes >> visible=true")
    assert page.locator(".prototype").count() == len(other.prototypes)


def test_worklist_sorts_names_numerically_searches_and_shows_borderline_calls(page, model, explanation, tmp_path):
    slope, intercept, threshold = (
        model.calibration.table[name].to_numpy() for name in ("slope", "intercept", "threshold")
    )
    margins = [-3] * 9 + [-0.1, 0.1, 3]
    logits = [
        (np.log(threshold / (1 - threshold)) + np.array([-3, margin, -3, -3]) - intercept) / slope for margin in margins
    ]
    studies = [
        replace(explanation, name=f"scan {index}", raw_logits=row, source=None) for index, row in enumerate(logits)
    ]
    write_explanations(studies, tmp_path)
    page.goto((tmp_path / "index.html").as_uri())
    page.click("[data-sort=name]")
    names = [study.name for study in studies]
    assert get_rows(page) == names and page.locator(".chip:visible").count() == 2  # The positive calls alone
    page.select_option("[name=show]", "borderline")
    assert get_rows(page) == names[9:11] and page.locator(".chip:visible:has-text('borderline')").count() == 2
    assert page.locator("td.number small").all_text_contents() == ["Effusion, not ruled out", "Effusion"]
    page.select_option("[name=finding]", "Effusion")
    for show, expected in (("positive", names[10:]), ("negative", names[:10]), ("", names)):
        page.select_option("[name=show]", show)
        assert get_rows(page) == expected
    page.fill("[name=search]", "SCAN 1")
    assert page.inner_text("#count") == "3 of 12"


def test_users_text_stays_text(page, model, explanation, tmp_path):
    text = "</script><img src=x onerror=alert(1)> & {{ 1 }} \"'"
    notes = {0: {"name": text, "comment": f"</textarea>{text}", "flags": [text]}}
    saved = rename_labels(model.saved, (text, "__proto__", "constructor", "胸水"), caveats={})
    gallery, names = PrototypeSet(replace(saved, notes=notes)), [f"{text}.png", "胸部 #é%20?.png"]
    pages = write_explanations(
        [replace(explanation, name=name, source=None, gallery=gallery) for name in names], tmp_path
    )
    page.goto((tmp_path / "index.html").as_uri())
    page.select_option("[name=finding]", text)
    page.select_option("[name=show]", "")
    assert get_rows(page) == names
    page.click("#studies tbody a")
    assert text in page.inner_text(".current h2") and page.title() == names[0]
    page.click(".current .tabs button:has-text('Prototype 0')")
    page.click(".current .verdict-link:visible")
    assert page.input_value(":target textarea") == notes[0]["comment"] and names[0] in page.inner_text("#back")
    navigate_by_key(page, "b")
    navigate_by_key(page, "n")
    assert page.title() == names[1] and pages[1].name in unquote(page.url)
