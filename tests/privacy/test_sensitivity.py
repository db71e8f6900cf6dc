"""Over all neighbouring inputs of a tiny country, the worst privacy loss is the budget: no more, no less.

The losses come from the laws' definitions and the manifest's parameters, and not from the kernel.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, logsumexp

from topdown.common.arrays import Counts
from topdown.inputs.geography import read_geography
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline
from topdown.privacy.measure import answer
from topdown.privacy.mechanisms import Median
from topdown.release.statistics import declare

AREAS = pd.DataFrame({"id": ["a1", "a2", "b1"]})
CELLS = 3
PLACES = range(len(AREAS) * CELLS)
OTHERS = [(), (0, 2, 7), (1, 1, 5, 6, 8)]
"""The places, as area x cell, of everybody else's records."""
each_size = pytest.mark.parametrize("records", [1, 2])
each_relation = pytest.mark.parametrize("neighbours", ["replace", "add-remove"])


class Country:
    def __init__(self, privacy, **sections):
        settings = {
            "geography": {"area": "id", "levels": {"tract": {"prefix": 1}, "block": {"prefix": 2}}},
            "attributes": {"age": list(range(CELLS))},
            "recodes": {"old": {"of": "age", "groups": {"no": [0, 1], "yes": [2]}}},
            "queries": {"total": [], "old": ["old"], "detailed": ["age"]},
            "privacy": privacy,
        }
        self.pipeline = load_pipeline(settings | sections, geography=AREAS)
        self.geography = read_geography(self.pipeline)
        self.manifest = declare(self.pipeline, Design.of(self.pipeline).budget)

    def table(self, places, level, axes):
        areas, cells = np.divmod(np.array(places, int), CELLS)
        ids, positions = self.geography.areas_of(level)
        truth = Counts(areas, cells, np.ones(len(areas), int)).into(positions)
        return answer([truth], len(ids), self.pipeline.cells.margin(axes))

    def neighbours(self):
        """A person holds from one record up to the limit, anywhere."""
        privacy = self.pipeline.privacy
        sizes = range(1, privacy.records_per_person + 1)
        people = [each for size in sizes for each in itertools.combinations_with_replacement(PLACES, size)]
        return (
            itertools.combinations(people, 2)
            if privacy.neighbours == "replace"
            else ((p, ()) for p in people)
        )

    def worst(self, tables, loss):
        """The largest loss between the `tables(person)` of neighbours."""
        pairs = list(self.neighbours())
        known = {person: tables(person) for person in set(itertools.chain(*pairs))}
        return max(loss(known[first], known[second]) for first, second in pairs)


@each_size
@each_relation
@pytest.mark.parametrize("unit", ["rho", "epsilon"])
def test_added_noise_spends_exactly_the_budget_on_the_worst_neighbours(unit, neighbours, records):
    split = {"tract": 2, "block": {"weight": 5, "queries": {"total": 1, "old": 0, "detailed": 3}}}
    country = Country({unit: "7/3", "neighbours": neighbours, "records_per_person": records, "split": split})
    queries = country.manifest["queries"]

    def tables(person):
        return [
            country.table(OTHERS[1] + person, q["level"], country.pipeline.queries[q["query"]])
            for q in queries
        ]

    def loss(first, second):
        shifts = [a - b for a, b in zip(first, second, strict=True)]
        sizes = [Fraction(int((d**2).sum()), 2) if unit == "rho" else int(abs(d).sum()) for d in shifts]
        return sum(size / Fraction(q["parameter"]) for size, q in zip(sizes, queries, strict=True))

    assert country.worst(tables, loss) == Fraction(7, 3)


@each_size
@each_relation
@pytest.mark.parametrize("unit", ["rho", "epsilon"])
def test_medians_spend_at_most_their_share_and_over_half_of_it(unit, neighbours, records):
    medians = {"attribute": "age", "levels": ["tract", "block"], "share": "1/5"}
    country = Country({unit: 1, "neighbours": neighbours, "records_per_person": records}, medians=medians)
    orders = np.array([1.01, 2, 8])[:, None, None]

    def laws(places):
        """The logarithms of each area's probabilities: `(areas of both levels, ages)`."""
        scores = [
            Median.scores(country.table(places, each["level"], ["age"])) * float(Fraction(each["parameter"]))
            for each in country.manifest["medians"]
        ]
        return log_softmax(-np.concatenate(scores), axis=1)

    def loss(p, q):
        if unit == "epsilon":
            return (p - q).max(axis=1).sum()
        moments = np.log(np.exp(orders * p + (1 - orders) * q).sum(axis=2, keepdims=True))
        return (moments / (orders - 1) / orders).sum(axis=1).max()

    worst = max(
        country.worst(
            lambda person, others=others: laws(others + person), lambda p, q: max(loss(p, q), loss(q, p))
        )
        for others in OTHERS
    )
    assert 1 / 10 < worst <= 1 / 5


@each_size
@pytest.mark.parametrize("mechanism", ["randomised-response", "rappor"])
def test_a_persons_reports_spend_exactly_the_budget(mechanism, records):
    country = Country(
        {"epsilon": 3, "neighbours": "local", "mechanism": mechanism, "records_per_person": records}
    )
    respondents, reports = country.manifest["queries"]
    assert (respondents["level"], respondents["mechanism"], reports["level"]) == ("block", "exact", "block")
    epsilon, own = float(Fraction(reports["parameter"])), np.eye(CELLS)
    if mechanism == "rappor":
        flips = np.abs(own[:, None] - np.array(list(itertools.product([0, 1], repeat=CELLS)))).sum(axis=2)
        weights = -epsilon / 2 * flips
    else:
        weights = epsilon * own
    law = weights - logsumexp(weights, axis=1, keepdims=True)  # (cells, reports)
    people = list(itertools.product(range(CELLS), repeat=records))
    worst = max(
        sum((law[a] - law[b]).max() for a, b in zip(first, second, strict=True))
        for first, second in itertools.product(people, people)
    )
    assert math.isclose(worst, 3)
