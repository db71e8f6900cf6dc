"""Several products in one file. Each becomes an ordinary pipeline, with its share of the one budget."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import ConfigDict, Field, model_validator

from topdown.common.errors import UserError, unknown
from topdown.pipeline.budget import allocate, guarantee_of
from topdown.pipeline.constraints import Constraint, Tie
from topdown.pipeline.document import Document, with_frames
from topdown.pipeline.households import contribution_of, household_sources
from topdown.pipeline.model import Pipeline, PipelineSource, open_document
from topdown.pipeline.needs import with_needs
from topdown.privacy.statement import cost_to, own_terms
from topdown.reading.fields import FileName, KeyProblem, Positive, Section, repeated

PLAIN = ""
"""The name of the one product of a file that has no `products`. So `out / name` is always a release."""
_SHARED = ("version", "geography", "privacy")
_MOST_PRODUCTS = 50


class _Entry(Section):
    """The keys that a product has beside a pipeline's."""

    model_config = ConfigDict(extra="ignore")
    share: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in _SHARED:
            if isinstance(given, dict) and key in given:
                raise KeyProblem("stands once, for all products. A product may have a share and a split", key)
        return given


class _Outline(Section):
    version: Any = None
    geography: Any = None
    privacy: Any = None
    products: dict[FileName, _Entry] = Field(min_length=1, max_length=_MOST_PRODUCTS)

    @model_validator(mode="after")
    def _shareable(self) -> Self:
        if name := repeated(name.casefold() for name in self.products):
            raise KeyProblem(f"two are called {name!r}, and would share a folder", "products")
        shares = [each.share for each in self.products.values() if each.share]
        if (sum(shares) != 1) if len(shares) == len(self.products) else (sum(shares) >= 1):
            problem = f"the shares sum to {sum(shares)}. With any that are left out, they must sum to 1"
            raise KeyProblem(problem, "products")
        return self


@dataclass(frozen=True)
class Products:
    """A file's pipelines by name, in order. Each has the whole budget until it is given its share."""

    pipelines: Mapping[str, Pipeline]
    out: Path
    """A tie to an earlier product is one to the release `out / name`."""
    declared_shares: Mapping[str, Fraction]

    @property
    def plain(self) -> bool:
        return PLAIN in self.pipelines

    @property
    def shares(self) -> dict[str, Fraction]:
        """The products with no share of their own divide the rest by the weights of their tables.

        That minimises the weighted product of the tables' errors, as each falls with a power of its budget.
        """
        given = self.declared_shares
        free = {name: _weight(each) for name, each in self.pipelines.items() if name not in given}
        left = Fraction(1) - sum(given.values())
        return {name: given.get(name) or left * free[name] / sum(free.values()) for name in self.pipelines}

    def with_shares(self, shares: Mapping[str, Fraction]) -> dict[str, Pipeline]:
        """The pipelines, each of which costs a person its share of the budget."""
        if self.plain:
            return dict(self.pipelines)
        pipelines, of_households = {}, self._of_households()
        for name, pipeline in self.pipelines.items():
            part = shares[name] / (_dearness(pipeline) if self.out / name in of_households else 1)
            rho, epsilon, delta = guarantee_of(pipeline.privacy)
            amounts = {"rho": rho * part, "epsilon": None} if delta else {"epsilon": epsilon * part}
            pipelines[name] = pipeline.replacing(privacy=pipeline.privacy.replacing(**amounts))
        return pipelines

    def _of_households(self) -> set[Path]:
        """As `release.guarantee` finds them: what a table of households rests on may be of households too."""
        found: set[Path] = set()
        for name, pipeline in reversed(list(self.pipelines.items())):
            found |= household_sources(pipeline)
            if self.out / name in found and contribution_of(pipeline).record == "person":
                found |= {tie.release for tie in pipeline.ties}
                found |= {bound.release for bound in pipeline.bounds if bound.release}
        return found


