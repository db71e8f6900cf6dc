"""What a pipeline leaves open until its geography is read: the cuts, and with them the split.

Each overlay of a declared table may be cut in from some level down, beginning either in that level's place or
as a further level under it. The overlays take turns, and each takes the beginning that lowers the closed
form's error most. All of this uses public facts alone, and the choice becomes part of the pipeline.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.geography.overlays import Cut, cut_up
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.pipeline.default_queries import reopened, with_earlier_choice
from topdown.pipeline.design import Design
from topdown.pipeline.households import has_exact_members
from topdown.pipeline.model import Pipeline
from topdown.pipeline.split import choose_split

_WORTH = 0.98
"""A cut must leave no more of the error than this, as the closed form is no more exact."""
Cuts = tuple[Cut, ...]


def is_open(pipeline: Pipeline) -> bool:
    """Whether anything is left to choose."""
    return bool(_open_overlays(pipeline)) or pipeline._declared_split is not None


def read_and_choose(pipeline: Pipeline) -> tuple[Pipeline, Geography]:
    """The pipeline with nothing left open, and the hierarchy that it measures."""
    with progress("Reading the geography"):
        geography = read_geography(pipeline)
    if overlays := _open_overlays(pipeline):
        for cuts in reversed(list(_CutSearch(pipeline, geography).improvements(overlays))):
            measured = cut_up(geography, cuts)
            chosen = choose_split(_with_cuts(pipeline, cuts), measured).pipeline
            if _can_run(chosen, measured):
                return chosen, measured
        pipeline = _with_cuts(pipeline, ())
    chosen = choose_split(pipeline, geography).pipeline if is_open(pipeline) else pipeline
    if chosen.queries.keys() - pipeline.queries.keys() and not _can_run(chosen, geography):
        chosen = choose_split(pipeline, geography, spare=False).pipeline
    # Structural zeros make the fit of the whole table larger, and cost dealing nothing.
    if any(each.is_structural_zero for each in chosen.constraints) and not _can_run(chosen, geography):
        dealt = chosen.replacing(dealt=True)
        chosen = dealt if _can_run(dealt, geography) else chosen
    return chosen, geography


def as_chosen_before(pipeline: Pipeline, earlier: Pipeline) -> Pipeline:
    """The pipeline with what it leaves open as it was chosen before, perhaps by another version."""
    ours, theirs = pipeline.geography, earlier.geography
    same_areas = list(ours.levels) == list(theirs.levels) and ours.overlays == theirs.overlays
    if same_areas and not _gives_layout(pipeline):
        pipeline = _with_cuts(pipeline, theirs.cuts)
    return with_earlier_choice(pipeline.replacing(dealt=earlier.dealt), earlier)


def _gives_layout(pipeline: Pipeline) -> bool:
    """An empty `align` or `cuts` asks for no cuts. A stored pipeline has one at least."""
    return bool({"align", "cuts"} & pipeline.geography.model_fields_set)


def _open_overlays(pipeline: Pipeline) -> list[str]:
    """Those that declared tables use. The local model measures the smallest areas alone."""
    if _gives_layout(pipeline) or pipeline.privacy.local:
        return []
    used = {name for table in pipeline.tables.values() for name in table.geographies or pipeline.geographies}
    return [name for name in pipeline.geography.overlays if name in used]


def _with_cuts(pipeline: Pipeline, cuts: Cuts) -> Pipeline:
    return reopened(pipeline.replacing(geography=pipeline.geography.replacing(cuts=cuts)))


def _can_run(pipeline: Pipeline, geography: Geography) -> bool:
    """A choice of ours must never be why a pipeline is refused."""
    try:
        Design.of(pipeline).batched(geography)
    except UserError:
        return False
    return True


class _Beginning(NamedTuple):
    """Where an overlay is first cut in."""

    depth: int
    further: bool


@dataclass(frozen=True, eq=False)
class _CutSearch:
    pipeline: Pipeline
    geography: Geography
    _divided: dict[tuple[int, str], bool] = field(default_factory=dict)

    def improvements(self, overlays: list[str]) -> Iterator[Cuts]:
        """Ever better layouts. Of two beginnings that are about as good, the lower is kept."""
        least, tried = choose_split(self.pipeline, self.geography, quick=True).error, set[Cuts]([()])
        best: dict[str, _Beginning] = {}
        depths = range(len(self.geography.levels) - 1)
        beginnings = [_Beginning(depth, further) for depth in reversed(depths) for further in (False, True)]
        for overlay in sorted(overlays, key=lambda name: len(self.geography.areas_of(name)[0])):
            for beginning in beginnings:
                cuts = self._cuts(best | {overlay: beginning})
                if cuts not in tried and (error := self._error(cuts, _WORTH * least)):
                    best[overlay], least = beginning, error
                    yield cuts
                tried.add(cuts)

    def _cuts(self, beginnings: Mapping[str, _Beginning]) -> Cuts:
        cuts = []
        for depth, level in enumerate(self.geography.declared[:-1]):
            dividing = {name: first for name, first in beginnings.items() if self._divides(depth, name)}
            along = tuple(name for name, first in dividing.items() if first <= _Beginning(depth, False))
            if along:
                cuts.append(Cut(level, along))
            for name in (name for name, first in dividing.items() if first == _Beginning(depth, True)):
                along = (*along, name)
                cuts.append(Cut(level, along, further=True))
        return tuple(cuts)

    def _divides(self, depth: int, overlay: str) -> bool:
        if (depth, overlay) not in self._divided:
            changes = np.diff(self.geography.areas_of(overlay)[1]) != 0
            self._divided[depth, overlay] = changes[np.diff(self.geography.ancestors(depth)) == 0].any()
        return self._divided[depth, overlay]

    def _error(self, cuts: Cuts, to_beat: float) -> float | None:
        """None unless the layout is better, and may be chosen."""
        if not all(map(self._may_make, cuts)):
            return None
        measured, names = cut_up(self.geography, cuts), {each.name for each in cuts}
        for above, below in pairwise(measured.levels):
            if len(above) == len(below) and names & {above.name, below.name}:
                return None  # It would only measure the same areas twice.
        chosen = choose_split(_with_cuts(self.pipeline, cuts), measured, quick=True)
        return chosen.error if chosen.error < to_beat and _can_run(chosen.pipeline, measured) else None

    def _may_make(self, cut: Cut) -> bool:
        """A user's split has no weight for a further level. Some levels must be measured whole."""
        pipeline = self.pipeline
        if cut.further:
            given = pipeline._declared_split
            return not (pipeline.privacy.split if given is None else given)
        # An earlier release may determine what we take from it in a level's areas, and not in their pieces.
        borrows = pipeline.ties or any(bound.release for bound in pipeline.bounds)
        has_statistic = any(cut.level in each.levels for each in pipeline.statistics)
        has_invariant = pipeline.invariants.get(cut.level) or has_exact_members(pipeline, cut.level)
        return not (borrows or has_statistic or has_invariant)
