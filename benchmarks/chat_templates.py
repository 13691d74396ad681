"""Whether real Ollama and llama-server give a model the prompt that transformers gives it.

python benchmarks/chat_templates.py TEMPLATE.jinja [...]

The `trl` wheel has many real templates. Each goes into a tiny model, which is made for Ollama and
imported by its printed line. It fails if a prompt differs and the plan did not say so.
"""

import re
import sys
import tempfile
from pathlib import Path

import transformers as tf

import bitkiln

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import chats, servers


def verdicts(file, folder, ollama):
    tokenizer = chats.tokenizer(file.read_text("utf-8"))
    source = chats.save(folder / "source", tokenizer, "gpt_oss" if "oss" in file.name else "llama3")
    why = bitkiln.plan(source, runtime="ollama", type="q8_0").choice.why
    report = bitkiln.quantize(
        source, runtime="ollama", type="q8_0", out=folder / "o", measure=False
    )
    name, unasked = ollama.create(report.run_line), "--think=false" in report.run_line
    asked = {"think": False} if unasked else {}
    wanted = [(chat, chats.prompt(tokenizer, chat)) for chat in chats.PLAIN]
    wanted = [(chat, prompt.removeprefix("<s>")) for chat, prompt in wanted if prompt]
    found = {"Ollama": [ollama.prompt(name, chat, **asked) for chat, _ in wanted]}
    flags = re.findall(r"--reasoning|off", report.snippet.splitlines()[0])
    try:
        with servers.llama_server(folder / "o" / report.file, *flags) as server:
            replies = (server.ask("apply-template", messages=chat) for chat, _ in wanted)
            found["llama-server"] = [reply["prompt"] for reply in replies]
    except servers.Refused as error:
        found["llama-server"] = [str(error)] * len(wanted)
    for runtime, prompts in found.items():
        pairs = zip(prompts, (prompt for _, prompt in wanted), strict=True)
        wrong = [pair for pair in pairs if pair[0] != pair[1]]
        said = runtime in why.partition("The type is")[0]
        yield runtime, "same" if not wrong else "said" if said else f"DIFFERS {wrong[0]!r}"
    able = ollama.ask("api/show", model=name)["capabilities"]
    yield "has", " ".join(own for own in able if own != "completion") or "-"


def main():
    tf.logging.disable_progress_bar()
    differs = False
    with tempfile.TemporaryDirectory() as home, servers.Ollama(home).started() as ollama:
        for file in map(Path, sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder:
                found = dict(verdicts(file, Path(folder), ollama))
            print(file.stem, *(f"{name}: {own}" for name, own in found.items()), sep=" | ")
            differs |= any(own.startswith("DIFFERS") for own in found.values())
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
