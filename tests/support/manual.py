"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README, REFERENCE = ROOT / "README.md", ROOT / "docs/reference.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")


def blocks(page, language):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def commands(page):
    """The `bitkiln` lines of every code block, each as its variables and its arguments."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    code = "".join(token.content for token in tokens if token.type in ("fence", "code_block"))
    lines = re.findall(r"^ *((?:\w+=\S+ )*)\S*\bbitkiln (.+)", code.replace("\\\n", " "), re.M)
    return [
        (dict(pair.split("=") for pair in variables.split()), shlex.split(words, comments=True))
        for variables, words in lines
    ]
