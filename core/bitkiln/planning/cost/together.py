"""Whether a job's parts fit the machine together."""

from collections.abc import Sequence

from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import limits
from bitkiln.records.plan import Plan, stages_of
from bitkiln.records.request import Request
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.storage.mirror.mirror import bytes_to_fetch
from bitkiln.wording.units import human_bytes, human_seconds

_FEWER = "Make fewer types at a time."


def check_room(plans: Sequence[Plan], request: Request, repos: Repos, disk: int) -> None:
    source = open_source(repos, request.recipe, pickles=not request.access.hosted)
    spans = [span for key in source.tensors.infos for span in source.tensors.spans(key)]
    fetched = bytes_to_fetch(repos.model, spans)
    own = (p.output_bytes if p.streamed else p.disk_bytes - fetched for p in plans)
    needed = fetched + sum(own)
    if needed > disk or any(plan.streamed for plan in plans):
        raise BitkilnError(
            f"These types together need about {human_bytes(needed)} of disk, and there is "
            f"{human_bytes(disk)}. {_FEWER}"
        )
    hours, seconds = limits().max_job_hours, sum(stages_of(plans).values())
    if request.access.hosted and hours and seconds > 3600 * hours:
        raise BitkilnError(
            f"These types together would take about {human_seconds(seconds)}, and the "
            f"limit here is {hours:g} hours. {_FEWER}"
        )
