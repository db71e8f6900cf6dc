"""Several products in one file. Each becomes an ordinary pipeline, with its share of the one budget.

A product of persons needs some things of an earlier one of households, so that any draw can be tied to. The
households measure each tied count of members, meet an exact population, and hold no household that the
persons' cells could not fill. Then each household can be given members, and so can each area.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import compress, product
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import ConfigDict, Field, model_validator

from topdown.common.arrays import Bools
from topdown.common.errors import UserError, unknown
from topdown.pipeline.budget import allocate, guarantee_of
from topdown.pipeline.constraints import Constraint, MemberCount, Tie
from topdown.pipeline.default_queries import with_default_queries
from topdown.pipeline.document import Document, with_frames
from topdown.pipeline.households import (
    attribute_columns,
    contribution_of,
    head_columns,
    household_sources,
    members_counted,
    with_joined,
    with_zeros,
)
from topdown.pipeline.model import Pipeline, PipelineSource, open_document
from topdown.pipeline.rules import Core
from topdown.postprocess.deal.zeros import Zero, Zeros
from topdown.privacy.statement import cost_to, own_terms
from topdown.reading.fields import FileName, KeyProblem, Positive, Section, Where, boxes, repeated
from topdown.reading.sources import Choice

PLAIN = ""
"""The name of the one product of a file that has no `products`. So `out / name` is always a release."""
_SHARED = ("version", "geography", "privacy")
_MOST_PRODUCTS = 50
_MEMBERS_SHARE = Fraction(1, 8)
"""Of the households' budget for counts, for each tied count. It is about that of one more table."""
_MOST_MEMBERS_SHARE = Fraction(1, 3)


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
        completed = _with_needs({out / name: each for name, each in pipelines.items()})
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


def _with_needs(pipelines: Mapping[Path, Pipeline]) -> dict[Path, Pipeline]:
    """The products, by their releases' folders, with what each needs of the earlier ones written in."""
    done = dict(pipelines)
    for folder, later in pipelines.items():
        for source in dict.fromkeys(tie.release for tie in later.ties if tie.release in done):
            earlier = done[source]
            ties = [_completed(tie, later, earlier) if tie.release == source else tie for tie in later.ties]
            later = done[folder] = with_default_queries(later.replacing(ties=tuple(ties)))
            own = [tie for tie in ties if tie.release == source and tie.persons]
            if derived := [tie for tie in own if members_counted(earlier, str(tie.persons)) is not None]:
                done[source] = _asked(earlier, later, derived)
    return done


def _completed(tie: Tie, later: Pipeline, earlier: Pipeline) -> Tie:
    """The tie with the cells that its count speaks of, and with "at least" for a top code."""
    declared = earlier.variables.get(tie.persons or "")
    if not (tie.persons and declared):
        return tie
    among, chosen = tie.among, later.input.where if later.input else {}
    for column, choice in ({} if among else members_counted(earlier, tie.persons) or {}).items():
        if chosen.get(column) != choice:  # Otherwise all the later records meet it.
            among = among | _cells_chosen(later, tie.persons, column, choice)
    cap = later.joined and later.joined.max_persons
    within_cap = not among and declared.top_code and cap and cap <= declared.numbers[-1]
    uncertain = (declared.top_code and not within_cap) or (among and later.privacy.protect == "household")
    return tie.replacing(among=among, at_least=tie.at_least or bool(uncertain))


def _cells_chosen(later: Pipeline, count: str, column: str, choice: Choice) -> Where:
    """The values of an attribute that the choice takes in, if it divides none of them."""
    for name in (name for name, own in attribute_columns(later).items() if own == column):
        attribute = later.attributes[name]
        chosen = np.isin(list(map(str, attribute.values)), choice.texts)
        if choice.ends:
            low, after = choice.ends[0], choice.ends[1] + 1
            ends, least = np.array([low, after]), attribute.numbers
            chosen[: len(least)] = (low <= least) & (least < after)
            divided = [end for end in ends[attribute.positions(ends) >= 0] if end not in least]
            # A range such as 65 to 120 is meant to take in all of the last band.
            if any(end == low or end < least[-1] or not chosen[len(least) - 1] for end in divided):
                continue
        if values := tuple(compress(attribute.values, chosen != choice.negated)):
            return {name: values}
    raise UserError(
        f"ties: {count} counts members by {column}, but no attribute of the persons sets them apart. "
        "Add one, or say which cells they are with the tie's among"
    )


