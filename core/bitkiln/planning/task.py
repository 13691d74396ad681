"""Whether a model can be run for its task, and on what."""

from dataclasses import dataclass

from bitkiln.formats.reading.source import Model, Source
from bitkiln.inputs.samples import choose
from bitkiln.inputs.samples.encode import SampleEncoder
from bitkiln.inputs.text import windows
from bitkiln.inputs.text.corpus import Corpus
from bitkiln.inputs.text.rows import listed
from bitkiln.model.pooling import KNOWN_MODULES
from bitkiln.model.walk import supported
from bitkiln.records import tasks
from bitkiln.records.advice import Message, Option, Use
from bitkiln.records.errors import BitkilnError, concerning
from bitkiln.records.recipe import Recipe
from bitkiln.records.tasks import Task
from bitkiln.storage.text_files import has_processor, has_tokenizer

NO_RECORDINGS = Message(
    "With no recordings, only weight error can be measured. For the model's own figures, give "
    "a folder or a zip of yours to compare, or as ",
    Option("calibration"),
    ".",
)


@dataclass(frozen=True)
class Running:
    calibrates: bool = False
    task: Task | None = None
    """The task that measuring runs. Without one it gives weight error."""
    needs_recordings: bool = False

    @property
    def on_text(self) -> bool:
        return bool(self.task and self.task.reads == "text")


def obstacle(source: Model, files: tuple[str, ...]) -> str | None:
    """Why the model cannot be run one block at a time, or None. `files` lie beside it."""
    task = source.task
    if not task or task.reads not in ("pictures", "audio"):
        lacking = None if has_tokenizer(files) else "it has no tokenizer"
        return supported.obstacle(source.skeleton) or lacking
    if not source.skeleton.stacks:
        return "it has no repeated blocks of linear layers"
    if not has_processor(files):
        return "it has no preprocessor_config.json"
    needs_text = task.gives == "transcripts" or task is tasks.IMAGE_MATCHING
    return "it has no tokenizer" if needs_text and not has_tokenizer(files) else None


def measured_task(source: Model, files: tuple[str, ...]) -> Task | None:
    """The task to measure, for a model that can be run."""
    if source.task is tasks.VISION_LANGUAGE and not has_processor(files):
        return tasks.TEXT
    unknown = (kind not in KNOWN_MODULES for kind, _ in source.beside.modules)
    return None if source.task is tasks.EMBEDDING and any(unknown) else source.task


def running(
    source: Source, files: tuple[str, ...], recipe: Recipe, corpus: Corpus | None
) -> Running:
    """Refuses to calibrate a model that cannot be run, or that lacks its recordings."""
    name, problem = source.kind, "it does not run on text alone"
    if isinstance(source, Model):
        name, problem = source.skeleton.model_type, obstacle(source, files) or ""
    calibrated = recipe.solves
    if problem and recipe.size:
        raise no_mix(problem)
    if problem and calibrated:
        raise BitkilnError(
            f"This {name} model cannot be calibrated, because {problem}. ",
            Use("method", "nearest"),
            ".",
        )
    if problem or not isinstance(source, Model):
        return Running()
    task = measured_task(source, files)
    if not task or task.reads != "audio" or (corpus and not corpus.part):
        return Running(True, task)
    if recipe.size:
        raise no_mix("it needs recordings to run on")
    if calibrated:
        raise BitkilnError(
            f"This {name} model is calibrated on recordings, and bitkiln has none of its own. Give "
            "a folder or a zip of yours as ",
            Option("calibration"),
            ", or ",
            Use("method", "nearest"),
            ".",
        )
    return Running(True, needs_recordings=True)


def no_mix(cause: str) -> BitkilnError:
    return BitkilnError(
        f"No mix can be measured for this model, because {cause}. Leave ",
        Option("size"),
        " out, and choose a type that is small enough.",
    )


def calibration_note(source: Model, task: Task | None, corpus: Corpus, count: int) -> str:
    """What calibration reads of a user's corpus. Refuses one that does not suit the model."""
    with concerning("calibration"):
        if not choose.takes_samples(task, corpus):
            tokenizer = source.beside.tokenizer
            return windows.calibration_note(corpus, tokenizer, source.skeleton, count)
        _, what = choose.for_calibration(SampleEncoder(source), corpus, count * windows.WINDOW)
    fields = f" It reads {listed(corpus.fields)}." if corpus.fields else ""
    left = f" It leaves out {listed(corpus.unread)}." if corpus.unread else ""
    return f"Calibration runs on {what}.{fields}{left}"
