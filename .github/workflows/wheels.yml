# Builds both distributions' wheels, and classifies a digit with each.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        folder: [".", deploy/light]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --constraint constraints.txt cibuildwheel
      - run: cibuildwheel ${{ matrix.folder }} --output-dir dist
        env:
          # The extension keeps to Python's stable ABI, so one wheel serves every later version.
          CIBW_BUILD: cp311-manylinux_* cp311-macosx_arm64
          CIBW_ARCHS: auto64
          # With torch it could also answer without the C kernels, so they are imported first.
          CIBW_TEST_COMMAND: >-
            python -c "import pipit_model.kernels.cpu._native" &&
            pipit classify {project}/docs/samples/digit.csv --local digits
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.runner }}-${{ matrix.folder == '.' && 'whole' || 'light' }}
          path: dist/*.whl
          if-no-files-found: error
