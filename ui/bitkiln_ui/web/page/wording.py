"""Progress, errors and plots as the page shows them. Whatever came from a repo is escaped here."""

import base64
import re
from html import escape

from bitkiln.records.wording import human_seconds
from bitkiln_ui.jobs.job import Progress

_STAGES = {
    "start": "Starting",
    "plan": "Planning",
    "fetch": "Downloading",
    "gpu": "Waiting for a GPU",
    "calibrate": "Calibrating",
    "quantize": "Writing the weights",
    "verify": "Checking",
    "measure": "Measuring quality",
    "card": "Finishing",
    "publish": "Publishing",
    "generate": "Answering",
    "cancel": "Cancelling",
}
# The engine's advice names command-line options and API arguments.
_CONTROLS = {
    r"--method nearest": "the Fast method",
    r"--method calibrated": "the Best method",
    r"--type (\w+)": r"the type \1",
    r"--dtype (\w+)": r"the dtype \1",
    r"--keep\b": "\u201cKeep dense\u201d",
    r"--public\b": "\u201cPrivate\u201d switched off",
    r"--measure\b": "\u201cMeasure quality\u201d (under More options)",
    r"--(overwrite|requantize|adapter|revision|private)\b": (
        lambda found: f"\u201c{found[1].capitalize()}\u201d (under More options)"
    ),
    r"^repo_id is": "The model is",
    r"^original is": "The original is",
}
_HUB_LINK = re.compile(r"https://huggingface\.co/[\w/.-]*\w")


def for_page(advice: str) -> str:
    for pattern, words in _CONTROLS.items():
        advice = re.sub(pattern, words, advice)  # type: ignore[call-overload]
    return advice


def error_html(message: str | None) -> str:
    """Lines after the first are a command to copy."""
    if not message:
        return ""
    advice, _, command = message.partition("\n")
    block = f'<pre tabindex="0">{escape(command)}</pre>' if command else ""
    return f'<div class="note problem" role="alert">{_linked(advice)}{block}</div>'


def note_html(text: str) -> str:
    return f'<div class="note" role="status">{_linked(text)}</div>'


def progress_html(progress: Progress, *, running: bool) -> str:
    notices = "".join(map(note_html, progress.notices))
    if not running:
        return notices
    title = _STAGES.get(progress.stage, progress.stage.capitalize())
    if progress.stage == "queue":
        title = f"Waiting: number {progress.place} in the queue"
    left = progress.seconds_left
    share = f'value="{progress.done / progress.total:.3f}"' if progress.total else ""
    return (
        f'<div class="work"><div class="heads"><b role="status">{escape(title)}</b>'
        f"<span>{f'about {human_seconds(left)} left' if left else ''}</span></div>"
        f'<progress aria-label="{escape(title)}" {share}></progress>'
        f"<small>{escape(progress.message)}&nbsp;</small></div>{notices}"
    )


def plot_html(png: bytes | None, description: str) -> str:
    if not png:
        return ""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img class="plot" alt="{escape(description)}" src="{source}">'


def _linked(text: str) -> str:
    link = r'<a href="\g<0>" target="_blank" rel="noopener">\g<0></a>'
    return _HUB_LINK.sub(link, escape(for_page(text)))
