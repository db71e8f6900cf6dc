"""The schema of the 2020 Demographic and Housing Characteristics file (DHC), and made-up people in it.

The people are those of the redistricting counts. Each is given a sex, an age and a relationship or a
kind of group quarters that agree with their redistricting cell.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

from topdown.common.arrays import Counts, Floats, Ints
from topdown.us.census import ATTRIBUTES, PREFIXES, counts_table

OLDEST = 115
VOTING_AGE = 18


class Relgq(NamedTuple):
    """A relationship to the householder, or a kind of group quarters.

    The label, the type and the range of ages are the Bureau's. The rest is rough, and only makes people up.
    """

    label: str
    gq_type: int
    youngest: int
    oldest: int
    weight: float
    """How common it is among the values of its `gq_type`."""
    mean_age: float
    age_deviation: float
    female: float = 0.5


RELGQ = (
    Relgq("Householder, alone", 0, 15, OLDEST, 108, 60, 20, 0.53),
    Relgq("Householder, with others", 0, 15, OLDEST, 284, 50, 16, 0.48),
    Relgq("Spouse, opposite sex", 0, 15, OLDEST, 179, 52, 15, 0.6),
    Relgq("Partner, opposite sex", 0, 15, OLDEST, 26, 38, 14),
    Relgq("Spouse, same sex", 0, 15, OLDEST, 2, 49, 14),
    Relgq("Partner, same sex", 0, 15, OLDEST, 1.5, 40, 14),
    Relgq("Biological child", 0, 0, 89, 268, 9, 14, 0.47),
    Relgq("Adopted child", 0, 0, 89, 6, 13, 11),
    Relgq("Stepchild", 0, 0, 89, 12, 15, 9),
    Relgq("Sibling", 0, 0, OLDEST, 13, 38, 19, 0.46),
    Relgq("Parent", 0, 30, OLDEST, 14, 68, 14, 0.7),
    Relgq("Grandchild", 0, 0, 74, 24, 8, 11),
    Relgq("Parent-in-law", 0, 30, OLDEST, 3, 73, 13, 0.72),
    Relgq("Child-in-law", 0, 15, 89, 4, 35, 12),
    Relgq("Other relative", 0, 0, OLDEST, 15, 25, 25),
    Relgq("Housemate", 0, 0, OLDEST, 21, 32, 11, 0.44),
    Relgq("Foster child", 0, 0, 20, 1, 7, 7),
    Relgq("Other non-relative", 0, 0, OLDEST, 13, 28, 21),
    Relgq("Federal detention centre", 1, 15, OLDEST, 3, 35, 11, 0.1),
    Relgq("Federal prison", 1, 15, OLDEST, 8, 41, 11, 0.07),
    Relgq("State prison", 1, 15, OLDEST, 55, 39, 13, 0.07),
    Relgq("Local jail", 1, 15, OLDEST, 30, 34, 12, 0.14),
    Relgq("Correctional residential facility", 1, 15, OLDEST, 3.5, 38, 11, 0.15),
    Relgq("Military disciplinary barracks", 1, 17, 65, 0.5, 29, 8, 0.05),
    Relgq("Juvenile group home", 2, 0, 25, 30, 15, 3.5, 0.4),
    Relgq("Juvenile treatment centre", 2, 0, 25, 30, 15, 3, 0.4),
    Relgq("Juvenile correctional facility", 2, 0, 25, 40, 16.5, 2, 0.15),
    Relgq("Nursing facility", 3, 20, OLDEST, 100, 80, 11, 0.55),
    Relgq("Mental hospital", 4, 0, OLDEST, 55, 43, 16, 0.33),
    Relgq("Hospital, with no other home", 4, 0, OLDEST, 20, 55, 20, 0.42),
    Relgq("Hospice", 4, 0, OLDEST, 12, 78, 13),
    Relgq("Military treatment facility", 4, 17, 65, 3, 30, 10, 0.15),
    Relgq("Residential school for people with disabilities", 4, 3, 30, 10, 17, 5, 0.35),
    Relgq("College housing", 5, 16, 65, 100, 19.5, 2, 0.55),
    Relgq("Military quarters", 6, 17, 65, 88, 22, 4.5, 0.14),
    Relgq("Military ship", 6, 17, 65, 12, 25, 6, 0.17),
    Relgq("Shelter", 7, 0, OLDEST, 18, 40, 19, 0.4),
    Relgq("Adult group home", 7, 16, OLDEST, 38, 49, 17, 0.42),
    Relgq("Adult treatment centre", 7, 16, OLDEST, 14, 41, 14, 0.33),
    Relgq("Merchant vessel", 7, 16, 75, 0.5, 42, 13, 0.08),
    Relgq("Workers' quarters", 7, 0, OLDEST, 9, 30, 12, 0.25),
    Relgq("Other group quarters", 7, 0, OLDEST, 20, 47, 19, 0.4),
)
"""By code. The values of one `gq_type` stand together."""

_ATTRIBUTES = {"relgq": range(len(RELGQ)), "sex": range(1, 3), "age": range(OLDEST + 1)}  # Sex 2 is female.
_ATTRIBUTES |= {name: ATTRIBUTES[name] for name in ("hispanic", "race")}
_AGES = np.arange(OLDEST + 1)
_GQ_TYPES = np.array([each.gq_type for each in RELGQ])
_AGE_EFFECT = 0.2  # The standard deviation of a block group's effect, which moves its median age by 5 years.
_WOMEN_OUTLIVE = 0.006  # What each year past 65 adds to the share of women.


def detailed_counts(counts: pa.Table, rng: Generator) -> pa.Table:
    """The rows of a DHC counts file that add up to these rows of a redistricting counts file."""
    rows = np.repeat(np.arange(len(counts)), counts["count"].to_numpy())
    gq_type, voting_age, hispanic, race = (
        counts[name].to_numpy()[rows] - values.start for name, values in ATTRIBUTES.items()
    )
    blocks = counts["geoid"].combine_chunks().dictionary_encode()
    block = blocks.indices.to_numpy()[rows]
    kind = _draw_facilities(len(blocks.dictionary), rng)[block, gq_type]
    quantiles = rng.random(len(rows)) ** _draw_age_effects(blocks.dictionary, rng)[block]
    age, relgq = _ages_and_relationships(kind, voting_age, quantiles)
    female = np.array([each.female for each in RELGQ])[relgq] + _WOMEN_OUTLIVE * np.maximum(age - 65, 0)
    sex = rng.random(len(rows)) < female
    cells = np.ravel_multi_index((relgq, sex, age, hispanic, race), list(map(len, _ATTRIBUTES.values())))
    people = Counts(block, cells, np.ones(len(rows), np.int64)).summed()
    return counts_table(blocks.dictionary, people, _ATTRIBUTES)


def _draw_facilities(blocks: int, rng: Generator) -> Ints:
    """The one `relgq` of a block's facilities of each `gq_type`, and 0 for households: `(blocks, 8)`."""
    kinds = np.zeros((blocks, len(ATTRIBUTES["gq_type"])), np.int64)
    for gq_type in ATTRIBUTES["gq_type"][1:]:
        codes = np.flatnonzero(gq_type == _GQ_TYPES)
        weights = np.array([RELGQ[code].weight for code in codes])
        kinds[:, gq_type] = rng.choice(codes, blocks, p=weights / weights.sum())
    return kinds


