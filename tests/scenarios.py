"""Small made-up censuses and the pipelines that publish them, drawn from a seed.

A scenario has one of the `FORMS`, which says what its products count and how they are linked, and some of the
`OPTIONS`, which change the products' pipelines. To cover a new feature, add a function to either.

Wards differ sharply from each other, and attributes go together, so a figure that was guessed is far off.
Every rule holds in the records, so the right value of a figure is always the plain count.
"""

import zlib
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

LEVELS = ["region", "district", "ward"]
GEOGRAPHIES = [*LEVELS, "seat"]
LARGEST_HOUSEHOLD = 4
VALUES = {
    "sex": ["f", "m"],
    "age": list(range(6)),
    "job": ["none", "part", "full"],
    "role": ["head", "other"],
    "tenure": ["own", "rent"],
    "size": list(range(1, LARGEST_HOUSEHOLD + 1)),
    "trade": list(range(40)),
    "origin": list(range(70)),
}
STAGES = {"young": [0, 1], "middle": [2, 3], "old": [4, 5]}
HEADS = {"role": ["head"]}


@dataclass
class Product:
    """`records` has a row for each thing counted, and a column for each geography, attribute and recode."""

    name: str
    records: pd.DataFrame
    pipeline: dict
    files: dict[str, pd.DataFrame]
    dealt: bool = False
    refusable: bool = False
    """Whether the pipeline asks for something that may rightly be refused."""
    listed_cells: pd.DataFrame | None = None
    """The cells of a grid, each of which is listed in every ward."""


@dataclass
class Scenario:
    features: list[str]
    areas: pd.DataFrame
    products: list[Product]


@dataclass
class Census:
    rng: np.random.Generator
    areas: pd.DataFrame = field(init=False)
    homes: pd.DataFrame = field(init=False)
    persons: pd.DataFrame = field(init=False)

    def __post_init__(self):
        self.areas = self._draw_areas()
        empty = self.rng.integers(len(self.areas))
        wards = [self._draw_ward(ward) for ward in self.areas.ward.drop(empty)]
        self.persons = pd.concat(wards, ignore_index=True).merge(self.areas)
        self.homes = self.persons[self.persons.role == "head"]

    def _draw_areas(self):
        rows = [
            (f"R{region}", f"D{region}{district}", f"W{region}{district}{ward}")
            for region in range(self.rng.integers(1, 3))
            for district in range(2)
            for ward in range(self.rng.integers(1 if district else 3, 4))
        ]
        seats = [f"S{number % 2}" for number in range(len(rows))]
        return pd.DataFrame(rows, columns=LEVELS).assign(seat=seats)

    def _draw_ward(self, ward):
        rng = self.rng
        sizes = self._lopsided(VALUES["size"], rng.integers(25, 70))
        home = np.repeat(np.arange(len(sizes)), sizes)
        age = self._lopsided(VALUES["age"], len(home))
        columns = {
            "ward": ward,
            "home": [f"{ward}-{number}" for number in home],
            "size": sizes[home],
            "tenure": np.where((sizes > 2) ^ (rng.random(len(sizes)) < 0.1), "own", "rent")[home],
            "role": np.where(np.diff(home, prepend=-1), "head", "other"),
            "age": age,
            "stage": [stage for each in age for stage, ages in STAGES.items() if each in ages],
            "job": np.where(age < 2, "none", self._lopsided(VALUES["job"], len(home))),
            "pay": rng.integers(-5, 15, len(home)) + 5 * age,
        }
        others = {name: self._lopsided(VALUES[name], len(home)) for name in ("sex", "trade", "origin")}
        return pd.DataFrame(columns | others)

    def _lopsided(self, values, count):
        return self.rng.choice(values, count, p=self.rng.dirichlet(np.full(len(values), 1 / len(values))))

    def product(self, name, attributes, records=None, **sections):
        """Its input is one file of `records`, by default the persons."""
        records = self.persons if records is None else records
        pipeline = {
            "input": {"path": "records.csv", "area": "ward"},
            "geography": {
                "path": "areas.csv",
                "area": "ward",
                "levels": {level: {"column": level} for level in LEVELS},
                "overlays": ["seat"],
            },
            "attributes": {each: VALUES[each] for each in attributes},
            "tables": {"first": {"by": attributes[:2]}, "last": {"by": attributes[-1:]}},
            "privacy": {},
        }
        if "age" in attributes:
            pipeline["recodes"] = {"stage": {"of": "age", "groups": STAGES}}
            pipeline["tables"]["adults"] = {
                "by": attributes[:1],
                "where": {"stage": ["middle", "old"]},
                "geographies": [str(self.rng.choice(GEOGRAPHIES))],
            }
        return Product(name, records, pipeline | sections, {"records.csv": records})

    def joined(self, name, attributes, records, source, **sections):
        """Its input is a file of homes and a file of persons, which topdown joins."""
        product = self.product(name, attributes, records, **sections)
        product.pipeline["input"] = source | {"area": "ward", "derive": {"size": {"members": {}}}}
        product.files = {
            "homes.csv": self.homes[["home", "ward", "tenure", "pay"]],
            "persons.csv": self.persons.drop(columns=[*GEOGRAPHIES, "tenure", "size"]),
        }
        return product

    def households(self):
        source = {"path": "homes.csv", "members": {"path": "persons.csv", "key": "home"}}
        product = self.joined("homes", ["size", "tenure"], self.homes, source)
        product.files["persons.csv"] = product.files["persons.csv"].drop(columns="pay")
        return product

    def members(self, **sections):
        homes = {"path": "homes.csv", "key": "home", "max_persons": LARGEST_HOUSEHOLD}
        source = {"path": "persons.csv", "households": homes}
        product = self.joined("members", ["sex", "role", "size", "tenure"], self.persons, source, **sections)
        product.files["homes.csv"] = product.files["homes.csv"].drop(columns="pay")
        return product


