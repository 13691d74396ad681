"""The one sentence that sums up a measurement."""

from dataclasses import replace

from bitkiln.records.results.quality import ORIGINAL, VERDICTS, Quality
from bitkiln.records.tasks import TASKS


def summarized(quality: Quality, baseline: str = ORIGINAL) -> Quality:
    """With its baseline, and one plain sentence that names it."""
    if quality.prediction_error is not None:
        summary = (
            f"Over a few denoising steps, the predictions differ from {baseline}'s by "
            f"{quality.prediction_error:.1%}. No picture was made or judged."
        )
    elif not quality.ran:
        summary = (
            f"The weights differ from {baseline}'s by {quality.weight_error:.1%}. This is weight "
            "error: the model's outputs were not measured."
        )
    else:
        verdict = VERDICTS[quality.grade]
        summary = f"This model is {verdict} {baseline}: {_finding(quality, baseline)}."
    if baseline != ORIGINAL:
        summary += " It was not measured against the unquantized model, and may be far from that."
    return replace(quality, summary=summary, baseline=baseline)


def _finding(quality: Quality, baseline: str) -> str:
    task = TASKS[quality.kind]
    if task.gives == "vectors":
        finding = f"its vectors have a mean cosine of {quality.cosine:.4f} to {baseline}'s"
        if quality.neighbour_overlap is not None:
            finding += f", and {quality.neighbour_overlap:.0%} of nearest neighbours stay the same"
        return finding
    if task.gives == "scores":
        return (
            f"the best candidate stays the best {quality.top1:.0%} of the time, and the rank "
            f"correlation is {quality.rank_correlation:.3f}"
        )
    if task.gives == "labels":
        return f"it picks the same {task.choice} {quality.top1:.1%} of the time"
    if task.gives == "transcripts":
        return f"its transcripts differ from {baseline}'s in {quality.word_error:.1%} of words"
    finding = f"on the measuring text it picks the same next token {quality.top1:.0%} of the time"
    if quality.picture_top1 is not None:
        finding += f", and {quality.picture_top1:.0%} with a picture in the prompt"
    return finding
