"""Everything that a caller asks of one job."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bitkiln.records.access import Access
from bitkiln.records.advice import Option, Use
from bitkiln.records.choosing.goal import Goal, read_options
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe, check_flag, clean_text

DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class Request:
    """`push=""` asks for the default repo, `<user>/<model>-<type>`; None uploads nothing."""

    source: str
    recipe: Recipe = field(default_factory=Recipe)
    access: Access = field(default_factory=Access)
    out: str | None = None
    push: str | None = None
    private: bool = True
    overwrite: bool = False
    measure: bool | None = None
    device: str = "auto"
    calibration_uploaded: bool = False
    """The app vouches that `recipe.calibration` is a file that this visitor uploaded."""
    others: tuple[Recipe, ...] = ()
    """Further types to make of the same source."""
    goal: Goal = field(default_factory=Goal)
    out_under: Path | None = None
    """In place of `out`: the plan names a folder in this one."""

    @classmethod
    def of(cls, source: str, options: Mapping[str, Any], **fields: Any) -> "Request":
        """`options` are `JobOptions`."""
        (recipe, *others), goal = read_options(**options)
        return cls(source, recipe, others=tuple(others), goal=goal, **fields)

    def __post_init__(self) -> None:
        if not (source := clean_text("source", self.source)):
            raise BitkilnError(
                "No model was given. Give a Hub id such as openai-community/gpt2.", about="source"
            )
        object.__setattr__(self, "source", source)
        object.__setattr__(self, "out", clean_text("out", self.out))
        if self.push is not None:
            object.__setattr__(self, "push", clean_text("push", self.push) or "")
        check_flag("private", self.private)
        check_flag("overwrite", self.overwrite)
        if self.measure is not None:
            check_flag("measure", self.measure)
        if self.goal.max_kl:
            if self.measure is False:
                raise BitkilnError(
                    Option("max_kl"),
                    " needs the output measured. ",
                    Use("measure", True),
                    ", or leave the limit out.",
                )
            object.__setattr__(self, "measure", True)
        check_device(self.device)
        if self.access.hosted and self.recipe.trust_remote_code:
            raise BitkilnError(
                "A hosted app never runs a repo's code. On your own machine, run "
                "`bitkiln quantize --trust-remote-code`."
            )
        if self.access.hosted and self.out:
            raise BitkilnError("A hosted app saves to no folder. Give a new repo id instead.")

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        return self.recipe, *self.others

    @property
    def calibrating(self) -> "Request":
        """The request of a type that reads the calibration text, if one does."""
        recipe = next((r for r in self.recipes if r.runs_on_text), self.recipe)
        return replace(self, recipe=recipe, others=())

    @property
    def output_path(self) -> Path | None:
        return Path(self.out).expanduser().absolute() if self.out else None


def check_device(device: object) -> None:
    if device not in DEVICES:
        raise BitkilnError(
            Option("device"), f" cannot be {str(device)[:40]!r}. Use {', '.join(DEVICES)}."
        )