def persons(census):
    return [census.product("persons", ["sex", "age", "role", "job"])]


def joined_households(census):
    return [census.households()]


def joined_persons(census):
    return [census.members()]


def _tied(census, tie, records=None):
    first = census.product("first", ["sex", "age", "role"])
    ties = [{"release": "../first/release", **tie}]
    return [first, census.product("second", ["sex", "job", "age", "role"], records, ties=ties)]


def tie_by_total(census):
    return _tied(census, {"by": []})


def tie_by_margin(census):
    return _tied(census, {"by": ["sex", "stage"]})


def tie_with_where(census):
    older = census.persons[census.persons.stage != "young"]
    return _tied(census, {"by": ["sex"], "where": {"stage": ["middle", "old"]}}, older)


def tie_to_unmeasured(census):
    first, second = _tied(census, {"by": ["sex"]})
    first.pipeline["tables"] = {"sexes": {"by": ["sex"], "geographies": ["region"]}}
    second.refusable = True
    return [first, second]


def _tied_to_homes(census, tie):
    return [census.households(), census.members(ties=[{"release": "../homes/release", **tie}])]


def tie_by_head(census):
    return _tied_to_homes(census, {"by": ["tenure"], "head": HEADS})


def tie_by_persons(census):
    return _tied_to_homes(census, {"by": ["size", "tenure"], "persons": "size"})


def tie_by_persons_and_head(census):
    return _tied_to_homes(census, {"by": ["size", "tenure"], "persons": "size", "head": HEADS})


def tie_of_some_members(census):
    """Two products of one file, with an exact population. The second tie cuts across the first."""
    homes, members = tie_by_persons_and_head(census)
    women = census.persons[census.persons.sex == "f"].groupby("home").size()
    homes.records = homes.records.assign(women=homes.records.home.map(women).fillna(0).astype(int))
    homes.pipeline["attributes"]["women"] = list(range(LARGEST_HOUSEHOLD + 1))
    homes.pipeline["input"]["derive"]["women"] = {"members": {"sex": ["f"]}}
    tie = {"release": "../homes/release", "by": [], "persons": "women", "among": {"sex": ["f"]}}
    members.pipeline["ties"].append(tie)
    members.pipeline["invariants"] = {str(census.rng.choice(LEVELS)): ["total"]}
    for product in homes, members:
        product.pipeline["share"] = "1/2"
    return [homes, members]


def _members_may_be_refused(scenario):
    """Exact members cannot be guaranteed beside `if_any`, other levels' invariants, or a cut of theirs."""
    homes, members = (set(product.pipeline.get("invariants", ())) for product in scenario.products)
    conflicting = {"if_any", "align", "cuts"} if "district" in members else {"if_any"}
    return bool(homes - members or conflicting & set(scenario.features))


