"""Checking that what a manifest says of privacy is what its noise gives."""

from topdown.common.errors import CheckError, UserError
from topdown.privacy.mechanisms import Refused
from topdown.privacy.proposal import check_budget
from topdown.privacy.statement import state
from topdown.release.manifest import NAME, declare
from topdown.release.reader import Release

_FORMAT_1_KEYS = ("rho", "epsilon", "delta", "exact", "neighbours", "records_per_person", "invariants")


def check_claims(release: Release) -> None:
    """The stated noise is the pipeline's, the kernel accepts it, and the statement is the kernel's.

    Its sentences are not compared, as a later version may word them otherwise.
    """
    manifest, budget = release.manifest, release.design.budget
    expected, privacy = declare(release.pipeline, budget), manifest["privacy"]
    for found, wanted in zip(manifest["queries"], expected["queries"], strict=True):
        if {**found, "variance": None} != {**wanted, "variance": None}:
            raise CheckError(
                f"{NAME}: the noise of {wanted['level']} {wanted['query']} is not the pipeline's"
            )
    for key in ("medians", "sums"):
        if manifest.get(key) != expected.get(key):
            raise CheckError(f"{NAME}: the noise of the {key} is not the pipeline's")
    try:
        check_budget(budget)
        statement = state(budget, privacy.get("ancestors", []), privacy.get("ledger_charged"))
    except (Refused, UserError) as error:
        raise CheckError(f"{NAME}: {error}") from None
    if "record" not in privacy:  # The first releases of format 2 left it out.
        del statement["record"]
    for key in statement if "ancestors" in privacy else _FORMAT_1_KEYS:
        if privacy.get(key) != statement[key]:
            raise CheckError(f"{NAME}: privacy.{key} should be {statement[key]}")
    if manifest["ties"] and privacy.get("ancestors") == []:
        raise CheckError(f"{NAME}: privacy.ancestors leaves out the releases that this one is tied to")
