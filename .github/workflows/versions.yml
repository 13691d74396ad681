name: Lowest and newest versions

on:
  push:
    branches: [main]
  # A library's new release can break bitkiln without any commit here.
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  core:
    strategy:
      fail-fast: false
      matrix:
        versions: [lowest, newest]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # For llama.cpp. The other programs are not needed here.
      - run: tests/get-tools.sh || true
      - run: pip install pytest uv
      - run: pytest -s -m slow tests/product/test_versions.py -k ${{ matrix.versions }}
