"""`topdown optimize`: the best split for a pipeline's targets, or the least budget that meets them."""

import logging
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from pydantic import BaseModel

from topdown.common.errors import UserError
from topdown.common.terminal import printable
from topdown.engine.driver import thread_pools
from topdown.geography.tree import Geography
from topdown.inputs.cells import with_headings
from topdown.inputs.layout import read_and_choose
from topdown.lab.tuning.goals import Goals, Simulation
from topdown.lab.tuning.outcome import Optimum, other_tables
from topdown.lab.tuning.search import Changes, Search, rounds_for
from topdown.lab.tuning.solving import Aim, ClosedForm
from topdown.pipeline.default_queries import joint_names
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined, refuse_unfit_statistics, table_warnings
from topdown.pipeline.document import Document
from topdown.pipeline.model import PathName, Pipeline, PipelineSource, open_document
from topdown.pipeline.split import GROWTH
from topdown.pipeline.tables import Target
from topdown.privacy.accounting import figure
from topdown.release.outputs import check_folder, staged

TRIALS = 20
MOST_TRIALS = 200
HEADER = "# Written by `topdown optimize`, which replaces this file if it is given as --out again.\n"
_BARE = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false")
"""Text that is written with no quotes."""
_log = logging.getLogger("topdown")


def optimize(
    pipeline: PipelineSource,
    out: PathName | None = None,
    *,
    smallest_budget: bool = False,
    trials: int = TRIALS,
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
) -> Optimum:
    """Find the split with the least worst ratio of error to target, and write that pipeline to `out`.

    With no targets, lower the sum of the declared tables' errors, and let none grow by more than a quarter.
    With `smallest_budget`, find the least budget that meets every target, and its split. The input is read
    only if `input.public` is true and `trials`, the number of splits to simulate, is not 0. Otherwise the
    errors are those of the unbiased estimate. `out` replaces a file that this function did not write only
    with `overwrite`. The other arguments are those of `run`; DataFrames are not written to `out`.
    """
    document = open_document(pipeline, overrides, input, geography)
    declared = with_headings(document.validate(Pipeline))
    file = None if out is None else Path(out)
    _check_request(declared, document.name, trials, smallest_budget)
    if file:
        _check_out(file, None if isinstance(pipeline, Mapping) else Path(pipeline), overwrite)
    aim = Aim.WORST if declared.targets else Aim.SUM
    if smallest_budget:
        aim = Aim.BUDGET
    chosen, areas = read_and_choose(declared)
    design, kept = Design.of(chosen), _choices(declared, chosen)
    design.batched(areas)  # It refuses what a run would.
    refuse_unfit_statistics(design, areas)
    # A split that was tuned on confidential input would itself disclose something about it.
    simulated = trials and declared.input and declared.input.public
    with thread_pools().limit(limits=1):
        goals_for = partial(Goals, design, areas, simulation=Simulation(design, areas) if simulated else None)
        published = _published_tables(design, areas)
        goals = goals_for(design.pipeline.targets or _table_limits(goals_for(published), trials or TRIALS))
        search = Search(document.changed(kept), goals, aim)
        _check_goals(goals, search.form, document.name)
        before, after, changes = search.run(trials or TRIALS)
        others = other_tables(goals_for(_untargeted(published, goals)), before.design, after.design)
    # That a DataFrame is public says nothing of the file that the written pipeline reads.
    unmarked = {} if input is None else {"input.public": None}
    tuned = open_document(pipeline, overrides).changed(kept | changes | unmarked)
    if file:
        _write(file, _settings(tuned, file.parent.resolve()))
    optimum = Optimum(goals, before, after, others, _settings(tuned, None), file)
    _advise(optimum, after.design, areas, aim)
    return optimum


def _choices(declared: Pipeline, chosen: Pipeline) -> Changes:
    """What a run would choose, written out, since a split speaks of its levels and its queries."""
    content = chosen.model_dump(mode="json", exclude={"input"}, exclude_none=True)
    choices: Changes = {}
    if chosen.geography.model_fields_set != declared.geography.model_fields_set:
        choices["geography.cuts"] = content["geography"].get("cuts", [])
    if any(name not in declared.queries and name not in joint_names(chosen) for name in chosen.queries):
        choices |= {"queries": content["queries"], "recodes": content["recodes"]}
    if chosen.privacy.split != declared.privacy.split:
        choices["privacy.split"] = content["privacy"]["split"]
    return choices


def _check_request(pipeline: Pipeline, name: str, trials: int, smallest_budget: bool) -> None:
    if pipeline.privacy.local:
        raise UserError(
            f"{name}: privacy.neighbours: local spends the whole budget on each respondent's report, so "
            "there is no split to optimize. Compare values of epsilon with `topdown experiment`"
        )
    if not pipeline.targets and (smallest_budget or not pipeline.tables):
        raise UserError(
            f"{name}: targets: optimize needs at least one, such as\n  targets:\n"
            f"    - {{geography: {pipeline.levels[-1]}, query: {next(iter(pipeline.queries))}, error: 2}}\n"
            "where error is that of the query's counts added up, in an average area"
        )
    if not 0 <= trials <= MOST_TRIALS:
        raise UserError(f"--trials must be from 0 to {MOST_TRIALS}, not {trials}")


