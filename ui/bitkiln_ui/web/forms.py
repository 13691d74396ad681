"""The arguments that the page and the API take, and the task that each set of them starts.

A form's fields are its endpoint's arguments. They arrive as JSON that nothing has checked.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from gradio import FileData

from bitkiln.options import AUTO, CONTEXT, OPTIONS
from bitkiln.parsing.values import check_flag, clean_text, required_text
from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError
from bitkiln.records.request import Request
from bitkiln_ui.jobs import tasks as work
from bitkiln_ui.jobs.messages import Order
from bitkiln_ui.web.arguments import APP_ROWS, field_of
from bitkiln_ui.web.site import Site
from bitkiln_ui.web.uploads import uploaded

# Clients may pass arguments by position, so names are only ever added at the end.
_POSITIONS = (
    *("repo_id", "token", "dtype", "quant_type", "method", "new_repo_id", "private", "overwrite"),
    *("adapter", "revision", "keep", "calibration", "calibration_file", "requantize"),
    *("double_quant", "quant_storage", "measure", "trust_remote_code", "group_size", "runtime"),
    *("fit", "context", "max_kl", "size", "include", "imatrix", "gpus", "mac", "text_only"),
)
_MOST_QUANTS = 12
_needed = partial(required_text, advice="Give a model's id, such as openai-community/gpt2.")


@dataclass(frozen=True)
class Visitor:
    site: Site
    signed_in: str | None = field(default=None, repr=False)
    """The token that "Sign in with Hugging Face" gave."""

    def access(self, typed: str) -> Access:
        return self.site.access(Access(typed).token or self.signed_in)


def _job_signature(**defaults: Any) -> Signature:
    """The table's rows as arguments. `defaults` replace the table's."""
    arguments: dict[str, tuple[Any, Any]] = {
        "repo_id": (str, Parameter.empty),
        "token": (str, ""),
        "calibration_file": (FileData | None, None),
        "trust_remote_code": (bool, False),
    }
    for name, row in APP_ROWS.items():
        if row.kind == "flag":
            arguments[name] = (bool | None if row.default is None else bool, row.default)
        elif row.kind == "number":
            arguments[name] = (str | float | None, None)
        else:
            arguments[name] = (str | list[str] if row.repeats else str, row.default or "")
    in_order = {name: arguments[name] for name in _POSITIONS} | arguments
    either = Parameter.POSITIONAL_OR_KEYWORD
    return Signature(
        [
            Parameter(name, either, default=defaults.get(name, default), annotation=kind)
            for name, (kind, default) in in_order.items()
        ]
    )


class QuantizeForm:
    __signature__ = _job_signature(quant_type=AUTO)

    def __init__(self, *values: Any, **named: Any) -> None:
        given = self.__signature__.bind(*values, **named)
        given.apply_defaults()
        self.fields = given.arguments
        self.folder: str | None = None
        """Only the page on one's own machine has this field."""

    def job(self, visitor: Visitor) -> Order:
        request = self.request(visitor)
        if request.push is not None and not request.access.token:
            how = "Sign in, or paste" if visitor.site.sign_in else "Paste"
            raise BitkilnError(
                f"The new repo needs an account to go to. {how} a write token from "
                "https://huggingface.co/settings/tokens.",
                about="token",
            )
        return replace(_order(work.quantize, request, visitor.site), checked=True)

    def plan(self, visitor: Visitor) -> Order:
        return replace(_order(work.plan, self.request(visitor), visitor.site), quick=True)

    def preview(self, visitor: Visitor) -> Order:
        return replace(_order(work.preview, self.request(visitor), visitor.site), quick=True)

    def request(self, visitor: Visitor) -> Request:
        fields, site = self.fields, visitor.site
        if check_flag("trust_remote_code", fields["trust_remote_code"]):
            raise BitkilnError(
                "The app never runs a repo's code. On your own machine, run `bitkiln quantize` "
                "with --trust-remote-code."
            )
        repo = clean_text("push", fields["new_repo_id"]) or site.output_repo
        folder = clean_text("out", self.folder)
        account = not folder and (Access(fields["token"]).token or visitor.signed_in)
        pushes = site.hosted or repo or account
        text, upload = _text("calibration", fields["calibration"], fields["calibration_file"])
        options = {name: fields[field_of(name)] for name in OPTIONS if field_of(name) in fields}
        options |= {"calibration": text, "push": (repo or "") if pushes else None, "out": folder}
        if not isinstance(kind := options["type"], list) and not clean_text("type", kind):
            options["type"] = self.__signature__.parameters["quant_type"].default
        return Request.of(
            _needed("repo_id", fields["repo_id"]),
            options | {"device": site.device},
            access=visitor.access(fields["token"]),
            calibration_uploaded=bool(upload),
        )


class RestoreForm(QuantizeForm):
    __signature__ = _job_signature(quant_type="none", requantize=True)


@dataclass(frozen=True)
class InspectForm:
    repo_id: str
    token: str = field(default="", repr=False)
    revision: str = ""
    context: int = CONTEXT
    weights: bool = False

    def job(self, visitor: Visitor) -> Order:
        access = visitor.access(self.token)
        task = partial(
            work.inspect,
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
    context: str | int | None = None
    tasks: str | list[str] = ""

    def job(self, visitor: Visitor) -> Order:
        access = visitor.access(self.token)
        text, upload = _text("text", self.text, self.text_file)
        task = partial(
            work.compare,
            _needed("original", self.original),
            self._quants(),
            access,
            text=text,
            text_uploaded=bool(upload),
            context=self.context,
            task_names=self.tasks,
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
            work.generate,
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
    """The dataset or file to read, and its path if it is an upload."""
    text, upload = clean_text(name, typed), uploaded(f"{name}_file", file)
    if text and upload:
        raise BitkilnError(
            f"Both a {name} dataset and a file were given. Leave one of them out.", about=name
        )
    return str(upload) if upload else text, upload
