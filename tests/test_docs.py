"""The sources of the docs: their order, links and reference, and the README's figures and commands."""

import io
import json
import re
import runpy
import shlex
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import xprotonet_nb
from xprotonet_nb.data.phantoms import make_phantoms

ROOT = Path(__file__).parents[1].resolve()
NBS, RESULTS = ROOT / "nbs", ROOT / "results"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
MARKDOWN_FILES = [*ROOT.glob("*.md"), RESULTS / "README.md"]
SIDEBAR = re.findall(r"(?m)\S+\.(?:ipynb|qmd)$", (NBS / "sidebar.yml").read_text(encoding="utf-8"))
README = (ROOT / "README.md").read_text(encoding="utf-8")


def read_markdown(path):
    """Return a notebook's Markdown cells and Markdown outputs, or a Markdown file's text."""
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    cells = json.loads(path.read_bytes())["cells"]
    texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown"]
    outputs = (output for cell in cells for output in cell.get("outputs", []))
    return "\n\n".join(texts + ["".join(output.get("data", {}).get("text/markdown", "")) for output in outputs])


def remove_code_blocks(text):
    return re.sub(r"(?s)```.*?```", "", text)


def find_anchors(text):
    """Return the ids that Quarto gives to the headings in `text`."""
    headings = (re.sub(r"[^\w\s.-]", "", heading).lower() for heading in re.findall(r"(?m)^#+ (.*)", text))
    automatic_ids = {re.sub(r"^[^a-z]+", "", "-".join(heading.split())) for heading in headings}
    return automatic_ids | set(re.findall(r"{#(.*?)}", text))


@pytest.fixture(scope="module")
def reference():
    """The API reference as Markdown."""
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(NBS / "reference.qmd.py"))
    return output.getvalue()


def test_sidebar_lists_every_page_once():
    assert sorted(SIDEBAR) == sorted(["reference.qmd", *(path.relative_to(NBS).as_posix() for path in NOTEBOOKS)])


def test_notebooks_are_numbered_in_sidebar_order():
    prefixes = defaultdict(list)
    for path in map(Path, SIDEBAR):
        if path.suffix == ".ipynb" and path.name != "index.ipynb":
            prefixes[path.parent].append(path.name[:3])
    for directory, actual in prefixes.items():
        assert actual == [f"{number:02}_" for number in range(1, len(actual) + 1)], directory


