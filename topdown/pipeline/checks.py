"""The checks that span the sections of a pipeline. Each raises a `KeyProblem`."""

import math
from collections import Counter
from typing import TYPE_CHECKING

from topdown.common import limits
from topdown.pipeline.fields import KeyProblem, at, known
from topdown.pipeline.households import check_households
from topdown.pipeline.medians import check_medians
from topdown.pipeline.sums import check_sums

if TYPE_CHECKING:
    from topdown.pipeline.model import Pipeline

OUTPUT_COLUMNS = ("area", "count", "estimate", "std_error", "lower", "upper")


def check_sections(pipeline: "Pipeline") -> None:
    _check_schema(pipeline)
    _check_labels(pipeline)
    _check_queries(pipeline)
    _check_split(pipeline)
    _check_rules(pipeline)
    _check_local(pipeline)
    check_medians(pipeline.medians or (), pipeline.cells, pipeline.levels)
    check_sums(pipeline)
    check_households(pipeline)
    _check_products(pipeline)


def _check_schema(pipeline: "Pipeline") -> None:
    cells = math.prod(len(attribute.values) for attribute in pipeline.attributes.values())
    if cells > limits.CELLS:
        raise KeyProblem(f"the schema has {cells:,} cells; the limit is {limits.CELLS:,}", "attributes")
    for section, names in ("attributes", pipeline.attributes), ("recodes", pipeline.recodes):
        for name in names:
            if name in OUTPUT_COLUMNS:
                raise KeyProblem(f"{name!r} is the name of an output column", section, name)
    for name in pipeline.recodes.keys() & pipeline.attributes.keys():
        raise KeyProblem(f"{name!r} is already an attribute", "recodes", name)
    if pipeline.input:
        known("attribute", pipeline.input.columns, pipeline.attributes, "input", "columns")


def _check_labels(pipeline: "Pipeline") -> None:
    schema = pipeline.cells
    for name, labels in (pipeline.labels or {}).items():
        with at("labels", name):
            schema.axis(name).positions(labels)
        label, times = Counter(pipeline.labels_of(name)).most_common(1)[0]
        if times > 1:
            raise KeyProblem(f"two values of {name} would be labelled {label!r}", "labels", name)


def _check_queries(pipeline: "Pipeline") -> None:
    schema = pipeline.cells
    for name, axes in pipeline.queries.items():
        with at("queries", name):
            entries = schema.margin(axes).size
        if entries > limits.ENTRIES:
            problem = f"has {entries:,} entries; the limit is {limits.ENTRIES:,}. Measure smaller tables"
            raise KeyProblem(problem, "queries", name)


def _check_split(pipeline: "Pipeline") -> None:
    split = pipeline.privacy.split
    if split is None:
        return
    known("level", split, pipeline.levels, "privacy", "split")
    for level in pipeline.levels:
        if level not in split:
            raise KeyProblem(f"no weight for level {level!r}; 0 leaves it unmeasured", "privacy", "split")
        known("query", split[level].queries or (), pipeline.queries, "privacy", "split", level, "queries")


def _check_rules(pipeline: "Pipeline") -> None:
    known("level", pipeline.invariants, pipeline.levels, "invariants")
    for level, queries in pipeline.invariants.items():
        known("query", queries, pipeline.queries, "invariants", level)
    if pipeline.privacy.neighbours == "add-remove" and any(pipeline.invariants.values()):
        raise KeyProblem(
            "add-remove cannot go with invariants: an exact count shows that a person was added. "
            "Use replace, or drop the invariants",
            "privacy",
            "neighbours",
        )
    for number, rule in enumerate(pipeline.constraints):
        for key in ("where", "if_any", "then_some"):
            with at("constraints", number, key):
                pipeline.cells.chosen(getattr(rule, key) or {})
    for number, tie in enumerate(pipeline.ties):
        with at("ties", number, "by"):
            pipeline.cells.margin(tie.by)
        with at("ties", number, "head"):
            pipeline.cells.chosen(tie.head or {})


def _check_local(pipeline: "Pipeline") -> None:
    if not pipeline.privacy.local:
        if pipeline.input and pipeline.input.reports:
            raise KeyProblem("reports need privacy.neighbours: local", "input", "reports")
        return
    if pipeline.medians:
        raise KeyProblem("medians need true records, so they cannot go with neighbours: local", "medians")
    for level, queries in pipeline.invariants.items():
        for name in queries:
            if pipeline.queries[name]:
                raise KeyProblem(
                    f"with neighbours: local, only totals are known exactly, and {name!r} is not one",
                    "invariants",
                    level,
                )


def _check_products(pipeline: "Pipeline") -> None:
    pipeline.check_tables(pipeline.tables)
    for number, target in enumerate(pipeline.targets):
        with at("targets", number):
            target.check(pipeline.cells, pipeline.geographies, pipeline.queries, pipeline.tables)
