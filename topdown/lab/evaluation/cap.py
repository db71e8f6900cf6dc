"""Whom the cap on persons per household leaves out of a release."""

from collections.abc import Iterator

from topdown.common.arrays import Counts
from topdown.geography.tree import Geography
from topdown.inputs.records import read_left_out
from topdown.lab.evaluation.findings import Findings
from topdown.lab.evaluation.metrics import ALL, Score
from topdown.lab.reports.page import Chapter, TextTable
from topdown.lab.reports.words import counted, number, percent
from topdown.pipeline.model import Pipeline

CAP, LEFT_OUT, SHARE = "cap", "left_out", "left_out_share"
_MOST_GROUPS = 10


def cap_rows(pipeline: Pipeline, geography: Geography, kept: Counts) -> Iterator[Score]:
    """How many persons are left out, and what share they are: in all, and of each group that loses any."""
    if not (pipeline.joined and pipeline.joined.max_persons):
        return
    lost, schema, level = read_left_out(pipeline, geography), pipeline.cells, geography.levels[-1]
    groups = [(ALL, int(lost.counts.sum()), int(kept.counts.sum()))]
    for axis in schema.attributes + schema.recodes:
        out, counts = (
            Counts(0 * each.areas, schema.positions(axis, each.cells), each.counts).dense(
                1, len(axis.values)
            )[0]
            for each in (lost, kept)
        )
        labels = pipeline.labels_of(axis.name)
        groups += [(f"{axis.name} is {labels[k]}", int(out[k]), int(counts[k])) for k in out.nonzero()[0]]
    for group, gone, left in groups:
        yield Score(level.name, "", CAP, group, LEFT_OUT, len(level), gone)
        yield Score(level.name, "", CAP, group, SHARE, len(level), gone / max(gone + left, 1))


def cap_sentence(found: Findings) -> str:
    """It is empty if there is no cap."""
    counts, shares = _left_out(found)
    if not (counts and found.pipeline.joined):
        return ""
    return (
        f"At most {found.pipeline.joined.max_persons} persons of a household are counted, which leaves out "
        f"{counted(int(counts[ALL]), 'more person')} ({percent(shares[ALL])}). No error here includes them."
    )


def cap_section(found: Findings) -> Chapter:
    counts, shares = _left_out(found)
    groups = sorted((group for group in shares if group != ALL), key=lambda group: -shares[group])
    rows = [[group, number(counts[group]), percent(shares[group])] for group in groups[:_MOST_GROUPS]]
    grid = TextTable(
        "The groups that lose most. metrics.csv has them all.", ["group", "left out", "share"], rows
    )
    return Chapter("Left out by the cap", cap_sentence(found), [grid])


def _left_out(found: Findings) -> tuple[dict[str, float], dict[str, float]]:
    level = found.pipeline.levels[-1]
    return found.banded(level, "", CAP, LEFT_OUT), found.banded(level, "", CAP, SHARE)