def test_links_resolve(reference):
    pages = {path: remove_code_blocks(read_markdown(path)) for path in NOTEBOOKS + MARKDOWN_FILES}
    pages[NBS / "reference.qmd"] = reference
    links = [
        (page, link)
        for page, text in pages.items()
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`|\$[^$\n]*\$", "", text))
    ]
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        leaves_site = NBS in page.parents and NBS not in target.parents
        has_anchor = not anchor or anchor in find_anchors(pages.get(target, ""))
        if leaves_site or not has_anchor or not (target in pages or target.exists()):
            broken.append(f"{page.name}: {link}")
    assert links and not broken, "\n".join(broken)


def test_reference_opens_with_exported_names(reference):
    entries = re.findall(r"(?m)^## `(\w+)`", reference)
    assert entries[: len(xprotonet_nb.__all__)] == xprotonet_nb.__all__
    assert len(entries) == len(set(entries))
    assert {"Model.predict", "Model.evaluate", "Explanation.heatmap"} <= find_anchors(reference)


def test_reference_gives_each_parameter_a_meaning(reference):
    entries = re.findall(r"(?ms)^##+ `([\w.]+)`.*?\{\.text-muted\}\n\n(.*?)(?=^#|\Z)", reference)
    undescribed = [name for name, text in entries if not text.split("\n")[0]]
    for name, text in entries:
        undescribed += [f"{name}({parameter})" for parameter in re.findall(r"(?m)^\| `([*\w]+)[^`]*` \|  \|", text)]
    assert re.search(r"(?m)^\| `images` \| \w", dict(entries)["Model.predict"])
    assert not undescribed


def test_install_commands_name_no_package_of_ours():
    """The package has no name on PyPI, so `pip install` must get a path."""
    sources = [*NOTEBOOKS, *MARKDOWN_FILES, *(ROOT / "xprotonet_nb").rglob("*.*")]
    texts = {path: path.read_text("utf-8", "ignore") for path in sources if path.suffix != ".pyc"}
    commands = [(path.name, command) for path in texts for command in re.findall(r"pip install [^`\n]*", texts[path])]
    assert ("README.md", "pip install .") in commands
    assert not [item for item in commands if re.match(r"pip install\W+(-\w+\W+)*(xprotonet|git\+)", item[1])]


def test_readme_opening_explains_an_image(cli, tmp_path, monkeypatch):
    section = README[README.index("## Explain a radiograph") :]
    command, program = re.findall(r"(?s)``` ?(?:sh|python)\n(.*?)\n```", section)[:2]
    image = Path(make_phantoms(tmp_path / "phantoms", patients=1).images.path[0])
    monkeypatch.chdir(tmp_path)
    status, _, errors = cli(*shlex.split(command.replace("scan.dcm", image.as_posix()))[1:])
    assert status == 0, errors
    Path("explanations").rename("from_command")
    exec(program.replace("scan.dcm", image.as_posix()), {})
    for directory in ("from_command", "explanations"):
        assert {"index.html", f"{image.stem}.html"} <= {path.name for path in Path(directory).iterdir()}


def test_readme_images_have_alt_text():
    images = re.findall(r"<img .*?>|!\[.*?\]", README)
    assert images and all(re.search(r' alt="[^"]|^!\[[^]]', image) for image in images)


def read_folds(kind, experiment, method):
    runs = pd.read_csv(RESULTS / "default/experiments.csv").query("experiment == @experiment and method == @method").run
    return pd.concat(pd.read_csv(RESULTS / f"default/{kind}/{run}.csv.gz").assign(run=run) for run in runs)


def compute_readme_column(experiment, method):
    """Compute a column of the README's table from the result files, without the library's metrics."""
    scores, cases = read_folds("scores", experiment, method), read_folds("cases", experiment, method)
    aucs = scores.groupby(["run", "label"]).apply(lambda rows: roc_auc_score(rows.target, rows.score))
    worst_pointing = cases[cases["map"] == "worst prototype"].groupby("label").pointing.mean()
    images = scores.groupby("image")[["target", "predicted"]].max()
    fractions = [
        cases.pointing[cases["map"] == "model"].mean(),
        worst_pointing.mean(),  # NaN without prototypes
        scores.predicted[scores.target == 1].mean(),
        scores.target[scores.predicted == 1].mean(),
        images.predicted[images.target == 0].mean(),
    ]
    percentages = ["" if pd.isna(fraction) else f"{fraction:.0%}" for fraction in fractions]
    return [f"{aucs.groupby('run').mean().mean():.3f}", *percentages]


def test_readme_figures_match_result_files():
    section = README[README.index("## Results and limits") : README.index("## Docs")]
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in section.splitlines() if line.startswith("|")]
    methods = [("with boxes", "XProtoNet"), ("without boxes", "XProtoNet"), ("with boxes", "Black box")]
    assert list(map(list, zip(*rows[2:], strict=True))) == [compute_readme_column(*method) for method in methods]

    speed = pd.read_csv(RESULTS / "speed/cpu.csv").query("job == 'a training cycle'").set_index("contender")
    expected = {
        "280",  # The default image size
        "0.820",  # The paper's mean AUC
        f"{read_folds('scores', *methods[0]).image.nunique():,}",
        f"{speed.speed_up['default']:.1f}",
        f"{speed.speed_up['same work']:.1f}",
    }
    text = re.sub(r"(?m)\]\(.*?\)|^\|.*%.*|^\| mean AUC.*", "", section)  # Without links and the table's body
    assert set(re.findall(r"\b\d+(?:[.,]\d+)*", text)) == expected
