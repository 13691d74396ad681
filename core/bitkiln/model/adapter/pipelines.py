"""A diffusers pipeline's LoRA, in any of the layouts that its pipeline class reads."""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bitkiln.model.adapter.changes import Change
from bitkiln.model.adapter.keys import A, B
from bitkiln.model.adapter.layout import Edit
from bitkiln.model.adapter.merge import Merged
from bitkiln.numerics.dtypes import DTYPE_NAMES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span, TensorInfo
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.safetensors import Safetensors, read_header, read_metadata
from bitkiln.storage.tensors.source import TensorSource

_USUAL = "pytorch_lora_weights.safetensors"
_FACTOR = re.compile(
    r"(.+?)(?:\.lora_([AB])|(?:\.lora|_lora|\.lora_linear_layer)\.(down|up))\.weight"
)
_DOWN = re.compile(r"(.+)\.lora_(down|A)\.weight")
_IN_ENCODERS = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out": "out_proj"}
_INSTEAD = (
    "Call the pipeline's load_lora_weights instead, or save the pipeline after its fuse_lora."
)


class Lora(TensorSource):
    """The factors under diffusers' names, with each layer's alpha multiplied in."""

    def __init__(self, repo: Repo, pipeline: Any, denoiser: Any) -> None:
        """`pipeline` is the class, and `denoiser` its model without weights."""
        self.file = _file_of(repo)
        self._stored = Safetensors(repo, read_header(repo, self.file))
        self._pipeline, self._denoiser = pipeline, denoiser
        self._settings = json.loads(
            read_metadata(repo, self.file).get("lora_adapter_metadata", "{}")
        )
        self._reading = threading.Lock()
        # A plan converts stand-ins of the same shapes, so that it downloads only the header.
        blank = {key: torch.ones(()).expand(i.shape) for key, i in self._stored.infos.items()}
        found = self._converted(blank).items()
        self.infos = {key: TensorInfo(tuple(t.shape), DTYPE_NAMES[t.dtype]) for key, t in found}
        self._unplaced = set(self.infos)

    def spans(self, key: str = "") -> list[Span]:
        """A converter may need any of the file for any factor."""
        return [entry.span for entry in self._stored.entries.values()]

    def read(self, key: str) -> Tensor:
        with self._reading:
            return self._values[key].clone()

    def merged(self, part: str, base: TensorSource, keys: Mapping[str, str]) -> TensorSource:
        """`keys` has the base's key for each parameter path of that part."""
        edits: dict[str, Edit] = {}
        for name, role, path in self._factors(part):
            spellings = (path, path.removeprefix("text_model."), f"text_model.{path}")
            if key := next(filter(None, (keys.get(f"{own}.weight") for own in spellings)), None):
                edit = edits.setdefault(key, Edit(base.infos[key], key, Change(scale=1)))
                edit.change.keys[role] = name
                self._unplaced.discard(name)
                if role == A:
                    edit.change.scale = self._scale(part, path, self.infos[name].shape[0])
        for key, edit in edits.items():
            self._check(f"{part}.{key}", edit)
        return Merged(base, base.infos, self, edits) if edits else base

    def check_all_placed(self) -> None:
        if self._unplaced or not self.infos:
            stray = min(self._unplaced, default="its content")[:200]
            raise BitkilnError(
                f"{self.file} is no plain LoRA of this pipeline: {stray} has no place in it. Check "
                f"that it was trained on this model. {_INSTEAD}",
                about="adapter",
            )

    @cached_property
    def _values(self) -> dict[str, Tensor]:
        return self._converted({key: self._stored.read(key) for key in self._stored.infos})

    def _converted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for found in filter(None, map(_DOWN.fullmatch, list(tensors))):
            # Converters differ in what they do with an alpha, and agree where it is the rank.
            if (alpha := tensors.get(f"{found[1]}.alpha")) is not None:
                rank = len(tensors[found[0]])
                tensors[found[0]] = tensors[found[0]].float() * (alpha.item() / rank)
                tensors[f"{found[1]}.alpha"] = torch.tensor(float(rank))
        if stray := next((key for key in tensors if "dora_scale" in key), None):
            raise BitkilnError(f"bitkiln merges no DoRA into a pipeline ({stray[:200]}).")
        try:
            result = self._pipeline.lora_state_dict(tensors, unet_config=self._denoiser.config)
        except Exception as error:
            raise BitkilnError(
                f"diffusers cannot read {self.file} as a LoRA of a {self._pipeline.__name__} "
                f"({str(error)[:200]}). Check that it was trained on this model.",
                about="adapter",
            ) from None
        factors = result[0] if isinstance(result, tuple) else result
        return {key: tensor for key, tensor in factors.items() if not key.endswith(".alpha")}

    def _factors(self, part: str) -> Iterator[tuple[str, str, str]]:
        """Each one's key, its role and its layer's path."""
        for found in filter(None, map(_FACTOR.fullmatch, self.infos)):
            name, _, path = found[1].replace(".processor.", ".").partition(".")
            holder, _, leaf = path.rpartition(".")
            if part.startswith("text_encoder"):
                path = f"{holder}.{_IN_ENCODERS.get(leaf, leaf)}".lstrip(".")
            elif leaf == "to_out":
                path += ".0"
            if name == part:
                yield found[0], A if found[2] == "A" or found[3] == "down" else B, path

    def _scale(self, part: str, path: str, rank: int) -> float:
        """By the settings that diffusers saves in the file's header."""
        alpha = self._settings.get(f"{part}.lora_alpha", rank)
        patterns = self._settings.get(f"{part}.alpha_pattern") or {}
        alpha = next(
            (own for end, own in patterns.items() if f".{path}".endswith(f".{end}")), alpha
        )
        return float(alpha / rank ** (0.5 if self._settings.get(f"{part}.use_rslora") else 1))

    def _check(self, key: str, edit: Edit) -> None:
        down, up = (self.infos.get(edit.change.keys.get(role, "")) for role in (A, B))
        rows, *rest = edit.info.shape
        if not (
            down and up and up.shape[:2] == (rows, down.shape[0]) and [*down.shape[1:]] == rest
        ):
            raise BitkilnError(
                f"The LoRA's factors for {key} do not fit its shape {list(edit.info.shape)}. Give "
                "the pipeline that it was trained on.",
                about="adapter",
            )


def _file_of(repo: Repo) -> str:
    if repo.focus in repo.files:
        return repo.focus
    found = [n for n in repo.files if n.endswith(".safetensors") and n.startswith(repo.focus)]
    if (usual := f"{repo.focus}/{_USUAL}".lstrip("/")) in found:
        return usual
    if len(found) != 1:
        raise BitkilnError(
            f"{repo.name} has {len(found)} .safetensors files, and a LoRA is one. Give the path or "
            f"the URL of that file{': ' * bool(found)}{', '.join(found[:8])}.",
            about="adapter",
        )
    return found[0]
