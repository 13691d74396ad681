"""Inspecting a source by name."""

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit, ignore
from bitkiln.records.inspection import Inspection
from bitkiln.records.recipe import clean_text
from bitkiln.steps.inspect import inspect_repo
from bitkiln.storage.locate import open_repo


def inspect_source(
    source: str,
    access: Access,
    *,
    revision: str | None = None,
    context: int = 4096,
    weights: bool = False,
    emit: Emit = ignore,
) -> Inspection:
    if type(context) is not int or not 0 < context < 10**9:
        raise BitkilnError("context must be a whole number of tokens, such as 4096.")
    repo = open_repo(source, access, clean_text("revision", revision))
    return inspect_repo(
        repo, pickles=not access.hosted, context=context, weights=weights, emit=emit
    )