def _weight(pipeline: Pipeline) -> Fraction:
    """Where no tables are declared, the queries stand for them."""
    return Fraction(sum(table.weight or 1 for table in pipeline.tables.values()) or len(pipeline.queries))


def _dearness(pipeline: Pipeline) -> Fraction:
    """How many times its own budget a product costs a person, if its rows turn out to be households."""
    if pipeline.joined or pipeline.privacy.protect == "household":
        return Fraction(1)
    budget = allocate(pipeline)
    terms = own_terms(budget)
    return cost_to(terms | {"household_rows": True}, terms) / budget.whole


def giving_way(pipeline: Pipeline) -> Iterator[Pipeline]:
    """The pipeline; then without each rule that borrows, in turn and from the last; then without any."""
    bounds = [each for each in pipeline.constraints if any(b and b.release for b in (each.min, each.max))]
    borrowing = [*pipeline.ties, *bounds]
    yield pipeline
    for dropped in *([each] for each in reversed(borrowing)), borrowing:
        ties = tuple(each for each in pipeline.ties if each not in dropped)
        constraints = tuple(each for each in pipeline.constraints if each not in dropped)
        yield pipeline.replacing(ties=ties, constraints=constraints)


def load_products(
    source: PipelineSource,
    out: Path,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
) -> Products:
    """Read and validate a file. `out` is absolute.

    An override of `products.NAME.KEY` changes that product, and one of any other key changes every product.
    """
    document, changes = open_document(source), with_frames(overrides, input, geography)
    if "products" not in document.content:
        return Products({PLAIN: document.changed(changes).validate(Pipeline)}, out, {PLAIN: Fraction(1)})
    of_outline = {key: value for key, value in changes.items() if _changes_outline(key)}
    document = document.changed(of_outline)
    entries = document.validate(_Outline).products
    for key in changes.keys() - of_outline.keys():
        if key.startswith("products.") and (name := key.split(".")[1]) not in entries:
            raise UserError(f"cannot set {key}: {unknown('product', name, entries)}")
    parts: dict[str, Document] = {}
    for name in entries:
        own = {_key_in(name, key): value for key, value in changes.items() if key not in of_outline}
        if own.get("input", True) is None:  # How the input was joined still says what other products need.
            del own["input"]
            own |= {"input.path": None, "input.public": None}
        part = _part(document, name).changed({key: value for key, value in own.items() if key})
        with about(name):
            parts[name] = part.changed(_as_releases(part.content, {each: out / each for each in parts}))
    shares = {name: each.share for name, each in entries.items() if each.share}
    return Products(_validated(parts, out), out, shares)


def _validated(parts: Mapping[str, Document], out: Path) -> dict[str, Pipeline]:
    """The pipelines. Each also obeys what the constraints of later ones mean for the counts that they tie."""
    pipelines = {}
    for name, part in parts.items():
        with about(name):
            pipelines[name] = part.validate(Pipeline)
    for name, part in reversed(list(parts.items())):
        folder = out / name
        ties = [(later, tie) for later in pipelines.values() for tie in later.ties if tie.release == folder]
        with about(name):
            if implied := [each for later, tie in ties for each in _implied(later, tie, pipelines[name])]:
                constraints = [*(part.content.get("constraints") or ()), *implied]
                pipelines[name] = part.changed({"constraints": constraints}).validate(Pipeline)
    try:
        completed = with_needs({out / name: each for name, each in pipelines.items()})
    except KeyProblem as problem:  # It is in a key that a tie implies, and so has no line.
        raise UserError(f"ties: {problem.keys[-1]}: {problem}") from None
    return {name: completed[out / name] for name in pipelines}


