"""Where an output goes, and which files there it replaces or deletes."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Destination:
    place: str
    """A repo's id, or a folder's path."""
    on_hub: bool
    replaced: tuple[str, ...] = ()
    deleted: tuple[str, ...] = ()

    def changes(self, *, done: bool) -> str:
        """One sentence that names every such file. Empty if there is none."""
        verbs = ("replaced", "deleted") if done else ("will replace", "will delete")
        lists = zip(verbs, (self.replaced, self.deleted), strict=True)
        clauses = [f"{verb} {', '.join(names)}" for verb, names in lists if names]
        return f"In {self.place}, the job {', and '.join(clauses)}." if clauses else ""
