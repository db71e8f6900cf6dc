"""The earlier releases that a release rests on, however long the chain of ties."""

from collections.abc import Iterable
from contextlib import suppress

from topdown.common.errors import CheckError, UserError
from topdown.privacy.statement import Statement, own_terms, state
from topdown.release.reader import Release


def statement_of(release: Release) -> Statement:
    """The release's privacy statement. Format 1 left out the ancestry, so there it is worked out anew."""
    stored: Statement = release.manifest["privacy"]
    if "ancestors" in stored:
        return stored
    budget, ancestors = release.design.budget, _ancestors_of(release)
    try:
        return state(budget, ancestors, charged=None)
    except UserError as error:
        void = f"This release has no guarantee as a whole. {error}."
        return state(budget, [], charged=None) | {"ancestors": ancestors, "void": void}


def lineage(sources: Iterable[Release]) -> list[Statement]:
    """The ancestors of a release that borrows from these. One that several share is listed once."""
    return _distinct(each for source in sources for each in (_entry(source), *_ancestors_of(source)))


def _entry(release: Release) -> Statement:
    names = {"name": release.folder.resolve().name, "manifest_sha256": release.identity}
    return names | own_terms(release.design.budget)


def _ancestors_of(release: Release) -> list[Statement]:
    if "ancestors" in release.manifest["privacy"]:
        return list(release.manifest["privacy"]["ancestors"])
    ties = zip(release.design.rules.borrowed, release.manifest["ties"], strict=True)
    return _distinct(each for borrowed, tie in ties for each in _traced(release, borrowed.release.name, tie))


def _traced(release: Release, name: str, tie: Statement) -> list[Statement]:
    """Format 1 keeps a source's name, hash and budget. The rest is known if its folder lies alongside."""
    with suppress(UserError, CheckError):
        source = Release.open(release.folder.resolve().parent / name)
        if source.identity == tie["manifest_sha256"]:
            return lineage([source])
    return [{"name": name, "manifest_sha256": tie["manifest_sha256"], "exact": tie["privacy"]}]


def _distinct(ancestors: Iterable[Statement]) -> list[Statement]:
    """Two small releases can draw the same noise by chance, so the hash alone does not show one release."""
    return list({(each["name"], each["manifest_sha256"]): each for each in ancestors}.values())
