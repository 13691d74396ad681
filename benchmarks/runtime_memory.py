"""The plan's sum of memory beside the peak of real llama.cpp and Ollama, on the CPU.

python benchmarks/runtime_memory.py [MODEL ...] [--contexts 2048 8192] [--filled 0.9]

Each runs by its printed line, on a prompt that fills a share of the context. The figure is the
peak of all its processes over the plan's sum, less the sum's reserve for the system. It fails
outside 0.7 to 1.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

import psutil

import bitkiln
from processes import machine, peak_of, run

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers, tools

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]


def in_llama_cpp(line, prompt, folder):
    (folder / "prompt").write_text(prompt)
    program, *words = shlex.split(line)
    once = ["--file", folder / "prompt", "--single-turn", "-n", 8]
    return run([tools.program(program), *words, *once]).peak_bytes


def in_ollama(line, prompt, folder):
    with servers.Ollama(folder).started() as ollama:
        ollama.chat(ollama.create(line), [{"role": "user", "content": prompt}], {"num_predict": 8})
        return peak_of(psutil.Process(ollama.process.pid))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--contexts", nargs="+", type=int, default=[2048, 8192])
    parser.add_argument("--filled", type=float, default=0.9)
    options, outside = parser.parse_args(), False
    print(machine())
    for model in options.models:
        for context in options.contexts:
            asked = {"type": "q4_k_m", "method": "nearest", "fit": "16GB", "context": context}
            prompt = " kiln" * int(options.filled * context / 2)
            with tempfile.TemporaryDirectory() as scratch:
                out = Path(scratch, "out")
                report = bitkiln.quantize(model, out=out, measure=False, **asked)
                lines = report.snippet.splitlines()
                for name, peak in (("llama.cpp", in_llama_cpp), ("ollama", in_ollama)):
                    memory = bitkiln.plan(model, runtime=name, **asked).choice.memory
                    found = peak(lines[-(name == "ollama")], prompt, Path(scratch))
                    share = found / (memory.needed - memory.reserve)
                    outside |= not 0.7 <= share <= 1
                    print(
                        f"{model} {context} {name}: {found / 1e6:.0f} MB, {share:.2f}", flush=True
                    )
    return int(outside)


if __name__ == "__main__":
    sys.exit(main())
