name: Sync to the Space

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: sync-space

jobs:
  sync:
    # Set the variable HF_SPACE to owner/name, and the secret HF_TOKEN to a token that can write it.
    if: vars.HF_SPACE != ''
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "huggingface_hub>=2.8,<3"
      # An upload and not a git push, because the Hub refuses binary files in plain git.
      - run: hf upload "$HF_SPACE" . . --repo-type space --exclude "tests/*" --delete "*" --commit-message "Sync $GITHUB_SHA"
        env:
          HF_SPACE: ${{ vars.HF_SPACE }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