def _draw_age_effects(geoids: pa.Array, rng: Generator) -> Floats:
    """For each block, its block group's power to raise quantiles of age to. Above 1, people are younger."""
    groups = pc.utf8_slice_codeunits(geoids, 0, PREFIXES["block_group"]).dictionary_encode()
    return np.asarray(rng.lognormal(0, _AGE_EFFECT, len(groups.dictionary))[groups.indices.to_numpy()])


def _ages_and_relationships(kinds: Ints, adult: Ints, quantiles: Floats) -> tuple[Ints, Ints]:
    """Each person's age and `relgq`, at their quantile among the minors or adults of their kind of home."""
    found = np.zeros(len(kinds), np.int64)
    strata = 2 * kinds + adult
    for stratum in np.flatnonzero(np.bincount(strata)).tolist():
        kind, is_adult = divmod(stratum, 2)
        codes = _GQ_TYPES == 0 if kind == 0 else np.arange(len(RELGQ)) == kind
        weights = (_joint_weights() * np.outer((_AGES >= VOTING_AGE) == is_adult, codes)).ravel()
        possible, people = np.flatnonzero(weights), strata == stratum
        edges = np.cumsum(weights[possible]) / weights.sum()
        found[people] = possible[np.searchsorted(edges[:-1], quantiles[people], "right")]
    return np.divmod(found, len(RELGQ))


@cache
def _joint_weights() -> Floats:
    """How common each age is in each `relgq`: `(ages, relgq)`. It is 0 just where the Bureau's rules say."""
    weights = np.zeros((len(_AGES), len(RELGQ)))
    for code, each in enumerate(RELGQ):
        ages = _AGES[each.youngest : each.oldest + 1]
        density = np.exp(-(((ages - each.mean_age) / each.age_deviation) ** 2) / 2)
        weights[ages, code] = each.weight * density / density.sum()
    at_home = _GQ_TYPES == 0
    weights[np.ix_(_AGES < VOTING_AGE, at_home & [each.youngest > 0 for each in RELGQ])] *= 0.02  # Few marry.
    # Households follow an age pyramid that is flat until it halves at 76.
    pyramid = 1 / (1 + np.exp((_AGES - 76) / 6))
    weights[:, at_home] *= (pyramid / weights[:, at_home].sum(axis=1))[:, None]
    return weights