def _published_tables(design: Design, geography: Geography) -> list[Target]:
    """Each declared table in each of its geographies or, with none, each query where it is measured.

    They take the form of targets in order to be evaluated, and their limit of 1 means nothing.
    """
    pipeline, target = design.pipeline, partial(Target, error=Fraction(1))
    if not pipeline.tables:
        levels = zip(pipeline.levels, design.budget.levels, strict=True)
        return [target(geography=level, query=each.name) for level, own in levels for each in own]
    places = [place for place in pipeline.geographies if len(geography.areas_of(place)[0])]
    return [
        target(geography=place, table=name)
        for (name, table), place in product(pipeline.tables.items(), places)
        if place in (table.geographies or places)
    ]


def _table_limits(tables: Goals, trials: int) -> list[Target]:
    """A target for each declared table and geography that has an error now: to do little worse."""
    errors = tables.trial(tables.design, rounds_for(trials)).errors
    targets = [
        table.target.model_copy(update={"error": Fraction(GROWTH * error)})
        for table, error in zip(tables.each, errors.tolist(), strict=True)
        if 0 < error < np.inf
    ]
    if not targets:
        raise UserError("tables: each is either exact or not measured, so there is no error to lower")
    return targets


def _untargeted(published: list[Target], goals: Goals) -> list[Target]:
    """What has no target that covers all of it."""
    targets = [goal.target for goal in goals.each]
    covered = {(own.name, own.geography) for own in targets if not (own.where or own.areas or own.min_total)}
    return [each for each in published if (each.name, each.geography) not in covered]


def _check_goals(goals: Goals, form: ClosedForm, name: str) -> None:
    """Refuse targets that no split can serve, or that any would."""
    pipeline = goals.design.pipeline
    everything = np.ones((len(pipeline.levels), len(pipeline.queries)))
    measured = form.approximation.measures(everything)
    for number, goal in enumerate(goals.each):
        if not measured[number]:
            by, where = goal.target.subject(pipeline.queries, pipeline.tables)
            raise UserError(
                f"{name}: targets.{number}: no query measures {goal.target.name} by "
                f"[{', '.join(dict.fromkeys([*by, *where]))}], so no split can serve it; add one"
            )
        if goal.percent and not goal.target.min_total and not goals.simulation:
            raise UserError(
                f"{name}: targets.{number}: a percentage needs the sizes of the areas, which are not public. "
                "Give a min_total, or use stand-in data with input.public: true"
            )
    if not form.errors(everything).any():
        raise UserError(f"{name}: targets: the invariants make every one exact, so any budget meets them")


def _advise(optimum: Optimum, design: Design, geography: Geography, aim: Aim) -> None:
    for warning in table_warnings(Determined.of(design, geography)):
        _log.warning("%s.", printable(warning))
    if not optimum.met and aim is Aim.WORST:
        _log.warning("Some targets are missed. --smallest-budget finds the budget that meets them all.")
    if ledger := design.pipeline.privacy.ledger:
        for unit, limit in ledger.limit:
            if limit is not None and getattr(design.budget, unit) > limit:
                _log.warning("This budget is over the ledger's limit of %s %s.", unit, figure(limit))


def _check_out(out: Path, source: Path | None, overwrite: bool) -> None:
    """Refuse, before the search, a place where the file cannot go or would destroy something."""
    if out.is_dir():
        raise UserError(f"{out}: is a folder")
    check_folder(out.resolve().parent)
    if out.exists() and not overwrite:
        if source and out.samefile(source):
            raise UserError(f"{out}: is the pipeline itself; choose another --out, or add --overwrite")
        with out.open("rb") as file:
            if file.read(len(HEADER) - 1) not in (HEADER.strip().encode(), b""):
                raise UserError(f"{out}: exists; choose another --out, or add --overwrite")


def _settings(document: Document, folder: Path | None) -> dict[str, Any]:
    """The document as text, lists and mappings, with its paths as seen from `folder`, or absolute."""

    def plain(given: Any, checked: Any) -> Any:
        if isinstance(checked, Path):
            return _path(Path(given), document.folder, folder)
        if isinstance(given, Mapping):
            parts = dict(checked) if isinstance(checked, BaseModel | Mapping) else {}
            kept = {key: each for key, each in given.items() if not isinstance(each, pd.DataFrame)}
            return {str(key): plain(each, parts.get(key)) for key, each in kept.items()}
        if isinstance(given, list | tuple | range):
            items = checked if isinstance(checked, tuple) else [None] * len(given)
            return [plain(*pair) for pair in zip(given, items, strict=True)]
        return given if given is None or isinstance(checked, bool) else str(given)

    return dict(plain(document.content, document.validate(Pipeline)))


def _write(out: Path, content: Mapping[str, Any]) -> None:
    """All of the file or none of it, with an empty line between its sections."""
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None}
    text = re.sub(r"\n(?=\w)", "\n\n", yaml.dump(content, Dumper=_Dumper, width=110, **style))
    out = out.resolve()
    with staged(out.parent, replace=True) as scratch:
        (scratch / out.name).write_text(HEADER + text, encoding="utf-8")


def _path(given: Path, old: Path, new: Path | None) -> str:
    """A path stays as it is in its own folder. Elsewhere it is relative only if it leads downward."""
    if given.expanduser().is_absolute() or new == old.resolve():
        return given.as_posix()
    whole = (old / given.parent).resolve() / given.name
    return (whole.relative_to(new) if new and whole.is_relative_to(new) else whole).as_posix()


class _Dumper(yaml.SafeDumper):
    """We read every scalar as its text, so a number needs no quotes."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if _BARE.fullmatch(text):
            return self.represent_scalar(self.resolve(yaml.ScalarNode, text, (True, False)), text)  # type: ignore[no-untyped-call]
        return self.represent_str(text)


_Dumper.add_representer(str, _Dumper.represent_text)
