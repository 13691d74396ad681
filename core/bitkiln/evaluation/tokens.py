"""The tokens that a job calibrates and measures on."""

from collections.abc import Sequence

from safetensors.torch import load, save
from torch import Tensor

from bitkiln.records.results.report import Calibration
from bitkiln.storage.disk import new_file
from bitkiln.text import windows
from bitkiln.text.corpus import Corpus, default_corpus
from bitkiln.workspace import Workspace

TOKENS = "tokens.safetensors"


def save_calibration_windows(workspaces: Sequence[Workspace], corpus: Corpus | None) -> None:
    """The text is cut once, for all that calibrate."""
    cut: dict[int, Tensor] = {}
    for workspace in workspaces:
        if not corpus or "calibrate" not in workspace.plan.stages() or workspace.is_done("text"):
            continue
        source = workspace.transformers_source
        if (count := windows.calibration_count(workspace.plan.parameters)) not in cut:
            tokenizer = source.beside.tokenizer
            cut[count] = windows.cut_for_calibration(corpus, tokenizer, source.skeleton, count)
        tokens = cut[count]
        with new_file(path := workspace.folder / TOKENS) as stream:
            stream.write(save({"windows": tokens}))
        workspace.mark_done("text", Calibration(corpus.name, tokens.numel()), [path])


def calibration_windows(workspace: Workspace) -> Tensor:
    # Not mapped: a mapped file that is cut short kills the process.
    return load((workspace.folder / TOKENS).read_bytes())["windows"]


def measuring_windows(workspace: Workspace) -> Tensor:
    skeleton = workspace.transformers_source.skeleton
    tokenizer = workspace.transformers_source.beside.tokenizer
    return windows.cut_windows(
        default_corpus("measure"), tokenizer, skeleton, windows.MEASURE_WINDOWS
    )