def _implied(later: Pipeline, tie: Tie, earlier: Pipeline) -> Iterator[Constraint]:
    """A max holds of the tied counts that lie within its cells, and a min of those that meet them."""
    if not set(later.populated) <= set(earlier.populated):
        raise UserError("a product that is tied to it has the invariant populated, so give it that too")
    schema, names = later.cells, earlier.variables.keys() - tie.where
    axes = {axis.attribute: axis for axis in schema.margin(tie.by).axes if axis.name in names}
    for each in later.constraints[: -1 if later.populated else None]:
        chosen = schema.chosen(each.where)
        within, meeting = dict(tie.where), dict(tie.where)
        for attribute in sorted(chosen.keys() & axes.keys()):
            axis, codes = axes[attribute], np.array(axes[attribute].codes)
            met, passed = set(codes[chosen[attribute]]), set(codes[~chosen[attribute]])
            within[axis.name] = tuple(axis.values[code] for code in sorted(met - passed))
            meeting[axis.name] = tuple(axis.values[code] for code in sorted(met))
        # Unless it has a head, a record of the earlier product may stand for any number, or for none.
        is_capped = (tie.head or not tie.persons) and chosen.keys() <= axes.keys() and all(within.values())
        for side, where, holds in ("max", within, is_capped), ("min", meeting, not (tie.head or tie.persons)):
            bound = getattr(each, side)
            known = any(own.where == where and getattr(own, side) == bound for own in earlier.constraints)
            if holds and bound and not bound.release and not known:
                yield Constraint(where=where, **{side: bound})


@contextmanager
def about(name: str) -> Iterator[None]:
    """Say which product a refusal in the block is about."""
    try:
        yield
    except UserError as error:
        if name == PLAIN:
            raise
        raise UserError(f"product {name}: {error}") from None


def _changes_outline(key: str) -> bool:
    first, *rest = key.split(".")
    return first == "products" and rest[1:] in ([], ["share"])


def _key_in(name: str, key: str) -> str | None:
    """What an override's key is in a product's own pipeline, if it concerns that product."""
    if not key.startswith("products."):
        if key.partition(".")[0] in ("share", "split"):
            raise UserError(f"cannot set {key}: give it as products.NAME.{key}")
        return key
    _, product, rest = key.split(".", 2)
    if rest.partition(".")[0] in _SHARED:
        raise UserError(f"cannot set {key}: that section stands once, for all products. Set {rest}")
    if product != name:
        return None
    return f"privacy.{rest}" if rest.partition(".")[0] == "split" else rest


def _part(document: Document, name: str) -> Document:
    """A product as a pipeline of its own, whose errors name their line in the whole file."""
    own = {key: value for key, value in document.content["products"][name].items() if key != "share"}
    split = own.pop("split", None)
    shared = {key: value for key, value in document.content.items() if key != "products"}
    part = replace(document, content=shared | own)
    if split is not None:
        part = part.changed({"privacy.split": split})
    lines = dict(part.lines)
    for keys, line in document.lines.items():
        if keys[:2] == ("products", name):
            lines[("privacy", *keys[2:]) if keys[2:3] == ("split",) else keys[2:]] = line
    return replace(part, lines=lines)


def _as_releases(content: Mapping[str, Any], earlier: Mapping[str, Path]) -> dict[str, Any]:
    """The overrides by which each tie or bound that names a `product` names its release instead."""

    def numbered(section: str) -> dict[str, Any]:
        listed = content.get(section)
        entries = listed if isinstance(listed, list | tuple) else []
        return {f"{section}.{k}": each for k, each in enumerate(entries) if isinstance(each, Mapping)}

    places = numbered("ties")
    for key, constraint in numbered("constraints").items():
        places |= {f"{key}.{side}": constraint.get(side) for side in ("min", "max")}
    overrides: dict[str, Any] = {}
    for key, each in places.items():
        if isinstance(each, Mapping) and "product" in each:
            if (name := str(each["product"])) not in earlier:
                raise UserError(f"{key}.product: {unknown('earlier product', name, earlier)}")
            if "release" in each:
                raise UserError(f"{key}: give product or release, not both")
            overrides |= {f"{key}.product": None, f"{key}.release": earlier[name]}
    return overrides