def borrowed_bounds(census):
    homes = {"release": "../homes/release"}
    bounds = [{"min": homes, "max": homes | {"times": LARGEST_HOUSEHOLD}}]
    return [census.households(), census.product("persons", ["sex", "age", "role"], constraints=bounds)]


def bound_by_unmeasured(census):
    first = census.product(
        "first", ["sex", "role"], tables={"all": {"by": ["sex"], "geographies": ["region"]}}
    )
    women = {"where": {"sex": ["f"]}}
    bounds = [women | {"min": women | {"release": "../first/release"}}]
    second = census.product("second", ["sex", "job", "role"], constraints=bounds)
    second.refusable = True
    return [first, second]


def estimator(rng, products):
    for product in products:
        product.pipeline["postprocess"] = {"estimator": str(rng.choice(["classic", "bayes"]))}


def protected_households(rng, products):
    if all("derive" in product.pipeline["input"] for product in products):
        for product in products:
            product.pipeline["privacy"]["protect"] = "household"


def dealing(rng, products):
    """Two more attributes make too many cells for the dense method."""
    product = products[-1]
    if "role" in product.pipeline["attributes"]:
        product.dealt = True
        for name in "trade", "origin":
            product.pipeline["attributes"][name] = VALUES[name]
            product.pipeline["tables"][name] = {"by": [name], "geographies": ["district"]}


def code_tree(rng, products):
    """Jobs come from a ragged tree. A table is by its level, and one by a recode of that."""
    for product in products:
        pipeline = product.pipeline
        if "job" in pipeline["attributes"]:
            product.files["jobs.csv"] = pd.DataFrame({"job": VALUES["job"], "active": [None, "paid", "paid"]})
            pipeline["attributes"]["job"] = {"path": "jobs.csv", "levels": ["active"]}
            busy = {"of": "active", "groups": {"no": ["none"], "yes": ["paid"]}}
            pipeline["recodes"] = pipeline.get("recodes", {}) | {"busy": busy}
            paid = product.records.job != "none"
            columns = {"active": np.where(paid, "paid", "none"), "busy": np.where(paid, "yes", "no")}
            product.records = product.records.assign(**columns)
            pipeline["tables"]["work"] = {"by": ["sex", str(rng.choice(list(columns)))]}


def own_split(rng, products):
    """The wards measure every table. A level above them measures some, or nothing."""
    for product in products:
        if product is products[-1] or not products[-1].refusable:
            tables = product.pipeline["tables"].items()
            queries = {name: [*table["by"], *table.get("where", ())] for name, table in tables}
            product.pipeline["queries"] = queries | {"total": []}
            if not product.dealt:  # The dense method is exact only if one query refines all the others.
                product.pipeline["queries"]["detail"] = list(product.pipeline["attributes"])
            choices = [0, 1, *({"weight": 1, "queries": {name: 1}} for name in ("total", "total", "last"))]
            split = {level: choices[rng.integers(len(choices))] for level in LEVELS}
            product.pipeline["privacy"]["split"] = split | {"ward": 2}


def weights(rng, products):
    for product in products:
        for table in product.pipeline["tables"].values():
            table["weight"] = str(rng.choice(["1/4", "1", "8"]))


def align(rng, products):
    for product in products:
        if rng.random() < 0.7 or product is products[-1]:
            product.pipeline["geography"]["align"] = ["seat"]


def cuts(rng, products):
    """Each product has a layout of its own. The regions' cuts scatter a district's pieces."""
    region, district = ({"level": level, "along": ["seat"]} for level in LEVELS[:2])
    further = {"further": True}
    for product in products:
        pipeline, layouts = product.pipeline, [[district]]
        if "split" not in pipeline["privacy"]:
            layouts.append([district | further])
            if "sums" not in pipeline:
                layouts += [[region | further, district]] * 2
        if "align" not in pipeline["geography"] and not products[-1].refusable:
            pipeline["geography"]["cuts"] = layouts[rng.integers(len(layouts))]


