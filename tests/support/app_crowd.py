"""Many visitors at once, each with a token and a private model of their own."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from gradio_client.exceptions import AppError
from safetensors.torch import load_file

from support import tiny

_KEPT = "model.embed_tokens.weight"


@dataclass
class Visitor:
    name: str
    token: str
    model: Path
    report: dict | None = None
    turned_away: int = 0


def crowd(app, hub, folder, count, meanwhile=lambda: time.sleep(0.1)):
    """The visitors, once all their jobs have ended. `meanwhile` is called again and again."""
    visitors = []
    for seed in range(count):
        name = f"visitor{seed}"
        model = tiny.save(Path(folder, name), seed=seed)
        # One repo name for all, so that anything keyed by less than the owner crosses over.
        hub.add_repo(f"{name}/model", model, private=True)
        visitors.append(Visitor(name, hub.add_user(name), model))
    with ThreadPoolExecutor(count) as pool:
        clients = list(pool.map(lambda _: app.client(), visitors))
        jobs = [pool.submit(_insist, *pair) for pair in zip(clients, visitors, strict=True)]
        while not all(job.done() for job in jobs):
            meanwhile()
        for job, client in zip(jobs, clients, strict=True):
            job.result()
            client.close()
    return visitors


def _insist(client, visitor):
    while not visitor.report:
        try:
            visitor.report = client.predict(
                f"{visitor.name}/model", token=visitor.token, measure=False, api_name="/quantize"
            )
        except AppError as error:
            if "queue is full" not in str(error):
                raise
            visitor.turned_away += 1
            time.sleep(1)


def faults(app, hub, visitors):
    found = [f"{folder.name} was left" for folder in app.work_folders()]
    for visitor in visitors:
        repo = f"{visitor.name}/model-nf4"
        (weights,) = (p for name, p in hub.files(repo).items() if name.endswith(".safetensors"))
        source = load_file(visitor.model / "model.safetensors")
        tokens = {request.token for request in hub.seen("*", f"/{visitor.name}/")}
        checks = {
            "got another's link": visitor.report["url"] == f"{hub.url}/{repo}",
            "got another's weights": torch.equal(load_file(weights)[_KEPT], source[_KEPT]),
            "got a public repo": hub.repo(repo).private,
            "had repos reached with another token": tokens - {None} == {visitor.token},
            "had the token written down": not app.holders_of(visitor.token),
        }
        found += [f"{visitor.name} {fault}" for fault, holds in checks.items() if not holds]
    return found
