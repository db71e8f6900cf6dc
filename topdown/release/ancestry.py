"""The earlier releases that a release rests on, however long the chain, and what its ledger is owed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from topdown.common.errors import UserError
from topdown.pipeline.design import Design
from topdown.pipeline.households import household_sources
from topdown.privacy import ledger
from topdown.privacy.accounting import figure
from topdown.privacy.statement import Statement, cost_to, own_terms, state
from topdown.privacy.store import Run
from topdown.release.reader import Release
from topdown.release.wording import with_sentences, worded


def sources_of(design: Design, products: Mapping[Path, Release]) -> list[Release]:
    """The release behind each of the design's borrowed counts: an earlier product, or else its folder's."""
    return [products.get(each.release) or Release.open(each.release) for each in design.rules.borrowed]


def statement_of(release: Release) -> Statement:
    """The release's privacy statement. If it does not say what a record is, it is worked out anew.

    Format 1 left out the ancestry, and the first releases of format 2 took every source's rows for persons.
    """
    stored: Statement = release.manifest["privacy"]
    if "record" in stored:
        return stored
    budget, ancestors, charged = release.design.budget, _ancestors_of(release), stored.get("ledger_charged")
    try:
        return worded(budget, ancestors, charged)
    except UserError as error:
        void = f"This release has no guarantee as a whole. {error}."
        return worded(budget, [], charged) | {"ancestors": ancestors, "void": void}


def statement_for(design: Design, sources: Sequence[Release]) -> Statement:
    """The statement of a release that is yet to be made. `sources` match its borrowed counts."""
    households = household_sources(design.pipeline)
    ancestors = (
        each
        for borrowed, source in zip(design.rules.borrowed, sources, strict=False)
        for each in _line_of(source, borrowed.release in households)
    )
    return worded(design.budget, _distinct(ancestors), charged=bool(design.pipeline.privacy.ledger))


def whole_statement(products: Sequence[Release]) -> Statement:
    """One statement for products that are drawn together. Its `products` has the terms of each."""
    names = {(each.folder.resolve().name, each.identity) for each in products}
    lines = _distinct(line for each in products for line in _line_of(each, False))
    own = [line for line in lines if (line["name"], line["manifest_sha256"]) in names]
    outside = [line for line in lines if line not in own]
    budget, charged = products[-1].design.budget, statement_of(products[-1])["ledger_charged"]
    drawn, statement = state(budget, own[:-1], charged), state(budget, own[:-1] + outside, charged)
    statement |= {key: drawn.get("combined", drawn)[key] for key in ("rho", "epsilon", "delta", "exact")}
    for key in "costs", "record", "max_persons", "covers_promotion", *([] if outside else ["combined"]):
        statement.pop(key, None)
    return with_sentences(statement | {"invariants": {}, "ancestors": outside, "products": own})


def run_of(design: Design, run_id: str, out: Path, private: bool, product: bool = False) -> Run:
    source = design.pipeline.input
    return Run(run_id.encode(), out, not private and not (source and source.public), product)


@dataclass(frozen=True)
class Bill:
    """What a run, of one product or of several, owes its ledger if it has one."""

    terms: ledger.Terms | None
    statement: Statement
    parts: Sequence[ledger.Part]

    @staticmethod
    def of(releases: Sequence[Release], runs: Sequence[Run]) -> "Bill":
        """For releases that are about to be drawn together, each by its run."""
        statement = whole_statement(releases) if runs[0].product else statement_of(releases[0])
        parts = [
            ledger.Part(release.design.budget, run, "household_rows" in terms)
            for release, run, terms in zip(
                releases, runs, statement.get("products", [statement]), strict=True
            )
        ]
        return Bill(releases[0].pipeline.privacy.ledger_terms, statement, parts)

    @cached_property
    def charge(self) -> ledger.Charge:
        return ledger.Charge.of_all(self.parts)

    def check(self) -> None:
        """Refuse what the ledger would refuse now. Nothing is written or reserved."""
        if self.terms:
            ledger.check(self.terms, self.charge)
            self._arrears(self.terms)

    def pay_arrears(self) -> None:
        if self.terms:
            for owed in self._arrears(self.terms):
                ledger.charge(self.terms, owed)

    def _arrears(self, terms: ledger.Terms) -> list[ledger.Charge]:
        """What the ledger is still owed for ancestors that it charged as if their rows were persons.

        Each is owed once, whichever run finds it. Raises a `UserError` if the run cannot pay them and itself.
        """
        account = ledger.read(terms.path) if self.statement["ancestors"] else None
        if not account:
            return []
        charges = {entry.charge.run_id: entry.charge for entry in account.entries}
        if self.charge.run_id in charges:  # It may have drawn already, so it must be able to finish.
            return []
        # Folders are renamed, so an ancestor is known by its budget. A chance match can only overcharge.
        budgets = {(charge.rho, charge.epsilon is None) for charge in charges.values()}
        owed = [
            _arrear(each, self.statement, account.unit)
            for each in self.statement["ancestors"]
            if "household_rows" in each and (Fraction(each["exact"]["rho"]), each["delta"] > 0) in budgets
        ]
        unpaid = [each for each in owed if each and each.run_id not in charges]
        total = account.spent + sum(each.cost(account.unit) for each in (self.charge, *unpaid))
        if unpaid and total > account.limit:
            raise UserError(
                f"privacy.ledger.limit: this run would bring {terms.path} to {account.unit} {figure(total)}, "
                f"past its limit of {figure(account.limit)}. That includes more for {unpaid[0].release}: one "
                "person who moves changes two households, but it was charged for one row. Nothing was spent"
            )
        return unpaid


def _arrear(ancestor: Statement, ours: Statement, unit: ledger.Unit) -> ledger.Charge | None:
    """The difference between what an ancestor costs a person and what it was charged."""
    cost, exact = cost_to(ancestor, ours), {name: Fraction(x) for name, x in ancestor["exact"].items()}
    if unit == "epsilon":
        rho, epsilon = (cost - exact["epsilon"]) ** 2 / 2, cost - exact["epsilon"]
    else:
        rho, epsilon = (cost if exact["delta"] else cost**2 / 2) - exact["rho"], None
    if rho <= 0 or (epsilon is not None and epsilon <= 0):
        return None
    name = f"{ancestor['name']}, whose rows are households"
    return ledger.Charge(f"{name} {ancestor['manifest_sha256']}", name, rho, epsilon, ours["neighbours"])


def _line_of(source: Release, of_households: bool) -> list[Statement]:
    """A source and its ancestors. If its rows turn out to be households, so may those that it rests on."""
    names = {"name": source.folder.resolve().name, "manifest_sha256": source.identity}
    line = [names | own_terms(source.design.budget), *_ancestors_of(source)]
    return list(map(_as_households, line)) if of_households and line[0]["record"] == "person" else line


def _as_households(ancestor: Statement) -> Statement:
    """One that made the join, or that hides a whole household, has allowed for it already."""
    joined = ancestor.get("record", "person") != "person" or "max_persons" in ancestor
    return ancestor if joined or ancestor.get("protect") != "person" else ancestor | {"household_rows": True}


def _ancestors_of(release: Release) -> list[Statement]:
    """What an older release does not record of a source is known if the source's folder lies alongside.

    Without the folder, a source of households is taken to have made no join, which can only overstate.
    """
    privacy, households = release.manifest["privacy"], household_sources(release.pipeline)
    stored: list[Statement] = privacy.get("ancestors", [])
    if "record" in privacy:
        return stored
    found = []
    for number, borrowed in enumerate(release.design.rules.borrowed):
        tie = release.manifest["ties"][number]
        name, identity = borrowed.release.name, tie["manifest_sha256"]
        source = release.source(number)
        if source and source.folder.name == name:  # Under another name it could be counted twice.
            found += _line_of(source, borrowed.release in households)
        elif not stored:  # Format 1 keeps only a source's name, hash and budget.
            found.append({"name": name, "manifest_sha256": identity, "exact": tie["privacy"]})
        elif borrowed.release in households:
            stored = list(map(_as_households, stored))
    known = {each["manifest_sha256"]: each for each in _distinct(found)}
    amended = [each | known.get(each["manifest_sha256"], {}) | {"name": each["name"]} for each in stored]
    return amended or _distinct(found)


def _distinct(ancestors: Iterable[Statement]) -> list[Statement]:
    """Each once, with all that any route says of it.

    Two small releases can draw the same noise by chance, so the hash alone does not show one release.
    """
    merged: dict[tuple[str, str], Statement] = {}
    for each in ancestors:
        merged.setdefault((each["name"], each["manifest_sha256"]), {}).update(each)
    return list(merged.values())
