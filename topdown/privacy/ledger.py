"""The ledger: an SQLite file that keeps the releases about the same people within one limit.

The limit bounds one fixed sum, of ρ or of pure ε, so it holds also when each budget is chosen after
seeing the earlier releases. docs/formats.md describes the format.
"""

import hashlib
import json
import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import ROUND_CEILING, ROUND_FLOOR
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple

from topdown.common.errors import UserError
from topdown.privacy.accounting import figure
from topdown.privacy.proposal import Budget
from topdown.privacy.statement import cost_to, own_terms
from topdown.privacy.store import Run

Unit = Literal["rho", "epsilon"]

_FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"TDLG")
_WAIT_SECONDS = 60
_log = logging.getLogger("topdown")

# Fractions are stored as text, so that sums are exact.
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_FORMAT_VERSION}",
    """CREATE TABLE terms (
        unit TEXT NOT NULL CHECK (unit IN ('rho', 'epsilon')),
        amount TEXT NOT NULL,
        neighbours TEXT NOT NULL
    )""",
    """CREATE TABLE charges (
        number INTEGER PRIMARY KEY,
        time TEXT NOT NULL,
        run_id TEXT NOT NULL UNIQUE,
        release TEXT NOT NULL,
        rho TEXT NOT NULL,
        epsilon TEXT,
        records_per_person INTEGER NOT NULL,
        unprotected INTEGER NOT NULL,
        invariants TEXT NOT NULL
    )""",
)


class Terms(NamedTuple):
    """Where a ledger is, and the limit that it has or is to be created with."""

    path: Path
    unit: Unit
    limit: Fraction


class Part(NamedTuple):
    """One of the products that are drawn under one charge."""

    budget: Budget
    run: Run
    household_rows: bool = False
    """Whether its budget takes each row for a person's own, although its rows are households."""

    @property
    def cost(self) -> Fraction:
        """What it spends on a person: ρ, or pure ε."""
        terms = own_terms(self.budget)
        return cost_to(terms | {"household_rows": True}, terms) if self.household_rows else self.budget.whole


@dataclass(frozen=True)
class Charge:
    """What one run spends on each person."""

    run_id: str
    release: str
    rho: Fraction
    epsilon: Fraction | None
    """Given for pure DP only."""
    neighbours: str
    records_per_person: int = 1
    unprotected: bool = False
    invariants: Sequence[str] = ()
    """Each as "level: query"."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "invariants", tuple(self.invariants))
        if self.rho <= 0 or (self.epsilon is not None and self.epsilon <= 0):
            raise ValueError(f"a charge must be positive, not rho {self.rho}, epsilon {self.epsilon}")

    @staticmethod
    def of(budget: Budget, run: Run) -> "Charge":
        """Budgets for households and for persons do not add up, so the relation names its unit."""
        unit = budget.contribution
        relation = unit.neighbours if unit.protect == "person" else f"{unit.neighbours} {unit.protect}"
        epsilon = budget.epsilon if budget.pure else None
        exact = [f"{level}: {query}" for level, queries in budget.exact.items() for query in queries]
        return Charge(
            run.id,
            run.out.name,
            budget.rho,
            epsilon,
            relation,
            unit.records_per_person,
            run.unprotected,
            exact,
        )

    @staticmethod
    def of_all(parts: Sequence[Part]) -> "Charge":
        """The sum of the parts. Its id follows from all their runs, so it pays for no other run."""
        charges, first = [Charge.of(each.budget, each.run) for each in parts], parts[0]
        if len(parts) == 1 and not first.run.product:
            return charges[0]
        if len({(each.neighbours, each.epsilon is None) for each in charges}) > 1:
            raise ValueError("products that share a charge must have one relation and one kind of budget")
        total = sum((each.cost for each in parts), Fraction(0))
        return replace(
            charges[0],
            run_id=hashlib.sha256(" ".join(each.run_id for each in charges).encode()).hexdigest()[:32],
            release=first.run.out.parent.name,
            rho=total**2 / 2 if first.budget.pure else total,
            epsilon=total if first.budget.pure else None,
            unprotected=any(each.unprotected for each in charges),
            invariants=[f"{exact} in {each.release}" for each in charges for exact in each.invariants],
        )

    def cost(self, unit: Unit) -> Fraction:
        """What the run adds to a sum in this unit. Pure ε counts as ρ = ε²/2."""
        if self.epsilon is not None:
            return self.epsilon if unit == "epsilon" else self.epsilon**2 / 2
        if unit == "epsilon":
            raise ValueError("a zCDP run has no pure epsilon")
        return self.rho


@dataclass(frozen=True)
class Entry:
    """A charge, and when it was made."""

    time: datetime
    charge: Charge


@dataclass(frozen=True)
class Account:
    """A ledger's terms and entries. `limit`, `spent` and `left` are exact, and in `unit`."""

    unit: Unit
    limit: Fraction
    neighbours: str
    entries: tuple[Entry, ...] = ()

    @property
    def spent(self) -> Fraction:
        return sum((entry.charge.cost(self.unit) for entry in self.entries), Fraction(0))

    @property
    def left(self) -> Fraction:
        return self.limit - self.spent


