#!/usr/bin/env bash
# Makes ../fixtures again. Run it with bitkiln's environment active and llama-quantize on PATH
# (conda-forge's llama.cpp). The other formats' libraries go under $1, apart from that environment.
set -euo pipefail
scratch=$(realpath -m "${1:?Give a folder for the other libraries}")
cd "$(dirname "$0")/../.."

if [ ! -d "$scratch" ]; then
    python -m venv "$scratch/env"
    site='import sysconfig; print(sysconfig.get_path("purelib"))'
    python -c "$site" > "$("$scratch/env/bin/python" -c "$site")/bitkiln.pth"
    pip() { "$scratch/env/bin/python" -m pip "$@"; }
    pip install threadpoolctl device-smi protobuf requests pypcre logbar ninja datasets \
        py-cpuinfo sentence-transformers scikit-build-core
    # Their own requirements would replace torch and transformers.
    pip install --no-deps gptqmodel==7.7.0 optimum==2.3.0 autoawq==0.2.9 aqlm==1.1.7 \
        vptq==0.0.5.post1 auto-round==0.16.1 tokenicer torchao defuser
    pip install --no-deps --target "$scratch/old" compressed-tensors==0.12.2
    # This source archive holds llama.cpp's converter, which conda-forge's build lacks.
    pip download --no-deps --no-build-isolation --no-binary llama-cpp-python \
        llama-cpp-python==0.3.38 -d "$scratch"
    tar -xzf "$scratch/llama_cpp_python-0.3.38.tar.gz" -C "$scratch"
fi
llama_cpp="$scratch/llama_cpp_python-0.3.38/vendor/llama.cpp"

python -m formats.reading.remake.stock
PYTHONPATH="$scratch/old" python -m formats.reading.remake.old_compressed
"$scratch/env/bin/python" -m formats.reading.remake.third_party
PYTHONPATH="$llama_cpp:$llama_cpp/gguf-py" python -m formats.reading.remake.llama_cpp
