"""Everything that a caller asks of one job."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bitkiln.options import OPTIONS, JobOptions, parse_fields, rows_of
from bitkiln.parsing.values import clean_text
from bitkiln.records.access import Access
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.goal import Goal, read_options
from bitkiln.records.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Request(JobOptions):
    """`push=""` asks for the default repo, `<user>/<model>-<type>`; None uploads nothing."""

    source: str
    recipes: tuple[Recipe, ...] = field(default_factory=lambda: (Recipe(),))
    """One for each type to make."""
    access: Access = field(default_factory=Access)
    calibration_uploaded: bool = False
    """The app has checked that `recipe.calibration` is a file that this visitor uploaded."""
    goal: Goal = field(default_factory=Goal)
    out_under: Path | None = None
    """In place of `out`: the output gets a folder in this one, named after the model."""

    @classmethod
    def of(cls, source: str, options: Mapping[str, Any], **fields: Any) -> "Request":
        """`options` are rows of the table, by their names in Python."""
        for name in sorted(options.keys() - OPTIONS.keys()):
            near = get_close_matches(name, OPTIONS, n=3, cutoff=0)
            raise BitkilnError(f"There is no option {name}. The nearest are {', '.join(near)}.")
        own = {name: options[name] for name in rows_of(cls) if name in options}
        recipes, goal = read_options(**{n: options[n] for n in options if n not in own})
        return cls(source=source, recipes=recipes, goal=goal, **own, **fields)

    def __post_init__(self) -> None:
        if not (source := clean_text("source", self.source)):
            raise BitkilnError(
                "No model was given. Give a Hub id such as openai-community/gpt2.", about="source"
            )
        object.__setattr__(self, "source", source)
        parse_fields(self)
        if self.goal.max_kl:
            if self.measure is False:
                raise BitkilnError(
                    Option("max_kl"),
                    " needs the output measured. ",
                    Use("measure", True),
                    ", or leave the limit out.",
                )
            object.__setattr__(self, "measure", True)
        if self.access.hosted and self.recipe.trust_remote_code:
            raise BitkilnError(
                "A hosted app never runs a repo's code. On your own machine, run "
                "`bitkiln quantize --trust-remote-code`."
            )
        if self.access.hosted and self.out:
            raise BitkilnError("A hosted app saves to no folder. Give a new repo id instead.")

    @property
    def recipe(self) -> Recipe:
        """The first recipe. All recipes have the same source options."""
        return self.recipes[0]

    @property
    def calibrating(self) -> "Request":
        """The request of a type that reads the calibration text, if one does."""
        recipe = next((r for r in self.recipes if r.runs_on_text), self.recipe)
        return replace(self, recipes=(recipe,))

    @property
    def output_path(self) -> Path | None:
        return Path(self.out).expanduser().absolute() if self.out else None
