"""`topdown fit`: a regression on the confidential records, through the kernel, the ledger and the store."""

import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.util import hash_array

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError
from topdown.common.files import create_exclusively, hash_file
from topdown.common.scratch import lock
from topdown.engine.history import Claim, History
from topdown.engine.resuming import is_there
from topdown.engine.workspace import make_private
from topdown.inputs.cells import Decoder
from topdown.models.fitted import MODEL, Fitted, read_model
from topdown.models.learner import RegressionLearner
from topdown.models.settings import Regression, Variable
from topdown.pipeline.model import PathName, PipelineSource, open_document
from topdown.privacy import ledger
from topdown.privacy.gradients import Trainer
from topdown.privacy.store import Run, private_folder
from topdown.reading.chunks import read_table
from topdown.reading.columns import Column, stated_numbers
from topdown.release import outputs
from topdown.release.summary import SEEDED

MOST_VALUES = 250_000_000
"""Records times variables. They are held in memory, at four bytes each."""
_log = logging.getLogger("topdown")


def fit(
    model: PipelineSource,
    out: PathName,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    seed: int | None = None,
    draw_again: bool = False,
) -> Fitted:
    """Fit a linear or logistic regression by DP-SGD, and write it in the folder `out`.

    `model` is a model file or its content, `overrides` sets dotted keys of it, and `input` takes the place
    of its records. A `seed` makes the fit repeatable and **not private**. An interrupted fit is finished by
    the same call, and is charged once. A second fit of a model to the same records needs a ledger, or
    `draw_again`.
    """
    settings, folder = open_document(model, overrides, input).validate(Regression), Path(out).resolve()
    terms = settings.privacy.ledger_terms
    if terms and folder in terms.path.resolve().parents:
        raise UserError(f"privacy.ledger.path: {terms.path} lies inside {out}, which is to be published")
    outputs.check_folder(folder.parent)
    history = History.find(folder, "Use the model there, or finish that fit if it was interrupted. ")
    with _open_run(folder, unprotected=seed is not None) as run:
        finished = (folder / MODEL).exists()
        if not finished:
            _train(settings, run, seed, history, draw_again)
        fitted = read_model(Path(out), settings, private=seed is None)
        fitted.write_companions()
    if finished:
        _refuse_other_input(settings, folder, history)
        _log.warning("%s already holds this model, so nothing was drawn.", out)
    if not fitted.private:
        _log.warning(SEEDED)
    return fitted


def _train(settings: Regression, run: Run, seed: int | None, history: History, draw_again: bool) -> None:
    """Nothing leaves the private folder until training ends, so an attempt that was stopped shows nothing."""
    if run.out.exists() and (not run.out.is_dir() or any(run.out.iterdir())):
        raise UserError(f"{run.out} is not an empty folder, and is never overwritten; choose another")
    budget, terms = settings.budget(), settings.privacy.ledger_terms
    if terms:
        ledger.check(terms, ledger.Charge.of(budget, run))
    records = _read_variables(settings)
    question = [str(budget.rho), settings.outcome.column, settings.outcome.event, sorted(settings.columns)]
    claim = Claim(_fingerprint(settings, records), [question], run)
    may_repeat = draw_again or terms is not None
    if seed is None and not may_repeat:
        history.refuse_repeat(claim)
    with suppress(FileExistsError):  # The token is kept, so that the next attempt has the same charge.
        create_exclusively(_token_file(run.out), run.token)
    make_private(run.folder.parent)
    run.receipts.mkdir(parents=True, exist_ok=True)
    if seed is None:
        history.record(claim, may_repeat)
    run.out.mkdir(exist_ok=True)
    if seed is not None:
        run.out.chmod(0o700)
    trained_before = any(run.receipts.glob("[!.]*"))  # By a stopped attempt, and perhaps on other records.
    trainer = Trainer.charge(budget, terms, run, seed)
    trainer.commit(records, RegressionLearner(settings, private=seed is None), run.out / MODEL)
    if trained_before:
        _refuse_other_input(settings, run.out, history)
    history.record_input(hash_file(run.out / MODEL), claim.fingerprint)


def _refuse_other_input(settings: Regression, folder: Path, history: History) -> None:
    if not is_there(settings.input):
        return
    if not history.came_from(hash_file(folder / MODEL), _fingerprint(settings, _read_variables(settings))):
        raise UserError(
            f"the input has changed since the model in {folder} was fitted, or this user's history of draws "
            "does not know that model. For a new one, at the price of a new budget, choose another folder. "
            "To see the old one, add --set input=null"
        )


def _fingerprint(settings: Regression, records: Floats) -> str:
    """It does not depend on the order of the records or of the predictors."""
    hashes = np.zeros(len(records), np.uint64)
    for column in np.argsort(settings.columns, kind="stable"):
        hashes = hash_array(hashes + hash_array(records[:, column]))
    return f"{hashes.sum():016x}"


@contextmanager
def _open_run(folder: Path, unprotected: bool) -> Iterator[Run]:
    """Lock the fit. Its token and its receipts stay while a fit that has begun is unfinished."""
    token = _token_file(folder)
    token.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock(token.with_name("lock"), f"another fit is working on {folder}"):
        run = Run(token.read_bytes() if token.exists() else secrets.token_bytes(16), folder, unprotected)
        try:
            yield run
        finally:
            if (folder / MODEL).exists() or not token.exists():
                shutil.rmtree(run.folder, ignore_errors=True)
                with suppress(OSError):  # There may be none, or it may hold a release's unfinished run.
                    run.folder.parent.rmdir()
                shutil.rmtree(token.parent)


def _token_file(folder: Path) -> Path:
    return private_folder(folder).with_suffix(".topdown-fit") / "fit-1"


def _read_variables(model: Regression) -> Floats:
    """`(records, variables)`: a number as its position in its range, and a category as its index."""
    variables = list(zip(model.columns, model.variables, strict=True))
    numeric = [name for name, variable in variables if variable.number]
    parts = [np.zeros((0, len(variables)), np.float32)]
    values = 0
    for chunk in read_table(model.input, list(dict.fromkeys(model.columns)), "input", numbers=numeric):
        if (values := values + len(chunk) * len(variables)) > MOST_VALUES:
            raise UserError(f"input: records times variables pass the limit of {MOST_VALUES:,}")
        columns = [_values(name, variable, chunk.column(name)) for name, variable in variables]
        parts.append(np.column_stack(columns).astype(np.float32))
    return np.concatenate(parts)


def _values(name: str, variable: Variable, column: Column) -> Floats | Ints:
    if variable.categories:
        return Decoder(name, variable.categories).positions(column).take(column.codes)
    number, values = variable.number, stated_numbers(column)
    assert number
    missing = column.unstated()
    if number.missing is None:
        column.refuse(missing, "is missing. Give its number a missing value, or choose rows with input.where")
    values = np.where(missing, float(number.missing or 0), values)
    column.refuse(~np.isfinite(values), "is not a number")
    return number.position(values.clip(float(number.low), float(number.high))).take(column.codes)
