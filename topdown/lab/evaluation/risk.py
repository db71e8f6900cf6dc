"""What an attack on the smallest areas' tables finds, as rows of metrics."""

import math
from collections.abc import Iterator, Sequence

from topdown.common.arrays import Counts
from topdown.lab.audits.certainty import Clues, certainty
from topdown.lab.audits.matching import Attack
from topdown.lab.evaluation.comparison import Table, ones_of
from topdown.lab.evaluation.metrics import ALL, Key, Score

CERTAINTY, GUESSED = "unique_certainty", "baseline_unique_certainty"
UNIQUE = "unique_records"
FOUND, PRECISION = "unique_found_share", "unique_claims_right_share"
_MANY = 3
"""To tell whether a count is 1, a guess of more than this says no more than a guess of this."""


def attack_key(level: str, metric: str, group: str = ALL) -> Key:
    return level, "", "attack", group, metric


def attack_rows(attack: Attack, truth: Counts, guesses: Sequence[Table], baseline: Table) -> Iterator[Score]:
    """The certainty about unique records that the best of the guesses gives together with the baseline,
    that of the baseline alone, and how that guess does when it is taken as it stands."""
    true, known = attack.as_published(truth), baseline.minimum(_MANY)

    def sure(seen: Table) -> float:
        return certainty([Clues(seen, true, math.prod(true.shape))])

    together = [sure(guess.minimum(_MANY) * (_MANY + 1) + known) for guess in guesses]
    rates = attack.rates(truth, guesses[together.index(max(together))])
    values = (
        max(together),
        sure(known),
        rates["unique_match_rate"],
        rates["unique_precision"],
        ones_of(true).nnz,
    )
    for metric, value in zip((CERTAINTY, GUESSED, FOUND, PRECISION, UNIQUE), values, strict=True):
        if not math.isnan(value):
            yield Score(*attack_key(attack.geography.levels[-1].name, metric), len(attack.areas), value)
