"""What the page and the API take, field by field, and the order that each form becomes.

A form's fields are its endpoint's arguments. They arrive as JSON that nothing has checked.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from gradio import FileData

from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import check_flag, clean_text, required_text
from bitkiln.records.request import Request
from bitkiln_ui.jobs import tasks
from bitkiln_ui.jobs.messages import Order
from bitkiln_ui.web.site import Site
from bitkiln_ui.web.uploads import uploaded

_MOST_QUANTS = 12
_needed = partial(required_text, advice="Give a model's id, such as openai-community/gpt2.")


@dataclass(frozen=True)
class Visitor:
    site: Site
    signed_in: str | None = field(default=None, repr=False)
    """The token that "Sign in with Hugging Face" gave."""

    def access(self, typed: str) -> Access:
        return self.site.access(Access(typed).token or self.signed_in)


@dataclass(frozen=True)
class QuantizeForm:
    repo_id: str
    token: str = field(default="", repr=False)
    dtype: str = "auto"
    quant_type: str | list[str] = "nf4"
    method: str = "nearest"
    new_repo_id: str = ""
    private: bool = True
    overwrite: bool = False
    adapter: str = ""
    revision: str = ""
    keep: str | list[str] = ""
    calibration: str = ""
    calibration_file: FileData | None = None
    requantize: bool = False
    double_quant: bool = True
    quant_storage: str = "uint8"
    measure: bool | None = None
    trust_remote_code: bool = False
    group_size: int | None = None
    runtime: str = ""
    fit: str | float = ""
    context: int | str | None = None
    max_kl: float | str | None = None
    size: str | int = ""
    include: str | list[str] = ""

    def job(self, visitor: Visitor) -> Order:
        request = self.request(visitor)
        if request.push is not None and not request.access.token:
            how = "Sign in, or paste" if visitor.site.sign_in else "Paste"
            raise BitkilnError(
                f"The new repo needs an account to go to. {how} a write token from "
                "https://huggingface.co/settings/tokens.",
                about="token",
            )
        return replace(_order(tasks.quantize, request, visitor.site), checked=True)

    def plan(self, visitor: Visitor) -> Order:
        return replace(_order(tasks.plan, self.request(visitor), visitor.site), quick=True)

    def preview(self, visitor: Visitor) -> Order:
        return replace(_order(tasks.preview, self.request(visitor), visitor.site), quick=True)

    def request(self, visitor: Visitor) -> Request:
        site, access = visitor.site, visitor.access(self.token)
        repo = clean_text("new_repo_id", self.new_repo_id) or site.output_repo
        pushes = site.hosted or repo or Access(self.token).token or visitor.signed_in
        text, upload = _text("calibration", self.calibration, self.calibration_file)
        source = _needed("repo_id", self.repo_id)
        return Request.of(
            source,
            self._options(text),
            access=access,
            push=(repo or "") if pushes else None,
            private=self.private,
            overwrite=self.overwrite,
            measure=self.measure,
            device=site.device,
            calibration_uploaded=bool(upload),
        )

    def _options(self, calibration: str | None) -> dict[str, Any]:
        if check_flag("trust_remote_code", self.trust_remote_code):
            raise BitkilnError(
                "The app never runs a repo's code. On your own machine, run `bitkiln quantize` "
                "with --trust-remote-code."
            )
        return {
            "type": self._type(),
            "runtime": self.runtime,
            "fit": self.fit,
            "size": self.size,
            "context": self.context,
            "max_kl": self.max_kl,
            "dtype": self.dtype,
            "method": self.method,
            "keep": self.keep,
            "include": self.include,
            "adapter": self.adapter,
            "revision": self.revision,
            "calibration": calibration,
            "requantize": self.requantize,
            "double_quant": self.double_quant,
            "quant_storage": self.quant_storage,
            "group_size": self.group_size,
        }

    def _type(self) -> object:
        """A client fills in the default itself, so beside a runtime that stands for no choice."""
        given, default = self.quant_type, type(self).quant_type
        if not isinstance(given, list):
            given = clean_text("quant_type", given) or default
        return None if given == QuantizeForm.quant_type and self.runtime else given


@dataclass(frozen=True)
class RestoreForm(QuantizeForm):
    quant_type: str | list[str] = "none"
    requantize: bool = True


@dataclass(frozen=True)
class InspectForm:
    repo_id: str
    token: str = field(default="", repr=False)
    revision: str = ""
    context: int = 4096
    weights: bool = False

    def job(self, visitor: Visitor) -> Order:
        access = visitor.access(self.token)
        task = partial(
            tasks.inspect,
            _needed("repo_id", self.repo_id),
            access,
            revision=self.revision,
            context=self.context,
            weights=check_flag("weights", self.weights),
        )
        return Order(task, access.token, quick=not self.weights)


@dataclass(frozen=True)
class CompareForm:
    original: str
    others: str | list[str]
    token: str = field(default="", repr=False)
    text: str = ""
    text_file: FileData | None = None

    def job(self, visitor: Visitor) -> Order:
        access = visitor.access(self.token)
        text, upload = _text("text", self.text, self.text_file)
        task = partial(
            tasks.compare,
            _needed("original", self.original),
            self._quants(),
            access,
            text=text,
            text_uploaded=bool(upload),
            device=visitor.site.device,
        )
        return Order(task, access.token, upload=upload)

    def _quants(self) -> list[str]:
        given = self.others
        if not isinstance(given, list):
            given = (clean_text("others", given) or "").replace(",", "\n").splitlines()
        names = [name for item in given if (name := clean_text("others", item))]
        if len(names) > _MOST_QUANTS:
            raise BitkilnError(
                Option("others"), f" has {len(names)} quants. Give at most {_MOST_QUANTS}."
            )
        return names


@dataclass(frozen=True)
class GenerateForm:
    repo_id: str
    prompt: str
    token: str = field(default="", repr=False)
    original: str = ""
    max_new_tokens: int = 64
    file: FileData | None = None

    def job(self, visitor: Visitor) -> Order:
        access = visitor.access(self.token)
        upload = uploaded("file", self.file)
        sources = [clean_text("original", self.original), _needed("repo_id", self.repo_id)]
        task = partial(
            tasks.generate,
            [source for source in sources if source],
            self.prompt,
            access,
            max_new_tokens=self.max_new_tokens,
            device=visitor.site.device,
            file=upload,
        )
        return Order(task, access.token, upload=upload)


def _order(task: Callable[..., object], request: Request, site: Site) -> Order:
    text = request.calibrating.recipe.calibration
    upload = Path(text or "") if request.calibration_uploaded else None
    return Order(partial(task, request, site.zero_gpu), request.access.token, upload=upload)


def _text(name: str, typed: object, file: object) -> tuple[str | None, Path | None]:
    """Where the text is, and the same again as a path if it is an upload."""
    text, upload = clean_text(name, typed), uploaded(f"{name}_file", file)
    if text and upload:
        raise BitkilnError(
            f"Both a {name} dataset and a file were given. Leave one of them out.", about=name
        )
    return str(upload) if upload else text, upload
