name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: ${{ matrix.target }} (torch ${{ matrix.torch }})
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-cpp, docs, test-package]
        torch: [2.13.0]
        include:
          - target: test
            torch: 2.14.1
    env:
      # The CPU build of PyTorch is gigabytes smaller.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes doctest-dev
      - name: Choose the torch release
        run: sed --in-place "s/^torch==.*/torch==$TORCH/" requirements-dev.txt
      - run: make ${{ matrix.target }} WERROR=ON REQUIRE_LIBTPU=1
      - if: matrix.target == 'test-package'
        uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist/