def check(terms: Terms, charge: Charge) -> None:
    """Refuse what `charge` would refuse now. This writes and reserves nothing."""
    account = read(terms.path) or Account(terms.unit, terms.limit, charge.neighbours)
    if _is_due(account, terms, charge):
        _check_writable(terms.path)


def charge(terms: Terms, charge: Charge) -> None:
    """Record the charge, once for its `run_id`, or refuse it and change nothing."""
    check(terms, charge)  # Connecting creates the file, which a refused first run must not do.
    with _transaction(terms.path, write=True) as database:
        stored = _read(database, terms.path)
        account = stored or Account(terms.unit, terms.limit, charge.neighbours)
        if not _is_due(account, terms, charge):
            return
        if stored is None:
            for command in _SCHEMA:
                database.execute(command)
            opening = account.unit, str(account.limit), account.neighbours
            database.execute("INSERT INTO terms VALUES (?, ?, ?)", opening)
        _append(database, charge)
    if stored is None:
        _log.warning(
            f"Created the ledger {terms.path}, with a limit of {account.unit} {account.limit} and "
            f"{account.neighbours} neighbours. It knows of no earlier release."
        )


def _is_due(account: Account, terms: Terms, charge: Charge) -> bool:
    """Whether the charge has yet to be recorded. Raises if the ledger does not allow it."""
    _check_terms(account, terms, charge.neighbours)
    for entry in account.entries:
        if entry.charge.run_id == charge.run_id:
            if replace(entry.charge, release=charge.release) != charge:  # A folder may be renamed.
                raise UserError(
                    f"{terms.path}: this run was charged as {entry.charge.release!r} with another "
                    "budget, other invariants or other seeding. Resume it unchanged, or use a new folder"
                )
            return False
    _check_affordable(account, charge, terms.path)
    return True


def _check_terms(stored: Account, asked: Terms, neighbours: str) -> None:
    if (stored.unit, stored.limit) != (asked.unit, asked.limit):
        raise UserError(
            f"privacy.ledger.limit: is {asked.unit} {asked.limit}, but the ledger {asked.path} was created "
            f"with {stored.unit} {stored.limit}, and a limit cannot change"
        )
    if stored.neighbours != neighbours:
        raise UserError(
            f"privacy.neighbours: is {neighbours}, but the ledger {asked.path} was created with "
            f"{stored.neighbours}, and budgets under different relations do not add up"
        )


def _check_affordable(account: Account, charge: Charge, path: Path) -> None:
    unit = account.unit
    if unit == "epsilon" and charge.epsilon is None:
        raise UserError(
            f"privacy.ledger.limit: the ledger {path} limits pure epsilon, and this run's Gaussian noise "
            "has none. Give privacy.epsilon without delta, or use a ledger whose limit is in rho"
        )
    if charge.cost(unit) > account.left:
        raise UserError(
            f"{path}: this run asks for {unit} {_exactly(charge.cost(unit), ROUND_CEILING)}, but only "
            f"{_exactly(account.left, ROUND_FLOOR)} is left of the ledger's limit of "
            f"{_exactly(account.limit, ROUND_FLOOR)}. Nothing was spent"
        )


