"""The site that `make docs` builds, in a browser with a phone's screen."""

import os
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from playwright.sync_api import expect, sync_playwright

SITE = Path(__file__).parents[1] / "_docs"
PHONE_WIDTH = 390
TIMEOUT_MS = 180_000  # The other tests may be using every core
MEASURE_PAGE = """() => {
    document.querySelectorAll("details").forEach(details => details.open = true);
    const images = [...document.querySelectorAll("main img")], getSource = image => image.getAttribute("src");
    return {
        width: document.documentElement.scrollWidth,
        image_count: images.length,
        without_alt: images.filter(image => !image.alt.trim()).map(getSource),
        without_lightbox: images.filter(image => !image.closest("a.lightbox")).map(getSource),
        equation_count: document.querySelectorAll("main math").length,
        unrendered_equations: [...document.querySelectorAll("main span.math")].map(span => span.textContent),
    };
}"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not (executable and SITE.exists()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("These tests need Chromium, and `make docs` before them")
    with sync_playwright() as playwright:
        no_other_host = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=executable, args=[no_other_host])


@pytest.fixture(scope="module")
def origin():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=SITE)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def page(browser, origin):
    page = browser.new_page(base_url=origin, viewport={"width": PHONE_WIDTH, "height": 800})
    page.set_default_timeout(TIMEOUT_MS)
    return page


@pytest.fixture(scope="module")
def measurements(page):
    """Each page's measurements and requested URLs, by its path."""
    urls, results = [], {}
    page.on("request", lambda request: urls.append(request.url))
    for path in sorted(SITE.rglob("*.html")):
        page.goto(name := path.relative_to(SITE).as_posix())
        results[name] = page.evaluate(MEASURE_PAGE) | {"urls": urls.copy()}
        urls.clear()
    assert {"index.html", "reference.html"} < results.keys()
    return results


def select_nonempty(measurements, key):
    return {name: result[key] for name, result in measurements.items() if result[key]}


def test_no_page_is_wider_than_phone(measurements):
    assert not {name: result["width"] for name, result in measurements.items() if result["width"] > PHONE_WIDTH}


def test_no_page_requests_another_host(measurements, origin):
    urls = [(name, url) for name, result in measurements.items() for url in result["urls"]]
    assert urls and not [(name, url) for name, url in urls if not url.startswith((origin, "data:"))]


def test_equations_are_mathml(measurements):
    assert select_nonempty(measurements, "equation_count")
    assert not select_nonempty(measurements, "unrendered_equations")


def test_images_have_alt_text(measurements):
    assert select_nonempty(measurements, "image_count")
    assert not select_nonempty(measurements, "without_alt")


def test_images_can_be_enlarged(measurements, page):
    assert not select_nonempty(measurements, "without_lightbox")
    page.goto("index.html")
    page.locator("main img").first.click()
    expect(page.locator(".glightbox-container .gslide.current img")).to_be_visible(timeout=TIMEOUT_MS)


@pytest.mark.parametrize(
    ("query", "expected_pages"),
    [
        ("install", {"index.html"}),
        ("installation", {"index.html"}),
        ("predict", {"cli.html", "inference.html"}),  # The command, or the method
        ("push", {"training/push.html"}),
        ("spreadsheet", {"tutorials/own_files.html"}),
    ],
)
def test_search_finds_page_first(page, query, expected_pages):
    page.goto("encoders.html")
    page.locator("#quarto-search button").click()
    page.locator("input.aa-Input").fill(query)
    first_path = page.locator("a.search-result-link").first.evaluate("link => link.pathname")
    assert (first_path.removeprefix("/") or "index.html") in expected_pages
