"""The tables on which a pipeline's protection is judged."""

from collections.abc import Mapping
from dataclasses import dataclass

from topdown.pipeline.budget import allocate
from topdown.pipeline.model import Pipeline

Axes = tuple[str, ...]
"""A margin's attributes and recodes."""

FULL_TABLE_CELLS = 1_000_000
"""In a schema with more cells nearly every record is alone in its cell, so the full table says nothing."""


@dataclass(frozen=True)
class Queries:
    """`axes` runs from the total to the most detailed query, and has both even if neither is measured.

    `measured` has, for each level, the names of the total and of the queries measured at it or below it.
    """

    axes: Mapping[str, Axes]
    measured: Mapping[str, tuple[str, ...]]

    @staticmethod
    def of(pipeline: Pipeline) -> "Queries":
        given, schema = dict(pipeline.queries), pipeline.cells
        total = next((name for name, axes in given.items() if not axes), _unused("total", given))
        axes = {total: (), **given}
        measured: dict[str, tuple[str, ...]] = {}
        names = {total, *(given if pipeline.privacy.local else ())}
        for level, queries in zip(pipeline.levels[::-1], allocate(pipeline).levels[::-1], strict=True):
            names |= {query.name for query in queries}
            measured[level] = tuple(name for name in axes if name in names)
        if schema.size > FULL_TABLE_CELLS:
            last = max(measured[pipeline.levels[-1]], key=lambda name: schema.margin(axes[name]).size)
        else:
            every = tuple(pipeline.attributes)
            last = next((name for name in axes if set(axes[name]) == set(every)), _unused("cells", axes))
            axes[last] = every
        if last != total:
            axes[last] = axes.pop(last)
        return Queries(axes, measured)

    @property
    def total(self) -> str:
        return next(iter(self.axes))

    @property
    def detailed(self) -> str:
        return list(self.axes)[-1]

    def published(self, geography: str) -> dict[str, Axes]:
        """What an office would publish in a level. An overlay has what the smallest areas have."""
        names = self.measured.get(geography, min(self.measured.values(), key=len))
        return {name: self.axes[name] for name in names}


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
