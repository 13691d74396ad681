"""The inputs that a job calibrates and measures on."""

from collections.abc import Sequence
from contextlib import suppress

from safetensors.torch import load, save
from torch import Tensor

from bitkiln.inputs.media import defaults
from bitkiln.inputs.samples import choose
from bitkiln.inputs.samples.encode import Inputs, Sample, SampleEncoder
from bitkiln.inputs.text import windows
from bitkiln.inputs.text.corpus import Corpus, default_corpus
from bitkiln.model.skeleton import ENCODER_DECODER
from bitkiln.part import Part
from bitkiln.records import tasks
from bitkiln.records.errors import BitkilnError
from bitkiln.records.results.report import Calibration
from bitkiln.storage.disk import new_file

TOKENS = "tokens.safetensors"
_CLIPS = "clips"
_WINDOWS = "windows"
_FIRST = "first"
_TEXT_FOR_PICTURES = 4
"""By default, a model that sees gets one picture for this many windows of text."""


def save_calibration_windows(parts: Sequence[Part], corpus: Corpus | None) -> None:
    """The corpus is cut once for each count of windows. Recordings are also kept to measure on."""
    cut: dict[int, tuple[Inputs, Calibration]] = {}
    for part in parts if corpus else ():
        assert corpus
        plan = part.plan
        if plan.recipe.runs_on_text and not part.is_done("text"):
            quick = plan.recipe.method == "quick"
            count = windows.calibration_count(plan.parameters, part.format.more_text, quick)
            if count not in cut:
                cut[count] = _cut(part, corpus, count)
            _save(part, "text", TOKENS, *cut[count])
        if plan.measure and _hears(part) and not part.is_done(_CLIPS):
            clips = choose.held_out(SampleEncoder(part.model), corpus)
            tensors = _flat([clip.inputs for clip in clips.items])
            record = Calibration(text=corpus.label, tokens=0, inputs=clips.description)
            _save(part, _CLIPS, f"{_CLIPS}.safetensors", tensors, record)


def _cut(part: Part, corpus: Corpus, count: int) -> tuple[Inputs, Calibration]:
    source, task = part.model, tasks.TASKS.get(part.plan.task)
    tensors, text, what = {}, corpus, ""
    if choose.takes_samples(task, corpus):
        batches, what = choose.for_calibration(
            SampleEncoder(source), corpus, count * windows.WINDOW
        )
        tensors, text = _flat(batches), default_corpus("calibration")
    elif task is tasks.VISION_LANGUAGE and corpus.part and part.format.keeps_tower:
        # A processor that does not load here leaves the text, which is most of the gain.
        with suppress(BitkilnError):
            tokens = count * windows.WINDOW // _TEXT_FOR_PICTURES
            batches, what = choose.for_calibration(SampleEncoder(source), corpus, tokens)
            tensors = _flat(batches)
    # Pictures alone would give a language model too few tokens.
    if not what or task is tasks.VISION_LANGUAGE:
        tokenizer = source.beside.tokenizer
        tensors[_WINDOWS] = windows.cut_for_calibration(text, tokenizer, source.skeleton, count)
        if task in (tasks.TEXT, tasks.VISION_LANGUAGE) and source.skeleton.kind != ENCODER_DECODER:
            tensors[_FIRST] = windows.first_tokens(tensors[_WINDOWS], tokenizer)
        what = what and f"{what}, and {text.label}"
    ids = (tensor for name, tensor in tensors.items() if name.endswith((_WINDOWS, "input_ids")))
    name = defaults.NAME if corpus.part and task and task.reads == "pictures" else corpus.label
    return tensors, Calibration(text=name, tokens=sum(map(Tensor.numel, ids)), inputs=what)


def calibration_inputs(part: Part) -> tuple[Tensor | None, list[Inputs]]:
    """The windows of text, and the batches of any other inputs."""
    tensors = _load(part, TOKENS)
    tensors.pop(_FIRST, None)
    return tensors.pop(_WINDOWS, None), _batches(tensors)


def first_tokens(part: Part) -> Tensor | None:
    return _load(part, TOKENS).get(_FIRST)


def measuring_samples(part: Part) -> choose.Samples:
    if _hears(part) and (record := part.load_mark(_CLIPS, Calibration)):
        clips = _batches(_load(part, f"{_CLIPS}.safetensors"))
        return choose.Samples([Sample(clip) for clip in clips], record.inputs)
    encoder = SampleEncoder(part.model)
    return choose.for_measuring(encoder, default_corpus("measure"))


def save_measuring_windows(part: Part) -> None:
    """So that a slice need not load the tokenizer."""
    if part.plan.measures_text and not part.is_done(_WINDOWS):
        tensors = measuring_windows(part)
        _save(part, _WINDOWS, f"{_WINDOWS}.safetensors", tensors, Calibration(text="", tokens=0))


def measuring_windows(part: Part) -> Inputs:
    """The `windows`, and where they are known their tokens' `subjects`."""
    if part.is_done(_WINDOWS):
        return _load(part, f"{_WINDOWS}.safetensors")
    given = default_corpus("measure"), part.model.beside.tokenizer, part.model.skeleton
    subjects = windows.subject_windows(*given, windows.MEASURE_WINDOWS)
    found = {_WINDOWS: windows.cut_windows(*given, windows.MEASURE_WINDOWS)}
    return found if subjects is None else found | {"subjects": subjects}


def _hears(part: Part) -> bool:
    task = tasks.TASKS.get(part.plan.task)
    return bool(task and task.reads == "audio")


def _save(part: Part, mark: str, file: str, tensors: Inputs, record: Calibration) -> None:
    with new_file(path := part.folder / file) as stream:
        stream.write(save(tensors))
    part.mark_done(mark, record, [path])


def _load(part: Part, file: str) -> Inputs:
    # Not mapped: a mapped file that is cut short kills the process.
    return load((part.folder / file).read_bytes())


def _flat(batches: Sequence[Inputs]) -> Inputs:
    numbered = enumerate(batches)
    return {f"{n:06}.{name}": t.contiguous() for n, batch in numbered for name, t in batch.items()}


def _batches(tensors: Inputs) -> list[Inputs]:
    batches: dict[str, Inputs] = {}
    for key in sorted(tensors):
        number, _, name = key.partition(".")
        batches.setdefault(number, {})[name] = tensors[key]
    return list(batches.values())
