name: tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      PYTHONUTF8: "1"  # the tests' own files are UTF-8
    steps:
      - run: git config --global core.autocrlf false  # stored files have checksums
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - name: Choose Clang, which the kernels need on Windows
        if: runner.os == 'Windows'
        shell: bash
        run: printf 'CXX=clang++\nCMAKE_GENERATOR=Ninja\n' >> "$GITHUB_ENV"
      - run: python -m pip install ".[test]"
      - run: python tests/installed.py
      - run: python -m pytest --numprocesses auto --dist loadfile -m "not torch and not hub and not browser and not slow"
