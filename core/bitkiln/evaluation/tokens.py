"""The tokens that a job calibrates and measures on."""

from safetensors.torch import load_file, save
from torch import Tensor

from bitkiln.records.report import Calibration
from bitkiln.storage.disk import new_file
from bitkiln.text import windows
from bitkiln.text.corpus import Corpus, default_corpus
from bitkiln.workspace import Workspace

TOKENS = "tokens.safetensors"


def save_calibration_windows(workspace: Workspace, corpus: Corpus | None) -> None:
    if corpus and not workspace.is_done("text"):
        skeleton = workspace.transformers_source.skeleton
        tokenizer = workspace.transformers_source.beside.tokenizer
        tokens = windows.cut_for_calibration(
            corpus, tokenizer, skeleton, windows.calibration_count(workspace.plan.parameters)
        )
        with new_file(path := workspace.folder / TOKENS) as stream:
            stream.write(save({"windows": tokens}))
        workspace.mark_done("text", Calibration(corpus.name, tokens.numel()), [path])


def calibration_windows(workspace: Workspace) -> Tensor:
    return load_file(workspace.folder / TOKENS)["windows"]


def measuring_windows(workspace: Workspace) -> Tensor:
    skeleton = workspace.transformers_source.skeleton
    tokenizer = workspace.transformers_source.beside.tokenizer
    return windows.cut_windows(
        default_corpus("measure"), tokenizer, skeleton, windows.MEASURE_WINDOWS
    )
