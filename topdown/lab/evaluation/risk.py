"""One measure of risk for every attack: how sure it lets an attacker be of a count of 1."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Counts, Ints
from topdown.common.terminal import listed
from topdown.geography.tree import Geography
from topdown.lab.evaluation.attack import Attack, ones_of
from topdown.lab.evaluation.comparison import Records, Table, membership, ones_at
from topdown.lab.evaluation.metrics import ALL, Key, Queries, Score, Scores, key_of
from topdown.lab.reports.words import counted, percent, spaced

_WIDEST = 15
"""Values further from zero than this are pooled, since each alone is too rare to learn from."""
ATTACK = "attack"
CERTAINTY, GUESSED = "unique_certainty", "baseline_unique_certainty"
UNIQUE, DIFFERENCING = "unique_records", "differencing_certainty"
FOUND, PRECISION = "unique_found_share", "unique_claims_right_share"
_MANY = 3
"""To tell whether a count is 1, a guess of more than this says no more than a guess of this."""


class Clues(NamedTuple):
    """What an attacker has `seen` for each `true` count. Of the `size` counts, those not stored are zero."""

    seen: Table
    true: Table
    size: int


def certainty(clues: Iterable[Clues]) -> float:
    """The mean, over the true counts of 1, of the chance that the attacker gives to that count being 1.

    The attacker is taken to know how often each value that is seen comes from a 1, which is the best use
    of it, whatever the method. Exact tables give 1, and guessing 1 everywhere gains nothing. With no count
    of 1 the result is NaN.
    """
    every, ones = np.zeros((2, 2 * _WIDEST + 1))
    for seen, true, size in clues:
        lone = ones_of(true)
        every += _histogram(seen, size)
        ones += _histogram(csr_array(seen.multiply(lone)), lone.nnz)
    return float((ones**2 / np.maximum(every, 1)).sum() / ones.sum()) if ones.any() else math.nan


def _histogram(values: Table, size: int) -> Ints:
    counts = np.bincount(np.clip(values.data, -_WIDEST, _WIDEST) + _WIDEST, minlength=2 * _WIDEST + 1)
    counts[_WIDEST] += size - len(values.data)
    return counts


def attack_key(level: str, metric: str, group: str = ALL) -> Key:
    return key_of(level, metric, breakdown=ATTACK, group=group)


def attack_rows(attack: Attack, truth: Counts, guesses: Sequence[Table], baseline: Table) -> Iterator[Score]:
    """The certainty about unique records that the best of the guesses gives together with the baseline,
    that of the baseline alone, and how that guess does when it is taken as it stands."""
    true = attack.as_published(truth)
    known = baseline.minimum(_MANY)

    def sure(seen: Table) -> float:
        return certainty([Clues(seen, true, math.prod(true.shape))])

    # A guess and the baseline are the two digits of one clue.
    together = [sure(guess.minimum(_MANY) * (_MANY + 1) + known) for guess in guesses]
    rates = attack.rates(truth, guesses[together.index(max(together))])
    values = {
        CERTAINTY: max(together),
        GUESSED: sure(known),
        FOUND: rates["unique_match_rate"],
        PRECISION: rates["unique_precision"],
        UNIQUE: ones_of(true).nnz,
    }
    for metric, value in values.items():
        if not math.isnan(value):
            yield Score(*attack_key(attack.geography.levels[-1].name, metric), len(attack.areas), value)


def attack_sentence(scores: Scores, level: str, attributes: Sequence[str]) -> str:
    """What `attack_rows` found, for the opening of a report. Records were matched on `attributes`."""
    unique, sure, guessed = (scores.at(attack_key(level, metric)) for metric in (UNIQUE, CERTAINTY, GUESSED))
    if math.isnan(sure):
        return f"No record in the attack's sample is the only one of its kind in its {spaced(level)}."
    kind = listed([spaced(name) for name in attributes]) or "area alone"
    return (
        f"Take a record that is the only one of its kind in its {spaced(level)}, going by {kind}. "
        "Somebody who saw the true records would be 100% sure of that. "
        f"Over {counted(round(unique), 'such record')}, our attack on these tables was {percent(sure)} sure "
        "on average, and a guess from the surrounding area "
        f"alone was {percent(guessed)} sure. Another attack may do better."
    )


class Slivers(NamedTuple):
    """Each is an area of `outer` less some areas of `inner` that lie wholly inside it.

    `wholes` is `(slivers, areas of outer)` and `parts` is `(slivers, areas of inner)`.
    """

    outer: str
    inner: str
    wholes: Table
    parts: Table


def differencing_rows(attack: Attack, publication: Records, queries: Queries) -> Iterator[Score]:
    """The certainty that subtracting tables gives, in each of the two ways."""
    geography = attack.geography
    ways = {
        "overlays": list(between_overlays(geography, attack.resolution.pipeline.geography.overlays)),
        "siblings": list(between_siblings(geography, attack.areas)),
    }
    for group, slivers in ways.items():
        count = sum(each.wholes.shape[0] for each in slivers)
        sure = certainty(differences(publication, queries, slivers))
        yield Score(*attack_key(geography.levels[-1].name, DIFFERENCING, group), count, sure)


def between_overlays(geography: Geography, overlays: Sequence[str]) -> Iterator[Slivers]:
    """Such as a town less the tracts inside it, and a tract less the towns inside it."""
    larger = [*geography.declared[:-1], *overlays]
    members = {name: membership(geography, name) for name in larger}
    for outer, inner in permutations(larger, 2):
        if outer in overlays or inner in overlays:
            shared = (members[outer] @ members[inner].T).tocoo()
            inside = shared.data == members[inner].sum(axis=1)[shared.col]
            covered = np.bincount(shared.row[inside], shared.data[inside], shared.shape[0])
            cut = np.flatnonzero((covered > 0) & (covered < members[outer].sum(axis=1)))
            parts = ones_at(shared.row[inside], shared.col[inside], shared.shape)
            yield Slivers(outer, inner, _chosen(cut, shared.shape[0]), parts[cut])


def between_siblings(geography: Geography, areas: Ints) -> Iterator[Slivers]:
    """Each of these smallest areas, as its parent less its siblings."""
    if len(geography.levels) > 1:
        above, level = geography.declared[-2], geography.levels[-1]
        children = membership(geography, above)
        parents = _chosen(geography.areas_of(above)[1][areas], children.shape[0])
        yield Slivers(above, level.name, parents, parents @ children - _chosen(areas, len(level)))


def differences(publication: Records, queries: Queries, slivers: Sequence[Slivers]) -> Iterator[Clues]:
    """The slivers' tables, found by subtraction, for each query that both of their geographies publish."""
    for each in slivers:
        for _, axes in queries.published(each.outer).items() & queries.published(each.inner).items():
            outer, inner = publication.table(each.outer, axes), publication.table(each.inner, axes)
            seen = each.wholes @ outer.published - each.parts @ inner.published
            yield Clues(seen, each.wholes @ outer.true - each.parts @ inner.true, seen.shape[0] * outer.size)


def _chosen(areas: Ints, count: int) -> Table:
    return ones_at(np.arange(len(areas)), areas, (len(areas), count))
