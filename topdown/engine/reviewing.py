"""What a release's figures will rest on, reviewed from public facts before any noise is drawn."""

import logging
from typing import Any

from topdown.common.terminal import printable
from topdown.engine.origins import FromRelease, Origin
from topdown.engine.sums import refuse_unfit_sums
from topdown.geography.tree import Geography
from topdown.pipeline.table_warnings import table_warnings
from topdown.release.determination import (
    manifest_entries,
    refuse_wrong_figures,
    stored_parts,
    tied_parts,
    with_ties,
)

_log = logging.getLogger("topdown")


def review_tables(origin: Origin, geography: Geography, new: bool = True) -> dict[str, Any]:
    """Refuse or warn, and return what the manifest must keep. The ties must fit their sources.

    Only a `new` draw is refused. Budget that is spent already must still give its release.
    """
    design = origin.design
    if isinstance(origin, FromRelease):
        parts = stored_parts(origin.measurements)
    else:
        parts = tied_parts(design, geography, origin.earlier)
    determined = with_ties(design, geography, parts)
    if new and not isinstance(origin, FromRelease):
        refuse_unfit_sums(design, geography, determined)
        refuse_wrong_figures(determined, origin.earlier)
    for warning in table_warnings(determined):
        _log.warning("%s.", printable(warning))
    return manifest_entries(parts)