def _asked(earlier: Pipeline, later: Pipeline, ties: Sequence[Tie]) -> Pipeline:
    whole = [tie for tie in ties if not tie.where]
    of_all = next((tie for tie in whole if not tie.among), None)
    counts, left = dict(earlier.member_counts), earlier.share_of_counts
    share = left * min(_MEMBERS_SHARE, _MOST_MEMBERS_SHARE / len(ties))
    hides_household = later.privacy.protect == "household"
    exact = next((level for level in reversed(later.levels) if later.invariants.get(level)), None)
    if exact and whole and not of_all:
        raise UserError(
            f"ties: the households' {whole[0].persons} could pass an exact number of persons. Tie all "
            "members too, as with persons: size, or drop the invariants"
        )
    for tie in whole:
        level = exact if tie is of_all else None
        counts[str(tie.persons)] = MemberCount(
            # A whole household moves the count nearly as far as it moves the tables' own sum.
            share=Fraction(0) if hides_household or level == earlier.levels[-1] else share,
            exact=level,
            cap=later.joined.max_persons if later.joined and hides_household else None,
            by=tuple(name for name in tie.by if name != tie.persons and name in earlier.variables),
            head=tuple(sorted(head_columns(later))),
        )
    impossible = _impossible(earlier, later, of_all, [tie for tie in whole if tie.among]) if of_all else ()
    return with_default_queries(with_joined(with_zeros(earlier, impossible).replacing(member_counts=counts)))


def _impossible(earlier: Pipeline, later: Pipeline, of_all: Tie, of_some: Sequence[Tie]) -> Iterator[Where]:
    """The households that no persons could fill, such as those with more children than members."""
    schema, theirs = later.cells, earlier.cells
    by = [name for name in of_all.by if name in earlier.variables]
    core = Core.holding(schema, [schema.margin(by)], [of_all.head or {}, *(tie.among for tie in of_some)])
    empty = [each.where for each in later.constraints if each.is_structural_zero]
    allowed = Zeros(tuple(Zero("a zero", schema.chosen(where)) for where in empty), core.classes).allowed
    is_head = core.select(of_all.head or {})
    groups = core.restrict(schema.margin(by)).index
    kinds = np.array([core.select(tie.among) for tie in of_some], int).reshape(len(of_some), len(groups)).T
    size, *counts = (theirs.axis(str(tie.persons)) for tie in (of_all, *of_some))
    for axis in size, *counts:
        if not all(isinstance(value, int) and value >= 0 for value in axis.values):
            raise UserError(f"ties: the values of {axis.name} must all be whole numbers, and none negative")
    for name in by:
        if set(schema.axis(name).values) != set(theirs.axis(name).values):
            raise UserError(f"ties: {name} must have the same values in both products")
    top_coded = {name for name, each in earlier.attributes.items() if each.top_code}
    tops = [max(map(int, axis.values)) + (axis.name not in top_coded) for axis in counts]
    axes = [*(schema.axis(name) for name in by), *([size] * (size.name not in by)), *counts]
    largest, bad = max(map(int, size.values)), np.zeros([len(axis.values) for axis in axes], bool)
    for group, keys in enumerate(np.ndindex(bad.shape[: len(by)])):
        own = allowed & (groups == group)
        first, others = (kinds[own & is_head], kinds[own & ~is_head]) if of_all.head else (kinds[own],) * 2
        possible = _possible_counts(first, others, tops, largest + sum(tops))
        for rest in np.ndindex(bad.shape[len(by) :]):
            values = {axis.name: axis.values[k] for axis, k in zip(axes, keys + rest, strict=True)}
            members, wanted = int(values[size.name]), tuple(int(values[axis.name]) for axis in counts)
            bad[keys + rest] = wanted not in possible[members]
            if size.name in top_coded and members == largest:
                fitting = [wanted in each for each in possible[members:]]
                if any(fitting) and not all(fitting):
                    found = " and ".join(f"{axis.name} {values[axis.name]}" for axis in counts)
                    raise UserError(
                        f"ties: a household with {found} cannot have every {size.name} from {largest} up, so "
                        f"the ties cannot be guaranteed together. Raise the top code of {size.name}, or "
                        "tie fewer counts"
                    )
    return boxes(bad, axes)


def _possible_counts(
    first: Bools, others: Bools, tops: Sequence[int], most: int
) -> list[set[tuple[int, ...]]]:
    """For each number of members up to `most`, the derived counts that they can have, cut at `tops`.

    A row of `first` says which counts the head may add to, and one of `others` does so for the rest.
    """
    possible = [set(), set(map(tuple, first.tolist()))]
    further = set(map(tuple, others.tolist()))
    while len(possible) <= most:
        sums = (np.minimum(np.add(*pair), tops) for pair in product(possible[-1], further))
        possible.append({tuple(each.tolist()) for each in sums})
    return possible
