name: Run the tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.resolution }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
        resolution: [highest]
        include:
          - { os: ubuntu-latest, python: "3.11", resolution: lowest-direct }
    defaults:
      run:
        shell: bash
    steps:
      # The stored models' files must reach Windows byte for byte.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: |
          python -m pip install uv
          uv venv
          uv pip install --torch-backend cpu --resolution ${{ matrix.resolution }} -e '.[dev]'
      # The runners have Chrome, but only Linux has it on the PATH. Elsewhere the browser tests are skipped.
      - if: runner.os == 'Linux'
        run: uv run --no-project pytest -n 2 --ignore tests/test_site.py
      - if: runner.os != 'Linux'
        run: env -u CI uv run --no-project pytest -n 2

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make export lint
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - name: The modules match the notebooks
        run: test -z "$(git status --porcelain xprotonet_nb)"
