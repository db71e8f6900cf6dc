"""The words that stand over a table and over its figures."""

from collections.abc import Iterator, Mapping, Sequence

from topdown.common.margins import Axis
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Table
from topdown.publish.exports.grids import Column
from topdown.publish.exports.notes import condition, listed

_TOTAL = "Total"
_SUM_WIDTH = len("1,000,000,000,000.00")


def title_of(table: Table) -> str:
    title = f"Count by {listed(table.by)}" if table.by else "Total count"
    return f"{title}, where {condition(table.where)}" if table.where else title


def labels_of(pipeline: Pipeline, axis: Axis, own: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Each value's label: a table's `own`, or else the pipeline's."""
    declared = zip(map(str, axis.values), pipeline.labels_of(axis.name), strict=True)
    return [own.get(axis.name, {}).get(value, label) for value, label in declared]


def heading_of(axis: Axis, position: int, label: str) -> str:
    """A bare number would not say what it is a value of."""
    value = axis.values[position]
    return (
        f"{axis.name} {label}" if isinstance(value, int) and label.removesuffix("+") == str(value) else label
    )


def figure_columns(
    pipeline: Pipeline, table: Table, keys: Sequence[tuple[int, ...]], amount: str | None
) -> Iterator[Column]:
    """A count, or an `amount`'s sum and mean, for each key: the positions that it fixes on leading axes."""
    axes = pipeline.cells.margin(table.by).axes
    labels = [labels_of(pipeline, axis, table.labels) for axis in axes]
    for key in keys:
        fixed = list(zip(axes, key, labels, strict=False))
        is_total = len(key) < len(axes) or not axes
        headings = (*(heading_of(axis, at, own[at]) for axis, at, own in fixed), *[_TOTAL] * is_total)
        where = table.where | {axis.name: (axis.values[at],) for axis, at, _ in fixed}
        among = f" where {condition(where)}" if where else ""
        if amount:
            yield Column((*headings, "sum"), f"The sum of {amount}{among}", "decimal", width=_SUM_WIDTH)
            yield Column((*headings, "mean"), f"The mean of {amount}{among}, if there is any", "decimal")
        else:
            meaning = f"The count{among}" if where else "The total count"
            yield Column(headings, meaning, "total" if is_total else "number")
