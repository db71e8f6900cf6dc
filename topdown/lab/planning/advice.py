"""Advice on how the declared tables could be had more accurately for the same budget."""

from collections.abc import Iterator, Sequence

from topdown.lab.planning.accuracy import Overlay
from topdown.pipeline.determined import Determined


def overlay_advice(determined: Determined, overlays: Sequence[Overlay]) -> Iterator[str]:
    """For each overlay that has declared tables and is not aligned."""
    pipeline, levels = determined.design.pipeline, determined.design.pipeline.levels
    for each in overlays:
        tables = [
            name
            for name, own in pipeline.tables.items()
            if each.overlay in (own.geographies or [each.overlay])
        ]
        if each.aligned or not (tables and each.areas and len(levels) > 1):
            continue
        align = f"Set geography.align to [{', '.join([*pipeline.geography.align, each.overlay])}]"
        if pipeline.invariants.get(levels[-2]):
            align = f"Drop invariants.{levels[-2]}, which cannot go with align. {align}"
        problem = f"The overlay {each.overlay}, which has {_tables(tables)}, is not aligned"
        needed = int(determined.area_depths(each.overlay).max())
        if needed == len(levels) - 1:
            yield (
                f"{problem}. It needs measurements at the level {levels[-1]}, and a figure adds the errors "
                f"of {each.distance['mean']:,.3g} measured areas on average. {align}: the level {levels[-2]} "
                "is then measured in pieces that make up the overlay's areas"
            )
        else:
            yield (
                f"{problem}, but it is made of whole areas of the level {levels[needed]}, so it needs no "
                f"measurements below that. {align}, which cuts nothing, and tables that have no queries are "
                f"not measured at the level {levels[-1]} for its sake"
            )


def _tables(names: Sequence[str]) -> str:
    return f"the table {names[0]}" if len(names) == 1 else f"the tables {', '.join(names)}"
