"""What a model's figures are against: its original, or a source that has lost precision already."""

from bitkiln.formats.reading.checkpoint import Checkpoint
from bitkiln.records.results.quality import ORIGINAL, QUANTIZED_SOURCE
from bitkiln.records.version import REPORT_FILE
from bitkiln.source.release import is_first_release
from bitkiln.storage.publish.contents import LARGEST_TEXT
from bitkiln.storage.publish.manifest import Stored

RESTORED_NOTE = "Restoring it makes it dense, but does not undo that loss."


def baseline_of(checkpoint: Checkpoint) -> str:
    lossy = (checkpoint.rounded and not is_first_release(checkpoint)) or _was_restored(checkpoint)
    return QUANTIZED_SOURCE if lossy else ORIGINAL


def _was_restored(checkpoint: Checkpoint) -> bool:
    """Dense weights that bitkiln made from a quant say so in their report."""
    repo, name = checkpoint.repo, checkpoint.prefix + REPORT_FILE
    if name not in repo.files:
        return False
    reports = Stored.of(repo.read(name, 0, LARGEST_TEXT)).reports
    return any(note.endswith(RESTORED_NOTE) for report in reports for note in report.notes)
