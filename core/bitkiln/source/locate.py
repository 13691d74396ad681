"""From a request to its repos and its plan."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

import torch

from bitkiln.model.adapter.adapter import Adapter, is_adapter
from bitkiln.planning.hf_jobs import jobs_command
from bitkiln.planning.plan import make_plan
from bitkiln.planning.resources import Setting, TooLarge
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.plan import Plan
from bitkiln.records.request import Request
from bitkiln.source.open import Component, Repos, Source, open_source
from bitkiln.source.side_files import side_files
from bitkiln.storage.locate import open_repo
from bitkiln.storage.mirror.mirror import bytes_to_fetch
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.safetensors import FIRST_READ
from bitkiln.text.corpus import Corpus, default_corpus, open_corpus


def open_repos(source: str, access: Access, revision: str | None, adapter: str | None) -> Repos:
    repo = open_repo(source, access, revision)
    if not is_adapter(repo):
        return Repos(repo, open_repo(adapter, access) if adapter else None)
    if adapter:
        raise BitkilnError(
            f"{repo.name} is itself an adapter. Give the base model as the source, or merge one "
            "adapter at a time with --type none."
        )
    return Repos(_base_of(repo, access), repo)


def _base_of(repo: Repo, access: Access) -> Repo:
    adapter = Adapter(repo, pickles=not access.hosted)
    advice = f"Give the base model as the source, with --adapter {shlex.quote(repo.name)}."
    if not adapter.base:
        raise BitkilnError(f"{repo.name} is an adapter that names no base model. {advice}")
    # What a Hub repo's config names is a stranger's text, and never a path on this machine.
    reach = access if repo.folder else replace(access, hosted=True)
    try:
        base = open_repo(adapter.base, reach, adapter.base_revision)
    except Interrupted:
        raise
    except BitkilnError as error:
        raise BitkilnError(
            f"{repo.name} is an adapter whose base cannot be opened: {error} {advice}"
        ) from None
    return (
        base
        if reach == access
        else open_repo(f"https://huggingface.co/{base.name}", access, base.commit)
    )


def calibration_corpus(request: Request) -> Corpus | None:
    if request.recipe.method != "calibrated":
        return None
    if not request.recipe.calibration:
        return default_corpus("calibration")
    return open_corpus(
        request.recipe.calibration, request.access, uploaded=request.calibration_uploaded
    )


def choose_device(asked: str) -> str:
    if asked == "cuda" and not torch.cuda.is_available():
        raise BitkilnError("--device cuda was asked for, but torch finds no GPU. Use --device cpu.")
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


def plan_request(request: Request, repos: Repos, device: str, disk: int) -> Plan:
    hosted = request.access.hosted
    setting = Setting(
        device=device,
        disk=disk,
        hosted=hosted,
        measure=request.measure,
        pushes=hosted or request.push is not None,
        may_stream=request.out is None,
    )
    try:
        source = open_source(repos, request.recipe, pickles=not hosted)
        setting = replace(setting, beside=_bytes_beside(repos, source))
        return make_plan(repos, source, request.recipe, setting)
    except TooLarge as error:
        if not hosted and "SPACE_ID" not in os.environ:
            raise BitkilnError(str(error)) from None
        raise BitkilnError(f"{error} {jobs_command(error, request)}") from None


def _bytes_beside(repos: Repos, source: Source | Component) -> int:
    """Side files are held twice, as fetched and in the output."""
    sides = side_files(repos, source.checkpoint.prefix).values()
    shards = {span.file for key in source.tensors.infos for span in source.tensors.spans(key)}
    headers = 0 if repos.model.folder else FIRST_READ * len(shards)
    adapter = bytes_to_fetch(source.adapter.repo, source.adapter.spans()) if source.adapter else 0
    return 2 * sum(side.repo.files[side.file] for side in sides) + headers + adapter


def near(request: Request) -> Path | None:
    return Path(request.out).expanduser().absolute() if request.out else None
