"""What a finished job gives back, and stores beside the weights."""

from dataclasses import asdict, dataclass
from typing import Any

from bitkiln.records.destination import Destination
from bitkiln.records.file_names import gguf_parts
from bitkiln.records.mix import Sensitivity
from bitkiln.records.plan import Kept, Origin
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.accuracy import Accuracy
from bitkiln.records.results.quality import Quality
from bitkiln.records.serving import Serving
from bitkiln.records.survival import Survival
from bitkiln.records.version import REPORT_VERSION, VERSION


@dataclass(frozen=True, kw_only=True)
class Calibration:
    text: str
    tokens: int
    starved_experts: int = 0
    """Experts that too few tokens were routed to. They got a scale search alone."""
    fallback_layers: tuple[str, ...] = ()
    """Layers whose statistics were unusable. They were rounded to nearest."""
    inputs: str = ""
    """What it ran on, where that is not just windows of `text`."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """`url`, `path`, `commit` and `private` say where the output went, and are not stored."""

    source: Origin
    adapter: Origin | None
    recipe: Recipe
    kind: str
    dtype: str
    parameters: int
    source_bytes: int
    output_bytes: int
    bits_per_weight: float | None
    groups: tuple[int, ...]
    kept: tuple[Kept, ...]
    loads_in: str
    calibration: Calibration | None
    quality: Quality | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    snippet: str
    command: str
    files: tuple[str, ...]
    url: str | None = None
    path: str | None = None
    commit: str | None = None
    version: int = REPORT_VERSION
    bitkiln: str = VERSION
    private: bool | None = None
    snippet_language: str = "python"
    adapter_survival: Survival | None = None
    file: str | None = None
    """The type's one file, where other types can lie beside it."""
    fingerprint: str | None = None
    """A digest of the source and adapter. A later job that matches it may add a type."""
    others: tuple["Report", ...] = ()
    """The job's further types. In a stored report, the other types of that repo or folder."""
    run_line: str | None = None
    """The command that runs it in the runtime that the job named. It is not stored."""
    run_lines: dict[str, str] | None = None
    """That command for each runtime that loads it and has one. They are not stored."""
    mix: tuple[Sensitivity, ...] | None = None
    """Under a size, each tensor's type and sensitivities."""
    file_bytes: int | None = None
    """The weight files' size on the disk, which is `output_bytes` and their headers."""
    manifest: dict[str, str] | None = None
    """The SHA-256 of each file that bitkiln wrote. A later job replaces no other."""
    destinations: tuple[Destination, ...] = ()
    """Where it went, and the files that it replaced or deleted there. They are not stored."""
    projector: str | None = None
    """The file beside `file` that the model sees with."""
    memory_bytes: int | None = None
    """What llama.cpp takes to run `file`, at the job's context or else the usual one."""
    prompt_format: str | None = None
    accuracies: tuple[Accuracy, ...] | None = None
    unranked_tasks: tuple[str, ...] | None = None
    """Those that were asked for and need a runtime, since they generate."""
    serving: Serving | None = None
    """The context and the devices that the job named, which its run lines carry."""

    @property
    def size(self) -> int:
        return self.file_bytes or self.output_bytes

    @property
    def own_files(self) -> list[str]:
        """`file`, with its further parts if it is split."""
        return gguf_parts(self.file) if self.file else []

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self) | {"others": [other.to_dict() for other in self.others] or None}
        optional = ("url", "path", "commit", "private", "file", "fingerprint", "others")
        unset = (*optional, "run_line", "mix", "file_bytes", "manifest", "destinations", "serving")
        more = (
            "projector",
            "memory_bytes",
            "prompt_format",
            "run_lines",
            "accuracies",
            "unranked_tasks",
        )
        fields["destinations"] = fields["destinations"] or None
        return {
            k: value for k, value in fields.items() if value is not None or k not in unset + more
        }
