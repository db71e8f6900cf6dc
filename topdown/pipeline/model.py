"""The pipeline: a draft whose sections agree with one another, and which lacks nothing."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import model_validator

from topdown.common import limits
from topdown.common.errors import unknown
from topdown.pipeline.attributes import Recode
from topdown.pipeline.constraints import Bound, Constraint
from topdown.pipeline.default_queries import with_default_queries
from topdown.pipeline.document import Document, with_frames
from topdown.pipeline.draft import AnyDraft, Draft
from topdown.pipeline.households import check_households, with_joined
from topdown.pipeline.tables import check_labels
from topdown.reading.fields import KeyProblem, at, known

PathName = str | PathLike[str]
PipelineSource = PathName | Mapping[str, Any]
"""The path of a pipeline file, or its content as a mapping."""

_OUTPUT_COLUMNS = ("area", "count", "estimate", "std_error", "lower", "upper")


class Pipeline(Draft):
    @model_validator(mode="after")
    def _completed(self) -> Self:
        """Each check raises a `KeyProblem`. The first are of what the default queries are chosen from."""
        _check_schema(self)
        _check_input(self)
        _check_statistics(self)
        _check_rules(self)
        for name, table in self.tables.items():
            with at("tables", name):
                table.check(self.cells, self.geographies)
        pipeline = with_default_queries(self)
        _check_labels(pipeline)
        _check_measurements(pipeline)
        _check_invariants(pipeline)
        pipeline = _with_populated(pipeline)
        check_households(pipeline)
        _check_targets(pipeline)
        return with_joined(pipeline)

    def with_estimator(self, name: str) -> Self:
        return self.replacing(postprocess=self.postprocess.replacing(estimator=name))

    def with_recodes(self, recodes: Mapping[str, Recode]) -> Self:
        """This pipeline with further recodes. Raises a `KeyProblem` for one that does not fit it."""
        for name in recodes.keys() & self.recodes.keys():
            if recodes[name].model_dump() != self.recodes[name].model_dump():
                raise KeyProblem(f"{name!r} is already a recode with other groups", "recodes", name)
        extended = self.replacing(recodes={**self.recodes, **recodes})
        _check_schema(extended)
        _check_labels(extended)
        return extended


def load_pipeline(
    pipeline: PipelineSource,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
) -> Pipeline:
    """Read and validate a pipeline."""
    return open_document(pipeline, overrides, input, geography).validate(Pipeline)


def open_document(
    pipeline: PipelineSource,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
) -> Document:
    document = Document(dict(pipeline)) if isinstance(pipeline, Mapping) else Document.read(Path(pipeline))
    return document.changed(with_frames(overrides, input, geography))


def _check_schema(pipeline: Draft) -> None:
    if (cells := pipeline.cells.size) > limits.CELLS:
        raise KeyProblem(f"the schema has {cells:,} cells; the limit is {limits.CELLS:,}", "attributes")
    for name in sorted(pipeline.variables.keys() & _OUTPUT_COLUMNS):
        section = "attributes" if name in pipeline.attributes else "recodes"
        raise KeyProblem(f"{name!r} is the name of an output column", section, name)


def _check_input(pipeline: Draft) -> None:
    if source := pipeline.input:
        known("attribute", source.columns, pipeline.attributes, "input", "columns")
    if not pipeline.geography.grids:
        problem = "this places a record in a grid, so it needs geography.grids"
        pipeline.refuse(problem, "input.coordinates", "input.cell")
    elif source and bool(source.coordinates) == bool(source.cell):
        raise KeyProblem("grids need each record's place: give either coordinates: [x, y] or cell", "input")
    if pipeline.privacy.local:  # There is then only each person's own randomised cell.
        for key in (kind.draw for kind in pipeline.kinds):
            raise KeyProblem(f"{key} need true records, so they cannot go with neighbours: local", key)
        problem = "cannot go with neighbours: local, where each person reports alone"
        pipeline.refuse(problem, "input.members", "input.households")
    else:
        pipeline.refuse("reports need privacy.neighbours: local", "input.reports")


def _check_statistics(pipeline: Draft) -> None:
    for kind in pipeline.kinds:
        with at(kind.draw):
            kind.check_declared(pipeline)
    if pipeline.share_of_counts <= 0:
        problem = f"the shares sum to {1 - pipeline.share_of_counts}, which leaves the tables no budget"
        raise KeyProblem(problem, pipeline.kinds[0].draw if pipeline.kinds else "member_counts")


def _check_rules(pipeline: Draft) -> None:
    for number, rule in enumerate(pipeline.constraints):
        for key, where in rule.sets.items():
            with at("constraints", number, key):
                pipeline.cells.chosen(where)
    for number, tie in enumerate(pipeline.ties):
        with at("ties", number, "by"):
            pipeline.cells.margin(tie.by)
        with at("ties", number, "head"):
            pipeline.cells.chosen(tie.head or {})
        with at("ties", number, "among"):
            pipeline.cells.chosen(tie.among)


def _check_labels(pipeline: Draft) -> None:
    for name, labels in pipeline.labels.items():
        with at("labels", name):
            check_labels(pipeline.cells.axis(name), pipeline.variables[name].labels | labels)


def _check_measurements(pipeline: Draft) -> None:
    for name, axes in pipeline.queries.items():
        with at("queries", name):
            if (size := pipeline.cells.margin(axes).size) > limits.ENTRIES:
                problem = f"has {size:,} entries; the limit is {limits.ENTRIES:,}"
                raise KeyProblem(f"{problem}. Measure smaller tables")
    if split := pipeline.privacy.split:
        with at("privacy", "split"):
            known("level", split, pipeline.levels)
            for level in pipeline.levels:
                if level not in split:
                    raise KeyProblem(f"no weight for level {level!r}; 0 leaves it unmeasured")
                known("query", split[level].queries or (), pipeline.queries, level, "queries")


def _check_targets(pipeline: Draft) -> None:
    for number, target in enumerate(pipeline.targets):
        with at("targets", number):
            if (place := target.geography) not in pipeline.geographies:
                raise KeyProblem(unknown("level or overlay", place, pipeline.geographies), "geography")
            with at("where"):
                pipeline.cells.chosen(target.where)
            if not all(target.subject(pipeline.queries, pipeline.tables)[1].values()):
                raise KeyProblem(f"the table {target.name} counts none of these values", "where")


def _with_populated(pipeline: AnyDraft) -> AnyDraft:
    """The pipeline with a last constraint, which keeps empty the areas that are known to be."""
    names, grids = pipeline.populated, pipeline.geography.grids
    if not names:
        return pipeline
    known("level or overlay", names, pipeline.geographies, "invariants")
    names = tuple(sorted(names, key=lambda name: (-grids.get(name, 0), pipeline.geographies.index(name))))
    nested = all(name in grids and grids[name] % grids.get(names[-1], 1) == 0 for name in names)
    capped = any(each.max and each.where and not each.is_structural_zero for each in pipeline.constraints)
    capped |= any(tie.head and not tie.persons for tie in pipeline.ties)
    by_values = any(pipeline.queries[name] for own in pipeline.invariants.values() for name in own)
    faults = {
        "follows from the totals, which neighbours: local discloses": pipeline.privacy.local,
        "needs a level above the lowest": len(pipeline.levels) < 2,
        "can be of several geographies only if they are levels, or grids that nest": not (
            len(names) == 1 or nested or set(names) <= set(pipeline.geography.levels)
        ),
        "cannot be guaranteed beside both an invariant table and a max on some cells. Drop one of them": (
            capped and by_values
        ),
    }
    for fault in filter(faults.get, faults):
        raise KeyProblem(f"populated {fault}", "invariants", names[-1])
    pipeline = pipeline.replacing(populated=names)
    empty = Constraint(max=Bound(column=pipeline.populated_column, times=limits.POPULATION))
    return pipeline.replacing(constraints=(*(each for each in pipeline.constraints if each != empty), empty))


def _check_invariants(pipeline: Draft) -> None:
    known("level", pipeline.invariants, pipeline.levels, "invariants")
    for level, names in pipeline.invariants.items():
        known("query", names, pipeline.queries, "invariants", level)
        for name in names:
            if pipeline.privacy.local and pipeline.queries[name]:
                problem = f"with neighbours: local, only totals are known exactly, and {name!r} is not one"
                raise KeyProblem(problem, "invariants", level)
    has_invariants = pipeline.populated or any(pipeline.invariants.values())
    if has_invariants and pipeline.privacy.neighbours == "add-remove":
        problem = "add-remove cannot go with invariants: an exact count shows that a person was added"
        raise KeyProblem(f"{problem}. Use replace, or drop the invariants", "privacy", "neighbours")
