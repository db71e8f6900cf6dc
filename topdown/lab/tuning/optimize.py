"""`topdown optimize`: the best split for a pipeline's targets, or the least budget that meets them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from topdown.common.errors import UserError
from topdown.engine.memory import thread_pools
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.lab.tuning import writing
from topdown.lab.tuning.approximation import Approximation
from topdown.lab.tuning.evaluators import ClosedForm, Evaluator, Simulation
from topdown.lab.tuning.outcome import Optimum, summarise
from topdown.lab.tuning.search import Search
from topdown.pipeline.design import Design
from topdown.pipeline.load import PathName, PipelineSource, open_document
from topdown.pipeline.model import Pipeline
from topdown.privacy.accounting import figure

TRIALS, MOST_TRIALS = 20, 200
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

    With `smallest_budget`, find the least budget that meets every target, and its split. The input is read
    only if `input.public` is true and `trials`, the number of splits to simulate, is not 0. Otherwise the
    errors are those of the unbiased estimate. `out` replaces a file that this function did not write only
    with `overwrite`. The other arguments are those of `run`; DataFrames are not written to `out`.
    """
    source = open_document(pipeline, overrides)
    frames = {"input.path": input, "geography.path": geography}
    document = source.changed({key: frame for key, frame in frames.items() if frame is not None})
    design, file = Design.of(document.validate(Pipeline)), None if out is None else Path(out)
    _check_request(design.pipeline, document.name, trials)
    if file:
        writing.check_out(file, None if isinstance(pipeline, Mapping) else Path(pipeline), overwrite)
    areas = read_geography(design.pipeline)
    design.batched(areas)
    approximation = Approximation.of(design, areas)
    _check_targets(design, areas, approximation, document.name)
    with thread_pools().limit(limits=1):
        search = Search(document, design, approximation, _evaluator(design, areas, trials), smallest_budget)
        before, after = search.run(trials or TRIALS)
    tuned = source.changed(after.changes)
    if file:
        writing.write(file, writing.settings(tuned, file.parent))
    optimum = summarise(before, after, writing.settings(tuned, None), file)
    _advise(optimum, after.design, smallest_budget)
    return optimum


def _evaluator(design: Design, geography: Geography, trials: int) -> Evaluator:
    """A split that was tuned on confidential input would itself disclose something about it."""
    source = design.pipeline.input
    return (Simulation if trials and source and source.public else ClosedForm)(design, geography)


def _check_request(pipeline: Pipeline, name: str, trials: int) -> None:
    if pipeline.privacy.local:
        raise UserError(
            f"{name}: privacy.neighbours: local spends the whole budget on each respondent's report, so "
            "there is no split to optimize. Compare values of epsilon with `topdown experiment`"
        )
    if not pipeline.targets:
        raise UserError(
            f"{name}: targets: optimize needs at least one, such as\n  targets:\n"
            f"    - {{geography: {pipeline.levels[-1]}, query: {next(iter(pipeline.queries))}, error: 2}}\n"
            "where error is the mean L1 error of the query per area"
        )
    if not 0 <= trials <= MOST_TRIALS:
        raise UserError(f"--trials must be from 0 to {MOST_TRIALS}, not {trials}")


def _check_targets(design: Design, geography: Geography, approximation: Approximation, name: str) -> None:
    for number, target in enumerate(design.pipeline.targets):
        if not len(geography.areas_of(target.geography)[0]):
            raise UserError(f"{name}: targets.{number}: the overlay {target.geography!r} has no areas")
    if not approximation.errors(approximation.variances(np.ones(approximation.exposures.shape[1:]))).any():
        raise UserError(f"{name}: targets: the invariants make every one exact, so any budget meets them")


def _advise(optimum: Optimum, design: Design, smallest_budget: bool) -> None:
    if not optimum.met and not smallest_budget:
        _log.warning("Some targets are missed. --smallest-budget finds the budget that meets them all.")
    if ledger := design.pipeline.privacy.ledger:
        for unit, limit in ledger.limit:
            if limit is not None and getattr(design.budget, unit) > limit:
                _log.warning("This budget is over the ledger's limit of %s %s.", unit, figure(limit))
