"""A request's token, and whether it may reach this machine's files."""

from dataclasses import dataclass, field

from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError


@dataclass(frozen=True)
class Access:
    """`token=None` is anonymous: nothing below the public functions looks for a saved login.

    A `hosted` request is untrusted: no local paths, pickles, remote code or shared cache.
    """

    token: str | None = field(default=None, repr=False)
    hosted: bool = False

    def __post_init__(self) -> None:
        if self.token is None:
            return
        if not isinstance(self.token, str):
            raise BitkilnError(Option("token"), f" must be text, not {type(self.token).__name__}.")
        token = self.token.strip().strip("'\"").removeprefix("Bearer ").strip()
        # The HTTP library would quote a malformed token in its own error.
        if not (token.isascii() and token.isprintable()) or " " in token:
            raise BitkilnError(
                "The token has a space or an unusual character inside it. "
                "Copy it again from https://huggingface.co/settings/tokens.",
                about="token",
            )
        object.__setattr__(self, "token", token or None)
