"""All that one repo or folder receives: the model's files, and its own card, plots and report."""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from bitkiln.compat import extras
from bitkiln.evaluation.summary import summarized
from bitkiln.formats.reading.source import Model
from bitkiln.output import card_edits
from bitkiln.output.card import card_body, card_metadata
from bitkiln.output.collection import draw_plots, gathered
from bitkiln.output.run_lines import TypesInPlace
from bitkiln.part import Part, upload_mark
from bitkiln.records import tasks
from bitkiln.records.file_names import CARD_FILE, PLOTS
from bitkiln.records.plan import Plan
from bitkiln.records.results.report import Report
from bitkiln.records.types import MLX, TYPES
from bitkiln.records.version import REPORT_FILE
from bitkiln.source.licence import merged_card
from bitkiln.storage.digests import file_sha256
from bitkiln.storage.disk import files_under
from bitkiln.storage.publish.changes import Changes
from bitkiln.storage.publish.hub import Uploaded
from bitkiln.storage.publish.manifest import Stored, sealed
from bitkiln.storage.publish.metadata import CardCheck


@dataclass(frozen=True, kw_only=True)
class Delivery:
    changes: Changes
    files: Mapping[str, Path]
    """The local files, keyed by their names in the destination."""
    uploaded: Sequence[Uploaded]
    """Shards that are on the Hub already, and no longer on the disk."""
    stored: Stored
    notes: tuple[str, ...]
    """Shown in the result, and never published."""
    types: TypesInPlace

    @property
    def report_digest(self) -> str:
        return hashlib.sha256(self.files[REPORT_FILE].read_bytes()).hexdigest()


def planned_files(plans: Sequence[Plan], *, joins_measured: bool = False) -> list[str]:
    """Every file of an output that holds these types."""
    names = {CARD_FILE, REPORT_FILE}
    for plan in plans:
        names |= {*plan.side_files, *plan.run_files, *(shard.file for shard in plan.shards)}
        names |= set(filter(None, [plan.index_file, *plan.configs]))
    measured = sum(plan.measure for plan in plans) + joins_measured
    drawn = (measured, any(plan.recipe.size for plan in plans), measured > 1)
    plots = {name for name, wanted in zip(PLOTS, drawn, strict=True) if wanted}
    return sorted(names | plots if extras.has("plots") else names)


def prepare_delivery(
    parts: Sequence[Part],
    reports: Sequence[Report],
    changes_for: Callable[[Sequence[str]], Changes],
    location: str,
    check: CardCheck | None,
) -> Delivery:
    """`changes_for` says what writing a list of file names would change at the destination.

    `location` is what the card's lines load: a repo's id, or `./folder`.
    """
    first = parts[0]
    files, uploaded, digests = _model_files(parts)
    changes = changes_for([*digests, CARD_FILE, REPORT_FILE])
    contents = changes.contents
    shutil.rmtree(folder := first.folder / ("for-hub" if contents.on_hub else "for-folder"), True)
    folder.mkdir()
    listed = [
        *reports,
        *(_as_sibling(own, reports[0], first.plan, changes) for own in changes.siblings()),
    ]
    stored = gathered(listed)
    if extras.has("plots"):
        draw_plots(stored, folder)
    types = TypesInPlace(first.format, first.plan, stored)
    for name, text in types.run_files(location).items():
        (folder / name).write_bytes(text.encode())
    files = {name: folder / name for name in files_under(folder)} | files
    changes = changes_for([*digests, *files, CARD_FILE, REPORT_FILE])
    types = TypesInPlace(first.format, first.plan, stored, changes.places)
    stored = types.with_snippets(location)
    digests |= {name: file_sha256(path) for name, path in files.items() if name not in digests}
    # The owner's copy of a licence needs no second one beside it.
    places = {
        name: place
        for name, place in changes.places.items()
        if place == name or name not in digests or contents.sha256(name) != digests[name]
    }
    card, notes = _card(stored, first, location, changes, check, list(files))
    (folder / CARD_FILE).write_bytes(card)
    digests[CARD_FILE] = hashlib.sha256(card).hexdigest()
    manifest = {name: digest for name in changes.kept if (digest := contents.digest_to_keep(name))}
    manifest |= {place: digests[name] for name, place in places.items() if name in digests}
    names = tuple(sorted({*changes.kept, *places.values()}))
    stored = replace(stored, files=names, manifest=dict(sorted(manifest.items())))
    (folder / REPORT_FILE).write_bytes(content := sealed(stored))
    files |= {name: folder / name for name in (CARD_FILE, REPORT_FILE)}
    notes += [
        f"{name} there is not bitkiln's, and stays as it is. The output's is {place}."
        for name, place in places.items()
        if place != name
    ]
    if (stored.quality or stored.mix) and not extras.has("plots"):
        notes.append(extras.missing("plots", "A plot on the card"))
    return Delivery(
        changes=changes,
        files={places[name]: path for name, path in files.items() if name in places},
        uploaded=uploaded,
        stored=Stored.of(content),
        notes=tuple(notes),
        types=types,
    )


