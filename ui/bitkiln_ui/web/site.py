"""Where the app runs, and what follows from that for a visitor."""

import ipaddress
import os
from dataclasses import dataclass

from bitkiln.records.access import Access


@dataclass(frozen=True)
class Site:
    hosted: bool
    zero_gpu: bool = False
    space: str | None = None
    sign_in: bool = False
    shares_token: bool = False

    @classmethod
    def bound_to(cls, host: str) -> "Site":
        space, zero_gpu = os.environ.get("SPACE_ID") or None, switched_on("SPACES_ZERO_GPU")
        return cls(
            hosted=bool(space)
            or zero_gpu
            or switched_on("BITKILN_HOSTED")
            or not is_loopback(host),
            zero_gpu=zero_gpu,
            space=space,
            # Anywhere else, Gradio's sign-in button crashes or signs everyone in as the owner.
            sign_in=bool(
                space and os.environ.get("SYSTEM") == "spaces" and os.environ.get("OAUTH_CLIENT_ID")
            ),
            shares_token=switched_on("BITKILN_SHARE_OWNER_TOKEN"),
        )

    @property
    def acts_as_owner(self) -> bool:
        return not self.hosted or self.shares_token

    @property
    def device(self) -> str:
        """The device for work outside the ZeroGPU function."""
        return "cpu" if self.zero_gpu else "auto"

    @property
    def output_repo(self) -> str | None:
        return os.environ.get("HF_OUTPUT_REPO", "").strip() or None if self.acts_as_owner else None

    def access(self, token: str | None) -> Access:
        from bitkiln.storage.locate import saved_token

        given = Access(token, self.hosted)
        if given.token or not self.acts_as_owner:
            return given
        return Access(saved_token(), self.hosted)


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "t", "true")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
