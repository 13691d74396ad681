"""What a user should know before an output goes to the Hub."""

from bitkiln.records.request import Request
from bitkiln.source.licence import merged_card
from bitkiln.source.repos import Repos
from bitkiln.storage.publish.metadata import CardCheck


def card_notes(cards: CardCheck, repos: Repos) -> tuple[str, ...]:
    """What the Hub will not take from the source's card."""
    return tuple(cards.repair(merged_card(repos)[0].metadata)[1])


def visibility_warnings(
    request: Request, repos: Repos, private: bool, name: str
) -> tuple[str, ...]:
    if private and not request.private:
        return (
            f"{name} exists and is private, and stays private though a public repo was asked "
            "for. To publish it, change its visibility in its settings.",
        )
    return tuple(
        f"{repo.name} is private or gated, but the output is public, and anyone can download it "
        "without accepting any terms. Check that its licence allows that, or use a private repo."
        for repo in repos.all
        if repo.restricted and not private
    )
