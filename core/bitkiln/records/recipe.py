"""What to make of a source: every choice that changes one output."""

from dataclasses import dataclass
from typing import Any

from bitkiln.options import OPTIONS, RecipeOptions, changed, flags, parse, parse_fields
from bitkiln.parsing.sizes import size_list, size_text
from bitkiln.parsing.values import words
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.types import DENSE, GGUF, TYPES, unaliased

SOLVING = ("quick", "calibrated")
"""The methods that run the model."""
_MOST_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class Recipe(RecipeOptions):
    """The constructor checks each value alone, so that any release's stored recipe opens."""

    def __post_init__(self) -> None:
        parse_fields(self)

    @property
    def name(self) -> str:
        """Tells the outputs of one job apart. Runtimes pick a GGUF file by its type alone."""
        plain = not self.size or TYPES[self.type].format == GGUF
        return self.type if plain else f"{self.type}-{size_text(self.size or 0)}"

    @property
    def solves(self) -> bool:
        """Whether the job has a calibrate stage."""
        return self.method != "nearest" and not self.imatrix

    @property
    def runs_on_text(self) -> bool:
        """Whether making it runs the model on calibration text."""
        return self.solves or bool(self.size)

    @classmethod
    def of(cls, **options: Any) -> "Recipe":
        return cls(**options).checked()

    @classmethod
    def each(cls, **options: Any) -> tuple["Recipe", ...]:
        """One for each type and size. An option goes to the types that take it, if any does."""
        kinds = [TYPES[name] for name in type_names(options.get("type"))]
        recipes = []
        for kind in kinds:
            own = {
                name: value
                for name, value in (options | {"type": kind.name}).items()
                if OPTIONS[name].taken_by(kind) or not any(map(OPTIONS[name].taken_by, kinds))
            }
            # llama.cpp's files have a dtype only for the layers that are kept.
            mixed = any(other.format not in (GGUF, DENSE) for other in kinds)
            if kind.format == GGUF and mixed and not own.get("keep"):
                own.pop("dtype", None)
            sizes = size_list(own.pop("size", None))
            if not (kind.calibrates or sizes) and any(other.calibrates for other in kinds):
                own.pop("calibration", None)
            recipes += [cls.of(**own, size=size) for size in sizes] or [cls.of(**own)]
        return tuple(recipes)

    def checked(self) -> "Recipe":
        """Refuse an option that would do nothing for this type."""
        kind = TYPES[self.type]
        for name, value in changed(self).items():
            if not (takes := OPTIONS[name].taken_by)(kind):
                able = [other.name for other in TYPES.values() if takes(other)]
                raise _not_for(
                    Option(name, value if name == "method" or value is False else None),
                    kind.name,
                    able,
                )
        if self.calibration and not (kind.calibrates or self.size):
            able = [other.name for other in TYPES.values() if other.calibrates]
            raise _not_for(Option("calibration"), kind.name, able)
        if self.imatrix and (self.method != "quick" or self.runs_on_text or self.calibration):
            other = Option("size" if self.size else "calibration")
            raise BitkilnError(
                Option("imatrix"),
                " takes the place of running the model, and does not go with ",
                other if self.method == "quick" else Option("method", self.method),
                ". Leave one of them out.",
            )
        if self.calibration and not self.runs_on_text:
            raise BitkilnError(
                "Plain rounding reads no calibration text. ",
                Use("method", ("quick", "calibrated")),
                ", or leave ",
                Option("calibration"),
                " out.",
            )
        if self.group_size not in (None, *kind.group_sizes):
            offered = ", ".join(map(str, kind.group_sizes))
            raise BitkilnError(
                Option("group_size"),
                f" cannot be {self.group_size} for {kind.name}. Use {offered}.",
            )
        return self

    def arguments(self) -> list[str]:
        """The flags that give this recipe, whatever a later release has as its default type."""
        return flags(
            {"type": self.type, "dtype": self.dtype, "method": self.method} | changed(self)
        )


def type_names(value: object) -> list[str]:
    """From a list, or from names with commas or spaces between them. Repeats are dropped."""
    names = words("type", "" if value is None else value, r"[\s,;]+")
    if not names and isinstance(value, list | tuple):
        raise BitkilnError("The list of types is empty. Give at least one, such as nf4.")
    return list(dict.fromkeys(parse("type", name) for name in names or [None]))


def _not_for(option: Option, kind: str, able: list[str]) -> BitkilnError:
    if len(able) <= _MOST_LISTED:
        offered = f"{', '.join(able[:-1])} and {able[-1]}".removeprefix(" and ")
        return BitkilnError(option, f" applies to {offered}, not to {kind}. Leave it out.")
    usual = tuple(name for name in ("gguf", "mlx", "w4a16", "nf4") if unaliased(name) in able)
    return BitkilnError(
        option, f" does not apply to {kind}. Leave it out, or ", Use("type", usual or able[0]), "."
    )
