"""Tell the user, before any noise is drawn, which declared tables the release will not support."""

import logging
from typing import Any

from topdown.common.terminal import printable
from topdown.engine.origins import FromRelease, Origin
from topdown.engine.sums import refuse_unfit_sums
from topdown.geography.tree import Geography
from topdown.pipeline.table_warnings import table_warnings
from topdown.release.determination import KEY, tied_parts, with_ties

_log = logging.getLogger("topdown")


def review_tables(origin: Origin, geography: Geography) -> dict[str, Any]:
    """Log the warnings, and return what the manifest must keep of the ties. Those must fit their sources."""
    if isinstance(origin, FromRelease):
        parts = origin.measurements.manifest.get(KEY, [])
    else:
        parts = tied_parts(origin.design, geography, origin.earlier)
    determined = with_ties(origin.design, geography, parts)
    if parts:  # The earlier check of the sums took every tie for determined.
        refuse_unfit_sums(origin.design, geography, determined)
    for warning in table_warnings(determined):
        _log.warning("%s.", printable(warning))
    return {KEY: parts} if parts else {}
