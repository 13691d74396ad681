"""The README's table of held-out results, from their data file."""

import re
from pathlib import Path

DATA = Path(__file__).with_name("held_out.json")
README = Path(__file__).parents[1] / "README.md"
HEADER = "| Model | Size | The default | `llama-quantize`, with an importance matrix |\n"


def table(rows):
    lines = [HEADER, "|---|---|---|---|\n"]
    for model in dict.fromkeys(row["model"] for row in rows):
        own = {row["by"]: row for row in rows if row["model"] == model}
        pair = own["default"], own["llama.cpp"]
        sizes = " and ".join(dict.fromkeys(f"{row['bytes'] / 1e6:,.0f}" for row in pair))
        cells = (f"{row['kl']:.4f}, in {row['cpu_seconds'] / 60:.0f} min" for row in pair)
        lines.append(f"| {model.partition('/')[2]} | {sizes} MB | {' | '.join(cells)} |\n")
    return "".join(lines)


def fill_readme(rows):
    old = re.escape(HEADER) + r"(?:\|.*\n)*"
    README.write_text(re.sub(old, lambda _: table(rows), README.read_text("utf-8")), "utf-8")
