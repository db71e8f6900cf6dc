"""The folder of a fitted model: model.json, which is drawn once, and two files that show it to people."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa

from topdown.common.errors import UserError
from topdown.common.files import replacing
from topdown.common.terminal import Displayed, table
from topdown.models.settings import Regression
from topdown.privacy.statement import Statement
from topdown.publish.exports.files import inert
from topdown.release.guarantee import budget_text, guarantee, worded
from topdown.release.summary import LEDGER, SEEDED

MODEL = "model.json"
FORMAT_VERSION = 1
_COLUMNS = ["predictor", "category", "coefficient"]
_CAVEAT = (
    "The coefficients carry privacy noise as well as sampling error, and no standard errors are given. Those "
    "of rare categories are the least reliable, and are pulled towards their predictor's average. Numbers "
    "were clipped to their declared ends, and records with very large residuals or outlying numbers "
    "count for less. Each predictor's first category is its reference."
)


@dataclass(frozen=True, eq=False, repr=False)
class Fitted(Displayed):
    """`coefficients` has a row for each `predictor` and `category`, the intercept first."""

    folder: Path
    private: bool
    description: str
    coefficients: pd.DataFrame
    statement: Statement

    def __str__(self) -> str:
        rows = [(name, category, f"{value:.4g}") for name, category, value in self.coefficients.to_numpy()]
        return f"{table(rows, _COLUMNS, right_from=2)}\n\n{self._note}"

    def write_companions(self) -> None:
        shown = self.coefficients.copy()
        for name in _COLUMNS[:2]:
            shown[name] = inert(pa.array(shown[name], pa.string())).to_pylist()
        for name, text in ("coefficients.csv", shown.to_csv(index=False)), ("methods.txt", f"{self._note}\n"):
            if not (self.folder / name).exists():
                with replacing(self.folder / name) as path:
                    path.write_text(text, encoding="utf-8")

    @property
    def _note(self) -> str:
        ledger = LEDGER[self.statement["ledger_charged"]]
        privacy = " ".join([*guarantee(self.statement), f"Ledger: {ledger}."])
        paragraphs = [f"{self.description} {_CAVEAT}", privacy]
        if not self.private:
            paragraphs.insert(0, SEEDED)
        return "\n\n".join(textwrap.fill(each, 100) for each in paragraphs)

    def _brief(self) -> tuple[str, pd.DataFrame]:
        privacy = budget_text(self.statement) if self.private else "NOT PRIVATE: seeded"
        return f"{self.description}\n{privacy}. No standard errors are given.", self.coefficients


def encode_model(model: Regression, coefficients: Sequence[tuple[str, str, float]], private: bool) -> bytes:
    statement = worded(model.budget(), [], charged=bool(model.privacy.ledger))
    statement["exact_disclosures"] = "None. The ranges and categories are declared in the model."
    content = {
        "format_version": FORMAT_VERSION,
        "private": private,
        "privacy": statement,
        "model": model.public,
        "coefficients": [dict(zip(_COLUMNS, row, strict=True)) for row in coefficients],
    }
    return f"{json.dumps(content, indent=1, ensure_ascii=False)}\n".encode()


def read_model(folder: Path, model: Regression, private: bool) -> Fitted:
    """Raises a `UserError` unless the folder holds a fit of this model."""
    try:
        content = json.loads((folder / MODEL).read_bytes())
        for variable in content["model"]["outcome"], *content["model"]["predictors"].values():
            if isinstance(variable.get("categories"), list):  # As 0.2 stored a plain list of values.
                variable["categories"] = {"values": variable["categories"]}
        expected = {"format_version": FORMAT_VERSION, "model": model.public, "private": private}
        same = all(content[key] == value for key, value in expected.items())
    except (ValueError, KeyError, TypeError, AttributeError):
        same = False
    if not same:
        raise UserError(f"{folder} holds another model. It is never overwritten; choose another folder")
    outcome, event = model.outcome.column, " or ".join(map(str, model.outcome.event or ()))
    description = (
        f"A logistic regression: the log odds that {outcome} is {event}."
        if event
        else f"A linear regression of {outcome}."
    )
    return Fitted(folder, private, description, pd.DataFrame(content["coefficients"]), content["privacy"])
