"""One model's file sizes against their KL."""

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from figures.tables import PLOT, PLOTTED, name

SERIES = {
    "llama.cpp": ("llama.cpp, with an importance matrix", "s--", "#666666"),
    "default": ("bitkiln's default", "o-", "#c2410c"),
    "mix": ("bitkiln's measured mix", "D", "#1d4ed8"),
}


def draw(results):
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for by, (label, style, colour) in SERIES.items():
        own = (r for r in results.values() if (r["model"], r["by"]) == (PLOTTED, by))
        points = sorted((r["bytes"] / 1e6, r["loss"], r["type"]) for r in own)
        sizes, losses, _ = zip(*points, strict=True)
        axes.plot(sizes, losses, style, color=colour, label=label)
        for size, loss, kind in points if by == "default" else ():
            axes.annotate(kind, (size, loss), (8, 8), textcoords="offset points")
    axes.set(title=name(PLOTTED), xlabel="File size in MB", ylabel="KL", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.17)
    axes.legend(frameon=False)
    figure.savefig(PLOT, dpi=110)
