"""`topdown fit`: a regression on the confidential records, through the kernel, the ledger and the store."""

import hashlib
import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from topdown.common.errors import UserError
from topdown.common.files import create_exclusively
from topdown.common.locks import lock
from topdown.models.fitted import MODEL, Fitted, read_model
from topdown.models.learner import Learner
from topdown.models.records import read_variables
from topdown.models.settings import Regression
from topdown.pipeline.load import PathName, PipelineSource, open_document
from topdown.privacy import ledger
from topdown.privacy.gradients import train_once
from topdown.release import outputs
from topdown.release.manifest import private_folder
from topdown.release.summary import SEEDED

_log = logging.getLogger("topdown")


def fit(
    model: PipelineSource,
    out: PathName,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    seed: int | None = None,
) -> Fitted:
    """Fit a linear or logistic regression by DP-SGD, and write it in the folder `out`.

    `model` is a model file or its content, `overrides` sets dotted keys of it, and `input` takes the place
    of its records. A `seed` makes the fit repeatable and **not private**. An interrupted fit is finished by
    the same call, and is charged once.
    """
    settings, folder = open_document(model, overrides, input).validate(Regression), Path(out).resolve()
    terms = settings.privacy.ledger_terms
    if terms and folder in terms.path.resolve().parents:
        raise UserError(f"privacy.ledger.path: {terms.path} lies inside {out}, which is to be published")
    outputs.check_folder(folder.parent)
    with _private(folder) as private:
        if (folder / MODEL).exists():
            _log.warning("%s already holds a model, so the input was not read and nothing was drawn.", out)
        else:
            _train(settings, folder, private, seed)
        fitted = read_model(Path(out), settings, private=seed is None)
        fitted.write_companions()
    if not fitted.private:
        _log.warning(SEEDED)
    return fitted


def _train(settings: Regression, folder: Path, private: Path, seed: int | None) -> None:
    """Nothing leaves the private folder until training ends, so an attempt that was stopped shows nothing."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and is never overwritten; choose another")
    budget, terms, note = settings.budget(), settings.privacy.ledger_terms, private / "fit-1"
    run_id = note.read_bytes() if note.exists() else secrets.token_bytes(16)
    # A copy of an unfinished fit would draw again, so each place has its own charge.
    run = ledger.Run(hashlib.sha256(run_id + bytes(folder)).hexdigest()[:32], folder.name, seed is not None)
    if terms:
        ledger.check(terms, ledger.Charge.of(budget, run))
    records, learner = read_variables(settings), Learner(settings, private=seed is None)
    if not note.exists():
        create_exclusively(note, run_id)
    folder.mkdir(exist_ok=True)
    if seed is not None:
        folder.chmod(0o700)
    files = folder / MODEL, private / "receipt"
    train_once(budget, (terms, run), files, records, learner, seed)


@contextmanager
def _private(folder: Path) -> Iterator[Path]:
    """The owner-only folder beside the model. It stays while a fit that has begun is unfinished."""
    private = private_folder(folder).with_suffix(".topdown-fit")
    private.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock(private / "lock", f"another fit is working on {folder}"):
        try:
            yield private
        finally:
            if (folder / MODEL).exists() or not (private / "fit-1").exists():
                shutil.rmtree(private)
