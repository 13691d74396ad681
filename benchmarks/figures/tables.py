"""The tables of quality figures in the README and the manual. Their cells name the runs to make."""

import json
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DATA = Path(__file__).with_name("figures.json")
PLOT = ROOT / "docs/images/size-and-kl.png"

OLMO = "allenai/OLMo-2-0425-1B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL_360, SMOL_135 = (f"HuggingFaceTB/SmolLM2-{size}M-Instruct" for size in (360, 135))
DISTILGPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PLOTTED = OLMO


class Run(NamedTuple):
    model: str
    type: str
    by: str
    """`default`, a method, `mix` for the default at the type's size, or a peer."""
    judge: str = "runtime"
    """Or `compare`, or `card` for the figure that the job measures itself."""

    @classmethod
    def of(cls, result):
        return cls(*(result[field] for field in cls._fields))


class Table(NamedTuple):
    page: str
    header: tuple[str, ...]
    rows: list[tuple[str | Run, ...]]

    def text(self, results):
        rows = [[cell_text(cell, results) for cell in row] for row in self.rows]
        return line(self.header) + "|---" * len(self.header) + "|\n" + "".join(map(line, rows))

    def fill(self, results):
        page, old = ROOT / self.page, re.escape(line(self.header)) + r"(?:\|.*\n)*"
        page.write_text(re.sub(old, lambda _: self.text(results), page.read_text("utf-8")), "utf-8")


def line(cells):
    return f"| {' | '.join(cells)} |\n"


def cell_text(cell, results):
    if isinstance(cell, str):
        return cell
    result = results[cell]
    loss = f"{result['loss']:#.3g}"
    if cell.judge != "runtime":
        return loss
    seconds = result["cpu_seconds"]
    time = f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds} s"
    return f"{loss} ({result['bytes'] / 1e6:,.0f} MB, {time})"


def name(model):
    return model.partition("/")[2]


def against(peer, model, kind, calibrated=False):
    ours = Run(model, kind, "default"), Run(model, kind, "calibrated") if calibrated else ""
    return (f"{name(model)}, `{kind}`", *ours, Run(model, kind, peer), peer)


def both_methods(page, kinds, models):
    header = [title for model in models for title in (f"{name(model)}, `nearest`", "`quick`")]
    rows = [(f"`{kind}`", *(cell for m in models for cell in pair(m, kind))) for kind in kinds]
    return Table(page, ("Type", *header), rows)


def pair(model, kind):
    nearest = "" if kind in NOT_PLAINLY else Run(model, kind, "nearest", "compare")
    return nearest, Run(model, kind, "quick", "compare")


def of_kind(model, loss, kind="nf4"):
    return (name(model), loss, *(Run(model, kind, by, "card") for by in ("nearest", "default")))


NOT_PLAINLY = (
    "iq1_s",
    "iq1_m",
    "iq2_xxs",
    "iq2_xs",
    "iq2_s",
    "iq2_m",
    "q2_k_s",
    "iq3_xxs",
    "iq3_xs",
)
GGUF_TYPES = (
    *NOT_PLAINLY,
    *("q2_k", "iq3_s", "iq3_m", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_1"),
    *("q4_k_s", "q4_k_m", "q5_0", "q5_1", "q5_k_s", "q5_k_m", "q6_k", "q8_0"),
)
OTHER_TYPES = (
    "nf4",
    "fp4",
    "w4a16",
    "nvfp4",
    "mlx2",
    "mlx3",
    "mlx4",
    "mlx5",
    "mlx6",
    "w8a16",
    "fp8",
    "mlx8",
)

TABLES = (
    Table(
        "README.md",
        ("Model and type", "The default", "`calibrated`", "The peer", "Which is"),
        [
            against("llama.cpp", OLMO, "q4_k_m"),
            against("llama.cpp", OLMO, "q3_k_m"),
            against("llama.cpp", OLMO, "iq2_m"),
            against("mlx-lm", GRANITE, "mlx4"),
            against("bitsandbytes", SMOL_360, "nf4", calibrated=True),
            against("auto-round", DISTILGPT2, "q4_k_s"),
        ],
    ),
    both_methods("docs/choosing.md", OTHER_TYPES, (SMOL_135, SMOL_360)),
    both_methods("docs/gguf.md", GGUF_TYPES, (DISTILGPT2, SMOL_135)),
    Table(
        "docs/sizes.md",
        ("Model", "At the size of", "That type", "The mix"),
        [
            (
                name(model),
                f"`{kind}`",
                *(Run(model, kind, by) for by in ("default", "mix")),
            )
            for model, kind in [(DISTILGPT2, "q4_k_s"), (OLMO, "q3_k_m")]
        ],
    ),
    Table(
        "docs/kinds.md",
        ("Model", "Loss", "`nearest`", "The default"),
        [
            of_kind(MINILM, "1 - cosine"),
            of_kind(MINILM, "1 - cosine, in `q4_k_m`", "q4_k_m"),
            of_kind("facebook/dinov2-small", "1 - cosine"),
            of_kind(RERANKER, "1 - correlation"),
            of_kind(RERANKER, "1 - correlation, in `q8_0`", "q8_0"),
            of_kind("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "KL"),
            of_kind("google/flan-t5-small", "KL"),
        ],
    ),
)


def runs():
    cells = (cell for table in TABLES for row in table.rows for cell in row)
    return list(dict.fromkeys(cell for cell in cells if isinstance(cell, Run)))


def recorded():
    results = json.loads(DATA.read_text()) if DATA.exists() else []
    return {Run.of(result): result for result in results}
