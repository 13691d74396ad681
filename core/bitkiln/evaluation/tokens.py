"""The inputs that a job calibrates and measures on."""

from collections.abc import Callable, Generator, Sequence
from itertools import chain

import torch
from safetensors.torch import load, save
from torch import Tensor

from bitkiln.evaluation import pictures, transcripts
from bitkiln.media import defaults
from bitkiln.records import tasks
from bitkiln.records.events import Event
from bitkiln.records.results.report import Calibration
from bitkiln.samples import choose
from bitkiln.samples.encode import Inputs, Sample, SampleEncoder
from bitkiln.storage.disk import new_file
from bitkiln.text import windows
from bitkiln.text.corpus import Corpus, default_corpus
from bitkiln.workspace import Workspace

TOKENS = "tokens.safetensors"
_CLIPS = "clips"
_WINDOWS = "windows"


def save_calibration_windows(workspaces: Sequence[Workspace], corpus: Corpus | None) -> None:
    """The corpus is cut once for each count of windows. Recordings are also kept to measure on."""
    cut: dict[int, tuple[Inputs, Calibration]] = {}
    for workspace in workspaces if corpus else ():
        assert corpus
        plan = workspace.plan
        if plan.recipe.runs_on_text and not workspace.is_done("text"):
            count = windows.calibration_count(plan.parameters, workspace.format.more_text)
            if count not in cut:
                cut[count] = _cut(workspace, corpus, count)
            _save(workspace, "text", TOKENS, *cut[count])
        if plan.measure and _hears(workspace) and not workspace.is_done(_CLIPS):
            clips = choose.held_out(SampleEncoder(workspace.model), corpus)
            tensors = _flat([clip.inputs for clip in clips.items])
            record = Calibration(corpus.label, 0, inputs=clips.description)
            _save(workspace, _CLIPS, f"{_CLIPS}.safetensors", tensors, record)


def _cut(workspace: Workspace, corpus: Corpus, count: int) -> tuple[Inputs, Calibration]:
    source, task = workspace.model, tasks.TASKS.get(workspace.plan.task)
    tensors, text, what = {}, corpus, ""
    if choose.takes_samples(task, corpus):
        batches, what = choose.for_calibration(
            SampleEncoder(source), corpus, count * windows.WINDOW
        )
        tensors, text = _flat(batches), default_corpus("calibration")
    # Pictures alone would give a language model too few tokens.
    if not what or task is tasks.VISION_LANGUAGE:
        tokenizer = source.beside.tokenizer
        tensors[_WINDOWS] = windows.cut_for_calibration(text, tokenizer, source.skeleton, count)
        what = what and f"{what}, and {text.label}"
    ids = (tensor for name, tensor in tensors.items() if name.endswith((_WINDOWS, "input_ids")))
    name = defaults.NAME if corpus.part and task and task.reads == "pictures" else corpus.label
    return tensors, Calibration(name, sum(map(Tensor.numel, ids)), inputs=what)


def calibration_batches(
    workspace: Workspace, size: Callable[[int], int], device: torch.device
) -> Generator[Event, None, list[Inputs]]:
    """`size` says how many windows of a length go into a batch."""
    source, tensors = workspace.model, _load(workspace, TOKENS)
    cut, batches = tensors.pop(_WINDOWS, None), _batches(tensors)
    if batches and source.task is tasks.VISION_LANGUAGE:
        batches = yield from pictures.embed_prompts(source, batches, device)
    elif source.task is tasks.TRANSCRIPTION:
        clips, tokenizer = [Sample(batch) for batch in batches], source.beside.tokenizer
        heard = yield from transcripts.transcribe(source, source, clips, device, "calibrate")
        pairs = zip(clips, heard, strict=True)
        batches = [transcripts.following(*pair, tokenizer).inputs for pair in pairs]
    split = () if cut is None else cut.split(size(cut.shape[1]))
    texts = (windows.model_inputs(batch, source.skeleton) for batch in split)
    return [{name: t.to(device) for name, t in batch.items()} for batch in chain(texts, batches)]


def measuring_samples(workspace: Workspace) -> choose.Samples:
    if _hears(workspace) and (record := workspace.load_mark(_CLIPS, Calibration)):
        clips = _batches(_load(workspace, f"{_CLIPS}.safetensors"))
        return choose.Samples([Sample(clip) for clip in clips], record.inputs)
    encoder = SampleEncoder(workspace.model)
    return choose.for_measuring(encoder, default_corpus("measure"))


def save_measuring_windows(workspace: Workspace) -> None:
    """So that a slice need not load the tokenizer."""
    if workspace.plan.measures_text and not workspace.is_done(_WINDOWS):
        tensors = {_WINDOWS: measuring_windows(workspace).contiguous()}
        _save(workspace, _WINDOWS, f"{_WINDOWS}.safetensors", tensors, Calibration("", 0))


def measuring_windows(workspace: Workspace) -> Tensor:
    if workspace.is_done(_WINDOWS):
        return _load(workspace, f"{_WINDOWS}.safetensors")[_WINDOWS]
    skeleton = workspace.model.skeleton
    tokenizer = workspace.model.beside.tokenizer
    return windows.cut_windows(
        default_corpus("measure"), tokenizer, skeleton, windows.MEASURE_WINDOWS
    )


def _hears(workspace: Workspace) -> bool:
    task = tasks.TASKS.get(workspace.plan.task)
    return bool(task and task.reads == "audio")


def _save(workspace: Workspace, mark: str, file: str, tensors: Inputs, record: Calibration) -> None:
    with new_file(path := workspace.folder / file) as stream:
        stream.write(save(tensors))
    workspace.mark_done(mark, record, [path])


def _load(workspace: Workspace, file: str) -> Inputs:
    # Not mapped: a mapped file that is cut short kills the process.
    return load((workspace.folder / file).read_bytes())


def _flat(batches: Sequence[Inputs]) -> Inputs:
    numbered = enumerate(batches)
    return {f"{n:06}.{name}": t.contiguous() for n, batch in numbered for name, t in batch.items()}


def _batches(tensors: Inputs) -> list[Inputs]:
    batches: dict[str, Inputs] = {}
    for key in sorted(tensors):
        number, _, name = key.partition(".")
        batches.setdefault(number, {})[name] = tensors[key]
    return list(batches.values())