def _exactly(x: Fraction, rounding: str) -> str:
    """A figure that can be typed into a pipeline, with the fraction too if the figure is rounded."""
    rounded = figure(x, rounding)
    return rounded if Fraction(rounded) == x else f"{rounded} (exactly {x})"


def _check_writable(path: Path) -> None:
    file = path.resolve()
    if not file.parent.is_dir():
        raise UserError(f"privacy.ledger.path: the folder of {path} does not exist")
    # SQLite keeps its journal beside the file.
    if not all(os.access(each, os.W_OK) for each in (file, file.parent) if each.exists()):
        raise UserError(f"privacy.ledger.path: no permission to write {path} and in its folder")


@contextmanager
def _transaction(path: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    """One transaction, which commits unless the block raises.

    A writer takes the lock before it reads, so that two runs cannot both see the same budget left.
    A reader does not open the file read-only, as it may have to roll back after a writer's crash.
    """
    uri = f"{path.resolve().as_uri()}?mode={'rwc' if write else 'rw'}"
    try:
        with closing(sqlite3.connect(uri, _WAIT_SECONDS, isolation_level=None, uri=True)) as database:
            database.row_factory = sqlite3.Row
            database.execute("PRAGMA synchronous = EXTRA")  # A power cut must not undo a charge.
            database.execute("PRAGMA fullfsync = ON")  # On macOS, nothing less reaches the disk.
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield database
            database.execute("COMMIT")
    except sqlite3.Error as error:
        raise UserError(f"{path}: cannot be used as a ledger: {error}") from None


def read(path: Path) -> Account | None:
    """The ledger, if there is one."""
    try:
        path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"{path}: cannot be used as a ledger: {error.strerror}") from None
    with _transaction(path, write=False) as database:
        return _read(database, path)


def _read(database: sqlite3.Connection, path: Path) -> Account | None:
    """The ledger, or None for an empty file, which is what a first run that has not committed leaves."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite takes any file of one byte for an empty one.
    if not (application or version or tables or path.stat().st_size):
        return None
    if application != _APPLICATION_ID:
        raise UserError(f"{path}: is not a topdown ledger")
    if version != _FORMAT_VERSION:
        raise UserError(f"{path}: has ledger format {version}; this topdown reads format {_FORMAT_VERSION}")
    try:
        [(unit, limit, neighbours)] = database.execute("SELECT unit, amount, neighbours FROM terms")
        rows = database.execute("SELECT * FROM charges ORDER BY number").fetchall()
        account = Account(unit, Fraction(limit), neighbours, tuple(_entry(r, neighbours) for r in rows))
        if account.left < 0:
            raise ValueError("its charges pass its limit")
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{path}: the ledger is damaged: {error}") from None
    return account


def _entry(row: Any, neighbours: str) -> Entry:
    charge = Charge(
        run_id=row["run_id"],
        release=row["release"],
        rho=Fraction(row["rho"]),
        epsilon=None if row["epsilon"] is None else Fraction(row["epsilon"]),
        neighbours=neighbours,
        records_per_person=row["records_per_person"],
        unprotected=bool(row["unprotected"]),
        invariants=json.loads(row["invariants"]),
    )
    return Entry(datetime.fromisoformat(row["time"]), charge)


def _append(database: sqlite3.Connection, charge: Charge) -> None:
    database.execute(
        "INSERT INTO charges VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            datetime.now(UTC).isoformat(timespec="seconds"),
            charge.run_id,
            charge.release,
            str(charge.rho),
            None if charge.epsilon is None else str(charge.epsilon),
            charge.records_per_person,
            charge.unprotected,
            json.dumps(charge.invariants),
        ),
    )