def _model_files(
    parts: Sequence[Part],
) -> tuple[dict[str, Path], list[Uploaded], dict[str, str]]:
    """The model's local files, its files that are only on the Hub, and all their digests."""
    files, uploaded, digests = dict[str, Path](), [], {}
    # Parts may share a file, such as the licence. The first part's copy is taken.
    for part in reversed(parts):
        files |= {name: part.output / name for name in files_under(part.output)}
        for shard in part.plan.shards:
            if (path := part.output / shard.file).exists():
                digests[shard.file] = part.marks.sha256_of(shard.file, path)
            elif blob := part.load_mark(upload_mark(shard), Uploaded):
                uploaded.append(blob)
                digests[shard.file] = blob.sha256
    digests |= {name: file_sha256(path) for name, path in files.items() if name not in digests}
    return files, uploaded, digests


def _as_sibling(earlier: Report, new: Report, plan: Plan, changes: Changes) -> Report:
    """An earlier type's report, with the fields that older releases lack filled in."""
    quality = earlier.quality and summarized(earlier.quality, plan.baseline)
    size = earlier.file_bytes or sum(
        changes.contents.size_of(name) or 0 for name in earlier.own_files
    )
    return replace(
        earlier, fingerprint=new.fingerprint, file_bytes=size, quality=quality, manifest=None
    )


def _card(
    report: Report,
    part: Part,
    location: str,
    changes: Changes,
    check: CardCheck | None,
    files: Sequence[str],
) -> tuple[bytes, list[str]]:
    source, contents = merged_card(part.repos)[0], changes.contents
    metadata = card_metadata(report, source.metadata, part.format.library)
    if isinstance(part.source, Model) and part.source.task is tasks.VISION_LANGUAGE:
        sees = source.metadata.get("pipeline_tag", "image-text-to-text")
        metadata["pipeline_tag"] = sees if part.format.keeps_tower else "text-generation"
    metadata, notes = check.repair(metadata) if check else (metadata, [])
    header = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    existing = contents.read(changes.places[CARD_FILE]) or b""
    in_mlx = TYPES[report.recipe.type].format == MLX
    line = in_mlx and part.format.run_lines(part.plan, location)["mlx"]
    body = card_body(report, source, location, files, line or "")
    card = card_edits.merged(header, body, existing, _outdated(contents.stored))
    if keys := card_edits.overridden(header, card):
        notes.append(f"The card keeps its own {', '.join(keys)}, and not the source's. Check them.")
    return card, notes


def _outdated(stored: Stored) -> list[str]:
    """The lines of a header without marks that describe the earlier output's weights."""
    headers = (
        yaml.safe_dump(card_metadata(earlier, {}, library))
        for earlier in stored.reports[:1]
        for library in ("transformers", "gguf", "mlx", "diffusers")
    )
    return [line for header in headers for line in header.splitlines()]