def if_any(rng, products):
    """A tie by `head` alone fixes the heads, so no record could become one."""
    for product in products:
        heads_alone = any("head" in tie and "persons" not in tie for tie in product.pipeline.get("ties", ()))
        if "role" in product.pipeline["attributes"] and not heads_alone:
            heads = product.records[product.records.role == "head"]
            if set(heads.ward) == set(product.records.ward):
                rule = {"if_any": {"role": ["other"]}, "then_some": HEADS}
                product.pipeline.setdefault("constraints", []).append(rule)


def structural_zero(rng, products):
    for product in products:
        if {"age", "job"} <= set(product.pipeline["attributes"]):
            rule = {"where": {"stage": ["young"], "job": ["part", "full"]}, "max": 0}
            product.pipeline.setdefault("constraints", []).append(rule)


def invariant(rng, products):
    """A later product's total is decided by the first, so it cannot be exact by itself."""
    products[0].pipeline["invariants"] = {str(rng.choice(["region", "ward"])): ["total"]}


def sums(rng, products):
    pipeline = products[-1].pipeline
    by, level = pipeline["tables"]["last"]["by"], str(rng.choice(LEVELS))
    pipeline["sums"] = {"pay": {"from": 0, "to": 30, "by": by, "levels": [level], "share": "1/4"}}


def grid(rng, products):
    """Homes lie in two of three listed cells, which all wards share. Which are populated may be exact."""
    if any("align" in product.pipeline["geography"] for product in products):
        return
    cells = [f"CRS3035RES1000mN0E{east}" for east in (0, 1000, 2000)]

    def placed(rows):
        east = rows.home.map(lambda home: zlib.crc32(home.encode()) % 2000)
        return rows.assign(x=east, y=999.5, km1=[cells[each // 1000] for each in east])

    for product in products:
        pipeline, product.records = product.pipeline, placed(product.records)
        product.files = {
            name: placed(rows) if "home" in rows else rows for name, rows in product.files.items()
        }
        product.listed_cells = pd.DataFrame({"cell": cells})
        pipeline["input"]["coordinates"] = ["x", "y"]
        pipeline["geography"] |= {"cell": "cell", "grids": {"km1": 1000}}
        if table := pipeline["tables"].get("first"):
            table["geographies"] = [*GEOGRAPHIES, "km1"]
        if split := pipeline["privacy"].get("split"):
            split["ward_km1"] = 2
    if rng.random() < 0.6:
        products[0].pipeline.setdefault("invariants", {})["km1"] = ["populated"]


def one_file(rng, products):
    """Products that have the same geography and terms become the `products` of one file."""
    shared = {
        repr([each.pipeline["geography"], each.pipeline["privacy"].get("protect")]) for each in products
    }
    if len(products) > 1 and len(shared) == 1 and not products[-1].refusable:
        for product in products:
            product.pipeline["share"] = f"1/{len(products)}"


FORMS = [
    persons,
    joined_households,
    joined_persons,
    tie_by_total,
    tie_by_margin,
    tie_with_where,
    tie_to_unmeasured,
    tie_by_head,
    tie_by_persons,
    tie_by_persons_and_head,
    tie_of_some_members,
    borrowed_bounds,
    bound_by_unmeasured,
]
OPTIONS = {
    estimator: 0.6,
    protected_households: 0.4,
    dealing: 0.25,
    code_tree: 0.5,
    own_split: 0.4,
    weights: 0.3,
    align: 0.3,
    if_any: 0.3,
    structural_zero: 0.3,
    invariant: 0.25,
    sums: 0.3,
    cuts: 0.5,
    grid: 0.45,
    one_file: 0.7,
}
"""Each with its chance, in the order in which they are applied."""


def draw_scenario(seed, without=()):
    """The forms take turns. To narrow down a failure, go `without` some options: the rest stay."""
    census, form = Census(np.random.default_rng(seed)), FORMS[seed % len(FORMS)]
    scenario = Scenario([form.__name__], census.areas, form(census))
    for option, chance in OPTIONS.items():
        rng = np.random.default_rng([seed, zlib.crc32(option.__name__.encode())])
        before = repr([product.pipeline for product in scenario.products])
        if rng.random() < chance and option.__name__ not in without:
            option(rng, scenario.products)
        if before != repr([product.pipeline for product in scenario.products]):
            scenario.features.append(option.__name__)
    if form is tie_of_some_members:  # One file is refused as a whole, at its first product.
        scenario.products[0].refusable = _members_may_be_refused(scenario)
    return scenario
