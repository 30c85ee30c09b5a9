# Each target sets up what it needs, in .venv.
PYTHON ?= python3
WORKERS ?= 2
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# Quarto comes from conda-forge, and only runs inside its environment.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
QUARTO := $(CURDIR)/.venv/quarto
# The package sets QUARTO_DENO_DOM to a missing file, with which Quarto falls back to a slow HTML parser.
WITH_QUARTO = "$(CONDA)" run -p "$(QUARTO)" env QUARTO_DENO_DOM="$$(ls "$(QUARTO)"/lib/deno_dom.*)"

.PHONY: demo test test-lowest test-firefox wheels lab export lint outputs docs readme

demo: .venv/installed
	.venv/bin/xprotonet demo

test: .venv/installed
	.venv/bin/pytest -n $(WORKERS)

# The same tests, with each dependency at its lower bound.
test-lowest: .venv/installed
	"$(BIN)/pip" install uv
	"$(BIN)/uv" venv --clear --python "$(BIN)/python" .venv/lowest
	"$(BIN)/uv" pip install --python .venv/lowest --resolution lowest-direct -e '.[dev]'
	.venv/lowest/bin/pytest -n $(WORKERS)

# The browser tests in the Firefox on the PATH. Playwright drives it over WebDriver BiDi, and its version 1.66 sends a
# command that Firefox ESR 153 lacks.
test-firefox: .venv/installed
	"$(BIN)/pip" install --upgrade --target .venv/playwright-firefox playwright==1.62.0
	PYTHONPATH=.venv/playwright-firefox XPROTONET_TEST_BROWSER=firefox .venv/bin/pytest tests/test_browser.py

# Every requirement must come as a wheel, for each system and each Python.
wheels: .venv/installed
	"$(BIN)/pip" install uv
	"$(BIN)/python" -c 'from importlib.metadata import requires; print(*requires("xprotonet_nb"), sep="\n")' \
	    | sed -E 's/(;| and) extra == .*//' > .venv/wheels.in
	for system in x86_64-manylinux_2_28 macos windows; do for python in 3.11 3.12 3.13 3.14; do \
	    echo "$$system, Python $$python"; MACOSX_DEPLOYMENT_TARGET=14.0 "$(BIN)/uv" pip compile --quiet .venv/wheels.in \
	    --only-binary :all: --python-platform $$system --python-version $$python > /dev/null || exit 1; \
	done; done

lab: .venv/installed-lab
	.venv/bin/jupyter lab nbs $(if $(filter 0,$(shell id -u)),--allow-root)

# From an emptied package, so that a deleted notebook leaves no module behind.
export: .venv/installed
	find xprotonet_nb -name '*.py' ! -path xprotonet_nb/__init__.py -delete
	.venv/bin/nbdev-export

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# Store the outputs that the docs show, for every notebook or for NB=nbs/one.ipynb.
outputs: .venv/installed
	TQDM_DISABLE=1 PYTHONWARNINGS=ignore nbdev_test $(NB) --save --flags slow --n-workers 0
	.venv/bin/nbdev-clean

# nbdev would keep the API reference that it made last, as its script is unchanged.
# With several workers, Quarto reads the whole project again for each page.
docs: .venv/installed .venv/installed-quarto
	rm -f _proc/reference.qmd
	$(WITH_QUARTO) "$(BIN)/nbdev-docs" --n-workers 1

# The front page's links start from nbs/, and the README's from its parent. Quarto's Markdown has no alt attribute.
readme: .venv/installed .venv/installed-quarto
	$(WITH_QUARTO) "$(BIN)/nbdev-readme"
	perl -pi -e 's/\]\((?!https?:|nbs\/|\#)/](nbs\//g; s/ data-fig-alt=/ alt=/g' README.md

.venv/installed: settings.ini setup.py pyproject.toml
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install -e '.[dev]'
	touch $@

.venv/installed-lab: .venv/installed
	"$(BIN)/pip" install -e '.[lab]'
	touch $@

.venv/installed-quarto:
	@test -n "$(CONDA)" || { echo "The docs need micromamba, mamba or conda, to install Quarto." >&2; exit 1; }
	"$(CONDA)" create -y -q -p "$(QUARTO)" --override-channels -c conda-forge 'quarto>=1.9,<2'
	touch $@
