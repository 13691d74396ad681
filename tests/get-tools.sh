#!/usr/bin/env bash
# Fetches the programs that tests need beside Python. Without one, its tests are skipped.
set -uo pipefail
cd "$(dirname "$0")/.."

has() {
    command -v "$1" >/dev/null
}

get_browser() {
    has chromium || has chromium-browser || has google-chrome && return
    # A bare container also lacks the libraries that Playwright's own build needs.
    if [ "$(id -u)" = 0 ] && has apt-get; then
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
            apt-get install -y -qq --no-install-recommends chromium >/dev/null && return
    fi
    .venv/bin/playwright install --only-shell chromium
}

get_llama_cpp() {
    has llama-quantize || [ -x .tools/bin/llama-quantize ] && return
    has micromamba || return
    # .ci/run may have made the prefix already.
    [ -d .tools/conda-meta ] && verb=install || verb=create
    micromamba "$verb" --quiet --yes --prefix "$PWD/.tools" --channel conda-forge 'llama.cpp=9222=cpu*'
}

get_ollama() {
    has ollama || [ -x .tools/ollama/bin/ollama ] && return
    has micromamba || return
    # It brings its own ggml, so it gets a prefix of its own.
    micromamba create --quiet --yes --prefix "$PWD/.tools/ollama" --channel conda-forge 'ollama=0.24.0=cpu*'
}

get_triton() {
    [ "$(uname)" != Linux ] || [ -d .tools/triton/triton ] && return
    .venv/bin/pip install --quiet --no-deps --target .tools/triton 'triton==3.7.1'
}

get_browser
get_llama_cpp
get_ollama
get_triton
